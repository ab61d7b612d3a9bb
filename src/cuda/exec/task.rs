//! A task: a job with all that the kernel needs to run it.

use std::ops::Range;
use std::sync::Arc;

use smallvec::smallvec;

use super::program::{ChunkLocation, Entry, Program, Striping, reduction_record};
use super::steps::{INPUT, OUTPUT, Steps};
use crate::cuda::layout::{self, COUNTS_REPLAY, LENGTH_IN_SIGNATURE};
use crate::cuda::transport::link::Links;
use crate::plan::Form;
use crate::plan::job::{Job, OrderingQueue, Tile, Tiling};
use crate::transport::Header;
use crate::types::call::{Algorithm, Collective};

pub(super) struct Task {
    /// `job.number` counts the calls on the job's own ordering queue.
    pub job: Job,
    pub steps: Arc<Steps>,
    pub striping: Striping,
    /// Which of the kernel's arithmetics reduces it.
    pub arithmetic: usize,
    pub is_captured: bool,
    ranks: usize,
    /// A tiling in which each chunk is a single tile. It gives a chunk's address and length.
    whole: Tiling,
}

/// The index of an ordering queue, below [`ordering_queue_count`].
pub(super) fn ordering_queue_index(ordering_queue: OrderingQueue) -> usize {
    match ordering_queue {
        OrderingQueue::Collective => 0,
        OrderingQueue::Local => 1,
        OrderingQueue::Send(peer) => 2 + 2 * peer,
        OrderingQueue::Receive(peer) => 3 + 2 * peer,
    }
}

pub(super) fn ordering_queue_count(ranks: usize) -> usize {
    2 + 2 * ranks
}

/// The bytes of the widest value that any rank sends in this call. All ranks must get the same answer, so it
/// follows from the algorithm and not from this rank's plan.
fn message_width(job: &Job) -> usize {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let sends_no_partial_sum = matches!(job.call.algorithm, Algorithm::Direct | Algorithm::OneShot)
        && matches!(job.call.collective, AllReduce | ReduceScatter | Reduce);
    job.width(if sends_no_partial_sum {
        Form::Term
    } else {
        Form::Partial
    })
}

/// The striping of a job whose tiles must fit slots, or scratch memory.
pub(super) fn slot_striping(job: &Job, links: &Links) -> Striping {
    let width = message_width(job) * job.plan.chunks_per_message();
    Striping::new(
        links.geometry.stripes(),
        links.shortest_tile(),
        links.geometry.slot_bytes(),
        width,
    )
}

impl Task {
    pub fn new(job: Job, steps: Arc<Steps>, links: &Links, multiprocessors: usize) -> Self {
        let ranks = links.by_peer.len();
        let striping = match ranks == 1 && job.plan.scratch_tiles() == 0 {
            true => Striping::local(multiprocessors, job.width(Form::Partial)),
            false => slot_striping(&job, links),
        };
        Self {
            whole: job.tiling(usize::MAX),
            job,
            steps,
            striping,
            arithmetic: 0,
            is_captured: false,
            ranks,
        }
    }

    pub fn channel(&self) -> usize {
        usize::from(self.job.ordering_queue != OrderingQueue::Collective)
    }

    /// The whole of a chunk.
    pub fn chunk(&self, chunk: usize) -> Tile {
        self.job
            .tile(self.whole, chunk, 0)
            .expect("every chunk has a first tile")
    }

    /// The number of a chunk's tiles in the first stripe. No other stripe has more.
    pub fn tiles_per_stripe(&self, chunk: usize) -> usize {
        self.striping
            .tiles(self.chunk(chunk).count)
            .div_ceil(self.striping.stripes)
    }

    /// The scratch memory that each stripe needs.
    pub fn scratch_bytes(&self) -> usize {
        (self.job.plan.scratch_tiles() + self.steps.intermediate_tiles) * self.scratch_tile_bytes()
    }

    fn scratch_tile_bytes(&self) -> usize {
        self.striping
            .scratch_tile_bytes(&self.job, self.whole.longest)
    }

    /// Adds the whole task to a program.
    pub fn add_to(&self, program: &mut Program) {
        self.add_part_to(program, &self.steps, None, true);
    }

    /// Adds some of the task's steps, for all turns or for one. If the call is captured, the launch that `is_last`
    /// counts the call's replays.
    pub fn add_part_to(
        &self,
        program: &mut Program,
        steps: &Steps,
        only_turn: Option<usize>,
        is_last: bool,
    ) {
        let job = &self.job;
        let words = job.call.to_words();
        let sample = Tile {
            input: 0,
            output: 0,
            count: 0,
            chunk_len: 1,
        };
        let has_length_in_signature = job.signature(words, sample) != words;
        let counts_replay = self.is_captured && is_last && self.steps.uses_queues;
        let header = Header::new(job.number, 0, 0, words);
        let record = layout::Job {
            number: job.number.sequence,
            signature: words,
            sequence: header.sequence,
            position: header.position,
            scratch_tile_bytes: self.scratch_tile_bytes() as u32,
            scratch_window: job.plan.scratch_window() as u32,
            first_intermediate: job.plan.scratch_tiles() as u32,
            replay_index: ordering_queue_index(job.ordering_queue) as u32,
            channel: self.channel() as u16,
            flags: (usize::from(has_length_in_signature) * LENGTH_IN_SIGNATURE
                + usize::from(counts_replay) * COUNTS_REPLAY) as u16,
            ..reduction_record(job, self.arithmetic, self.ranks)
        };
        let factor = job.factor();
        let entry = Entry {
            record,
            steps,
            striping: self.striping,
            factors: factor.as_slice(),
            only_turn,
        };
        program.add(entry, |chunk| {
            let whole = self.chunk(chunk);
            ChunkLocation {
                len: whole.count,
                scratch: job.plan.scratch_tile(chunk, 0),
                addresses: smallvec![whole.input as u64, whole.output as u64],
            }
        });
    }

    /// The memory that it reads and writes.
    pub fn footprint(&self) -> Footprint {
        let mut footprint = Footprint::default();
        for step in &self.steps.steps {
            for buffer in step
                .sources
                .iter()
                .chain(&step.sinks)
                .filter_map(|operand| operand.buffer_index())
            {
                for whole in step.chunks.iter().map(|&chunk| self.chunk(chunk)) {
                    let bytes = whole.count * self.job.call.format.size();
                    match buffer {
                        INPUT => footprint.reads.push(whole.input..whole.input + bytes),
                        OUTPUT => footprint.writes.push(whole.output..whole.output + bytes),
                        _ => unreachable!("a plan has two buffers"),
                    }
                }
            }
        }
        merge(&mut footprint.reads);
        merge(&mut footprint.writes);
        footprint
    }
}

/// Ranges of addresses.
#[derive(Default)]
pub(super) struct Footprint {
    pub reads: Vec<Range<usize>>,
    pub writes: Vec<Range<usize>>,
}

impl Footprint {
    pub fn overwrites_its_input(&self) -> bool {
        overlap(&self.reads, &self.writes)
    }

    /// Whether either writes what the other uses.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        overlap(&self.writes, &other.writes)
            || overlap(&self.writes, &other.reads)
            || overlap(&self.reads, &other.writes)
    }
}

pub(super) fn overlap(left: &[Range<usize>], right: &[Range<usize>]) -> bool {
    left.iter().any(|left| {
        right
            .iter()
            .any(|right| left.start < right.end && right.start < left.end)
    })
}

/// Drops empty ranges, and joins those that touch.
fn merge(ranges: &mut Vec<Range<usize>>) {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
}
