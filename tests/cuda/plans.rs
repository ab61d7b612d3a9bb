//! Generated plans: whatever the checker accepts must give the same bits on the host, on the GPU, and by hand.

use ringfold::plan::{Form, Place, Plan, Proof, Step, Topology, check};
use ringfold::{Collective, Communicator, Operation, Sum};

use crate::common::reference::{assert_same, bf16, hash};
use crate::support::{Gpu, LONG, paths};

struct Random {
    seed: u64,
    draws: usize,
}

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.draws += 1;
        hash(0, self.draws, self.seed) as usize % bound
    }

    fn take<T>(&mut self, items: &mut Vec<T>) -> T {
        items.swap_remove(self.below(items.len()))
    }
}

/// How a chunk is summed.
#[derive(Clone)]
enum Tree {
    Input(usize),
    Sum(Vec<Tree>),
}

impl Tree {
    fn evaluate(&self, input: &impl Fn(usize) -> f32) -> f32 {
        match self {
            Self::Input(rank) => input(*rank),
            Self::Sum(terms) => in_halves(&Vec::from_iter(
                terms.iter().map(|term| term.evaluate(input)),
            )),
        }
    }
}

fn in_halves(terms: &[f32]) -> f32 {
    if let [only] = terms {
        return *only;
    }
    let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
    in_halves(left) + in_halves(right)
}

/// A rank that holds a part of the sum.
struct Holder {
    rank: usize,
    place: Place,
    form: Form,
    tree: Tree,
}

/// Adds steps that reduce `chunks` along a random tree, and broadcast the result along another.
fn add_all_reduce(
    steps: &mut [Vec<Step>],
    chunks: &[usize],
    lag: usize,
    random: &mut Random,
) -> Tree {
    let step = || Step::on_all(chunks.iter().copied());
    let input = |rank| Holder {
        rank,
        place: Place::Input,
        form: Form::Term,
        tree: Tree::Input(rank),
    };
    let mut holders = Vec::from_iter((0..steps.len()).map(input));
    while holders.len() > 1 {
        let count = 2 + random.below(holders.len() - 1);
        let operands = Vec::from_iter((0..count).map(|_| random.take(&mut holders)));
        let rank = operands[random.below(count)].rank;
        let mut sum = step();
        for operand in &operands {
            if operand.rank == rank {
                sum = sum.read(operand.place);
            } else {
                steps[operand.rank].push(step().read(operand.place).send(rank));
                sum = sum.receive(operand.rank, operand.form);
            }
        }
        let place = if holders.is_empty() {
            Place::Output
        } else {
            Place::Scratch
        };
        steps[rank].push(sum.write(place));
        let tree = Tree::Sum(operands.into_iter().map(|operand| operand.tree).collect());
        holders.push(Holder {
            rank,
            place,
            form: Form::Partial,
            tree,
        });
    }
    let Holder {
        rank: root, tree, ..
    } = holders.remove(0);
    let mut informed = vec![root];
    let mut waiting = Vec::from_iter((0..steps.len()).filter(|&rank| rank != root));
    while !waiting.is_empty() {
        let from = informed[random.below(informed.len())];
        let to = random.take(&mut waiting);
        steps[from].push(step().read(Place::Output).send(to).lag(lag));
        steps[to].push(
            step()
                .receive(from, Form::Complete)
                .write(Place::Output)
                .lag(lag),
        );
        informed.push(to);
    }
    tree
}

/// Random plans, and the tree of each chunk. `None` if the checker refuses them.
fn generate(ranks: usize, seed: u64) -> Option<(Proof, Vec<Tree>)> {
    let random = &mut Random { seed, draws: 0 };
    let mut steps = vec![Vec::new(); ranks];
    let mut trees = Vec::new();
    for _ in 0..1 + random.below(3) {
        let chunks = Vec::from_iter(trees.len()..trees.len() + 1 + random.below(3));
        let tree = add_all_reduce(&mut steps, &chunks, random.below(3), random);
        trees.extend(chunks.iter().map(|_| tree.clone()));
    }
    let plans = steps
        .into_iter()
        .map(|steps| Plan::new(trees.len(), steps))
        .collect();
    Some((
        check(Collective::AllReduce, 0, &Topology::one_host(ranks), plans).ok()?,
        trees,
    ))
}

/// Partial sums of bf16 are wider than its elements, and the order of the sum shows in the result.
fn generated_plans_agree(mut comm: Communicator, seeds: std::ops::Range<u64>) {
    let gpu = Gpu::of(&mut comm);
    let size = comm.size();
    let mut accepted = 0;
    for (seed, (proof, trees)) in seeds
        .clone()
        .filter_map(|seed| Some((seed, generate(size, seed)?)))
    {
        accepted += 1;
        let chunk_len = if accepted % 5 == 0 {
            LONG / trees.len() / 16 * 16
        } else {
            16 * accepted
        };
        let input = |rank, at| {
            let bits = hash(rank, at, seed);
            bf16::from_f32((bits as i8 as f32) * 2_f32.powi((bits >> 8 & 31) as i32))
        };
        let positions = 0..trees.len() * chunk_len;
        let by_hand = |at: usize| {
            bf16::from_f32(trees[at / chunk_len].evaluate(&|rank| input(rank, at).to_f32()))
        };
        let expected = Vec::from_iter(positions.clone().map(by_hand));
        let mut on_host = Vec::from_iter(positions.map(|at| input(comm.rank(), at)));
        let mut on_gpu = gpu.put(&on_host);
        comm.run(Operation::all_reduce(&mut on_host, Sum).by(&proof))
            .unwrap();
        comm.run(Operation::all_reduce(&mut on_gpu, Sum).by(&proof))
            .unwrap();
        comm.synchronize().unwrap();
        assert_same(&on_host, &expected, format!("seed {seed} on the host"));
        assert_same(
            &gpu.get(&on_gpu),
            &expected,
            format!("seed {seed} on the GPU"),
        );
    }
    assert!(
        3 * accepted >= seeds.count(),
        "the checker accepted only {accepted}"
    );
}

#[test]
fn generated_plans_give_the_same_bits_on_both_executors() {
    paths(4)[0].processes(|comm| generated_plans_agree(comm, 0..20));
    paths(3)[2].processes(|comm| generated_plans_agree(comm, 20..32));
    paths(5)[0].threads(|comm| generated_plans_agree(comm, 32..44));
}
