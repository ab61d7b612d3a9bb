//! What lies between the public API and the executors: planning and caching calls, and background work.

pub(crate) mod background;
pub(crate) mod call_cache;
pub(crate) mod pending;
pub(crate) mod planner;
pub(crate) mod progress;
pub(crate) mod shape;
