//! Collective communication.

#![allow(dead_code)]

// Unit tests share code with the integration tests, which know the crate by this name.
#[cfg(test)]
extern crate self as ringfold;

mod algo;
mod call;
mod element;
mod error;
mod host;
mod names;
mod os;
mod world;
pub mod plan;

pub use call::{Algorithm, Call, Collective, Extent, Memory};
pub use element::{
    BitAnd, BitOr, BitXor, Bitwise, Custom, CustomReduction, Element, ElementType, F8E4M3, F8E5M2, Factor,
    FactorValue, Form, Format, HostFunction, Max, Mean, Min, Number, Operator, Plain, PreMulSum, Product,
    Reducer, Reduction, Scalar, Sum,
};
pub use error::{Error, Result};
pub use world::{Config, Family, InterfaceFilter, Launch, MAX_RANKS, Meeting, Member, Token, UniqueId};
