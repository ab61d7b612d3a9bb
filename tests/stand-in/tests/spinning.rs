//! Kernels that wait for each other: interleaving, residency, stalls, the hook, and weak memory.
#![cfg(target_os = "linux")]

mod support;

use std::ffi::c_void;
use std::process::Output;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use cudarc::driver::{CudaFunction, sys};
use support::{
    ELEMENTS, Gpu, SharedFlag, again, call, check, child, counter, is_blocked, library, message,
};

const PRELUDE: &str = r#"
    typedef unsigned u32;
    typedef unsigned long long u64;
    #define KERNEL extern "C" __global__ void kernel
    __device__ u32 acquire(u32* p) {
        u32 v;
        asm volatile("ld.acquire.sys.u32 %0, [%1]; // order:acquire" : "=r"(v) : "l"(p) : "memory");
        return v;
    }
    __device__ void release(u32* p, u32 v) {
        asm volatile("st.release.sys.u32 [%0], %1; // order:release" :: "l"(p), "r"(v) : "memory");
    }
    __device__ void fence() { asm volatile("fence.acq_rel.sys; // order:fence" ::: "memory"); }
"#;

fn compile(gpu: &Gpu, source: &str) -> CudaFunction {
    gpu.compile(&format!("{PRELUDE}{source}"), "compute_90")
}

fn count(name: &std::ffi::CStr) -> u64 {
    counter(name).unwrap()
}

fn zeros(gpu: &Gpu) -> u64 {
    gpu.upload(&[0; ELEMENTS])
}

/// Device 1, with peer access to and from `first`.
fn peer_of(first: &Gpu) -> Gpu {
    let second = Gpu::new(1);
    for (gpu, peer) in [(&second, first), (first, &second)] {
        gpu.context.bind_to_thread().unwrap();
        call!(cuCtxEnablePeerAccess(peer.context.cu_ctx(), 0));
    }
    second
}

/// Waits until the host sets a flag, and stores to another word all the while.
const WAIT: &str = "KERNEL(volatile u32* flag) { while (flag[0] == 0) flag[1] = 7; }";

/// Passes 20 messages of 128 words through one slot: `queue[0]` counts those sent, and `queue[2]` those
/// taken. The receiver counts wrong words. `fenced` picks between a release and a fence with a relaxed store.
const PIPE: &str = "KERNEL(u32* queue, u32* wrong, u64 sends, u64 fenced) {
    volatile u32 *sent = queue, *taken = queue + 2;
    u32 *slot = queue + 4, i = threadIdx.x;
    for (u32 n = 1; n <= 20; n++) {
        if (sends) {
            if (i == 0) while (*taken != n - 1) __nanosleep(10);
            __syncthreads();
            slot[i] = 1000 * n + i;
            __syncthreads();
            if (i == 0 && fenced) { fence(); *sent = n; }
            if (i == 0 && !fenced) release(queue, n);
        } else {
            if (i == 0) while (acquire(queue) < n) {}
            u32 count = __syncthreads_count((__syncthreads(), slot[i] != 1000 * n + i));
            if (i == 0) { *wrong += count; *taken = n; }
        }
    }
}";

fn print_verdict(wrong: u32) {
    println!(
        "verdict {wrong} {} {}",
        count(c"data_races"),
        count(c"weakened")
    );
}

