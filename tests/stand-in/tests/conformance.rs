//! What Ringfold assumes of CUDA. This file must pass unchanged on the stand-in and on one real GPU.
//! On a GPU, `--nocapture` shows the cost of a step.
#![cfg(target_os = "linux")]

mod support;

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Barrier, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};
use support::{ELEMENTS, Gpu, SharedFlag, Step, after, again, call, counter, message, status};

const STEPS: u32 = 100;

/// The tests take turns, because they share a context and one's blocked wait may hold up another.
fn gpu() -> (MutexGuard<'static, ()>, Gpu) {
    static TURN: Mutex<()> = Mutex::new(());
    (
        TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner()),
        Gpu::new(0),
    )
}

/// Step `turn` waits until the flag shows that the earlier ones are done, and then counts itself.
fn take_turn(gpu: &Gpu, step: &Step, data: u64, flag: u64, turn: u32) {
    gpu.wait(flag, turn);
    step.launch(&gpu.stream, data, data, ELEMENTS);
    gpu.write(flag, turn + 1);
}

/// Waits for the last step, wherever it runs, and checks the result.
fn finish(gpu: &Gpu, data: u64, flag: &SharedFlag, start: Instant, arrangement: &str) {
    gpu.wait(flag.address, STEPS);
    gpu.stream.synchronize().unwrap();
    let cost = start.elapsed() / STEPS;
    assert_eq!(gpu.download(data), after(STEPS));
    if counter(c"calls").is_none() {
        println!(
            "wait, kernel, write on {}, {arrangement}: {cost:?} a step",
            gpu.context.name().unwrap()
        );
    }
}

#[test]
fn one_stream_steps_through_host_flags() {
    let (_turn, gpu) = gpu();
    let (step, data, flag) = (gpu.step(), gpu.upload(&after(0)), SharedFlag::new());
    let start = Instant::now();
    (0..STEPS).for_each(|turn| take_turn(&gpu, &step, data, flag.address, turn));
    finish(&gpu, data, &flag, start, "one stream");
}

#[test]
fn two_threads_that_submit_in_step_order_take_turns() {
    let (_turn, gpu) = gpu();
    let (step, data, flag) = (gpu.step(), gpu.upload(&after(0)), SharedFlag::new());
    let (other, barrier) = (Gpu::new(0), Barrier::new(2));
    let submit = |gpu: &Gpu, parity| {
        gpu.context.bind_to_thread().unwrap();
        for turn in 0..STEPS {
            if turn % 2 == parity {
                take_turn(gpu, &step, data, flag.address, turn);
            }
            barrier.wait();
        }
    };
    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| submit(&other, 1));
        submit(&gpu, 0);
    });
    finish(&gpu, data, &flag, start, "two threads");
}

#[test]
fn two_processes_take_turns_on_memory_shared_by_ipc() {
    let (_turn, gpu) = gpu();
    let step = gpu.step();
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    if let Some(message) = message() {
        let words: Vec<_> = message.split(' ').collect();
        let (flag, ready, mut data) = (SharedFlag::open(words[0]), SharedFlag::open(words[1]), 0);
        handle.reserved = std::array::from_fn(|i| words[2 + i].parse().unwrap());
        call!(cuIpcOpenMemHandle_v2(&mut data, handle, 1));
        ready.word().store(1, Release);
        (1..STEPS)
            .step_by(2)
            .for_each(|turn| take_turn(&gpu, &step, data, flag.address, turn));
        gpu.stream.synchronize().unwrap();
        return call!(cuIpcCloseMemHandle(data));
    }
    let (data, flag, ready) = (gpu.upload(&after(0)), SharedFlag::new(), SharedFlag::new());
    call!(cuIpcGetMemHandle(&mut handle, data));
    let handle = handle.reserved.map(|byte| byte.to_string()).join(" ");
    let mut child = again(&format!("{} {} {handle}", flag.path(), ready.path()))
        .spawn()
        .unwrap();
    while ready.word().load(Acquire) == 0 {
        assert_eq!(
            child.try_wait().unwrap(),
            None,
            "the child ended before it opened the handle"
        );
        std::thread::sleep(Duration::from_micros(100));
    }
    let start = Instant::now();
    (0..STEPS)
        .step_by(2)
        .for_each(|turn| take_turn(&gpu, &step, data, flag.address, turn));
    finish(&gpu, data, &flag, start, "two processes");
    assert!(child.wait().unwrap().success());
    call!(cuMemFree_v2(data));
}

