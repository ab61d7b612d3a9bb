//! The collectives that a rank began most recently.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

use crate::call::Call;

const SLOTS: u64 = 1024;

/// A ring of calls with one writer at a time and any number of readers. The count doubles as a sequence
/// lock: a reader looks at it again to learn whether its slot was being reused.
#[derive(Debug)]
#[repr(align(128))]
pub(super) struct History {
    begun: AtomicU64,
    slots: Box<[[AtomicU64; 2]; SLOTS as usize]>,
}

impl History {
    pub fn new() -> Self {
        Self { begun: AtomicU64::new(0), slots: Box::new([const { [const { AtomicU64::new(0) }; 2] }; _]) }
    }

    #[inline]
    pub fn begin(&self, signature: [u64; 2]) -> u64 {
        let sequence = self.begun.load(Relaxed);
        // Pairs with the fence in `recall`: whoever sees the new words also sees a count of `sequence`.
        fence(Release);
        for (slot, word) in self.slots[(sequence % SLOTS) as usize].iter().zip(signature) {
            slot.store(word, Relaxed);
        }
        self.begun.store(sequence + 1, Release);
        sequence
    }

    pub fn begun(&self) -> u64 {
        self.begun.load(Acquire)
    }

    pub fn recall(&self, sequence: u64) -> Option<Call> {
        if sequence >= self.begun() {
            return None;
        }
        let words = self.slots[(sequence % SLOTS) as usize].each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        if self.begun.load(Relaxed) - sequence < SLOTS { Call::from_words(words) } else { None }
    }

    /// A copy of the last `depth` calls.
    pub fn record(&self, depth: usize) -> Record {
        let begun = self.begun();
        Record { begun, latest: (0..begun).rev().take(depth).map_while(|n| self.recall(n)).collect() }
    }
}

/// The end of a rank's history, as it tells it to the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// How many collectives it has begun.
    pub begun: u64,
    /// The last of them, the newest first.
    pub latest: Vec<Call>,
}

impl Record {
    /// The calls with their sequence numbers, the newest first.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Call)> {
        (0..self.begun).rev().zip(self.latest.iter().copied())
    }

    /// A clause for a message about the rank.
    pub fn describe_last(&self) -> String {
        match self.calls().next() {
            Some((sequence, call)) => format!("its last collective was #{sequence}, {call}"),
            None if self.begun == 0 => "it has called no collective".to_owned(),
            None => format!("it has begun {} collectives", self.begun),
        }
    }
}
