use super::position::Position;
use super::*;
use crate::plan::{Flaw, Form, Place, Plan, Proof, Step, Topology, check};
use crate::types::call::{Algorithm, Collective, Memory};

fn plans(
    choice: Choice,
    collective: Collective,
    root: usize,
    topology: &Topology,
) -> Option<Vec<Plan>> {
    (0..topology.size())
        .map(|rank| choice.plan(collective, rank, root, topology))
        .collect()
}

/// Proves every collective that `choice` can carry out, from a first, a middle and a last root.
fn prove(choice: Choice, topology: &Topology) -> Vec<Proof> {
    let p = topology.size();
    let mut proofs = Vec::new();
    for &collective in Collective::ALL {
        for root in if collective.is_rooted() {
            vec![0, p / 3, p - 1]
        } else {
            vec![0]
        } {
            let Some(plans) = plans(choice, collective, root, topology) else {
                continue;
            };
            let most = plans[0].chunks_per_message();
            assert!(
                plans.iter().all(|plan| plan.chunks_per_message() == most),
                "{choice:?} {topology:?}"
            );
            let proof = check(collective, root, topology, plans);
            proofs.push(
                proof.unwrap_or_else(|flaw| panic!("{choice:?} {collective} {topology:?}: {flaw}")),
            );
        }
    }
    proofs
}

fn prove_flat(algorithm: Algorithm, keeps_the_order: bool) {
    for p in (1..=21).chain([32, 33, 67]) {
        let proofs = prove(Choice::flat(algorithm), &Topology::one_host(p));
        assert!(!proofs.is_empty());
        let kept = proofs
            .iter()
            .all(|proof| proof.order().flat && proof.order().by_rank);
        assert_eq!(kept, keeps_the_order || p == 1, "{algorithm} on {p} ranks");
    }
}

macro_rules! proved {
    ($($test:ident: $algorithm:ident, $keeps_the_order:literal;)*) => {$(
        #[test]
        fn $test() {
            prove_flat(Algorithm::$algorithm, $keeps_the_order);
        }
    )*};
}

proved! {
    ring_is_proved: Ring, false;
    tree_is_proved: Tree, true;
    direct_exchange_is_proved: Direct, true;
    one_shot_is_proved: OneShot, true;
    doubling_is_proved: Doubling, true;
    halving_doubling_is_proved: HalvingDoubling, true;
    grid_is_proved: Grid, true;
    bruck_is_proved: Bruck, true;
    double_tree_is_proved: DoubleTree, false;
}

/// Even hosts, hosts dealt round-robin, and one large host beside single ranks.
fn layered_worlds(sizes: impl Iterator<Item = usize>) -> impl Iterator<Item = Topology> {
    let layouts: [fn(usize, usize) -> usize; 4] = [
        |rank, _| rank / 2,
        |rank, _| rank / 8,
        |rank, _| rank % 3,
        |rank, p| rank.max(p.saturating_sub(3)),
    ];
    let worlds = sizes
        .flat_map(move |p| layouts.map(|host| Topology::new((0..p).map(|rank| host(rank, p)))));
    worlds.filter(Topology::is_layered)
}

#[test]
fn hierarchical_is_proved() {
    for topology in layered_worlds((3..=21).chain([33, 67])) {
        for outer in [
            Algorithm::Direct,
            Algorithm::HalvingDoubling,
            Algorithm::Doubling,
            Algorithm::Tree,
            Algorithm::Ring,
        ] {
            let proofs = prove(Choice::layered(outer), &topology);
            assert!(!proofs.is_empty());
            assert!(
                outer == Algorithm::Ring || proofs.iter().all(|proof| proof.order().hosts_first)
            );
        }
    }
}

