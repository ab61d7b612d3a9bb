//! Ways in which real drivers differ from a friendly one. Each has a mode in the stand-in.

use std::time::{Duration, Instant};

use ringfold::cudarc::driver::CudaContext;
use ringfold::raw::JoinMonitor;
use ringfold::{Collective, Communicator, Custom, Error, Max, Operator, Sum};

use crate::common::matrix::{Case, Kind};
use crate::common::reference::{bf16, f16};
use crate::graphs::{a_graph_outlives_its_communicator, capture, untracked};
use crate::stand_in::{assert_returns_to, counted, counter, stand_in_function};
use crate::support::{Gpu, LONG, alone, assert_says, calls_in_flight, in_rounds, paths, processes};

const CONTEXT_LOCK: &[(&str, &str)] = &[("STAND_IN_CONTEXT_LOCK", "1")];
const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");

/// Whether `condition` holds within a minute.
fn becomes_true(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !condition() && start.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(5));
    }
    condition()
}

/// A short and a long call, and the path that they took.
fn sums_over(mut comm: Communicator, link: &str) {
    let gpu = Gpu::of(&mut comm);
    calls_in_flight(&mut comm, &gpu);
    Case::new(
        Collective::AllReduce,
        Kind::of::<f32>(),
        Operator::Sum,
        2 * LONG,
        1,
    )
    .check(&mut comm, &gpu);
    assert_eq!(comm.device_link(1 - comm.rank()), Some(link));
}

/// Another thread's load holds the context's lock until the GPU drains, which only the abort can bring about.
#[test]
fn an_abort_ends_a_wait_while_another_thread_loads_a_kernel() {
    for ranks in [paths(2)[0], paths(2)[0].with(in_rounds)] {
        processes(ranks, CONTEXT_LOCK, |mut comm| {
            if comm.rank() == 1 {
                return assert!(becomes_true(|| comm.monitor().check().is_err()));
            }
            let mut solo = paths(1)[0].threads(|comm| comm).remove(0);
            let gpu = Gpu::of(&mut comm);
            let other = Gpu::of(&mut solo);
            let mut values = gpu.put(&[1.0_f32; 4]);
            let mut numbers = other.put(&[1_u32; 4]);
            // A built-in reduction would use the general kernel, and load nothing.
            // SAFETY: the snippet only computes with its operands.
            let custom =
                unsafe { Custom::cuda_commutative("T combine(T a, T b) { return a + b; }") };
            comm.all_reduce(&mut values, Sum).unwrap();
            let loads = counter("cuModuleLoadData");
            std::thread::scope(|scope| {
                scope.spawn(|| solo.all_reduce(&mut numbers, custom).unwrap());
                let has_begun = becomes_true(|| counter("cuModuleLoadData") > loads);
                std::thread::sleep(Duration::from_millis(100));
                assert_eq!(counted(["thread_calls"], || comm.monitor().abort()), [0]);
                assert!(has_begun, "no kernel was loaded");
            });
            assert_eq!(comm.synchronize(), Err(Error::Aborted { rank: 0 }));
        });
    }
}

/// Rank 0's receive waits until rank 1 has been through `meanwhile` with it, on a second communicator.
fn while_a_receive_waits(mut comm: Communicator, meanwhile: impl FnOnce(Communicator, &Gpu)) {
    let mut second = comm.split(Some(0), 0).unwrap().unwrap();
    let gpu = Gpu::of(&mut comm);
    let other = Gpu::of(&mut second);
    let mut message = gpu.put(&[comm.rank() as u32; 4]);
    if comm.rank() == 0 {
        comm.receive(&mut message, 1).unwrap();
    }
    meanwhile(second, &other);
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        comm.send(&message, 0).unwrap();
    }
    comm.synchronize().unwrap();
    assert_eq!(gpu.get(&message), [1; 4]);
}

#[test]
fn a_first_reduction_and_a_drop_do_not_wait_for_another_communicator() {
    processes(paths(2)[0], CONTEXT_LOCK, |comm| {
        while_a_receive_waits(comm, |mut second, gpu| {
            let loads = counted(["cuModuleLoadData"], || {
                Case::new(
                    Collective::AllReduce,
                    Kind::of::<f32>(),
                    Operator::Mean,
                    50,
                    1,
                )
                .check(&mut second, gpu);
                Case::new(
                    Collective::ReduceScatter,
                    Kind::of::<bf16>(),
                    Operator::Sum,
                    50,
                    1,
                )
                .check(&mut second, gpu);
                Case::new(
                    Collective::AllReduce,
                    Kind::of::<f16>(),
                    Operator::Sum,
                    50,
                    1,
                )
                .check(&mut second, gpu);
                Case::new(
                    Collective::AllReduce,
                    Kind::of::<i64>(),
                    Operator::Max,
                    50,
                    1,
                )
                .check(&mut second, gpu);
                Case::new(
                    Collective::AllReduce,
                    Kind::of::<f64>(),
                    Operator::Mean,
                    50,
                    1,
                )
                .check(&mut second, gpu);
                Case::new(
                    Collective::AllGather,
                    Kind::of::<i64>(),
                    Operator::Sum,
                    50,
                    1,
                )
                .check(&mut second, gpu);
            });
            assert!(second.rank() == 1 || loads == [0]);
        });
        assert_returns_to(0);
    });
}

