//! The costs on which the CUDA executor's design rests, measured on one GPU without Ringfold.
//!
//! With `--nocapture --test-threads=1`, each test prints a line that starts with `answer:`. On the stand-in
//! the same code runs, but prints no times.
#![cfg(target_os = "linux")]

mod support;

use std::sync::atomic::Ordering::Release;
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaFunction;
use support::{
    ELEMENTS, Gpu, SharedFlag, again, call, counter, export, import, message, status, take_gpu,
};

/// Both sides give up after 10 s, so that a GPU that cannot run them together is not left hung.
const PING_PONG: &str = r#"
    typedef unsigned long long u64;
    __device__ u64 now() {
        u64 time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    }
    extern "C" __global__ void kernel(volatile unsigned* own, volatile unsigned* other, u64 serves, u64 rounds) {
        u64 deadline = now() + 10000000000ull;
        for (unsigned round = 1; round <= rounds; round++) {
            if (serves) *other = round;
            for (unsigned polls = 1; *own < round; polls++) {
                if (polls % 4096 == 0 && now() > deadline) return;
            }
            if (!serves) *other = round;
        }
    }"#;

/// The distance between the two sides' flags, and the offset of the first in a `SharedFlag`'s page.
const LINE: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
enum Waiter {
    Kernel,
    Stream,
}

#[derive(Clone, Copy, PartialEq)]
enum Flags {
    OnDevice,
    Pinned,
}

/// One side of a ping-pong.
struct Side<'a> {
    gpu: &'a Gpu,
    kernel: &'a CudaFunction,
    /// The address of the two flags.
    flags: u64,
    serves: bool,
}

impl Side<'_> {
    fn own_and_other(&self) -> (u64, u64) {
        let own = u64::from(self.serves);
        (self.flags + LINE * own, self.flags + LINE * (1 - own))
    }

    fn enqueue(&self, waiter: Waiter, rounds: u32) {
        let (own, other) = self.own_and_other();
        if waiter == Waiter::Kernel {
            return self.gpu.launch(
                self.kernel,
                1,
                1,
                &[own, other, self.serves.into(), rounds.into()],
            );
        }
        for round in 1..=rounds {
            if self.serves {
                self.gpu.write(other, round);
            }
            self.gpu.wait(own, round);
            if !self.serves {
                self.gpu.write(other, round);
            }
        }
    }

    /// Times a hand-off from the serving side. The gate holds the stream back until this side and, by
    /// `start_other`, the other have enqueued all their rounds, so the time leaves enqueuing out.
    fn time(
        &self,
        waiter: Waiter,
        rounds: u32,
        gate: &SharedFlag,
        start_other: impl FnOnce(),
    ) -> Duration {
        self.gpu.wait(gate.address, 1);
        self.enqueue(waiter, rounds);
        start_other();
        let start = Instant::now();
        gate.word().store(1, Release);
        self.gpu.stream.synchronize().unwrap();
        let elapsed = start.elapsed();
        let mut last = 0_u32;
        call!(cuMemcpy(&raw mut last as u64, self.own_and_other().0, 4));
        assert_eq!(last, rounds, "the two sides did not run together");
        elapsed / (2 * rounds)
    }
}

fn answer(waiter: Waiter, flags: Flags, sides: &str, hand_off: Duration) {
    let waiter = if waiter == Waiter::Kernel {
        "spinning kernels"
    } else {
        "stream waits"
    };
    let flags = if flags == Flags::OnDevice {
        "device"
    } else {
        "pinned"
    };
    let time = match counter(c"calls") {
        None => format!("{hand_off:.2?}"),
        Some(_) => "not timed".into(),
    };
    println!("answer: One hand-off, {waiter}, {flags} flags, {sides}: {time}");
}

const CASES: [(Waiter, Flags); 4] = [
    (Waiter::Kernel, Flags::OnDevice),
    (Waiter::Kernel, Flags::Pinned),
    (Waiter::Stream, Flags::OnDevice),
    (Waiter::Stream, Flags::Pinned),
];

