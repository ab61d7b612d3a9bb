//! Links through shared memory, between ranks on one host.
//!
//! `queue` is the protocol, `mapping` lays it out in a segment, and `link` adds waiting and waking.

pub(crate) mod link;
pub(crate) mod mapping;
pub(crate) mod multicast;
mod multicast_link;
pub(crate) mod prefetch;
mod queue;
