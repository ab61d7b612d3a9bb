//! Groups: sends and receives in any order, host and device together, and one thread for several ranks.

use ringfold::raw::Buffers;
use ringfold::{Communicator, Element, IntoBuffers, Memory, Operation, Operator, Sum, View};

use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{assert_same, reduced, samples};
use crate::support::{Gpu, LONG, one_gpu, paths, spread};

/// Two long sends to every rank, this one too, with all the receives listed first and a collective between.
pub fn everything_in_one_group(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let rank = comm.rank();
    let size = comm.size();
    let message = |from, to: usize, nth: usize| {
        samples::<u32>(from, LONG >> (4 * nth), (2 * to + nth) as u64)
    };
    let pairs = || (0..2).flat_map(|nth| (0..size).map(move |peer| (peer, nth)));
    let sent = Vec::from_iter(pairs().map(|(peer, nth)| gpu.put(&message(rank, peer, nth))));
    let mut received = Vec::from_iter(sent.iter().map(|sent| gpu.put(&vec![0_u32; sent.len()])));
    let mut sum = gpu.put(&samples::<f32>(rank, 50, 1));
    let receives = received
        .iter_mut()
        .zip(pairs())
        .map(|(buffer, (peer, _))| Operation::receive(buffer, peer));
    let sends = sent
        .iter()
        .zip(pairs())
        .map(|(buffer, (peer, _))| Operation::send(buffer, peer));
    comm.group(
        receives
            .chain([Operation::all_reduce(&mut sum, Sum)])
            .chain(sends),
    )
    .unwrap();
    comm.synchronize().unwrap();
    for (buffer, (peer, nth)) in received.iter().zip(pairs()) {
        assert_same(&gpu.get(buffer), &message(peer, rank, nth), peer);
    }
    assert_same(
        &gpu.get(&sum),
        &reduced(Operator::Sum, size, 50, 1),
        "the sum",
    );
}

#[test]
fn no_order_within_a_group_deadlocks() {
    paths(3)[2].processes(everything_in_one_group);
    paths(3)[0].threads(everything_in_one_group);
}

/// Rank 1 takes its part in the one order and then in the other, waiting for each call.
#[test]
fn host_and_device_operations_of_a_group_progress_together() {
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        for salt in 0..2 {
            let mut on_gpu = gpu.put(&samples::<u32>(comm.rank(), LONG, salt));
            let mut on_host = samples::<u32>(comm.rank(), 1 << 19, salt);
            if comm.rank() == 0 {
                comm.group([
                    Operation::send(&on_gpu, 1),
                    Operation::receive(&mut on_host, 1),
                ])
                .unwrap();
            } else {
                let mut calls = [
                    Operation::receive(&mut on_gpu, 0),
                    Operation::send(&on_host, 0),
                ];
                calls.rotate_left(salt as usize);
                calls
                    .into_iter()
                    .for_each(|call| comm.run(call).and_then(|()| comm.synchronize()).unwrap());
            }
            comm.synchronize().unwrap();
            assert_same(&gpu.get(&on_gpu), &samples(0, LONG, salt), "the device's");
            assert_same(&on_host, &samples(1, 1 << 19, salt), "the host's");
        }
    };
    paths(2)[0].processes(body);
    paths(2)[0].threads(body);
}

pub fn one_thread_drives(ranks: Ranks) {
    let mut comms = ranks.threads(|comm| comm);
    let gpus = Vec::from_iter(comms.iter_mut().map(Gpu::of));
    let size = ranks.size;
    let count = LONG;
    let buffers =
        |rank: usize| [0, 1, 2].map(|salt| gpus[rank].put(&samples::<i32>(rank, count, salt)));
    let mut buffers = Vec::from_iter((0..size).map(buffers));
    Communicator::together(comms.iter_mut().zip(&mut buffers).map(
        |(comm, [sum, mine, theirs])| {
            let next = (comm.rank() + 1) % size;
            let previous = (comm.rank() + size - 1) % size;
            (
                comm,
                [
                    Operation::receive(theirs, previous),
                    Operation::all_reduce(sum, Sum),
                    Operation::send(&*mine, next),
                ],
            )
        },
    ))
    .unwrap();
    for (rank, [sum, _, theirs]) in buffers.iter().enumerate() {
        comms[rank].synchronize().unwrap();
        assert_same(
            &gpus[rank].get(sum),
            &reduced(Operator::Sum, size, count, 0),
            rank,
        );
        assert_same(
            &gpus[rank].get(theirs),
            &samples((rank + size - 1) % size, count, 1),
            rank,
        );
    }
}

