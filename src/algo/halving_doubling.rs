//! Recursive halving and doubling (Rabenseifner): partners at distance 1, 2, 4, … trade half of the
//! chunks that each is still responsible for.
//!
//! That is one binomial tree for each chunk, rooted at the chunk's owner, with all trees run side by
//! side. Chunks that cross the same edge share a message. Seen so, the algorithm needs no special case
//! where p is not a power of two.

use super::blocks::{Merge, merges};
use super::position::Position;
use super::round::round;
use super::tree;
use crate::plan::Step;

/// Cost: ⌈log₂ p⌉·α + (p − 1)/p · n·(β + γ). Order: in halves.
pub(super) fn reduce(me: Position) -> Vec<Step> {
    let halve = |merge: Merge| {
        let steps = (0..me.size).filter_map(|chunk| tree::up(me, &merge, chunk, chunk));
        round(merge.level(), steps)
    };
    merges(me).flat_map(halve).collect()
}

/// Cost: ⌈log₂ p⌉·α + (p − 1)/p · n·β.
pub(super) fn broadcast(me: Position) -> Vec<Step> {
    let double = |merge: Merge| {
        let steps = (0..me.size).filter_map(|chunk| tree::down(me, &merge, chunk, chunk));
        round(2 * me.levels() - 1 - merge.level(), steps)
    };
    merges(me).rev().flat_map(double).collect()
}
