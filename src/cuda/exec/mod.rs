//! The CUDA executor: runs plans on device memory, in stream order.
//!
//! `steps` turns a plan into the kernel's steps, `task` binds them to a call, and `program` writes what one
//! launch runs. `submit` enqueues a group: as one launch, or through `rounds` where kernels must not spin.
//! Ranks that are all in one process first try `direct`, which needs no queues.

mod direct;
pub(crate) mod executor;
mod launch;
mod program;
mod rounds;
pub(crate) mod startup;
mod steps;
pub(crate) mod submit;
mod task;
