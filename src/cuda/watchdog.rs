//! The watchdog: finds out what a stream waits for, and releases it when the communicator has failed.
//!
//! Before and after each step the stream writes its position to pinned memory, and the host keeps a
//! note of what each step waits for. So a thread that never calls CUDA can tell who holds the rank up.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::driver::api::lock;
use super::driver::device::{Device, Event};
use super::driver::memory::{Pinned, Word};
use super::transport::connect::Pool;
use super::transport::queue::{EMPTY, FULL, Links, Path, Slot};
use crate::control::mismatch;
use crate::control::{Stall, World};
use crate::os::{self, Interest, Waker};
use crate::transport::Header;
use crate::types::call::{Call, Collective};
use crate::types::error::{Error, Result};

/// How long healthy work may go on after an abort. Some libraries abort on an ordinary drop.
const GRACE: Duration = Duration::from_millis(500);
/// How long a peer that has failed gets to say why. It may first have to ask a third rank.
const CAUSE_LIMIT: Duration = Duration::from_millis(2500);
/// Far more steps than a driver queues. It bounds the notes while replays hide how far the stream is.
const MOST_NOTES: usize = 1 << 14;
const TICK: Duration = Duration::from_millis(25);
const HURRY: Duration = Duration::from_micros(100);

/// What a captured call has in place of a number: as far as can be from those of the calls around it.
pub(crate) const CAPTURED_NUMBER: u64 = 1 << 31;

// A position is a ticket, above these bits.
const WAITING: u32 = 1;
/// Set by the watchdog, so that it can tell a long wait from the same wait in a later replay.
const SEEN: u32 = 2;
const CAPTURED: u32 = 4;
const TICKET_SHIFT: u32 = 3;

/// `ControlBlock` in `kernels/step.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ControlBlock {
    failed: u32,
    peer: u32,
    number: u64,
    ours: Header,
    theirs: Header,
}

/// What one step waits for.
#[derive(Clone)]
pub(crate) struct Note {
    pub call: Call,
    /// The call's number, if it is a collective that the world has counted.
    pub collective: Option<u64>,
    pub slots: SmallVec<[Slot; 16]>,
}

/// Names a step. Those that are enqueued count from 1; those that are captured count apart.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub number: u64,
    captured: bool,
}

impl Ticket {
    /// The position of a stream that has come to this step.
    pub fn begun(self) -> u32 {
        self.ended() | WAITING
    }

    pub fn ended(self) -> u32 {
        (self.number as u32) << TICKET_SHIFT | if self.captured { CAPTURED } else { 0 }
    }
}

#[derive(Default)]
struct Notes {
    /// Those of the last tickets issued, as far back as they may not have ended.
    enqueued: VecDeque<Option<Note>>,
    /// A graph can be replayed at any time, so these stay.
    captured: Vec<Option<Note>>,
}

/// What the calling thread, the watchdog and the proxy share.
pub(crate) struct Watchdog {
    pub(crate) world: Arc<World>,
    pub(crate) links: Links,
    /// After `links`, which are our mappings of other pools: dropping it tells their owners that they are gone.
    _pool: Pool,
    /// Follows the communicator's latest work, on whichever stream that is.
    pub(crate) last: Event,
    pub(crate) closing: AtomicBool,
    board: Arc<Pinned>,
    /// Those of all ranks, if they lend each other their buffers.
    lenders: Vec<Arc<Pinned>>,
    notes: Mutex<Notes>,
    issued: AtomicU64,
    has_captured: AtomicBool,
}

impl Watchdog {
    pub(crate) fn new(
        world: Arc<World>,
        device: &Arc<Device>,
        links: Links,
        pool: Pool,
        board: Arc<Pinned>,
        lenders: Vec<Arc<Pinned>>,
    ) -> Result<Self> {
        let last = Event::new(device)?;
        let (closing, notes, issued, has_captured) = Default::default();
        Ok(Self {
            world,
            links,
            _pool: pool,
            last,
            closing,
            board,
            lenders,
            notes,
            issued,
            has_captured,
        })
    }

    /// The GPU's address of the `ControlBlock`.
    pub(crate) fn board(&self) -> u64 {
        self.board.address
    }

    fn failed(&self) -> &AtomicU32 {
        self.board.word(0).host
    }

