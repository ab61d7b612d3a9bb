//! The phase of a step that touches the data: it reduces or copies them, alone or with helper threads.

use smallvec::SmallVec;

use super::on_tile::{Destinations, StepOnTile, StepShape};
use crate::host::reduce::{self, Operand};
use crate::transport::thread_pool::ThreadPool;

impl StepOnTile<'_> {
    /// Reduces or copies `count` elements, with the thread pool's help if the run has one.
    ///
    /// # Safety
    /// As for [`HostReducer::reduce`](reduce::HostReducer::reduce), and a target overlaps an operand only at the same width.
    #[inline(always)]
    pub(super) unsafe fn reduce(
        &self,
        shape: StepShape,
        operands: &[Operand],
        to: &Destinations,
        count: usize,
    ) {
        let has_work = || {
            !shape.copies
                || to
                    .targets
                    .iter()
                    .any(|&to| to.cast_const() != operands[0].ptr)
        };
        // SAFETY: the caller's promise.
        unsafe {
            match &self.run.thread_pool {
                _ if count == 0 => {}
                Some(pool) if has_work() => {
                    self.reduce_in_parallel(pool, shape, operands, to, count)
                }
                _ => self.reduce_here(shape, operands, to.targets, count, to.streaming),
            }
        }
    }

    /// [`reduce`](Self::reduce) for each of the step's chunks. Messages hold the chunks' tiles one after
    /// another, and each local place has them apart.
    ///
    /// # Safety
    /// The same, for each tile.
    #[inline(never)]
    pub(super) unsafe fn reduce_each_chunk(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        to: &mut Destinations,
    ) {
        let run = self.run;
        for &chunk in self.step.chunks() {
            let Some(tile) = run.job.tile(run.tiling, chunk, self.index) else {
                continue;
            };
            for (source, operand) in shape.sources.iter().zip(&mut *operands) {
                if source.place.peer().is_none() {
                    operand.ptr = self.address(shape, source.place, chunk, tile);
                }
            }
            if shape.sinks[0].peer().is_none() {
                to.targets[0] = self.address(shape, shape.sinks[0], chunk, tile);
            }
            // SAFETY: the caller's promise.
            unsafe { self.reduce(shape, operands, to, tile.count) };
            self.skip(shape, operands, to.targets, tile.count);
        }
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    #[inline(never)]
    unsafe fn reduce_in_parallel(
        &self,
        pool: &ThreadPool,
        shape: StepShape,
        operands: &[Operand],
        to: &Destinations,
        count: usize,
    ) {
        struct Shared<'t>(
            &'t StepOnTile<'t>,
            StepShape<'t>,
            &'t [Operand],
            &'t Destinations<'t>,
        );
        // SAFETY: the threads only read these, and each uses its own part of what the pointers reach.
        unsafe impl Sync for Shared<'_> {}

        let shared = &Shared(self, shape, operands, to);
        pool.share(count, self.run.part_len(), |start, count| {
            let &Shared(step, shape, operands, to) = shared;
            let mut operands = SmallVec::<[_; 8]>::from_slice(operands);
            let mut targets = SmallVec::<[_; 8]>::from_slice(to.targets);
            step.skip(shape, &mut operands, &mut targets, start);
            // SAFETY: the caller's promise, for elements that no other part has.
            unsafe { step.reduce_here(shape, &operands, &targets, count, to.streaming) }
        });
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    #[inline(always)]
    unsafe fn reduce_here(
        &self,
        shape: StepShape,
        operands: &[Operand],
        targets: &[*mut u8],
        count: usize,
        streaming: bool,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.run.reducer {
                Some(reducer) if !shape.copies => {
                    reducer.reduce(operands, targets, count, shape.form, streaming)
                }
                _ => reduce::copy(
                    operands[0].ptr,
                    targets,
                    count * self.run.width(shape.form),
                    streaming,
                ),
            }
        }
    }

    /// Moves every address on by `count` elements.
    fn skip(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        targets: &mut [*mut u8],
        count: usize,
    ) {
        for operand in operands {
            operand.ptr = operand
                .ptr
                .wrapping_add(count * self.run.width(operand.form));
        }
        for target in targets {
            *target = target.wrapping_add(count * self.run.width(shape.form));
        }
    }
}
