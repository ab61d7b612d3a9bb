//! The buffers that ranks offer each other, and the work that a rank enqueues on them.
//!
//! A kernel reads and writes other ranks' buffers in place if peer access covers them. By default peer access does
//! not cover CUDA's memory pools, so a worker on another GPU uses peer-to-peer copies for those buffers.

use smallvec::{SmallVec, smallvec};

use super::fused_plan::{FusedPlan, Move};
use crate::cuda::driver::device::{Device, Function, Reach};
use crate::cuda::driver::stream::Stream;
use crate::cuda::exec::launch::Launcher;
use crate::cuda::exec::program::{ChunkLocation, Entry, Program, Striping, reduction_record};
use crate::cuda::exec::steps::{INPUT, KernelStep, OUTPUT, Steps};
use crate::cuda::exec::task::{Task, slot_striping};
use crate::cuda::layout::{self, MAX_FAN, Operand};
use crate::cuda::resources::GrowingBuffer;
use crate::plan::Form;
use crate::types::call::Collective;
use crate::types::element::FactorValue;
use crate::types::error::Result;

/// What all ranks' calls must have in common.
#[derive(Clone, Copy, PartialEq)]
struct CallIdentity {
    number: u64,
    history_hash: u32,
    signature: [u64; 2],
}

/// Where one move's chunk lies in one rank's input and output.
struct OfferedChunk {
    len: usize,
    addresses: [u64; 2],
    /// Whether kernels on other GPUs can use each.
    is_peer_accessible: [bool; 2],
}

/// One rank's buffers in one call.
#[derive(Default)]
pub(super) struct Offer {
    /// `None` if the buffers cannot be used directly.
    call: Option<CallIdentity>,
    chunks: Vec<OfferedChunk>,
    factor: Option<FactorValue>,
}

impl Offer {
    /// Describes the task of participant `own`, given the `reach` of each address from the others' GPUs.
    pub fn describe(
        &mut self,
        task: &Task,
        plan: &FusedPlan,
        own: usize,
        reach: impl Fn(usize) -> Reach,
    ) {
        let job = &task.job;
        // If `job.input` or `job.output` is 0, that buffer is absent, or each chunk has a separate buffer.
        let input = (job.input != 0).then(|| reach(job.input));
        let output = if job.output == job.input {
            input
        } else {
            (job.output != 0).then(|| reach(job.output))
        };
        let mut is_foreign = false;
        self.chunks.clear();
        for it in &plan.moves {
            let whole = task.chunk(it.chunk);
            let mut is_peer_accessible = |buffer: Option<Reach>, ranks: &[usize], address| {
                let is_used = whole.count > 0 && ranks.contains(&own);
                let found = buffer.unwrap_or_else(|| {
                    if is_used {
                        reach(address)
                    } else {
                        Reach::Kernels
                    }
                });
                is_foreign |= is_used && found == Reach::Unknown;
                found == Reach::Kernels
            };
            self.chunks.push(OfferedChunk {
                len: whole.count,
                addresses: [whole.input as u64, whole.output as u64],
                is_peer_accessible: [
                    is_peer_accessible(input, &it.sources, whole.input),
                    is_peer_accessible(output, &it.sinks, whole.output),
                ],
            });
        }
        self.factor = job.factor();
        let has_unreachable_factor = matches!(self.factor, Some(FactorValue::Device(at)) if reach(at as usize) != Reach::Kernels);
        // Moves run in any order, and an all-to-all in place overwrites one chunk with another.
        let swaps =
            job.call.collective == Collective::AllToAll && task.footprint().overwrites_its_input();
        let identity = CallIdentity {
            number: job.number.sequence,
            history_hash: job.number.history_hash,
            signature: job.call.to_words(),
        };
        self.call = (!swaps && !has_unreachable_factor && !is_foreign).then_some(identity);
    }

    pub fn is_usable(&self) -> bool {
        self.call.is_some()
    }

