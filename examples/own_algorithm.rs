//! A new all-reduce: written as a plan, proved by the checker, and run on the host and on a GPU.
//!
//!     cargo run --example own_algorithm

mod common;

use common::memory::{self, Host, Memory};
use common::{Outcome, noise};
use ringfold::plan::{Flaw, Form, Place, Plan, Proof, Step, Topology, check};
use ringfold::{Collective, Communicator, Operation, Sum};

/// The ranks stand in a grid. Each reductions its row, and then the rows' reduces down its column.
///
/// That takes two rounds and about 2·√p messages from a rank, where one shot takes one and p − 1.
fn grid(rank: usize, size: usize) -> Vec<Step> {
    let width = width(size);
    let row = Vec::from_iter((0..size).filter(|other| other / width == rank / width));
    let column = Vec::from_iter((0..size).filter(|other| other % width == rank % width));

    // Everyone in the line sends what it has at `from` to the others, and reduces all in the line's order.
    let exchange = |line: &[usize], from: Place, form: Form, to: Place| {
        let others = line.iter().copied().filter(|&other| other != rank);
        let add = |sum: Step, &other: &usize| match other == rank {
            true => sum.read(from),
            false => sum.receive(other, form),
        };
        [
            Step::on(0).read(from).send_all(others),
            line.iter().fold(Step::on(0), add).write(to),
        ]
    };
    let across = exchange(&row, Place::Input, Form::Term, Place::Scratch);
    let down = exchange(&column, Place::Scratch, Form::Partial, Place::Output);
    // In a line of one there is nobody to send to.
    across
        .into_iter()
        .chain(down)
        .filter(|step| !step.sinks.is_empty())
        .collect()
}

/// The length of a row, in the squarest grid that has no gaps.
fn width(size: usize) -> usize {
    size / (1..=size.isqrt())
        .rfind(|&rows| size.is_multiple_of(rows))
        .unwrap_or(1)
}

/// A change to the steps of a rank.
type Slip = fn(usize, &mut Vec<Step>);

/// Checks the plans of all ranks, after `slip` has had its way with each.
fn prove(size: usize, slip: Slip) -> Result<Proof, Flaw> {
    let plan = |rank| {
        let mut steps = grid(rank, size);
        slip(rank, &mut steps);
        Plan::new(1, steps)
    };
    check(
        Collective::AllReduce,
        0,
        &Topology::one_host(size),
        (0..size).map(plan).collect(),
    )
}

/// Three mistakes that are easy to make, of which a test with small whole numbers would miss the last.
fn show_flaws() {
    let slips: [(&str, Slip); 3] = [
        ("receiving before sending", |_, steps| steps.swap(0, 1)),
        ("forgetting one's own term", |_, steps| {
            steps[1].sources.retain(|it| it.place != Place::Input)
        }),
        ("starting with one's own term", |rank, steps| {
            steps[1].sources.rotate_left(rank % 3)
        }),
    ];
    for (mistake, slip) in slips {
        println!(
            "{mistake}\n    {}",
            prove(6, slip).expect_err("the checker must object")
        );
    }
}

fn run<M: Memory>(comm: &mut Communicator, proof: &Proof, memory: &M, name: &str) -> Outcome {
    const LEN: usize = 5000;
    let (rank, size) = (comm.rank(), comm.size());
    let mut values = memory.store(&Vec::from_iter((0..LEN).map(|at| noise(rank, at))))?;
    comm.run(Operation::all_reduce(&mut values, Sum).by(proof))?;
    let sums = Vec::from_iter((0..LEN).map(|at| (0..size).map(|rank| noise(rank, at)).sum()));
    common::assert_close(&memory.fetch(comm, &values)?, &sums);
    if rank == 0 {
        println!("it gives the right sums on the {name}");
    }
    Ok(())
}

fn main() -> Outcome {
    common::launch(6, |launch| {
        let proof = prove(launch.size, |_, _| {})?;
        if launch.rank == 0 {
            show_flaws();
            println!("the grid is proved, and sums {}", proof.order().chunks[0]);
        }
        let (config, gpu) = memory::choose(&launch)?;
        let mut comm = Communicator::from_launcher(&config)?;
        run(&mut comm, &proof, &Host, "host")?;
        gpu.map_or(Ok(()), |gpu| run(&mut comm, &proof, &gpu, "GPU"))
    })
}