#[test]
fn ping_pong_between_two_streams() {
    let (_turn, gpu) = take_gpu();
    let other = Gpu::new(0);
    let kernel = gpu.compile(PING_PONG, "compute_75");
    for (waiter, place) in CASES {
        let on_device = gpu.upload(&[0; ELEMENTS]);
        let page = SharedFlag::new();
        let flags = if place == Flags::OnDevice {
            on_device
        } else {
            page.address + LINE
        };
        // A stream holds only so many operations before an enqueue blocks.
        let rounds = if waiter == Waiter::Kernel { 5000 } else { 200 };
        let side = |gpu, serves| Side {
            gpu,
            kernel: &kernel,
            flags,
            serves,
        };
        let gate = SharedFlag::new();
        let hand_off = side(&gpu, true).time(waiter, rounds, &gate, || {
            side(&other, false).enqueue(waiter, rounds)
        });
        other.stream.synchronize().unwrap();
        answer(waiter, place, "two streams", hand_off);
    }
}

/// Without MPS the processes take turns on the GPU, so a hand-off may cost a whole time slice.
#[test]
fn ping_pong_between_two_processes() {
    const ROUNDS: u32 = 50;
    let (_turn, gpu) = take_gpu();
    let kernel = gpu.compile(PING_PONG, "compute_75");
    let side = |place, on_device, page: &SharedFlag, serves| {
        let flags = if place == Flags::OnDevice {
            on_device
        } else {
            page.address + LINE
        };
        Side {
            gpu: &gpu,
            kernel: &kernel,
            flags,
            serves,
        }
    };
    if let Some(message) = message() {
        let words = Vec::from_iter(message.splitn(3, ' '));
        let (waiter, place) = CASES[words[0].parse::<usize>().unwrap()];
        let page = SharedFlag::open(words[1]);
        let on_device = import(words[2]);
        side(place, on_device, &page, false).enqueue(waiter, ROUNDS);
        status!(cuStreamQuery(gpu.raw()));
        page.word().store(1, Release);
        return gpu.stream.synchronize().unwrap();
    }
    for (case, (waiter, place)) in CASES.into_iter().enumerate() {
        let on_device = gpu.upload(&[0; ELEMENTS]);
        let page = SharedFlag::new();
        let gate = SharedFlag::new();
        let mut child = again(&format!("{case} {} {}", page.path(), export(on_device)))
            .spawn()
            .unwrap();
        let hand_off = side(place, on_device, &page, true)
            .time(waiter, ROUNDS, &gate, || page.await_child(&mut child));
        assert!(child.wait().unwrap().success());
        answer(waiter, place, "two processes", hand_off);
    }
}

/// A kernel spins while one thread loads another kernel and a second thread queries a stream. Whatever they
/// block on, a store by the host must end all three, since that is all that an abort does.
#[test]
fn an_abort_during_a_lazy_load() {
    let (_turn, gpu) = take_gpu();
    let source =
        r#"extern "C" __global__ void kernel(volatile unsigned* flag) { while (*flag == 0) {} }"#;
    let spin = gpu.compile(source, "compute_75");
    let flag = SharedFlag::new();
    let other = Gpu::new(0);
    let data = gpu.upload(&[0; ELEMENTS]);
    gpu.launch(&spin, 1, 1, &[flag.address]);
    let pause = Duration::from_millis(if counter(c"calls").is_some() {
        100
    } else {
        1000
    });
    let [load, query] = thread::scope(|scope| {
        let loader = scope.spawn(|| other.step().launch(&other.stream, data, data, ELEMENTS));
        thread::sleep(pause);
        let querier = scope.spawn(|| status!(cuStreamQuery(gpu.raw())));
        thread::sleep(pause);
        let returned = [loader.is_finished(), querier.is_finished()];
        flag.word().store(1, Release);
        returned.map(|returned| if returned { "no" } else { "yes" })
    });
    gpu.context.synchronize().unwrap();
    assert_eq!(gpu.download(data), Vec::from_iter(0..ELEMENTS as u32));
    println!("answer: A load waits for a kernel that spins: {load}");
    println!("answer: Another thread's query blocks behind that load: {query}");
}