/// The wrong words, the data races, and how often a weakened instruction ran.
fn verdict(output: &Output) -> [u64; 3] {
    let printed = String::from_utf8_lossy(&output.stdout);
    let line = printed
        .split("verdict ")
        .nth(1)
        .unwrap_or_else(|| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let mut numbers = line.split_whitespace().map(|word| word.parse().unwrap());
    [(); 3].map(|()| numbers.next().unwrap())
}

/// Runs the pipe between two devices, once with a release and once with a fence.
fn pipe_between_devices(weaken: &str) -> [u64; 3] {
    verdict(&child(&[("WEAK", "1"), ("WEAKEN", weaken)], |receiver| {
        let sender = peer_of(&receiver);
        let kernels = [compile(&receiver, PIPE), compile(&sender, PIPE)];
        let wrong = zeros(&receiver);
        for fenced in [0, 1] {
            let queue = zeros(&receiver);
            receiver.launch(&kernels[0], 1, 128, &[queue, wrong, 0, fenced]);
            sender.launch(&kernels[1], 1, 128, &[queue, 0, 1, fenced]);
            sender.stream.synchronize().unwrap();
            receiver.stream.synchronize().unwrap();
        }
        assert_eq!(count(c"orderings"), 3);
        assert_eq!(count(c"peer_store_bytes"), 2 * 20 * 128 * 4);
        assert_eq!(count(c"peer_flag_bytes"), 2 * 20 * 4);
        assert_eq!(
            [count(c"launches"), count(c"blocks"), count(c"races")],
            [4, 4, 0]
        );
        print_verdict(receiver.download(wrong)[0]);
    }))
}

#[test]
fn a_pipe_is_right_in_weak_memory_and_wrong_without_any_one_ordering() {
    assert_eq!(pipe_between_devices(""), [0, 0, 0]);
    for weaken in ["1", "2", "3", "order:acquire"] {
        let found = pipe_between_devices(weaken);
        assert!(found.iter().all(|&count| count > 0), "{weaken}: {found:?}");
    }
    assert_eq!(pipe_between_devices("4"), [0, 0, 0]);
}

#[test]
fn a_scope_that_leaves_out_the_peer_is_a_data_race() {
    for weaken in ["order:acquire:gpu", "order:release:gpu", "order:fence:gpu"] {
        let [_, races, weakened] = pipe_between_devices(weaken);
        assert!(races > 0 && weakened > 0, "{weaken}");
    }
}

#[test]
fn stores_are_late_and_loads_stale_between_processes_too() {
    if let Some(path) = message().filter(|message| message.starts_with('/')) {
        let sender = Gpu::new(0);
        let queue = SharedFlag::open(&path);
        sender.launch(&compile(&sender, PIPE), 1, 128, &[queue.address, 0, 1, 0]);
        return sender.stream.synchronize().unwrap();
    }
    let wrong_words = |weaken| {
        verdict(&child(&[("WEAK", "1"), ("WEAKEN", weaken)], |receiver| {
            let queue = SharedFlag::new();
            let wrong = zeros(&receiver);
            receiver.launch(
                &compile(&receiver, PIPE),
                1,
                128,
                &[queue.address, wrong, 0, 0],
            );
            assert!(again(&queue.path()).status().unwrap().success());
            print_verdict(receiver.download(wrong)[0]);
        }))[0]
    };
    assert_eq!(wrong_words(""), 0);
    assert!(wrong_words("order:acquire") > 0);
    // The receiver must get a core while the stores are late, which a busy machine may deny it once.
    assert!((0..10).any(|_| wrong_words("order:release") > 0));
}

#[test]
fn only_accesses_wider_than_8_bytes_tear() {
    let source = r#"KERNEL(u32* word, u32* torn) {
        u32 a = 0, b, c = 0, d;
        if (blockIdx.x == 0) for (u32 n = 1; n <= 3000; n++)
            asm volatile("st.volatile.v4.u32 [%0], {%1,%1,%1,%1};" :: "l"(word), "r"(n));
        else while (a != 3000 || c != 3000) {
            asm volatile("ld.volatile.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(word));
            torn[0] += a != b || c != d;
            torn[1] += a != c;
        }
    }"#;
    check(&[("WEAK", "1")], "", |gpu| {
        let kernel = compile(&gpu, source);
        let torn = zeros(&gpu);
        for _ in 0..20 {
            gpu.launch(&kernel, 2, 1, &[zeros(&gpu), torn]);
        }
        let torn = gpu.download(torn);
        assert!(torn[0] == 0 && torn[1] > 0, "{:?}", &torn[..2]);
    });
}

#[test]
fn a_missing_barrier_gives_wrong_results() {
    let source = "KERNEL(u32* wrong, u64 with_barrier) {
        __shared__ volatile u32 values[128];
        values[threadIdx.x] = threadIdx.x;
        if (with_barrier) __syncthreads();
        if (threadIdx.x == 127 && values[0] != 0) ++*wrong;
    }";
    check(&[], "", |gpu| {
        let kernel = compile(&gpu, source);
        let wrong = [1, 0].map(|with_barrier| {
            let wrong = zeros(&gpu);
            (0..50).for_each(|_| gpu.launch(&kernel, 1, 128, &[wrong, with_barrier]));
            gpu.download(wrong)[0]
        });
        assert!(wrong[0] == 0 && (1..50).contains(&wrong[1]), "{wrong:?}");
    });
}

#[test]
fn the_seed_decides_the_order_of_blocks() {
    let order = |seed| {
        let output = child(&[("SEED", seed)], |gpu| {
            let source = "KERNEL(u32* log) { for (int i = 0; i < 50; i++) log[1 + atomicAdd(log, 1)] = blockIdx.x; }";
            let log = zeros(&gpu);
            gpu.launch(&compile(&gpu, source), 8, 1, &[log]);
            eprint!("{:?}", &gpu.download(log)[1..=400]);
        });
        assert!(output.status.success());
        output.stderr
    };
    assert_ne!(order("1"), order("2"));
}

/// Every block waits for all the others.
const GRID_BARRIER: &str = "KERNEL(u32* arrived) {
    if (threadIdx.x == 0) { atomicAdd(arrived, 1); while (acquire(arrived) < gridDim.x) {} }
    __syncthreads();
}";

