//! Wrappers of the CUDA driver: contexts, memory, streams and queries.

pub(crate) mod api;
pub(crate) mod device;
pub(crate) mod implicit;
pub(crate) mod memory;
pub(crate) mod query;
pub(crate) mod stream;
pub(crate) mod stream_waits;
