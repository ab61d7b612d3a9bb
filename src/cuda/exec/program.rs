//! A program: the jobs of one launch, in the records that build.rs declares.
//!
//! Up to about 4 KiB, it travels in the kernel's argument. It then needs no memory of its own, a graph keeps its
//! own copy, and the kernel finds its steps without a load from device memory. A longer program, or one in which
//! blocks wait for each other, is first uploaded to device memory.

use std::mem::offset_of;
use std::ops::Range;

use smallvec::SmallVec;

use super::steps::{FORMS, Steps, append};
use crate::cuda::layout::{self, AWAITS_ALL_BLOCKS, MAX_THREADS, OrderingQueue};
use crate::plan::Form;
use crate::plan::job::Job;
use crate::types::element::{FactorValue, Operator};

/// How chunks are cut into tiles, which are dealt out to the stripes in turn. A chunk's tiles follow from its
/// own length alone, since only a message's sender and receiver are sure to know that length.
#[derive(Clone, Copy)]
pub(super) struct Striping {
    pub stripes: usize,
    /// The bounds of a tile's length, in elements.
    min_tile_len: usize,
    max_tile_len: usize,
}

impl Striping {
    /// Tiles between these sizes, for values of `width` bytes.
    pub fn new(stripes: usize, shortest_bytes: usize, longest_bytes: usize, width: usize) -> Self {
        // A multiple of 16 elements keeps every tile as well aligned as its chunk.
        let elements = |bytes: usize| match bytes / width {
            len @ 16.. => len / 16 * 16,
            len => len.max(1),
        };
        Self {
            stripes,
            min_tile_len: elements(shortest_bytes),
            max_tile_len: elements(longest_bytes),
        }
    }

    /// For work that needs neither queues nor scratch memory, and so can fill the GPU. A kernel counts the bytes
    /// of a tile in 32 bits.
    pub fn local(multiprocessors: usize, width: usize) -> Self {
        Self::new(multiprocessors, 16 << 10, 1 << 30, width)
    }

    pub fn tile_len(self, chunk_len: usize) -> usize {
        chunk_len
            .div_ceil(self.stripes)
            .next_multiple_of(16)
            .max(self.min_tile_len)
            .min(self.max_tile_len)
    }

    /// The tiles of a chunk, in all stripes together. An empty chunk has one.
    pub fn tiles(self, chunk_len: usize) -> usize {
        chunk_len.div_ceil(self.tile_len(chunk_len)).max(1)
    }

    /// The bytes that a tile of scratch memory needs for chunks of up to `longest` elements.
    pub fn scratch_tile_bytes(self, job: &Job, longest: usize) -> usize {
        (self.tile_len(longest) * job.width(Form::Partial)).next_multiple_of(16)
    }
}

/// Where one chunk lies.
pub(super) struct ChunkLocation {
    pub len: usize,
    /// Its first tile of scratch memory.
    pub scratch: usize,
    /// What `Operand::buffer` indexes.
    pub addresses: SmallVec<[u64; 2]>,
}

/// One job of a program.
pub(super) struct Entry<'a> {
    /// The fields of the record that describe the call. `Program::add` fills in the offsets and the turns.
    pub record: layout::Job,
    pub steps: &'a Steps,
    pub striping: Striping,
    /// The factor of each address, in a pre-multiplied sum.
    pub factors: &'a [FactorValue],
    /// The one turn to run, if not all.
    pub only_turn: Option<usize>,
}

/// The fields of a job's record that say how its values are reduced, among `ranks`.
pub(super) fn reduction_record(job: &Job, arithmetic: usize, ranks: usize) -> layout::Job {
    layout::Job {
        widths: FORMS.map(|form| job.width(form) as u16),
        divisor: if job.call.operator == Some(Operator::Mean) {
            ranks as u32
        } else {
            0
        },
        arithmetic: arithmetic as u16,
        ..bytemuck::Zeroable::zeroed()
    }
}

pub(super) struct Program {
    words: Vec<u64>,
    /// Each ordering queue's first job, and the most stripes of its jobs.
    ordering_queues: SmallVec<[(u32, usize); 4]>,
    /// The offset of the last job, unless the next begins an ordering queue.
    last_job: Option<u32>,
    /// Where the steps of the latest jobs are, for others to share.
    recent_steps: SmallVec<[Range<usize>; 4]>,
    most_stripes: usize,
    threads: usize,
    /// Whether the next job must wait for all blocks, and whether any does.
    awaits_all_blocks: bool,
    has_counters: bool,
    pub uses_queues: bool,
}

/// A program that is ready to launch.
pub(super) struct Finished {
    pub words: Vec<u64>,
    pub ordering_queues: u32,
    pub ordering_queue_count: usize,
    /// Whether the kernel writes to it. It must then be copied to device memory for each launch.
    pub has_counters: bool,
    pub blocks: usize,
    pub threads: usize,
}

impl Program {
    pub fn new() -> Self {
        let mut words = Vec::with_capacity(layout::PROGRAM_WORDS);
        words.push(0); // Offset 0 stands for no job.
        Self {
            words,
            ordering_queues: SmallVec::new(),
            last_job: None,
            recent_steps: SmallVec::new(),
            most_stripes: 0,
            threads: 32,
            awaits_all_blocks: false,
            has_counters: false,
            uses_queues: false,
        }
    }

    /// Makes the jobs that follow progress beside the earlier ones, and not after them.
    pub fn begin_ordering_queue(&mut self) {
        self.last_job = None;
    }

