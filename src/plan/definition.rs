//! A plan: one rank's steps, and what the executors need to know about them.

use std::collections::HashSet;
use std::sync::Arc;

use super::step::{Place, Step};

/// How many messages a queue between two ranks is sure to hold. The checker assumes no more.
pub const QUEUE_DEPTH: usize = 4;

/// The smallest slot that the built-in plans count on among `ranks` ranks. A message may have a chunk
/// for every rank, and the slot must hold an element of each.
pub(crate) fn smallest_slot(ranks: usize) -> usize {
    (ranks.next_power_of_two() * size_of::<u64>()).max(16 << 10)
}

/// One rank's steps in one collective.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    chunks: usize,
    pub(super) steps: Vec<Step>,
    /// The chunks that pass through scratch memory, in ascending order.
    scratch_chunks: Vec<usize>,
    /// How many tiles of one chunk can be in scratch memory at once.
    scratch_window: usize,
    pub(super) longest_lag: usize,
    /// The most chunks in a message of any rank. It sets the length of tiles, so all ranks need the same.
    chunks_per_message: usize,
    pub(super) limits: Limits,
}

/// The restrictions on the calls that may use a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Limits {
    pub out_of_place_only: bool,
    pub exact_operators_only: bool,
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
    /// A plan over `chunks` chunks. A step that only sends what the step before it has just written is merged into
    /// that step, so that the executor makes one pass over the data.
    pub fn new(chunks: usize, steps: impl IntoIterator<Item = Step>) -> Self {
        let mut fused: Vec<Step> = Vec::new();
        for step in steps {
            match fused.last_mut() {
                Some(last) if step.only_forwards(last) => {
                    last.is_multicast |= step.is_multicast;
                    last.sinks.extend(step.sinks);
                }
                _ => fused.push(step),
            }
        }
        drop_unread_scratch(&mut fused);
        // Executors look for a step's local sink in `sinks[0]`, so local sinks go first.
        fused.iter_mut().for_each(|step| {
            step.sinks
                .sort_by_key(|sink| matches!(sink, Place::Peer(_)))
        });

        let in_scratch = || {
            fused
                .iter()
                .filter(|step| step.reads(Place::Scratch) || step.writes(Place::Scratch))
        };
        let mut scratch_chunks: Vec<usize> = in_scratch().flat_map(Step::chunks).copied().collect();
        scratch_chunks.sort_unstable();
        scratch_chunks.dedup();
        let lags = || in_scratch().map(|step| step.lag);
        let scratch_window =
            (lags().max().unwrap_or(0) - lags().min().unwrap_or(0)).saturating_add(1);
        let longest_lag = fused.iter().map(|step| step.lag).max().unwrap_or(0);
        let messages = fused.iter().filter(|step| step.peers().next().is_some());
        let chunks_per_message = messages.map(|step| step.chunks.len()).fold(1, usize::max);
        Self {
            chunks,
            steps: fused,
            scratch_chunks,
            scratch_window,
            longest_lag,
            chunks_per_message,
            limits: Limits::default(),
        }
    }

    /// Declares that the plan needs an output that is separate from its input.
    ///
    /// The checker then lets it read an input chunk after it has written that chunk's output, and a
    /// call in place is refused.
    #[must_use]
    pub fn out_of_place_only(mut self) -> Self {
        self.limits.out_of_place_only = true;
        self
    }

    /// Declares that the plan is only for reductions whose result does not depend on their order: those
    /// of integers, and minimum and maximum.
    ///
    /// The checker then lets ranks reduce a chunk in different orders. A sum or a product of floats is
    /// refused, because the ranks could get different bits, and so is a custom reducer.
    #[must_use]
    pub fn exact_operators_only(mut self) -> Self {
        self.limits.exact_operators_only = true;
        self
    }

    /// Notes that another rank's messages may have up to this many `chunks`.
    pub(crate) fn with_chunks_per_message(mut self, chunks: usize) -> Self {
        self.chunks_per_message = self.chunks_per_message.max(chunks);
        self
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

    /// The most chunks that one message carries. In a [`Proof`](super::Proof) and in a built-in algorithm, the figure
    /// covers the plans of all ranks.
    #[inline]
    pub fn chunks_per_message(&self) -> usize {
        self.chunks_per_message
    }

    /// How many tiles of scratch memory the plan needs.
    #[inline]
    pub(crate) fn scratch_tiles(&self) -> usize {
        self.scratch_chunks.len() * self.scratch_window
    }

    /// How many tiles of one chunk can be in scratch memory at once.
    #[cfg(feature = "cuda")]
    pub(crate) fn scratch_window(&self) -> usize {
        self.scratch_window
    }

    /// The index of the scratch tile that holds this tile of this chunk.
    pub(crate) fn scratch_tile(&self, chunk: usize, tile: usize) -> usize {
        self.scratch_chunks.partition_point(|&c| c < chunk) * self.scratch_window
            + tile % self.scratch_window
    }
}

/// Removes the writes to scratch memory that no step reads once steps are merged.
fn drop_unread_scratch(steps: &mut [Step]) {
    let mut read_later = HashSet::new();
    for step in steps.iter_mut().rev() {
        if step.writes(Place::Scratch) {
            let readers = step
                .chunks
                .iter()
                .filter(|chunk| read_later.remove(*chunk))
                .count();
            // A single operand would travel in another form if it did not pass through scratch memory.
            let keeps_its_form = step.sources.len() > 1;
            if readers == 0 && step.sinks.len() > 1 && keeps_its_form {
                step.sinks.retain(|&sink| sink != Place::Scratch);
            }
        }
        if step.reads(Place::Scratch) {
            read_later.extend(step.chunks.iter().copied());
        }
    }
}
