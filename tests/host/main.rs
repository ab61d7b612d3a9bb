//! The fixed-length collectives on host memory, through the public API.

#[path = "../common/mod.rs"]
mod common;

mod arguments;
mod groups;
mod large;
mod matrix;
mod mixed;
mod numbers;
mod plans;
mod processes;