#[test]
fn a_device_holds_as_many_blocks_as_its_multiprocessors_allow() {
    check(
        &[("SMS", "3"), ("STALL_MS", "20")],
        "1 more blocks wait for room",
        |gpu| {
            let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
            assert_eq!(gpu.context.attribute(attribute), Ok(3));
            let kernel = compile(&gpu, GRID_BARRIER);
            gpu.launch(&kernel, 6, 1024, &[zeros(&gpu)]);
            gpu.stream.synchronize().unwrap();
            expect_stall(&gpu, &kernel, 7, 1024);
        },
    );
}

#[test]
fn an_endless_spin_is_reported_with_its_line_and_value() {
    check(
        &[("RESIDENT_BLOCKS", "2"), ("STALL_MS", "20")],
        ", which holds 0x2",
        |gpu| {
            expect_stall(&gpu, &compile(&gpu, GRID_BARRIER), 3, 32);
        },
    );
}

/// Launches a grid barrier that cannot complete, and ends the process once the stall has been reported.
fn expect_stall(gpu: &Gpu, kernel: &CudaFunction, blocks: u32, threads: u32) {
    let stalls = count(c"stalls");
    gpu.launch(kernel, blocks, threads, &[zeros(gpu)]);
    while count(c"stalls") == stalls {
        assert!(is_blocked(gpu));
    }
    assert!(is_blocked(gpu));
    assert_eq!(count(c"largest_grid"), blocks.into());
    std::process::exit(0);
}

#[test]
fn a_spin_takes_little_processor_time() {
    let used = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        Duration::try_from(time).unwrap()
    };
    for weak in ["0", "1"] {
        check(&[("WEAK", weak)], "", |gpu| {
            let flag = SharedFlag::new();
            gpu.launch(&compile(&gpu, WAIT), 4, 64, &[flag.address]);
            let before = used();
            std::thread::sleep(Duration::from_millis(400));
            assert!(
                used() - before < Duration::from_millis(150),
                "{:?}",
                used() - before
            );
            assert!(is_blocked(&gpu));
            flag.word().store(1, Release);
            gpu.stream.synchronize().unwrap();
        });
    }
}

#[test]
fn the_hook_stops_kernels_at_the_chosen_instruction() {
    extern "C" fn abort(flag: *mut c_void) {
        // SAFETY: the test passes its flag, which outlives the kernel.
        unsafe { AtomicU32::from_ptr(flag.cast()) }.store(1, Release);
    }
    check(&[], "", |gpu| {
        let kernel = compile(&gpu, WAIT);
        let driver = library("libcuda.so.1");
        type Arm = extern "C" fn(u64, extern "C" fn(*mut c_void), *mut u32);
        // SAFETY: this is the symbol's type.
        let arm = unsafe { driver.get::<Arm>("standInAfterInstructions") }.unwrap();
        for instructions in [0, 100, 1000] {
            let flag = SharedFlag::new();
            let before = count(c"instructions");
            arm(instructions, abort, flag.word().as_ptr());
            gpu.launch(&kernel, 1, 1, &[flag.address]);
            gpu.stream.synchronize().unwrap();
            assert_eq!(flag.word().load(Acquire), 1);
            assert!(count(c"instructions") - before > instructions);
        }
    });
}

#[test]
fn barriers_votes_clocks_and_lanes_that_wait_for_each_other() {
    let source = r#"KERNEL(u32* out) {
        __shared__ volatile u32 handed, turn;
        u32 i = threadIdx.x, count = __syncthreads_count(i % 3 == 0);
        u32 all = __syncthreads_and(i < 95), any = __syncthreads_or(i == 70);
        if (i == 0) turn = 0;
        __syncthreads();
        if (i == 3) { while (turn == 0) {} turn = 2; }
        if (i == 9) { turn = 1; while (turn != 2) {} }
        __syncwarp();
        if (i / 32 == 1) { handed = 41; asm volatile("bar.arrive 3, 64;" ::: "memory"); }
        if (i / 32 == 2) { asm volatile("bar.sync 3, 64;" ::: "memory"); out[4] = handed; }
        u64 start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 5000000);
        u32 sum = __reduce_add_sync(~0u, i);
        if (i == 0) { out[0] = count; out[1] = all; out[2] = any; out[3] = turn; out[5] = sum; }
    }"#;
    check(&[], "", |gpu| {
        let kernel = compile(&gpu, source);
        let out = zeros(&gpu);
        let start = std::time::Instant::now();
        gpu.launch(&kernel, 1, 96, &[out]);
        assert_eq!(gpu.download(out)[..6], [32, 0, 1, 2, 41, 496]);
        assert!(start.elapsed() >= Duration::from_millis(5));
    });
}
