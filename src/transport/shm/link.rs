//! A link over shared memory: the protocol of `slots` laid out in a segment, with a socket to wake by.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::loan::Loans;
use super::multicast::{MulticastBuffer, Page, Pages};
use super::poll_delay::PollDelay;
use super::prefetch;
use super::queue::{ControlBlock, End, INLINE_BYTES, PREFIX_BYTES, Payload, SLOTS};
use crate::os::{self, Handle, Segment, Socket};
use crate::transport::{Fault, Header};

/// What a segment starts with. The slots follow.
#[repr(C)]
struct Front {
    control: ControlBlock,
    loans: [Loans; 2],
    /// How far each end's multicast buffer has got on its way to the other.
    offers: [AtomicU32; 2],
}

/// Its segment handle is on the bell.
const OFFERED: u32 = 1;
/// The other end has looked for the segment handle. If it did not get it, messages go on using slots.
const SOUGHT: u32 = 2;
const ATTACHED: u32 = 3;

/// About as long as a short message and its answer take between distant cores.
const LOOKS: usize = 32;

/// Few rings stand before a segment handle on the bell, since each sleep reads them.
const MOST_READS: usize = 16;

const FIRST_SLOT: usize = size_of::<Front>();

pub(crate) fn segment_bytes(slot_bytes: usize) -> usize {
    FIRST_SLOT + SLOTS * slot_bytes
}

pub(crate) struct SharedLink {
    end: End,
    mapping: Mapping,
    bell: Socket,
    poll_delay: PollDelay,
    /// Whether the bell has been found closed. What the peer sent before may still wait in the ring.
    hung_up: bool,
    /// Whether the peer is a thread of this process, so that the two may lend to each other.
    lends: bool,
    lower: bool,
    /// Whether a loan of ours may be out, and whether the message being received is one of the peer's.
    has_lent: bool,
    has_borrowed: bool,
    /// The tries that are left to offer the peer our multicast buffer, and whether it is known to have attached it.
    offers_left: u8,
    reads_ours: bool,
    /// The peer's multicast buffer.
    pages: Option<Pages>,
}

/// A segment that is known to be large enough.
struct Mapping {
    segment: Segment,
    slot_bytes: usize,
}

impl Mapping {
    #[inline(always)]
    fn control(&self) -> &ControlBlock {
        &self.front().control
    }

    #[inline(always)]
    fn front(&self) -> &Front {
        // SAFETY: `SharedLink::new` checked the segment's size, and a mapping is aligned to a page. It
        // starts as zeros, any bytes are a valid `Front`, and every field of it allows shared mutation.
        unsafe { &*self.segment.as_ptr().cast() }
    }

    /// The address of a payload, if `bytes` fit there.
    #[inline(always)]
    fn locate(&self, payload: Option<Payload>, bytes: usize) -> io::Result<*mut u8> {
        match payload {
            Some(Payload::Inline(address)) if bytes <= INLINE_BYTES => Ok(address),
            Some(Payload::Slot(slot)) if usize::from(slot) < SLOTS && bytes <= self.slot_bytes => {
                Ok(self
                    .segment
                    .as_ptr()
                    .wrapping_add(FIRST_SLOT + usize::from(slot) * self.slot_bytes))
            }
            _ => Err(damaged()),
        }
    }
}

/// The cache lines that a message of `bytes` takes in its cell.
#[inline(always)]
fn lines(cell: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    let len = PREFIX_BYTES + if bytes <= INLINE_BYTES { bytes } else { 0 };
    (0..len.div_ceil(64)).map(move |line| cell.wrapping_add(64 * line))
}

#[cold]
fn damaged() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        "the memory shared with it is damaged",
    )
}

impl SharedLink {
    pub fn new(
        segment: Segment,
        bell: Socket,
        slot_bytes: usize,
        lower: bool,
        lends: bool,
    ) -> io::Result<Self> {
        if segment.len() < segment_bytes(slot_bytes) {
            return Err(damaged());
        }
        Ok(Self {
            end: End::new(lower),
            mapping: Mapping {
                segment,
                slot_bytes,
            },
            bell,
            poll_delay: PollDelay::default(),
            hung_up: false,
            lends,
            lower,
            has_lent: false,
            has_borrowed: false,
            offers_left: u8::MAX,
            reads_ours: false,
            pages: None,
        })
    }

