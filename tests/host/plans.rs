//! Plans that users write: generated ones, and those that declare limits.

use ringfold::plan::{Form, Place, Plan, Step, Topology, check};
use ringfold::{Collective, Max, Operation, Sum};

use crate::common::generated;
use crate::common::matrix::Host;
use crate::common::ranks::{Links, Ranks, scaled};

#[test]
fn generated_plans_that_the_checker_accepts_give_the_right_sums() {
    const SEEDS: u64 = 24;
    for (links, size) in [(Links::Shared, 5), (Links::Tcp, 3), (Links::Hosts(2), 4)] {
        let proofs = Vec::from_iter((0..SEEDS).filter_map(|seed| generated::proof(size, seed)));
        assert!(
            (6..SEEDS as usize).contains(&proofs.len()),
            "{} were accepted",
            proofs.len()
        );
        Ranks::new(size, links).threads(|mut comm| {
            for (proof, count) in proofs
                .iter()
                .zip([37, scaled(400_003, 90_001), 9000].into_iter().cycle())
            {
                generated::check_run(&mut comm, &Host, proof, count);
            }
        });
    }
}

#[test]
fn calls_that_a_plan_has_declared_itself_unfit_for_are_refused() {
    // Rank 0 sends its input only after it has written its output, and each rank puts its own term first.
    let sum = |peer| {
        Step::on(0)
            .read(Place::Input)
            .receive(peer, Form::Term)
            .write(Place::Output)
    };
    let send = |peer| Step::on(0).read(Place::Input).send(peer);
    let plans = [[sum(1), send(1)], [send(0), sum(0)]].map(|steps| {
        Plan::new(1, steps)
            .out_of_place_only()
            .exact_operators_only()
    });
    let proof = check(
        Collective::AllReduce,
        0,
        &Topology::one_host(2),
        plans.into(),
    )
    .unwrap();
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let mut input = [1.0 + comm.rank() as f32, -(comm.rank() as f32)];
        let mut output = [0.0; 2];
        let in_place = comm.run(Operation::all_reduce(&mut input, Max).by(&proof));
        assert!(
            in_place
                .unwrap_err()
                .to_string()
                .contains("only out of place")
        );
        let inexact = comm.run(Operation::all_reduce((&input, &mut output), Sum).by(&proof));
        assert!(
            inexact
                .unwrap_err()
                .to_string()
                .contains("only for exact operators")
        );
        comm.run(Operation::all_reduce((&input, &mut output), Max).by(&proof))
            .unwrap();
        assert_eq!(output, [2.0, 0.0]);
    });
}

#[test]
fn a_message_that_no_slot_can_hold_is_refused() {
    const CHUNKS: usize = 100;
    let all = || Step::on_all(0..CHUNKS);
    let root = [all().read(Place::Input).write(Place::Output).send(1)];
    let reader = [all().receive(0, Form::Complete).write(Place::Output)];
    let plans = [root, reader].map(|steps| Plan::new(CHUNKS, steps));
    let proof = check(
        Collective::Broadcast,
        0,
        &Topology::one_host(2),
        plans.into(),
    )
    .unwrap();
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let mut records = vec![[comm.rank() as u64; 512]; CHUNKS];
        let refused = comm.run(Operation::broadcast(&mut records, 0).by(&proof));
        assert!(
            refused
                .unwrap_err()
                .to_string()
                .contains("carries 100 chunks")
        );
        comm.broadcast(&mut records, 0).unwrap();
        assert_eq!(records[CHUNKS - 1], [0; 512]);
    });
}
