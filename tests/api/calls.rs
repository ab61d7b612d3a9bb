//! Scans, separate parts, an all-to-all that finds its counts, and the rarer kinds of elements and buffers.

use std::task::{Context, Poll, Waker};

use ringfold::element::Complex;
use ringfold::raw::Buffers;
use ringfold::{
    Communicator, Config, Container, Custom, Element, Error, Indexed, Max, Mean, Memory, Min,
    Operator, PreMulSum, Product, Separate, Sum, UniqueId, View,
};

use crate::common::ranks::{Links, Ranks, scaled};
use crate::common::reference::{Sample, assert_same, f16, hash, reduced, samples};
use crate::{assert_fails, everywhere, sum};

/// A prefix has the bits of a reduction among the ranks that it covers.
fn check_scans<T: Sample>(comm: &mut Communicator, operator: Operator, len: usize) {
    let rank = comm.rank();
    let input = samples::<T>(rank, len, 3);
    let mut output = vec![T::default(); len];
    comm.scan((&input, &mut output), operator).unwrap();
    assert_same(&output, &reduced(operator, rank + 1, len, 3), "inclusive");

    let mut in_place = input.clone();
    comm.exclusive_scan(&mut in_place, operator).unwrap();
    let expected = if rank == 0 {
        input
    } else {
        reduced(operator, rank, len, 3)
    };
    assert_same(&in_place, &expected, "exclusive");
}

#[test]
fn a_scan_gives_each_rank_its_prefix() {
    everywhere(&[1, 2, scaled(7, 3)], |mut comm| {
        check_scans::<f32>(&mut comm, Operator::Sum, 37);
        check_scans::<f16>(&mut comm, Operator::Sum, 1000);
        check_scans::<i32>(&mut comm, Operator::Max, 0);
        let rank = comm.rank();

        // Rank 4 has nothing to add to the sum of the block below it.
        let long = scaled(70_001, 301);
        let mut offsets = Vec::from_iter((0..long).map(|at| at + rank));
        comm.exclusive_scan(&mut offsets, Sum).unwrap();
        let below = |at| (0..rank.max(1)).map(|lower| at + lower).sum::<usize>();
        assert!(offsets.into_iter().eq((0..long).map(below)));

        let mut digits = rank as u64 + 1;
        let append = Custom::ordered(|a: u64, b: u64| a * 10_u64.pow(b.ilog10() + 1) + b);
        comm.scan(&mut digits, append).unwrap();
        assert_eq!(digits.to_string(), "1234567"[..=rank]);

        let mut scaled = f16::ONE;
        comm.scan(&mut scaled, PreMulSum(f16::from_f32(rank as f32)))
            .unwrap();
        assert_eq!(scaled.to_f32(), (0..=rank).sum::<usize>() as f32);
        assert_fails(comm.scan(&mut 1.0_f32, Mean), "no mean");
    });
}

/// What rank `from` has for rank `to`.
pub fn part(from: usize, to: usize, len: usize) -> Vec<u32> {
    (0..len)
        .map(|at| hash(from * 64 + to, at, 1) as u32 >> 4)
        .collect()
}

#[test]
fn each_part_may_be_a_buffer_of_its_own() {
    everywhere(&[1, 3], |mut comm| {
        let rank = comm.rank();
        let size = comm.size();
        let each = |part: &dyn Fn(usize) -> Vec<u32>| Vec::from_iter((0..size).map(part));
        for len in [0, 5, scaled(70_000, 5000)] {
            let blank = || vec![vec![0_u32; len]; size];
            let ours = part(rank, 0, len);
            let outgoing = each(&|to| part(rank, to, len));
            let mut parts = blank();
            comm.all_gather((&ours, Separate(&mut parts))).unwrap();
            assert!(parts == each(&|from| part(from, 0, len)));

            let mut parts = blank();
            comm.gather((&ours, Separate(&mut parts)), size - 1)
                .unwrap();
            assert!(
                parts
                    == if rank == size - 1 {
                        each(&|from| part(from, 0, len))
                    } else {
                        blank()
                    }
            );

            let mut own = vec![0_u32; len];
            comm.scatter((Separate(&outgoing), &mut own), 0).unwrap();
            assert!(own == part(0, rank, len));
            comm.reduce_scatter((Separate(&outgoing), &mut own), Sum)
                .unwrap();
            let incoming = each(&|from| part(from, rank, len));
            assert!(
                own.into_iter()
                    .eq((0..len).map(|at| incoming.iter().map(|it| it[at]).sum::<u32>()))
            );

            // Rank 1 passes whole buffers, which makes the same call.
            let mut parts = blank();
            let mut whole = vec![0_u32; size * len];
            match rank {
                1 => comm.all_to_all((&outgoing.concat(), &mut whole)).unwrap(),
                _ => comm
                    .all_to_all((Separate(&outgoing), Separate(&mut parts)))
                    .unwrap(),
            }
            assert!(incoming.concat() == if rank == 1 { whole } else { parts.concat() });
        }

        let count = |from: usize, to: usize| (from * 5 + to * 3) % 4;
        let sent = Vec::from_iter((0..size).map(|to| count(rank, to)));
        let received = Vec::from_iter((0..size).map(|from| count(from, rank)));
        let outgoing = each(&|to| part(rank, to, sent[to]));
        let mut parts = each(&|from| vec![0; received[from]]);
        comm.all_to_all_uneven(
            (Separate(&outgoing), Separate(&mut parts)),
            &sent,
            &received,
        )
        .unwrap();
        assert_eq!(parts, each(&|from| part(from, rank, received[from])));
    });
}

