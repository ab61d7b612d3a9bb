//! Linux: `memfd` segments, abstract Unix sockets, `eventfd` and `poll`.

#[cfg(feature = "cli")]
mod crew;
mod fork;
mod machine;
mod segment;
mod socket;
#[cfg(test)]
mod tests;
mod wait;

#[cfg(feature = "cli")]
pub(crate) use crew::{Crew, describe_exit, owns_terminal};
pub(crate) use fork::process_tag;
pub(crate) use machine::{allowed_cpus, host_name, is_exhausted, launcher_pid, machine_id};
pub(crate) use machine::{raise_descriptor_limit, user_id};
pub(crate) use segment::{Segment, Ticket};
pub(crate) use socket::{Listener, Socket};
pub(crate) use wait::{Alarm, Handle, Poller, wait};
