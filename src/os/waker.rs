//! A waker made of two sockets, for the systems that have no `eventfd`.

use std::io;

#[cfg(unix)]
use super::unix::{socket::Socket, wait::Handle};
#[cfg(windows)]
use super::windows::{socket::Socket, wait::Handle};

/// Wakes a thread in [`wait`](super::wait). It is readable from `ring` until `clear`.
#[derive(Debug)]
pub(crate) struct Waker {
    writer: Socket,
    reader: Socket,
}

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        Socket::pair().map(|(writer, reader)| Self { writer, reader })
    }

    pub(crate) fn ring(&self) {
        // This fails only when the socket is full, and then the waker is ringing already.
        let _ = self.writer.write(&[1]);
    }

    /// Clear first and look for news afterwards, so that no ring is missed.
    pub(crate) fn clear(&self) {
        let mut rings = [0; 256];
        while self
            .reader
            .read(&mut rings)
            .is_ok_and(|count| count == rings.len())
        {}
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.reader.handle()
    }
}
