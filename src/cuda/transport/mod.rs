//! Queues between ranks' GPUs: how they are connected, and the proxy thread that serves them over TCP.

pub(crate) mod connect;
pub(crate) mod proxy;
pub(crate) mod queue;
pub(crate) mod signal;
