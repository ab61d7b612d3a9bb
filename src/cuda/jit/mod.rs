//! Compiling the kernels at run time with NVRTC, and caching the results.

pub(crate) mod cache;
pub(crate) mod nvrtc;
pub(crate) mod programs;
pub(crate) mod utilities;
