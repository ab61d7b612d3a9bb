//! What a call costs, as the stand-in counts it. docs/cuda.md gives these figures.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use ringfold::cudarc::driver::sys;
use ringfold::plan::QUEUE_DEPTH;
use ringfold::raw::{Buffers, Factor, Reduction};
use ringfold::{Collective, Communicator, Element, Memory, Operation, Operator, Sum, View};

use crate::common::matrix::{Arena, Case, Kind};
use crate::common::ranks::{Links, PATIENCE, Ranks};
use crate::common::reference::samples;
use crate::stand_in::{counted, counter};
use crate::support::{Gpu, Plain, alone, one_gpu, paths, processes};

/// By how much all of this process's ranks raise the counters with a second all-reduce of `bytes` in
/// place. They wait for each other at `barrier`. Driver calls are counted before the wait for the GPU.
fn all_reduce(
    comm: &mut Communicator,
    is_plain: bool,
    bytes: usize,
    barrier: &Barrier,
) -> [u64; 6] {
    let (gpu, mut counts) = (Gpu::of(comm), [0; 6]);
    let mut measure = |address| {
        let mut round = || {
            let (mut calls, names) = (
                [0],
                [
                    "launches",
                    "cuStreamBatchMemOp",
                    "kernel_bytes",
                    "peer_copy_bytes",
                    "device_to_host_bytes",
                ],
            );
            let work = counted(names, || {
                barrier.wait();
                calls = counted(["calls"], || {
                    // SAFETY: the arena holds the buffer until the call has run.
                    let view =
                        unsafe { View::from_raw(address, bytes / 4, f32::FORMAT, Memory::Device) };
                    barrier.wait();
                    comm.all_reduce(Buffers::in_place(view), Operator::Sum)
                        .unwrap();
                    barrier.wait();
                });
                barrier.wait();
                comm.synchronize().unwrap();
                barrier.wait();
            });
            barrier.wait();
            counts = [calls[0], work[0], work[1], work[2], work[3], work[4]];
        };
        round();
        round();
    };
    match is_plain {
        true => Plain(&gpu).hold(&mut vec![0; bytes], &mut measure),
        false => gpu.hold(&mut vec![0; bytes], &mut measure),
    }
    counts
}

/// Driver calls, launches, batches of waits and writes, and bytes: through kernels in device memory, by
/// peer-to-peer copy, and by copy to the host.
#[test]
fn an_all_reduce_between_two_ranks_costs_what_the_manual_says() {
    const N: u64 = 1 << 20;
    let [peers, pinned, sockets] = paths(2);
    let check =
        |comm: &mut Communicator, is_plain, barrier: &Barrier, small: [u64; 3], large: [u64; 3]| {
            let counts =
                [1 << 10, N as usize].map(|bytes| all_reduce(comm, is_plain, bytes, barrier));
            // Each slot's header and count of replays add a few bytes.
            let moved = [3, 4, 5].map(|at| counts[1][at] / (N / 8) * (N / 8));
            assert_eq!((&counts[0][..3], moved), (&small[..], large));
        };
    let threads = |ranks: Ranks, is_plain, small, large| {
        let barrier = Barrier::new(2);
        alone(&[], || {
            _ = ranks.threads(|mut comm| check(&mut comm, is_plain, &barrier, small, large))
        });
    };
    let each = |ranks, small, large| {
        processes(ranks, &[], |mut comm| {
            check(&mut comm, false, &Barrier::new(1), small, large)
        });
    };
    // Both ranks together.
    threads(peers.with(one_gpu), false, [23, 1, 0], [4 * N, 0, 0]);
    threads(peers, true, [25, 1, 0], [4 * N, 0, 0]);
    threads(peers, false, [30, 1, 0], [3 * N, 2 * N, 0]);
    // Each rank.
    each(peers, [17, 2, 3], [3 * N, N / 2, 0]);
    each(pinned, [17, 2, 3], [3 * N / 2, 0, N / 2]);
    each(sockets, [17, 2, 3], [3 * N / 2, 0, N / 2]);
}

