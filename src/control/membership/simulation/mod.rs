//! Tests that run the real state machines of up to thousands of ranks in a simulated [`network`].

mod network;

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Activity, Wait};
use crate::bootstrap::graph;
use crate::types::call::{Algorithm, Call, Collective, Extent, Memory};
use crate::types::element::{ElementType, Format};
use crate::types::error::Error;
use network::{Event, MILLISECOND, SECOND, SILENCE, Simulation};

/// Kills ranks before and during a shrink: runs of neighbours, the leaders one after another, and others. Some
/// ranks are stopped for a while. Every survivor must be in the decision.
fn kill_and_shrink(size: usize, seed: u64) -> Simulation {
    let case = format!("{size} ranks, seed {seed}");
    let mut simulation = Simulation::new(size, seed);
    simulation.leaves_when_decided = seed.is_multiple_of(2);
    simulation.is_one_host = seed % 7 != 6;
    let spared = simulation.any_rank();
    let centre = simulation.any_rank();
    let mut early = match seed % 3 {
        // A rank's whole neighbourhood dies at once.
        0 => graph::neighbours(spared, size),
        1 => Vec::from_iter((0..size.min(32) / 2).map(|at| (centre + at) % size)),
        _ => vec![centre],
    };
    early.retain(|&rank| rank != spared);
    for &rank in &early {
        simulation.schedule(0, rank, Event::Kill);
    }
    for nth in 0..6 {
        let victim = [nth / 2 % size, simulation.any_rank()][nth % 2];
        let time = 10 * MILLISECOND + simulation.below(500 << nth << 1);
        if victim != spared && simulation.below(3) > 0 {
            simulation.schedule(time, victim, Event::Kill);
        }
        let stopped = simulation.any_rank();
        simulation.ranks[stopped].resumes_at = simulation.below(15 * MILLISECOND);
    }
    simulation.shrink(0, 10 * MILLISECOND, 2 * MILLISECOND);
    simulation.run();

    let decision = simulation.assert_all_in(0, &[], &case);
    assert!(
        early.iter().all(|it| decision.absent.contains(it)),
        "{case}"
    );
    let lowest = (0..size).find(|rank| !decision.absent.contains(rank));
    assert!(decision.value <= 1000 + lowest.unwrap() as u64, "{case}");
    simulation
}

#[test]
fn survivors_agree_whoever_dies_and_whenever() {
    for seed in 0..600 {
        kill_and_shrink(2 + seed as usize % 37, seed);
    }
}

/// Every rank is on a host of its own, so only those that were connected to a victim can confirm its end.
#[test]
fn one_rank_with_evidence_of_a_death_is_enough_for_all() {
    for seed in 0..100 {
        let size = 2 + seed as usize % 40;
        let mut simulation = Simulation::new(size, seed);
        simulation.is_one_host = false;
        // Each victim has a neighbour among the survivors, who are a minority without rank 0.
        let survives = |rank: usize| rank == size - 1 || rank % 8 == 4;
        for rank in (0..size).filter(|&rank| !survives(rank)) {
            simulation.schedule(0, rank, Event::Kill);
        }
        simulation.shrink(0, 10 * MILLISECOND, 2 * MILLISECOND);
        simulation.run();
        simulation.assert_all_in(0, &[], &format!("{size} ranks, seed {seed}"));
    }
}

