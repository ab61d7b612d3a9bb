//! A link over shared memory: the protocol of `slots` laid out in a segment, with a socket to wake by.

use std::io::{self, ErrorKind, IoSlice};

use super::slots::{Board, End, INLINE_BYTES, Payload, SLOTS};
use super::{Fault, Header};
use crate::os::{Handle, Segment, Socket};

const FIRST_SLOT: usize = size_of::<Board>();

pub(super) fn segment_bytes(slot_bytes: usize) -> usize {
    FIRST_SLOT + SLOTS * slot_bytes
}

pub(crate) struct SharedLink {
    end: End,
    mapping: Mapping,
    bell: Socket,
    /// Whether the bell has been found closed. What the peer sent before may still wait in the ring.
    hung_up: bool,
}

/// A segment that is known to be large enough.
struct Mapping {
    segment: Segment,
    slot_bytes: usize,
}

impl Mapping {
    #[inline(always)]
    fn board(&self) -> &Board {
        // SAFETY: `SharedLink::new` checked the segment's size, and a mapping is aligned to a page. It
        // starts as zeros, any bytes are a valid `Board`, and every field of it allows shared mutation.
        unsafe { &*self.segment.as_ptr().cast() }
    }

    /// The address of a payload, if `bytes` fit there.
    #[inline(always)]
    fn locate(&self, payload: Option<Payload>, bytes: usize) -> io::Result<*mut u8> {
        match payload {
            Some(Payload::Inline(address)) if bytes <= INLINE_BYTES => Ok(address),
            Some(Payload::Slot(slot)) if usize::from(slot) < SLOTS && bytes <= self.slot_bytes => {
                Ok(self.segment.as_ptr().wrapping_add(FIRST_SLOT + usize::from(slot) * self.slot_bytes))
            }
            _ => Err(damaged()),
        }
    }
}

#[cold]
fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the memory shared with it is damaged")
}

impl SharedLink {
    pub fn new(segment: Segment, bell: Socket, slot_bytes: usize, lower: bool) -> io::Result<Self> {
        if segment.len() < segment_bytes(slot_bytes) {
            return Err(damaged());
        }
        Ok(Self { end: End::new(lower), mapping: Mapping { segment, slot_bytes }, bell, hung_up: false })
    }

    #[inline(always)]
    pub fn has_room(&mut self, bytes: usize) -> bool {
        self.end.has_room(self.mapping.board(), bytes)
    }

    #[inline(always)]
    pub fn claim(&mut self, bytes: usize, reuse: bool) -> io::Result<*mut u8> {
        self.mapping.locate(self.end.claim(self.mapping.board(), bytes, reuse), bytes)
    }

    #[inline(always)]
    pub fn publish(&mut self, header: &Header) {
        self.end.publish(self.mapping.board(), header);
        // Without a fence this may miss a peer that is just falling asleep; `Link::settle` catches that.
        self.wake_peer();
    }

    #[inline(always)]
    pub fn receive(&mut self, expected: &Header, bytes: usize) -> Result<Option<*const u8>, Fault> {
        match self.end.peek(self.mapping.board(), bytes) {
            None => Ok(None),
            Some((header, _)) if header != *expected => Err(Fault::Unexpected(header)),
            Some((_, payload)) => Ok(Some(self.mapping.locate(Some(payload), bytes)?)),
        }
    }

    #[inline(always)]
    pub fn release(&mut self) {
        self.end.release(self.mapping.board());
    }

    #[inline(always)]
    pub fn wake_peer(&self) {
        if self.end.must_wake(self.mapping.board()) {
            // A full bell has rung already, and a closed one has nobody to wake.
            _ = self.bell.write_vectored(&[IoSlice::new(&[1])]);
        }
    }

    pub fn has_message(&mut self) -> bool {
        self.end.peek(self.mapping.board(), 0).is_some()
    }

    pub fn shares_core(&self, core: u32) -> bool {
        self.end.shares_core(self.mapping.board(), core)
    }

    pub fn doze(&mut self) -> io::Result<Handle> {
        if self.hung_up {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.end.doze(self.mapping.board());
        Ok(self.bell.handle())
    }

    pub fn rise(&mut self) {
        self.end.rise(self.mapping.board());
        self.hung_up =
            self.bell.read(&mut [0; 64]).map_or_else(|e| e.kind() != ErrorKind::WouldBlock, |read| read == 0);
    }
}
