//! The phases of a step that send: waiting for room, claiming slots, and publishing them.

use super::on_tile::{Destinations, StepOnTile, StepShape};
use crate::host::links::Links;
use crate::host::reduce::Operand;
use crate::host::run::Stop;
use crate::plan::{Place, Source};
use crate::transport::Page;

/// A multicast message of this size or more is written once. Below it, a copy for each reader costs
/// less than finding a page that all have released.
const MULTICAST_BYTES: usize = 4 << 10;

impl StepOnTile<'_> {
    /// Stops unless every queue to a sink has room. Returns the page that a multicast is to be written on.
    #[inline(always)]
    pub(super) fn wait_for_room(
        &self,
        shape: StepShape,
        links: &mut Links,
    ) -> Result<Option<Page>, Stop> {
        for &sink in shape.sinks {
            if let Place::Peer(peer) = sink
                && !links
                    .get(peer)
                    .is_some_and(|link| link.has_room(shape.bytes))
            {
                return Err(Stop::for_room(peer));
            }
        }
        if shape.sinks.len() > 1 && self.step.is_multicast && shape.bytes >= MULTICAST_BYTES {
            return links
                .page_for(self.step, shape.bytes)
                .map_err(Stop::for_room);
        }
        Ok(None)
    }

    /// Finds where the result is to be written, and claims a slot on each link that has slots.
    #[inline(always)]
    pub(super) fn claim<'d>(
        &self,
        shape: StepShape,
        operands: &[Operand],
        targets: &'d mut [*mut u8],
        page: Option<Page>,
        links: &mut Links,
    ) -> Result<Destinations<'d>, Stop> {
        let mut found = 0;
        let mut push = |target| {
            targets[found] = target;
            found += 1;
        };
        let mut feeds_socket = false;
        for &sink in shape.sinks {
            match sink {
                Place::Peer(peer) if page.is_some() && links.reads_multicast_buffer(peer) => {}
                Place::Peer(peer) => match self.claim_slot(shape, peer, links)? {
                    Some(slot) => push(slot),
                    None => feeds_socket = true,
                },
                local => push(self.address(shape, local, self.chunk, self.tile)),
            }
        }
        if let Some(page) = page {
            push(page.address);
        }

        // A socket has no slot. It takes the bytes from the operand of a copy, or from the local sink. If they are
        // contiguous in neither, the step writes them to the staging tile too.
        let is_stored = shape.sinks[0].peer().is_none();
        let payload = if !feeds_socket || shape.is_contiguous && shape.copies && !shape.has_trailer
        {
            operands[0].ptr
        } else if shape.is_contiguous && is_stored {
            targets[0]
        } else {
            push(shape.workspace);
            shape.workspace
        };
        Ok(Destinations {
            targets: &mut targets[..found],
            payload,
            streaming: self.run.streaming && shape.sinks[0] == Place::Output && !feeds_socket,
        })
    }

    /// The slot for the message to `peer`, or `None` if its link is a socket.
    #[inline(always)]
    fn claim_slot(
        &self,
        shape: StepShape,
        peer: usize,
        links: &mut Links,
    ) -> Result<Option<*mut u8>, Stop> {
        // A step that reduces a message from `peer` and sends the result to `peer` can write in that message's slot,
        // which is in this core's cache.
        let is_overwritable = |source: &Source| {
            source.place == Place::Peer(peer)
                && self.run.width(source.form) == self.run.width(shape.form)
        };
        let reuse = !shape.copies && shape.sources.iter().any(is_overwritable);
        let Some(link) = links.get(peer) else {
            return Ok(None);
        };
        match link.claim(shape.bytes, reuse) {
            Ok(slot) => Ok(slot),
            Err(error) => Err(self.fail(peer, error.into())),
        }
    }

    /// Sends the result to every peer among the sinks, and releases the messages that were received.
    #[inline(always)]
    pub(super) fn publish(
        &self,
        shape: StepShape,
        payload: *const u8,
        page: Option<Page>,
        links: &mut Links,
    ) -> Result<(), Stop> {
        for &sink in shape.sinks {
            let Place::Peer(peer) = sink else { continue };
            let sent = match page {
                Some(page) if links.reads_multicast_buffer(peer) => {
                    links.send_page(peer, self.header, page)
                }
                _ => {
                    let Some(link) = links.get_and_mark(peer) else {
                        continue;
                    };
                    let run = self.run;
                    let is_followed = move || run.sends_next_to(peer);
                    // SAFETY: the link has room, and `claim` has run. If it is a socket, `payload` holds the
                    // step's bytes.
                    unsafe { link.send(self.header, payload, shape.bytes, is_followed) }
                }
            };
            if let Err(error) = sent {
                return Err(self.fail(peer, error.into()));
            }
        }
        for source in shape.sources {
            if let Place::Peer(peer) = source.place
                && let Some(link) = links.get_and_mark(peer)
            {
                link.release();
            }
        }
        Ok(())
    }
}
