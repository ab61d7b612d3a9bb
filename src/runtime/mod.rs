//! What lies between the public API and the executors: planning and caching calls, matching messages, and
//! background work.

pub(crate) mod anchored;
pub(crate) mod buffers;
pub(crate) mod call_cache;
pub(crate) mod messages;
pub(crate) mod operation;
pub(crate) mod planner;
pub(crate) mod promise;
mod shape;
pub(crate) mod transfers;
pub(crate) mod worker;
