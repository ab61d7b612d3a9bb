//! A waker made of two sockets, for the systems that have no `eventfd`.

use std::io;

#[cfg(unix)]
use super::unix::{socket::Socket, wait::Handle};
#[cfg(windows)]
use super::windows::{socket::Socket, wait::Handle};

/// Wakes a thread in [`wait`](super::wait). It is readable from `wake` until `clear`.
#[derive(Debug)]
pub(crate) struct Waker {
    writer: Socket,
    reader: Socket,
}

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        Socket::pair().map(|(writer, reader)| Self { writer, reader })
    }

    pub(crate) fn wake(&self) {
        // This fails only when the socket is full, and then the waker is readable already.
        let _ = self.writer.write(&[1]);
    }

    /// Clear first and look for news afterwards, so that no wake-up is missed.
    pub(crate) fn clear(&self) {
        let mut bytes = [0; 256];
        while self
            .reader
            .read(&mut bytes)
            .is_ok_and(|count| count == bytes.len())
        {}
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.reader.handle()
    }
}
