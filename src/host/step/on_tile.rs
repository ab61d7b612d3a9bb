//! What all phases of a step know: the step, its tile, and the addresses and sizes that follow from them.

use crate::control::World;
use crate::host::run::{Run, Stop};
use crate::plan::job::Tile;
use crate::plan::{Form, Place, Source, Step};
use crate::transport::{Fault, Header};

/// A step and the tile that it is to run on.
pub(in crate::host) struct StepOnTile<'t> {
    pub run: &'t Run,
    pub world: &'t World,
    pub step: &'t Step,
    /// The first of its chunks.
    pub chunk: usize,
    pub tile_index: usize,
    /// For a step on several chunks, their tiles joined.
    pub tile: Tile,
    pub header: &'t Header,
}

/// The shape of a step, which each of its phases needs.
#[derive(Clone, Copy)]
pub(super) struct StepShape<'t> {
    pub sources: &'t [Source],
    pub sinks: &'t [Place],
    /// The form of the result, and the size of a message that holds it.
    pub form: Form,
    pub bytes: usize,
    /// Whether the result is the only operand's bytes, unchanged.
    pub copies: bool,
    /// Whether the result is an unscaled term of a pre-multiplied sum. Its messages then end with the factor.
    pub has_trailer: bool,
    /// Whether the step has one chunk. Its result is then contiguous in every sink.
    pub is_contiguous: bool,
    /// The workspace's memory: the staging tile, and then the scratch tiles.
    pub workspace: *mut u8,
}

/// Where the result of a step goes.
pub(super) struct Destinations<'t> {
    /// The addresses to write it to. The local sink, if there is one, comes first.
    pub targets: &'t mut [*mut u8],
    /// The address from which TCP links send the result.
    pub payload: *const u8,
    /// Whether the first target is written with non-temporal stores.
    pub streaming: bool,
}

impl StepOnTile<'_> {
    #[inline(always)]
    pub(super) fn shape<'p>(
        &self,
        sources: &'p [Source],
        sinks: &'p [Place],
        is_contiguous: bool,
        workspace: *mut u8,
    ) -> StepShape<'p> {
        let form = Step::form_of(sources, sinks);
        let has_trailer = self.run.trailer_bytes(form) > 0;
        StepShape {
            sources,
            sinks,
            form,
            bytes: self.message_bytes(form),
            copies: has_trailer || self.run.job.copies(sources, form),
            has_trailer,
            is_contiguous,
            workspace,
        }
    }

    #[inline(always)]
    pub(super) fn message_bytes(&self, form: Form) -> usize {
        self.tile.count * self.run.width(form) + self.run.trailer_bytes(form)
    }

    /// The address of this `tile` of `chunk` in the input, the output or scratch memory.
    #[inline(always)]
    pub(super) fn address(
        &self,
        shape: StepShape,
        local: Place,
        chunk: usize,
        tile: Tile,
    ) -> *mut u8 {
        match local {
            Place::Input => tile.input as *mut u8,
            Place::Output => tile.output as *mut u8,
            _ => shape
                .workspace
                .wrapping_add(self.run.scratch_offset(chunk, self.tile_index)),
        }
    }

    #[inline(always)]
    pub(super) fn fail(&self, peer: usize, fault: Fault) -> Stop {
        fail(self.world, self.run, peer, *self.header, fault)
    }
}

/// Fails the world with the error that explains a fault on the link to `peer`.
#[cold]
fn fail(world: &World, run: &Run, peer: usize, expected: Header, fault: Fault) -> Stop {
    let job = &run.job;
    match fault {
        Fault::Broken(error) => world.broken(peer, error),
        Fault::Unexpected(theirs) => crate::control::mismatch::explain(
            world,
            peer,
            job.call,
            job.number.sequence,
            true,
            expected,
            theirs,
        ),
    };
    Stop::Failed
}
