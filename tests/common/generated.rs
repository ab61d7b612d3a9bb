//! Random plans for an all-reduce, of which the checker picks those that may run.

use half::f16;
use ringfold::plan::Form::{Complete, Partial, Term};
use ringfold::plan::Place::{Input, Output, Scratch};
use ringfold::plan::{Plan, Proof, Step, Topology, check};
use ringfold::raw::{Buffers, Reduction};
use ringfold::{Collective, Communicator, Element, Operation, Operator, View};

use super::matrix::Arena;
use super::reference::hash;

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = hash(1, 2, self.0);
        (self.0 >> 16) as usize % bound
    }

    /// Removes between one and `most` items, and returns them.
    fn take(&mut self, items: &mut Vec<usize>, most: usize) -> Vec<usize> {
        let count = 1 + self.below(most.min(items.len()));
        Vec::from_iter((0..count).map(|_| items.swap_remove(self.below(items.len()))))
    }
}

/// Adds the steps that take `chunks` up a random tree and down another.
fn add_trees(steps: &mut [Vec<Step>], chunks: &[usize], random: &mut Random) {
    let step = || Step::on_all(chunks.iter().copied());
    let mut places = vec![Input; steps.len()];
    let mut holders = Vec::from_iter(0..steps.len());
    while holders.len() > 1 {
        let parent = holders.swap_remove(random.below(holders.len()));
        let mut sum = step().read(places[parent]);
        for child in random.take(&mut holders, 3) {
            steps[child].push(step().read(places[child]).send(parent));
            sum = sum.receive(
                child,
                if places[child] == Input {
                    Term
                } else {
                    Partial
                },
            );
        }
        places[parent] = if holders.is_empty() { Output } else { Scratch };
        steps[parent].push(sum.write(places[parent]));
        holders.push(parent);
    }
    let mut lacking = Vec::from_iter((0..steps.len()).filter(|&rank| rank != holders[0]));
    while !lacking.is_empty() {
        let parent = holders[random.below(holders.len())];
        let children = random.take(&mut lacking, 3);
        let share = step().read(Output).send_all(children.clone());
        steps[parent].push(if random.below(2) == 0 {
            share.multicast([])
        } else {
            share
        });
        for &child in &children {
            steps[child].push(step().receive(parent, Complete).write(Output));
        }
        holders.extend(children);
    }
}

/// Random plans among two or more `ranks`, with some steps swapped or lagging, if the checker accepts them.
pub fn proof(ranks: usize, seed: u64) -> Option<Proof> {
    let mut random = Random(seed);
    let chunks = 1 + random.below(7);
    let mut left = Vec::from_iter(0..chunks);
    let mut steps = vec![Vec::new(); ranks];
    while !left.is_empty() {
        let some = random.take(&mut left, 4);
        add_trees(&mut steps, &some, &mut random);
    }
    for _ in 0..random.below(4) {
        let steps = &mut steps[random.below(ranks)];
        let at = random.below(steps.len());
        match random.below(2) {
            0 => steps.swap(at, at.saturating_sub(1)),
            _ => steps[at..].iter_mut().for_each(|step| step.lag += 1),
        }
    }
    let plans = steps
        .into_iter()
        .map(|steps| Plan::new(chunks, steps))
        .collect();
    check(Collective::AllReduce, 0, &Topology::one_host(ranks), plans).ok()
}

/// Runs a proof in place on `count` elements of `f16`, whose partial sums are wider than its terms. The
/// values are small whole numbers, so every order gives the same sum.
pub fn check_run<A: Arena>(comm: &mut Communicator, arena: &A, proof: &Proof, count: usize) {
    let term = |rank: usize, at: usize| (at * (rank + 3) + at / 257) % 199;
    let mut values =
        Vec::from_iter((0..count).map(|at| f16::from_f32(term(comm.rank(), at) as f32)));
    arena.hold(bytemuck::cast_slice_mut(&mut values), &mut |address| {
        // SAFETY: the arena holds `count` elements at this address until the call has run.
        let view = unsafe { View::from_raw(address, count, f16::FORMAT, A::MEMORY) };
        let operation =
            Operation::all_reduce(Buffers::in_place(view), Reduction::Builtin(Operator::Sum));
        comm.run(operation.by(proof)).unwrap();
        comm.synchronize().unwrap();
    });
    let sum = |at| (0..comm.size()).map(|rank| term(rank, at)).sum::<usize>() as f32;
    let wrong = (0..count).find(|&at| values[at].to_f32() != sum(at));
    assert_eq!(wrong, None, "{count} elements by {:?}", proof.plans());
}
