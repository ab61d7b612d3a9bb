//! Sleeping until a socket is ready.
//!
//! `WSAPoll` reports a connection that failed only from Windows 10, version 2004.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::windows::io::AsRawSocket;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use smallvec::SmallVec;
use windows_sys::Win32::Networking::WinSock::{POLLRDNORM, POLLWRNORM, SOCKET, WSAPOLLFD, WSAPoll};

use crate::os::common::{Interest, milliseconds};

/// Names a socket or a waker to [`wait`]. It does not keep it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(SOCKET);

impl Handle {
    /// [`wait`] passes over it.
    pub(in crate::os) const NONE: Self = Self(SOCKET::MAX);
}

/// Sleeps until one of `interests` is satisfied or `timeout` has passed.
pub(crate) fn wait(interests: &[(Handle, Interest)], timeout: Duration) {
    let entry = |&(Handle(fd), interest): &(Handle, Interest)| {
        let events = if interest == Interest::Read {
            POLLRDNORM
        } else {
            POLLWRNORM
        };
        WSAPOLLFD {
            fd,
            events,
            revents: 0,
        }
    };
    // An error only ends the wait early, and the caller looks again either way.
    let _ = poll(
        &mut interests.iter().map(entry).collect::<SmallVec<[_; 32]>>(),
        timeout,
    );
}

fn poll(entries: &mut [WSAPOLLFD], timeout: Duration) -> io::Result<()> {
    if entries.is_empty() {
        std::thread::sleep(timeout); // `WSAPoll` refuses an empty set.
        return Ok(());
    }
    // SAFETY: the pointer and the length describe `entries`.
    let ready = unsafe {
        WSAPoll(
            entries.as_mut_ptr(),
            entries.len() as u32,
            milliseconds(timeout),
        )
    };
    if ready < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

struct Watch {
    poller: u64,
    key: usize,
    events: i16,
}

/// The watches of all pollers. They are in one place so that a socket can end its own when it closes.
fn watches() -> MutexGuard<'static, BTreeMap<SOCKET, Watch>> {
    static WATCHES: Mutex<BTreeMap<SOCKET, Watch>> = Mutex::new(BTreeMap::new());
    WATCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A non-blocking socket that leaves its poller when it closes.
#[derive(Debug)]
pub(super) struct Watchable(socket2::Socket);

impl Watchable {
    pub(super) fn new(socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    #[inline]
    pub(super) fn handle(&self) -> Handle {
        Handle(self.0.as_raw_socket() as SOCKET)
    }
}

impl Deref for Watchable {
    type Target = socket2::Socket;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Watchable {
    fn drop(&mut self) {
        watches().remove(&self.handle().0);
    }
}

/// Waits on many handles, and says which have news, for as long as they have it. A handle is watched by
/// the last poller that was given it, until it closes.
#[derive(Debug)]
pub(crate) struct Poller(u64);

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Ok(Self(NEXT.fetch_add(1, Relaxed)))
    }

    /// Reports `key` whenever `handle` is readable.
    pub(crate) fn watch(&self, handle: Handle, key: usize) -> io::Result<()> {
        self.watch_writes(handle, key, false)
    }

    /// Reports a watched handle's `key` when it is writable too, or no longer does.
    pub(crate) fn watch_writes(&self, handle: Handle, key: usize, on: bool) -> io::Result<()> {
        let events = if on {
            POLLRDNORM | POLLWRNORM
        } else {
            POLLRDNORM
        };
        watches().insert(
            handle.0,
            Watch {
                poller: self.0,
                key,
                events,
            },
        );
        Ok(())
    }

    pub(crate) fn forget(&self, handle: Handle) -> io::Result<()> {
        watches()
            .remove(&handle.0)
            .map(drop)
            .ok_or(ErrorKind::NotFound.into())
    }

    /// The keys with news: none if `timeout` passed first.
    pub(crate) fn wait(&mut self, timeout: Duration) -> io::Result<Vec<usize>> {
        let (keys, mut entries): (Vec<_>, Vec<_>) = watches()
            .iter()
            .filter(|(_, watch)| watch.poller == self.0)
            .map(|(&fd, watch)| {
                (
                    watch.key,
                    WSAPOLLFD {
                        fd,
                        events: watch.events,
                        revents: 0,
                    },
                )
            })
            .unzip();
        poll(&mut entries, timeout)?;
        Ok(keys
            .into_iter()
            .zip(entries)
            .filter(|(_, entry)| entry.revents != 0)
            .map(|(key, _)| key)
            .collect())
    }
}
