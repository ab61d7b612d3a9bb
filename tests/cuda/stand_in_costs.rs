//! What a call costs, as the stand-in counts it. docs/cuda.md gives these figures.

use std::sync::Barrier;

use ringfold::cudarc::driver::sys;
use ringfold::raw::{Buffers, Factor, Reduction};
use ringfold::{
    Algorithm, Collective, Communicator, Element, Memory, Operation, Operator, Sum, View,
};

use crate::common::matrix::{Arena, Case, Kind};
use crate::common::ranks::{Links, Ranks};
use crate::common::reference::bf16;
use crate::stand_in::{counted, counter};
use crate::support::{Gpu, LONG, Plain, ROUND_BYTES, alone, one_gpu, paths, processes};

/// A view that brings none of cudarc's own driver calls with it.
///
/// # Safety
/// The memory outlives the calls that use the view.
unsafe fn raw<T: Element>(address: usize, count: usize) -> View<'static> {
    // SAFETY: the caller's promise.
    unsafe { View::from_raw(address, count, T::FORMAT, Memory::Device) }
}

/// Checks that `call` is one launch and few driver calls, once the kernel is loaded.
#[track_caller]
fn assert_one_launch(
    comm: &mut Communicator,
    what: &str,
    call: impl Fn(&mut Communicator) -> ringfold::Result<()>,
) {
    call(comm).and_then(|()| comm.synchronize()).unwrap();
    // With no context current, the call has to switch to its own and back.
    // SAFETY: no context is a valid one to make current.
    unsafe { sys::cuCtxSetCurrent(std::ptr::null_mut()) }
        .result()
        .unwrap();
    let mut calls = [0];
    let counts = counted(
        [
            "launches",
            "stream_memory_operations",
            "peer_copies",
            "allocations",
        ],
        || {
            calls = counted(["thread_calls"], || call(comm).unwrap());
            comm.synchronize().unwrap();
        },
    );
    assert_eq!(counts, [1, 0, 0, 0], "{what}");
    assert!(calls[0] <= 7, "{what} took {} driver calls", calls[0]);
}

#[test]
fn a_call_or_a_group_is_one_launch_and_at_most_seven_driver_calls() {
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        let size = comm.size();
        let buffer = gpu.put(&vec![0_f32; (2 * size + 2) * LONG]);
        let start = gpu.address(&buffer);
        gpu.0.synchronize().unwrap();
        // SAFETY: each part lies within `buffer`, which outlives the calls.
        let part = |index: usize, count| unsafe { raw::<f32>(start + 4 * index * LONG, count) };
        let all_reduce = |index, count, operator| {
            Operation::all_reduce(Buffers::in_place(part(index, count)), operator)
        };
        for count in [2, 256, 5000, LONG] {
            let what = format!("{count} elements among {size} ranks");
            assert_one_launch(&mut comm, &what, |comm| {
                comm.run(all_reduce(0, count, Operator::Sum))
            });
        }
        for count in [2, LONG] {
            let send =
                |peer| Operation::send(Buffers::new(Some(part(2 + peer, count)), None), peer);
            let receive = |peer| {
                Operation::receive(Buffers::new(None, Some(part(2 + size + peer, count))), peer)
            };
            let group = || {
                let transfers = (0..size).flat_map(|peer| [receive(peer), send(peer)]);
                transfers.chain([
                    all_reduce(0, 300, Operator::Sum),
                    all_reduce(1, 300, Operator::Max),
                ])
            };
            // Eight ranks would only take longer over the long messages.
            if count == 2 || size < 8 {
                assert_one_launch(&mut comm, "a group", |comm| comm.group(group()));
            }
        }
    };
    for ranks in paths(2).into_iter().chain([paths(4)[0], paths(8)[0]]) {
        processes(ranks, &[("STAND_IN_DEVICES", "8")], body);
    }
}

/// These ranks have the default queues of a GPU with 132 multiprocessors.
#[test]
fn a_kernel_that_spins_has_at_most_32_blocks() {
    let ranks = paths(2)[0].with(|rank, config| config.device = Some(rank));
    processes(ranks, &[("STAND_IN_SMS", "132")], |mut comm| {
        let gpu = Gpu::of(&mut comm);
        Case::new(
            Collective::AllReduce,
            Kind::of::<f32>(),
            Operator::Sum,
            200_000,
            1,
        )
        .check(&mut comm, &gpu);
        assert_eq!(counter("largest_grid"), 32);
    });
}