/// Splits the network at a random moment of a shrink, for ever or for about as long as it takes to notice.
fn split_and_shrink(size: usize, seed: u64, is_rejecting: bool) {
    let case = format!("{size} ranks, seed {seed}");
    let mut simulation = Simulation::new(size, seed);
    simulation.leaves_when_decided = seed.is_multiple_of(2);
    simulation.is_rejecting = is_rejecting;
    let boundary = 1 + simulation.below(size as u64 - 1) as usize;
    let stride = [1, 1, 7][seed as usize % 3];
    let side = |rank: usize| (rank * stride + seed as usize) % size < boundary;
    let is_permanent = seed % 5 < 3;
    let start = simulation.below(3 * MILLISECOND);
    let end = match is_permanent {
        true => u64::MAX,
        false => simulation.time_to_notice() + simulation.below(SECOND),
    };
    simulation.split(start..end, side);
    simulation.shrink(0, 0, 2 * MILLISECOND);
    simulation.run();

    let decision = simulation.decision(0, &case);
    let first_side = (0..size).filter(|&rank| side(rank)).count();
    let winner = match (2 * first_side).cmp(&size) {
        std::cmp::Ordering::Equal => side(0),
        order => order.is_gt(),
    };
    if is_permanent {
        // The larger side goes on, and the other fails unless the decision was made before the split.
        let decision = decision.expect(&case);
        for (rank, state) in simulation.survivors() {
            let is_in = state.outcomes[&0].is_ok() && !decision.absent.contains(&rank);
            let is_whole = decision.absent.is_empty();
            assert!(
                is_in == (side(rank) == winner) || is_in && is_whole,
                "{case}: rank {rank}"
            );
        }
    }
}

#[test]
fn at_most_one_side_of_a_split_goes_on() {
    for seed in 0..600 {
        split_and_shrink(2 + seed as usize % 23, seed, false);
    }
}

#[test]
fn at_most_one_side_of_a_rejecting_firewall_goes_on() {
    // With the last seeds, the network heals just as the larger side concludes.
    for seed in (0..300).chain([823, 1283, 3193, 4059, 11283]) {
        split_and_shrink(2 + seed as usize % 23, seed, true);
    }
}

#[test]
fn the_smaller_side_goes_on_only_by_excluding_the_other_by_name() {
    let mut simulation = Simulation::new(5, 1);
    simulation.split(0..u64::MAX, |rank| rank < 3);
    simulation.shrink(0, 0, MILLISECOND);
    simulation.schedule(10 * SILENCE, 3, Event::Shrink(1, vec![0, 1, 2]));
    simulation.schedule(10 * SILENCE, 4, Event::Shrink(1, Vec::new()));
    simulation.run();
    for state in &simulation.ranks[3..] {
        let refusal = state.outcomes[&0].clone().unwrap_err().to_string();
        assert!(
            refusal.contains("ranks 0, 1, 2 may be going on"),
            "{refusal}"
        );
        assert_eq!(
            state.outcomes[&1].as_ref().unwrap().absent,
            [0, 1, 2].into()
        );
    }
}

/// One shrink follows another while some ranks are still in the first. One caller excludes stopped ranks.
fn shrink_twice(size: usize, seed: u64) {
    let case = format!("{size} ranks, seed {seed}");
    let mut simulation = Simulation::new(size, seed);
    let stopped = Vec::from_iter((0..size.min(9) - 2).map(|at| (seed as usize + at) % size));
    let caller = (seed as usize + size - 1) % size;
    for &rank in &stopped {
        simulation.ranks[rank].resumes_at = SECOND;
    }
    for number in 0..2 {
        for rank in 0..size {
            let exclude = if rank == caller { &stopped[..] } else { &[] };
            let time = simulation.below(MILLISECOND);
            simulation.schedule(time, rank, Event::Shrink(number, exclude.to_vec()));
        }
    }
    simulation.run();
    for (rank, state) in simulation.survivors().filter(|it| !stopped.contains(&it.0)) {
        let decision = state.outcomes.get(&1).expect(&case).as_ref().expect(&case);
        assert!(
            decision
                .absent
                .iter()
                .eq(&BTreeSet::from_iter(stopped.clone())),
            "{case}: rank {rank}"
        );
    }
}

#[test]
fn overlapping_shrinks_exclude_stopped_ranks() {
    for seed in 0..100 {
        shrink_twice(3 + seed as usize % 30, seed);
    }
}

/// How long a stall is simulated. Finding a cycle takes two trips around it.
fn stall_seconds(size: usize) -> u64 {
    5 + size as u64 / 400
}

