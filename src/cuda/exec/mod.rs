//! The CUDA executor: runs plans on device memory, in stream order.

pub(crate) mod direct_access;
pub(crate) mod direct_buffers;
pub(crate) mod executor;
pub(crate) mod fused_plan;
pub(crate) mod launch;
pub(crate) mod pass;
pub(crate) mod run;
pub(crate) mod submit;
