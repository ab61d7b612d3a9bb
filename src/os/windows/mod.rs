//! Windows: sections backed by the paging file, TCP over loopback as the local socket, and `WSAPoll`.

mod api;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod local;
mod machine;
#[cfg(feature = "cli")]
pub(crate) mod process_group;
mod segment;
pub(super) mod socket;
mod user;
pub(super) mod wait;

pub(crate) use machine::{
    allowed_cpus, current_core, host_name, is_exhausted, launcher_pid, leave_core, machine_id,
};
pub(crate) use machine::{
    file_size_limit, is_this_process, process_tag, raise_descriptor_limit, was_set_at_launch,
};
pub(crate) use segment::{Segment, SegmentHandle};
pub(crate) use socket::{Listener, Socket};
pub(crate) use user::user_id;
pub(crate) use wait::{Handle, Poller, wait};
