//! One step on one tile, in five phases. The step makes one pass over the data. An *operand* is the address and form
//! of a source, and a *target* is an address that the result is written to.
//!
//! 1. `wait_for_room` in every queue that the step sends on ([`send`]).
//! 2. `receive` a message from every peer among its sources ([`receive`]).
//! 3. `claim` the slots that it writes ([`send`]).
//! 4. `reduce` the sources into the sinks, or copy the only one ([`reduce`]).
//! 5. `publish` the new messages, and release those that were received ([`send`]).
//!
//! Only the first two can stop the step. They publish and release nothing, and a TCP link remembers how much
//! of a message has come. So a step that has to wait is simply run again.

mod on_tile;
mod receive;
mod reduce;
mod send;

use super::links::Links;
use super::reduce::Operand;
use super::run::Stop;
use super::workspace::Workspace;
use crate::plan::Form;
pub(super) use on_tile::StepOnTile;
use on_tile::StepShape;
use reduce::ReduceOptions;

const NO_OPERAND: Operand = Operand {
    ptr: std::ptr::null(),
    form: Form::Term,
    factor: None,
    prefetches: false,
};
const NO_TARGET: *mut u8 = std::ptr::null_mut();

impl StepOnTile<'_> {
    /// Runs the step, or stops before it publishes anything if it would have to wait.
    ///
    /// All arms of the match run the same phases. The commonest shapes have arms of their own, so that the
    /// compiler unrolls the loops over sources and sinks, which halves the cost of a tiny message.
    #[inline(always)]
    pub fn run(&self, links: &mut Links, workspace: &mut Workspace) -> Result<(), Stop> {
        let Workspace {
            operands,
            targets,
            tiles,
        } = workspace;
        let tiles = tiles.as_mut_ptr().cast();
        let step = self.step;
        match (step.chunks(), &step.sources[..], &step.sinks[..]) {
            ([_], from @ [_], to @ [_]) => self.run_phases(
                self.shape(from, to, true, tiles),
                &mut [NO_OPERAND],
                &mut [NO_TARGET],
                links,
            ),
            ([_], from @ [_], to @ [_, _]) => self.run_phases(
                self.shape(from, to, true, tiles),
                &mut [NO_OPERAND],
                &mut [NO_TARGET; 2],
                links,
            ),
            ([_], from @ [_, _], to @ [_]) => self.run_phases(
                self.shape(from, to, true, tiles),
                &mut [NO_OPERAND; 2],
                &mut [NO_TARGET],
                links,
            ),
            (chunks, from, to) => {
                operands.resize(from.len(), NO_OPERAND);
                targets.resize(to.len(), NO_TARGET);
                self.run_phases(
                    self.shape(from, to, chunks.len() == 1, tiles),
                    operands,
                    targets,
                    links,
                )
            }
        }
    }

    /// `operands` and `targets` have room for an address for each source and sink.
    #[inline(always)]
    fn run_phases(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        targets: &mut [*mut u8],
        links: &mut Links,
    ) -> Result<(), Stop> {
        let page = self.wait_for_room(shape, links)?;
        self.receive(shape, operands, links)?;
        let destinations = self.claim(shape, operands, targets, page, links)?;
        if shape.has_trailer {
            for target in &*destinations.targets {
                let trailer = target
                    .wrapping_add(shape.bytes - size_of::<u64>())
                    .cast::<u64>();
                // SAFETY: a term has no local sink, so each target is a slot, a page or the staging tile, with
                // room for the whole message. A copy reuses no slot, so nothing reads these bytes.
                unsafe { trailer.write_unaligned(operands[0].factor.unwrap_or_default()) };
            }
        }
        let options = ReduceOptions {
            form: shape.form,
            copies: shape.copies,
            streaming: destinations.streaming,
        };
        let targets = destinations.targets;
        // SAFETY: each operand and target is a tile of a buffer that the caller of `Run::start` guarantees, a tile of
        // the workspace, or a slot or a page that is ours until `publish`; all hold this tile in their
        // form. A target overlaps an operand only by being equal to it, at the same width: the output and
        // the input in place, scratch, a reused slot, or a message that was received into the output.
        unsafe {
            match shape.is_contiguous {
                true => self.run.reduce(options, operands, targets, self.tile.count),
                false => self.reduce_each_chunk(shape, options, operands, targets),
            }
        }
        self.publish(shape, destinations.payload, page, links)
    }
}
