//! The rendezvous: the place where the ranks of a new communicator learn of each other.
//!
//! Each rank hands in its [contact](super::peer_info::Contact). When all have come, each is given the contacts of its
//! [neighbours](super::graph), and the ranks exchange the rest among themselves. They stay connected until
//! the communicator has formed, because until then only the rendezvous can tell all of them that one has died.
//! After that nothing depends on it.
//!
//! It also holds the newcomers that want to join a running job, until the job's members come to admit them.

mod client;
mod clients;
mod gathering;
pub(crate) mod protocol;
pub(super) mod server;
mod service;

pub(crate) use client::{Joiner, NewcomerWatch, RendezvousClient};
pub(crate) use protocol::{Admission, CANCEL_TICK, Growth, Role, WARN_AFTER};
