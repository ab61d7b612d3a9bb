//! Several connections to one peer, used as one stream of bytes.
//!
//! The stream moves to the next socket after every [`INTERLEAVE_BYTES`]. So both ends know from a byte's
//! position which socket carries it. Several sockets help where a network limits each flow, and they let
//! several cores process the incoming packets.

use std::io::{self, IoSlice};
use std::ops::Range;

use crate::os::{Handle, Interest, Socket};

/// A quarter of a tile, so that one message keeps four sockets busy.
const INTERLEAVE_BYTES: usize = 64 << 10;

/// Its calls behave like those of a [`Socket`].
#[derive(Debug)]
pub(super) struct SocketSet {
    sockets: Vec<Socket>,
    /// For each [`Interest`], the number of bytes so far.
    positions: [u64; 2],
}

impl From<Socket> for SocketSet {
    fn from(socket: Socket) -> Self {
        Self {
            sockets: vec![socket],
            positions: [0; 2],
        }
    }
}

impl SocketSet {
    pub fn join(&mut self, other: Self) {
        self.sockets.extend(other.sockets);
    }

    pub fn first(&self) -> &Socket {
        &self.sockets[0]
    }

    pub fn all(&self) -> &[Socket] {
        &self.sockets
    }

    pub fn into_first(mut self) -> Socket {
        self.sockets.swap_remove(0)
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer(Interest::Read, buffer.len(), |socket, part| {
            socket.read(&mut buffer[part])
        })
    }

    /// Writes `head` and then `tail`, without joining them first.
    pub fn write(&mut self, head: &[u8], tail: &[u8]) -> io::Result<usize> {
        let split = head.len();
        self.transfer(Interest::Write, split + tail.len(), |socket, part| {
            let head = &head[part.start.min(split)..part.end.min(split)];
            let tail = &tail[part.start.saturating_sub(split)..part.end.saturating_sub(split)];
            if tail.is_empty() {
                socket.write(head)
            } else {
                socket.write_vectored(&[IoSlice::new(head), IoSlice::new(tail)])
            }
        })
    }

    /// What to wait on until the next byte can be read or written.
    pub fn awaited(&self, interest: Interest) -> (Handle, Interest) {
        (self.current(interest).handle(), interest)
    }

    pub fn traffic(&self) -> u64 {
        self.positions.iter().sum()
    }

    /// The socket that carries the next byte.
    fn current(&self, interest: Interest) -> &Socket {
        let interval = self.positions[interest as usize] / INTERLEAVE_BYTES as u64;
        &self.sockets[(interval % self.sockets.len() as u64) as usize]
    }

    /// Moves up to `len` bytes, on one socket after another, until a socket takes or gives less than it is asked.
    #[inline]
    fn transfer(
        &mut self,
        interest: Interest,
        len: usize,
        mut call: impl FnMut(&Socket, Range<usize>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if let [only] = &self.sockets[..] {
            let moved = call(only, 0..len)?;
            self.positions[interest as usize] += moved as u64;
            return Ok(moved);
        }
        let mut done = 0;
        loop {
            let used = (self.positions[interest as usize] % INTERLEAVE_BYTES as u64) as usize;
            let end = len.min(done + INTERLEAVE_BYTES - used);
            let moved = match call(self.current(interest), done..end) {
                Err(error) if done > 0 && error.kind() == io::ErrorKind::WouldBlock => 0,
                other => other?,
            };
            self.positions[interest as usize] += moved as u64;
            done += moved;
            if done < end || done == len {
                return Ok(done);
            }
        }
    }
}
