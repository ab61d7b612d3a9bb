//! Lists of tensors.

use ringfold::raw::Buffers;
use ringfold::{
    Algorithm, Communicator, Custom, Element, Error, IntoBuffers, Memory, Operator, Sum, View,
};

use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{Sample, assert_same, bf16, samples};
use crate::{assert_fails, everywhere, sum};

/// Empty, small, either side of the threshold, enough to fill two buckets, and larger than a bucket.
pub fn lengths() -> Vec<usize> {
    [3, 0, 1, 8192, 8193, 150_001, 64]
        .into_iter()
        .chain([8000; 20])
        .collect()
}

pub fn tensors<T: Sample>(rank: usize, lengths: &[usize]) -> Vec<Vec<T>> {
    lengths
        .iter()
        .enumerate()
        .map(|(at, &len)| samples(rank, len, at as u64))
        .collect()
}

pub fn separately<T: Sample>(
    comm: &mut Communicator,
    tensors: &[Vec<T>],
    operator: Operator,
) -> Vec<Vec<T>> {
    let mut results = tensors.to_vec();
    results
        .iter_mut()
        .for_each(|tensor| comm.all_reduce(tensor, operator).unwrap());
    results
}

#[track_caller]
pub fn assert_all_same<T: Sample>(actual: &[Vec<T>], expected: &[Vec<T>]) {
    assert_eq!(actual.len(), expected.len());
    actual
        .iter()
        .zip(expected)
        .enumerate()
        .for_each(|(at, (a, b))| assert_same(a, b, format_args!("tensor {at}")));
}

#[test]
fn a_mixed_list_gets_the_bits_of_separate_calls() {
    everywhere(&[1, 2, 5], |mut comm| {
        let mut floats = tensors::<f32>(comm.rank(), &lengths());
        let mut integers = tensors::<i64>(comm.rank(), &[5, 4097, 7]);
        let narrow = tensors::<bf16>(comm.rank(), &[7, 20_001, 9]);
        let mut outputs = tensors::<bf16>(99, &[7, 20_001, 9]);
        let expected = (
            separately(&mut comm, &floats, Operator::Mean),
            separately(&mut comm, &integers, Operator::Mean),
            separately(&mut comm, &narrow, Operator::Mean),
        );
        let mut list = Vec::from_iter(floats.iter_mut().map(IntoBuffers::into_buffers));
        for (at, (integers, narrow)) in integers
            .iter_mut()
            .zip(narrow.iter().zip(&mut outputs))
            .enumerate()
        {
            list.splice(
                4 * at..4 * at,
                [integers.into_buffers(), narrow.into_buffers()],
            );
        }
        comm.all_reduce_list(list, Operator::Mean).unwrap();
        assert_all_same(&floats, &expected.0);
        assert_all_same(&integers, &expected.1);
        assert_all_same(&outputs, &expected.2);
        assert_all_same(&narrow, &tensors(comm.rank(), &[7, 20_001, 9]));
    });
}

#[test]
fn neither_the_threshold_nor_a_forced_ring_makes_a_list_differ_from_separate_calls() {
    let ranks = Ranks::new(3, Links::Shared);
    let thresholds = [
        ranks.with(|_, it| it.pack_threshold = 0),
        ranks.with(|_, it| it.pack_threshold = usize::MAX),
    ];
    let ring_here = ranks.with(|_, config| {
        config.algorithm_for = vec![(ringfold::Collective::AllReduce, Algorithm::Ring)]
    });
    for ranks in thresholds
        .into_iter()
        .chain([ranks.by(Some(Algorithm::Ring)), ring_here])
    {
        ranks.threads(|mut comm| {
            let mut list = tensors::<f32>(comm.rank(), &lengths());
            let expected = separately(&mut comm, &list, Operator::Sum);
            comm.all_reduce_list(&mut list, Sum).unwrap();
            assert_all_same(&list, &expected);
        });
    }
}

