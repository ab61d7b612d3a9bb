//! Calls that consist of several collectives.

pub(super) mod announced;
pub(super) mod label;
mod list;
mod values;