#[test]
fn separate_parts_are_checked() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let rank = comm.rank();
        let ours = [1_u32; 2];
        assert_fails(
            comm.all_gather((&ours, Separate(&mut [[0_u32; 4]]))),
            "list of the output's parts",
        );
        assert_fails(
            comm.all_gather((&ours, Separate(&mut [vec![0; 3], vec![0]]))),
            "part 0 has 3",
        );
        assert_fails(
            comm.all_reduce((&ours, Separate(&mut [[0], [0]])), Sum),
            "must be one buffer",
        );

        let mut memory = [0_u32; 8];
        memory[4 * rank..][..2].fill(7 + rank as u32);
        let start = memory.as_mut_ptr() as usize;
        // SAFETY: each view lies within `memory`, which is not touched during the calls.
        let view =
            |at: usize| unsafe { View::from_raw(start + 4 * at, 2, u32::FORMAT, Memory::Host) };
        let buffers = |input, parts: [usize; 2]| {
            Buffers::new(Some(view(input)), None).with_output_parts(parts.map(view).into())
        };
        assert_fails(comm.all_gather(buffers(6, [0, 1])), "overlap");
        assert_fails(comm.all_gather(buffers(4 - 4 * rank, [0, 4])), "overlap");
        comm.all_gather(buffers(4 * rank, [0, 4])).unwrap();
        assert_eq!(memory, [7, 7, 0, 0, 8, 8, 0, 0]);
    });
}

#[test]
fn an_all_to_all_finds_its_own_counts() {
    everywhere(&[1, 3], |mut comm| {
        let rank = comm.rank();
        let size = comm.size();
        let count = |from: usize, to: usize| [0, 1, 70_000, 9][(from * 2 + to + 2) % 4];
        let sent = Vec::from_iter((0..size).map(|to| count(rank, to)));
        let input = Vec::from_iter((0..size).flat_map(|to| part(rank, to, sent[to])));
        let mut output = vec![5; 3];
        assert_fails(
            comm.all_to_all_resizing(&input, &[1; 4], &mut output),
            "list of counts",
        );
        let received = comm
            .all_to_all_resizing(&input, &sent, &mut output)
            .unwrap();
        assert!(
            received
                .into_iter()
                .eq((0..size).map(|from| count(from, rank)))
        );
        assert!(output.into_iter().eq((0..size).flat_map(|from| part(
            from,
            rank,
            count(from, rank)
        ))));
    });
}

#[test]
fn the_limit_bounds_the_total_of_announced_lengths() {
    let ranks = Ranks::new(3, Links::Shared).with(|_, config| config.message_limit = 100);
    ranks.threads(|mut comm| {
        let mut output = Vec::new();
        assert_fails(
            comm.all_concatenate(&[1_u8; 40], &mut output),
            "together announce 120 bytes",
        );
        assert_fails(
            comm.all_gather_values(&"x".repeat(39)),
            "together announce 120 bytes",
        );
        let to_one_rank = comm.all_to_all_resizing(&[1_u8; 40], &[0, 40, 0], &mut output);
        assert_fails(to_one_rank, "rank 1 announces 120 bytes");
        assert_eq!((output.capacity(), sum(&mut comm, 1)), (0, 3));
    });
}

/// For three ranks: a plain case, a tie, NaN against numbers, and only NaN.
pub fn candidates(rank: usize) -> [Indexed<f32, u32>; 4] {
    let values = [
        [2.0, -1.0, 7.0],
        [3.0; 3],
        [f32::NAN, 5.0, 4.0],
        [f32::NAN; 3],
    ];
    values.map(|of_each| Indexed {
        value: of_each[rank],
        index: [20, 30, 10][rank],
    })
}

