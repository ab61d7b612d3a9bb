//! The binomial tree: blocks of 1, 2, 4, … ranks merge, and each block has a leader that holds its sum.
//!
//! The root leads every block that it is in, so the order of the sum is the same for any root.

use std::ops::Range;

use super::blocks::{Merge, merges};
use super::direct::receive;
use super::position::Position;
use crate::plan::Place::Output;
use crate::plan::Step;

/// Cost: ⌈log₂ p⌉·(α + n·(β + γ)). Order: in halves.
pub(super) fn reduce(me: Position, root: usize) -> Vec<Step> {
    merges(me)
        .filter_map(|merge| up(me, &merge, 0, root))
        .collect()
}

/// Cost: ⌈log₂ p⌉·(α + n·β).
pub(super) fn broadcast(me: Position, root: usize) -> Vec<Step> {
    merges(me)
        .rev()
        .filter_map(|merge| down(me, &merge, 0, root))
        .collect()
}

/// Up to rank 0 and down again. The deeper a rank, the further its way down lags behind its way up, so
/// tiles flow in both directions at once.
pub(super) fn all_reduce(me: Position) -> Vec<Step> {
    let depth = me.rank.count_ones() as usize;
    let down = broadcast(me, 0).into_iter().map(|step| step.lag(2 * depth));
    reduce(me, 0).into_iter().chain(down).collect()
}

/// This rank's part in a merge on the way to `root`, if it has one.
pub(super) fn up(me: Position, merge: &Merge, chunk: usize, root: usize) -> Option<Step> {
    Some(match edge(me, merge, root)? {
        Edge::Child(child) => merge.reduce(chunk, child),
        Edge::Parent(parent) => Step::on(chunk).read(merge.our_sum()).send(parent),
    })
}

/// This rank's part in a merge on the way from `root`, if it has one.
pub(super) fn down(me: Position, merge: &Merge, chunk: usize, root: usize) -> Option<Step> {
    Some(match edge(me, merge, root)? {
        Edge::Child(child) => Step::on(chunk).read(Output).send(child),
        Edge::Parent(parent) => receive(chunk, parent),
    })
}

/// The edge that `rank` has in each round of the way up to rank 0, for what reduces without a plan.
pub(crate) fn edges(rank: usize, size: usize) -> Vec<Option<Edge>> {
    let me = Position { rank, size };
    let mut edges = vec![None; me.levels()];
    for merge in merges(me) {
        edges[merge.level()] = edge(me, &merge, 0);
    }
    edges
}

#[derive(Clone, Copy)]
pub(crate) enum Edge {
    Parent(usize),
    Child(usize),
}

/// The leaders of two merging blocks are joined by an edge. The one that shares the root's bit for this
/// width is the parent, and goes on to lead both.
fn edge(me: Position, merge: &Merge, root: usize) -> Option<Edge> {
    let peer = leader(&merge.theirs, root);
    let we_lead = (me.rank ^ root) & merge.width == 0;
    (leader(&merge.ours, root) == me.rank).then_some(if we_lead {
        Edge::Child(peer)
    } else {
        Edge::Parent(peer)
    })
}

/// The rank in `block` whose low bits are the root's, as far as the block has such a rank.
fn leader(block: &Range<usize>, root: usize) -> usize {
    let bits = (0..block.len().next_power_of_two().ilog2())
        .rev()
        .map(|level| root & (1 << level));
    bits.fold(block.start, |rank, bit| {
        if block.contains(&(rank + bit)) {
            rank + bit
        } else {
            rank
        }
    })
}
