//! The modes in which the stand-in misbehaves as real drivers and machines do.
#![cfg(target_os = "linux")]

mod support;

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult::*};
use support::{BYTES, ELEMENTS, Gpu, SharedFlag, after, call, check, counter, is_blocked, status};

/// Waits until so many calls are blocked, or have been blocked, waiting for the device.
fn await_synchronisations(count: u64) {
    while counter(c"host_synchronisations").unwrap() < count {
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_load_holds_the_context_lock_until_the_device_drains() {
    check(&[("CONTEXT_LOCK", "1")], "", |gpu| {
        let flag = SharedFlag::new();
        let other_device = Gpu::new(1);
        gpu.context.bind_to_thread().unwrap();
        gpu.wait(flag.address, 1);
        let event = gpu.stream.record_event(None).unwrap();
        let before = counter(c"host_synchronisations").unwrap();
        thread::scope(|scope| {
            let loader = scope.spawn(|| gpu.step());
            await_synchronisations(before + 1);
            let querier = scope.spawn(|| status!(cuEventQuery(event.cu_event())));
            other_device.stream.synchronize().unwrap();
            thread::sleep(Duration::from_millis(100));
            assert!(!loader.is_finished() && !querier.is_finished());
            flag.word().store(1, Release);
            assert_eq!(querier.join().unwrap(), CUDA_SUCCESS);
        });
    });
}

#[test]
fn with_blocking_launches_an_enqueue_returns_only_when_its_work_has_run() {
    check(&[("CUDA_LAUNCH_BLOCKING", "1")], "", |gpu| {
        let step = gpu.step();
        let data = gpu.upload(&after(0));
        let flag = SharedFlag::new();
        step.launch(&gpu.stream, data, data, ELEMENTS);
        assert_eq!(counter(c"launches"), Some(1));
        thread::scope(|scope| {
            let waiter = scope.spawn(|| gpu.wait(flag.address, 1));
            thread::sleep(Duration::from_millis(100));
            assert!(!waiter.is_finished());
            flag.word().store(1, Release);
        });
        assert_eq!(counter(c"stream_memory_operations"), Some(1));
    });
}

#[test]
fn with_one_connection_a_wait_holds_up_other_streams() {
    check(&[("CUDA_DEVICE_MAX_CONNECTIONS", "1")], "", |gpu| {
        let other = Gpu::new(0);
        let flag = SharedFlag::new();
        gpu.wait(flag.address, 1);
        other.write(flag.address, 1);
        assert!(is_blocked(&other));
    });
}

#[test]
fn broken_peer_access_is_claimed_but_carries_nothing() {
    check(&[("PEERS", "broken")], "", |first| {
        let second = Gpu::new(1);
        let theirs = second.upload(&after(0));
        let step = first.step();
        let ours = first.upload(&after(1));
        let copy = |from| {
            first.context.bind_to_thread().unwrap();
            call!(cuMemcpyDtoDAsync_v2(theirs, from, BYTES, first.raw()));
            first.stream.synchronize().unwrap();
            second.download(theirs)
        };
        assert_eq!(
            copy(ours),
            after(1),
            "without peer access the copy is staged"
        );

        first.context.bind_to_thread().unwrap();
        call!(cuCtxEnablePeerAccess(second.context.cu_ctx(), 0));
        step.launch(&first.stream, ours, theirs, ELEMENTS);
        assert_ne!(first.download(ours), after(2));
        step.launch(&first.stream, theirs, ours, ELEMENTS);
        assert_eq!(copy(ours), after(1));
    });
}

#[test]
fn without_host_registration_pinned_allocations_still_work() {
    check(
        &[("NO_HOST_REGISTER", "1")],
        "cannot register host memory",
        |gpu| {
            assert_eq!(
                gpu.context
                    .attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED),
                Ok(0)
            );
            let mut bytes = [0_u8; 64];
            assert_eq!(
                status!(cuMemHostRegister_v2(bytes.as_mut_ptr().cast(), 64, 3)),
                CUDA_ERROR_NOT_SUPPORTED
            );
            call!(cuMemHostAlloc(&mut std::ptr::null_mut(), 64, 3));
        },
    );
}

#[test]
fn exit_handlers_find_the_driver_shut_down() {
    extern "C" fn at_exit() {
        eprintln!("at exit: {:?}", status!(cuCtxSynchronize()));
    }
    check(
        &[("EXIT_ERRORS", "1")],
        "at exit: CUDA_ERROR_DEINITIALIZED",
        |gpu| {
            // SAFETY: the handler makes one driver call.
            unsafe { libc::atexit(at_exit) };
            let flag = SharedFlag::new();
            gpu.wait(flag.address, 1);
            std::process::exit(0);
        },
    );
}

#[test]
fn a_display_watchdog_ends_a_kernel_that_spins_but_not_a_stream_wait() {
    check(
        &[("WATCHDOG_MS", "30")],
        "the display watchdog ended kernel",
        |gpu| {
            assert_eq!(
                gpu.context
                    .attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT),
                Ok(1)
            );
            let source = r#"extern "C" __global__ void kernel(volatile unsigned *flag) { while (*flag != 2) {} }"#;
            let spin = gpu.compile(source, "compute_75");
            let flag = SharedFlag::new();
            gpu.wait(flag.address, 1);
            gpu.launch(&spin, 1, 1, &[flag.address]);
            assert!(is_blocked(&gpu));
            flag.word().store(1, Release);
            assert_eq!(
                status!(cuStreamSynchronize(gpu.raw())),
                CUDA_ERROR_LAUNCH_TIMEOUT
            );
        },
    );
}

#[test]
fn a_user_object_lives_as_long_as_its_graph_and_every_launch_of_it() {
    static DESTROYED: AtomicBool = AtomicBool::new(false);
    extern "C" fn destroy(_: *mut c_void) {
        DESTROYED.store(true, Release);
    }
    check(&[], "", |gpu| {
        let flag = SharedFlag::new();
        let mut graph = std::ptr::null_mut();
        let mut object = std::ptr::null_mut();
        let mut executable = std::ptr::null_mut();
        let mut capturing = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        gpu.stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .unwrap();
        gpu.wait(flag.address, 1);
        let id = std::ptr::null_mut();
        let nodes = std::ptr::null_mut();
        let edges = std::ptr::null_mut();
        let count = std::ptr::null_mut();
        call!(cuStreamGetCaptureInfo_v3(
            gpu.raw(),
            &mut capturing,
            id,
            &mut graph,
            nodes,
            edges,
            count
        ));
        call!(cuUserObjectCreate(
            &mut object,
            std::ptr::null_mut(),
            Some(destroy),
            1,
            1
        ));
        call!(cuGraphRetainUserObject(graph, object, 1, 1));
        call!(cuStreamEndCapture(gpu.raw(), &mut graph));
        call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        call!(cuGraphDestroy(graph));
        call!(cuGraphLaunch(executable, gpu.raw()));
        call!(cuGraphExecDestroy(executable));
        assert!(is_blocked(&gpu) && !DESTROYED.load(Acquire));
        flag.word().store(1, Release);
        gpu.stream.synchronize().unwrap();
        assert!((0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            DESTROYED.load(Acquire)
        }));
    });
}