pub const LEAST: [u32; 4] = [30, 10, 10, 10];
pub const GREATEST: [u32; 4] = [10, 10, 30, 10];

#[test]
fn a_minimum_or_maximum_keeps_its_index() {
    everywhere(&[3], |mut comm| {
        let mut least = candidates(comm.rank());
        let mut greatest = candidates(comm.rank());
        comm.all_reduce(&mut least, Min).unwrap();
        comm.all_reduce(&mut greatest, Max).unwrap();
        assert_eq!(
            (least.map(|it| it.index), greatest.map(|it| it.index)),
            (LEAST, GREATEST)
        );
        assert_eq!((least[0].value, greatest[2].value), (-1.0, 5.0));

        let mut best = Indexed {
            value: -(comm.rank() as i64),
            index: comm.rank() as u64,
        };
        comm.all_reduce(&mut best, Min).unwrap();
        assert_eq!(
            best,
            Indexed {
                value: -2,
                index: 2
            }
        );
        let differing = match comm.rank() {
            0 => comm.all_reduce(&mut best, Min),
            _ => comm.all_reduce(&mut best, Max),
        };
        assert!(matches!(differing, Err(Error::Mismatch { .. })));
    });
}

#[test]
fn complex_numbers_are_elements() {
    everywhere(&[3], |mut comm| {
        let rank = comm.rank();
        let term = |rank: usize, at: usize| {
            Complex::new((at % 50 + rank) as f64, 1.0 - (at % 7 * rank) as f64)
        };
        let terms = |rank| Vec::from_iter((0..1001).map(move |at| term(rank, at)));
        let sums = Vec::from_iter((0..1001).map(|at| term(0, at) + term(1, at) + term(2, at)));

        let mut list = [terms(rank), terms(rank)];
        comm.all_reduce_list(&mut list, Sum).unwrap();
        assert!(list[0] == sums && list[1] == sums);
        let counts = [1, 700, 300];
        let mut own = vec![Complex::default(); counts[rank]];
        comm.reduce_scatter_uneven((&terms(rank), &mut own), &counts, Mean)
            .unwrap();
        assert!(
            own.into_iter().eq(sums[[0, 1, 701][rank]..][..counts[rank]]
                .iter()
                .map(|sum| sum / 3.0))
        );
        let mut products = terms(rank);
        comm.all_reduce(&mut products, Product).unwrap();
        assert!(
            products
                .into_iter()
                .eq((0..1001).map(|at| term(0, at) * term(1, at) * term(2, at)))
        );

        let mut single = Complex::new(rank as f32, 1.0);
        assert_fails(
            comm.all_reduce(&mut single, Operator::Max),
            "cannot reduce complex numbers",
        );
        comm.broadcast(&mut single, 2).unwrap();
        assert_eq!(single, Complex::new(2.0, 1.0));
    });
}

#[test]
fn a_single_number_and_a_users_container_are_buffers() {
    struct Row(Vec<isize>);

    impl Container for Row {
        type Element = isize;

        fn elements(&self) -> &[isize] {
            &self.0[1..]
        }

        fn elements_mut(&mut self) -> &mut [isize] {
            &mut self.0[1..]
        }
    }

    Ranks::new(3, Links::Shared).threads(|mut comm| {
        let mut total = 0_usize;
        comm.all_reduce((&comm.rank(), &mut total), Sum).unwrap();
        let mut row = Row(vec![9; 4]);
        comm.all_gather((&-(comm.rank() as isize), &mut row))
            .unwrap();
        assert_eq!((total, row.0), (3, vec![9, 0, -1, -2]));
    });
}

#[test]
fn an_id_is_a_value_and_joining_is_a_future() {
    let id = UniqueId::local().unwrap();
    let config = Config::default();
    let alone = Communicator::join_all(std::slice::from_ref(&config))
        .unwrap()
        .remove(0);
    alone.send_value(&id, 0, 0).unwrap();
    let (copy, _) = alone.receive_value::<UniqueId>(0, 0).unwrap();
    assert_eq!(copy, id);

    let mut first = std::pin::pin!(Communicator::begin_join(id, 0, 2, &config).unwrap());
    assert!(
        first
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    let (waker, woken) = crate::started::channel_waker();
    assert!(
        first
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
    );
    let _second = Communicator::join(copy, 1, 2, &config).unwrap();
    woken
        .recv_timeout(crate::common::ranks::TIME_LIMIT)
        .unwrap();
    assert!(
        matches!(first.poll(&mut Context::from_waker(&waker)), Poll::Ready(Ok(comm)) if comm.rank() == 0)
    );
}
