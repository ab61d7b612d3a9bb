//! Anonymous shared memory. It has no name in any file system, so nothing outlives its last user.

use std::io;
use std::os::fd::OwnedFd;

use memmap2::MmapRaw;

/// A mapping of shared memory: page-aligned, and zeroed at first. It holds no descriptor.
#[derive(Debug)]
pub(crate) struct Segment(MmapRaw);

/// The right to map a segment. It can be sent over a local socket.
#[derive(Debug)]
pub(crate) struct Ticket(pub(super) OwnedFd);

impl Segment {
    /// A segment that no other process can attach.
    pub(crate) fn create(bytes: usize) -> io::Result<Self> {
        Ok(Self::create_with_ticket(bytes)?.0)
    }

    /// A segment, and the ticket with which a peer attaches it.
    pub(crate) fn create_with_ticket(bytes: usize) -> io::Result<(Self, Ticket)> {
        let file = super::local::anonymous_file(bytes as u64)?;
        Ok((Self(MmapRaw::map_raw(&file)?), Ticket(file)))
    }

    /// Maps the whole of a peer's segment.
    pub(crate) fn attach(ticket: Ticket) -> io::Result<Self> {
        MmapRaw::map_raw(&ticket.0).map(Self)
    }

    /// The first byte. It stays valid, at the same address, until the segment is dropped.
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// The length in bytes, which some systems round up to whole pages.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}
