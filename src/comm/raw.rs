//! What bindings to other languages need: buffers and reductions whose types are known only at run time.
//!
//! A Rust program rarely needs these. It passes typed buffers and reducers, which the compiler checks.

pub use super::buffer::{Buffers, Untyped};
pub use super::joining::JoinMonitor;
pub use crate::types::element::{
    CustomReduction, ElementType, Factor, FactorValue, Format, HostFunction, Reduction,
};
