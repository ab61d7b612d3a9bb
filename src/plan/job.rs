//! A job: a plan bound to buffers. This is what the communicator hands to either executor.

use std::sync::Arc;

use crate::plan::definition::{Plan, nothing};
use crate::plan::step::{Place, Source};
use crate::types::call::{Algorithm, Call, CallNumber, Collective, Extent, Memory};
use crate::types::element::{Element, Form, Operator, Reduction};
use crate::types::error::{Error, Result};

#[derive(Clone)]
pub(crate) struct Job {
    pub call: Call,
    pub ordering_queue: OrderingQueue,
    pub number: CallNumber,
    pub plan: Arc<Plan>,
    /// Addresses in the memory that `call` names; 0 for a buffer that this rank does not have.
    pub input: usize,
    pub output: usize,
    pub layout: Layout,
    pub reduction: Option<Reduction>,
}

/// Names a set of jobs that must run one after another, because their messages share a link in the same
/// direction. Jobs of different ordering queues make progress side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum OrderingQueue {
    Send(usize),
    Collective,
    Receive(usize),
    /// A send to oneself, joined with its receive.
    Local,
}

/// Where the chunks lie in the two buffers.
#[derive(Clone, Debug)]
pub(crate) enum Layout {
    /// Both buffers have this many elements, and are cut alike into the plan's chunks.
    Whole(usize),
    /// The input has a part for each rank, and the output is one part.
    Scattered(Parts),
    /// The output has a part for each rank, and the input is one part.
    Gathered(Parts),
    /// Both have a part for each rank.
    Exchanged {
        rank: usize,
        ranks: usize,
        input: Parts,
        output: Parts,
    },
}

/// A part for each rank: consecutive parts of one buffer, or separate buffers.
#[derive(Clone, Debug)]
pub(crate) enum Parts {
    /// Each has this many elements.
    Even(usize),
    /// Where each starts, and then where the last ends.
    Uneven(Box<[usize]>),
    /// Each is a buffer of its own. The job's address for that side is 0, so an offset is an address.
    Separate(Box<[Part]>),
}

/// Where a chunk lies in a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    /// The bytes between the job's address and the chunk.
    pub offset: usize,
    /// Its length in elements.
    pub len: usize,
}

impl Parts {
    /// The part of `rank`, where an element has `size` bytes.
    #[inline]
    pub fn of(&self, rank: usize, size: usize) -> Part {
        match self {
            Self::Even(len) => Part {
                offset: rank * len * size,
                len: *len,
            },
            Self::Uneven(starts) => Part {
                offset: starts[rank] * size,
                len: starts[rank + 1] - starts[rank],
            },
            Self::Separate(parts) => parts[rank],
        }
    }

    #[inline]
    fn longest(&self) -> usize {
        match self {
            Self::Even(len) => *len,
            Self::Uneven(starts) => starts
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .max()
                .unwrap_or(0),
            Self::Separate(parts) => parts.iter().map(|part| part.len).max().unwrap_or(0),
        }
    }
}

/// One tile of one chunk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    /// Its addresses in the input and the output. Each means something only if the plan uses it.
    pub input: usize,
    pub output: usize,
    /// Its length in elements.
    pub count: usize,
    /// The length of the whole chunk.
    pub chunk_len: usize,
}

/// How a job's chunks are cut into tiles.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tiling {
    /// The elements in the longest chunk.
    pub longest: usize,
    /// The elements in a full tile.
    pub len: usize,
    /// The tiles in the longest chunk.
    pub tiles: usize,
}

impl Job {
    /// A job with nothing to do, to be filled in.
    #[inline(always)]
    pub fn blank() -> Self {
        let call = Call {
            collective: Collective::Barrier,
            extent: Extent::Count(0),
            format: u8::FORMAT,
            operator: None,
            root: 0,
            algorithm: Algorithm::Direct,
            memory: Memory::Host,
            within: None,
        };
        Self {
            call,
            ordering_queue: OrderingQueue::Collective,
            number: CallNumber::default(),
            plan: nothing(),
            input: 0,
            output: 0,
            layout: Layout::Whole(0),
            reduction: None,
        }
    }

    /// Whether a step with these sources and a result in this form passes its operand's bytes on, with no
    /// arithmetic or conversion between.
    #[inline(always)]
    pub fn copies(&self, sources: &[Source], result: Form) -> bool {
        match (sources, self.call.operator) {
            (_, None) => true,
            ([only], Some(operator)) => {
                only.form == result && (operator, only.place) != (Operator::PreMulSum, Place::Input)
            }
            _ => false,
        }
    }

    /// The bytes per element of a value in `form`, in a slot or in scratch memory.
    #[inline]
    pub fn width(&self, form: Form) -> usize {
        self.reduction
            .as_ref()
            .map_or(self.call.format.size(), |reduction| {
                reduction.width(self.call.format, form)
            })
    }

