//! Facts about this machine and this process.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::kernel;

/// The host's name, for messages. Equal names do not mean that ranks can share memory.
pub(crate) fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// Equal for processes that compete for the same CPUs.
pub(crate) fn machine_id() -> String {
    kernel::boot_id().unwrap_or_else(host_name)
}

/// The user that this process runs as.
pub(crate) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The process that started this job: the maker of the inherited socket `channel`, else our parent.
pub(crate) fn launcher_pid(channel: Option<i32>) -> u32 {
    let maker = channel.and_then(kernel::peer_process);
    maker.unwrap_or_else(std::os::unix::process::parent_id)
}

/// Lifts the soft limit on descriptors to `wanted`, or as near as the hard limit allows.
pub(crate) fn raise_descriptor_limit(wanted: u64) {
    let wanted = wanted.min(kernel::MOST_DESCRIPTORS);
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < wanted) {
        let current = Some(maximum.map_or(wanted, |maximum| maximum.min(wanted)));
        // If this is refused and the descriptors do run out, that error says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

/// The longest file that this process may write (`ulimit -f`). Writing beyond it kills the process.
pub(crate) fn file_size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Whether the error says that descriptors or memory ran out.
pub(crate) fn is_exhausted(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
    )
}