    /// Whether all ranks offer their buffers to the same call, and give each chunk the same length.
    pub fn agree(offers: &[&Self], plan: &FusedPlan) -> bool {
        let has_one_length = |(at, it): (usize, &Move)| {
            let len = |&rank: &usize| offers[rank].chunks[at].len;
            it.sources
                .iter()
                .chain(&it.sinks)
                .all(|rank| len(rank) == len(&it.sources[0]))
        };
        offers
            .iter()
            .all(|offer| offer.is_usable() && offer.call == offers[0].call)
            && plan.moves.iter().enumerate().all(has_one_length)
    }
}

/// A rank that enqueues moves.
pub(super) struct Worker<'w> {
    pub launcher: &'w mut Launcher,
    pub staging: &'w mut GrowingBuffer,
    pub task: &'w Task,
    pub kernel: Function,
    pub stream: &'w Stream,
    /// Each participant's GPU and offer.
    pub devices: &'w [&'w Device],
    pub offers: &'w [&'w Offer],
}

/// Where a chunk, or a portion of it, is read or written.
#[derive(Clone, Copy)]
struct Location<'w> {
    device: &'w Device,
    address: u64,
    /// Whether the worker's kernels can use it.
    is_reachable: bool,
    factor: Option<FactorValue>,
}

