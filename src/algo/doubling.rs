//! Recursive doubling: partners at distance 1, 2, 4, … swap all that they have.

use super::blocks::merges;
use super::position::Position;
use crate::plan::Step;

/// After each round every rank holds the reduction of its block, which has doubled. Where the other block is
/// shorter, some of its ranks serve several of ours.
///
/// Cost: ⌈log₂ p⌉·(α + n·(β + γ)). Order: in halves.
pub(super) fn all_reduce(me: Position) -> Vec<Step> {
    let round = |merge: super::blocks::Merge| {
        let index = me.rank - merge.ours.start;
        let mut served = merge
            .theirs
            .clone()
            .skip(index)
            .step_by(merge.ours.len())
            .peekable();
        let send = served
            .peek()
            .is_some()
            .then(|| Step::on(0).read(merge.our_sum()).send_all(served));
        send.into_iter()
            .chain([merge.reduce(0, merge.theirs.start + index % merge.theirs.len())])
    };
    merges(me).flat_map(round).collect()
}
