//! Leaving when the process exits. Only Linux has the hook.
//!
//! Many programs never destroy their communicators. What they have sent from host memory arrives anyway, but
//! what a GPU has sent may still be on its way through a proxy thread, which the exit would cut off.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

pub trait LeavesAtExit: Sync {
    fn is_closed(&self) -> bool;

    /// Tells the other ranks that this one leaves, unless a call is in progress. It frees nothing.
    fn leave_if_idle(&self);
}

static OPEN: Mutex<Vec<&'static dyn LeavesAtExit>> = Mutex::new(Vec::new());
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Unlike `atexit`, this comes after all of the program's own handlers, which may still communicate.
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".fini_array"))]
static AT_EXIT: extern "C" fn() = leave_all;

/// Makes the communicator leave at exit, if it is still open then.
pub fn remember(communicator: &'static dyn LeavesAtExit) {
    // A linker takes the hook from the static library only if something refers to it.
    std::hint::black_box(&AT_EXIT);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|known| !known.is_closed());
    open.push(communicator);
}

pub fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

extern "C" fn leave_all() {
    HAS_BEGUN.store(true, SeqCst);
    // In a forked child, a thread that no longer exists may hold the lock.
    if let Ok(open) = OPEN.try_lock() {
        let leave = || open.iter().for_each(|it| it.leave_if_idle());
        _ = catch_unwind(AssertUnwindSafe(leave));
    }
}