/// A bf16 sum is as cheap as any other, unless its algorithm sends partial sums.
#[test]
fn a_long_all_reduce_sends_the_fewest_bytes_that_it_can() {
    fn check<T: Element>(comm: &mut Communicator) {
        let gpu = Gpu::of(comm);
        let size = comm.size();
        let bytes = size * (5 * ROUND_BYTES).min((2 << 20) / size / size);
        let buffer = gpu.put(&vec![0_u8; bytes]);
        // SAFETY: `buffer` outlives the call.
        let view = unsafe { raw::<T>(gpu.address(&buffer), bytes / size_of::<T>()) };
        let [payload, flags] = counted(["peer_store_bytes", "peer_flag_bytes"], || {
            comm.all_reduce(Buffers::in_place(view), Operator::Sum)
                .and_then(|()| comm.synchronize())
                .unwrap()
        });
        assert_eq!(payload as usize, 2 * bytes * (size - 1) / size);
        // Each message has a header of 64 bytes and a credit of 4. Slots are full, however wide partial sums are.
        assert_eq!(flags, payload / (ROUND_BYTES as u64 / 2) * 68);
    }
    for size in [2, 4, 8] {
        let devices = &[("STAND_IN_DEVICES", "8")];
        processes(
            paths(size)[0].by(Some(Algorithm::Direct)),
            devices,
            |mut comm| check::<bf16>(&mut comm),
        );
        processes(
            paths(size)[0].by(Some(Algorithm::Ring)),
            devices,
            |mut comm| check::<f32>(&mut comm),
        );
    }
}

/// Both ranks' driver calls and launches for an all-reduce of 1 KiB in place.
#[test]
fn an_all_reduce_between_two_threads_costs_what_the_manual_says() {
    let check = |ranks: Ranks, is_plain: bool, expected: [u64; 2]| {
        let barrier = Barrier::new(2);
        let body = |mut comm: Communicator| {
            let gpu = Gpu::of(&mut comm);
            let mut counts = [0; 2];
            let mut measure = |address| {
                for _ in 0..2 {
                    // SAFETY: the arena holds the buffer until the call has run.
                    let view = unsafe { raw::<f32>(address, 256) };
                    [counts[1]] = counted(["launches"], || {
                        barrier.wait();
                        [counts[0]] = counted(["thread_calls"], || {
                            comm.all_reduce(Buffers::in_place(view), Operator::Sum)
                                .unwrap()
                        });
                        comm.synchronize().unwrap();
                        barrier.wait();
                    });
                    barrier.wait();
                }
            };
            match is_plain {
                true => Plain(&gpu).hold(&mut [0; 1024], &mut measure),
                false => gpu.hold(&mut [0; 1024], &mut measure),
            }
            counts
        };
        alone(&[], || {
            let counts = ranks.threads(body);
            assert_eq!([counts[0][0] + counts[1][0], counts[0][1]], expected);
        });
    };
    check(paths(2)[0].with(one_gpu), false, [13, 1]);
    check(paths(2)[0], true, [15, 1]);
    check(paths(2)[0], false, [20, 1]);
}

/// The bytes that kernels moved, without the few that each step reads of the rank's state.
fn without_bookkeeping(bytes: u64) -> u64 {
    bytes / 8192 * 8192
}

/// Each input is read once and each output written once, and nothing else moves.
#[test]
fn ranks_of_one_process_stage_no_byte() {
    use Collective::{
        AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
    };
    let ranks = 4;
    let count = 16 << 10;
    let barrier = Barrier::new(4);
    // With the buffers or parts that are read and written.
    let costs = [
        (AllReduce, 8),
        (Reduce, 5),
        (Broadcast, 5),
        (ReduceScatter, 20),
        (AllGather, 20),
        (Gather, 8),
        (Scatter, 8),
        (AllToAll, 32),
    ];
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        for (collective, parts) in costs {
            let case = Case::new(collective, Kind::of::<u16>(), Operator::Sum, count, 1);
            let names = [
                "launches",
                "kernel_bytes",
                "cuMemcpyAsync",
                "cuStreamBatchMemOp",
            ];
            let counts = counted(names, || {
                barrier.wait();
                Case {
                    uneven: false,
                    in_place: false,
                    ..case
                }
                .check(&mut comm, &Plain(&gpu));
                barrier.wait();
            });
            barrier.wait();
            let [launches, bytes, copies, waits] = counts;
            assert!(
                (1..=ranks as u64).contains(&launches),
                "{collective}: {launches} launches"
            );
            assert_eq!(
                [without_bookkeeping(bytes), copies, waits],
                [parts * 2 * count as u64, 0, 0],
                "{collective}"
            );
        }
    };
    alone(&[], || {
        paths(ranks)[0].threads(body);
        Ranks::new(ranks, Links::Shared).with(one_gpu).threads(body);
        assert_eq!(counter("races"), 0);
    });
}

