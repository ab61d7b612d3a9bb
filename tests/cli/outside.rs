//! Compiles the command as a crate of its own, which proves that it uses only Ringfold's public API:
//!
//!     cargo check --test outside

#[doc(hidden)]
#[path = "../../src/cli/mod.rs"]
pub mod cli;