    #[inline(always)]
    pub fn has_room(&mut self, bytes: usize) -> bool {
        self.end.has_room(self.mapping.control(), bytes)
    }

    #[inline(always)]
    pub fn claim(&mut self, bytes: usize, reuse: bool) -> io::Result<*mut u8> {
        self.mapping
            .locate(self.end.claim(self.mapping.control(), bytes, reuse), bytes)
    }

    #[inline(always)]
    pub fn publish(&mut self, header: &Header, bytes: usize) {
        self.end.publish(self.mapping.control(), header);
        // The next message is likely to be as long.
        lines(self.end.next_outgoing(self.mapping.control()), bytes).for_each(prefetch::to_write);
        // Without a fence this may miss a peer that is just falling asleep; `Link::flush` catches that.
        self.wake_peer();
    }

    #[inline(always)]
    pub fn receive(&mut self, expected: &Header, bytes: usize) -> Result<Option<*const u8>, Fault> {
        self.prefetch(bytes);
        match self.end.peek(self.mapping.control()) {
            None => Ok(None),
            Some((header, _)) if header != *expected => Err(Fault::Unexpected(header)),
            Some((_, payload)) if bytes <= INLINE_BYTES => {
                Ok(Some(self.mapping.locate(Some(payload), bytes)?))
            }
            Some((_, payload)) => Ok(Some(self.find_long(payload, bytes)?)),
        }
    }

    /// Where a payload is that no cell holds. If it has no slot, the cell has an address or a page's number.
    fn find_long(&mut self, payload: Payload, bytes: usize) -> io::Result<*const u8> {
        let Payload::Inline(cell) = payload else {
            if self.offer(!self.lower).load(Relaxed) == OFFERED {
                self.offer(!self.lower).store(SOUGHT, Relaxed);
                _ = (0..MOST_READS).all(|_| self.listen());
            }
            return self
                .mapping
                .locate(Some(payload), bytes)
                .map(<*mut u8>::cast_const);
        };
        // SAFETY: a cell's payload is aligned for an address, and is ours until it is released.
        let word = unsafe { cell.cast::<*const u8>().read() };
        self.has_borrowed = self.lends;
        match &self.pages {
            _ if self.lends => Ok(word),
            Some(pages) => pages
                .locate(word.addr(), bytes)
                .map(<*mut u8>::cast_const)
                .ok_or_else(damaged),
            None => Err(damaged()),
        }
    }

    #[inline(always)]
    pub fn release(&mut self) {
        self.put_down();
        self.end.release(self.mapping.control());
    }

    #[inline(always)]
    pub fn wake_peer(&self) {
        if self.end.must_wake(self.mapping.control()) {
            // A full bell has rung already, and a closed one has nobody to wake.
            _ = self.bell.write(&[1]);
        }
    }

    #[inline(always)]
    pub fn lends(&self) -> bool {
        self.lends
    }

    pub fn lend(&mut self, header: &Header, payload: *const u8) -> io::Result<()> {
        self.has_lent = true;
        self.send_word(header, payload)
    }

    fn send_word(&mut self, header: &Header, word: *const u8) -> io::Result<()> {
        let cell = self.claim(size_of::<*const u8>(), false)?;
        // SAFETY: the cell has been claimed for an address, and a cell's payload is aligned for one.
        unsafe { cell.cast::<*const u8>().write(word) };
        self.publish(header, size_of_val(&word));
        Ok(())
    }

    /// Offers the peer our multicast buffer, if that is still to do, and says whether it can read it by now.
    pub fn invite(&mut self, multicast_buffer: &MulticastBuffer) -> bool {
        if self.offers_left > 0 {
            self.offers_left -= 1;
            if multicast_buffer
                .segment_handle
                .try_clone()
                .and_then(|segment_handle| self.bell.write_with_segment(&[1], segment_handle))
                .is_ok()
            {
                self.offers_left = 0;
                self.offer(self.lower).fetch_max(OFFERED, Relaxed);
            }
        }
        self.reads_ours = self.reads_ours || self.offer(self.lower).load(Relaxed) == ATTACHED;
        self.reads_ours
    }