#[test]
fn a_store_by_the_host_releases_a_wait() {
    let (_turn, gpu) = gpu();
    let (step, data, flag) = (gpu.step(), gpu.upload(&after(0)), SharedFlag::new());
    take_turn(&gpu, &step, data, flag.address, 5);
    flag.word().store(4, Release);
    std::thread::sleep(Duration::from_millis(30));
    assert_eq!(
        status!(cuStreamQuery(gpu.raw())),
        CUresult::CUDA_ERROR_NOT_READY
    );
    flag.word().store(5, Release);
    assert_eq!(gpu.download(data), after(1));
    assert_eq!(flag.word().load(Acquire), 6);
}

/// A batch of an AND-wait for bit 1 of a flag and a write that leaves only bit 0 set.
fn consume(gpu: &Gpu, flag: u64) {
    let and = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as u64;
    // Each is the operation, the address, the value and the flags, as `CUstreamBatchMemOpParams` has them.
    let mut batch = [[1, flag, 2, and, 0, 0], [2, flag, 1, 0, 0, 0]]
        .map(|pad| sys::CUstreamBatchMemOpParams { pad });
    call!(cuStreamBatchMemOp_v2(gpu.raw(), 2, batch.as_mut_ptr(), 0));
}

#[test]
fn a_graph_replays_memory_operations_and_a_forked_stream() {
    let (_turn, gpu) = gpu();
    let (step, data, flag, side) = (
        gpu.step(),
        gpu.upload(&after(0)),
        SharedFlag::new(),
        Gpu::new(0),
    );
    gpu.stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        .unwrap();
    consume(&gpu, flag.address);
    side.stream.join(&gpu.stream).unwrap();
    step.launch(&side.stream, data, data, ELEMENTS);
    gpu.stream.join(&side.stream).unwrap();
    step.launch(&gpu.stream, data, data, ELEMENTS);
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = gpu.stream.end_capture(flags).unwrap().unwrap();
    assert_eq!(gpu.download(data), after(0), "capture runs nothing");

    for replay in 1..=5 {
        graph.launch().unwrap();
        std::thread::sleep(Duration::from_millis(3));
        assert_eq!(
            status!(cuStreamQuery(gpu.raw())),
            CUresult::CUDA_ERROR_NOT_READY
        );
        flag.word().store(6, Release);
        assert_eq!(gpu.download(data), after(2 * replay));
        assert_eq!(flag.word().load(Acquire), 1);
    }
}

#[test]
fn the_null_stream_and_the_per_thread_stream_wait_for_each_other() {
    let (_turn, gpu) = gpu();
    let (step, data, flag) = (gpu.step(), gpu.upload(&after(0)), SharedFlag::new());
    let streams = [
        gpu.context.default_stream(),
        gpu.context.per_thread_stream(),
    ];
    call!(cuStreamWaitValue32_v2(
        streams[0].cu_stream(),
        flag.address,
        1,
        0
    ));
    step.launch(&streams[1], data, data, ELEMENTS);
    std::thread::sleep(Duration::from_millis(10));
    assert_eq!(
        status!(cuStreamQuery(streams[1].cu_stream())),
        CUresult::CUDA_ERROR_NOT_READY
    );
    step.launch(&streams[0], data, data, ELEMENTS);
    flag.word().store(1, Release);
    streams[0].synchronize().unwrap();
    assert_eq!(gpu.download(data), after(2));
}
