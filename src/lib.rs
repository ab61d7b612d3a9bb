//! Collective communication.

#![allow(dead_code)]

mod algo;
mod call;
mod element;
mod error;
mod names;
mod os;
pub mod plan;

pub use call::{Algorithm, Call, Collective, Extent, Memory};
pub use element::{ElementType, Format, Operator};
pub use error::{Error, Result};
