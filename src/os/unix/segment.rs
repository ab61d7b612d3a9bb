//! Anonymous shared memory. It has no name in any file system, so nothing outlives its last user.

use std::io;
use std::os::fd::OwnedFd;

use memmap2::{MmapOptions, MmapRaw};

/// A mapping of shared memory: page-aligned, and zeroed at first. It holds no descriptor.
#[derive(Debug)]
pub(crate) struct Segment(MmapRaw);

/// The right to map a segment. It can be sent over a local socket.
#[derive(Debug)]
pub(crate) struct SegmentHandle(pub(super) OwnedFd);

impl SegmentHandle {
    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }
}

impl Segment {
    /// A segment, and the segment handle with which a peer attaches it.
    pub(crate) fn create_with_handle(bytes: usize) -> io::Result<(Self, SegmentHandle)> {
        let file = super::local::anonymous_file(bytes as u64)?;
        Ok((Self::map(&file, bytes)?, SegmentHandle(file)))
    }

    /// Maps the first `bytes` of a peer's segment, which some systems have rounded up to whole pages.
    pub(crate) fn attach(segment_handle: SegmentHandle, bytes: usize) -> io::Result<Self> {
        if (rustix::fs::fstat(&segment_handle.0)?.st_size as u64) < bytes as u64 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the segment is too short",
            ));
        }
        Self::map(&segment_handle.0, bytes)
    }

    fn map(file: &OwnedFd, bytes: usize) -> io::Result<Self> {
        MmapOptions::new().len(bytes).map_raw(file).map(Self)
    }

    /// The first byte. It stays valid, at the same address, until the segment is dropped.
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}
