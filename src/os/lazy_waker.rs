//! A waker that holds no descriptor until somebody waits on it, so that an unused communicator holds none.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};

#[cfg(all(target_os = "linux", not(ringfold_posix)))]
use super::unix::EventFd as SystemWaker;
#[cfg(unix)]
use super::unix::Handle;
#[cfg(any(not(target_os = "linux"), ringfold_posix))]
use super::waker::Waker as SystemWaker;
#[cfg(windows)]
use super::windows::Handle;

/// Wakes a thread in [`wait`](super::wait). It is readable from `wake` until `clear`.
#[derive(Debug, Default)]
pub(crate) struct Waker {
    opened: OnceLock<SystemWaker>,
    /// Whether it was woken before it had a descriptor.
    is_woken: AtomicBool,
}

impl Waker {
    /// A waker that has its descriptor already.
    pub(crate) fn new() -> io::Result<Self> {
        let waker = Self::lazy();
        waker.open()?;
        Ok(waker)
    }

    pub(crate) fn lazy() -> Self {
        Self::default()
    }

    fn open(&self) -> io::Result<&SystemWaker> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let fresh = SystemWaker::new()?;
        let opened = self.opened.get_or_init(|| fresh);
        // Pairs with the fence in `wake`: either that finds the descriptor, or this finds the flag.
        fence(SeqCst);
        if self.is_woken.load(SeqCst) {
            opened.wake();
        }
        Ok(opened)
    }

    pub(crate) fn wake(&self) {
        if self.opened.get().is_none() {
            self.is_woken.store(true, SeqCst);
            fence(SeqCst);
        }
        if let Some(opened) = self.opened.get() {
            opened.wake();
        }
    }

    /// Clear first and look for news afterwards, so that no wake-up is missed.
    pub(crate) fn clear(&self) {
        if let Ok(opened) = self.open() {
            opened.clear();
        }
    }

    /// If the process has run out of descriptors, this is a handle that is never ready. The wait then lasts
    /// until its timeout.
    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.open().map_or(Handle::NONE, SystemWaker::handle)
    }
}