/// Each input is read once and each output written once, and nothing else moves.
#[test]
fn ranks_of_one_process_stage_no_byte() {
    use Collective::{
        AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
    };
    let (ranks, count, barrier) = (4, 20_000, Barrier::new(4));
    // With the launches, and the buffers or parts read and written.
    let costs = [
        (AllReduce, 1, 8),
        (Reduce, 1, 5),
        (Broadcast, 1, 5),
        (ReduceScatter, 4, 20),
        (AllGather, 4, 20),
        (Gather, 4, 8),
        (Scatter, 4, 8),
        (AllToAll, 16, 32),
    ];
    let body = |mut comm: Communicator| {
        let gpu = Gpu::of(&mut comm);
        for (collective, launches, parts) in costs {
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
            assert_eq!(
                counts,
                [launches, parts * 2 * count as u64, 0, 0],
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
    const N: u64 = 1 << 19;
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
                    counts,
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
        let (mut pool, grant) = (std::ptr::null_mut(), [1, 1 - comm.rank() as i32, 3]);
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
        assert_eq!(counts, [0, 2 * 4 * 5000]);
    });
}

/// The receiver's GPU does nothing yet, and still the sender's GPU fills more slots than it has: the socket
/// has emptied them meanwhile. And a message longer than all slots ends only if the far GPU drains some
/// while the near one still has others to fill.
#[test]
fn between_hosts_the_copies_and_the_socket_overlap() {
    processes(paths(2)[2], &[], |mut comm| {
        let gpu = Gpu::of(&mut comm);
        let sent = samples::<u8>(0, 400 * gpu.tile_bytes(), 0);
        if comm.rank() == 0 {
            let (buffer, before) = (gpu.put(&sent), counter("device_to_host_bytes"));
            comm.send(&buffer, 1).unwrap();
            let tiles = || (counter("device_to_host_bytes") - before) as usize / gpu.tile_bytes();
            let start = Instant::now();
            while tiles() < 3 * QUEUE_DEPTH {
                assert!(
                    start.elapsed() < PATIENCE,
                    "{} tiles have left the GPU",
                    tiles()
                );
                std::thread::sleep(Duration::from_millis(5));
            }
            assert!(tiles() < 400);
            comm.barrier().and_then(|()| comm.synchronize()).unwrap();
        } else {
            let mut buffer = gpu.put(&vec![0_u8; sent.len()]);
            comm.barrier()
                .and_then(|()| comm.receive(&mut buffer, 0))
                .unwrap();
            assert!(gpu.get(&buffer) == sent);
        }
    });
}

#[test]
fn large_moves_between_gpus_are_peer_to_peer_copies() {
    let gather = |mut comm: Communicator, names| {
        let gpu = Gpu::of(&mut comm);
        let mut parts = gpu.put(&vec![0_u8; 2 * 5 * gpu.tile_bytes()]);
        gpu.0.synchronize().unwrap();
        let counts = counted(names, || {
            comm.all_gather(&mut parts)
                .and_then(|()| comm.synchronize())
                .unwrap()
        });
        assert_eq!(counts, [5, 5 * gpu.tile_bytes() as u64]);
    };
    processes(paths(2)[0], &[], |comm| {
        gather(comm, ["peer_copies", "peer_copy_bytes"])
    });
    processes(paths(2)[1], &[], |comm| {
        gather(comm, ["cuMemcpyAsync", "device_to_host_bytes"])
    });
    processes(paths(2)[2], &[], |comm| {
        gather(comm, ["cuMemcpyAsync", "device_to_host_bytes"])
    });
}

#[test]
fn the_steady_state_neither_waits_nor_allocates_nor_loads() {
    let body = |mut comm: Communicator, barrier: &Barrier| {
        let gpu = Gpu::of(&mut comm);
        let (mut small, mut large) = (
            gpu.put(&[0.0_f32; 258]),
            gpu.put(&vec![0.0_f32; gpu.long()]),
        );
        let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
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