/// Every rank waits in a barrier for the rank that `awaited` gives. Returns the simulation after [`stall_seconds`].
fn wait_in_a_chain(size: usize, awaited: impl Fn(usize) -> Option<usize>) -> Simulation {
    let call = Call {
        within: None,
        collective: Collective::Barrier,
        extent: Extent::Count(0),
        format: Format {
            kind: ElementType::U8,
            size: 1,
        },
        operator: None,
        root: 0,
        algorithm: Algorithm::Ring,
        memory: Memory::Host,
    };
    let mut simulation = Simulation::new(size, 7);
    for rank in 0..size {
        let collective = Some(0);
        let wait = awaited(rank).map(|peer| Wait {
            peer,
            collective,
            call,
        });
        let phase = simulation.below(SECOND);
        for time in (0..stall_seconds(size)).map(|tick| phase + tick * SECOND) {
            let activity = Activity {
                waits: Vec::from_iter(wait),
                idle: Duration::from_micros(time),
                refusal: None,
            };
            simulation.schedule(time, rank, Event::Tick(activity));
        }
    }
    simulation.run();
    simulation
}

fn check_chains(size: usize) -> usize {
    let chain = wait_in_a_chain(size, |rank| rank.checked_sub(1));
    for state in &chain.ranks[1..] {
        let trace = state.trace.as_ref().unwrap();
        assert_eq!(trace.straggler(), Some(0), "{trace}");
        assert!(trace.to_string().contains("rank 0 has not made that call"));
    }
    let cycle = wait_in_a_chain(size, |rank| Some((rank + 1) % size));
    for state in &cycle.ranks {
        let trace = state.trace.as_ref().unwrap().to_string();
        assert!(trace.contains("they wait for each other"), "{trace}");
    }
    chain.most_sent().max(cycle.most_sent())
}

/// Runs each kind of fault at this size, and requires that no rank sends more than a multiple of log n.
fn check_scale(size: usize, seeds: std::ops::Range<u64>) {
    let log = size.ilog2() as usize;
    let mut one_death = Simulation::new(size, 0);
    one_death.schedule(0, size / 2, Event::Kill);
    one_death.machines[1].fail(Error::Aborted { rank: 1 });
    one_death.act(1);
    one_death.shrink(0, 10 * MILLISECOND, MILLISECOND);
    one_death.run();
    one_death.assert_all_in(0, &[], "one death");
    assert!(one_death.survivors().all(|(_, it)| it.failure.is_some()));

    let one_death = one_death.most_sent();
    let many_deaths = seeds.map(|seed| kill_and_shrink(size, seed).most_sent());
    let many_deaths = many_deaths.max().unwrap();
    let chains = check_chains(size).div_ceil(stall_seconds(size) as usize);
    println!(
        "{size} ranks, the most messages from one rank: {one_death} for a death and a shrink, {many_deaths} \
         with up to 22 deaths, {chains} in each second of a stall"
    );
    assert!(one_death <= 10 * log && many_deaths <= 25 * log && chains <= 2 * log);
}

#[test]
fn a_rank_sends_a_logarithmic_number_of_messages() {
    check_scale(64, 0..6);
    check_scale(256, 0..3);
}

#[test]
#[ignore = "slow"]
fn four_thousand_ranks_agree() {
    check_scale(1024, 0..6);
    check_scale(4096, 0..3);
    shrink_twice(4096, 5);
    // A split costs messages for each rank that is cut off, so these cases are smaller.
    split_and_shrink(64, 0, false);
    cut_off_a_host(128);
}

#[test]
#[ignore = "slower; run it by hand"]
fn sixteen_thousand_ranks_agree() {
    check_scale(16_384, 0..3);
    shrink_twice(16_384, 5);
}

/// The eight lowest ranks are cut off, the leader among them.
fn cut_off_a_host(size: usize) {
    let mut simulation = Simulation::new(size, 3);
    simulation.split(0..u64::MAX, |rank| rank < 8);
    simulation.shrink(0, 0, MILLISECOND);
    simulation.run();
    simulation.assert_all_in(0, &Vec::from_iter(0..8), "a host is cut off");
    let most = simulation.ranks[8..]
        .iter()
        .map(|it| it.sent)
        .max()
        .unwrap();
    println!(
        "{size} ranks, a host of 8 cut off: at most {most} messages from one of the other ranks"
    );
}
