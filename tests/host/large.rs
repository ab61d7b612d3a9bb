//! Very long buffers: counts past 2^32, and memory that does not grow with them.
//!
//! The buffers are a small file mapped many times over, so that the tests need little real memory.

#![cfg(target_os = "linux")]

use std::os::fd::AsFd;

use ringfold::raw::Buffers;
use ringfold::{Element, Memory, Operator, View};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::common::ranks::{Links, Ranks};
use crate::common::reference::{reduced, samples};

/// An odd number of 64 KiB pages, so that an index cut to 32 bits lands on other values.
const PERIOD: usize = 31 << 16;

/// `len` bytes that repeat every `PERIOD` until the last, partial period, which is memory of its own.
/// Returns the address, the repeated bytes and that tail. The mapping lasts as long as the process.
fn repeating(len: usize) -> (usize, &'static mut [u8], &'static mut [u8]) {
    let file = memfd_create("test-buffer", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, PERIOD as u64).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the fixed mappings replace only parts of the fresh reservation, and the slices are disjoint.
    unsafe {
        let base = mmap_anonymous(
            std::ptr::null_mut(),
            len,
            access,
            MapFlags::PRIVATE | MapFlags::NORESERVE,
        )
        .unwrap();
        for period in 0..len / PERIOD {
            mmap(
                base.add(period * PERIOD),
                PERIOD,
                access,
                MapFlags::SHARED | MapFlags::FIXED,
                file.as_fd(),
                0,
            )
            .unwrap();
        }
        let bytes = |at, len| std::slice::from_raw_parts_mut(base.cast::<u8>().add(at), len);
        (
            base as usize,
            bytes(0, PERIOD.min(len - len % PERIOD)),
            bytes(len - len % PERIOD, len % PERIOD),
        )
    }
}

fn all_reduce_bytes(comm: &mut ringfold::Communicator, len: usize) {
    let ((input, body, tail), (output, summed_body, summed_tail)) =
        (repeating(len), repeating(len));
    body.copy_from_slice(&samples(comm.rank(), body.len(), 0));
    tail.copy_from_slice(&samples(comm.rank(), tail.len(), 1));
    // SAFETY: both mappings hold `len` bytes, and nothing else uses them during the call.
    let view = |address| Some(unsafe { View::from_raw(address, len, u8::FORMAT, Memory::Host) });
    comm.all_reduce(Buffers::new(view(input), view(output)), Operator::Sum)
        .unwrap();
    assert!(*summed_body == reduced::<u8>(Operator::Sum, comm.size(), body.len(), 0));
    assert!(*summed_tail == reduced::<u8>(Operator::Sum, comm.size(), tail.len(), 1));
}

#[test]
fn a_count_past_two_to_the_32() {
    Ranks::new(2, Links::Shared)
        .processes(|mut comm| all_reduce_bytes(&mut comm, (1 << 32) + 2 * PERIOD + 12_345));
}

/// The bytes of heap, stacks and shared segments that this process has touched, without the test's buffers.
fn own_memory() -> usize {
    let mut total = 0;
    let mut counts = false;
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", kib, _] if counts => total += kib.parse::<usize>().unwrap() << 10,
            [range, access, ..] if range.contains('-') => {
                counts = access.contains('w') && !line.contains("test-buffer")
            }
            _ => {}
        }
    }
    total
}

#[test]
fn a_rank_needs_under_64_mib_for_a_gigabyte_as_for_a_megabyte() {
    for links in [Links::Shared, Links::Tcp] {
        Ranks::new(8, links).processes(|mut comm| {
            for len in [1 << 20, 1 << 30] {
                all_reduce_bytes(&mut comm, len);
                let used = own_memory();
                assert!(
                    (1 << 20..64 << 20).contains(&used),
                    "{used} bytes after a message of {len}"
                );
            }
        });
    }
}
