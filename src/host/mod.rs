//! The host executor: runs the plans of collectives on ordinary memory, on the caller's thread.
//!
//! A `run` is a call in progress. `drive` loops over runs, `poll` walks one through its plan, and a `step`
//! moves one tile over the `links`.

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
