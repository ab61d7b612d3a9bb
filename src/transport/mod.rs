//! Links: a bounded queue of messages in each direction between two ranks.
//!
//! No call here blocks. A queue always has room for [`QUEUE_DEPTH`](crate::plan::QUEUE_DEPTH) messages
//! whatever the peer does, which is what the checker's proof of no deadlock rests on.

pub(crate) mod backoff;
mod connection;
mod header;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;
pub(crate) mod thread_pool;

use std::io;

use crate::os::{Handle, Interest};
pub(crate) use connection::Connection;
pub(crate) use header::{Fault, Header};
pub(crate) use shm::link::SharedLink;
pub(crate) use shm::multicast::{MulticastBuffer, Page, Reader};
use tcp::link::TcpLink;
pub use tcp::record::Protection;
pub(crate) use tcp::stream::{Stream, is_damage};

pub(crate) enum Link {
    Shared(SharedLink),
    Tcp(TcpLink),
}

impl Link {
    /// The size of the segment that a shared link needs for payloads of `slot_bytes`.
    pub fn segment_bytes(slot_bytes: usize) -> usize {
        shm::mapping::segment_bytes(slot_bytes)
    }

    /// One end of a link for payloads of up to `slot_bytes`. `is_lower` is true at the end whose rank is the lower.
    pub fn new(connection: Connection, slot_bytes: usize, is_lower: bool) -> io::Result<Self> {
        Ok(match connection {
            Connection::Shared { segment, socket } => {
                Self::Shared(SharedLink::new(segment, socket, slot_bytes, is_lower)?)
            }
            Connection::Tcp(sockets) => Self::Tcp(TcpLink::new(sockets)),
        })
    }

    /// Whether a message of `bytes` can be sent now.
    #[inline(always)]
    pub fn has_room(&mut self, bytes: usize) -> bool {
        match self {
            Self::Shared(link) => link.has_room(bytes),
            Self::Tcp(link) => link.has_room(),
        }
    }

    /// Where to build the next message, if the link has slots that can be written in place. With `reuse`,
    /// that may be the slot of the message being received, whose cache lines this core already owns.
    #[inline(always)]
    pub fn claim(&mut self, bytes: usize, reuse: bool) -> io::Result<Option<*mut u8>> {
        match self {
            Self::Shared(link) => link.claim(bytes, reuse).map(Some),
            Self::Tcp(_) => Ok(None),
        }
    }

    /// Sends the message in the claimed slot or, if the link gave none, the `bytes` at `payload`. If `is_followed`
    /// says that another message comes at once, a TCP link may hold this one until that message or `flush`.
    ///
    /// # Safety
    /// `has_room` and `claim` came first, for the same `bytes`. If `claim` gave no slot, `payload` is
    /// readable for that many bytes.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        header: &Header,
        payload: *const u8,
        bytes: usize,
        is_followed: impl FnOnce() -> bool,
    ) -> io::Result<()> {
        match self {
            Self::Shared(link) => {
                link.publish(header, bytes);
                Ok(())
            }
            Self::Tcp(link) => {
                // SAFETY: a TCP link never gives a slot, so the caller promises that the payload is readable.
                link.send(
                    header,
                    unsafe { raw_slice(payload.cast_mut(), bytes).as_ref() },
                    is_followed(),
                )
            }
        }
    }

    /// The link, if it is through shared memory.
    #[inline(always)]
    pub fn shared(&mut self) -> Option<&mut SharedLink> {
        match self {
            Self::Shared(link) => Some(link),
            Self::Tcp(_) => None,
        }
    }

    /// The payload of the next message, once it has come whole. It stays valid, and further calls return
    /// it again, until `release`. A link may put it straight at `destination`.
    ///
    /// # Safety
    /// `destination` is writable for `bytes`, and nothing else uses that memory until `release`.
    #[inline(always)]
    pub unsafe fn receive(
        &mut self,
        expected: &Header,
        bytes: usize,
        destination: Option<*mut u8>,
    ) -> Result<Option<*const u8>, Fault> {
        match self {
            Self::Shared(link) => link.receive(expected, bytes),
            Self::Tcp(link) => {
                // SAFETY: the caller promises that `destination` is writable and not otherwise in use.
                let destination = destination.map(|at| unsafe { raw_slice(at, bytes).as_mut() });
                link.receive(expected, bytes, destination)
            }
        }
    }

    /// The header of the next message, once that has come, for a receiver that does not know what to expect.
    /// The message stays in the link until it has been received and released.
    #[inline(always)]
    pub fn peek(&mut self) -> io::Result<Option<Header>> {
        match self {
            Self::Shared(link) => Ok(link.peek()),
            Self::Tcp(link) => link.peek(),
        }
    }

    /// Releases the message that `receive` returned, so that its memory can be reused.
    #[inline(always)]
    pub fn release(&mut self) {
        match self {
            Self::Shared(link) => link.release(),
            Self::Tcp(link) => link.release(),
        }
    }

    /// Wakes a sleeping peer, or hands unsent bytes to the OS, and says whether nothing is left to do.
    /// It must follow a `SeqCst` fence, and come before the caller waits or leaves.
    #[inline(always)]
    pub fn flush(&mut self) -> io::Result<bool> {
        match self {
            Self::Shared(link) => {
                link.wake_peer();
                Ok(true)
            }
            Self::Tcp(link) => link.flush(),
        }
    }

    /// Asks to be woken when the link becomes ready for `interest`, and says what to wait on. The caller
    /// must try once more before it sleeps. Fails if the peer had gone before the last try.
    pub fn park(&mut self, interest: Interest) -> io::Result<(Handle, Interest)> {
        match self {
            Self::Shared(link) => Ok((link.park()?, Interest::Read)),
            Self::Tcp(link) => link.park(interest),
        }
    }

    /// Undoes `park`.
    pub fn unpark(&mut self) {
        if let Self::Shared(link) = self {
            link.unpark();
        }
    }

    /// Tells the peer which `core` this end runs on, and says whether the peer needs that same core to make the link
    /// ready for `interest`. Returns `None` if the peer's core is unknown.
    pub fn needs_core(&mut self, core: u32, interest: Interest) -> Option<bool> {
        let Self::Shared(link) = self else {
            return None;
        };
        let shares_core = link.shares_core(core);
        if interest == Interest::Read && link.peek().is_some() {
            Some(false)
        } else {
            shares_core
        }
    }

    /// The bytes that a TCP link has sent and received. It is 0 for shared memory, where messages arrive whole.
    pub fn traffic(&self) -> u64 {
        if let Self::Tcp(link) = self {
            link.traffic()
        } else {
            0
        }
    }
}

/// An empty buffer may have a null address, and a slice may not.
fn raw_slice(start: *mut u8, bytes: usize) -> std::ptr::NonNull<[u8]> {
    let start = std::ptr::NonNull::new(start).unwrap_or(std::ptr::NonNull::dangling());
    std::ptr::NonNull::slice_from_raw_parts(start, bytes)
}
