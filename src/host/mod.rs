//! The host executor: runs the plans of collectives on ordinary memory, on the caller's thread.
//!
//! A `Run` is a job in progress. `drive` polls a set of runs, `poll` runs the steps of one run in order, and `step`
//! runs one step on one tile. `links` holds the links to the peers.

mod drive;
mod executor;
mod links;
mod poll;
pub(crate) mod reduce;
mod run;
mod step;
mod workspace;

pub(crate) use drive::{Batch, LONGEST_SLEEP, drive};
pub(crate) use executor::Executor;
pub(crate) use run::Run;

pub(crate) use crate::plan::TileSizes;
