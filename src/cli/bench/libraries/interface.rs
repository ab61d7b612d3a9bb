//! The interface that Ringfold and any other library are timed through.

use std::collections::BTreeSet;

use ringfold::Algorithm;

use crate::cli::bench::calls::buffers::{Arguments, RankBuffers};
use crate::cli::bench::calls::case::Case;
use crate::cli::failure::Result;

/// What a library will do with a call.
pub enum Offer {
    /// It has no such call.
    None,
    /// It has the call, and does not tell how it runs it.
    Opaque,
    Known {
        algorithm: Algorithm,
        /// The kinds of link over which this worker's ranks will send or receive.
        links: BTreeSet<String>,
    },
}

/// The communicators of the ranks that one worker drives.
pub trait Library {
    /// Comes before the launches of each call. Every worker gets the same kind of answer.
    fn prepare(&mut self, case: &Case, arguments: &[Arguments], in_place: bool) -> Result<Offer>;

    /// Whether it divides the sum to get a mean. NCCL scales each input, which rounds more often.
    fn rounds_means_once(&self) -> bool;

    /// Starts one iteration: every call of every rank, as one group if there are several.
    ///
    /// # Safety
    ///
    /// `arguments` come from the buffers that it joined with, in order. Those stay alive, and their memory is
    /// left alone, until this returns and their streams have passed the calls.
    unsafe fn launch(&mut self, case: &Case, arguments: &[Arguments]) -> Result<()>;

    /// Waits for what has been launched.
    fn finish(&mut self, ranks: &[RankBuffers]) -> Result<()>;

    /// Leaves, after a run in which nothing failed.
    fn close(self: Box<Self>) -> Result<()>;
}
