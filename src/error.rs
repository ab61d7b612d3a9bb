//! The one error type.

use serde::{Deserialize, Serialize};

use crate::call::Call;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and on which rank.
///
/// An error in a call's own arguments is found before anything is sent and leaves the communicator
/// usable. Any later error ends the communicator on every rank: each pending and later call returns it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Invalid(String),

    /// A buffer or a list has the wrong length.
    #[error("{what} has {actual} elements, but {expected} are needed")]
    Length {
        /// The buffer or list.
        what: String,
        /// The length that the call needs.
        expected: usize,
        /// The length that it has.
        actual: usize,
    },

    /// Two ranks made different calls.
    #[error(
        "call #{sequence} differs between ranks: rank {rank} called {}, but rank {peer} called {}; every \
         rank must make the same calls in the same order",
        ours.beside(theirs),
        theirs.beside(ours)
    )]
    Mismatch {
        /// The call's number, from 0: among collectives, or among the sends from one rank to another.
        sequence: u64,
        /// The rank that noticed.
        rank: usize,
        /// Its call.
        ours: Box<Call>,
        /// The other rank.
        peer: usize,
        /// The other rank's call.
        theirs: Box<Call>,
    },

    /// Two ranks disagree in some other way: on a length, a setting, or what comes next.
    #[error("rank {rank} and rank {peer} disagree: {detail}")]
    Disagreement {
        /// The rank that noticed.
        rank: usize,
        /// The other rank.
        peer: usize,
        /// What each holds.
        detail: String,
    },

    /// A rank died, left, or can no longer be reached.
    #[error("rank {rank} is lost: {cause}")]
    Lost {
        /// The rank that is gone.
        rank: usize,
        /// How that showed.
        cause: String,
    },

    /// A rank is alive but made no progress for the whole timeout.
    #[error("timed out waiting for rank {rank}: {detail}")]
    Timeout {
        /// The rank that holds the others up.
        rank: usize,
        /// What it was expected to do, and what it did last.
        detail: String,
    },

    /// A rank aborted the communicator.
    #[error("rank {rank} aborted the communicator")]
    Aborted {
        /// The rank that did.
        rank: usize,
    },

    /// The ranks could not form a world.
    #[error("could not join: {0}")]
    Join(String),

    /// The operating system refused something.
    #[error("{0}")]
    System(String),

    /// CUDA is missing, or reported an error.
    #[error("{0}")]
    Cuda(String),
}

impl Error {
    /// For `map_err`: an operating system error, with what we were trying to do.
    pub(crate) fn system(doing: &str) -> impl FnOnce(std::io::Error) -> Self {
        move |error| Self::System(format!("could not {doing}: {error}"))
    }
}
