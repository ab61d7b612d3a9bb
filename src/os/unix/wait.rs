//! Sleeping until a socket is ready or another thread wakes the sleeper.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use mio::unix::SourceFd;
use smallvec::SmallVec;

use super::fork::Private;
use crate::os::common::Interest;

/// Names a socket or a waker to [`wait`]. It does not keep it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(RawFd);

impl Handle {
    /// [`wait`] passes over it.
    pub(in crate::os) const NONE: Self = Self(-1);

    #[inline]
    pub(super) fn of(descriptor: &Private) -> Self {
        Self(descriptor.as_fd().as_raw_fd())
    }
}

/// Sleeps until one of `interests` is satisfied, `timeout` has passed, or a signal arrives.
pub(crate) fn wait(interests: &[(Handle, Interest)], timeout: Duration) {
    let entry = |&(Handle(fd), interest): &(Handle, Interest)| {
        let events = if interest == Interest::Read {
            libc::POLLIN
        } else {
            libc::POLLOUT
        };
        libc::pollfd {
            fd,
            events,
            revents: 0,
        }
    };
    let mut entries: SmallVec<[libc::pollfd; 32]> = interests.iter().map(entry).collect();
    super::kernel::poll(&mut entries, timeout);
}

/// Waits on many handles, and says which have news. It reports changes only, so whoever is told must
/// read or write until that would block. Closing a handle ends the watch on it.
#[derive(Debug)]
pub(crate) struct Poller {
    poll: mio::Poll,
    events: mio::Events,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            poll: mio::Poll::new()?,
            events: mio::Events::with_capacity(256),
        })
    }

    /// Reports `key` whenever `handle` becomes readable.
    pub(crate) fn watch(&self, handle: Handle, key: usize) -> io::Result<()> {
        self.poll.registry().register(
            &mut SourceFd(&handle.0),
            mio::Token(key),
            mio::Interest::READABLE,
        )
    }

    /// Reports a watched handle's `key` when it becomes writable too, or no longer does.
    pub(crate) fn watch_writes(&self, handle: Handle, key: usize, on: bool) -> io::Result<()> {
        let read = mio::Interest::READABLE;
        let interest = if on {
            read | mio::Interest::WRITABLE
        } else {
            read
        };
        self.poll
            .registry()
            .reregister(&mut SourceFd(&handle.0), mio::Token(key), interest)
    }

    pub(crate) fn forget(&self, handle: Handle) -> io::Result<()> {
        self.poll.registry().deregister(&mut SourceFd(&handle.0))
    }

    /// The keys with news: none if `timeout` passed or a signal came first.
    pub(crate) fn wait(&mut self, timeout: Duration) -> io::Result<Vec<usize>> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Ok(()) => Ok(self.events.iter().map(|event| event.token().0).collect()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }
}
