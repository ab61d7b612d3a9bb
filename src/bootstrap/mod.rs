//! How ranks find each other and connect: ids, launchers, listeners, the handshake and the rendezvous.

pub(crate) mod config;
pub(crate) mod connector;
pub(crate) mod dial;
pub(crate) mod handshake;
pub(crate) mod id;
pub(crate) mod launch;
pub(crate) mod listener;
pub(crate) mod message;
pub(crate) mod peer_info;
pub(crate) mod rendezvous;
