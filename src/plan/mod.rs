//! Plans: what one rank does in a collective, as steps over symbolic chunks.
//!
//! An algorithm is a pure function from a rank's position to a list of [`Step`]s. A [`Plan`] holds no
//! pointer, count or type, so the host and the GPU run the same one, and [`check`] proves it for every
//! size at once.
//!
//! # Chunks
//!
//! A *chunk* is an algorithm's share of the data, and has the same number on every rank.
//!
//! | Collective | Chunk `c` is |
//! |---|---|
//! | all-reduce, broadcast, reduce | the `c`-th of as many even pieces as the plan asks for |
//! | reduce-scatter, scatter | the part that ends at rank `c` |
//! | all-gather, gather | the part that starts at rank `c` |
//! | all-to-all among `p` ranks | the part that goes from rank `c / p` to rank `c % p` |
//!
//! # Tiles
//!
//! An executor cuts chunks into *tiles* that fit a queue's slot. It runs all steps on the first tile,
//! then on the second, and so on, always in that order; a step with a [lag](Step::lag) works that many
//! tiles behind the others. So the order of the messages on each queue follows from the plan alone.

mod check;
pub mod cost;
mod cursor;
pub(crate) mod job;
mod order;
mod step;
mod topology;

use std::collections::HashSet;
use std::sync::Arc;

pub use check::{Flaw, Proof, check};
pub(crate) use cursor::Cursor;
pub use order::Order;
pub use step::{Place, Source, Step};
pub use topology::Topology;

pub use crate::algo::Selection;
pub use crate::types::element::Form;

/// How many messages a queue between two ranks is sure to hold. The checker assumes no more.
pub const QUEUE_DEPTH: usize = 4;

/// One rank's steps in one collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    chunks: usize,
    steps: Vec<Step>,
    /// The chunks that pass through scratch memory, in ascending order.
    scratch_chunks: Vec<usize>,
    /// How many tiles of one chunk can be in scratch memory at once.
    scratch_window: usize,
    longest_lag: usize,
    passes_each_input_once: bool,
}

/// The plan of a collective of no elements.
pub(crate) fn nothing() -> Arc<Plan> {
    thread_local! {
        // One for each thread, so that ranks do not contend for its reference count.
        static NOTHING: Arc<Plan> = Arc::new(Plan::new(1, []));
    }
    NOTHING
        .try_with(Arc::clone)
        .unwrap_or_else(|_| Arc::new(Plan::new(1, [])))
}

impl Plan {
    /// A plan over `chunks` chunks. A step that only sends what the step before it has just written is
    /// fused into that step, so that the data is passed over once.
    pub fn new(chunks: usize, steps: impl IntoIterator<Item = Step>) -> Self {
        let mut fused: Vec<Step> = Vec::new();
        for step in steps {
            match fused.last_mut() {
                Some(last) if step.only_forwards(last) => last.sinks.extend(step.sinks),
                _ => fused.push(step),
            }
        }
        drop_unread_scratch(&mut fused);
        // Local sinks go first: executors treat the first sink as the one that stays.
        fused.iter_mut().for_each(|step| {
            step.sinks
                .sort_by_key(|sink| matches!(sink, Place::Peer(_)))
        });

        let in_scratch = || {
            fused
                .iter()
                .filter(|step| step.reads(Place::Scratch) || step.writes(Place::Scratch))
        };
        let mut scratch_chunks: Vec<usize> = in_scratch().map(|step| step.chunk).collect();
        scratch_chunks.sort_unstable();
        scratch_chunks.dedup();
        let lags = || in_scratch().map(|step| step.lag);
        let scratch_window =
            (lags().max().unwrap_or(0) - lags().min().unwrap_or(0)).saturating_add(1);
        let longest_lag = fused.iter().map(|step| step.lag).max().unwrap_or(0);
        let mut read = HashSet::new();
        let is_only_use = |step: &Step| {
            read.insert(step.chunk) && (step.sources.len() > 1 || step.sinks.len() == 1)
        };
        let passes_each_input_once = fused
            .iter()
            .filter(|step| step.reads(Place::Input))
            .all(is_only_use);
        Self {
            chunks,
            steps: fused,
            scratch_chunks,
            scratch_window,
            longest_lag,
            passes_each_input_once,
        }
    }

    /// The number of chunks.
    #[inline]
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The steps, in the order in which they run on a tile.
    #[inline]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Whether each chunk of the input is read by one step, which reduces it or takes it to one place. The
    /// checker proves that the result holds it, so the result cannot exist before that place has read it.
    pub(crate) fn passes_each_input_once(&self) -> bool {
        self.passes_each_input_once
    }

    /// How many tiles of scratch memory the plan needs.
    #[inline]
    pub(crate) fn scratch_tiles(&self) -> usize {
        self.scratch_chunks.len() * self.scratch_window
    }

    /// Which of those holds this tile of this chunk.
    pub(crate) fn scratch_tile(&self, chunk: usize, tile: usize) -> usize {
        self.scratch_chunks.partition_point(|&c| c < chunk) * self.scratch_window
            + tile % self.scratch_window
    }
}

/// Removes the writes to scratch memory that fusing has left without a reader.
fn drop_unread_scratch(steps: &mut [Step]) {
    let mut read_later = HashSet::new();
    for step in steps.iter_mut().rev() {
        let keeps_its_form = step.sources.len() > 1;
        if step.writes(Place::Scratch)
            && !read_later.remove(&step.chunk)
            && step.sinks.len() > 1
            && keeps_its_form
        {
            step.sinks.retain(|&sink| sink != Place::Scratch);
        }
        if step.reads(Place::Scratch) {
            read_later.insert(step.chunk);
        }
    }
}
