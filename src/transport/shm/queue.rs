//! The protocol of a shared-memory link: two queues of cells, and one pool of slots for both directions.
//!
//! A cell holds a message's stamp, its header and, if it is short, its payload, so that one cache line
//! carries all of a tiny message. A longer payload goes in a slot. The receiver then owns that slot, and uses it for
//! its own next message. The slot's cache lines are already in the receiver's core, so this halves the cache misses
//! of an exchange.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crossbeam::utils::CachePadded;

use crate::plan::QUEUE_DEPTH;
use crate::transport::header::Header;

const CELLS: usize = 32;

/// The longest payload that travels in its cell.
pub(crate) const INLINE_BYTES: usize = 224;

/// The bytes of a cell before its payload: the stamp and the header.
pub(crate) const PREFIX_BYTES: usize = 32;

/// Both directions can have a full queue of slots at once, even while one end keeps a spare slot.
pub(crate) const SLOTS: usize = 2 * QUEUE_DEPTH + 1;

const NO_SLOT: u8 = u8::MAX;

#[repr(C, align(128))]
struct Cell {
    /// Written last, so it tells the receiver that the message is there. Byte 0 is the low byte of the message's
    /// number, which counts from 1, and byte 1 is its slot. The other bytes say how many messages the sender had
    /// released from the other queue, which mostly saves the receiver a read of that queue's `released`.
    stamp: AtomicU64,
    header: UnsafeCell<Header>,
    payload: UnsafeCell<[u8; INLINE_BYTES]>,
}

#[repr(C)]
struct Queue {
    cells: [Cell; CELLS],
    /// How many messages the receiver has released.
    released: CachePadded<AtomicU64>,
    /// Whether the sender on this queue is asleep, for a message or for room.
    asleep: CachePadded<AtomicU32>,
    /// One more than the core on which that sender last waited, as a hint.
    core: CachePadded<AtomicU32>,
}

/// What the two ends share, besides the slots. All zeros is its starting state.
#[repr(C)]
pub(crate) struct QueuePair {
    queues: [Queue; 2],
    /// A bit for each slot that is not in the pool.
    taken: CachePadded<AtomicU32>,
}

/// Where a payload is.
#[derive(Clone, Copy)]
pub(crate) enum Payload {
    Inline(*mut u8),
    Slot(u8),
}

/// One end's private state. Every method takes the same `QueuePair`, which the other end shares.
#[derive(Default)]
pub(crate) struct LinkEnd {
    is_lower: bool,
    sent: u64,
    /// How many sent messages the peer is known to have released. Each incoming stamp updates the count. A send reads
    /// the queue's `released` only when the queue seems full.
    known_released: u64,
    received: u64,
    /// A bit for each of the last messages sent, the latest lowest: whether it had a slot.
    had_slot: u64,
    /// The slot of the message being built.
    claimed: Option<u8>,
    /// The slot of the message being read.
    held: Option<HeldSlot>,
    /// The slot of the last message that was read, kept for the next one to be sent.
    spare: Option<u8>,
}

#[derive(Clone, Copy)]
struct HeldSlot {
    slot: u8,
    /// Whether `claim` has taken it for the next message, so that `release` must not keep it as the spare.
    is_reused: bool,
}

