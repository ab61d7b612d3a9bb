//! What lies between the public API and the executors: planning and caching calls, matching messages, and
//! background work.

pub(crate) mod anchored;
pub(crate) mod buffers;
mod call_cache;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
pub(crate) mod gpu;
pub(crate) mod group;
pub(crate) mod messages;
pub(crate) mod operation;
pub(crate) mod planner;
pub(crate) mod promise;
pub(crate) mod rank;
mod shape;
mod single;
pub(crate) mod transfers;
pub(crate) mod worker;