#[test]
fn one_thread_can_drive_several_ranks() {
    one_thread_drives(Ranks::new(3, Links::Shared).with(spread));
    one_thread_drives(Ranks::new(2, Links::Tcp).with(one_gpu));
}

/// Rank 0 could not tell rank 1 to start if any of its calls waited for it.
#[test]
fn calls_between_processes_return_before_the_peer_has_called() {
    paths(2)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let rank = comm.rank();
        let [mut sum, mine, mut theirs] =
            [0, 1, 2].map(|salt| gpu.put(&samples::<i32>(rank, 999, salt)));
        if rank == 1 {
            comm.receive(&mut [0_u8], 0).unwrap();
        }
        comm.all_reduce(&mut sum, Sum).unwrap();
        comm.group([
            Operation::receive(&mut theirs, 1 - rank),
            Operation::send(&mine, 1 - rank),
        ])
        .unwrap();
        if rank == 0 {
            comm.send(&[0_u8], 1).unwrap();
        }
        comm.synchronize().unwrap();
        assert_same(
            &gpu.get(&sum),
            &reduced(Operator::Sum, 2, 999, 0),
            "the sum",
        );
        assert_same(&gpu.get(&theirs), &samples(1 - rank, 999, 1), "the message");
    });
}

/// More tensors than one launch packs, at every alignment, on two streams, with one on the host.
#[test]
fn a_list_gives_the_same_bits_as_separate_calls() {
    paths(3)[0].threads(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let gpus = [Gpu(gpu.0.context().new_stream().unwrap()), gpu];
        comm.clear_stream();
        let len = |at: usize| if at == 7 { 100_000 } else { at % 23 };
        let tensor = |at: usize| gpus[at % 2].put(&samples::<u8>(comm.rank(), len(at), at as u64));
        let mut tensors = Vec::from_iter((1..140).map(tensor));
        let mut on_host = samples::<f32>(comm.rank(), 9, 0);
        let list = tensors
            .iter_mut()
            .map(IntoBuffers::into_buffers)
            .chain([(&mut on_host).into_buffers()]);
        comm.all_reduce_list(list, Operator::Sum).unwrap();
        for (tensor, at) in tensors.iter().zip(1..) {
            assert_same(
                &gpus[at % 2].get(tensor),
                &reduced(Operator::Sum, 3, len(at), at as u64),
                at,
            );
        }
        assert_same(&on_host, &reduced(Operator::Sum, 3, 9, 0), "the host's");
    });
}

/// No group makes its caller wait where kernels spin, however long its messages are.
pub fn a_long_group_returns_before_the_peer_has_called(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let peer = 1 - comm.rank();
    let mine = [0, 1].map(|salt| gpu.put(&samples::<u32>(comm.rank(), LONG, salt)));
    let mut theirs = [0, 1].map(|_| gpu.put(&vec![0_u32; LONG]));
    if comm.rank() == 1 {
        comm.receive(&mut [0_u8], 0).unwrap();
    }
    let receives = theirs
        .iter_mut()
        .map(|buffer| Operation::receive(buffer, peer));
    comm.group(receives.chain(mine.iter().map(|buffer| Operation::send(buffer, peer))))
        .unwrap();
    if comm.rank() == 0 {
        comm.send(&[0_u8], 1).unwrap();
    }
    comm.synchronize().unwrap();
    for (buffer, salt) in theirs.iter().zip(0..) {
        assert_same(&gpu.get(buffer), &samples(peer, LONG, salt), salt);
    }
}

