use super::*;
use crate::{Algorithm, Collective, Scenario};

const ALPHA: f64 = 5e-6;
const BETA: f64 = 1e-9;
const GAMMA: f64 = 2e-10;
const TEXTBOOK: Machine = {
    let link = Link {
        latency: ALPHA,
        gap: 0.0,
        per_byte: BETA,
    };
    Machine {
        local: link,
        network: link,
        reduce_per_byte: GAMMA,
    }
};
const N: usize = 1 << 20;

fn plans(collective: Collective, algorithm: Algorithm, topology: &Topology) -> Vec<Plan> {
    let scenario = Scenario {
        forced: Some(algorithm),
        bytes: N,
        ..Scenario::new(collective, topology.clone())
    };
    scenario.select().unwrap().plans()
}

fn load(plans: &[Plan], tiles: usize, widths: [usize; 3]) -> Load {
    Load {
        widths,
        ..Load::new(&plans[0], N, 1, tiles)
    }
}

fn cost(collective: Collective, algorithm: Algorithm, tiles: usize, widths: [usize; 3]) -> Cost {
    let topology = Topology::one_host(8);
    let plans = plans(collective, algorithm, &topology);
    of_all(&topology, &plans, &load(&plans, tiles, widths), &TEXTBOOK)
}

#[test]
fn one_tile_costs_what_the_textbook_says() {
    use {Algorithm::*, Collective::*};
    let n = N as f64;
    let share = 7.0 / 8.0 * N as f64;
    for (collective, algorithm, rounds, seconds) in [
        (
            AllReduce,
            Ring,
            14,
            14.0 * ALPHA + share * (2.0 * BETA + GAMMA),
        ),
        (
            AllReduce,
            Direct,
            2,
            2.0 * ALPHA + share * (2.0 * BETA + GAMMA),
        ),
        (
            AllReduce,
            HalvingDoubling,
            6,
            6.0 * ALPHA + share * (2.0 * BETA + GAMMA),
        ),
        (AllReduce, Doubling, 3, 3.0 * (ALPHA + n * (BETA + GAMMA))),
        (AllReduce, OneShot, 1, ALPHA + 7.0 * n * (BETA + GAMMA)),
        (Reduce, Tree, 3, 3.0 * (ALPHA + n * (BETA + GAMMA))),
        (Reduce, Direct, 1, ALPHA + 7.0 * n * (BETA + GAMMA)),
    ] {
        let cost = cost(collective, algorithm, 1, [1; 3]);
        assert_eq!(cost.rounds, rounds, "{collective} {algorithm}");
        assert!(
            (cost.seconds / seconds - 1.0).abs() < 1e-9,
            "{collective} {algorithm}: {cost:?}, {seconds}"
        );
    }
}

#[test]
fn tiles_turn_a_chain_into_a_pipeline() {
    let tile = (N / 1000) as f64 * (BETA + GAMMA);
    let seconds = cost(Collective::Reduce, Algorithm::Ring, 1000, [1; 3]).seconds;
    assert!(
        (seconds / (7.0 * ALPHA + (7.0 + 999.0) * tile) - 1.0).abs() < 0.01,
        "{seconds}"
    );
}

#[test]
fn partial_sums_are_counted_at_their_own_width() {
    let sent = |algorithm| cost(Collective::AllReduce, algorithm, 1, [2, 4, 2]).bytes / (N / 8);
    assert_eq!(
        [sent(Algorithm::Ring), sent(Algorithm::Direct)],
        [2 + 6 * 4 + 7 * 2, 7 * 2 + 7 * 2]
    );
}

#[test]
fn a_sample_of_ranks_speaks_for_all() {
    use Algorithm::*;
    for per_host in [1, 8, 64] {
        let topology = Topology::new((0..64).map(|rank| rank / per_host));
        for algorithm in [Ring, Direct, OneShot, HalvingDoubling, Hierarchical] {
            let plans = plans(Collective::AllReduce, algorithm, &topology);
            let load = load(&plans, 2, [4; 3]);
            let machine = &Machine::MEASURED;
            let all = of_all(&topology, &plans, &load, machine);
            let some = of_sample(&topology, &|rank| plans[rank].clone(), &load, machine);
            let context = format!("{algorithm}, {per_host} to a host: {all:?}, {some:?}");
            assert_eq!(
                (all.bytes, all.network_bytes),
                (some.bytes, some.network_bytes),
                "{context}"
            );
            assert!(
                all.rounds.abs_diff(some.rounds) <= all.rounds / 8,
                "{context}"
            );
            assert!(
                (0.8..1.25).contains(&(some.seconds / all.seconds)),
                "{context}"
            );
        }
    }
}
