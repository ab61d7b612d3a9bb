//! Orders the work that background threads do on one communicator, such as splits and finalizing.
//!
//! It is a ticket lock. The calling thread draws a turn, so the work runs in the order of the calls,
//! whichever of the threads starts first.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

/// How often a thread checks whether its turn has come.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Turns {
    drawn: AtomicU32,
    ended: AtomicU32,
}

impl Turns {
    pub fn draw(&self) -> Turn<'_> {
        Turn {
            turns: self,
            number: self.drawn.fetch_add(1, AcqRel),
        }
    }

    /// Whether some turn has been drawn and has not ended.
    #[inline(always)]
    pub fn any_open(&self) -> bool {
        self.ended.load(Acquire) != self.drawn.load(Acquire)
    }
}

/// A position in the order. Dropping it waits for the earlier turns, and then ends this one.
pub struct Turn<'a> {
    turns: &'a Turns,
    number: u32,
}

impl Turn<'_> {
    /// Waits until all earlier turns have ended.
    pub fn wait(&self) {
        while self.turns.ended.load(Acquire) != self.number {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.wait();
        self.turns.ended.store(self.number.wrapping_add(1), Release);
    }
}
