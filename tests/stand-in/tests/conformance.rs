//! What Ringfold assumes of CUDA. This file must pass unchanged on the stand-in and on one real GPU.
#![cfg(target_os = "linux")]

mod support;

use std::sync::Barrier;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use support::{
    ELEMENTS, Gpu, SharedFlag, Step, after, again, call, export, import, message, status, take_gpu,
};

const STEPS: u32 = 100;

/// Step `turn` waits until the flag shows that the earlier ones are done, and then counts itself.
fn take_turn(gpu: &Gpu, step: &Step, data: u64, flag: u64, turn: u32) {
    gpu.wait(flag, turn);
    step.launch(&gpu.stream, data, data, ELEMENTS);
    gpu.write(flag, turn + 1);
}

/// Waits for the last step, wherever it runs, and checks the result.
fn finish(gpu: &Gpu, data: u64, flag: &SharedFlag) {
    gpu.wait(flag.address, STEPS);
    gpu.stream.synchronize().unwrap();
    assert_eq!(gpu.download(data), after(STEPS));
}

#[test]
fn one_stream_steps_through_host_flags() {
    let (_turn, gpu) = take_gpu();
    let step = gpu.step();
    let data = gpu.upload(&after(0));
    let flag = SharedFlag::new();
    (0..STEPS).for_each(|turn| take_turn(&gpu, &step, data, flag.address, turn));
    finish(&gpu, data, &flag);
}

#[test]
fn two_threads_that_submit_in_step_order_take_turns() {
    let (_turn, gpu) = take_gpu();
    let step = gpu.step();
    let data = gpu.upload(&after(0));
    let flag = SharedFlag::new();
    let other = Gpu::new(0);
    let barrier = Barrier::new(2);
    let submit = |gpu: &Gpu, parity| {
        gpu.context.bind_to_thread().unwrap();
        for turn in 0..STEPS {
            if turn % 2 == parity {
                take_turn(gpu, &step, data, flag.address, turn);
            }
            barrier.wait();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| submit(&other, 1));
        submit(&gpu, 0);
    });
    finish(&gpu, data, &flag);
}

#[test]
fn two_processes_take_turns_on_memory_shared_by_ipc() {
    let (_turn, gpu) = take_gpu();
    let step = gpu.step();
    if let Some(message) = message() {
        let words: Vec<_> = message.splitn(3, ' ').collect();
        let flag = SharedFlag::open(words[0]);
        let ready = SharedFlag::open(words[1]);
        let data = import(words[2]);
        ready.word().store(1, Release);
        (1..STEPS)
            .step_by(2)
            .for_each(|turn| take_turn(&gpu, &step, data, flag.address, turn));
        gpu.stream.synchronize().unwrap();
        return call!(cuIpcCloseMemHandle(data));
    }
    let data = gpu.upload(&after(0));
    let flag = SharedFlag::new();
    let ready = SharedFlag::new();
    let mut child = again(&format!(
        "{} {} {}",
        flag.path(),
        ready.path(),
        export(data)
    ))
    .spawn()
    .unwrap();
    ready.await_child(&mut child);
    (0..STEPS)
        .step_by(2)
        .for_each(|turn| take_turn(&gpu, &step, data, flag.address, turn));
    finish(&gpu, data, &flag);
    assert!(child.wait().unwrap().success());
    call!(cuMemFree_v2(data));
}

#[test]
fn a_store_by_the_host_releases_a_wait() {
    let (_turn, gpu) = take_gpu();
    let step = gpu.step();
    let data = gpu.upload(&after(0));
    let flag = SharedFlag::new();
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
    let (_turn, gpu) = take_gpu();
    let step = gpu.step();
    let data = gpu.upload(&after(0));
    let flag = SharedFlag::new();
    let side = Gpu::new(0);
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
fn an_event_that_a_graph_records_can_be_queried_during_capture_and_follows_each_replay() {
    let (_turn, gpu) = take_gpu();
    let flag = SharedFlag::new();
    let event = gpu.context.new_event(None).unwrap();
    let query = || status!(cuEventQuery(event.cu_event()));
    let external = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
    gpu.stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
        .unwrap();
    consume(&gpu, flag.address);
    call!(cuEventRecordWithFlags(
        event.cu_event(),
        gpu.raw(),
        external
    ));
    assert_eq!(query(), CUresult::CUDA_SUCCESS);
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = gpu.stream.end_capture(flags).unwrap().unwrap();
    for _ in 0..2 {
        graph.launch().unwrap();
        assert_eq!(query(), CUresult::CUDA_ERROR_NOT_READY);
        flag.word().store(2, Release);
        gpu.stream.synchronize().unwrap();
        assert_eq!(query(), CUresult::CUDA_SUCCESS);
    }
}

#[test]
fn the_null_stream_and_the_per_thread_stream_wait_for_each_other() {
    let (_turn, gpu) = take_gpu();
    let step = gpu.step();
    let data = gpu.upload(&after(0));
    let flag = SharedFlag::new();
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

/// The executor's words for aborts and errors, and its slots between hosts, are in such memory.
#[test]
fn a_spinning_kernel_and_the_host_exchange_words_in_pinned_memory() {
    let source = r#"extern "C" __global__ void kernel(unsigned* words) {
        unsigned flag;
        do asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(flag) : "l"(words) : "memory"); while (flag == 0);
        words[2] = words[1] + 1;
        asm volatile("fence.acq_rel.sys; st.relaxed.sys.u32 [%0], 1;" :: "l"(words + 3) : "memory");
    }"#;
    let (_turn, gpu) = take_gpu();
    let kernel = gpu.compile(source, "compute_75");
    let mut host = std::ptr::null_mut();
    let mut address = 0;
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    call!(cuMemHostAlloc(&mut host, 16, flags));
    call!(cuMemHostGetDevicePointer_v2(&mut address, host, 0));
    // SAFETY: the allocation is aligned, holds four words, and is freed after their last use.
    let words = unsafe { &*host.cast::<[AtomicU32; 4]>() };
    words.iter().for_each(|word| word.store(0, Release));
    gpu.launch(&kernel, 1, 1, &[address]);
    assert_eq!(
        status!(cuStreamQuery(gpu.raw())),
        CUresult::CUDA_ERROR_NOT_READY
    );
    words[1].store(41, Release);
    words[0].store(1, Release);
    while words[3].load(Acquire) == 0 {
        std::thread::sleep(Duration::from_micros(100));
    }
    assert_eq!(words[2].load(Acquire), 42);
    gpu.stream.synchronize().unwrap();
    call!(cuMemFreeHost(host));
}
