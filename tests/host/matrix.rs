//! Collective × algorithm × type × operator × link × ranks, against the reference.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use ringfold::{Config, Operator};

use crate::common::matrix::{Case, Host, Kind, algorithms, cases, collectives};
use crate::common::ranks::{Links, Ranks, scaled};
use crate::common::reference::{assert_same, samples};

fn every_call_on(links: Links) {
    let worlds =
        scaled(1..=9, 3..=3).flat_map(|size| algorithms().map(move |algorithm| (size, algorithm)));
    for (seed, (size, algorithm)) in worlds.enumerate() {
        let cases = cases(
            &scaled(Kind::all(), vec![Kind::all()[(seed + 4) % 15]]),
            300,
            seed as u64,
        );
        Ranks::new(size, links).by(algorithm).threads(|mut comm| {
            cases.iter().for_each(|case| case.check(&mut comm, &Host));
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn every_call_over_shared_memory() {
    every_call_on(Links::Shared);
}

#[test]
fn every_call_over_tcp() {
    every_call_on(Links::Tcp);
}

#[test]
fn every_call_across_hosts() {
    every_call_on(Links::Hosts(2));
}

/// Each collective with more tiles than a queue holds; f16 has partial sums wider than its elements.
fn long_cases(size: usize, seed: u64) -> Vec<Case> {
    let case = |(at, collective)| {
        use ringfold::Collective::*;
        let parts = if matches!(collective, AllReduce | Reduce | Broadcast | SendReceive) {
            1
        } else {
            size
        };
        let (kind, bytes) = if u64::is_multiple_of(seed + at, 3) {
            (Kind::of::<half::f16>(), 4)
        } else {
            (Kind::of::<u64>(), 8)
        };
        Case::new(
            collective,
            kind,
            Operator::Sum,
            1_400_003 / bytes / parts,
            seed + at,
        )
    };
    (0..).zip(collectives()).map(case).collect()
}

#[test]
fn long_buffers_by_every_algorithm() {
    for (seed, (links, algorithm)) in (0..)
        .zip(
            Links::ALL
                .into_iter()
                .flat_map(|l| algorithms().map(move |a| (l, a))),
        )
        .step_by(scaled(1, 13))
    {
        let size = [2, 3, 5, 4][seed as usize % 4];
        let cases = long_cases(size, seed);
        Ranks::new(size, links)
            .by(algorithm)
            .threads(|mut comm| cases.iter().for_each(|case| case.check(&mut comm, &Host)));
    }
}

/// The ranks ask for 2, 3 and 4 sockets, so the pairs agree on different numbers.
#[test]
fn long_buffers_over_several_sockets() {
    let sockets = |rank: usize, config: &mut Config| {
        config
            .set("RINGFOLD_SOCKETS", &(2 + rank).to_string())
            .unwrap()
    };
    let cases = [long_cases(3, 1), cases(&[Kind::of::<u32>()], 9000, 1)].concat();
    Ranks::new(3, Links::Tcp)
        .with(sockets)
        .threads(|mut comm| cases.iter().for_each(|case| case.check(&mut comm, &Host)));
}

#[test]
fn one_to_eight_processes_on_each_link() {
    for (links, size) in Links::ALL
        .into_iter()
        .flat_map(|links| scaled(1..=8, 3..=3).map(move |size| (links, size)))
    {
        Ranks::new(size, links).processes(|mut comm| {
            let long = Case::new(
                ringfold::Collective::AllReduce,
                Kind::of::<f32>(),
                Operator::Sum,
                150_001,
                1,
            );
            cases(&Kind::all(), scaled(2000, 100), size as u64)
                .iter()
                .chain([&long])
                .for_each(|case| case.check(&mut comm, &Host));
        });
    }
}

/// Long messages to several processes are written once. One reader is always late, so the writer runs out
/// of pages, and the last root leaves before its message has been read.
#[test]
fn a_message_for_many_processes_outlasts_its_slowest_reader() {
    for size in scaled(vec![3, 9], vec![3]) {
        Ranks::new(size, Links::Shared).processes(|mut comm| {
            long_cases(size, 2)
                .iter()
                .for_each(|case| case.check(&mut comm, &Host));
            for (salt, count) in
                (0..).zip([900_001, 3000, 900_001, 3000, 3000, 70_000, 70_000, 70_000])
            {
                let root = salt / 5;
                let mut values = samples::<u32>(comm.rank(), count, salt as u64);
                if comm.rank() == 2 {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
                comm.broadcast(&mut values, root).unwrap();
                assert_same(&values, &samples(root, count, salt as u64), salt);
            }
        });
    }
}

#[test]
fn any_length_and_alignment() {
    // Lengths gather round the sizes at which a message leaves its cell, and a chunk its first tile.
    let near = |bytes: usize| bytes.saturating_sub(70)..bytes + 70;
    let bytes = prop_oneof![4 => 0..70_000_usize, 8 => near(224), 1 => near(128 << 10), 1 => near(256 << 10)];
    let pick = proptest::sample::select;
    let case = (
        pick(Vec::from_iter(collectives())),
        proptest::sample::select(Kind::all()),
        bytes,
        any::<u64>(),
    )
        .prop_map(|(collective, kind, bytes, seed)| {
            let operators = kind.all_operators();
            Case::new(
                collective,
                kind,
                operators[(seed >> 32) as usize % operators.len()],
                bytes / kind.format.size(),
                seed,
            )
        });
    let mut runner = TestRunner::deterministic();
    for (links, size) in Links::ALL
        .into_iter()
        .flat_map(|links| [(links, 2), (links, 3)])
    {
        let cases = proptest::collection::vec(&case, scaled(100, 6))
            .new_tree(&mut runner)
            .unwrap()
            .current();
        Ranks::new(size, links)
            .threads(|mut comm| cases.iter().for_each(|case| case.check(&mut comm, &Host)));
    }
}

/// Worlds large enough for the grid, Bruck's algorithms and halving-doubling to be the defaults.
#[test]
fn many_ranks_by_the_default_algorithms() {
    for (links, size) in [(Links::Shared, 35), (Links::Tcp, 17)] {
        let words =
            |collective, count| Case::new(collective, Kind::of::<u64>(), Operator::Sum, count, 3);
        let mut cases = Vec::from_iter(collectives().map(|collective| words(collective, 5)));
        // The reference costs size² for each element, so this is only just too long for doubling.
        cases.push(words(ringfold::Collective::AllReduce, 8201));
        Ranks::new(size, links)
            .threads(|mut comm| cases.iter().for_each(|case| case.check(&mut comm, &Host)));
    }
}
