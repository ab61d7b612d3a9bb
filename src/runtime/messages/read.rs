//! Reading frames from a link, and acting on them.

use std::io;

use super::frame::{Frame, credit_for};
use super::matching::{Buffered, Message};
use super::peer::{Stream, copy, malformed};
use super::receive::report;
use super::state::{Outcome, State};
use super::transfer::{Receive, Status};
use crate::transport::Header;

/// What came of reading a link.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pulled {
    Nothing,
    Frame,
    /// A whole message has gone to the blocking receive.
    Delivered(Status),
}

impl State {
    /// Reads every frame that has come from `source`, and says whether any byte moved. The source's credit bounds
    /// their number.
    pub fn read_available(&mut self, source: usize) -> bool {
        let traffic = self.peers[source].traffic();
        // SAFETY: there is no blocking receive.
        while unsafe { self.pull(source, None) } != Pulled::Nothing {}
        self.peers[source].traffic() != traffic
    }

    /// Reads one frame from `source`. A whole message that no posted receive wants goes to `blocking`, if
    /// that takes it: a blocking receive needs no entry while it waits.
    ///
    /// # Safety
    /// The room of `blocking` is the engine's during this call, and no unexpected message matches it.
    #[inline(always)]
    pub unsafe fn pull(&mut self, source: usize, blocking: Option<&Receive>) -> Pulled {
        let peer = &mut self.peers[source];
        if peer.is_gone {
            return Pulled::Nothing;
        }
        let pulled = match peer.peek() {
            // SAFETY: the caller's promise.
            Ok(Some(header)) => unsafe { self.read_frame(source, &header, blocking) },
            Ok(None) => return Pulled::Nothing,
            Err(error) => Err(error),
        };
        pulled.unwrap_or_else(|error| {
            self.end_link(source, error);
            Pulled::Frame
        })
    }

    /// # Safety
    /// As for [`pull`](Self::pull).
    #[inline(never)]
    unsafe fn read_frame(
        &mut self,
        source: usize,
        header: &Header,
        blocking: Option<&Receive>,
    ) -> io::Result<Pulled> {
        let frame = Frame::decode(header).ok_or_else(malformed)?;
        if let Frame::Data { number, bytes } = frame {
            return self.read_data(source, header, number, bytes);
        }
        // SAFETY: there is no destination.
        let payload = unsafe { self.peers[source].read(header, frame.payload_bytes(), None) }?;
        let Some(payload) = payload else {
            return Ok(Pulled::Nothing);
        };
        let mut pulled = Pulled::Frame;
        if let (Frame::Whole(envelope), Some(receive)) = (frame, blocking)
            && receive.pattern.matches(source, envelope.tag)
            && !self.posted.wants(source, envelope.tag)
            // SAFETY: the caller's promise.
            && let Ok(address) = unsafe { self.make_room(receive, source, 0, envelope) }
        {
            // SAFETY: the link holds the payload until it is released, and the room holds as much.
            unsafe { copy(payload, address, envelope.bytes()) };
            let peer = &mut self.peers[source];
            peer.received += 1;
            peer.credit_charged = peer.credit_charged.wrapping_add(credit_for(envelope));
            peer.credit_returned = peer.credit_returned.wrapping_add(credit_for(envelope));
            self.next_source = source + 1;
            pulled = Pulled::Delivered(envelope.status(source));
        } else {
            // SAFETY: the link holds the payload until it is released.
            unsafe { self.handle(source, frame, payload) }?;
        }
        self.peers[source].release(header);
        match frame {
            Frame::Farewell { .. } => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(pulled),
        }
    }

    /// Acts on any frame but `Data`.
    ///
    /// # Safety
    /// `payload` is readable for the frame's payload.
    #[inline(never)]
    unsafe fn handle(&mut self, source: usize, frame: Frame, payload: usize) -> io::Result<()> {
        let bound = self.credit_bound;
        let peer = &mut self.peers[source];
        match frame {
            Frame::Whole(envelope) | Frame::Eager(envelope) | Frame::Announce(envelope) => {
                let is_announced = matches!(frame, Frame::Announce(_));
                let credit = if is_announced {
                    0
                } else {
                    credit_for(envelope)
                };
                let in_use = peer.credit_charged.wrapping_sub(peer.credit_returned);
                if in_use.saturating_add(credit) > bound {
                    return Err(malformed());
                }
                peer.credit_charged = peer.credit_charged.wrapping_add(credit);
                peer.received += 1;
                let message = Message {
                    source,
                    number: peer.received - 1,
                    envelope,
                    is_announced,
                    arrived: frame.payload_bytes(),
                    credit,
                    was_seen: false,
                };
                // SAFETY: the caller's promise.
                unsafe { self.arrive(message, payload) };
            }
            Frame::Accept { number } => {
                let id = peer.announced.remove(&number).ok_or_else(malformed)?;
                peer.streaming.push_back(Stream {
                    id,
                    number,
                    sent: 0,
                });
                if let Some(entry) = self.get(id) {
                    entry.is_announced = false;
                }
            }
            Frame::CreditQuery => peer.replies.push_back(Frame::Credit),
            Frame::Credit => peer.answered = peer.querying_for.take().ok_or_else(malformed)?,
            Frame::Farewell { envelopes } => peer.farewell = Some(envelopes),
            Frame::Data { .. } => return Err(malformed()),
        }
        Ok(())
    }

    /// Reads the next bytes of a message, into the room of its receive or else into its buffer.
    #[inline(never)]
    fn read_data(
        &mut self,
        source: usize,
        header: &Header,
        number: u64,
        bytes: usize,
    ) -> io::Result<Pulled> {
        let peer = &mut self.peers[source];
        let receive = peer.filling.get(&number).copied();
        let (message, start) = match receive {
            Some(id) => {
                let matched = self.entries[id.index].matched.as_mut();
                matched.map(|(message, address)| (message, *address))
            }
            None => {
                let buffered = self.unexpected.get_mut(source, number);
                let eager = buffered.filter(|it| !it.message.is_announced);
                eager.map(|Buffered { message, payload }| {
                    payload.resize(message.envelope.bytes(), 0);
                    (message, payload.as_mut_ptr() as usize)
                })
            }
        }
        .ok_or_else(malformed)?;
        if bytes > message.envelope.bytes() - message.arrived {
            return Err(malformed());
        }
        let destination = start + message.arrived;
        // SAFETY: the room or the buffer holds the whole message, and these bytes lie within that. If the
        // message moves between two calls, `bytes_to_move` takes this frame's part along.
        let Some(payload) = (unsafe { peer.read(header, bytes, Some(destination)) })? else {
            return Ok(Pulled::Nothing);
        };
        // SAFETY: as above, and the link holds the payload until it is released.
        unsafe { copy(payload, destination, bytes) };
        peer.release(header);
        message.arrived += bytes;
        if let Some(id) = receive.filter(|_| message.is_complete()) {
            peer.filling.remove(&number);
            let status = message.envelope.status(source);
            // SAFETY: the status of an unfinished receive is the engine's.
            unsafe { report(&self.receive_of(id), status) };
            self.finish(id, Outcome::Done);
        }
        Ok(Pulled::Frame)
    }
}
