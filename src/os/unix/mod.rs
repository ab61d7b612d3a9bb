//! Linux and macOS. What they do not share is in two modules, each of which has two versions:
//!
//! - `kernel`: flags and calls that are spelled differently.
//! - `local`: how segments and local names are made. The portable version is the one that macOS
//!   uses; `--cfg ringfold_posix` selects it on Linux too, so that it can be tested there.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod fork;
#[cfg_attr(target_os = "linux", path = "kernel_linux.rs")]
#[cfg_attr(target_os = "macos", path = "kernel_macos.rs")]
mod kernel;
#[cfg_attr(all(target_os = "linux", not(ringfold_posix)), path = "local_linux.rs")]
#[cfg_attr(any(not(target_os = "linux"), ringfold_posix), path = "local_posix.rs")]
mod local;
mod machine;
#[cfg(feature = "cli")]
pub(crate) mod process_group;
mod segment;
pub(super) mod socket;
#[cfg(test)]
mod tests;
pub(super) mod wait;

pub(crate) use fork::{is_this_process, process_tag};
pub(crate) use kernel::{allowed_cpus, current_core, leave_core, was_set_at_launch};
#[cfg(all(target_os = "linux", not(ringfold_posix)))]
pub(super) use local::Waker as EventFd;
pub(crate) use machine::{
    file_size_limit, host_name, is_exhausted, launcher_pid, machine_id, raise_descriptor_limit,
    user_id,
};
pub(crate) use segment::{Segment, SegmentHandle};
pub(crate) use socket::{Listener, Socket};
pub(crate) use wait::{Handle, Poller, wait};
