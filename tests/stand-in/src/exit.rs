//! `STAND_IN_EXIT_ERRORS`: the driver shuts down when the process exits, with work still queued.
//!
//! Exit handlers that run after that get `CUDA_ERROR_DEINITIALIZED` from every call, and the work never runs.

use std::sync::atomic::{AtomicBool, Ordering};

static SHUT_DOWN: AtomicBool = AtomicBool::new(false);

/// A test may call this itself, at any time.
#[unsafe(export_name = "standInShutDown")]
extern "C" fn shut_down() {
    SHUT_DOWN.store(true, Ordering::SeqCst);
}

/// Exit handlers run latest first, so this one precedes all that the program has registered so far.
pub fn shut_down_first_at_exit() {
    // SAFETY: the handler only stores to a static.
    unsafe { libc::atexit(shut_down) };
}

pub fn has_shut_down() -> bool {
    SHUT_DOWN.load(Ordering::SeqCst)
}