impl LinkEnd {
    pub fn new(is_lower: bool) -> Self {
        Self {
            is_lower,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn has_room(&mut self, pair: &QueuePair, bytes: usize) -> bool {
        let fits = |end: &Self| {
            let unreleased = end.sent.saturating_sub(end.known_released);
            let slots = || (end.had_slot & ((1 << unreleased) - 1)).count_ones() as usize;
            unreleased < QUEUE_DEPTH as u64
                || unreleased < CELLS as u64 && (bytes <= INLINE_BYTES || slots() < QUEUE_DEPTH)
        };
        fits(self) || {
            self.refresh(pair);
            fits(self)
        }
    }

    /// How many messages the peer has yet to release.
    pub fn unreleased(&mut self, pair: &QueuePair) -> u64 {
        self.refresh(pair);
        self.sent.saturating_sub(self.known_released)
    }

    /// Whether this end has a slot that it has lately read, and so can write cheaply.
    pub fn has_spare(&self) -> bool {
        self.spare.is_some()
    }

    /// The number of the last message sent, for `is_released`.
    pub fn last_sent(&self) -> u64 {
        self.sent
    }

    pub fn is_released(&mut self, pair: &QueuePair, message: u64) -> bool {
        if message > self.known_released {
            self.refresh(pair);
        }
        message <= self.known_released
    }

    #[inline(always)]
    fn refresh(&mut self, pair: &QueuePair) {
        self.known_released = self.ours(pair).released.load(Acquire);
    }

    /// Where to write the next payload, after `has_room`. `None` only if the peer has broken the protocol.
    #[inline(always)]
    pub fn claim(&mut self, pair: &QueuePair, bytes: usize, reuse: bool) -> Option<Payload> {
        if bytes <= INLINE_BYTES {
            return Some(Payload::Inline(self.outgoing(pair).payload.get().cast()));
        }
        self.claimed = match &mut self.held {
            Some(held) if reuse && !held.is_reused => {
                held.is_reused = true;
                Some(held.slot)
            }
            _ => self.spare.take().or_else(|| take_from_pool(pair)),
        };
        self.claimed.map(Payload::Slot)
    }

    #[inline(always)]
    pub fn publish(&mut self, pair: &QueuePair, header: &Header) {
        let cell = self.outgoing(pair);
        let slot = self.claimed.take();
        // SAFETY: `has_room` saw, with an Acquire load, that the receiver has released this cell, and it
        // reads the cell again only after the Release store of the stamp below.
        unsafe { cell.header.get().write(*header) };
        self.sent += 1;
        self.had_slot = self.had_slot << 1 | u64::from(slot.is_some());
        let stamp = self.received << 16
            | u64::from(u16::from_le_bytes([
                self.sent as u8,
                slot.unwrap_or(NO_SLOT),
            ]));
        cell.stamp.store(stamp, Release);
    }

    /// The next message, if it has come. A slot's number is as the peer wrote it, so it needs checking.
    #[inline(always)]
    pub fn peek(&mut self, pair: &QueuePair) -> Option<(Header, Payload)> {
        let cell = self.incoming(pair);
        let stamp = cell.stamp.load(Acquire);
        if stamp as u8 != (self.received + 1) as u8 {
            return None;
        }
        self.known_released = self.known_released.max(stamp >> 16);
        // SAFETY: the Acquire load of the stamp pairs with the Release store in `publish`, so the header
        // is written, and the sender leaves the cell alone until `release`. Any bytes are a valid header.
        let header = unsafe { cell.header.get().read() };
        let slot = Some((stamp >> 8) as u8).filter(|&slot| slot != NO_SLOT);
        self.held = slot.map(|slot| HeldSlot {
            slot,
            is_reused: false,
        });
        Some((
            header,
            slot.map_or(Payload::Inline(cell.payload.get().cast()), Payload::Slot),
        ))
    }

    #[inline(always)]
    pub fn release(&mut self, pair: &QueuePair) {
        let held = self.held.take();
        // Keep the slot as the spare, and return the older spare to the pool. That must come before the store to
        // `released`: a sender that sees room counts on finding a slot in the pool.
        if let Some(held) = held
            && !held.is_reused
            && let Some(older) = self.spare.replace(held.slot)
        {
            pair.taken.fetch_and(!(1 << older), Release);
        }
        self.received += 1;
        self.theirs(pair).released.store(self.received, Release);
    }

    /// Announces sleep. The peer makes a fence between a `publish` or `release` and its `must_wake`. So either the
    /// peer sees `asleep`, or this end's next poll sees the peer's message or release.
    pub fn park(&self, pair: &QueuePair) {
        self.ours(pair).asleep.store(1, Relaxed);
        fence(SeqCst);
    }

    pub fn unpark(&self, pair: &QueuePair) {
        self.ours(pair).asleep.store(0, Relaxed);
    }

    /// Notes that this end is on `core`, and says whether the peer is too, if it has ever told us.
    pub fn shares_core(&self, pair: &QueuePair, core: u32) -> Option<bool> {
        let ours = &self.ours(pair).core;
        let theirs = &self.theirs(pair).core;
        if ours.load(Relaxed) != core + 1 {
            ours.store(core + 1, Relaxed);
        }
        theirs
            .load(Relaxed)
            .checked_sub(1)
            .map(|theirs| theirs == core)
    }

    /// Whether the peer is asleep and has not been woken yet. It clears the peer's `asleep`.
    #[inline(always)]
    pub fn must_wake(&self, pair: &QueuePair) -> bool {
        let asleep = &self.theirs(pair).asleep;
        asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
    }

    /// Where the next message is, or will be. Only for prefetching.
    #[inline(always)]
    pub fn next_incoming(&self, pair: &QueuePair) -> *const u8 {
        std::ptr::from_ref(self.incoming(pair)).cast()
    }

    #[inline(always)]
    pub fn next_outgoing(&self, pair: &QueuePair) -> *const u8 {
        std::ptr::from_ref(self.outgoing(pair)).cast()
    }

    /// The queue that this end sends on.
    #[inline(always)]
    fn ours<'b>(&self, pair: &'b QueuePair) -> &'b Queue {
        &pair.queues[usize::from(self.is_lower)]
    }

    #[inline(always)]
    fn theirs<'b>(&self, pair: &'b QueuePair) -> &'b Queue {
        &pair.queues[usize::from(!self.is_lower)]
    }

    #[inline(always)]
    fn incoming<'b>(&self, pair: &'b QueuePair) -> &'b Cell {
        &self.theirs(pair).cells[self.received as usize % CELLS]
    }

    #[inline(always)]
    fn outgoing<'b>(&self, pair: &'b QueuePair) -> &'b Cell {
        &self.ours(pair).cells[self.sent as usize % CELLS]
    }
}

fn take_from_pool(pair: &QueuePair) -> Option<u8> {
    let take_lowest =
        |taken: u32| (taken.trailing_ones() < SLOTS as u32).then(|| taken | (taken + 1));
    pair.taken
        .fetch_update(AcqRel, Acquire, take_lowest)
        .ok()
        .map(|taken| taken.trailing_ones() as u8)
}
