//! The ranks of a communicator: who is in, whether all is well, and how new communicators are formed.
//!
//! - [`World`] is one rank's handle. Executors get their connections from it, and report their waits to it.
//! - [`membership`] is the state machine that knows who has departed, spreads failures, explains stalls and
//!   agrees on survivors.
//! - [`thread`] is the one thread in a process that carries the state machines' messages, and makes connections.
//! - [`form`] joins, splits, shrinks and grows.
//!
//! No payload passes through this module.

mod form;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzzing;
mod health;
mod history;
mod membership;
pub(crate) mod mismatch;
mod shared;
#[cfg(test)]
mod tests;
mod thread;
mod world;

pub use crate::bootstrap::config::Config;
pub use crate::bootstrap::id::{Meeting, UniqueId};
pub use crate::bootstrap::launch::Launch;
pub(crate) use crate::bootstrap::listener::own_addresses;
#[cfg(feature = "cuda")]
pub(crate) use crate::bootstrap::peer_info::name_ranks;
pub(crate) use crate::bootstrap::peer_info::pass_a_segment;
pub use crate::bootstrap::peer_info::{MAX_RANKS, Member};
pub(crate) use crate::bootstrap::rendezvous::CANCEL_TICK;
#[cfg(feature = "cuda")]
pub(crate) use crate::log::warn;
pub(crate) use form::Subset;
pub(crate) use health::Stall;
pub(crate) use world::World;
