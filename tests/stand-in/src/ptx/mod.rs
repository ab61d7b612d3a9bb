//! A PTX interpreter.
//!
//! `lexer` and `syntax` read a module. `link` flattens one kernel, inlining its calls and numbering its
//! registers, and has `decode` turn each instruction into a step of the `kernel`.
//!
//! A launch runs in short turns, so that kernels can wait for each other. `grid` picks a block, `block`
//! picks a warp, and `warp` runs each step for all its lanes at once. `access` checks and performs loads
//! and stores in the memory that `spaces` describes. With weak memory, they go through the block's
//! `cache`, and `happens_before` checks that they are ordered.

mod access;
mod block;
mod buffer;
mod cache;
mod decode;
mod grid;
mod happens_before;
mod hash;
mod kernel;
mod lanes;
mod lexer;
mod link;
mod machine;
mod mutate;
mod number;
mod order;
mod spaces;
mod syntax;
mod warp;

pub use block::Turn;
pub use grid::Grid;
pub use kernel::{Kernel, Launch};
pub use machine::Machine;
pub use mutate::Mutation;
pub use syntax::Module;