    /// Keeps every block from the next job until all blocks have finished the ordering queue's earlier jobs.
    pub fn await_all_blocks(&mut self) {
        self.awaits_all_blocks = true;
    }

    /// Adds a job. `locate` is asked about each chunk of its steps.
    pub fn add(&mut self, entry: Entry, locate: impl Fn(usize) -> ChunkLocation) {
        let Entry {
            mut record,
            steps,
            striping,
            ..
        } = entry;
        if steps.steps.is_empty() {
            return;
        }
        record.steps = self.add_steps(steps);
        record.step_count = steps.steps.len() as u32;
        let factor = |factor: &FactorValue| match *factor {
            FactorValue::Host(value) => layout::Factor {
                value,
                is_address: 0,
            },
            FactorValue::Device(value) => layout::Factor {
                value,
                is_address: 1,
            },
        };
        record.factors = append(
            &mut self.words,
            &Vec::from_iter(entry.factors.iter().map(factor)),
        );

        record.chunks = 8 * self.words.len() as u32;
        let mut tiles = 0;
        let mut longest_tile = 0;
        for &chunk in &steps.chunks {
            let ChunkLocation {
                len,
                scratch,
                addresses,
            } = locate(chunk);
            let tile_len = striping.tile_len(len);
            append(
                &mut self.words,
                &[layout::Chunk {
                    len: len as u64,
                    tile_len: tile_len as u32,
                    scratch: scratch as u32,
                }],
            );
            self.words.extend_from_slice(&addresses);
            record.chunk_stride = (size_of::<layout::Chunk>() + size_of_val(&addresses[..])) as u32;
            tiles = tiles.max(striping.tiles(len));
            longest_tile = longest_tile.max(tile_len.min(len));
        }
        let stripes = tiles.min(striping.stripes);
        let turns = entry
            .only_turn
            .map_or(0..tiles.div_ceil(stripes) + steps.longest_lag, |turn| {
                turn..turn + 1
            });
        record.stripes = stripes as u32;
        record.first_turn = turns.start as u32;
        record.end_turn = turns.end as u32;
        self.append_job(record, stripes);

        // A thread for every 16 bytes that a step reads.
        let reads = longest_tile * usize::from(record.widths[0]) * steps.most_reads / 16;
        self.threads = self
            .threads
            .max(reads.min(MAX_THREADS).next_multiple_of(32));
        self.most_stripes = self.most_stripes.max(striping.stripes);
        self.uses_queues |= steps.uses_queues;
    }

    fn add_steps(&mut self, steps: &Steps) -> u32 {
        if let Some(known) = self
            .recent_steps
            .iter()
            .find(|&range| self.words[range.clone()] == steps.words)
        {
            return 8 * known.start as u32;
        }
        if self.recent_steps.len() == self.recent_steps.inline_size() {
            self.recent_steps.remove(0);
        }
        self.recent_steps
            .push(self.words.len()..self.words.len() + steps.words.len());
        append(&mut self.words, &steps.words)
    }

    /// Appends a job's record to the current ordering queue.
    fn append_job(&mut self, mut record: layout::Job, stripes: usize) {
        if std::mem::take(&mut self.awaits_all_blocks) && self.last_job.is_some() {
            record.flags |= AWAITS_ALL_BLOCKS as u16;
            self.has_counters = true;
        }
        let offset = append(&mut self.words, &[record]);
        match (
            self.last_job.replace(offset),
            self.ordering_queues.last_mut(),
        ) {
            (Some(previous), Some((_, most))) => {
                let next = (previous as usize + offset_of!(layout::Job, next)) / 4;
                bytemuck::cast_slice_mut::<_, u32>(&mut self.words)[next] = offset;
                *most = stripes.max(*most);
            }
            _ => self.ordering_queues.push((offset, stripes)),
        }
    }

    /// Gives the ordering queues different blocks as far as there are enough. `None` if there is nothing to run.
    pub fn finish(mut self) -> Option<Finished> {
        let wanted: usize = self
            .ordering_queues
            .iter()
            .map(|(_, stripes)| stripes)
            .sum();
        let blocks = Some(wanted.min(self.most_stripes)).filter(|&blocks| blocks > 0)?;
        let mut taken = 0;
        let records = self.ordering_queues.iter().map(|&(first_job, stripes)| {
            let first_block = (taken % blocks) as u32;
            taken += stripes;
            OrderingQueue {
                first_job,
                first_block,
            }
        });
        let records = SmallVec::<[_; 4]>::from_iter(records);
        Some(Finished {
            ordering_queues: append(&mut self.words, &records),
            ordering_queue_count: records.len(),
            words: self.words,
            has_counters: self.has_counters,
            blocks,
            threads: self.threads,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_past_two_to_the_32_are_cut_into_tiles_that_a_kernel_can_count() {
        let count = (1_usize << 32) + 1001;
        for width in [1, 2, 12, 4096] {
            for striping in [
                Striping::local(1, width),
                Striping::local(132, width),
                Striping::new(32, 4096, 16 << 10, width),
            ] {
                let len = striping.tile_len(count);
                let tiles = striping.tiles(count);
                assert!(
                    len * width <= 1 << 30 && (tiles - 1) * len < count && count <= tiles * len
                );
                assert!(u32::try_from(tiles.div_ceil(striping.stripes)).is_ok());
            }
        }
    }
}
