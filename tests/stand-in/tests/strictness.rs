//! The stand-in catches each of these mistakes, most of which a GPU would often forgive.
//! Faults are sticky and settings are read once, so every case has a process of its own.
#![cfg(target_os = "linux")]

mod support;

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult::*, CUstreamCaptureMode::*};
use support::{
    BYTES, ELEMENTS, Gpu, SharedFlag, after, again, call, check, child, counter, is_blocked,
    message, status,
};

#[test]
fn a_removed_wait_gives_wrong_results() {
    check(&[], "", |producer| {
        let consumer = Gpu::new(0);
        let step = producer.step();
        let is_right = |with_wait: bool| {
            let [input, slot, output] =
                [after(0), after(9), after(9)].map(|values| producer.upload(&values));
            // The gate holds both streams back until all is queued, however slow this thread is.
            let gate = SharedFlag::new();
            let full = SharedFlag::new();
            producer.wait(gate.address, 1);
            step.launch(&producer.stream, slot, input, ELEMENTS);
            producer.write(full.address, 1);
            consumer.wait(gate.address, 1);
            if with_wait {
                consumer.wait(full.address, 1);
            }
            step.launch(&consumer.stream, output, slot, ELEMENTS);
            gate.word().store(1, Release);
            consumer.download(output) == after(2)
        };
        assert!((0..40).all(|_| is_right(true)));
        assert_eq!(counter(c"races"), Some(0));
        assert!(!(0..40).all(|_| is_right(false)));
    });
}

/// The gate holds both streams back, so that nothing runs before all is queued.
#[test]
fn conflicting_accesses_are_a_race_unless_an_event_orders_them() {
    check(&[], "a race", |first| {
        let second = Gpu::new(0);
        let step = first.step();
        let races = |offset: u64, with_event: bool| {
            let data = first.upload(&after(0));
            let gate = SharedFlag::new();
            let before = counter(c"races");
            first.wait(gate.address, 1);
            second.stream.join(&first.stream).unwrap();
            step.launch(&first.stream, data, data + 2000, 100);
            if with_event {
                second.stream.join(&first.stream).unwrap();
            }
            step.launch(&second.stream, data + offset, data + 2000, 100);
            gate.word().store(1, Release);
            first.context.synchronize().unwrap();
            counter(c"races").unwrap() - before.unwrap()
        };
        assert_eq!(
            [
                races(400, false),
                races(396, true),
                races(396, false),
                races(2396, false)
            ],
            [0, 0, 1, 1]
        );
    });
}

