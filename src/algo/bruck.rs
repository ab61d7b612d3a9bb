//! Bruck's algorithms: in round k every rank sends one message to the rank at distance 2^k.
//!
//! They take ⌈log₂ p⌉ rounds, and twice as many links, whether or not p is a power of two.

use super::position::Position;
use crate::plan::Form::Complete;
use crate::plan::Place::{Input, Output, Scratch};
use crate::plan::Step;

/// All-gather. Before each round a rank holds its own chunk and those of the ranks after it, `distance`
/// chunks in all. It sends them to the rank that far behind it, and so doubles what that rank holds.
///
/// Cost: ⌈log₂ p⌉·α + (p − 1)/p · n·β.
pub(super) fn broadcast(me: Position) -> Vec<Step> {
    let round = |level: usize| {
        let distance = 1 << level;
        let count = distance.min(me.size - distance);
        let chunks_from = |first: usize| (first..first + count).map(|chunk| chunk % me.size);
        let sender = me.ahead(distance);
        [
            Step::on_all(chunks_from(me.rank))
                .read(Output)
                .send(me.behind(distance))
                .lag(level),
            Step::on_all(chunks_from(sender))
                .receive(sender, Complete)
                .write(Output)
                .lag(level + 1),
        ]
    };
    (0..me.levels()).flat_map(round).collect()
}

/// All-to-all. A part that has to go `hops` ranks forward moves in round k if bit k of `hops` is set.
/// Between its moves it waits in scratch memory, so all parts must have one length.
///
/// Cost: ⌈log₂ p⌉·(α + n/2·β).
pub(super) fn all_to_all(me: Position) -> Vec<Step> {
    // The part that `holder` has for a journey of `hops`, once the rounds before `level` are over.
    let part = |holder: usize, hops: usize, level: usize| {
        let from = (holder + me.size - hops % (1 << level)) % me.size;
        from * me.size + (from + hops) % me.size
    };
    let round = |level: usize| {
        let distance = 1 << level;
        let moving = (0..me.size).filter(move |hops| hops & distance != 0);
        let parts_of = |holder| moving.clone().map(move |hops| part(holder, hops, level));
        let sender = me.behind(distance);
        [
            Step::on_all(parts_of(me.rank))
                .read(Scratch)
                .send(me.ahead(distance)),
            Step::on_all(parts_of(sender))
                .receive(sender, Complete)
                .write(Scratch),
        ]
    };
    let held = |level| Step::on_all((0..me.size).map(|hops| part(me.rank, hops, level)));

    let mut steps = vec![held(0).read(Input).write(Scratch)];
    steps.extend((0..me.levels()).flat_map(round));
    steps.push(held(me.levels()).read(Scratch).write(Output));
    steps
}