/// A move bound to buffers.
struct BoundMove<'w> {
    len: usize,
    sources: SmallVec<[Location<'w>; MAX_FAN]>,
    sinks: SmallVec<[Location<'w>; MAX_FAN]>,
}

impl<'w> Worker<'w> {
    /// Enqueues the moves of participant `own`. Those whose sources a kernel can reach share one launch.
    ///
    /// # Safety
    /// As for [`Launcher::launch`]. The offers agree, and their buffers stay valid until the stream has passed
    /// the moves.
    pub unsafe fn enqueue(&mut self, plan: &FusedPlan, own: usize) -> Result<()> {
        let mut program = Program::new();
        let mut launched = Vec::new();
        for (at, it) in plan
            .moves
            .iter()
            .enumerate()
            .filter(|(_, it)| it.worker == own)
        {
            let bound = self.bind(at, it, self.devices[own]);
            if bound.sources.len() > 1 && bound.sources.iter().any(|source| !source.is_reachable) {
                // SAFETY: the caller's promise.
                unsafe { self.reduce_through_staging(&bound, self.devices[own]) }?;
            } else {
                self.add(&mut program, &bound)?;
                launched.push(bound);
            }
        }
        // SAFETY: the caller's promise. No move touches another's chunk.
        unsafe {
            self.launcher
                .launch(self.kernel, program, self.stream, false)?;
            launched
                .iter()
                .try_for_each(|bound| self.copy_to_remaining_sinks(bound, self.devices[own]))
        }
    }

    fn bind(&self, at: usize, it: &Move, own: &Device) -> BoundMove<'w> {
        let locate = |rank: usize, side: usize| {
            let offer = self.offers[rank];
            Location {
                device: self.devices[rank],
                address: offer.chunks[at].addresses[side],
                is_reachable: offer.chunks[at].is_peer_accessible[side]
                    || self.devices[rank].ordinal == own.ordinal,
                factor: offer.factor,
            }
        };
        let sources =
            SmallVec::<[_; MAX_FAN]>::from_iter(it.sources.iter().map(|&rank| locate(rank, INPUT)));
        let is_there_already =
            |sink: &Location| matches!(&sources[..], [only] if only.address == sink.address);
        let sinks = it
            .sinks
            .iter()
            .map(|&rank| locate(rank, OUTPUT))
            .filter(|sink| !is_there_already(sink))
            .collect();
        BoundMove {
            len: self.offers[it.sources[0]].chunks[at].len,
            sources,
            sinks,
        }
    }

    /// Adds the part of a move that a kernel can do. All sources of a reduction must be reachable.
    fn add(&mut self, program: &mut Program, bound: &BoundMove) -> Result<()> {
        let BoundMove { len, sources, .. } = bound;
        let sinks = || bound.sinks.iter().filter(|sink| sink.is_reachable);
        if *len == 0 || !sources[0].is_reachable || sinks().next().is_none() {
            return Ok(());
        }
        let job = &self.task.job;
        let steps = Steps::new([KernelStep {
            sources: sources
                .iter()
                .enumerate()
                .map(|(at, source)| Operand::buffer(at, source.factor.is_some()))
                .collect(),
            sinks: (0..sinks().count())
                .map(|at| Operand::buffer(sources.len() + at, false))
                .collect(),
            chunks: smallvec![0],
            lag: 0,
            form: Form::Complete,
            copies: sources.len() == 1,
        }]);
        let resources = &self.launcher.resources;
        let striping = match steps.intermediate_tiles {
            0 => Striping::local(resources.device.multiprocessors, job.width(Form::Complete)),
            _ => slot_striping(job, &resources.links),
        };
        let scratch_tile_bytes = striping.scratch_tile_bytes(job, *len);
        self.launcher
            .reserve_scratch(steps.intermediate_tiles * scratch_tile_bytes)?;
        let record = layout::Job {
            scratch_tile_bytes: scratch_tile_bytes as u32,
            ..reduction_record(job, self.task.arithmetic, self.devices.len())
        };
        let factors = &Vec::from_iter(sources.iter().filter_map(|source| source.factor));
        program.add(
            Entry {
                record,
                steps: &steps,
                striping,
                factors,
                only_turn: None,
            },
            |_| ChunkLocation {
                len: *len,
                scratch: 0,
                addresses: sources
                    .iter()
                    .chain(sinks())
                    .map(|location| location.address)
                    .collect(),
            },
        );
        Ok(())
    }

    /// Gives a copy of the result to each sink that the kernel did not write.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the move's kernel has been enqueued.
    unsafe fn copy_to_remaining_sinks(&self, bound: &BoundMove, own: &Device) -> Result<()> {
        let result = match &bound.sources[..] {
            [only] => only,
            _ => bound
                .sinks
                .iter()
                .find(|sink| sink.device.ordinal == own.ordinal)
                .expect("a reduction's worker has a sink"),
        };
        let mut remaining = bound
            .sinks
            .iter()
            .filter(|sink| !sink.is_reachable || !result.is_reachable);
        // SAFETY: the caller's promise.
        remaining.try_for_each(|sink| unsafe { self.copy(result, sink, bound.len) })
    }

    /// Reduces a chunk portion by portion, copying the sources that are out of reach to this GPU first.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn reduce_through_staging(
        &mut self,
        bound: &BoundMove<'w>,
        own: &'w Device,
    ) -> Result<()> {
        let size = self.task.job.call.format.size();
        let geometry = self.launcher.resources.links.geometry;
        let portion_bytes = (geometry.stripes() * geometry.slot_bytes())
            .min(bound.len * size)
            .next_multiple_of(16);
        let staging = self.staging.reserve(
            &self.launcher.resources,
            bound.sources.len() * portion_bytes,
        )?;
        for start in (0..bound.len).step_by((portion_bytes / size).max(1)) {
            let advance = |location: &Location<'w>| Location {
                address: location.address + (start * size) as u64,
                ..*location
            };
            let mut portion = BoundMove {
                len: (portion_bytes / size).min(bound.len - start),
                sources: bound.sources.iter().map(advance).collect(),
                sinks: bound.sinks.iter().map(advance).collect(),
            };
            for (at, source) in portion
                .sources
                .iter_mut()
                .enumerate()
                .filter(|(_, source)| !source.is_reachable)
            {
                let copy = Location {
                    device: own,
                    address: staging + (at * portion_bytes) as u64,
                    is_reachable: true,
                    ..*source
                };
                // SAFETY: the caller's promise. The previous portion's kernel is ahead in the stream.
                unsafe { self.copy(source, &copy, portion.len) }?;
                *source = copy;
            }
            let mut program = Program::new();
            self.add(&mut program, &portion)?;
            // SAFETY: the caller's promise.
            unsafe {
                self.launcher
                    .launch(self.kernel, program, self.stream, false)?;
                self.copy_to_remaining_sinks(&portion, own)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// When the stream gets there, both locations hold `len` elements, and nothing else uses `to`.
    unsafe fn copy(&self, from: &Location, to: &Location, len: usize) -> Result<()> {
        let bytes = len * self.task.job.call.format.size();
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            from.device
                .copy_to_peer(from.address, (to.device, to.address), bytes, self.stream)
        }
    }
}