/// Rank 1 begins only after a call on the host, which rank 0 makes after it has enqueued everything.
#[test]
fn a_first_reduction_does_not_wait_for_its_own_communicators_receive() {
    processes(paths(2)[0], CONTEXT_LOCK, |mut comm| {
        let gpu = Gpu::of(&mut comm);
        let rank = comm.rank() as i64;
        let mut values = gpu.put(&[rank, 5 - rank]);
        let mut message = gpu.put(&[rank + 7]);
        if rank == 0 {
            comm.receive(&mut message, 1).unwrap();
            comm.all_reduce(&mut values, Max).unwrap();
            comm.send(&[0_u8][..], 1).unwrap();
        } else {
            comm.receive(&mut [0_u8][..], 0).unwrap();
            comm.send(&message, 0).unwrap();
            comm.all_reduce(&mut values, Max).unwrap();
        }
        comm.synchronize().unwrap();
        assert_eq!(gpu.get(&values), [1, 5]);
        assert_eq!(gpu.get(&message), [8]);
    });
}

#[test]
fn a_split_does_not_wait_for_another_communicator() {
    for ranks in paths(2) {
        processes(ranks, CONTEXT_LOCK, |mut comm| {
            let gpu = Gpu::of(&mut comm);
            let other = Gpu(gpu.0.context().new_stream().unwrap());
            let mut message = gpu.put(&[comm.rank() as u32; 4]);
            if comm.rank() == 0 {
                comm.receive(&mut message, 1).unwrap();
            }
            let mut second = comm.split(Some(0), 0).unwrap().unwrap();
            calls_in_flight(&mut second, &other);
            if comm.rank() == 1 {
                comm.send(&message, 0).unwrap();
            }
            assert_eq!(gpu.get(&message), [1; 4]);
        });
    }
}

/// The send comes only after the split and a call on the host, so the split cannot wait for rank 0's GPU.
#[test]
fn a_split_ends_while_a_receive_holds_up_the_one_hardware_queue() {
    let [peers, pinned, _] = paths(2);
    for (ranks, link) in [
        (peers, "p2p"),
        (peers.with(in_rounds), "p2p"),
        (pinned, "pinned"),
    ] {
        processes(ranks, &[ONE_QUEUE, ("STAND_IN_STRICT", "1")], |mut comm| {
            let gpu = Gpu::of(&mut comm);
            let mut message = gpu.put(&[comm.rank() as u32; 4]);
            if comm.rank() == 0 {
                comm.receive(&mut message, 1).unwrap();
            }
            let mut second = comm.split(Some(0), 0).unwrap().unwrap();
            second.barrier().unwrap();
            if comm.rank() == 1 {
                comm.send(&message, 0).unwrap();
            }
            sums_over(second, link);
            assert_eq!(gpu.get(&message), [1; 4]);
        });
    }
}

/// Rank 0 makes `call` behind a receive, whose send rank 1 never makes. Returns the receive's error on both.
fn held_up_behind_a_receive(
    mut comm: Communicator,
    call: impl FnOnce(&mut Communicator),
) -> ringfold::Result<()> {
    let gpu = Gpu::of(&mut comm);
    let mut message = gpu.put(&[0_u32; 4]);
    if comm.rank() == 0 {
        comm.receive(&mut message, 1).unwrap();
    }
    call(&mut comm);
    assert!(becomes_true(|| comm.monitor().check().is_err()));
    comm.synchronize()
}

#[test]
fn a_receive_that_holds_up_a_new_communicators_first_call_times_out_and_says_so() {
    processes(paths(2)[0], &[ONE_QUEUE], |comm| {
        let outcome = held_up_behind_a_receive(comm, |comm| {
            let second = comm.split(Some(0), 0).unwrap().unwrap();
            comm.monitor().set_timeout(Duration::from_secs(1));
            sums_over(second, "p2p");
        });
        assert_says(
            outcome,
            &["rank 0 waits", "setting up the GPU for a new communicator"],
        );
    });
}

#[test]
fn a_receive_that_holds_up_a_custom_reducers_load_times_out_and_says_so() {
    processes(paths(2)[0], CONTEXT_LOCK, |mut comm| {
        let mut second = comm.split(Some(0), 0).unwrap().unwrap();
        let gpu = Gpu::of(&mut second);
        let mut values = gpu.put(&[3 + comm.rank() as u32, 7]);
        let outcome = held_up_behind_a_receive(comm, |comm| {
            // SAFETY: the snippet only computes with its operands.
            let custom =
                unsafe { Custom::cuda_commutative("T combine(T a, T b) { return a + b; }") };
            let loads = counter("cuModuleLoadData");
            let monitor = comm.monitor();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    assert!(becomes_true(|| counter("cuModuleLoadData") > loads));
                    monitor.set_timeout(Duration::from_secs(1));
                });
                second.all_reduce(&mut values, custom).unwrap();
            });
        });
        assert_says(
            outcome,
            &["rank 0 waits", "loading a kernel", "custom reducer"],
        );
        assert_eq!(gpu.get(&values), [7, 14]);
    });
}

