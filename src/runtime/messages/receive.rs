//! Giving messages to receives: posting, delivering and cancelling.

use std::io;

use super::frame::Frame;
use super::matching::Message;
use super::peer::{copy, copy_of};
use super::state::{Outcome, State};
use super::transfer::{Envelope, Pattern, Receive, Room, Status, Transfer, TransferId};
use crate::types::error::{Error, Result};

impl State {
    #[inline(always)]
    pub fn receive_of(&mut self, id: TransferId) -> Receive {
        let Transfer::Receive(receive) = self.entry(id).transfer else {
            unreachable!("only receives are in the queues of receives");
        };
        receive
    }

    /// Matches a receive with a message that waits, or else queues it.
    #[inline(always)]
    pub fn post(&mut self, id: TransferId, pattern: Pattern) {
        if self.is_traced
            && let Some(source) = pattern.source
        {
            self.trace(id, source);
        }
        if let Some(&message) = self.unexpected.find(pattern, self.next_source) {
            self.deliver_unexpected(id, message);
        } else if let Some(source) = self.gone_source(pattern.source) {
            self.finish(id, Outcome::SourceGone(source));
        } else {
            self.posted.insert(pattern, id);
        }
    }

    /// Gives one of the unexpected messages to a receive. If it does not fit, it stays where it is.
    pub fn deliver_unexpected(&mut self, id: TransferId, message: Message) {
        let payload = self.unexpected.remove(&message);
        let bytes = self.bytes_to_move(&message).min(payload.len());
        // SAFETY: `payload` has that many bytes, and they are all that has arrived.
        if !unsafe { self.deliver(id, message, payload.as_ptr() as usize, bytes) } {
            self.unexpected.insert(message, payload);
        }
        if self.peers[message.source].has_output() && !self.has_ended() {
            self.push(message.source);
        }
    }

