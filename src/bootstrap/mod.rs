//! How ranks find each other and connect: ids, launchers, listeners, the handshake and the rendezvous.

pub(crate) mod accept;
pub(crate) mod address;
pub(crate) mod config;
pub(crate) mod connector;
pub(crate) mod dial;
mod endpoint;
pub mod exchange;
pub(crate) mod filter;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzzing;
pub(crate) mod graph;
pub(crate) mod handshake;
pub(crate) mod id;
mod interfaces;
pub(crate) mod launch;
pub(crate) mod listener;
pub(crate) mod message;
mod noise;
pub(crate) mod peer_info;
pub(crate) mod purpose;
pub(crate) mod rendezvous;
pub(crate) mod secret;
mod variables;
