//! The same calls on device buffers. `scripts/test` runs them on the stand-in driver.

use ringfold::cudarc::driver::{CudaContext, CudaSlice};
use ringfold::element::Complex;
use ringfold::raw::Buffers;
use ringfold::{
    Communicator, Custom, Element, Indexed, IntoBuffers, Max, Memory, Min, Operator, Product,
    Reducer, Separate, Sum, View,
};

use crate::calls::{GREATEST, LEAST, candidates, part};
use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{assert_same, f16, reduced, samples};
use crate::lists::{assert_all_same, separately, tensors};
use crate::support::{Gpu, LONG, one_gpu, paths, spread};
use crate::{assert_fails, sum};

/// Runs `body` on three threads over each path between GPUs.
fn on_every_path(body: impl Fn(Communicator, Gpu) + Sync) {
    for ranks in paths(3) {
        ranks.threads(|comm| with_own_stream(comm, &body));
    }
}

/// The communicator is told of no stream, so it must follow the buffers'.
fn with_own_stream(comm: Communicator, body: impl Fn(Communicator, Gpu)) {
    let stream = CudaContext::new(comm.device().unwrap())
        .unwrap()
        .new_stream()
        .unwrap();
    body(comm, Gpu(stream));
}

fn put_all(gpu: &Gpu, tensors: &[Vec<f32>]) -> Vec<CudaSlice<f32>> {
    tensors.iter().map(|tensor| gpu.put(tensor)).collect()
}

fn get_all(gpu: &Gpu, tensors: &[CudaSlice<f32>]) -> Vec<Vec<f32>> {
    tensors.iter().map(|tensor| gpu.get(tensor)).collect()
}

fn mixed_list(mut comm: Communicator, gpu: Gpu) {
    // One tensor is past the threshold, and the others are more than one launch can pack.
    let lengths = Vec::from_iter([8193, 0].into_iter().chain(1..140));
    let floats = tensors::<f32>(comm.rank(), &lengths);
    let mut on_host = tensors::<f32>(comm.rank(), &[4, 9]);
    let narrow = tensors::<f16>(comm.rank(), &[7, 33]);
    let expected = (
        separately(&mut comm, &floats, Operator::Mean),
        separately(&mut comm, &on_host, Operator::Mean),
        separately(&mut comm, &narrow, Operator::Mean),
    );
    let other = Gpu(gpu.0.context().new_stream().unwrap());
    let mut floats = put_all(&gpu, &floats);
    let inputs = Vec::from_iter(narrow.iter().map(|it| other.put(it)));
    let mut outputs = Vec::from_iter(
        narrow
            .iter()
            .map(|it| other.put(&vec![f16::ZERO; it.len()])),
    );

    let mut list = Vec::from_iter(floats.iter_mut().map(IntoBuffers::into_buffers));
    list.splice(3..3, on_host.iter_mut().map(IntoBuffers::into_buffers));
    list.splice(
        4..4,
        inputs
            .iter()
            .zip(&mut outputs)
            .map(IntoBuffers::into_buffers),
    );
    comm.all_reduce_list(list, Operator::Mean).unwrap();
    comm.synchronize().unwrap();
    assert_all_same(&get_all(&gpu, &floats), &expected.0);
    assert_all_same(&on_host, &expected.1);
    assert_all_same(
        &Vec::from_iter(outputs.iter().map(|it| other.get(it))),
        &expected.2,
    );
}

#[test]
fn a_list_across_memories_and_streams_gets_the_bits_of_separate_host_calls() {
    on_every_path(mixed_list);
    Ranks::new(1, Links::Shared)
        .with(one_gpu)
        .threads(|comm| with_own_stream(comm, mixed_list));
}

#[test]
fn processes_reduce_a_list() {
    Ranks::new(2, Links::Shared)
        .with(spread)
        .processes(|comm| with_own_stream(comm, mixed_list));
}