#[test]
fn hierarchical_sends_each_chunk_between_hosts_no_more_often_than_it_must() {
    for topology in layered_worlds(3..=12) {
        let others = topology.hosts().len() - 1;
        for (outer, collective, crossings) in [
            (Algorithm::Direct, Collective::AllReduce, 2 * others),
            (Algorithm::Direct, Collective::ReduceScatter, others),
            (Algorithm::Direct, Collective::AllGather, others),
            (Algorithm::Tree, Collective::Reduce, others),
            (Algorithm::Ring, Collective::Broadcast, others),
        ] {
            let plans = plans(Choice::layered(outer), collective, 1, &topology).unwrap();
            let mut counts = vec![0; plans[0].chunks()];
            for (rank, plan) in plans.iter().enumerate() {
                let abroad = |sink: &&Place| matches!(sink, Place::Peer(peer) if topology.host_of(*peer) != topology.host_of(rank));
                plan.steps().iter().for_each(|step| {
                    counts[step.chunks()[0]] += step.sinks.iter().filter(abroad).count()
                });
            }
            assert!(
                counts.iter().all(|&count| count == crossings),
                "{collective} {topology:?}: {counts:?}"
            );
        }
    }
}

#[test]
fn the_selector_keeps_one_order_of_summation_for_every_size() {
    let apart = (1..=18).map(|p| Topology::new(0..p));
    for topology in (1..=10)
        .chain([33])
        .map(Topology::one_host)
        .chain(apart)
        .chain(layered_worlds(3..=9))
        .chain([Topology::new((0..19).map(|rank| rank % 17))])
    {
        for (oversubscribed, commutes, memory) in [
            (false, true, Memory::Host),
            (true, false, Memory::Host),
            (true, true, Memory::Device),
        ] {
            let selector = Selector::new(topology.clone(), oversubscribed, |_| None);
            for &collective in Collective::ALL
                .iter()
                .filter(|&&c| c != Collective::SendReceive)
            {
                let order_shows = collective.reduces();
                let sizes = if collective == Collective::Barrier {
                    0..1
                } else {
                    0..32
                };
                let need = |shift: u32| Need {
                    collective,
                    bytes: (1 << shift) - 1,
                    element_bytes: 4,
                    memory,
                    order_shows,
                    commutes,
                    is_costly: false,
                };
                let mut choices: Vec<Choice> = sizes
                    .map(|shift| selector.choose(need(shift)).unwrap().0)
                    .collect();
                choices.dedup();
                for choice in choices {
                    let root = topology.size() / 2;
                    let plans = plans(choice, collective, root, &topology).unwrap();
                    let proof = check(collective, root, &topology, plans).unwrap();
                    let kept = if commutes && !collective.is_scan() {
                        proof.order().hosts_first
                    } else {
                        proof.order().flat
                    };
                    assert!(kept, "{choice:?} {collective} {topology:?}");
                }
            }
        }
    }
}

#[test]
fn seven_ranks_are_summed_in_halves() {
    let proofs = prove(Choice::flat(Algorithm::Tree), &Topology::one_host(7));
    assert_eq!(proofs[0].order().chunks, ["((0+1)+(2+3))+((4+5)+6)"]);
}

/// Checks an all-reduce on five ranks after `damage` to the steps of one rank.
fn damaged(
    algorithm: Algorithm,
    rank: usize,
    damage: impl FnOnce(&mut Vec<Step>),
) -> Result<Proof, Flaw> {
    let topology = Topology::one_host(5);
    let mut plans = plans(Choice::flat(algorithm), Collective::AllReduce, 0, &topology).unwrap();
    let mut steps = plans[rank].steps().to_vec();
    damage(&mut steps);
    plans[rank] = Plan::new(plans[rank].chunks(), steps);
    check(Collective::AllReduce, 0, &topology, plans)
}

#[test]
fn any_dropped_or_doubled_step_is_rejected() {
    for &algorithm in Algorithm::ALL {
        let Some(plans) = plans(
            Choice::flat(algorithm),
            Collective::AllReduce,
            0,
            &Topology::one_host(5),
        ) else {
            continue;
        };
        for (rank, plan) in plans.iter().enumerate() {
            assert!(damaged(algorithm, rank, |_| {}).is_ok());
            for at in 0..plan.steps().len() {
                assert!(damaged(algorithm, rank, |steps| _ = steps.remove(at)).is_err());
                // To copy the input to scratch memory twice does no harm.
                let step = &plan.steps()[at];
                let is_harmless = step.peers().next().is_none() && step.writes(Place::Scratch);
                let doubled = damaged(algorithm, rank, |steps| steps.insert(at, step.clone()));
                assert_eq!(doubled.is_ok(), is_harmless, "{algorithm}: {step}");
            }
        }
    }
}

