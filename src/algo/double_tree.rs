//! The double binary tree (Sanders, Speck and Träff): two trees, each carrying half of the data.
//!
//! A leaf sends and receives half as much as an inner node. The second tree is the first shifted by one
//! rank, so every inner node of one is a leaf of the other, and all links are equally busy.

use super::position::Position;
use crate::plan::Form::{Complete, Partial, Term};
use crate::plan::Place::{Input, Output};
use crate::plan::Step;

/// Cost: 2·⌊log₂ p⌋·α + 2·n·β + n·γ. Order: each node reduces (left + itself) + right.
pub(super) fn all_reduce(me: Position) -> Vec<Step> {
    (0..2).flat_map(|chunk| one_tree(me, chunk)).collect()
}

/// Nodes are numbered from 1 in order, so the odd ones are the leaves. A message is received one tile
/// after it is sent, on every edge of both trees, which keeps the trees in step on a queue that they share.
fn one_tree(me: Position, chunk: usize) -> [Step; 2] {
    let rank = |node: usize| (node - 1 + chunk) % me.size;
    let node = me.distance_from(chunk) + 1;
    let ancestors = ancestors(node, me.size);
    let (left, right) = children(node, me.size);
    let height = me.size.ilog2() as usize;
    let depth = ancestors.len();

    let add = |step: Step, child: usize| {
        step.receive(rank(child), if child % 2 == 1 { Term } else { Partial })
    };
    let sum = right
        .into_iter()
        .fold(left.into_iter().fold(Step::on(chunk), add).read(Input), add);
    let (up, down) = match ancestors.last() {
        Some(&parent) => (
            sum.send(rank(parent)),
            Step::on(chunk)
                .receive(rank(parent), Complete)
                .write(Output),
        ),
        None => (sum.write(Output), Step::on(chunk).read(Output)),
    };
    [
        up.lag(height - depth),
        down.send_all(left.into_iter().chain(right).map(rank))
            .lag(height + depth),
    ]
}

fn children(node: usize, nodes: usize) -> (Option<usize>, Option<usize>) {
    let reaches = || (0..node.trailing_zeros()).rev().map(|level| 1 << level);
    (
        reaches().next().map(|reach| node - reach),
        reaches()
            .map(|reach| node + reach)
            .find(|&child| child <= nodes),
    )
}

/// From the root down to the node's parent.
fn ancestors(node: usize, nodes: usize) -> Vec<usize> {
    let towards = |&at: &usize| {
        if node < at {
            children(at, nodes).0
        } else {
            children(at, nodes).1
        }
    };
    std::iter::successors(Some(1 << nodes.ilog2()), towards)
        .take_while(|&at| at != node)
        .collect()
}
