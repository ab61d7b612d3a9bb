//! Anonymous shared memory: a section with no name, which ends with its last handle and view.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::null;

use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_WRITE, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile, PAGE_READWRITE,
    UnmapViewOfFile,
};

use super::api::{check, own, wide};
use super::user;

/// A mapping of shared memory: page-aligned, and zeroed at first. It holds no handle.
#[derive(Debug)]
pub(crate) struct Segment {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: a view belongs to the process, not to a thread, and this type never touches its bytes.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// The right to map a segment. It can be sent over a local socket.
#[derive(Debug)]
pub(crate) struct SegmentHandle(pub(super) OwnedHandle);

impl SegmentHandle {
    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }
}

impl Segment {
    /// A segment, and the handle with which a peer attaches it.
    pub(crate) fn create_with_handle(bytes: usize) -> io::Result<(Self, SegmentHandle)> {
        let section = create_section(None, bytes as u64)?;
        Ok((Self::map(&section, bytes)?, SegmentHandle(section)))
    }

    /// Maps the first `bytes` of a peer's segment, which some systems have rounded up to whole pages.
    pub(crate) fn attach(segment_handle: SegmentHandle, bytes: usize) -> io::Result<Self> {
        Self::map(&segment_handle.0, bytes)
    }

    pub(super) fn map(section: &OwnedHandle, bytes: usize) -> io::Result<Self> {
        // SAFETY: the handle is open, and the system chooses an address that is free. It refuses a view
        // that is longer than the section.
        let view =
            unsafe { MapViewOfFile(section.as_raw_handle(), FILE_MAP_WRITE, 0, 0, bytes) }.Value;
        check((!view.is_null()).into())?;
        Ok(Self {
            start: view.cast(),
            bytes,
        })
    }

    /// The first byte. It stays valid, at the same address, until the segment is dropped.
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the start of a view, and its address was promised only until now.
        unsafe {
            UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS {
                Value: self.start.cast(),
            })
        };
    }
}

/// A section of this user's. If one has that name already, it is opened instead. A section cannot shrink.
pub(super) fn create_section(name: Option<&str>, bytes: u64) -> io::Result<OwnedHandle> {
    let high = (bytes >> 32) as u32;
    let low = bytes as u32;
    let name = name.map(wide);
    let name = name.as_ref().map_or(null(), Vec::as_ptr);
    // SAFETY: the name is null or ends in a zero, both pointers outlive the call, and the handle is fresh.
    user::privately(|access| unsafe {
        own(CreateFileMappingW(
            INVALID_HANDLE_VALUE,
            access,
            PAGE_READWRITE,
            high,
            low,
            name,
        ))
    })
}