    pub(crate) fn position(&self) -> Word<'_> {
        self.board.word(128)
    }

    /// Takes note of the next step.
    pub(crate) fn issue(&self, note: Option<Note>, captured: bool) -> Ticket {
        let mut notes = lock(&self.notes);
        if captured {
            self.has_captured.store(true, Release);
            notes.captured.push(note);
            return Ticket {
                number: notes.captured.len() as u64 - 1,
                captured,
            };
        }
        if let Some(behind) = self.behind(self.position().host.load(Acquire)) {
            let ended = notes.enqueued.len().saturating_sub(behind as usize + 1);
            notes.enqueued.drain(..ended);
        }
        if notes.enqueued.len() == MOST_NOTES {
            notes.enqueued.pop_front();
        }
        notes.enqueued.push_back(note);
        Ticket {
            number: self.issued.fetch_add(1, AcqRel) + 1,
            captured,
        }
    }

    /// How many tickets were issued after the one in `position`, unless that is a captured one.
    fn behind(&self, position: u32) -> Option<u32> {
        let latest = (self.issued.load(Acquire) as u32) << TICKET_SHIFT;
        (position & CAPTURED == 0)
            .then(|| latest.wrapping_sub(position >> TICKET_SHIFT << TICKET_SHIFT) >> TICKET_SHIFT)
    }

    /// Whether the stream is known to have ended the enqueued step with this number.
    pub(crate) fn has_ended(&self, number: u64) -> bool {
        let position = self.position().host.load(Acquire);
        let open = self
            .behind(position)
            .map(|behind| u64::from(behind + (position & WAITING)));
        open.is_some_and(|open| number + open <= self.issued.load(Acquire))
    }

    /// Whether a stream may touch a flag without a further call.
    pub(crate) fn is_busy(&self) -> bool {
        self.has_captured.load(Acquire) || !self.has_ended(self.issued.load(Acquire))
    }

    /// Whether data from this rank can no longer be trusted.
    pub(crate) fn is_tainted(&self) -> bool {
        self.failed().load(Acquire) != 0
            || self.breaker().or_else(|| self.failed_lender()).is_some()
    }

    /// A rank at the table whose GPU has found a fault. No header warns those who use its buffers.
    fn failed_lender(&self) -> Option<usize> {
        self.lenders
            .iter()
            .position(|board| board.word(0).host.load(Acquire) != 0)
    }

    fn breaker(&self) -> Option<usize> {
        self.links
            .iter()
            .find(|(_, link)| link.broken().load(Acquire) != 0)
            .map(|(peer, _)| peer)
    }

    /// The world's error, which is first made from what the GPU has found, if that is news.
    pub fn check(&self) -> Result<()> {
        let is_tainted = self.is_tainted(); // Read first: the watchdog taints only a world that has failed.
        self.world.check()?;
        if is_tainted {
            Err(self.explain())
        } else {
            Ok(())
        }
    }

    #[cold]
    fn explain(&self) -> Error {
        let is_ours = self.failed().load(Acquire) != 0;
        if let Some(peer) = self
            .breaker()
            .or_else(|| self.failed_lender().filter(|_| !is_ours))
        {
            return self.await_cause(peer);
        }
        // SAFETY: the board is aligned, and any bytes are a `ControlBlock`. A kernel set `failed` after it had
        // written the rest, and no later kernel writes it.
        let board = unsafe {
            self.board
                .at(0, size_of::<ControlBlock>())
                .cast::<ControlBlock>()
                .read_volatile()
        };
        let ControlBlock {
            number,
            ours,
            theirs,
            ..
        } = board;
        let (rank, peer) = (self.world.rank(), board.peer as usize);
        let (Some(call), Some(their_call)) = (
            Call::from_words(ours.signature),
            Call::from_words(theirs.signature),
        ) else {
            return self.await_cause(peer);
        };
        let apart = (theirs.sequence.wrapping_sub(ours.sequence) as i32).unsigned_abs();
        if number == CAPTURED_NUMBER || u64::from(apart) > CAPTURED_NUMBER / 2 {
            let detail = format!(
                "in or beside a CUDA graph, rank {rank} ran {call:#} where rank {peer} ran {their_call:#}; every rank \
                 must replay the same calls at the same point, and make the same calls directly"
            );
            return self.world.fail(Error::Disagreement { rank, peer, detail });
        }
        mismatch::explain(
            &self.world,
            peer,
            call,
            number,
            call.collective != Collective::SendReceive,
            ours,
            theirs,
        )
    }

    /// `peer` has marked its messages as bad, so it is about to say why.
    fn await_cause(&self, peer: usize) -> Error {
        wait_until(CAUSE_LIMIT, || self.world.check().is_err());
        self.world.fail(Error::Lost {
            rank: peer,
            cause: "its work on the GPU failed".into(),
        })
    }

    /// Lets the world judge a wait for `slot`. `is_blocked` looks again, in case the peer has left.
    pub(crate) fn stalled(
        &self,
        note: &Note,
        slot: Slot,
        since: Instant,
        is_blocked: impl FnOnce() -> bool,
    ) -> Result<()> {
        let peer = usize::from(slot.peer);
        self.world.stalled(&Stall {
            peer,
            collective: note.collective,
            call: note.call,
            since,
        })?;
        if self.world.has_left(peer) && !self.links.of(slot).may_yet_fill(slot) && is_blocked() {
            return Err(self.world.broken(peer, io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(())
    }

    /// Gives the work that is queued, if it is healthy, a moment to finish. For an abort.
    pub fn linger(&self) {
        let is_over = || self.last.is_reached() != Ok(false) && self.unsent().is_none();
        wait_until(GRACE, || {
            self.world.is_inherited()
                || self.world.check().is_err()
                || self.is_tainted()
                || is_over()
        });
    }

    /// A peer for which the proxy still holds a message.
    pub(crate) fn unsent(&self) -> Option<usize> {
        let proxied = self
            .links
            .iter()
            .filter(|(_, link)| matches!(link.path, Path::Socket { .. }));
        let is_unsent =
            |slot: &Slot| slot.wanted() == EMPTY && !self.links.of(*slot).is_ready(*slot);
        proxied
            .flat_map(|(peer, _)| Slot::all(peer))
            .find(is_unsent)
            .map(|slot| slot.peer.into())
    }

    /// The watchdog's thread.
    pub(crate) fn guard(&self, waker: &Waker) {
        let pause = |time| {
            os::wait(&[(waker.handle(), Interest::Read)], time);
            waker.clear();
            !self.closing.load(Acquire)
        };
        let mut since = Instant::now();
        let error = loop {
            match self.check().and_then(|()| self.inspect(&mut since)) {
                Ok(()) if pause(TICK) => {}
                Ok(()) => return,
                Err(error) => break error,
            }
        };
        let is_gentle = matches!(error, Error::Aborted { rank } if rank != self.world.rank());
        let (failed, grace) = (
            Instant::now(),
            if is_gentle { GRACE } else { Duration::ZERO },
        );
        // Work that can finish by itself is left to do so, and its peers get good data.
        while !self.is_tainted() && (failed.elapsed() < grace || !self.is_stuck()) {
            if !pause(TICK / 5) {
                return;
            }
        }
        self.links
            .iter()
            .for_each(|(_, link)| link.broken().store(1, SeqCst));
        self.failed().store(1, SeqCst);
        // The stream overwrites each flag that it passes, and a graph may be launched at any time.
        let (mut position, mut moved) = (0, Instant::now());
        loop {
            for slot in self.links.iter().flat_map(|(peer, _)| Slot::all(peer)) {
                self.links
                    .of(slot)
                    .flag(slot)
                    .host
                    .store(FULL | EMPTY, SeqCst);
            }
            if std::mem::replace(&mut position, self.position().host.load(Acquire)) != position {
                moved = Instant::now();
            }
            if !pause((moved.elapsed() / 4).clamp(HURRY, TICK)) {
                return;
            }
        }
    }

    /// Reports the stream's wait, if it has not moved since the last look.
    fn inspect(&self, since: &mut Instant) -> Result<()> {
        let word = self.position().host;
        let position = word.load(Acquire);
        if position & SEEN == 0 {
            *since = Instant::now();
            let _ = word.compare_exchange(position, position | SEEN, AcqRel, Acquire);
            return Ok(());
        }
        let Some(note) = self.obstacles() else {
            return Ok(());
        };
        note.slots.iter().try_for_each(|&slot| {
            let is_blocked = || !self.links.of(slot).is_ready(slot) && self.is_at(position);
            self.stalled(&note, slot, *since, is_blocked)
        })
    }

    fn is_stuck(&self) -> bool {
        let position = self.position().host.load(Acquire);
        position & WAITING != 0 && self.is_at(position)
    }

    /// Whether the stream is at `position`, and stays there. It turns its flags over just before it moves on.
    fn is_at(&self, position: u32) -> bool {
        !wait_until(TICK, || self.position().host.load(Acquire) != position)
    }

    /// The note of the step that the stream is in, with just the slots that are not ready, if there are any.
    fn obstacles(&self) -> Option<Note> {
        let notes = lock(&self.notes);
        let position =
            Some(self.position().host.load(Acquire)).filter(|position| position & WAITING != 0)?;
        let note = match self.behind(position) {
            Some(behind) => notes.enqueued.iter().nth_back(behind as usize),
            None => notes.captured.get((position >> TICKET_SHIFT) as usize),
        };
        let mut note = note?.clone()?;
        drop(notes);
        note.slots
            .retain(|slot| !self.links.of(*slot).is_ready(*slot));
        (!note.slots.is_empty() && self.is_at(position)).then_some(note)
    }
}

/// Says whether `is_over` became true within `limit`.
pub(crate) fn wait_until(limit: Duration, is_over: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_over() {
        if start.elapsed() >= limit {
            return false;
        }
        std::thread::sleep((start.elapsed() / 4).clamp(HURRY, TICK / 2));
    }
    true
}
