//! What the tests are made of: subprocesses, jobs of them, calls that check themselves, and hosts.

mod call;
mod job;
mod network;
mod rank;
mod subprocess;

use std::fmt::Display;
use std::time::Duration;

pub use call::{Call, ISSUED, LARGE};
pub use job::{Job, Via, results};
pub use network::{Host, Network, ReservedPort};
pub use rank::Rank;
pub use subprocess::{Promise, Subprocess};

pub const SECOND: Duration = Duration::from_secs(1);

/// Makes a test of each case, a function of [`Via`], for each kind of link.
macro_rules! on_every_link {
    ($(#[$attribute:meta])* $case:ident) => {
        mod $case {
            on_every_link!(@test $(#[$attribute])* $case shared Shared);
            on_every_link!(@test $(#[$attribute])* $case tcp Tcp);
            on_every_link!(@test #[cfg(feature = "cuda")] #[ignore = "slow on the stand-in driver"] $case cuda Cuda);
            on_every_link!(@test #[cfg(feature = "cuda")] #[ignore = "slow on the stand-in driver"] $case cuda_tcp CudaTcp);
        }
    };
    (@test $(#[$attribute:meta])* $case:ident $name:ident $via:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            super::$case($crate::rig::Via::$via);
        }
    };
}

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    clock(libc::CLOCK_MONOTONIC)
}

pub fn clock(id: libc::clockid_t) -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    assert_eq!(unsafe { libc::clock_gettime(id, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Requires `case` to measure less than `bound`. A busy machine can delay any one run, so it gets three.
/// What the case asserts must hold in every run.
pub fn within(bound: Duration, what: impl Display, mut case: impl FnMut() -> Duration) {
    let test = std::thread::current().name().unwrap_or("").to_owned();
    let mut runs = (0..3)
        .map(|_| case())
        .inspect(|time| println!("{test}: {what}: {time:.2?}"));
    assert!(
        runs.any(|time| time < bound),
        "{what} took more than {bound:?} three times"
    );
}

/// Runs cases that mostly wait side by side.
pub fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    let test = std::thread::current().name().unwrap_or("").to_owned();
    let run = &run;
    std::thread::scope(|scope| {
        for case in cases {
            std::thread::Builder::new()
                .name(test.clone())
                .spawn_scoped(scope, move || run(case))
                .unwrap();
        }
    });
}

#[track_caller]
pub fn assert_says(message: impl Display, parts: &[&str]) {
    let message = message.to_string();
    assert!(
        parts.iter().all(|part| message.contains(part)),
        "{message:?} does not say {parts:?}"
    );
}

/// The `n`th number of a fixed random sequence (SplitMix64).
pub fn random(n: u64) -> u64 {
    let mix = |z: u64, shift: u32, factor: u64| (z ^ z >> shift).wrapping_mul(factor);
    let z = (n + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(
        mix(mix(z, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb),
        31,
        1,
    )
}
