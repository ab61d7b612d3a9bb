//! The phase of a step that finds its operands: in local buffers, and in messages from peers.

use super::on_tile::{StepOnTile, StepShape};
use crate::host::links::Links;
use crate::host::reduce::Operand;
use crate::host::run::Stop;
use crate::plan::{Form, Place};
use crate::transport::Link;

impl StepOnTile<'_> {
    /// Finds the address of each operand, and stops if a message has not come.
    #[inline(always)]
    pub(super) fn receive(
        &self,
        shape: StepShape,
        operands: &mut [Operand],
        links: &mut Links,
    ) -> Result<(), Stop> {
        // A socket can put a message that is only copied straight into the output.
        let is_for_output = shape.is_contiguous && shape.copies && shape.sinks[0] == Place::Output;
        let output = is_for_output.then_some(self.tile.output as *mut u8);
        for (source, operand) in shape.sources.iter().zip(operands) {
            let ptr = match source.place {
                Place::Peer(peer) => self.receive_from(links, peer, source.form, output)?,
                local => self.address(shape, local, self.chunk, self.tile),
            };
            let factor = match source.place {
                Place::Input => self.run.factor,
                Place::Peer(_) if self.run.trailer_bytes(source.form) > 0 => {
                    let trailer = ptr.wrapping_add(self.tile.count * self.run.width(source.form));
                    // SAFETY: the message that was just received ends with its trailer.
                    Some(unsafe { trailer.cast::<u64>().read_unaligned() })
                }
                _ => None,
            };
            *operand = Operand {
                ptr,
                form: source.form,
                factor,
                prefetches: self.run.prefetches_messages && source.place.peer().is_some(),
            };
        }
        Ok(())
    }

    #[inline(always)]
    fn receive_from(
        &self,
        links: &mut Links,
        peer: usize,
        form: Form,
        output: Option<*mut u8>,
    ) -> Result<*const u8, Stop> {
        let bytes = self.message_bytes(form);
        let link = links.get(peer).ok_or(Stop::for_message(peer))?;
        if self.run.spins_for_messages
            && let Link::Shared(link) = link
        {
            link.spin_for_message(bytes);
        }
        // SAFETY: the step is about to copy the message to `output`, which is this tile of the
        // call's output. The caller of `Run::start` guarantees sole use of it, and the plan no longer needs it as
        // input.
        match unsafe { link.receive(self.header, bytes, output) } {
            Ok(payload) => payload.ok_or(Stop::for_message(peer)),
            Err(fault) => Err(self.fail(peer, fault)),
        }
    }
}
