//! Helpers for calling the Windows API.

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::core::BOOL;

/// The outcome of a call that returns zero when it fails.
pub(super) fn check(success: BOOL) -> io::Result<()> {
    if success == 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

/// The outcome of a call that returns a handle, or null when it fails.
///
/// # Safety
/// Unless it is null, `handle` is open and nothing else will close it.
pub(super) unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    check((!handle.is_null()).into())?;
    // SAFETY: it is not null, so the caller guarantees that it is open and ours.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// `text` in UTF-16, with a zero at its end.
pub(super) fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
