//! The collectives that a rank began most recently.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::types::call::{Call, CallNumber, Collective, Extent};
use crate::types::error::Error;

/// The most calls that a status or a goodbye lists.
pub(super) const RECORD_DEPTH: usize = 64;
const SLOTS: u64 = 1024;
/// Calls leave the circular buffer in batches of this many.
const BATCH: u64 = SLOTS / 4;
/// The most runs of equal calls that are kept after they leave the circular buffer.
const MOST_RUNS: usize = 1 << 16;

type Runs = VecDeque<(Range<u64>, [u64; 2])>;

/// A circular buffer of calls with one writer at a time and any number of readers. The count doubles as a sequence
/// lock: a reader looks at it again to learn whether its slot was being reused.
#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct History {
    begun: AtomicU64,
    /// A digest of all calls that were begun. Only the writer uses it.
    digest: AtomicU64,
    /// For each call, its signature and the digest of all calls up to it.
    slots: Box<[[AtomicU64; 3]; SLOTS as usize]>,
    /// Older calls in which a peer may still be waiting. A rank that only sends can get far ahead.
    archive: Mutex<Runs>,
}

impl History {
    pub fn new() -> Self {
        Self {
            begun: AtomicU64::new(0),
            digest: AtomicU64::new(0),
            slots: Box::new([const { [const { AtomicU64::new(0) }; 3] }; _]),
            archive: Mutex::default(),
        }
    }

    /// Records a call, and returns its number.
    #[inline]
    pub fn begin(&self, signature: [u64; 2]) -> CallNumber {
        let earlier = self.digest.load(Relaxed);
        let mix = |digest: u64, word: u64| {
            (digest.rotate_left(31) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let digest = signature.into_iter().fold(earlier, mix);
        self.digest.store(digest, Relaxed);
        let sequence = self.begun.load(Relaxed);
        if sequence.is_multiple_of(BATCH) {
            self.archive_batch(sequence);
        }
        // Pairs with the fence in `recall`: whoever sees the new words also sees a count of `sequence`.
        fence(Release);
        for (slot, word) in
            self.slots[(sequence % SLOTS) as usize]
                .iter()
                .zip([signature[0], signature[1], digest])
        {
            slot.store(word, Relaxed);
        }
        self.begun.store(sequence + 1, Release);
        CallNumber {
            sequence,
            history_hash: (earlier >> 32) as u32,
        }
    }

    /// Keeps the calls that will soon be overwritten, unless a later one has shown all ranks to be past them.
    #[cold]
    fn archive_batch(&self, begun: u64) {
        let Some(first) = begun.checked_sub(SLOTS - BATCH) else {
            return;
        };
        let mut previous = None;
        let mut later = (first + BATCH..first + 2 * BATCH).map(|sequence| self.words(sequence));
        let is_global = |words| Call::from_words(words).is_some_and(|it| needs_every_rank(&it));
        if later.any(|words| previous.replace(words) != Some(words) && is_global(words)) {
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
        let slot = &self.slots[(sequence % SLOTS) as usize];
        [slot[0].load(Relaxed), slot[1].load(Relaxed)]
    }

    /// The digest of the first `count` calls, if it is still known.
    fn digest_of(&self, count: u64) -> Option<u64> {
        let last = count.checked_sub(1).filter(|&last| last < self.begun())?;
        let digest = self.slots[(last % SLOTS) as usize][2].load(Relaxed);
        fence(Acquire);
        (self.begun.load(Relaxed) - last < SLOTS).then_some(digest)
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
            digest: self.digest_of(begun),
            latest: (0..begun)
                .rev()
                .take(depth)
                .map_while(|n| self.recall(n))
                .collect(),
        }
    }

    /// The earliest of `peer`'s numbered calls that differs from the one that `rank` made under that number.
    pub fn find_mismatch(
        &self,
        rank: usize,
        peer: usize,
        calls: impl IntoIterator<Item = (u64, Call)>,
    ) -> Option<Error> {
        let with_ours = |(sequence, theirs)| Some((sequence, self.recall(sequence)?, theirs));
        let pairs = calls.into_iter().filter_map(with_ours);
        let differing = pairs.filter(|(_, ours, theirs)| ours != theirs);
        let (sequence, ours, theirs) = differing.min_by_key(|pair| pair.0)?;
        Some(Error::Mismatch {
            sequence,
            rank,
            ours: Box::new(ours),
            peer,
            theirs: Box::new(theirs),
        })
    }

    /// The error to report if the calls in `peer`'s record differ from those of `rank`. If the record lists
    /// [`RECORD_DEPTH`] calls, all earlier ones are compared too, by their digest.
    pub fn compare(&self, rank: usize, peer: usize, record: &Record) -> Option<Error> {
        // A shorter record may omit a call that a later one will list, and a listed call makes the better message.
        let is_full = record.latest.len() == RECORD_DEPTH;
        match self.find_mismatch(rank, peer, record.calls()) {
            None if is_full => self.compare_digests(rank, peer, record),
            listed => listed,
        }
    }

    /// The error to report if `peer`'s calls before those in its record differ from those of `rank`.
    fn compare_digests(&self, rank: usize, peer: usize, record: &Record) -> Option<Error> {
        let differs = record.digest? != self.digest_of(record.begun)?;
        let listed = record.begun.saturating_sub(record.latest.len() as u64);
        differs.then(|| Error::Disagreement {
            rank,
            peer,
            detail: format!(
                "some collective before #{listed} differed between them; every rank must make the same calls \
                 in the same order"
            ),
        })
    }
}

/// Whether a call surely cannot finish before every rank has begun it.
pub(crate) fn needs_every_rank(call: &Call) -> bool {
    call.collective == Collective::Barrier
        || call.collective.needs_every_rank() && matches!(call.extent, Extent::Count(1..))
}

/// The end of a rank's history, as it tells it to the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// How many collectives it has begun.
    pub begun: u64,
    /// A digest of all of them.
    pub digest: Option<u64>,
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
