//! Facts about this machine and this process.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The host's name, for messages. It says nothing of who shares memory.
pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes that run on one kernel, and so compete for its CPUs, whatever their containers.
pub(crate) fn machine_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host_name())
}

/// The CPUs on which this thread may run.
pub(crate) fn allowed_cpus() -> Vec<u16> {
    let mask = sched_getaffinity(None).ok();
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| mask.is_none_or(|mask| mask.is_set(cpu)))
        .map(|cpu| cpu as u16)
        .collect()
}

/// The user that this process runs as.
pub(crate) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The process that started this job: the maker of the inherited socket `channel`, else our parent.
pub(crate) fn launcher_pid(channel: Option<i32>) -> u32 {
    let maker = channel.and_then(super::socket::peer_credentials);
    maker.map_or_else(std::os::unix::process::parent_id, |maker| maker.pid as u32)
}

/// Lifts the soft limit on descriptors to `wanted`, or as near as the hard limit allows.
pub(crate) fn raise_descriptor_limit(wanted: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < wanted) {
        let current = Some(maximum.map_or(wanted, |maximum| maximum.min(wanted)));
        // If this is refused and the descriptors do run out, that error says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

/// Whether the error says that descriptors or memory ran out.
pub(crate) fn is_exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}