    /// What `invite` last said.
    #[inline(always)]
    pub fn reads_multicast_buffer(&self) -> bool {
        self.reads_ours
    }

    /// Sends a message whose payload is on a page of our multicast buffer, and returns its mark.
    pub fn post(&mut self, header: &Header, page: Page) -> io::Result<u64> {
        self.send_word(header, std::ptr::without_provenance(page.number))
            .map(|()| self.end.mark())
    }

    pub fn is_released(&mut self, mark: u64) -> bool {
        self.end.is_released(self.mapping.control(), mark)
    }

    pub fn has_spare(&self) -> bool {
        self.end.has_spare()
    }

    pub fn unreleased(&mut self) -> usize {
        self.end.unreleased(self.mapping.control()) as usize
    }

    fn offer(&self, of_lower: bool) -> &AtomicU32 {
        &self.mapping.front().offers[usize::from(of_lower)]
    }

    #[inline(always)]
    pub fn pick_up(&mut self) -> io::Result<()> {
        if self.has_borrowed && !self.loans(!self.lower).pick_up() {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        Ok(())
    }

    #[inline(always)]
    pub fn put_down(&mut self) {
        if self.has_borrowed {
            self.has_borrowed = false;
            self.loans(!self.lower).put_down();
        }
    }

    pub fn is_repaid(&mut self) -> bool {
        self.has_lent = self.has_lent && self.unreleased() > 0;
        !self.has_lent
    }

    pub fn recall(&mut self) {
        if !self.is_repaid() {
            self.loans(self.lower).recall();
        }
    }

    /// The loans that the lower end makes, or else the other.
    fn loans(&self, of_lower: bool) -> &Loans {
        &self.mapping.front().loans[usize::from(of_lower)]
    }

    /// Spins for a moment, or until the next message, of `bytes`, has come.
    #[inline(always)]
    pub fn linger(&mut self, bytes: usize) {
        self.poll_delay.keep();
        for looks in 0..LOOKS {
            self.prefetch(bytes);
            if self.has_message() {
                return self.poll_delay.learn(Some(looks));
            }
            std::hint::spin_loop();
        }
        self.poll_delay.learn(None);
    }

    /// Makes the rest of a short payload come with its stamp, not after it.
    #[inline(always)]
    fn prefetch(&self, bytes: usize) {
        lines(self.end.next_incoming(self.mapping.control()), bytes)
            .skip(1)
            .for_each(prefetch::to_read);
    }

    #[inline(always)]
    pub fn has_message(&mut self) -> bool {
        self.end.peek(self.mapping.control()).is_some()
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Option<Header> {
        let (header, _) = self.end.peek(self.mapping.control())?;
        Some(header)
    }

    pub fn shares_core(&self, core: u32) -> Option<bool> {
        self.end.shares_core(self.mapping.control(), core)
    }

    pub fn park(&mut self) -> io::Result<Handle> {
        if self.hung_up {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.end.park(self.mapping.control());
        Ok(self.bell.handle())
    }

    pub fn unpark(&mut self) {
        self.end.unpark(self.mapping.control());
        self.listen();
    }

    /// Reads the bell, which may bring the peer's multicast buffer, and says whether it had rung.
    fn listen(&mut self) -> bool {
        let heard = self.bell.read_with_segment(&mut [0; 64]);
        self.hung_up = match &heard {
            Ok((read, _)) => *read == 0,
            Err(error) => error.kind() != ErrorKind::WouldBlock && !os::is_exhausted(error),
        };
        let Ok((read, segment_handle)) = heard else {
            return false;
        };
        if let Some(Ok(pages)) = segment_handle
            .map(|segment_handle| Pages::attach(segment_handle, self.mapping.slot_bytes))
        {
            self.pages.get_or_insert(pages);
            self.offer(!self.lower).store(ATTACHED, Relaxed);
        }
        read > 0
    }
}
