//! What a host call costs through `libnccl.so` beyond the same call from Rust:
//!
//!     cargo bench -p ringfold-nccl
//!
//! The communicator has one rank, so that no wait for a peer hides the difference.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::time::Instant;

use libloading::Library;
use ringfold::{Communicator, Sum};

const CALLS: u32 = 100_000;
const ROUNDS: usize = 51;
const LIMIT_NS: f64 = 30.0;

type Pointer = *mut c_void;
type Init = unsafe extern "C" fn(*mut Pointer, Pointer) -> c_int;
type AllReduce =
    unsafe extern "C" fn(*const f32, *mut f32, usize, c_int, c_int, Pointer, Pointer) -> c_int;

/// Nanoseconds for each all-reduce of two floats.
fn time(mut all_reduce: impl FnMut(&[f32], &mut [f32])) -> f64 {
    let (input, mut output) = ([1.5, 2.5], [0.0; 2]);
    let start = Instant::now();
    (0..CALLS).for_each(|_| all_reduce(black_box(&input), black_box(&mut output)));
    let elapsed = start.elapsed();
    assert_eq!(output, input);
    elapsed.as_secs_f64() * 1e9 / f64::from(CALLS)
}

fn median(times: impl Iterator<Item = f64>) -> f64 {
    let mut times = Vec::from_iter(times);
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: cargo built the library beside this program, and the types are those in its headers.
    let library = unsafe { Library::new(std::env::current_exe()?.with_file_name("libnccl.so")) }?;
    // SAFETY: as above.
    let (init, all_reduce) = unsafe {
        (
            *library.get::<Init>("ringfoldCommInitFromEnv")?,
            *library.get::<AllReduce>("ncclAllReduce")?,
        )
    };
    let (mut native, mut handle) = (Communicator::from_env()?, null_mut());
    // SAFETY: there is room for a handle, and the config may be null.
    assert_eq!(unsafe { init(&mut handle, null_mut()) }, 0);

    let round = |_| {
        let rust = time(|input, output| native.all_reduce((input, output), Sum).unwrap());
        let c = time(|input, output| {
            // SAFETY: both buffers hold that many floats, which are type 7; operator 0 is the sum.
            let code = unsafe {
                all_reduce(
                    input.as_ptr(),
                    output.as_mut_ptr(),
                    input.len(),
                    7,
                    0,
                    handle,
                    null_mut(),
                )
            };
            assert_eq!(code, 0);
        });
        (rust, c)
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    let (rust, c) = (
        median(rounds.iter().map(|round| round.0)),
        median(rounds.iter().map(|round| round.1)),
    );
    let extra = median(rounds.iter().map(|(rust, c)| c - rust));
    println!(
        "Rust {rust:.1} ns, C {c:.1} ns, difference {extra:.1} ns (medians of {ROUNDS} rounds)"
    );
    if extra > LIMIT_NS {
        Err(format!("the difference is above {LIMIT_NS} ns").into())
    } else {
        Ok(())
    }
}
