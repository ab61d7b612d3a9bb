//! macOS's spelling of the calls that differ from Linux.
//!
//! No call here takes `CLOEXEC` or `NONBLOCK`, so both are set afterwards.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd, ioctl_fionbio, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

/// `SIGPIPE` is turned off for each socket instead.
pub(super) const NO_SIGNAL: SendFlags = SendFlags::empty();
pub(super) const NO_INHERITANCE: RecvFlags = RecvFlags::empty();
/// `OPEN_MAX`: `setrlimit` may refuse more, even under an infinite hard limit.
pub(super) const MOST_DESCRIPTORS: u64 = 10_240;

pub(super) fn socket(family: AddressFamily) -> io::Result<OwnedFd> {
    prepare(net::socket(family, SocketType::STREAM, None)?)
}

pub(super) fn socket_pair() -> io::Result<[OwnedFd; 2]> {
    let (near, far) = net::socketpair(
        AddressFamily::UNIX,
        SocketType::STREAM,
        net::SocketFlags::empty(),
        None,
    )?;
    Ok([prepare(near)?, prepare(far)?])
}

pub(super) fn accept(listener: impl AsFd) -> io::Result<OwnedFd> {
    prepare(retry_on_intr(|| net::accept(&listener))?)
}

fn prepare(socket: OwnedFd) -> io::Result<OwnedFd> {
    disinherit(&socket)?;
    ioctl_fionbio(&socket, true)?;
    net::sockopt::set_socket_nosigpipe(&socket, true)?;
    Ok(socket)
}

/// Keeps a descriptor from executed programs.
pub(super) fn disinherit(descriptor: &OwnedFd) -> io::Result<()> {
    Ok(fcntl_setfd(descriptor, FdFlags::CLOEXEC)?)
}

/// macOS cannot tie a process to its parent, so only the guard process ends a group.
#[cfg(feature = "cli")]
pub(super) fn die_with_parent(_: &mut std::process::Command) {}

pub(super) fn poll(entries: &mut [libc::pollfd], timeout: Duration) {
    // SAFETY: the pointer and the length describe `entries`. A stale handle only ends the wait early.
    // So does any error, and the caller looks again either way.
    unsafe {
        libc::poll(
            entries.as_mut_ptr(),
            entries.len() as _,
            crate::os::common::milliseconds(timeout),
        )
    };
}

/// The user at the other end of a local socket.
pub(super) fn peer_user(socket: RawFd) -> Option<u32> {
    let mut user = 0;
    let mut group = 0;
    // SAFETY: both pointers are to live integers, and the kernel refuses a bad descriptor.
    (unsafe { libc::getpeereid(socket, &mut user, &mut group) } == 0).then_some(user)
}

/// Unknown. `LOCAL_PEERPID` names the last process to use the other end, on which ranks need not agree.
pub(super) fn peer_process(_: RawFd) -> Option<u32> {
    None
}

/// macOS does not tell for how long the far machine has been silent.
pub(super) fn unanswered_for(_: RawFd) -> Option<Duration> {
    None
}

/// Unknown: macOS does not show the environment with which a process started.
pub(crate) fn was_set_at_launch(_name: &str, _marker: &str) -> Option<bool> {
    None
}

/// macOS has no containers that share a kernel, so the host's name is enough.
pub(super) fn boot_id() -> Option<String> {
    None
}

/// All the CPUs: macOS cannot bind a thread to some.
pub(crate) fn allowed_cpus() -> Vec<u16> {
    crate::os::common::all_cpus()
}

/// Unknown. Threads are not bound to CPUs here, so the answer would soon be wrong.
pub(crate) fn current_core() -> Option<u32> {
    None
}

/// Would move this thread to another CPU, but macOS has no call for that.
pub(crate) fn leave_core() -> bool {
    false
}
