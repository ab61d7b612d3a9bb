//! Several connections to one peer, used as one stream of bytes.
//!
//! The stream is dealt out in stripes, so both ends know from a byte's position which socket carries it.
//! The kernel sends the stripes side by side. That pays where a network limits each flow, and lets
//! several cores take the packets in.

use std::io::{self, IoSlice};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::{Handle, Interest, Socket};

/// A quarter of a tile, so that one message keeps four sockets busy.
const STRIPE_BYTES: usize = 64 << 10;

/// Its calls are those of a [`Socket`]. One thread at a time may read, and one write.
#[derive(Debug)]
pub(crate) struct StripedSockets {
    sockets: Vec<Socket>,
    /// For each [`Interest`], the position of the next byte within one stripe of every socket.
    positions: [AtomicUsize; 2],
}

impl From<Socket> for StripedSockets {
    fn from(socket: Socket) -> Self {
        Self {
            sockets: vec![socket],
            positions: Default::default(),
        }
    }
}

impl StripedSockets {
    /// Takes in the sockets of another. Neither has been used, and the peer joins its ends in the same order.
    pub fn join(&mut self, other: Self) {
        self.sockets.extend(other.sockets);
    }

    pub fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.deal(Interest::Read, buffer.len(), |socket, from, to| {
            socket.read(&mut buffer[from..to])
        })
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.deal(Interest::Write, bytes.len(), |socket, from, to| {
            socket.write(&bytes[from..to])
        })
    }

    /// Writes `head` and then `body`, without joining them first.
    pub fn write_both(&self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        self.deal(
            Interest::Write,
            head.len() + body.len(),
            |socket, from, to| {
                let head_part = &head[from.min(head.len())..to.min(head.len())];
                let body_part =
                    &body[from.saturating_sub(head.len())..to.saturating_sub(head.len())];
                socket.write_vectored(&[IoSlice::new(head_part), IoSlice::new(body_part)])
            },
        )
    }

    /// What to wait on until the next byte can be read or written.
    pub fn awaited(&self, interest: Interest) -> (Handle, Interest) {
        (
            self.sockets[self.positions[interest as usize].load(Relaxed) / STRIPE_BYTES].handle(),
            interest,
        )
    }

    /// Moves up to `len` bytes, stripe by stripe, until a socket takes or gives less than it is asked.
    #[inline]
    fn deal(
        &self,
        interest: Interest,
        len: usize,
        mut transfer: impl FnMut(&Socket, usize, usize) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if let [only] = &self.sockets[..] {
            return transfer(only, 0, len);
        }
        let (position, mut done) = (&self.positions[interest as usize], 0);
        loop {
            let at = position.load(Relaxed);
            let end = len.min(done + STRIPE_BYTES - at % STRIPE_BYTES);
            let moved = match transfer(&self.sockets[at / STRIPE_BYTES], done, end) {
                Err(error) if done > 0 && error.kind() == io::ErrorKind::WouldBlock => 0,
                other => other?,
            };
            position.store((at + moved) % (STRIPE_BYTES * self.sockets.len()), Relaxed);
            done += moved;
            if done < end || done == len {
                return Ok(done);
            }
        }
    }
}
