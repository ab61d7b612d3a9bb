//! Keeps a forked child away from its parent's connections.
//!
//! A peer's death shows as the end of its connections, and a child that inherited them would hide it.
//! So every connection is listed here, and the child of a `fork` swaps each for a dead socket. The
//! numbers stay taken, so the child's copies of our values can still be dropped.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type List = MutexGuard<'static, BTreeSet<RawFd>>;

static LIST: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static TAG: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The list's lock, held by the forking thread while it forks.
    static HELD: Cell<Option<ManuallyDrop<List>>> = const { Cell::new(None) };
}

/// A descriptor that no child process inherits.
#[derive(Debug)]
pub(super) struct Private(ManuallyDrop<OwnedFd>);

impl Private {
    /// Lists the descriptor that `open` makes, with no fork in between. `open` must not block.
    pub(super) fn open<T: Into<OwnedFd>>(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        Self::open_many(|| Ok([open()?.into()])).map(|[private]| private)
    }

    /// The same for several descriptors.
    pub(super) fn open_many<const N: usize>(
        open: impl FnOnce() -> io::Result<[OwnedFd; N]>,
    ) -> io::Result<[Self; N]> {
        watch_forks();
        let mut list = lock();
        Ok(open()?.map(|descriptor| {
            list.insert(descriptor.as_raw_fd());
            Self(ManuallyDrop::new(descriptor))
        }))
    }
}

impl AsFd for Private {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let mut list = lock();
        list.remove(&self.0.as_raw_fd());
        // SAFETY: this is the only place that drops the field, and nothing uses it afterwards.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// A random number that names this process. It changes in a forked child, and unlike a process id it
/// differs between containers.
pub(crate) fn process_tag() -> u64 {
    if TAG.load(Relaxed) == 0 {
        watch_forks();
        let fresh =
            getrandom::u64().unwrap_or_else(|_| RandomState::new().hash_one(std::process::id()));
        let _ = TAG.compare_exchange(0, fresh | 1, Relaxed, Relaxed);
    }
    TAG.load(Relaxed)
}

/// Whether `tag`, which [`process_tag`] once gave, still names this process.
#[inline]
pub(crate) fn is_this_process(tag: u64) -> bool {
    TAG.load(Relaxed) == tag
}

fn lock() -> List {
    LIST.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    static ONCE: Once = Once::new();
    // SAFETY: the handlers live as long as this library. The child's neither allocates nor takes a lock.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    TAG.store(0, Relaxed);
    let Some(list) = HELD.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    let Some(&first) = list.first() else { return };
    // SAFETY: each listed number belongs to a `Private`, and is open again when this block ends. The
    // child has one thread, so nothing else takes a number meanwhile. All these calls are signal-safe.
    unsafe {
        libc::close(first); // Makes room, should the process be at its limit.
        let dead = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
        for &number in list.iter() {
            libc::dup2(dead, number);
            libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        if dead != first {
            libc::close(dead);
        }
    }
}
