//! The phase of a step that touches the data: it reduces or copies them, alone or with helper threads.

use smallvec::SmallVec;

use super::on_tile::{StepOnTile, StepShape};
use crate::host::reduce::{self, Operand};
use crate::host::run::Run;
use crate::plan::Form;
use crate::transport::thread_pool::ThreadPool;

/// How a step's result is made and written.
///
/// Functions that are not inlined take these options, and never a reference to the step or its shape. The step and
/// the shape can then stay in registers, which saves a tiny message a third of its instructions.
#[derive(Clone, Copy)]
pub(super) struct ReduceOptions {
    pub form: Form,
    /// Whether the result is the only operand's bytes, unchanged.
    pub copies: bool,
    /// Whether the first target is written with non-temporal stores.
    pub streaming: bool,
}

impl StepOnTile<'_> {
    /// [`Run::reduce`] for each of the step's chunks. Messages hold the chunks' tiles one after another, while in the
    /// input, the output and scratch memory each tile has its own address.
    ///
    /// # Safety
    /// As for [`Run::reduce`], for each tile.
    #[inline(always)]
    pub(super) unsafe fn reduce_each_chunk(
        &self,
        shape: StepShape,
        options: ReduceOptions,
        operands: &mut [Operand],
        targets: &mut [*mut u8],
    ) {
        let run = self.run;
        for &chunk in self.step.chunks() {
            let Some(tile) = run.job.tile(run.tiling, chunk, self.tile_index) else {
                continue;
            };
            for (source, operand) in shape.sources.iter().zip(&mut *operands) {
                if source.place.peer().is_none() {
                    operand.ptr = self.address(shape, source.place, chunk, tile);
                }
            }
            if shape.sinks[0].peer().is_none() {
                targets[0] = self.address(shape, shape.sinks[0], chunk, tile);
            }
            // SAFETY: the caller's promise.
            unsafe { run.reduce(options, operands, targets, tile.count) };
            run.skip(options, operands, targets, tile.count);
        }
    }
}

impl Run {
    /// Reduces or copies `count` elements, with the thread pool's help if the run has one.
    ///
    /// # Safety
    /// As for [`HostReducer::reduce`](reduce::HostReducer::reduce), and a target overlaps an operand only at the same width.
    #[inline(always)]
    pub(super) unsafe fn reduce(
        &self,
        options: ReduceOptions,
        operands: &[Operand],
        targets: &[*mut u8],
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.thread_pool {
                _ if count == 0 => {}
                Some(pool) => self.reduce_in_parallel(pool, options, operands, targets, count),
                None => self.reduce_here(options, operands, targets, count),
            }
        }
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    #[inline(never)]
    unsafe fn reduce_in_parallel(
        &self,
        pool: &ThreadPool,
        options: ReduceOptions,
        operands: &[Operand],
        targets: &[*mut u8],
        count: usize,
    ) {
        struct Shared<'t>(&'t Run, &'t [Operand], &'t [*mut u8]);
        // SAFETY: the threads only read these, and each uses its own part of what the pointers reach.
        unsafe impl Sync for Shared<'_> {}

        if options.copies && targets.iter().all(|&to| to.cast_const() == operands[0].ptr) {
            return;
        }
        let shared = &Shared(self, operands, targets);
        pool.share(count, self.portion_len(), |start, count| {
            let &Shared(run, operands, targets) = shared;
            let mut operands = SmallVec::<[_; 8]>::from_slice(operands);
            let mut targets = SmallVec::<[_; 8]>::from_slice(targets);
            run.skip(options, &mut operands, &mut targets, start);
            // SAFETY: the caller's promise, for elements that no other portion has.
            unsafe { run.reduce_here(options, &operands, &targets, count) }
        });
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    #[inline(always)]
    unsafe fn reduce_here(
        &self,
        options: ReduceOptions,
        operands: &[Operand],
        targets: &[*mut u8],
        count: usize,
    ) {
        let ReduceOptions {
            form,
            copies,
            streaming,
        } = options;
        // SAFETY: the caller's promise.
        unsafe {
            match &self.reducer {
                Some(reducer) if !copies => {
                    reducer.reduce(operands, targets, count, form, streaming)
                }
                _ => reduce::copy(
                    operands[0].ptr,
                    targets,
                    count * self.width(form),
                    streaming,
                ),
            }
        }
    }

    /// Moves every address on by `count` elements.
    fn skip(
        &self,
        options: ReduceOptions,
        operands: &mut [Operand],
        targets: &mut [*mut u8],
        count: usize,
    ) {
        for operand in operands {
            operand.ptr = operand.ptr.wrapping_add(count * self.width(operand.form));
        }
        for target in targets {
            *target = target.wrapping_add(count * self.width(options.form));
        }
    }
}
