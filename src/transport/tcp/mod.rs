//! Links over TCP, between ranks that share no memory.

pub(crate) mod link;
pub(crate) mod striped;
