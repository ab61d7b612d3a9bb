//! `memfd` segments, abstract socket names and `eventfd` wakers. None of them makes a file.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::{self, SocketAddrUnix};

use super::fork::Private;
use super::wait::Handle;

/// Zeroed memory with a descriptor and no name.
pub(super) fn anonymous_file(bytes: u64) -> io::Result<OwnedFd> {
    let file = memfd_create("ringfold", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, bytes)?;
    // With the length sealed, neither end can make the other's accesses fault.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A listener's name. The kernel frees an abstract name with its socket.
#[derive(Debug)]
pub(super) struct Name;

impl Name {
    pub(super) fn bind(socket: &Private, name: u64) -> io::Result<Self> {
        net::bind(socket, &address(name)?)?;
        Ok(Self)
    }
}

pub(super) fn connect(socket: &Private, name: u64) -> io::Result<()> {
    Ok(net::connect(socket, &address(name)?)?)
}

fn address(name: u64) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(
        format!("ringfold-{name:016x}").as_bytes(),
    )?)
}

/// Wakes a thread in [`wait`](super::wait). It is readable from `wake` until `clear`.
#[derive(Debug)]
pub(crate) struct Waker(Private);

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        Private::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)).map(Self)
    }

    pub(crate) fn wake(&self) {
        // This fails only when the counter is full, and then the waker is readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Clear first and look for news afterwards, so that no wake-up is missed.
    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        Handle::of(&self.0)
    }
}
