//! Blocks of ranks that double in width: the skeleton of the order of summation, and of the binomial
//! tree, recursive halving and recursive doubling, which all follow it.

use std::ops::Range;

use super::position::Position;
use crate::plan::Form::{Partial, Term};
use crate::plan::Place::{Input, Output, Scratch};
use crate::plan::{Place, Step};

/// Two neighbouring blocks that become one. The upper block is shorter where the ranks run out.
pub(super) struct Merge {
    /// The width of the lower block: 1, 2, 4, …
    pub width: usize,
    /// The block that this rank is in.
    pub ours: Range<usize>,
    /// The other block.
    pub theirs: Range<usize>,
    is_last: bool,
}

/// The merges that a rank's block goes through, narrowest first.
pub(super) fn merges(me: Position) -> impl DoubleEndedIterator<Item = Merge> {
    (0..me.levels()).filter_map(move |level| {
        let width = 1 << level;
        let block = |start: usize| start..me.size.min(start + width);
        let start = me.rank / width * width;
        let merge = Merge {
            width,
            ours: block(start),
            theirs: block(start ^ width),
            is_last: 2 * width >= me.size,
        };
        (!merge.theirs.is_empty()).then_some(merge)
    })
}

impl Merge {
    /// How many levels of narrower merges there are.
    pub fn level(&self) -> usize {
        self.width.ilog2() as usize
    }

    /// Where this rank has the reduction of its own block.
    pub fn our_sum(&self) -> Place {
        if self.ours.len() == 1 { Input } else { Scratch }
    }

    /// Adds the other block's reduction, which `peer` sends, to ours, with the lower block on the left.
    pub fn reduce(&self, chunk: usize, peer: usize) -> Step {
        let form = if self.theirs.len() == 1 {
            Term
        } else {
            Partial
        };
        let sum = match self.ours.start < self.theirs.start {
            true => Step::on(chunk).read(self.our_sum()).receive(peer, form),
            false => Step::on(chunk).receive(peer, form).read(self.our_sum()),
        };
        sum.write(if self.is_last { Output } else { Scratch })
    }
}

/// The most partners that a rank has in one merge of recursive doubling or halving. It is 1 for a power of
/// two of `ranks`. A short last block has too few ranks to pair off, so each of them serves several.
pub(super) fn most_partners(ranks: usize) -> usize {
    let last = Position {
        rank: ranks - 1,
        size: ranks,
    };
    let partners = |merge: Merge| merge.theirs.len().div_ceil(merge.ours.len());
    merges(last).map(partners).max().unwrap_or(1)
}
