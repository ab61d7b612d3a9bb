//! Buffers that ranks of one process lend to each other, and the work that one of them enqueues on them.
//!
//! A kernel uses a buffer where it lies if it can. Peer access does not cover pools, so on another GPU
//! those are read and written by peer-to-peer copies.

use super::executor::Executor;
use super::fused_plan::{FusedPlan, Move};
use super::launch::{Arguments, FAN, LAUNCH_BYTES, Operand, Sink};
use super::pass::{Operands, Pass, Sinks, spare_tiles};
use crate::cuda::driver::device::{Device, Function, Reach};
use crate::cuda::driver::stream::Stream;
use crate::plan::job::{Job, Tile};
use crate::types::call::Collective;
use crate::types::element::{FactorValue, Form};
use crate::types::error::Result;

/// One rank's buffers in one call.
#[derive(Default)]
pub(crate) struct Loan {
    /// The call's number, past and signature, if its buffers can be lent.
    pub call: Option<(u64, u32, [u64; 2])>,
    /// The chunk of each move.
    pub chunks: Vec<Tile>,
    /// Whether kernels on other GPUs can use the input, and the output.
    is_open: [bool; 2],
    factor: Option<FactorValue>,
}

impl Loan {
    /// Describes a job, given the `reach` of each address from the other ranks' GPUs.
    pub fn offer(&mut self, job: &Job, route: &FusedPlan, reach: impl Fn(usize) -> Reach) {
        let input = reach(job.input);
        let reaches = [
            input,
            if job.output == job.input {
                input
            } else {
                reach(job.output)
            },
        ];
        (self.is_open, self.factor) = (reaches.map(|reach| reach == Reach::Kernels), job.factor());
        let hides_factor = matches!(self.factor, Some(FactorValue::Device(at)) if reach(at as usize) != Reach::Kernels);
        // Moves run in any order, and in place an all-to-all overwrites one chunk with another.
        let swaps = job.call.collective == Collective::AllToAll && job.input == job.output;
        let can_lend = !(swaps || hides_factor || reaches.contains(&Reach::Unknown));
        self.call = can_lend.then(|| (job.sequence, job.history_hash, job.call.to_words()));

        let whole = job.tiling(usize::MAX);
        self.chunks.clear();
        self.chunks.extend(
            route
                .moves
                .iter()
                .filter_map(|it| job.tile(whole, it.chunk, 0)),
        );
    }
}

/// A rank that enqueues moves.
pub(crate) struct Worker<'w> {
    pub executor: &'w Executor,
    pub job: &'w Job,
    pub fold: Function,
    pub stream: &'w Stream,
    /// Each rank's GPU and loan.
    pub lenders: &'w [(&'w Device, &'w Loan)],
}

/// Where a piece of a chunk is read or written.
#[derive(Clone, Copy)]
struct Spot<'w> {
    device: &'w Device,
    address: u64,
    /// Whether the worker's kernels can use it.
    is_near: bool,
}

impl<'w> Worker<'w> {
    /// Enqueues the route's move number `at`.
    ///
    /// # Safety
    /// The loans are for this job, give the chunk one length, and last until the stream has passed the move.
    /// The executor has been [provided](Executor::provide) for the job.
    pub unsafe fn carry(&self, at: usize, it: &Move) -> Result<()> {
        let (size, len) = (
            self.job.call.format.size(),
            self.lenders[it.sources[0]].1.chunks[at].count,
        );
        let is_near = |ranks: &[usize], side| {
            ranks
                .iter()
                .all(|&rank| self.spot(rank, at, side, 0).is_near)
        };
        let needs_scratch = it.sources.len() > FAN
            || it.sources.len() > 1 && !(is_near(&it.sources, INPUT) && is_near(&it.sinks, OUTPUT));
        let longest = match needs_scratch {
            true => self.executor.slot_bytes / self.job.width(Form::Partial),
            false => LAUNCH_BYTES / size,
        };
        // SAFETY: the caller's promise, and a piece that needs scratch memory fits a slot.
        pieces(len, longest)
            .try_for_each(|(start, count)| unsafe { self.carry_piece(at, it, start, count) })
    }

