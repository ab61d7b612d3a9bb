//! The promises about numbers that concern whole collectives.

use half::f16;
use ringfold::plan::{Form, Place, Plan, Step, Topology, check};
use ringfold::{Algorithm, Collective, Custom, Mean, Operation, Plain, Sum};

use crate::common::matrix::algorithms;
use crate::common::ranks::{Links, Ranks, scaled};
use crate::common::reference::{Sample, assert_same, in_order, samples};

#[test]
fn a_sum_depends_on_neither_size_nor_position_nor_root() {
    for links in [Links::Shared, Links::Tcp, Links::Hosts(3), Links::Hosts(5)]
        .into_iter()
        .step_by(scaled(1, 2))
    {
        let add = |a: f32, b: f32| a + b;
        let host_sum =
            |ranks: &[usize], index| in_order(ranks, &|rank| f32::sample(rank, index, 0), &add);
        let hosts = links.hosts(7);
        let hosts = Vec::from_iter(hosts.iter().map(Vec::as_slice));
        let count = scaled(280_000, 42_000);
        let sums = Vec::from_iter(
            (0..count).map(|index| in_order(&hosts, &|ranks| host_sum(ranks, index), &add)),
        );
        Ranks::new(7, links).threads(|mut comm| {
            let mine = samples::<f32>(comm.rank(), sums.len(), 0);
            for (root, range) in [9..16, 100..800, 3..21_003, 0..count]
                .into_iter()
                .enumerate()
            {
                let input = &mine[range.clone()];
                let expected = &sums[range.clone()];
                let part = range.len() / 7;
                let mut output = vec![0.0; range.len()];
                comm.reduce((input, &mut output), Sum, 2 * root).unwrap();
                if comm.rank() == 2 * root {
                    assert_same(&output, expected, "reduce");
                }
                comm.reduce_scatter((input, &mut output[..part]), Sum)
                    .unwrap();
                assert_same(
                    &output[..part],
                    &expected[comm.rank() * part..][..part],
                    "reduce_scatter",
                );
                comm.all_reduce((input, &mut output), Sum).unwrap();
                assert_same(&output, expected, "all_reduce");
            }
        });
    }
}

#[test]
fn every_algorithm_gives_all_ranks_the_same_bits_and_rounds_f16_once() {
    for algorithm in algorithms() {
        let results = Ranks::new(6, Links::Hosts(3))
            .by(algorithm)
            .threads(|mut comm| {
                // In f16, 2048 + 1 is 2048 again, and the sum of the large values is infinite.
                let mut ones = [f16::from_f32(if comm.rank() == 2 { 2048.0 } else { 1.0 }); 500];
                comm.all_reduce(&mut ones, Sum).unwrap();
                assert_eq!(ones, [f16::from_f32(2053.0); 500]);
                let mut large = [f16::MAX; 500];
                comm.all_reduce(&mut large, Mean).unwrap();
                assert_eq!(large, [f16::MAX; 500]);

                let mut values = samples::<f32>(comm.rank(), 5000, 1);
                comm.all_reduce(&mut values, Sum).unwrap();
                values
            });
        results
            .iter()
            .for_each(|result| assert_same(result, &results[0], format!("{algorithm:?}")));
    }
}

/// x ↦ a·x + b, with a byte to make the size odd. Composing them is associative and does not commute.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Affine([u8; 3]);

impl Plain for Affine {}

fn compose(Affine([a, b, n]): Affine, Affine([c, d, m]): Affine) -> Affine {
    Affine([a.wrapping_mul(c), a.wrapping_mul(d).wrapping_add(b), n + m])
}