/// A long send and a pre-multiplied sum, from plain memory and from pools.
#[test]
fn what_a_kernel_cannot_reach_is_copied_once() {
    const N: u64 = 1 << 18;
    let barrier = Barrier::new(2);
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        let scaled = Reduction::PreMulSum(Factor::new(comm.rank() as f32));
        for (is_plain, sends, expected) in [
            (true, true, [2 * N, 0]),
            (false, true, [0, N]),
            (true, false, [4 * N, 0]),
            (false, false, [3 * N, 2 * N]),
        ] {
            let mut measure = |address| {
                // SAFETY: the arena holds the buffer until the call has run.
                let view =
                    unsafe { View::from_raw(address, N as usize / 4, f32::FORMAT, Memory::Device) };
                let operation = match (sends, comm.rank()) {
                    (true, 0) => Operation::send(Buffers::new(Some(view), None), 1),
                    (true, _) => Operation::receive(Buffers::new(None, Some(view)), 0),
                    (false, _) => Operation::all_reduce(Buffers::in_place(view), scaled.clone()),
                };
                let counts = counted(
                    ["kernel_bytes", "peer_copy_bytes", "cuStreamBatchMemOp"],
                    || {
                        barrier.wait();
                        comm.run(operation)
                            .and_then(|()| comm.synchronize())
                            .unwrap();
                        barrier.wait();
                    },
                );
                barrier.wait();
                assert_eq!(
                    [without_bookkeeping(counts[0]), counts[1], counts[2]],
                    [expected[0], expected[1], 0],
                    "plain: {is_plain}, a send: {sends}"
                );
            };
            match is_plain {
                true => Plain(&gpu).hold(&mut vec![0; N as usize], &mut measure),
                false => gpu.hold(&mut vec![0; N as usize], &mut measure),
            }
        }
    };
    alone(&[("STAND_IN_STRICT", "1")], || {
        _ = paths(2)[0].threads(body)
    });
}

#[test]
fn a_pool_that_its_owner_has_opened_is_used_where_it_lies() {
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        // A `CUmemAccessDesc`: the other device may read and write.
        let mut pool = std::ptr::null_mut();
        let grant = [1, 1 - comm.rank() as i32, 3];
        // SAFETY: each call is given what it reads and writes.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, comm.rank() as i32)
                .result()
                .unwrap();
            sys::cuMemPoolSetAccess(pool, grant.as_ptr().cast(), 1)
                .result()
                .unwrap();
        }
        Case::new(
            Collective::AllReduce,
            Kind::of::<f32>(),
            Operator::Sum,
            5000,
            1,
        )
        .check(&mut comm, &gpu);
    };
    alone(&[], || {
        let counts = counted(["peer_copies", "peer_kernel_bytes"], || {
            _ = paths(2)[0].threads(body)
        });
        let nonces = 2 * 8;
        assert_eq!(counts, [0, 2 * 4 * 5000 + nonces]);
    });
}

#[test]
fn the_steady_state_neither_waits_nor_allocates_nor_loads() {
    let body = |mut comm: Communicator, barrier: &Barrier| {
        let gpu = Gpu::of(&mut comm);
        let mut small = gpu.put(&[0.0_f32; 258]);
        let mut large = gpu.put(&vec![0.0_f32; LONG]);
        let next = (comm.rank() + 1) % 3;
        let previous = (comm.rank() + 2) % 3;
        let mut round = || {
            barrier.wait();
            comm.all_reduce(&mut small, Sum)
                .and_then(|()| comm.all_reduce(&mut large, Sum))
                .unwrap();
            comm.reduce_scatter(&mut small, Sum)
                .and_then(|()| comm.all_gather(&mut small))
                .unwrap();
            comm.broadcast(&mut small, 1)
                .and_then(|()| comm.all_to_all(&mut small))
                .unwrap();
            let part = large.slice(..258);
            comm.group([
                Operation::send(&part, next),
                Operation::receive(&mut small, previous),
            ])
            .unwrap();
            barrier.wait();
        };
        round();
        let names = [
            "host_synchronisations",
            "allocations",
            "cuModuleLoadData",
            "cuModuleGetFunction",
            "cuEventCreate",
        ];
        let counts = counted(names, round);
        barrier.wait();
        assert_eq!(counts, [0; 5]);
        comm.synchronize().unwrap();
    };
    for ranks in paths(3) {
        processes(ranks, &[], |comm| body(comm, &Barrier::new(1)));
    }
    for ranks in [paths(3)[0], paths(3)[0].with(one_gpu)] {
        let barrier = Barrier::new(3);
        alone(&[], || _ = ranks.threads(|comm| body(comm, &barrier)));
    }
}
