//! Linux's spelling of the calls that differ from macOS.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(super) const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;
pub(super) const NO_INHERITANCE: RecvFlags = RecvFlags::CMSG_CLOEXEC;
/// The default of `fs.nr_open`, above which no limit can be set.
pub(super) const MOST_DESCRIPTORS: u64 = 1 << 20;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) fn socket(family: AddressFamily) -> io::Result<OwnedFd> {
    Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?)
}

pub(super) fn socket_pair() -> io::Result<[OwnedFd; 2]> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?.into())
}

pub(super) fn accept(listener: impl AsFd) -> io::Result<OwnedFd> {
    Ok(retry_on_intr(|| net::accept_with(&listener, FLAGS))?)
}

/// Keeps a received descriptor from executed programs. [`NO_INHERITANCE`] has done that already.
pub(super) fn disinherit(_: &OwnedFd) -> io::Result<()> {
    Ok(())
}

/// Has the kernel kill the process of `command` when the thread that starts it ends.
#[cfg(feature = "cli")]
pub(super) fn die_with_parent(command: &mut std::process::Command) {
    use rustix::process::{Signal, set_parent_process_death_signal};
    use std::os::unix::process::CommandExt;
    // SAFETY: the closure makes one system call, and neither locks nor allocates.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

pub(super) fn poll(entries: &mut [libc::pollfd], timeout: Duration) {
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: timeout.subsec_nanos() as _,
    };
    // SAFETY: the pointer and the length describe `entries`, and `timeout` outlives the call. A stale
    // handle only ends the wait early. So does any error, and the caller looks again either way.
    unsafe {
        libc::ppoll(
            entries.as_mut_ptr(),
            entries.len() as _,
            &timeout,
            std::ptr::null(),
        )
    };
}

/// The user at the other end of a local socket.
pub(super) fn peer_user(socket: RawFd) -> Option<u32> {
    peer_credentials(socket).map(|peer| peer.uid)
}

/// The process at the other end of a local socket: 0 if it lies in another namespace.
pub(super) fn peer_process(socket: RawFd) -> Option<u32> {
    peer_credentials(socket).map(|peer| peer.pid as u32)
}

fn peer_credentials(socket: RawFd) -> Option<libc::ucred> {
    // SAFETY: the structure holds only integers.
    unsafe { socket_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }
}

/// The time since a TCP socket last heard from the far machine, if two packets in a row went unanswered.
pub(super) fn unanswered_for(socket: RawFd) -> Option<Duration> {
    // SAFETY: the structure holds only integers.
    let info: libc::tcp_info = unsafe { socket_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)? };
    let milliseconds = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    (info.tcpi_probes.max(info.tcpi_retransmits) >= 2)
        .then(|| Duration::from_millis(milliseconds.into()))
}

/// # Safety
/// Any bytes are a valid `T`.
unsafe fn socket_option<T>(socket: RawFd, level: i32, name: i32) -> Option<T> {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    let mut length = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which `value` has, and refuses a bad descriptor.
    let status =
        unsafe { libc::getsockopt(socket, level, name, value.as_mut_ptr().cast(), &mut length) };
    // SAFETY: every byte has been set, and the caller guarantees that any bytes are valid.
    (status == 0).then(|| unsafe { value.assume_init() })
}

/// Whether the variable `name` was already set when a launcher started this process or an ancestor of it.
/// The launcher is the one that set the variable `marker`. `None` if that cannot be told.
pub(crate) fn was_set_at_launch(name: &str, marker: &str) -> Option<bool> {
    let has = |environment: &[u8], name: &str| {
        let mut entries = environment.split(|&byte| byte == 0);
        entries.any(|entry| entry.starts_with(format!("{name}=").as_bytes()))
    };
    let parent_of = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        parent.trim().parse().ok()
    };
    // The file holds the environment with which a process started, whatever it has set since.
    let launched = std::iter::successors(Some(std::process::id()), parent_of)
        .map_while(|process| std::fs::read(format!("/proc/{process}/environ")).ok())
        .take_while(|environment| has(environment, marker))
        .last()?;
    Some(has(&launched, name))
}

/// Equal for processes that run on one kernel, whatever their containers.
pub(super) fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// The CPUs on which this thread may run.
pub(crate) fn allowed_cpus() -> Vec<u16> {
    let mask = sched_getaffinity(None).ok();
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| mask.is_none_or(|mask| mask.is_set(cpu)))
        .map(|cpu| cpu as u16)
        .collect()
}

/// The CPU that this thread is on.
#[inline]
pub(crate) fn current_core() -> Option<u32> {
    // SAFETY: the call takes nothing and cannot fail in a harmful way.
    u32::try_from(unsafe { libc::sched_getcpu() }).ok()
}

/// Moves this thread to another of its allowed CPUs, and says whether there was one. The set of allowed
/// CPUs is the same afterwards.
pub(crate) fn leave_core() -> bool {
    let (Ok(allowed), Some(core)) = (sched_getaffinity(None), current_core()) else {
        return false;
    };
    if allowed.count() < 2 || core as usize >= CpuSet::MAX_CPU {
        return false;
    }
    let mut others = allowed;
    others.unset(core as usize);
    if sched_setaffinity(None, &others).is_err() {
        return false;
    }
    // A thread that was limited only by its cpuset must still follow that set when it grows. So ask for all
    // CPUs first, and for the old ones only if that gives more.
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    let widened = sched_setaffinity(None, &all).and_then(|()| sched_getaffinity(None));
    if widened != Ok(allowed) {
        _ = sched_setaffinity(None, &allowed);
    }
    true
}
