//! Who this process is, and how to make and recognise objects that belong to it alone.
//!
//! "User" means the owner in the process's token. For an elevated process that is the group of
//! administrators, so elevated and ordinary processes count as different users.

use std::ffi::c_void;
use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::null_mut;
use std::sync::OnceLock;

use sha2::{Digest, Sha256};
use windows_sys::Win32::Foundation::LocalFree;
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, GetSecurityInfo,
    SDDL_REVISION_1, SE_KERNEL_OBJECT,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, OWNER_SECURITY_INFORMATION, PSID, SECURITY_ATTRIBUTES, TOKEN_OWNER,
    TOKEN_QUERY, TokenOwner,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use super::api::{check, own, wide};

/// A number that differs between the users of this host.
pub(crate) fn user_id() -> u32 {
    let digest = Sha256::digest(this_user().unwrap_or_default());
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]])
}

/// Calls `create` with the attributes of an object that only this user can open and no child inherits.
pub(super) fn privately<T>(
    create: impl FnOnce(&SECURITY_ATTRIBUTES) -> io::Result<T>,
) -> io::Result<T> {
    let user = this_user()?;
    let text = wide(&format!("O:{user}D:P(A;;GA;;;{user})"));
    let mut descriptor = Allocation(null_mut());
    // SAFETY: `text` ends in a zero, the result goes to a live pointer, and its size is optional.
    check(unsafe {
        ConvertStringSecurityDescriptorToSecurityDescriptorW(
            text.as_ptr(),
            SDDL_REVISION_1,
            &mut descriptor.0,
            null_mut(),
        )
    })?;
    create(&SECURITY_ATTRIBUTES {
        nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
        lpSecurityDescriptor: descriptor.0,
        bInheritHandle: 0,
    })
}

/// Fails unless this user owns `object`. Nobody else can make an object with that owner.
pub(super) fn require_ours(object: &OwnedHandle) -> io::Result<()> {
    let mut owner = null_mut();
    let mut descriptor = Allocation(null_mut());
    // SAFETY: the handle is open, and the parts that are not asked for may be null. `owner` points
    // into `descriptor`, which outlives its use.
    let owner = unsafe {
        let handle = object.as_raw_handle();
        let wanted = OWNER_SECURITY_INFORMATION;
        match GetSecurityInfo(
            handle,
            SE_KERNEL_OBJECT,
            wanted,
            &mut owner,
            null_mut(),
            null_mut(),
            null_mut(),
            &mut descriptor.0,
        ) {
            0 => sid_to_string(owner)?,
            code => return Err(io::Error::from_raw_os_error(code as i32)),
        }
    };
    if owner == this_user()? {
        Ok(())
    } else {
        Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "it is another user's",
        ))
    }
}

fn this_user() -> io::Result<&'static str> {
    static USER: OnceLock<String> = OnceLock::new();
    if let Some(user) = USER.get() {
        return Ok(user);
    }
    // Room for a pointer and the longest identifier, which has 68 bytes.
    let mut token = null_mut();
    let mut answer = [0_usize; 32];
    let mut length = 0;
    // SAFETY: the token is fresh. `answer` is as long as is stated and aligned for a `TOKEN_OWNER`, which
    // on success it starts with, and which points at an identifier further on in it.
    let user = unsafe {
        check(OpenProcessToken(
            GetCurrentProcess(),
            TOKEN_QUERY,
            &mut token,
        ))?;
        let token = own(token)?;
        let bytes = size_of_val(&answer) as u32;
        let place = answer.as_mut_ptr();
        check(GetTokenInformation(
            token.as_raw_handle(),
            TokenOwner,
            place.cast(),
            bytes,
            &mut length,
        ))?;
        sid_to_string((*place.cast::<TOKEN_OWNER>()).Owner)?
    };
    Ok(USER.get_or_init(|| user))
}

/// A security identifier as text.
///
/// # Safety
/// `identifier` is null, or points at one.
unsafe fn sid_to_string(identifier: PSID) -> io::Result<String> {
    if identifier.is_null() {
        return Ok(String::new());
    }
    let mut text = null_mut();
    // SAFETY: the caller guarantees a valid identifier. On success `text` is ours, and ends in a zero.
    unsafe {
        check(ConvertSidToStringSidW(identifier, &mut text))?;
        let _text = Allocation(text.cast());
        let length = (0..).take_while(|&at| *text.add(at) != 0).count();
        Ok(String::from_utf16_lossy(std::slice::from_raw_parts(
            text, length,
        )))
    }
}

/// Memory that the system allocated for an answer, or null.
struct Allocation(*mut c_void);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from `LocalAlloc` or is null, and nothing else frees it.
        unsafe { LocalFree(self.0) };
    }
}
