//! The checker's findings.

use crate::plan::step::Step;

/// Why a set of plans is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// The plans do not fit the collective or the world.
    #[error("{0}")]
    Shape(String),
    /// A step cannot run as written.
    #[error("rank {rank}, step `{step}`: {problem}")]
    Step {
        /// The rank.
        rank: usize,
        /// The step.
        step: Box<Step>,
        /// What is wrong with it.
        problem: String,
    },
    /// Ranks wait for each other for ever.
    #[error("deadlock: {0}")]
    Deadlock(String),
    /// All steps ran, and the result is wrong.
    #[error("rank {rank}, chunk {chunk}: {problem}")]
    Result {
        /// The rank.
        rank: usize,
        /// The chunk.
        chunk: usize,
        /// What it holds, or lacks.
        problem: String,
    },
}