    /// # Safety
    /// As for [`carry`](Self::carry).
    unsafe fn carry_piece(&self, at: usize, it: &Move, start: usize, count: usize) -> Result<()> {
        let Self {
            executor,
            job,
            stream,
            ..
        } = *self;
        let (size, folds) = (job.call.format.size(), it.sources.len() > 1);
        let spot = |rank, side| self.spot(rank, at, side, start * size);
        let scratch = |tile| Spot {
            device: &executor.device,
            address: executor
                .scratch(job.plan.scratch_tiles() + spare_tiles(self.lenders.len()) + tile),
            is_near: true,
        };
        // SAFETY: each spot holds this piece of the chunk, and no other move touches it.
        let copy = |from: Spot, to: Spot| unsafe {
            from.device
                .copy_to_peer(from.address, (to.device, to.address), count * size, stream)
        };

        let (mut operands, mut result) = (Operands::new(), spot(it.sources[0], INPUT));
        for (tile, &rank) in it.sources.iter().enumerate() {
            let mut source = spot(rank, INPUT);
            if folds && !source.is_near {
                copy(std::mem::replace(&mut source, scratch(tile)), source)?;
            }
            operands.push(Operand {
                factor: self.lenders[rank].1.factor,
                ..Operand::at(source.address)
            });
        }

        // A kernel fills the sinks that it can, and the others get a copy of the result.
        let (source, is_hidden) = (result.address, !folds && !result.is_near);
        let targets = it
            .sinks
            .iter()
            .map(|&rank| spot(rank, OUTPUT))
            .filter(|to| folds || to.address != source);
        let by_kernel = |to: &Spot| to.is_near && !is_hidden;
        let sinks = Sinks::from_iter(
            targets
                .clone()
                .filter(by_kernel)
                .map(|to| Sink::at(to.address)),
        );
        if folds {
            let is_local = |to: &Spot| to.device.ordinal == executor.device.ordinal;
            result = targets
                .clone()
                .find(is_local)
                .expect("a route folds on the GPU of a sink");
        }
        let common = Arguments {
            count: count as u32,
            ..Arguments::default()
        };
        let pass = Pass {
            executor,
            job,
            stream,
            fold: folds.then_some(self.fold),
            form: Form::Complete,
            common,
        };
        // SAFETY: as for `copy`. A sink overlaps an operand only by being equal to it.
        unsafe { pass.enqueue(operands, &sinks) }?;
        targets
            .filter(|to| !by_kernel(to))
            .try_for_each(|to| copy(result, to))
    }

    fn spot(&self, rank: usize, at: usize, side: usize, offset: usize) -> Spot<'w> {
        let (device, loan) = self.lenders[rank];
        let address = ([loan.chunks[at].input, loan.chunks[at].output][side] + offset) as u64;
        Spot {
            device,
            address,
            is_near: loan.is_open[side] || device.ordinal == self.executor.device.ordinal,
        }
    }
}

const INPUT: usize = 0;
const OUTPUT: usize = 1;

/// Cuts `len` elements into pieces: where each starts, and its length.
fn pieces(len: usize, longest: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len)
        .step_by(longest)
        .map(move |start| (start, longest.min(len - start)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Plan;
    use crate::plan::job::Layout;

    const COUNT: usize = (1 << 32) + 1001;

    /// The ranges follow each other without a gap, and a kernel can count each one's bytes.
    fn assert_cover(ranges: impl Iterator<Item = (usize, usize)>, size: usize) {
        let end = ranges.fold(0, |end, (start, count)| {
            assert!(
                start == end && count * size <= LAUNCH_BYTES,
                "{count} elements at {start}"
            );
            start + count
        });
        assert_eq!(end, COUNT);
    }

    #[test]
    fn counts_past_two_to_the_32_are_cut_into_launches_and_tiles() {
        [1, 2, 12]
            .into_iter()
            .for_each(|size| assert_cover(pieces(COUNT, LAUNCH_BYTES / size), size));
        let plan = Plan::new(3, []);
        let job = Job {
            plan: plan.into(),
            layout: Layout::Whole(COUNT),
            ..Job::blank()
        };
        for tiling in [4 << 20, LAUNCH_BYTES].map(|bytes| job.tiling(bytes)) {
            let tiles = (0..3).flat_map(|chunk| (0..tiling.tiles).map(move |tile| (chunk, tile)));
            let tiles = tiles.filter_map(|(chunk, tile)| job.tile(tiling, chunk, tile));
            assert_cover(tiles.map(|tile| (tile.output, tile.count)), 1);
        }
    }
}
