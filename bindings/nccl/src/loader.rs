//! Notices a CUDA driver that the program loads after it has made a communicator.
//!
//! Asking the loader costs far more than a call on host memory, and takes a lock that all threads share. But
//! the loader appends each library to a linked list, so while the last entry has no successor, nothing is new.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ringfold::cuda;

/// The start of `struct link_map` in `link.h`.
#[repr(C)]
struct Entry {
    _base_name_and_dynamic_section: [usize; 3],
    next: AtomicPtr<Entry>,
}

/// An entry that is never freed, and that neither is the driver's nor follows it. Null at first.
static SEEN_UP_TO: AtomicPtr<Entry> = AtomicPtr::new(null_mut());

/// [`cuda::is_driver_loaded`], at the cost of two loads while the program has loaded nothing new.
#[inline(always)]
pub fn has_driver() -> bool {
    let last = SEEN_UP_TO.load(Acquire);
    // SAFETY: the entry is never freed, and the loader changes this field by storing one aligned word.
    (last.is_null() || !unsafe { &(*last).next }.load(Relaxed).is_null()) && look_again()
}

#[cold]
fn look_again() -> bool {
    if cuda::is_driver_loaded() {
        return true;
    }
    // Another thread may load it before the end of the list has been found, so that comes first.
    let (last, is_loaded) = (keep_last_entry(), cuda::is_driver_loaded());
    if !is_loaded {
        SEEN_UP_TO.store(last, Release);
    }
    is_loaded
}

/// The entry of the library that was loaded last, which now stays loaded. Null if it has just gone.
fn keep_last_entry() -> *mut Entry {
    unsafe extern "C" fn note(
        library: *mut libc::dl_phdr_info,
        _: usize,
        name: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a library with its name, and the pointer that it is given below.
        unsafe { *name.cast::<CString>() = CStr::from_ptr((*library).dlpi_name).to_owned() };
        0
    }
    let (mut name, mut entry) = (CString::default(), null_mut::<Entry>());
    // SAFETY: `note` gets the type that it expects, `RTLD_NOLOAD` loads nothing, and `dlinfo` stores one pointer.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut name).cast());
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if !library.is_null() {
            libc::dlinfo(library, libc::RTLD_DI_LINKMAP, (&raw mut entry).cast());
        }
    }
    entry
}
