//! Recursive halving and doubling (Rabenseifner): partners at distance 1, 2, 4, … trade half of what
//! each is still responsible for.
//!
//! That is one binomial tree for each chunk, rooted at the chunk's owner, with all trees run side by
//! side. Seen so, it needs no special case where p is not a power of two.

use super::Seat;
use super::blocks::{Merge, merges};
use super::tree;
use crate::plan::{Place, Step};

/// Cost: (p − 1)·α + (p − 1)/p · n·(β + γ). Order: in halves.
pub(super) fn reduce(me: Seat) -> Vec<Step> {
    merges(me).flat_map(|merge| round(me, &merge, tree::up)).collect()
}

/// Cost: (p − 1)·α + (p − 1)/p · n·β.
pub(super) fn spread(me: Seat) -> Vec<Step> {
    merges(me).rev().flat_map(|merge| round(me, &merge, tree::down)).collect()
}

/// One merge in every tree. Partners trade chunk for chunk, so that neither fills the other's queue.
/// That makes each trade a round, where the textbook sends a whole half at once and has ⌈log₂ p⌉.
fn round(me: Seat, merge: &Merge, part: fn(Seat, &Merge, usize, usize) -> Option<Step>) -> Vec<Step> {
    let mut steps: Vec<Step> = (0..me.size).filter_map(|chunk| part(me, merge, chunk, chunk)).collect();
    let receives = |step: &Step| !matches!(step.sinks[0], Place::Peer(_));
    steps.sort_by_key(|step| (step.chunk & !merge.width, receives(step)));
    steps
}
