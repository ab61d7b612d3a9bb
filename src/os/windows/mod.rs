//! Windows: sections backed by the paging file, TCP over loopback as the local socket, and `WSAPoll`.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod local;
mod machine;
#[cfg(feature = "cli")]
pub(crate) mod process_group;
mod segment;
mod socket;
mod user;
mod wait;

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::core::BOOL;

pub(crate) use super::waker::Waker;
pub(crate) use machine::{
    allowed_cpus, current_core, host_name, is_exhausted, launcher_pid, leave_core, machine_id,
};
pub(crate) use machine::{
    file_size_limit, is_this_process, process_tag, raise_descriptor_limit, was_set_at_launch,
};
pub(crate) use segment::{Segment, SegmentHandle};
pub(crate) use socket::{Listener, Socket};
pub(crate) use user::user_id;
pub(crate) use wait::{Handle, Poller, wait};

/// The outcome of a call that returns zero when it fails.
fn check(success: BOOL) -> io::Result<()> {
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
unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    check((!handle.is_null()).into())?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
