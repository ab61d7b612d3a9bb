//! What every other module speaks of: errors, element types, operators and the signature of a call.

pub(crate) mod call;
pub(crate) mod cause;
pub(crate) mod element;
pub(crate) mod error;
pub(crate) mod names;
