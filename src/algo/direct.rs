//! Direct exchange: each chunk goes straight to the rank that needs it.
//!
//! It moves as few bytes as the ring, in one round in place of p − 1, and needs a link between every two
//! ranks. Each rank sends to the next rank first, so that the ranks do not all send to one receiver at once.

use super::position::Position;
use crate::plan::Form::{Complete, Term};
use crate::plan::Place::{Input, Output};
use crate::plan::Step;

/// Every rank sends each chunk to its owner, which reduces all terms in one pass. [`Step`] defines the order "in
/// halves".
///
/// Cost: α + (p − 1)/p · n·(β + γ). Order: in halves.
pub(super) fn reduce(me: Position, owners: &[usize]) -> Vec<Step> {
    let steps = me
        .chunks_by(owners, |owner| me.distance_to(owner + me.size - 1))
        .map(|(chunk, owner)| {
            if owner == me.rank {
                reduction_of(chunk, 0..me.size, me).write(Output)
            } else {
                send(chunk, owner)
            }
        });
    steps.collect()
}

/// Each owner sends its chunk to everyone.
///
/// Cost: α + (p − 1)/p · n·β.
pub(super) fn broadcast(me: Position, owners: &[usize]) -> Vec<Step> {
    let steps = me
        .chunks_by(owners, |owner| me.distance_from(owner))
        .map(|(chunk, owner)| match owners {
            _ if owner != me.rank => receive(chunk, owner),
            [_root] => Step::on(chunk).read(Output).multicast(me.others()),
            _ => Step::on(chunk).read(Output).send_all(me.others()),
        });
    steps.collect()
}

/// All-reduce in a single round: every rank sends everything to everyone, and each reduces for itself.
///
/// Cost: α + (p − 1)·n·(β + γ). Order: in halves.
pub(super) fn one_shot(me: Position) -> Vec<Step> {
    vec![
        Step::on(0).read(Input).send_all(me.others()),
        reduction_of(0, 0..me.size, me).write(Output),
    ]
}

/// Cost: α + (p − 1)/p · n·β. All sends come before all receives, which makes it safe in place.
pub(super) fn all_to_all(me: Position) -> Vec<Step> {
    let chunk = |from: usize, to: usize| from * me.size + to;
    let sends = me.others().map(|peer| send(chunk(me.rank, peer), peer));
    let receives = me
        .others()
        .rev()
        .map(|peer| receive(chunk(peer, me.rank), peer));
    sends
        .chain([keep(chunk(me.rank, me.rank))])
        .chain(receives)
        .collect()
}

/// Cost: α + (p − 1)/p · n·β.
pub(super) fn gather(me: Position, root: usize) -> Vec<Step> {
    if me.rank != root {
        return vec![send(me.rank, root)];
    }
    [keep(root)]
        .into_iter()
        .chain(me.others().map(|peer| receive(peer, peer)))
        .collect()
}

/// Cost: α + (p − 1)/p · n·β.
pub(super) fn scatter(me: Position, root: usize) -> Vec<Step> {
    if me.rank != root {
        return vec![receive(me.rank, root)];
    }
    me.others()
        .map(|peer| send(peer, peer))
        .chain([keep(root)])
        .collect()
}

/// The same steps, with each receive a tile behind the sends before it. Over a network this keeps every
/// connection busy while a rank reduces, or waits for the slowest.
pub(super) fn pipelined(steps: Vec<Step>) -> Vec<Step> {
    let mut lag = 0;
    let mut has_sent = false;
    let delay = |step: Step| {
        let receives = step.senders().next().is_some();
        lag += usize::from(receives && has_sent);
        has_sent = !receives;
        step.lag(lag)
    };
    steps.into_iter().map(delay).collect()
}

/// The reduction of the inputs of `ranks`, of which this rank is one.
pub(super) fn reduction_of(
    chunk: usize,
    ranks: impl IntoIterator<Item = usize>,
    me: Position,
) -> Step {
    let add = |step: Step, rank| {
        if rank == me.rank {
            step.read(Input)
        } else {
            step.receive(rank, Term)
        }
    };
    ranks.into_iter().fold(Step::on(chunk), add)
}

/// From the input to a peer.
pub(super) fn send(chunk: usize, peer: usize) -> Step {
    Step::on(chunk).read(Input).send(peer)
}

/// From a peer to the output.
pub(super) fn receive(chunk: usize, peer: usize) -> Step {
    Step::on(chunk).receive(peer, Complete).write(Output)
}

/// From the input to the output.
pub(super) fn keep(chunk: usize) -> Step {
    Step::on(chunk).read(Input).write(Output)
}
