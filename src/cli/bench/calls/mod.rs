//! The calls that are timed: their arguments and buffers, and the results that they must give.

pub mod buffers;
pub mod case;
pub mod data;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
pub mod gpu;
