//! Recursive halving and doubling (Rabenseifner): partners at distance 1, 2, 4, … trade half of what
//! each is still responsible for.
//!
//! That is one binomial tree for each chunk, rooted at the chunk's owner, with all trees run side by
//! side. Seen so, it needs no special case where p is not a power of two.

use super::Position;
use super::blocks::{Merge, merges};
use super::tree;
use crate::plan::{Place, QUEUE_DEPTH, Step};

/// Cost: ⌈log₂ p⌉·α, or about (p/4 + 1)·α past eight ranks, + (p − 1)/p · n·(β + γ). Order: in halves.
pub(super) fn reduce(me: Position) -> Vec<Step> {
    merges(me)
        .flat_map(|merge| round(me, &merge, tree::up))
        .collect()
}

/// Cost: as many rounds, and (p − 1)/p · n·β.
pub(super) fn broadcast(me: Position) -> Vec<Step> {
    merges(me)
        .rev()
        .flat_map(|merge| round(me, &merge, tree::down))
        .collect()
}

/// One merge in every tree. Partners trade as many chunks at a time as a queue holds. So up to eight ranks a
/// merge is one round, as in the textbook, and among more the narrow merges take several.
fn round(
    me: Position,
    merge: &Merge,
    part: fn(Position, &Merge, usize, usize) -> Option<Step>,
) -> Vec<Step> {
    let mut steps: Vec<Step> = (0..me.size)
        .filter_map(|chunk| part(me, merge, chunk, chunk))
        .collect();
    let receives = |step: &Step| !matches!(step.sinks[0], Place::Peer(_));
    steps.sort_by_key(|step| (step.chunk / (2 * merge.width * QUEUE_DEPTH), receives(step)));
    steps
}
