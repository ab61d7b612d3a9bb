//! The algorithms, one to a file, and the selector that chooses among them.
//!
//! Most are written as two functions. `reduce` brings each chunk's reduction to the chunk's owner, and `broadcast`
//! takes each chunk from its owner's output to every rank. With an owner for each rank those are
//! reduce-scatter and all-gather; with the root as the only owner, reduce and broadcast; and one after
//! the other, all-reduce.
//!
//! In the costs, p is the number of ranks and n the size of the whole buffer; α is the time of a message,
//! β of moving a byte, and γ of reducing one.

mod blocks;
mod bruck;
mod choice;
mod direct;
mod double_tree;
mod doubling;
mod grid;
mod halving_doubling;
mod hierarchical;
mod position;
mod ring;
mod round;
mod scan;
mod scenario;
mod select;
#[cfg(test)]
mod tests;
mod tree;

pub(crate) use choice::{Choice, point_to_point};
pub use scenario::{Scenario, Selection};
pub(crate) use select::{Need, Selector, out_of_order};
pub(crate) use tree::{Edge, edges};
