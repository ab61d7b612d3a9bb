//! Anonymous shared memory. It has no name in any file system, so nothing outlives its last user.
//!
//! The kernel counts it as a file all the same, and kills a process that exceeds `ulimit -f` with
//! `SIGXFSZ`. Under such a limit a segment is therefore made of several files, mapped side by side.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::machine::file_size_limit;

/// The most descriptors that one message on a local socket can carry.
pub(super) const MOST_FILES: usize = 253;

/// The length of every file but the last is a multiple of this. Under a lower limit, no segment is made.
const FILE_UNIT: u64 = 256 << 10;

/// A mapping of shared memory: page-aligned, and zeroed at first. It holds no descriptor.
#[derive(Debug)]
pub(crate) struct Segment(MmapRaw);

/// The right to map a segment. It can be sent over a local socket.
#[derive(Debug)]
pub(crate) struct SegmentHandle(pub(super) Vec<OwnedFd>);

impl SegmentHandle {
    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        let files = self.0.iter().map(OwnedFd::try_clone);
        files.collect::<io::Result<_>>().map(Self)
    }
}

impl Segment {
    /// A segment, and the handle with which a peer attaches it.
    pub(crate) fn create_with_handle(bytes: usize) -> io::Result<(Self, SegmentHandle)> {
        let total = bytes as u64;
        let longest = file_size_limit() / FILE_UNIT * FILE_UNIT;
        if longest == 0 || total.div_ceil(longest) > MOST_FILES as u64 {
            let cause = "the limit on the size of files (ulimit -f) is too low for shared memory";
            return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
        }
        let files = (0..total.div_ceil(longest))
            .map(|nth| super::local::anonymous_file(longest.min(total - nth * longest)));
        let segment_handle = SegmentHandle(files.collect::<io::Result<_>>()?);
        Ok((Self::map(&segment_handle, bytes)?, segment_handle))
    }

    /// Maps the first `bytes` of a peer's segment, which some systems have rounded up to whole pages.
    pub(crate) fn attach(segment_handle: SegmentHandle, bytes: usize) -> io::Result<Self> {
        Self::map(&segment_handle, bytes)
    }

    fn map(segment_handle: &SegmentHandle, bytes: usize) -> io::Result<Self> {
        // This reserves the addresses. The files then take their place, one after another.
        let segment = Self(MmapOptions::new().len(bytes).map_anon()?.into());
        let mut mapped = 0;
        for file in &segment_handle.0 {
            let length = (rustix::fs::fstat(file)?.st_size as usize).min(bytes - mapped);
            let start = segment.as_ptr().wrapping_add(mapped).cast();
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the range lies inside `segment`, which nothing has used yet and which unmaps it in
            // the end. The kernel refuses an empty range, and a start that is not on a page boundary.
            unsafe {
                mmap(
                    start,
                    length,
                    access,
                    MapFlags::SHARED | MapFlags::FIXED,
                    file,
                    0,
                )?
            };
            mapped += length;
        }
        if mapped < bytes {
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                "the segment is too short",
            ));
        }
        Ok(segment)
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