    /// What this rank's input is to be multiplied by.
    #[cfg(feature = "cuda")]
    pub fn factor(&self) -> Option<crate::types::element::FactorValue> {
        if let Some(Reduction::PreMulSum(factor)) = &self.reduction {
            Some(factor.value())
        } else {
            None
        }
    }

    /// Refuses a plan whose messages cannot be cut short enough for a slot of `slot_bytes`.
    #[inline]
    pub fn check_fits(&self, slot_bytes: usize) -> Result<()> {
        let chunks = self.plan.chunks_per_message();
        let width = self.width(Form::Partial);
        if chunks * width <= slot_bytes {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{}: a message of the {} plan carries {chunks} chunks, and a slot of {slot_bytes} bytes cannot \
             hold an element of {width} bytes from each; use another algorithm",
            self.call.collective, self.call.algorithm
        )))
    }

    /// The tiling in which every message fits `slot_bytes`, in any form, provided that `check_fits` succeeds. Both
    /// ends of a queue must give the same `slot_bytes`.
    #[inline(always)]
    pub fn tiling(&self, slot_bytes: usize) -> Tiling {
        let longest = match &self.layout {
            Layout::Whole(count) if self.plan.chunks() == 1 => *count,
            // Rounding up keeps every chunk as well aligned as the buffer.
            Layout::Whole(count) => count.div_ceil(self.plan.chunks()).next_multiple_of(16),
            Layout::Scattered(parts) | Layout::Gathered(parts) => parts.longest(),
            Layout::Exchanged { input, output, .. } => input.longest().max(output.longest()),
        };
        let width = self.width(Form::Partial) * self.plan.chunks_per_message();
        if longest * width <= slot_bytes {
            return Tiling {
                longest,
                len: longest,
                tiles: 1,
            };
        }
        let len = match slot_bytes / width {
            // Rounding down keeps every tile as well aligned as its chunk.
            len @ 16.. if self.plan.chunks_per_message() > 1 => len / 16 * 16,
            len => len.max(1),
        };
        Tiling {
            longest,
            len,
            tiles: longest.div_ceil(len),
        }
    }

    /// An estimate of the larger buffer's size in bytes, in a world of `ranks`.
    #[inline]
    pub fn bytes(&self, tiling: Tiling, ranks: usize) -> usize {
        tiling.longest * self.plan.chunks().min(ranks) * self.call.format.size()
    }

    /// A tile of a chunk, or `None` past its end. An empty chunk has one empty tile, so that its sender and receiver
    /// still compare their calls.
    #[inline(always)]
    pub fn tile(&self, tiling: Tiling, chunk: usize, tile: usize) -> Option<Tile> {
        let size = self.call.format.size();
        let (input, output, chunk_len) = match &self.layout {
            Layout::Whole(count) => {
                let start = (chunk * tiling.longest).min(*count);
                (
                    start * size,
                    start * size,
                    tiling.longest.min(count - start),
                )
            }
            Layout::Scattered(parts) => {
                let part = parts.of(chunk, size);
                (part.offset, 0, part.len)
            }
            Layout::Gathered(parts) => {
                let part = parts.of(chunk, size);
                (0, part.offset, part.len)
            }
            Layout::Exchanged {
                rank,
                ranks,
                input,
                output,
            } => {
                let from = chunk / ranks;
                let to = chunk % ranks;
                let sent = input.of(to, size);
                let received = output.of(from, size);
                (
                    sent.offset,
                    received.offset,
                    if from == *rank {
                        sent.len
                    } else {
                        received.len
                    },
                )
            }
        };
        let done = tile * tiling.len;
        (tile == 0 || done < chunk_len).then(|| Tile {
            input: self.input + input + done * size,
            output: self.output + output + done * size,
            count: tiling.len.min(chunk_len - done),
            chunk_len,
        })
    }

    /// What a message of several `chunks` holds of this tile, or `None` past the end of all of them.
    ///
    /// The result has the first piece's addresses and the elements of all pieces. In place of a chunk's
    /// length it has a digest of their lengths, for [`signature`](Self::signature).
    pub fn joined_tile(&self, tiling: Tiling, chunks: &[usize], tile: usize) -> Option<Tile> {
        let pieces = chunks
            .iter()
            .filter_map(|&chunk| self.tile(tiling, chunk, tile));
        pieces.reduce(|joined, piece| Tile {
            count: joined.count + piece.count,
            chunk_len: joined
                .chunk_len
                .wrapping_mul(0x9e37_79b1)
                .wrapping_add(piece.chunk_len),
            ..joined
        })
    }

    /// The signature that the messages of a chunk carry, given the call's own `words`. If only a chunk's sender and
    /// receiver may know its length, the signature also covers that length.
    #[inline]
    pub fn signature(&self, words: [u64; 2], tile: Tile) -> [u64; 2] {
        match self.call.extent {
            Extent::Pairwise | Extent::Plans(_) | Extent::TaggedDigest(_) => {
                [words[0], words[1] ^ tile.chunk_len as u64]
            }
            _ => words,
        }
    }
}
