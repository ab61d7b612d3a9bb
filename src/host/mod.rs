//! Collectives on host memory.

pub(crate) mod fold;