    /// Gives a new message to the oldest posted receive that takes it, or else buffers it.
    ///
    /// # Safety
    /// `payload` is readable for the bytes that have arrived.
    #[inline(always)]
    pub unsafe fn arrive(&mut self, message: Message, payload: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.offer(message, payload, message.arrived) {
                self.unexpected
                    .insert(message, copy_of(payload, message.arrived));
            }
        }
    }

    /// Gives a message to the oldest posted receive that takes it, and says whether one did.
    ///
    /// # Safety
    /// As for [`deliver`](Self::deliver).
    #[inline(always)]
    unsafe fn offer(&mut self, message: Message, payload: usize, bytes: usize) -> bool {
        while let Some(id) = self.posted.take(message.source, message.envelope.tag) {
            // SAFETY: the caller's promise.
            if unsafe { self.deliver(id, message, payload, bytes) } {
                return true;
            }
        }
        false
    }

    /// Gives a message to a receive, and says whether that took it. If it does not fit, the receive fails.
    ///
    /// # Safety
    /// `payload` is readable for `bytes`. Those hold all that has arrived, and are no more than the message has.
    #[inline(always)]
    unsafe fn deliver(
        &mut self,
        id: TransferId,
        mut message: Message,
        payload: usize,
        bytes: usize,
    ) -> bool {
        let source = message.source;
        let number = message.number;
        let receive = self.receive_of(id);
        if self.is_traced && receive.pattern.source.is_none() {
            self.trace(id, source);
        }
        // SAFETY: the room of an unfinished receive is the engine's.
        let address = match unsafe { self.make_room(&receive, source, number, message.envelope) } {
            Ok(address) => address,
            Err(error) if error.is_fatal() => {
                self.fail(error);
                return true;
            }
            Err(error) => {
                self.finish_with(id, error);
                return false;
            }
        };
        // SAFETY: the caller promises that the payload is readable, and the room holds the whole message.
        unsafe { copy(payload, address, bytes) };
        self.next_source = source + 1;

        let is_complete = message.is_complete();
        let peer = &mut self.peers[source];
        peer.credit_returned = peer
            .credit_returned
            .wrapping_add(std::mem::take(&mut message.credit));
        if std::mem::take(&mut message.is_announced) {
            peer.replies.push_back(Frame::Accept { number });
        }
        self.entry(id).matched = Some((message, address));
        if is_complete {
            // SAFETY: the status of an unfinished receive is the engine's.
            unsafe { report(&receive, message.envelope.status(source)) };
            self.finish(id, Outcome::Done);
        } else {
            self.await_payload(id, source, number);
        }
        true
    }

    /// Directs the rest of a message's payload to the receive that has matched it.
    #[inline(never)]
    fn await_payload(&mut self, id: TransferId, source: usize, number: u64) {
        if self.peers[source].is_gone {
            self.finish(id, Outcome::SourceGone(source));
        } else {
            self.peers[source].filling.insert(number, id);
            self.needs_wakeup = true;
        }
    }

    /// How much to copy when a payload changes its destination. A socket may have put part of the next
    /// frame behind the bytes that have arrived.
    fn bytes_to_move(&self, message: &Message) -> usize {
        let next_frame = self.peers[message.source].slot_bytes;
        message.envelope.bytes().min(message.arrived + next_frame)
    }

    /// The address to which `receive` takes a message with this envelope. Only a mismatch is fatal.
    ///
    /// # Safety
    /// The receive's room is the engine's to change.
    #[inline(always)]
    pub unsafe fn make_room(
        &self,
        receive: &Receive,
        source: usize,
        number: u64,
        envelope: Envelope,
    ) -> Result<usize> {
        let is_same_type = receive.format == envelope.format;
        let is_acceptable = is_same_type || envelope.len == 0;
        match receive.room {
            Room::Exactly { address, len } if is_same_type && len == envelope.len => Ok(address),
            Room::UpTo { address, len } if is_acceptable && len >= envelope.len => Ok(address),
            Room::UpTo { len, .. } if is_acceptable => Err(too_long(source, envelope, len)),
            Room::Resizable { vector, resize } if is_acceptable => {
                let limit = self.world.config().message_limit;
                if envelope.bytes() > limit {
                    return Err(over_the_limit(source, envelope, limit));
                }
                // SAFETY: the caller's promise.
                unsafe { resize(vector, envelope.len) }.ok_or_else(|| no_memory(source, envelope))
            }
            _ => Err(self.mismatch(receive, source, number, envelope)),
        }
    }

    #[cold]
    fn mismatch(&self, receive: &Receive, source: usize, number: u64, sent: Envelope) -> Error {
        let expected = Envelope {
            tag: sent.tag,
            ..receive.expected()
        };
        Error::Mismatch {
            sequence: number,
            rank: self.world.rank(),
            ours: Box::new(expected.call()),
            peer: source,
            theirs: Box::new(sent.call()),
        }
    }

    /// Undoes a receive, finished or not. A message that it has matched goes to the next receive that takes
    /// it, or back to its old position in the queue.
    pub fn cancel_receive(&mut self, id: TransferId) {
        let is_finished = self.is_finished(id);
        let pattern = self.receive_of(id).pattern;
        let matched = self.entry(id).matched.take();
        if !is_finished {
            self.posted.remove(pattern, id);
            self.finish_with(id, Error::Cancelled);
        }
        if let Some((message, address)) = matched {
            // SAFETY: the receive's room holds the whole message, and its owner has not been given it back.
            unsafe { self.give_back(message, address) };
        }
    }

    /// Takes a message out of the room of the receive that had matched it.
    ///
    /// # Safety
    /// The room at `address` is readable for the whole message.
    pub unsafe fn give_back(&mut self, message: Message, address: usize) {
        self.peers[message.source].filling.remove(&message.number);
        let bytes = self.bytes_to_move(&message);
        // SAFETY: the caller's promise.
        if !unsafe { self.offer(message, address, bytes) } {
            let mut payload = vec![0; message.envelope.bytes()];
            // SAFETY: as above, and `payload` is as long as the message.
            unsafe { copy(address, payload.as_mut_ptr() as usize, bytes) };
            self.unexpected.insert(message, payload);
        }
        self.needs_wakeup = true;
    }
}

/// Fills in the status of a receive, if it has one.
///
/// # Safety
/// The status is the engine's to write.
#[inline(always)]
pub(super) unsafe fn report(receive: &Receive, status: Status) {
    if let Some(address) = receive.status {
        // SAFETY: the caller's promise.
        unsafe { (address as *mut Status).write(status) }
    }
}

fn describe(source: usize, envelope: Envelope) -> String {
    format!("the message from rank {source} with tag {}", envelope.tag)
}

#[cold]
fn too_long(source: usize, envelope: Envelope, room: usize) -> Error {
    Error::Length {
        what: format!("receive: the buffer for {}", describe(source, envelope)),
        expected: envelope.len,
        actual: room,
    }
}

#[cold]
fn over_the_limit(source: usize, envelope: Envelope, limit: usize) -> Error {
    Error::Invalid(format!(
        "receive: {} has {} bytes, but this rank accepts at most {limit}; raise RINGFOLD_MESSAGE_LIMIT",
        describe(source, envelope),
        envelope.bytes()
    ))
}

#[cold]
fn no_memory(source: usize, envelope: Envelope) -> Error {
    let doing = format!(
        "allocate {} bytes for {}",
        envelope.bytes(),
        describe(source, envelope)
    );
    Error::system(&doing)(io::ErrorKind::OutOfMemory.into())
}
