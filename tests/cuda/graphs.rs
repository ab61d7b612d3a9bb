//! Capture and replay. Ranks are processes, since threads that share a GPU may not capture.

use ringfold::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ringfold::cudarc::driver::{CudaContext, CudaGraph};
use ringfold::{Communicator, Max, Operation, Operator, Stream, Sum};

use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{assert_same, reduced, samples};
use crate::support::{Gpu, LONG, assert_says, calls_in_flight, in_rounds, one_gpu, paths};

/// A GPU without cudarc's own events, which a capture may not wait for.
pub fn untracked(comm: &Communicator) -> Gpu {
    let context = CudaContext::new(comm.device().unwrap()).unwrap();
    // SAFETY: these tests order their streams themselves.
    unsafe { context.disable_event_tracking() };
    Gpu(context.new_stream().unwrap())
}

pub fn capture(gpu: &Gpu, calls: impl FnOnce()) -> CudaGraph {
    gpu.0
        .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
        .unwrap();
    assert!(Stream::from(&gpu.0).capture().unwrap().is_some());
    calls();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    gpu.0.end_capture(flags).unwrap().unwrap()
}

pub fn replays_mix_with_direct_calls(mut comm: Communicator) {
    let gpu = untracked(&comm);
    let elsewhere = untracked(&comm);
    let rank = comm.rank();
    let size = comm.size();
    let count = LONG;
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;
    let [mut mine, mut theirs, mut largest] = [(); 3].map(|()| gpu.put(&vec![0_i32; count]));
    let mut record = |comm: &mut Communicator, mine: &_| {
        capture(&gpu, || {
            comm.group([
                Operation::receive(&mut theirs, previous),
                Operation::send(mine, next),
            ])
            .unwrap();
            comm.all_reduce((&theirs, &mut largest), Max).unwrap();
        })
    };
    if rank == 0 {
        record(&mut comm, &mine); // A graph that is never launched counts for nothing.
    }
    let graph = record(&mut comm, &mine);
    for salt in 0..3 {
        gpu.0
            .memcpy_htod(&samples::<i32>(rank, count, salt), &mut mine)
            .unwrap();
        (0..=salt % 2).for_each(|_| graph.launch().unwrap());
        calls_in_flight(&mut comm, &elsewhere);
        assert_same(
            &elsewhere.get(&theirs),
            &samples(previous, count, salt),
            salt,
        );
        assert_same(
            &elsewhere.get(&largest),
            &reduced(Operator::Max, size, count, salt),
            salt,
        );
    }
}

#[test]
fn replays_mix_with_direct_calls_on_every_path() {
    paths(2)
        .into_iter()
        .for_each(|ranks| ranks.processes(replays_mix_with_direct_calls));
}

#[test]
fn a_rank_that_replays_once_too_often_is_found_out() {
    paths(2)[0].processes(|mut comm| {
        let gpu = untracked(&comm);
        let mut values = gpu.put(&[1.0_f32; 8]);
        let graph = capture(&gpu, || comm.all_reduce(&mut values, Sum).unwrap());
        (0..=comm.rank()).for_each(|_| graph.launch().unwrap());
        let outcome = comm
            .all_reduce(&mut values, Sum)
            .and_then(|()| comm.synchronize());
        assert_says(outcome, &["rank 0", "rank 1", "graph"]);
    });
}

#[test]
fn what_cannot_be_captured_is_refused_and_does_no_harm() {
    crate::support::alone(&[], || {
        let mut comms = Ranks::new(2, Links::Shared)
            .with(one_gpu)
            .threads(|comm| comm);
        let gpu = untracked(&comms[0]);
        let other = untracked(&comms[0]);
        let mut a = gpu.put(&[1_u8; 4]);
        let mut b = other.put(&[2_u8; 4]);
        gpu.0
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .unwrap();
        assert_says(
            comms[0].all_reduce(&mut a, Sum),
            &["cannot be captured", "share a GPU"],
        );
        let mixed = comms[0].group([
            Operation::all_reduce(&mut a, Sum),
            Operation::all_reduce(&mut b, Sum),
        ]);
        assert_says(mixed, &["cannot be captured", "same capture"]);
        gpu.0
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
            .unwrap();
        let calls = [&mut a, &mut b].map(|buffer| [Operation::all_reduce(buffer, Sum)]);
        Communicator::together(comms.iter_mut().zip(calls)).unwrap();
        assert_eq!(gpu.get(&a), [3; 4]);
    });
}

/// One thread captures a graph for each rank, and launches them one after another.
pub fn one_thread_captures(comms: &mut [Communicator]) {
    let gpus = Vec::from_iter(comms.iter().map(untracked));
    let mut buffers = Vec::from_iter(
        gpus.iter()
            .zip(1..)
            .map(|(gpu, value)| gpu.put(&[value; 5])),
    );
    let record = |rank: usize| {
        capture(&gpus[rank], || {
            comms[rank].all_reduce(&mut buffers[rank], Sum).unwrap()
        })
    };
    let graphs = [0, 1].map(record);
    graphs
        .iter()
        .cycle()
        .take(6)
        .for_each(|graph| graph.launch().unwrap());
    let calls = buffers
        .iter_mut()
        .map(|buffer| [Operation::all_reduce(buffer, Sum)]);
    Communicator::together(comms.iter_mut().zip(calls)).unwrap();
    for rank in 0..2 {
        comms[rank].synchronize().unwrap();
        assert_eq!(gpus[rank].get(&buffers[rank]), [24_u32; 5]);
    }
}

/// The graph's kernel still has its queues. With the peer gone it gives up, and the monitor says why.
pub fn a_graph_outlives_its_communicator(mut comm: Communicator) {
    let gpu = untracked(&comm);
    let input = gpu.put(&[1.0_f32; 8]);
    let mut output = gpu.put(&[0.0_f32; 8]);
    let graph = capture(&gpu, || {
        comm.all_reduce((&input, &mut output), Sum).unwrap()
    });
    graph.launch().unwrap();
    assert_eq!(gpu.get(&output), [2.0; 8]);
    let rank = comm.rank();
    let monitor = comm.monitor();
    drop(comm);
    if rank == 0 {
        gpu.0.memset_zeros(&mut output).unwrap();
        graph.launch().unwrap();
        graph.launch().unwrap();
        assert_eq!(gpu.get(&output), [0.0; 8]);
        assert_says(
            monitor.check(),
            &["rank 0", "graph after dropping its communicator"],
        );
    }
}

#[test]
fn a_graph_that_is_launched_after_its_communicator_is_dropped_ends_in_an_error() {
    paths(2)[0].processes(a_graph_outlives_its_communicator);
    paths(2)[0]
        .with(in_rounds)
        .processes(a_graph_outlives_its_communicator);
}

#[test]
fn replays_mix_with_direct_calls_behind_stream_waits() {
    paths(2)[0]
        .with(in_rounds)
        .processes(replays_mix_with_direct_calls);
    paths(2)[2]
        .with(in_rounds)
        .processes(replays_mix_with_direct_calls);
}
