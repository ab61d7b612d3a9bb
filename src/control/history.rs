//! The collectives that a rank began most recently.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::types::call::{Call, Collective, Extent};

const SLOTS: u64 = 1024;
/// Calls leave the ring in batches of this many.
const BATCH: u64 = SLOTS / 4;
/// The most runs of equal calls that are kept after they leave the ring.
const MOST_RUNS: usize = 1 << 16;

type Runs = VecDeque<(Range<u64>, [u64; 2])>;

/// A ring of calls with one writer at a time and any number of readers. The count doubles as a sequence
/// lock: a reader looks at it again to learn whether its slot was being reused.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct History {
    begun: AtomicU64,
    /// A digest of all calls that were begun. Only the writer uses it.
    digest: AtomicU64,
    slots: Box<[[AtomicU64; 2]; SLOTS as usize]>,
    /// Older calls in which a peer may still be waiting. A rank that only sends can get far ahead.
    archive: Mutex<Runs>,
}

impl History {
    pub fn new() -> Self {
        Self {
            begun: AtomicU64::new(0),
            digest: AtomicU64::new(0),
            slots: Box::new([const { [const { AtomicU64::new(0) }; 2] }; _]),
            archive: Mutex::default(),
        }
    }

    /// Returns the call's number, and a digest of the calls before it.
    #[inline]
    pub fn begin(&self, signature: [u64; 2]) -> (u64, u32) {
        let past = self.digest.load(Relaxed);
        let mix = |digest: u64, word: u64| {
            (digest.rotate_left(31) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.digest
            .store(signature.into_iter().fold(past, mix), Relaxed);
        let sequence = self.begun.load(Relaxed);
        if sequence.is_multiple_of(BATCH) {
            self.archive_batch(sequence);
        }
        // Pairs with the fence in `recall`: whoever sees the new words also sees a count of `sequence`.
        fence(Release);
        for (slot, word) in self.slots[(sequence % SLOTS) as usize]
            .iter()
            .zip(signature)
        {
            slot.store(word, Relaxed);
        }
        self.begun.store(sequence + 1, Release);
        (sequence, (past >> 32) as u32)
    }

    /// Keeps the calls that will soon be overwritten, unless a later one has shown all ranks to be past them.
    #[cold]
    fn archive_batch(&self, begun: u64) {
        let Some(first) = begun.checked_sub(SLOTS - BATCH) else {
            return;
        };
        let mut previous = None;
        let mut later = (first + BATCH..first + 2 * BATCH).map(|sequence| self.words(sequence));
        if later.any(|words| previous.replace(words) != Some(words) && needs_every_rank(words)) {
            return;
        }
        let mut runs = self.runs();
        for (sequence, words) in
            (first..first + BATCH).map(|sequence| (sequence, self.words(sequence)))
        {
            match runs.back_mut() {
                Some((run, same)) if *same == words && run.end == sequence => run.end += 1,
                _ => runs.push_back((sequence..sequence + 1, words)),
            }
        }
        let excess = runs.len().saturating_sub(MOST_RUNS);
        runs.drain(..excess);
    }

    fn runs(&self) -> MutexGuard<'_, Runs> {
        self.archive.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn words(&self, sequence: u64) -> [u64; 2] {
        self.slots[(sequence % SLOTS) as usize]
            .each_ref()
            .map(|word| word.load(Relaxed))
    }

    pub fn begun(&self) -> u64 {
        self.begun.load(Acquire)
    }

    pub fn recall(&self, sequence: u64) -> Option<Call> {
        if sequence >= self.begun() {
            return None;
        }
        let words = self.words(sequence);
        fence(Acquire);
        if self.begun.load(Relaxed) - sequence < SLOTS {
            return Call::from_words(words);
        }
        let runs = self.runs();
        let (run, words) = runs.get(runs.partition_point(|(run, _)| run.end <= sequence))?;
        Call::from_words(*words).filter(|_| run.contains(&sequence))
    }

    /// A copy of the last `depth` calls.
    pub fn record(&self, depth: usize) -> Record {
        let begun = self.begun();
        Record {
            begun,
            latest: (0..begun)
                .rev()
                .take(depth)
                .map_while(|n| self.recall(n))
                .collect(),
        }
    }
}

/// Whether a call cannot finish before every rank has begun it.
fn needs_every_rank(words: [u64; 2]) -> bool {
    Call::from_words(words).is_some_and(|call| {
        call.collective == Collective::Barrier
            || !call.collective.is_rooted() && call.extent != Extent::Count(0)
    })
}

/// The end of a rank's history, as it tells it to the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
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
