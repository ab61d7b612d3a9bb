//! A library for `against.rs`: the all-reduce of one rank's floats, with the fault that `FAULT` names.

#![allow(non_snake_case)]

use std::ffi::c_char;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static CALLS: AtomicUsize = AtomicUsize::new(0);

macro_rules! succeed {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            0
        }
    )*};
}

succeed!(ncclGetVersion ncclGetUniqueId ncclCommInitRank ncclCommDestroy);

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_: i32) -> *const c_char {
    c"a planted error".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclAllReduce(input: *mut u32, output: *mut u32, count: usize) -> i32 {
    let fault = std::env::var("FAULT").unwrap_or_default();
    // SAFETY: both buffers have `count` elements, and the benchmark owns a guard after each.
    unsafe {
        output.copy_from(input, count - usize::from(fault == "short"));
        match &fault[..] {
            "bit" => *output.add(count - 1) ^= 1,
            "swap" => output.swap(output.add(count / 2)),
            "overrun" => *output.add(count) = 0x7fc0_0000,
            "input" if input != output => *input ^= 1,
            "hang" => std::thread::sleep(std::time::Duration::from_secs(60)),
            "erratic" if CALLS.fetch_add(1, Relaxed) % 2 == 0 => {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            "error" => return 3,
            _ => {}
        }
    }
    0
}
