//! Loans: between threads of one process, a message may be the address of the sender's own buffer.
//!
//! The sender's call does not end until its loans have been released. If it fails first, it recalls them,
//! and this word makes sure that the receiver is then not reading, and never will.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

const READING: u32 = 1;
const RECALLED: u32 = 2;

/// The state of the loans in one direction. Zero is its starting state.
#[repr(C, align(128))]
pub(crate) struct Loans(AtomicU32);

impl Loans {
    /// The receiver's claim to read until `put_down`. It fails if the loans have been recalled.
    pub fn pick_up(&self) -> bool {
        self.0.fetch_or(READING, AcqRel) & RECALLED == 0
    }

    pub fn put_down(&self) {
        self.0.fetch_and(!READING, Release);
    }

    /// Ends all loans for good. A reader holds on for one tile's reduction at most, so the wait is short.
    pub fn recall(&self) {
        self.0.fetch_or(RECALLED, AcqRel);
        while self.0.load(Acquire) & READING != 0 {
            std::thread::yield_now();
        }
    }
}