#[test]
fn any_two_ring_steps_swapped_are_rejected() {
    for first in 0..9 {
        for second in 0..first {
            assert!(
                damaged(Algorithm::Ring, 2, |steps| steps.swap(first, second)).is_err(),
                "{first}, {second}"
            );
        }
    }
}

#[test]
fn flaws_say_what_is_wrong() {
    let flaw = |algorithm, damage: fn(&mut Vec<Step>)| {
        damaged(algorithm, 1, damage).unwrap_err().to_string()
    };
    assert!(
        flaw(Algorithm::OneShot, |steps| steps[1].sources.swap(0, 4)).contains("bits may differ")
    );
    assert!(
        flaw(Algorithm::OneShot, |steps| _ = steps[1].sources.remove(1)).contains("rank 1 0 times")
    );
    assert!(flaw(Algorithm::OneShot, |steps| steps.swap(0, 1)).contains("overwritten this input"));
    assert!(
        flaw(Algorithm::Ring, |steps| steps[2].sources[0].form =
            Form::Term)
        .contains("that is Partial")
    );
    assert!(
        flaw(Algorithm::Tree, |steps| steps[1].lag =
            3 * crate::plan::QUEUE_DEPTH)
        .starts_with("deadlock")
    );
    assert!(
        flaw(Algorithm::Tree, |steps| steps[0].sinks[0] = Place::Peer(9)).contains("another rank")
    );
}

#[test]
fn forcing_one_reduction_keeps_the_others_in_its_order() {
    let topology = Topology::new([0, 0, 0, 1, 1, 1]);
    let selector = Selector::new(topology.clone(), false, |_| Some(Algorithm::Doubling));
    for collective in [
        Collective::AllReduce,
        Collective::ReduceScatter,
        Collective::Reduce,
    ] {
        let need = Need {
            collective,
            bytes: 1 << 20,
            element_bytes: 4,
            memory: Memory::Host,
            order_shows: true,
            commutes: true,
            is_costly: false,
        };
        let plans = plans(selector.choose(need).unwrap().0, collective, 0, &topology).unwrap();
        assert!(
            check(collective, 0, &topology, plans).unwrap().order().flat,
            "{collective}"
        );
    }
}

#[test]
fn absurd_plans_are_refused_at_once() {
    let alone = |plan| {
        check(Collective::AllReduce, 0, &Topology::one_host(1), vec![plan])
            .unwrap_err()
            .to_string()
    };
    assert!(alone(Plan::new(usize::MAX, [])).contains("only 0 steps"));
    let parked = Step::on(0).read(Place::Input).write(Place::Scratch);
    assert!(alone(Plan::new(1, [parked.clone(), parked.lag(usize::MAX)])).contains("a lag may be"));
}

#[test]
fn direct_exchange_over_a_network_is_pipelined_and_proved() {
    for p in (3..=21).chain([33, 67]) {
        let proofs = prove(Choice::flat(Algorithm::Direct), &Topology::new(0..p));
        assert!(proofs.iter().all(|proof| proof.order().flat));
        assert!(
            proofs[0]
                .plans()
                .iter()
                .all(|plan| plan.steps().last().unwrap().lag == 2)
        );
    }
}

#[test]
fn algorithms_in_rounds_are_pipelined_over_a_network_and_proved() {
    for p in (2..=13).chain([16, 21]) {
        for algorithm in [Algorithm::HalvingDoubling, Algorithm::Bruck] {
            let proofs = prove(Choice::flat(algorithm), &Topology::new(0..p));
            assert!(proofs.iter().all(|proof| proof.order().flat));
            assert!(proofs[0].plans()[0].steps().last().unwrap().lag > 0);
        }
    }
}

#[test]
fn rounds_grow_as_the_textbook_says() {
    use {Algorithm::*, Collective::*};
    for p in [16_usize, 23, 64, 100] {
        let log = p.next_power_of_two().ilog2() as usize;
        for (algorithm, collective, expected) in [
            (HalvingDoubling, AllReduce, 2 * log),
            (Bruck, AllGather, log),
            (Bruck, AllToAll, log),
            (Grid, AllReduce, 4),
        ] {
            let plans = plans(
                Choice::flat(algorithm),
                collective,
                0,
                &Topology::one_host(p),
            )
            .unwrap();
            let mut rounds = 0;
            crate::plan::cost::schedule(&plans, |_, _, round| rounds = rounds.max(round));
            assert_eq!(rounds, expected, "{algorithm} {collective} among {p}");
        }
    }
}

