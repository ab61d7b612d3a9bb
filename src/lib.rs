//! Collective communication.

#![allow(dead_code)]

mod call;
mod element;
mod error;
mod names;
mod os;

pub use call::{Algorithm, Call, Collective, Extent, Memory};
pub use element::{ElementType, Format, Operator};
pub use error::{Error, Result};