#[test]
fn a_custom_reducer_keeps_rank_order_in_a_list() {
    everywhere(&[3], |mut comm| {
        let own = comm.rank() as u32 + 1;
        let mut list = [vec![own; 2], vec![own + 3; 1]];
        comm.all_reduce_list(
            &mut list,
            Custom::ordered(|a: u32, b| a * 10_u32.pow(b.ilog10() + 1) + b),
        )
        .unwrap();
        assert_eq!(list, [vec![123; 2], vec![456]]);
    });
}

#[test]
fn only_the_roots_get_results() {
    everywhere(&[4], |mut comm| {
        let inputs = tensors::<f32>(comm.rank(), &lengths());
        let sums = separately(&mut comm, &inputs, Operator::Sum);
        for roots in [&[2][..], &[3, 1], &[0, 1, 2, 3]] {
            let is_root = roots.contains(&comm.rank());
            let mut list = inputs.clone();
            comm.reduce_list(&mut list, Sum, roots).unwrap();
            assert_all_same(&list, if is_root { &sums } else { &inputs });

            let mut outputs = inputs.clone();
            let pairs = inputs
                .iter()
                .zip(outputs.iter_mut().map(|output| is_root.then_some(output)));
            comm.reduce_list(pairs, Sum, roots).unwrap();
            assert_all_same(&outputs, &list);
        }
    });
}

#[test]
fn lists_that_differ_are_an_error_and_nothing_is_written() {
    let pairs: [[&[usize]; 2]; 5] = [
        [&[3, 5], &[5, 3]],
        [&[8], &[4, 4]],
        [&[], &[1]],
        [&[0], &[]],
        [&[9000, 2, 2], &[9000, 1, 3]],
    ];
    for (pair, links) in pairs
        .into_iter()
        .flat_map(|pair| Links::ALL.map(|links| (pair, links)))
    {
        Ranks::new(3, links).threads(|mut comm| {
            let before = tensors::<f32>(comm.rank(), pair[comm.rank() / 2]);
            let mut list = before.clone();
            assert_fails(comm.all_reduce_list(&mut list, Sum), "called reduce_list");
            assert_all_same(&list, &before);
        });
    }
}

#[test]
fn a_list_does_not_match_one_buffer_of_its_total_length() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let outcome = match comm.rank() {
            0 => comm.all_reduce_list(&mut [[1_u32; 4]; 2], Sum),
            _ => comm.all_reduce(&mut [1_u32; 8], Sum),
        };
        assert!(
            matches!(outcome, Err(Error::Mismatch { .. })),
            "{outcome:?}"
        );
    });
}

#[test]
fn a_wrong_entry_is_refused_before_anything_is_sent() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let mut good = [1_u32; 4];
        let mut floats = [1.0_f32; 4];
        let list = [(&mut good).into_buffers(), (&mut floats).into_buffers()];
        assert_fails(comm.all_reduce_list(list, Operator::BitOr), "cannot reduce");
        assert_fails(
            comm.all_reduce_list([(&good, &mut [0; 3])], Sum),
            "tensor 0 of the list: the output has 3",
        );
        assert_fails(comm.all_reduce_list([&good], Sum), "needs an output");
        assert_fails(comm.reduce_list([&mut good], Sum, &[]), "roots is empty");
        assert_fails(comm.reduce_list([&mut good], Sum, &[2, 0]), "no rank 2");
        assert_fails(comm.reduce_list([&mut good], Sum, &[1, 1]), "listed twice");

        let start = good.as_mut_ptr() as usize;
        // SAFETY: both lie within `good`, and the call refuses them before it uses either.
        let view =
            |at: usize| unsafe { View::from_raw(start + 4 * at, 3, u32::FORMAT, Memory::Host) };
        let overlapping = [0, 1].map(view).map(Buffers::in_place);
        assert_fails(
            comm.all_reduce_list(overlapping, Operator::Sum),
            "overlaps tensor 0",
        );
        assert_eq!((good, sum(&mut comm, 1)), ([1; 4], 2));
    });
}
