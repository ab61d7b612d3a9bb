//! The types that every other module uses: errors, element types, operators and the signature of a call.

pub(crate) mod call;
pub(crate) mod cause;
pub(crate) mod element;
pub(crate) mod error;
mod named_enum;
pub(crate) mod names;