#[test]
fn lists_in_flight_on_different_streams_share_the_bucket_and_only_roots_get_results() {
    on_every_path(|mut comm, gpu| {
        let inputs = tensors::<f32>(comm.rank(), &[5, 8193, 70]);
        let sums = separately(&mut comm, &inputs, Operator::Sum);
        let mut lists = [&[1][..], &[0, 2], &[0, 1, 2]].map(|roots| {
            let gpu = Gpu(gpu.0.context().new_stream().unwrap());
            (put_all(&gpu, &inputs), gpu, roots)
        });
        lists
            .iter_mut()
            .for_each(|(list, _, roots)| comm.reduce_list(list, Sum, roots).unwrap());
        comm.synchronize().unwrap();
        for (list, gpu, roots) in lists {
            assert_all_same(
                &get_all(&gpu, &list),
                if roots.contains(&comm.rank()) {
                    &sums
                } else {
                    &inputs
                },
            );
        }
    });
}

#[test]
fn device_lists_that_differ_are_an_error() {
    on_every_path(|mut comm, gpu| {
        let mut list = put_all(
            &gpu,
            &tensors(
                comm.rank(),
                if comm.rank() == 1 { &[3, 5] } else { &[5, 3] },
            ),
        );
        assert_fails(
            comm.all_reduce_list(&mut list, Sum).and(comm.synchronize()),
            "called reduce_list",
        );
    });
}

#[test]
fn a_list_that_fails_half_way_ends_the_communicator() {
    Ranks::new(2, Links::Shared)
        .with(spread)
        .threads(|mut comm| {
            let mut on_device = Gpu::of(&mut comm).put(&[1_u32]);
            let mut on_host = [1_u32];
            let host_only = ringfold::Reducer::reduction(&Custom::commutative(u32::max));
            let error = comm.all_reduce_list(
                [
                    (&mut on_host).into_buffers(),
                    (&mut on_device).into_buffers(),
                ],
                host_only,
            );
            assert!(error.is_err());
            assert_eq!(comm.barrier(), error);
        });
}

#[test]
fn device_buffers_take_the_lengths_announced() {
    let lengths = [5, 0, 20_003];
    let part = |rank: usize| samples::<i32>(rank, lengths[rank], 7);
    on_every_path(|mut comm, gpu| {
        let rank = comm.rank();
        let whole = Vec::from_iter((0..3).flat_map(part));
        let mut ours = gpu.put(&part(rank));
        let mut all = gpu.put(&[9]);
        let mut some = gpu.put(&[9]);
        assert_eq!(comm.all_concatenate(&ours, &mut all).unwrap(), lengths);
        assert_eq!(
            comm.concatenate(&ours.as_view(), &mut some, &[1, 2])
                .unwrap(),
            lengths
        );
        comm.broadcast_resizing(&mut ours, 0).unwrap();
        comm.synchronize().unwrap();
        assert_eq!((gpu.get(&all), gpu.get(&ours)), (whole.clone(), part(0)));
        assert_eq!(gpu.get(&some), if rank == 0 { vec![9] } else { whole });

        assert_fails(
            comm.all_concatenate(&ours, &mut Vec::new()),
            "in device memory, but the output is not",
        );
        assert_eq!(
            comm.all_concatenate(&ours.slice(..0), &mut all).unwrap(),
            [0; 3]
        );
        assert_eq!((all.len(), sum(&mut comm, 1)), (0, 3));
    });
}

#[test]
fn device_buffers_without_a_device_are_refused_before_anything_is_sent() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        if comm.rank() == 0 {
            let gpu = Gpu(CudaContext::new(0).unwrap().new_stream().unwrap());
            let mut buffer = gpu.put(&[1_u8]);
            assert_fails(
                comm.all_reduce_list([&mut buffer], Sum),
                "joined without one",
            );
            assert_fails(
                comm.all_concatenate(&gpu.put(&[1_u8]), &mut buffer),
                "joined without one",
            );
            assert_fails(
                comm.broadcast_resizing(&mut buffer, 0),
                "joined without one",
            );
        }
        assert_eq!(sum(&mut comm, 1), 2);
    });
}

