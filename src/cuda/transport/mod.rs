//! Queues between ranks' GPUs: where they lie, how they are connected, and the threads that carry them over TCP.

pub(crate) mod connect;
pub(crate) mod gate;
pub(crate) mod geometry;
pub(crate) mod link;
pub(crate) mod pool;
pub(crate) mod proxy;
