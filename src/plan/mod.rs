//! Plans: what one rank does in a collective, as steps over symbolic chunks.
//!
//! An algorithm is a pure function from a rank's position to a list of [`Step`]s. A [`Plan`] holds no
//! pointer, count or type, so the host and the GPU run the same one, and [`check`] proves it for every
//! buffer length at once.
//!
//! # Chunks
//!
//! A *chunk* is an algorithm's share of the data, and has the same number on every rank.
//!
//! | Collective | Chunk `c` is |
//! |---|---|
//! | all-reduce, broadcast, reduce | the `c`-th of as many equal ranges as the plan asks for |
//! | reduce-scatter, scatter | the part that rank `c` gets |
//! | all-gather, gather | the part that rank `c` gives |
//! | all-to-all among `p` ranks | the part that goes from rank `c / p` to rank `c % p` |
//!
//! # Tiles
//!
//! An executor cuts chunks into *tiles* that fit a queue's slot. It runs all steps on the first tile,
//! then on the second, and so on, always in that order; a step with a [lag](Step::lag) works that many
//! tiles behind the others. So the order of the messages on each queue follows from the plan alone.
//!
//! A message holds the same tile of each of its step's chunks. Tiles are cut short enough that the
//! message with the most chunks fits a slot.

mod check;
pub mod cost;
mod cursor;
mod definition;
pub(crate) mod job;
mod order;
mod step;
mod tiles;
mod topology;

pub use check::{Flaw, Proof, check};
pub(crate) use cursor::Cursor;
pub use definition::{Plan, QUEUE_DEPTH};
pub(crate) use definition::{nothing, smallest_slot};
pub use order::Order;
pub use step::{Place, Source, Step};
pub(crate) use tiles::TileSizes;
pub use topology::Topology;

pub use crate::types::element::Form;
