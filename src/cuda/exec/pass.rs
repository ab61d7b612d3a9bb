//! One pass over a tile, from any number of operands to any number of sinks, in as few launches as hold them.

use smallvec::SmallVec;

use super::executor::Executor;
use super::launch::{Arguments, FAN, Operand, Sink};
use crate::cuda::driver::device::Function;
use crate::cuda::driver::stream::Stream;
use crate::plan::job::Job;
use crate::types::element::{Form, Operator};
use crate::types::error::Result;

pub(crate) type Operands = SmallVec<[Operand; FAN]>;
pub(crate) type Sinks = SmallVec<[Sink; FAN]>;

pub(crate) struct Pass<'p> {
    pub executor: &'p Executor,
    pub job: &'p Job,
    pub stream: &'p Stream,
    /// The job's reduction, unless the one operand is only copied.
    pub fold: Option<Function>,
    /// The form of the result.
    pub form: Form,
    /// What all launches have in common, with the count in elements.
    pub common: Arguments,
}

/// The tiles of scratch memory, after those of the plan, that a reduction of so many operands takes.
pub(crate) fn spare_tiles(operands: usize) -> usize {
    if operands > FAN {
        operands.div_ceil(FAN - 1) + 3
    } else {
        0
    }
}

impl Pass<'_> {
    /// # Safety
    /// When the stream gets there, each operand holds the tile in its form, each sink has room for the
    /// result, and messages lie in slots. A sink overlaps an operand only by being equal to it. With more than
    /// [`FAN`] operands, the tile fits a slot and the executor has [`spare_tiles`].
    pub unsafe fn enqueue(&self, operands: Operands, sinks: &[Sink]) -> Result<()> {
        let (mut rest, mut copied) = (sinks, operands[0]);
        if let Some(fold) = self.fold {
            let first;
            (first, rest) = sinks.split_at(sinks.len().min(FAN));
            // SAFETY: the caller's promise.
            unsafe { self.fold(fold, operands, first) }?;
            copied = Operand::at(first.first().map_or(0, |sink| sink.address));
        }
        let (launcher, bytes) = (
            &self.executor.launcher,
            self.common.count * self.job.width(self.form) as u32,
        );
        let common = Arguments {
            count: bytes,
            ..self.common
        };
        // SAFETY: the caller's promise.
        let copy = |sinks| unsafe {
            launcher.step((launcher.copy, self.stream), common, 1, &[copied], sinks)
        };
        rest.chunks(FAN).try_for_each(copy)
    }

    /// Reduces into up to [`FAN`] sinks. Operands that one launch cannot take are first reduced in groups.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn fold(&self, fold: Function, mut operands: Operands, sinks: &[Sink]) -> Result<()> {
        let Self {
            executor,
            job,
            stream,
            ..
        } = *self;
        let launch = |operands: &[Operand], sinks: &[Sink], form| {
            let divides = form == Form::Complete && job.call.operator == Some(Operator::Mean);
            let divisor = if divides {
                executor.watchdog.world.size() as u32
            } else {
                0
            };
            let arguments = Arguments {
                divisor,
                wide_result: job.is_wide(form).into(),
                ..self.common
            };
            // SAFETY: the caller's promise, and a tile of scratch memory holds a partial sum.
            unsafe {
                executor.launcher.step(
                    (fold, stream),
                    arguments,
                    job.call.format.size(),
                    operands,
                    sinks,
                )
            }
        };
        let mut spare = job.plan.scratch_tiles()..;
        while operands.len() > FAN {
            let fold_group = |(group, tile): (&[Operand], usize)| {
                let address = executor.scratch(tile);
                launch(group, &[Sink::at(address)], Form::Partial)?;
                Ok(Operand {
                    is_wide: job.is_wide(Form::Partial),
                    ..Operand::at(address)
                })
            };
            operands = operands
                .chunks(FAN)
                .zip(&mut spare)
                .map(fold_group)
                .collect::<Result<_>>()?;
        }
        launch(&operands, sinks, self.form)
    }
}