#[test]
fn new_communicators_keep_the_device() {
    on_every_path(|mut comm, gpu| {
        let rank = comm.rank();
        let children = [
            comm.split(Some(rank / 2), 0).unwrap(),
            (rank != 0).then(|| comm.subgroup(&[2, 1]).unwrap()),
            (rank != 1).then(|| comm.shrink(&[1]).unwrap().0),
        ];
        for mut child in children.into_iter().flatten() {
            let mut buffer = gpu.put(&samples::<f32>(child.rank(), 100, 3));
            child.all_reduce(&mut buffer, Sum).unwrap();
            child.synchronize().unwrap();
            assert_eq!(child.device(), comm.device());
            assert_same(
                &gpu.get(&buffer),
                &reduced(Operator::Sum, child.size(), 100, 3),
                rank,
            );
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_communicator_that_failed_with_work_on_its_gpu_can_shrink() {
    on_every_path(|mut comm, gpu| {
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            return;
        }
        let mut buffer = gpu.put(&[1_u32; 10]);
        assert_fails(
            comm.all_reduce(&mut buffer, Sum).and(comm.synchronize()),
            "rank 1 is lost",
        );
        let (mut smaller, survivors) = comm.shrink(&[]).unwrap();
        let mut buffer = gpu.put(&[comm.rank() as u32 + 1; 10]);
        smaller.all_reduce(&mut buffer, Sum).unwrap();
        smaller.synchronize().unwrap();
        assert_eq!((gpu.get(&buffer), survivors), (vec![4; 10], vec![0, 2]));
    });
}

#[test]
fn device_calls_keep_their_order_with_started_work_but_cannot_be_started() {
    on_every_path(|mut comm, gpu| {
        let mut buffer = gpu.put(&[2_u32]);
        let spare = || gpu.put(&[0_u32]);
        let started = comm.start(|comm| comm.all_gather_values(&comm.rank()));
        comm.all_reduce(&mut buffer, Sum).unwrap();
        comm.synchronize().unwrap();
        assert_eq!(
            (started.wait().unwrap(), gpu.get(&buffer)),
            (vec![0, 1, 2], vec![6])
        );
        let mut moved = spare();
        assert_fails(
            comm.start(move |comm| comm.all_reduce(&mut moved, Sum))
                .wait(),
            "cannot use device buffers",
        );
        assert_fails(
            comm.start_send(spare(), (comm.rank() + 1) % 3).wait(),
            "of host buffers",
        );
    });
}

#[test]
fn a_rank_that_has_started_work_still_delivers_its_device_calls_when_it_is_dropped() {
    on_every_path(|mut comm, gpu| {
        let expected = samples::<u32>(0, LONG, 5);
        let mut buffer = gpu.put(&samples::<u32>(comm.rank(), LONG, 5));
        comm.start(Communicator::barrier).wait().unwrap();
        comm.broadcast(&mut buffer, 0).unwrap();
        if comm.rank() != 0 {
            comm.synchronize().unwrap();
            assert_same(&gpu.get(&buffer), &expected, comm.rank());
        }
    });
}

#[test]
fn scans_give_each_rank_its_prefix() {
    on_every_path(|mut comm, gpu| {
        let rank = comm.rank();
        let input = samples::<f16>(rank, 301, 2);
        let mut inclusive = gpu.put(&input);
        let mut exclusive = gpu.put(&input);
        comm.scan(&mut inclusive, Sum).unwrap();
        comm.exclusive_scan((&gpu.put(&input), &mut exclusive), Sum)
            .unwrap();
        comm.synchronize().unwrap();
        let prefix = |ranks: usize| reduced::<f16>(Operator::Sum, ranks.max(1), 301, 2);
        assert_same(&gpu.get(&inclusive), &prefix(rank + 1), "inclusive");
        assert_same(&gpu.get(&exclusive), &prefix(rank), "exclusive");
    });
}

#[test]
fn indexed_values_and_complex_numbers_are_reduced() {
    on_every_path(|mut comm, gpu| {
        let mut least = gpu.put(&candidates(comm.rank()));
        let mut greatest = gpu.put(&candidates(comm.rank()));
        comm.all_reduce(&mut least, Min).unwrap();
        comm.all_reduce(&mut greatest, Max).unwrap();
        comm.synchronize().unwrap();
        let indices = |on_gpu| {
            Vec::from_iter(
                gpu.get(on_gpu)
                    .into_iter()
                    .map(|it: Indexed<f32, u32>| it.index),
            )
        };
        assert_eq!([indices(&least), indices(&greatest)], [LEAST, GREATEST]);

        // cudarc has no slices of complex numbers, so these are raw views of their parts.
        let term = |rank: usize| Complex::new(rank as f32 + 1.0, 2.0);
        let reducers = [
            Reducer::<Complex<f32>>::reduction(&Sum),
            Reducer::<Complex<f32>>::reduction(&Product),
        ];
        let results = [term(0) + term(1) + term(2), term(0) * term(1) * term(2)];
        for (reducer, expected) in reducers.into_iter().zip(results) {
            let parts = gpu.put(&[term(comm.rank()).re, term(comm.rank()).im]);
            gpu.0.synchronize().unwrap();
            // SAFETY: the slice holds one complex number, and is kept until the call has run.
            let view = unsafe {
                View::from_raw(
                    gpu.address(&parts),
                    1,
                    Complex::<f32>::FORMAT,
                    Memory::Device,
                )
            };
            comm.all_reduce(Buffers::in_place(view), reducer).unwrap();
            comm.synchronize().unwrap();
            assert_eq!(gpu.get(&parts), [expected.re, expected.im]);
        }
    });
}

#[test]
fn parts_may_be_separate_or_of_unknown_lengths() {
    on_every_path(|mut comm, gpu| {
        let rank = comm.rank();
        let outgoing = [0, 1, 2].map(|to| gpu.put(&part(rank, to, 50)));
        let incoming = [0, 1, 2].map(|from| part(from, rank, 50));
        let mut gathered = [(); 3].map(|()| gpu.put(&[0_u32; 50]));
        let mut exchanged = [(); 3].map(|()| gpu.put(&[0_u32; 50]));
        let mut own = gpu.put(&[0_u32; 50]);
        comm.all_gather((&outgoing[0], Separate(&mut gathered)))
            .unwrap();
        comm.all_to_all((Separate(&outgoing), Separate(&mut exchanged)))
            .unwrap();
        comm.reduce_scatter((Separate(&outgoing), &mut own), Sum)
            .unwrap();
        comm.synchronize().unwrap();
        assert_eq!(
            gathered.map(|it| gpu.get(&it)),
            [0, 1, 2].map(|from| part(from, 0, 50))
        );
        assert_eq!(exchanged.map(|it| gpu.get(&it)), incoming);
        let sums = (0..50).map(|at| incoming.iter().map(|it| it[at]).sum::<u32>());
        assert!(gpu.get(&own).into_iter().eq(sums));

        let input = gpu.put(&[0, 1, 2].map(|to| part(rank, to, rank + to + 1)).concat());
        let sent = [rank + 1, rank + 2, rank + 3];
        assert_eq!(
            comm.all_to_all_resizing(&input, &sent, &mut own).unwrap(),
            sent
        );
        comm.synchronize().unwrap();
        assert_eq!(
            gpu.get(&own),
            [0, 1, 2]
                .map(|from| part(from, rank, rank + from + 1))
                .concat()
        );
    });
}