#[test]
fn pool_memory_may_not_be_used_before_its_stream_has_allocated_it() {
    check(&[("STRICT", "1")], "a race", |owner| {
        let user = Gpu::new(0);
        let step = owner.step();
        let gate = SharedFlag::new();
        let mut data = 0;
        owner.wait(gate.address, 1);
        user.stream.join(&owner.stream).unwrap();
        call!(cuMemAllocAsync(&mut data, BYTES, owner.raw()));
        step.launch(&user.stream, data, data, 1);
        gate.word().store(1, Release);
        assert_eq!(status!(cuCtxSynchronize()), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn an_overrun_by_one_element_is_a_sticky_fault() {
    check(
        &[],
        "at offset 4000 of an allocation of 4000 bytes",
        |gpu| {
            let step = gpu.step();
            let data = gpu.upload(&after(0));
            step.launch(&gpu.stream, data, data, ELEMENTS);
            assert_eq!(gpu.download(data), after(1));
            step.launch(&gpu.stream, data, data, ELEMENTS + 1);
            assert_eq!(
                status!(cuStreamSynchronize(gpu.raw())),
                CUDA_ERROR_ILLEGAL_ADDRESS
            );
            assert_eq!(
                status!(cuMemAlloc_v2(&mut 0, 4)),
                CUDA_ERROR_ILLEGAL_ADDRESS
            );
        },
    );
}

#[test]
fn a_misaligned_access_is_a_fault() {
    check(&[], "misaligned", |gpu| {
        let data = gpu.upload(&after(0));
        gpu.step().launch(&gpu.stream, data + 2, data, 1);
        assert_eq!(
            status!(cuStreamSynchronize(gpu.raw())),
            CUDA_ERROR_MISALIGNED_ADDRESS
        );
    });
}

#[test]
fn the_host_cannot_read_device_memory() {
    let output = child(&[], |gpu| {
        let address = gpu.upload(&after(0));
        eprintln!("reading");
        // SAFETY: none. This process is meant to be killed here.
        unsafe { (address as *const u32).read_volatile() };
    });
    assert!(
        output.status.signal().is_some() && output.stderr.starts_with(b"reading"),
        "{output:?}"
    );
}

#[test]
fn fresh_memory_is_poisoned_and_freed_memory_is_gone() {
    check(&[], "in no live allocation", |gpu| {
        let step = gpu.step();
        let mut data = 0;
        call!(cuMemAllocAsync(&mut data, BYTES, gpu.raw()));
        assert_eq!(
            (gpu.download(data), counter(c"live_allocations")),
            (vec![u32::MAX; ELEMENTS], Some(1))
        );
        call!(cuMemFreeAsync(data, gpu.raw()));
        step.launch(&gpu.stream, data, data, 1);
        assert_eq!(
            status!(cuStreamSynchronize(gpu.raw())),
            CUDA_ERROR_ILLEGAL_ADDRESS
        );
        assert_eq!(counter(c"live_allocations"), Some(0));
    });
}

#[test]
fn peer_access_is_one_way_and_its_traffic_is_counted() {
    check(
        &[("PEERS", " Pairs\n")],
        "peer access is not enabled",
        |first| {
            let [second, third] = [1, 2].map(Gpu::new);
            let near = first.upload(&after(9));
            let far = second.upload(&after(0));
            let step = first.step();
            assert_eq!(
                status!(cuCtxEnablePeerAccess(third.context.cu_ctx(), 0)),
                CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
            );
            call!(cuCtxEnablePeerAccess(second.context.cu_ctx(), 0));
            step.launch(&first.stream, near, far, ELEMENTS);
            call!(cuMemcpyAsync(far, near, BYTES, first.raw()));
            assert_eq!(first.download(far), after(1));
            let counts = [
                c"peer_kernel_bytes",
                c"peer_copies",
                c"peer_copy_bytes",
                c"host_to_device_bytes",
                c"launches",
            ];
            assert_eq!(
                counts.map(|name| counter(name).unwrap()),
                [4000, 1, 4000, 8000, 1]
            );

            second.step().launch(&second.stream, far, near, ELEMENTS);
            assert_eq!(
                status!(cuStreamSynchronize(second.raw())),
                CUDA_ERROR_ILLEGAL_ADDRESS
            );
        },
    );
}

#[test]
fn pool_memory_is_neither_exported_nor_open_to_peers() {
    check(&[], "pool, which peer access does not cover", |first| {
        let second = Gpu::new(1);
        let mut pooled = 0;
        call!(cuMemAllocAsync(&mut pooled, BYTES, second.raw()));
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        assert_eq!(
            status!(cuIpcGetMemHandle(&mut handle, pooled)),
            CUDA_ERROR_INVALID_VALUE
        );
        let step = first.step();
        call!(cuCtxEnablePeerAccess(second.context.cu_ctx(), 0));
        step.launch(&first.stream, pooled, pooled, 1);
        assert_eq!(
            status!(cuStreamSynchronize(first.raw())),
            CUDA_ERROR_ILLEGAL_ADDRESS
        );
    });
}

#[test]
fn ipc_opens_are_counted_and_the_exporter_must_outlast_them() {
    let open = |handle| {
        let mut address = 0;
        (
            status!(cuIpcOpenMemHandle_v2(&mut address, handle, 1)),
            address,
        )
    };
    if let Some(bytes) = message()
        .as_ref()
        .and_then(|message| message.strip_prefix("import "))
    {
        let bytes: Vec<_> = bytes.split(' ').map(|byte| byte.parse().unwrap()).collect();
        let gpu = Gpu::new(1);
        let handle = sys::CUipcMemHandle {
            reserved: bytes.try_into().unwrap(),
        };
        let first = open(handle);
        let second = open(handle);
        assert_eq!(first, second);
        call!(cuIpcCloseMemHandle(first.1));
        assert_eq!(gpu.download(first.1), after(0));
        eprint!("!");
        return drop(std::io::stdin().read(&mut [0]));
    }
    check(&[], "freed while another process has it open", |gpu| {
        let data = gpu.upload(&after(0));
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        assert_eq!(
            status!(cuIpcGetMemHandle(&mut handle, data + 256)),
            CUDA_ERROR_INVALID_VALUE
        );
        call!(cuIpcGetMemHandle(&mut handle, data));
        assert_eq!(open(handle).0, CUDA_ERROR_INVALID_CONTEXT);
        let mut command = again(&format!(
            "import {}",
            handle.reserved.map(|byte| byte.to_string()).join(" ")
        ));
        let mut importer = command
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        importer
            .stderr
            .as_mut()
            .unwrap()
            .read_exact(&mut [0])
            .unwrap();
        assert_eq!(status!(cuMemFree_v2(data)), CUDA_ERROR_ILLEGAL_STATE);
        assert!(importer.wait().unwrap().success());
    });
}

#[test]
fn with_one_queue_a_wait_queued_before_its_write_stalls_and_is_named() {
    check(
        &[("QUEUES", "1"), ("STALL_MS", "0")],
        "AtLeast 0x7, but it holds 0x0",
        |gpu| {
            let other = Gpu::new(0);
            let flag = SharedFlag::new();
            gpu.wait(flag.address, 7);
            other.write(flag.address, 7);
            assert!(is_blocked(&gpu) && is_blocked(&other));
        },
    );
}

#[test]
fn in_strict_mode_an_allocation_waits_for_the_context() {
    check(&[("STRICT", "1")], "", |gpu| {
        let other = Gpu::new(0);
        let flag = SharedFlag::new();
        gpu.wait(flag.address, 1);
        std::thread::scope(|scope| {
            let allocation = scope.spawn(|| other.upload(&[1]));
            let held_up = is_blocked(&gpu) && !allocation.is_finished();
            flag.word().store(1, Release);
            assert!(held_up);
        });
    });
}

#[test]
fn a_full_queue_blocks_the_caller() {
    check(&[("QUEUE_DEPTH", "2")], "", |gpu| {
        let flag = SharedFlag::new();
        let address = flag.address;
        gpu.wait(address, 1);
        gpu.write(address, 2);
        std::thread::scope(|scope| {
            let third = scope.spawn(|| gpu.write(address, 3));
            let held_up = is_blocked(&gpu) && !third.is_finished();
            flag.word().store(1, Release);
            assert!(held_up);
        });
    });
}

#[test]
fn lazy_work_waits_for_a_query() {
    check(
        &[("LAZY", "1"), ("STALL_MS", "20")],
        "waits for a query",
        |gpu| {
            let flag = SharedFlag::new();
            gpu.write(flag.address, 1);
            std::thread::sleep(Duration::from_millis(300));
            assert_eq!(flag.word().load(Acquire), 0);
            while is_blocked(&gpu) {}
            assert_eq!(flag.word().load(Acquire), 1);
        },
    );
}

#[test]
fn a_flag_is_named_by_its_device_address() {
    check(&[], "the host's address of registered memory", |gpu| {
        let flag = SharedFlag::new();
        let host = flag.word().as_ptr() as u64;
        assert_eq!(
            status!(cuStreamWaitValue32_v2(gpu.raw(), host, 0, 0)),
            CUDA_ERROR_INVALID_VALUE
        );
    });
}

#[test]
fn an_allocation_invalidates_a_capture() {
    check(&[], "invalidated the capture", |gpu| {
        call!(cuStreamBeginCapture_v2(
            gpu.raw(),
            CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        assert_eq!(
            status!(cuMemAlloc_v2(&mut 0, 4)),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        );
        let ended = status!(cuStreamEndCapture(gpu.raw(), &mut std::ptr::null_mut()));
        assert_eq!(ended, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}

#[test]
fn a_host_function_may_not_call_the_driver() {
    extern "C" fn initialise(_: *mut std::ffi::c_void) {
        assert_eq!(status!(cuInit(0)), CUDA_ERROR_NOT_PERMITTED);
    }
    check(&[], "a host function called cuInit", |gpu| {
        call!(cuLaunchHostFunc(
            gpu.raw(),
            Some(initialise),
            std::ptr::null_mut()
        ));
        gpu.stream.synchronize().unwrap();
    });
}

#[test]
fn calls_fail_on_request() {
    let settings = [
        ("FAIL", "cuMemAlloc:2"),
        ("NO_IPC", "1"),
        ("NO_STREAM_WAITS", "1"),
    ];
    check(&settings, "call 2 of cuMemAlloc fails", |gpu| {
        let mut data = 0;
        let results = [(); 3].map(|()| status!(cuMemAlloc_v2(&mut data, 4)));
        assert_eq!(results, [CUDA_SUCCESS, CUDA_ERROR_UNKNOWN, CUDA_SUCCESS]);
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        assert_eq!(
            status!(cuIpcGetMemHandle(&mut handle, data)),
            CUDA_ERROR_NOT_SUPPORTED
        );
        assert_eq!(
            status!(cuStreamWaitValue32_v2(gpu.raw(), data, 0, 0)),
            CUDA_ERROR_NOT_SUPPORTED
        );
    });
}

#[test]
fn cubins_newer_ptx_and_unknown_instructions_are_refused() {
    check(
        &[],
        "line 2: `add.fancy.s32`: `.fancy` is not supported",
        |_gpu| {
            let mut module = std::ptr::null_mut();
            let mut load = |image: &std::ffi::CStr| {
                status!(cuModuleLoadData(&mut module, image.as_ptr().cast()))
            };
            assert_eq!(load(c"\x7fELF"), CUDA_ERROR_NO_BINARY_FOR_GPU);
            assert_eq!(load(c".version 9.9"), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
            assert_eq!(
                load(c".version 8.0\n.entry k() { .reg .b32 a; add.fancy.s32 a, a, 1; }"),
                CUDA_SUCCESS
            );
            let found = status!(cuModuleGetFunction(
                &mut std::ptr::null_mut(),
                module,
                c"k".as_ptr()
            ));
            assert_eq!(found, CUDA_ERROR_INVALID_PTX);
        },
    );
}