#[test]
fn a_reducer_that_does_not_commute_is_reduced_in_rank_order_or_refused() {
    let term = |rank: usize, index: usize| {
        Affine([
            u8::sample(rank, index, 0) | 1,
            u8::sample(rank, index, 1),
            1,
        ])
    };
    let dealt = Ranks::new(5, Links::Shared)
        .with(|rank, config| config.host_id = Some((rank % 2).to_string()));
    for (algorithm, count) in
        algorithms().flat_map(|algorithm| [(algorithm, 10), (algorithm, scaled(120_000, 3000))])
    {
        let expected = Vec::from_iter((0..count).map(|index| {
            (0..5)
                .map(|rank| term(rank, index))
                .reduce(compose)
                .unwrap()
        }));
        dealt.by(algorithm).threads(|mut comm| {
            let mut values = Vec::from_iter((0..count).map(|index| term(comm.rank(), index)));
            let outcome = comm.all_reduce(&mut values, Custom::ordered(compose));
            if matches!(algorithm, Some(Algorithm::Ring | Algorithm::DoubleTree)) {
                assert!(
                    outcome
                        .unwrap_err()
                        .to_string()
                        .contains("does not reduce in rank order")
                );
            } else {
                assert!(
                    outcome.is_ok() && values == expected,
                    "{algorithm:?}: {outcome:?}"
                );
            }
            comm.barrier().unwrap();
        });
    }
}

#[test]
fn proved_plans_run_in_their_own_order() {
    let plans = [
        Step::on(0)
            .receive(2, Form::Term)
            .receive(1, Form::Term)
            .read(Place::Input)
            .write(Place::Output),
        Step::on(0).read(Place::Input).send(0),
        Step::on(0).read(Place::Input).send(0),
    ];
    let proof = check(
        Collective::Reduce,
        0,
        &Topology::one_host(3),
        plans.map(|step| Plan::new(1, [step])).into(),
    )
    .unwrap();
    Ranks::new(3, Links::Shared).threads(|mut comm| {
        let mut values = samples::<f32>(comm.rank(), 999, 0);
        let refused = comm
            .run(Operation::reduce(&mut values, Sum, 1).by(&proof))
            .unwrap_err();
        assert!(
            refused
                .to_string()
                .contains("with root 0, but the call is reduce among 3 ranks with root 1")
        );
        comm.run(Operation::reduce(&mut values, Sum, 0).by(&proof))
            .unwrap();
        if comm.rank() == 0 {
            let sum = |index| {
                f32::sample(2, index, 0) + f32::sample(1, index, 0) + f32::sample(0, index, 0)
            };
            assert_same(&values, &Vec::from_iter((0..999).map(sum)), "backwards");
        }
    });
}

#[test]
fn ranks_that_pass_different_proofs_get_an_error() {
    // Both are right, and send the same messages. Mixed, they would give the ranks different bits.
    let one_shot = |order: [usize; 3]| {
        let plan = |rank: usize| {
            let add = |step: Step, term| match term == rank {
                true => step.read(Place::Input),
                false => step.receive(term, Form::Term),
            };
            let send = Step::on(0)
                .read(Place::Input)
                .send_all((0..3).filter(|&peer| peer != rank));
            Plan::new(
                1,
                [
                    send,
                    order
                        .into_iter()
                        .fold(Step::on(0), add)
                        .write(Place::Output),
                ],
            )
        };
        check(
            Collective::AllReduce,
            0,
            &Topology::one_host(3),
            (0..3).map(plan).collect(),
        )
        .unwrap()
    };
    for links in [Links::Shared, Links::Tcp] {
        for (odd_order, odd_len) in [([2, 1, 0], 99), ([0, 1, 2], 98)] {
            Ranks::new(3, links).threads(|mut comm| {
                let (order, len) = if comm.rank() == 2 {
                    (odd_order, odd_len)
                } else {
                    ([0, 1, 2], 99)
                };
                let mut values = samples::<f32>(comm.rank(), len, 0);
                let error = comm
                    .run(Operation::all_reduce(&mut values, Sum).by(&one_shot(order)))
                    .unwrap_err();
                assert!(
                    error
                        .to_string()
                        .contains("in plans and lengths with digest"),
                    "{error}"
                );
            });
        }
    }
}