/// Rank 1 replays its half only after a first reduction and a drop on another communicator.
fn while_a_replay_waits(mut comm: Communicator) {
    let mut second = comm.split(Some(0), 0).unwrap().unwrap();
    let gpu = untracked(&comm);
    let other = untracked(&second);
    let mut values = gpu.put(&[1.0_f32, comm.rank() as f32]);
    let mut numbers = other.put(&[comm.rank() as i64, -(comm.rank() as i64)]);
    // Threads must not capture at the same time as one of them allocates.
    let mut graph = None;
    for rank in 0..2 {
        comm.barrier().unwrap();
        if comm.rank() == rank {
            graph = Some(capture(&gpu, || comm.all_reduce(&mut values, Sum).unwrap()));
        }
    }
    let graph = graph.unwrap();
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        graph.launch().unwrap();
    }
    comm.barrier().unwrap();
    second.all_reduce(&mut numbers, Max).unwrap();
    assert_eq!(other.get(&numbers), [1, 0]);
    drop(second);
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        graph.launch().unwrap();
    }
    comm.synchronize().unwrap();
    assert_eq!(gpu.get(&values), [2.0, 1.0]);
}

#[test]
fn a_first_reduction_and_a_drop_do_not_wait_for_a_replay() {
    processes(paths(2)[0], CONTEXT_LOCK, while_a_replay_waits);
    alone(CONTEXT_LOCK, || {
        _ = paths(2)[0].threads(while_a_replay_waits)
    });
}

#[test]
fn joining_and_calls_end_where_launches_block() {
    let blocking = &[("CUDA_LAUNCH_BLOCKING", "1"), ONE_QUEUE];
    processes(paths(2)[0], blocking, |comm| sums_over(comm, "p2p"));
    alone(blocking, || crate::groups::one_thread_drives(paths(2)[1]));
}

#[test]
fn a_gpu_with_a_display_watchdog_never_spins() {
    processes(paths(2)[0], &[("STAND_IN_WATCHDOG_MS", "1500")], |comm| {
        std::thread::sleep(Duration::from_millis(2000) * comm.rank() as u32);
        sums_over(comm, "p2p");
        assert!(counter("stream_memory_operations") > 12);
    });
}

#[test]
fn peer_access_that_loses_stores_is_replaced_by_pinned_slots() {
    let broken = &[("STAND_IN_PEERS", "broken")];
    processes(paths(2)[0], broken, |comm| sums_over(comm, "pinned"));
    alone(broken, || {
        _ = paths(2)[0].threads(|comm| sums_over(comm, "pinned"))
    });
}

#[test]
fn no_path_needs_the_driver_to_register_host_memory() {
    let unsupported = &[("STAND_IN_NO_HOST_REGISTER", "1")];
    processes(paths(1)[0], unsupported, |mut comm| {
        let gpu = Gpu::of(&mut comm);
        calls_in_flight(&mut comm, &gpu);
        assert_eq!(counter("cuMemHostRegister"), 0);
    });
    processes(paths(2)[0], unsupported, |comm| sums_over(comm, "p2p"));
    processes(paths(2)[0].with(in_rounds), unsupported, |comm| {
        sums_over(comm, "p2p")
    });
    processes(paths(2)[1], unsupported, |comm| sums_over(comm, "tcp"));
}

/// The driver shuts down with rank 0's send still queued. Rank 1 makes no call that could find that out.
#[test]
fn a_rank_that_exits_with_unfinished_work_does_not_leave_in_good_order() {
    processes(paths(2)[0], &[], |mut comm| {
        let gpu = Gpu::of(&mut comm);
        if comm.rank() == 0 {
            let values = gpu.put(&vec![1_u32; LONG]);
            comm.send(&values, 1).unwrap();
            // SAFETY: that is the function's type.
            let shut_down: extern "C" fn() = unsafe { stand_in_function("standInShutDown") };
            shut_down();
            JoinMonitor::from(comm.monitor()).leave();
            return std::mem::forget((comm, values, gpu));
        }
        assert!(becomes_true(|| comm.monitor().check().is_err()));
        assert_says(
            comm.monitor().check(),
            &["rank 0", "before its work on the GPU had finished"],
        );
    });
}

#[test]
fn a_graph_keeps_its_memory_and_frees_it_when_it_is_destroyed() {
    processes(paths(2)[0], &[], |comm| {
        let _context = CudaContext::new(comm.device().unwrap()).unwrap();
        a_graph_outlives_its_communicator(comm);
        assert_returns_to(0);
    });
}
