//! One end of a link through shared memory: sending, receiving, sleeping and waking.

use std::io::{self, ErrorKind};

use super::mapping::Mapping;
use super::multicast::Multicast;
use super::prefetch;
use super::queue::{INLINE_BYTES, LinkEnd, PREFIX_BYTES, Payload};
use crate::os::{self, Handle, Segment, Socket};
use crate::transport::header::{Fault, Header};

pub(crate) struct SharedLink {
    pub(super) end: LinkEnd,
    pub(super) mapping: Mapping,
    /// A local socket to the peer. A byte on it wakes the peer, and it closes when the peer's process ends.
    pub(super) socket: Socket,
    /// Whether the socket has been found closed. What the peer sent before may still be in the queue.
    hung_up: bool,
    pub(super) multicast: Multicast,
}

/// The cache lines that a message of `bytes` takes in its cell.
#[inline(always)]
fn lines(cell: *const u8, bytes: usize) -> impl Iterator<Item = *const u8> {
    let len = PREFIX_BYTES + if bytes <= INLINE_BYTES { bytes } else { 0 };
    // With a constant bound the compiler unrolls the loop into a few comparisons.
    (0..(PREFIX_BYTES + INLINE_BYTES) / 64)
        .take_while(move |line| 64 * line < len)
        .map(move |line| cell.wrapping_add(64 * line))
}

impl SharedLink {
    pub fn new(
        segment: Segment,
        socket: Socket,
        slot_bytes: usize,
        is_lower: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            end: LinkEnd::new(is_lower),
            mapping: Mapping::new(segment, slot_bytes)?,
            socket,
            hung_up: false,
            multicast: Multicast::new(is_lower),
        })
    }

    #[inline(always)]
    pub fn has_room(&mut self, bytes: usize) -> bool {
        self.end.has_room(self.mapping.queues(), bytes)
    }

    #[inline(always)]
    pub fn claim(&mut self, bytes: usize, reuse: bool) -> io::Result<*mut u8> {
        let payload = self.end.claim(self.mapping.queues(), bytes, reuse);
        self.mapping.locate(payload, bytes)
    }

    #[inline(always)]
    pub fn publish(&mut self, header: &Header, bytes: usize) {
        self.end.publish(self.mapping.queues(), header);
        // Prefetch the next cell's cache lines for writing. The next message is likely to be as long as this one.
        lines(self.end.next_outgoing(self.mapping.queues()), bytes).for_each(prefetch::to_write);
        // Without a fence this may miss a peer that is just falling asleep; `Link::flush` catches that.
        self.wake_peer();
    }

    #[inline(always)]
    pub fn receive(&mut self, expected: &Header, bytes: usize) -> Result<Option<*const u8>, Fault> {
        self.prefetch(bytes);
        let payload = match self.end.peek(self.mapping.queues()) {
            None => return Ok(None),
            Some((header, _)) if header != *expected => return Err(Fault::Unexpected(header)),
            Some((_, payload)) => payload,
        };
        if bytes > INLINE_BYTES {
            match payload {
                // A long message without a slot is on a page of the peer's multicast buffer.
                Payload::Inline(cell) => return Ok(Some(self.locate_page(cell, bytes)?)),
                Payload::Slot(_) => self.accept_offer(),
            }
        }
        Ok(Some(self.mapping.locate(Some(payload), bytes)?))
    }

    #[inline(always)]
    pub fn peek(&mut self) -> Option<Header> {
        let (header, _) = self.end.peek(self.mapping.queues())?;
        Some(header)
    }

    #[inline(always)]
    pub fn release(&mut self) {
        self.end.release(self.mapping.queues());
    }

    /// Spins for a moment, or until the next message, of `bytes`, has come.
    #[inline(always)]
    pub fn spin_for_message(&mut self, bytes: usize) {
        /// These polls take about as long as a short message and its answer between distant cores.
        const POLLS: usize = 32;
        for _ in 0..POLLS {
            self.prefetch(bytes);
            if self.peek().is_some() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// Fetches the rest of a short payload together with its stamp, so that the cache misses overlap.
    #[inline(always)]
    fn prefetch(&self, bytes: usize) {
        let cell = self.end.next_incoming(self.mapping.queues());
        lines(cell, bytes).skip(1).for_each(prefetch::to_read);
    }

    pub fn shares_core(&self, core: u32) -> Option<bool> {
        self.end.shares_core(self.mapping.queues(), core)
    }

    #[inline(always)]
    pub fn wake_peer(&self) {
        if self.end.must_wake(self.mapping.queues()) {
            // If the socket is full, the peer is being woken already. If it is closed, the peer has gone.
            _ = self.socket.write(&[1]);
        }
    }

    pub fn park(&mut self) -> io::Result<Handle> {
        if self.hung_up {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.end.park(self.mapping.queues());
        Ok(self.socket.handle())
    }

    pub fn unpark(&mut self) {
        self.end.unpark(self.mapping.queues());
        self.read_socket();
    }

    /// Reads what has come on the socket, which may include the handle of the peer's multicast buffer.
    /// Says whether there was anything.
    pub(super) fn read_socket(&mut self) -> bool {
        let result = self.socket.read_with_segment(&mut [0; 64]);
        self.hung_up = match &result {
            Ok((read, _)) => *read == 0,
            Err(error) => error.kind() != ErrorKind::WouldBlock && !os::is_exhausted(error),
        };
        let Ok((read, handle)) = result else {
            return false;
        };
        if let Some(handle) = handle {
            self.attach_pages(handle);
        }
        read > 0
    }
}