/// Raw views can overlap, as the buffers of C programs do.
fn overlapping_operations(mut comm: Communicator) {
    let gpu = Gpu::of(&mut comm);
    let rank = comm.rank();
    let size = comm.size();
    let values = gpu.put(&samples::<u32>(rank, LONG, 0));
    let start = gpu.address(&values);
    // SAFETY: the views lie within `values`, which outlives the calls.
    let view = |from: usize| unsafe {
        View::from_raw(start + 4 * from, LONG - from, u32::FORMAT, Memory::Device)
    };
    let previous = (rank + size - 1) % size;
    let swap = [
        Operation::receive(Buffers::new(None, Some(view(0))), previous),
        Operation::send(Buffers::new(Some(view(0)), None), (rank + 1) % size),
    ];
    comm.group(swap).and_then(|()| comm.synchronize()).unwrap();
    assert_same(&gpu.get(&values), &samples(previous, LONG, 0), "a swap");

    // The second sum's stripes do not line up with the first's.
    let sums =
        [0, 3000].map(|from| Operation::all_reduce(Buffers::in_place(view(from)), Operator::Sum));
    comm.group(sums).and_then(|()| comm.synchronize()).unwrap();
    let mut expected = reduced::<u32>(Operator::Sum, size, LONG, 0);
    expected[3000..]
        .iter_mut()
        .for_each(|sum| *sum = sum.wrapping_mul(size as u32));
    assert_same(&gpu.get(&values), &expected, "a sum of sums");
}

#[test]
fn a_group_may_swap_a_buffer_and_reduce_an_earlier_result() {
    paths(3)[0].processes(overlapping_operations);
    paths(2)[0].threads(overlapping_operations);
}

/// More jobs than a kernel's argument holds, with two arithmetics.
#[test]
fn a_group_may_be_large_and_mix_reductions() {
    paths(2)[0].processes(|mut comm| {
        let gpu = Gpu::of(&mut comm);
        let operator = |salt: u64| [Operator::Max, Operator::Sum][salt as usize % 2];
        let mut buffers = Vec::from_iter(
            (0..70).map(|salt| gpu.put(&samples::<f32>(comm.rank(), 9 + salt as usize, salt))),
        );
        let operations = buffers
            .iter_mut()
            .zip(0..)
            .map(|(buffer, salt)| Operation::all_reduce(buffer, operator(salt)));
        comm.group(operations)
            .and_then(|()| comm.synchronize())
            .unwrap();
        for (buffer, salt) in buffers.iter().zip(0..) {
            assert_same(
                &gpu.get(buffer),
                &reduced(operator(salt), 2, 9 + salt as usize, salt),
                salt,
            );
        }
    });
}

/// Rank 0's group has a sum that needs an earlier one, and a receive. Rank 1 makes single calls, and sends first
/// or last. Returns whether the results were right.
pub fn dependent_sums_beside_a_receive(mut comm: Communicator) -> bool {
    let gpu = Gpu::of(&mut comm);
    let mut are_right = true;
    // Two stripes of short messages. After the first few, no fence of theirs happens to order the blocks.
    const COUNT: usize = 2048;
    for (turn, length) in [LONG, LONG, 1, 1, 1, 1, 1, 1].into_iter().enumerate() {
        let sends_first = turn % 2 == 0;
        let values = gpu.put(&samples::<u32>(comm.rank(), COUNT, 0));
        let mut message = gpu.put(&samples::<u32>(comm.rank(), length, 1));
        let start = gpu.address(&values);
        // SAFETY: the views lie within `values`, which outlives the calls.
        let view = |from: usize| unsafe {
            View::from_raw(start + 4 * from, COUNT - from, u32::FORMAT, Memory::Device)
        };
        let mut calls = Vec::from(
            [0, 600]
                .map(|from| Operation::all_reduce(Buffers::in_place(view(from)), Operator::Sum)),
        );
        if comm.rank() == 0 {
            calls.push(Operation::receive(&mut message, 1));
            comm.group(calls).unwrap();
        } else {
            calls.insert(
                if sends_first { 0 } else { 2 },
                Operation::send(&message, 0),
            );
            calls.into_iter().for_each(|call| comm.run(call).unwrap());
        }
        comm.synchronize().unwrap();
        let mut expected = reduced::<u32>(Operator::Sum, 2, COUNT, 0);
        expected[600..]
            .iter_mut()
            .for_each(|sum| *sum = sum.wrapping_mul(2));
        are_right &=
            gpu.get(&values) == expected && gpu.get(&message) == samples::<u32>(1, length, 1);
    }
    are_right
}

#[test]
fn a_sum_that_needs_an_earlier_one_holds_up_no_receive_of_its_group() {
    paths(2)[0].processes(|comm| assert!(dependent_sums_beside_a_receive(comm)));
}
