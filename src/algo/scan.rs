//! Scans by recursive doubling: rank `r` gets the reduction of the inputs of ranks 0 to `r`.
//!
//! The ranks before `r` form one block for each bit that is set in `r`: for rank 6 those are ranks 0 to 3 and
//! ranks 4 and 5. First, partners at distance 1, 2, 4, … swap the sums of their blocks, as in an all-reduce. A
//! rank in the lower block sends its sum a second time, for its partner's prefix. That message waits in its
//! queue, because the one scratch tile holds the block's sum meanwhile. Then each rank adds those messages up.

use super::blocks::{Merge, merges};
use super::position::Position;
use crate::plan::Form::{Partial, Term};
use crate::plan::Place::{Input, Output, Peer, Scratch};
use crate::plan::{Source, Step};

/// Without `is_inclusive`, a rank's own input is left out, and rank 0 gets nothing.
///
/// Cost: ⌈log₂ p⌉·(α + n·(2β + 2γ)). Order: in halves, so the bits are those of an all-reduce among the ranks
/// that the prefix covers.
pub(super) fn scan(me: Position, is_inclusive: bool) -> Vec<Step> {
    let mut steps = Vec::from_iter(merges(me).flat_map(|merge| swap_block_sums(me, &merge)));

    let lower_blocks = merges(me).filter(|merge| me.rank & merge.width != 0);
    let block_sums = lower_blocks.map(|merge| Source {
        place: Peer(me.rank - merge.width),
        form: if merge.width == 1 { Term } else { Partial },
    });
    let own = is_inclusive.then_some(Source {
        place: Input,
        form: Term,
    });
    // The operands, from right to left.
    let mut operands = own.into_iter().chain(block_sums).peekable();
    let Some(mut right) = operands.next() else {
        return steps;
    };
    loop {
        let mut step = Step::on(0);
        step.sources
            .extend(operands.next().into_iter().chain([right]));
        if operands.peek().is_none() {
            steps.push(step.write(Output));
            return steps;
        }
        steps.push(step.write(Scratch));
        right = Source {
            place: Scratch,
            form: Partial,
        };
    }
}

/// This rank's part in one merge. It sends and adds only what some rank's prefix will need.
fn swap_block_sums(me: Position, merge: &Merge) -> impl Iterator<Item = Step> + use<> {
    let partner = me.rank ^ merge.width;
    let send = || Step::on(0).read(merge.our_sum()).send(partner);
    let needs_merged_sum = |rank| needs_block_sum(rank, 2 * merge.width, me.size);
    let for_its_block = needs_merged_sum(partner).then(send);
    let for_its_prefix = (me.rank < partner && partner < me.size).then(send);
    let add = needs_merged_sum(me.rank).then(|| merge.reduce(0, partner));
    [for_its_block, for_its_prefix, add].into_iter().flatten()
}

/// Whether `rank` needs the sum of its block of `width` ranks. It does if that block lies in the lower block of
/// some merge, and the upper block there has a rank with the same position within `width`.
fn needs_block_sum(rank: usize, width: usize, size: usize) -> bool {
    let widths = std::iter::successors(Some(width), |wider| Some(2 * wider));
    widths.take_while(|&wider| wider < size).any(|wider| {
        let upper_block = rank / wider * wider + wider;
        rank & wider == 0 && upper_block + rank % width < size
    })
}
