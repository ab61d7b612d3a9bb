//! Leaving at exit.
//!
//! Many programs never destroy their communicators. Without a goodbye the first rank to finish would count as
//! lost, and that would end slower ranks, which may still be receiving or saving their results.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

use crate::nccl::handle::Handle;

static OPEN: Mutex<Vec<&'static Handle>> = Mutex::new(Vec::new());
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Unlike `atexit`, this comes after all of the program's own handlers, which may still communicate.
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".fini_array"))]
static AT_EXIT: extern "C" fn() = leave_all;

/// Has the communicator left at exit, if it is still open then.
pub fn remember(handle: &'static Handle) {
    // A linker takes the hook from the static library only if something refers to it.
    std::hint::black_box(&AT_EXIT);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|&known| !known.is_closed());
    open.push(handle);
}

pub fn has_begun() -> bool {
    HAS_BEGUN.load(SeqCst)
}

extern "C" fn leave_all() {
    HAS_BEGUN.store(true, SeqCst);
    // In a forked child, a thread that no longer exists may hold the lock.
    if let Ok(open) = OPEN.try_lock() {
        let _ = catch_unwind(AssertUnwindSafe(|| {
            open.iter().for_each(|handle| handle.leave_if_idle())
        }));
    }
}
