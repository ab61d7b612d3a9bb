//! The ring: every rank talks only to its two neighbours.
//!
//! With a chunk for each rank, all links are busy at once and no algorithm moves fewer bytes. With a
//! single chunk it is a chain, which tiles turn into a pipeline.

use super::position::Position;
use crate::plan::Form::{Complete, Partial, Term};
use crate::plan::Place::{Input, Output};
use crate::plan::Step;

/// Reduce-scatter if every rank owns a chunk, and reduce if the root is the only owner.
///
/// A chunk's *owner* is the rank that is to hold its sum. The rank after the owner sends its
/// input to the next, and each rank adds its own and passes the sum on, until the sum reaches the owner.
///
/// Cost: (p − 1)·α + (p − 1)/p · n·(β + γ). Order: owner + 1, owner + 2, …, owner.
pub(super) fn reduce(me: Position, owners: &[usize]) -> Vec<Step> {
    let hops_so_far = |owner: usize| me.distance_from(owner + 1);
    let steps = me.chunks_by(owners, hops_so_far).map(|(chunk, owner)| {
        let sum = match hops_so_far(owner) {
            0 => Step::on(chunk).read(Input),
            1 => Step::on(chunk).receive(me.previous(), Term).read(Input),
            _ => Step::on(chunk).receive(me.previous(), Partial).read(Input),
        };
        if owner == me.rank {
            sum.write(Output)
        } else {
            sum.send(me.next())
        }
    });
    steps.collect()
}

/// All-gather if every rank owns a chunk, and broadcast if the root is the only owner.
///
/// The owner sends its chunk to the next rank. Each rank stores it and passes it on, except the
/// rank before the owner.
///
/// Cost: (p − 1)·α + (p − 1)/p · n·β.
pub(super) fn broadcast(me: Position, owners: &[usize]) -> Vec<Step> {
    let steps = me
        .chunks_by(owners, |owner| me.distance_from(owner))
        .map(|(chunk, owner)| {
            let copy = match owner == me.rank {
                true => Step::on(chunk).read(Output),
                false => Step::on(chunk)
                    .receive(me.previous(), Complete)
                    .write(Output),
            };
            if owner == me.next() {
                copy
            } else {
                copy.send(me.next())
            }
        });
    steps.collect()
}
