//! A new all-reduce: written as a plan, proved by the checker, and run on the host and on a GPU.
//!
//! The algorithm is Swing (De Sensi, Bonato, Saam and Hoefler, NSDI 2024). It works like recursive halving
//! and doubling, but a rank's partners lie alternately to its left and right, so on a torus they are nearer.
//!
//!     cargo run --example own_algorithm
//!     cargo run --release --example own_algorithm -- --study swing.svg     # lists, draws and times it

mod common;

use common::memory::{self, Host, Memory};
use common::{Outcome, noise};
use ringfold::plan::Form::{Complete, Partial, Term};
use ringfold::plan::Place::{Input, Output, Scratch};
use ringfold::plan::{Flaw, Plan, Proof, Step, Topology, check};
use ringfold::study::Explanation;
use ringfold::{Collective, Communicator, Operation, Sum};

/// A rank's partner in a round. Even ranks look 1, −1, 3, −5, 11, … ranks ahead, and odd ranks as far back.
fn partner(rank: usize, round: u32, size: usize) -> usize {
    let distance = (1 - (-2_isize).pow(round + 1)) / 3;
    let offset = if rank.is_multiple_of(2) {
        distance
    } else {
        -distance
    };
    (rank as isize + offset).rem_euclid(size as isize) as usize
}

/// The chunks that a rank answers for before a round: its own, and those of all ranks that it will reach.
fn chunks(rank: usize, round: u32, size: usize) -> Vec<usize> {
    if round == size.ilog2() {
        return vec![rank];
    }
    let peer = partner(rank, round, size);
    [chunks(rank, round + 1, size), chunks(peer, round + 1, size)].concat()
}

/// Swing for a power of two of ranks: a reduce-scatter, and then the same rounds backwards as an all-gather.
fn swing(rank: usize, size: usize) -> Vec<Step> {
    let rounds = size.ilog2();
    let on_chunks_of = |owner, round| Step::on_all(chunks(owner, round + 1, size));
    let mut steps = Vec::new();
    for round in 0..rounds {
        let peer = partner(rank, round, size);
        let (from, form) = if round == 0 {
            (Input, Term)
        } else {
            (Scratch, Partial)
        };
        let to = if round == rounds - 1 { Output } else { Scratch };
        steps.push(on_chunks_of(peer, round).read(from).send(peer));
        steps.push(
            on_chunks_of(rank, round)
                .read(from)
                .receive(peer, form)
                .write(to),
        );
    }
    for round in (0..rounds).rev() {
        let peer = partner(rank, round, size);
        steps.push(on_chunks_of(rank, round).read(Output).send(peer));
        steps.push(
            on_chunks_of(peer, round)
                .receive(peer, Complete)
                .write(Output),
        );
    }
    steps
}

/// A change to the steps of a rank.
type Mistake = fn(&mut Vec<Step>);

/// Checks the plans of all ranks, with `mistake` made in each.
fn prove(size: usize, mistake: Mistake) -> Result<Proof, Flaw> {
    let plan = |rank| {
        let mut steps = swing(rank, size);
        mistake(&mut steps);
        Plan::new(size, steps)
    };
    let plans = (0..size).map(plan).collect();
    check(Collective::AllReduce, 0, &Topology::one_host(size), plans)
}

/// The same work as `step`, in a step for each chunk.
fn one_by_one(step: &Step) -> Vec<Step> {
    let single = |&chunk: &usize| {
        let mut single = Step::on(chunk);
        single.sources = step.sources.clone();
        single.sinks = step.sinks.clone();
        single
    };
    step.chunks().iter().map(single).collect()
}

/// Three mistakes that are easy to make. A test on eight ranks would miss the last.
fn show_flaws() {
    let mistakes: [(&str, Mistake); 3] = [
        ("receiving before sending", |steps| steps.swap(0, 1)),
        ("forgetting one's own term", |steps| {
            steps[1].sources.retain(|it| it.place != Input)
        }),
        ("a message for each chunk", |steps| {
            *steps = steps.iter().flat_map(one_by_one).collect()
        }),
    ];
    for (name, mistake) in mistakes {
        let flaw = prove(16, mistake).expect_err("the checker must object");
        println!("{name}\n    {flaw}");
    }
}

fn run<M: Memory>(comm: &mut Communicator, proof: &Proof, memory: &M, name: &str) -> Outcome {
    const LEN: usize = 5000;
    let rank = comm.rank();
    let size = comm.size();
    let mut values = memory.store(&Vec::from_iter((0..LEN).map(|at| noise(rank, at))))?;
    comm.run(Operation::all_reduce(&mut values, Sum).by(proof))?;
    let sums = Vec::from_iter((0..LEN).map(|at| (0..size).map(|rank| noise(rank, at)).sum()));
    common::assert_close(&memory.fetch(comm, &values)?, &sums);
    if rank == 0 {
        println!("it gives the right sums on the {name}");
    }
    Ok(())
}

/// Does for Swing what `ringfold explain` and `ringfold bench` do for the built-in algorithms.
fn study(picture: &str) -> Outcome {
    let proof = prove(4, |_| {})?;
    let explanation = Explanation::of_proof("swing", &proof);
    println!("{explanation}");
    std::fs::write(picture, explanation.svg()?)?;
    let flags = "--algo auto,halving-doubling -b 1K -e 4M -f 16".split(' ');
    ringfold::bench::time_plans(&[("swing", &proof)], flags)?;
    Ok(())
}

fn main() -> Outcome {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => {}
        [flag, picture] if flag == "--study" => return study(picture),
        _ => return Err("usage: own_algorithm [--study FILE.svg]".into()),
    }
    common::launch(4, |launch| {
        if launch.size < 2 || !launch.size.is_power_of_two() {
            return Err("this form of Swing needs 2, 4, 8, … ranks".into());
        }
        let proof = prove(launch.size, |_| {})?;
        if launch.rank == 0 {
            show_flaws();
            let large = prove(16, |_| {})?;
            let order = &large.order().chunks[0];
            println!("Swing is proved. Among 16 ranks it sums chunk 0 as {order}");
        }
        let (config, gpu) = memory::choose(&launch)?;
        let mut comm = Communicator::from_launcher(&config)?;
        run(&mut comm, &proof, &Host, "host")?;
        gpu.map_or(Ok(()), |gpu| run(&mut comm, &proof, &gpu, "GPU"))
    })
}
