//! Links through shared memory, between ranks on one host.

pub(crate) mod link;
pub(crate) mod loan;
pub(crate) mod multicast;
pub(crate) mod poll_delay;
pub(crate) mod prefetch;
pub(crate) mod queue;