/// The default plans of a few ranks of a large world, where a link to each peer would be too many.
#[test]
fn links_grow_no_faster_than_the_square_root() {
    use Collective::*;
    for (p, per_host) in [
        (257_usize, 257),
        (1000, 1000),
        (16_384, 8),
        (16_384, 1),
        (1025, 1),
    ] {
        let topology = Topology::new((0..p).map(|rank| rank / per_host));
        let long = [
            AllReduce,
            ReduceScatter,
            AllGather,
            Broadcast,
            Reduce,
            Barrier,
        ]
        .map(|it| (it, 64 << 20));
        for (collective, bytes) in long.into_iter().chain([(AllReduce, 8), (AllToAll, 8 * p)]) {
            let scenario = Scenario {
                bytes,
                ..Scenario::new(collective, topology.clone())
            };
            let selection = scenario.select().unwrap();
            for rank in [0, p - 1] {
                let plan = selection.plan(rank).unwrap();
                let peers = std::collections::HashSet::<usize>::from_iter(
                    plan.steps().iter().flat_map(Step::peers),
                );
                assert!(
                    peers.len() <= 4 * p.isqrt(),
                    "{selection} {collective}: rank {rank} of {p} has {} links",
                    peers.len()
                );
                assert!(plan.chunks_per_message() * 8 <= crate::plan::smallest_slot(p));
            }
        }
    }
}

/// Two ranks swap `chunks` chunks, all sends first, in messages of `per_message`.
fn swap(chunks: usize, per_message: usize) -> Vec<Plan> {
    let all = Vec::from_iter(0..chunks);
    let plan = |rank: usize| {
        let steps = || {
            all.chunks(per_message)
                .map(|some| Step::on_all(some.iter().copied()))
        };
        let sends = steps().map(|step| step.read(Place::Input).send(1 - rank));
        let sums = steps().map(|step| {
            step.read(Place::Input)
                .receive(1 - rank, Form::Term)
                .write(Place::Output)
        });
        Plan::new(chunks, sends.chain(sums)).exact_operators_only()
    };
    vec![plan(0), plan(1)]
}

fn check_pair(plans: Vec<Plan>) -> Result<Proof, Flaw> {
    check(Collective::AllReduce, 0, &Topology::one_host(2), plans)
}

#[test]
fn a_deadlock_names_the_step_and_the_full_queue() {
    let report = check_pair(swap(8, 1)).unwrap_err().to_string();
    let first = "rank 0 waits at step `chunk 4: input → rank 1` on tile 0 because its queue to rank 1 is full";
    assert!(
        report.contains(first) && report.contains("Step::on_all"),
        "{report}"
    );
    check_pair(swap(8, 8)).unwrap();
}

#[test]
fn both_ends_of_a_message_must_list_the_same_chunks() {
    let mut plans = swap(4, 4);
    plans[1] = swap(4, 2).remove(1);
    let report = check_pair(plans).unwrap_err().to_string();
    assert!(
        report.contains(
            "it needs chunks 0, 1, but the next message from rank 0 holds chunks 0, 1, 2, 3"
        ),
        "{report}"
    );
}

#[test]
fn declared_limits_relax_the_proof_and_restrict_the_calls() {
    // Each rank puts its own term first, so the two orders differ.
    let exact = check_pair(swap(1, 1)).unwrap();
    assert!(!exact.order().by_rank);
    assert!(exact.check_limits(true, false).is_ok());
    assert!(exact.check_limits(false, true).is_err());

    // Rank 0 sends its input after it has written its output.
    let sum = |rank| direct::reduction_of(0, 0..2, Position { rank, size: 2 }).write(Place::Output);
    let plans = [
        Plan::new(1, [sum(0), direct::send(0, 1)]),
        Plan::new(1, [direct::send(0, 0), sum(1)]),
    ];
    assert!(
        check_pair(plans.to_vec())
            .unwrap_err()
            .to_string()
            .contains("out_of_place_only")
    );
    let apart = check_pair(plans.map(Plan::out_of_place_only).to_vec()).unwrap();
    assert!(apart.check_limits(false, true).is_ok());
    assert!(apart.check_limits(true, false).is_err());
}
