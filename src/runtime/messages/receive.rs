//! The receiver's half of the protocol.

use std::io;

use super::frame::Frame;
use super::matching::Message;
use super::peer::{Stream, copy, malformed};
use super::send::credit_for;
use super::state::{Outcome, State};
use super::transfer::{Envelope, Receive, Room, Status, Transfer, TransferId};
use crate::transport::Header;
use crate::types::error::{Error, Result};

/// What came of reading a link.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pulled {
    Nothing,
    Frame,
    /// A whole message has gone to the blocking receive.
    Delivered(Status),
}

impl State {
    fn receive_of(&mut self, id: TransferId) -> Receive {
        let Transfer::Receive(receive) = self.entry(id).transfer else {
            unreachable!("only receives are in the queues of receives");
        };
        receive
    }

    /// Matches a receive with a message that waits, or else queues it.
    pub fn post(&mut self, id: TransferId) {
        let pattern = self.receive_of(id).pattern;
        if self.is_traced
            && let Some(source) = pattern.source
        {
            self.trace(id, source);
        }
        if let Some(message) = self.unexpected.take(pattern, self.next_source) {
            let source = message.source;
            let payload = message.buffer.as_ptr() as usize;
            // SAFETY: an unexpected message's buffer holds the bytes that have arrived.
            if let Some(too_long) = unsafe { self.deliver(id, message, payload) } {
                self.unexpected.insert(too_long);
            }
            if self.peers[source].has_output() && !self.has_ended() {
                self.push(source);
            }
        } else if let Some(source) = self.gone_source(pattern.source) {
            self.finish(id, Outcome::SourceGone(source));
        } else {
            self.posted.insert(pattern, id);
        }
    }

    /// Gives a message to the oldest posted receive that takes it, or returns it.
    ///
    /// # Safety
    /// As for [`deliver`](Self::deliver).
    pub unsafe fn offer(&mut self, mut message: Message, payload: usize) -> Option<Message> {
        while let Some(id) = self.posted.take(message.source, message.envelope.tag) {
            // SAFETY: the caller's promise.
            message = unsafe { self.deliver(id, message, payload) }?;
        }
        Some(message)
    }

    /// Gives a message to a receive. If it does not fit, the receive fails and the message is returned.
    ///
    /// # Safety
    /// `payload` is readable for the bytes that have arrived. If the message is incomplete and has a buffer,
    /// `payload` is that buffer.
    unsafe fn deliver(
        &mut self,
        id: TransferId,
        mut message: Message,
        payload: usize,
    ) -> Option<Message> {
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
                return None;
            }
            Err(error) => {
                self.finish(id, Outcome::Failed(error));
                return Some(message);
            }
        };
        let bytes = match message.buffer.len() {
            0 => message.arrived,
            _ => self.bytes_to_move(&message),
        };
        // SAFETY: the caller vouches for the payload, and the room holds the whole message.
        unsafe { copy(payload, address, bytes) };
        message.buffer = Vec::new();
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
            self.complete(id);
        } else if self.peers[source].is_gone {
            self.finish(id, Outcome::SourceGone(source));
        } else {
            self.peers[source].filling.insert(number, id);
            self.has_news = true;
        }
        None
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
    unsafe fn make_room(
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

    fn complete(&mut self, id: TransferId) {
        let receive = self.receive_of(id);
        if let Some((message, _)) = &self.entry(id).matched {
            // SAFETY: the status of an unfinished receive is the engine's.
            unsafe { report(&receive, message.envelope.status(message.source)) };
        }
        self.finish(id, Outcome::Done);
    }

    /// Undoes a receive, finished or not. A message that it has matched goes to the next receive that takes
    /// it, or back to its old place in the queue.
    pub fn cancel_receive(&mut self, id: TransferId) {
        let is_finished = self.is_finished(id);
        let pattern = self.receive_of(id).pattern;
        let matched = self.entry(id).matched.take();
        if !is_finished {
            self.posted.remove(pattern, id);
            self.finish(id, Outcome::Failed(Error::Cancelled));
        }
        let Some((mut message, address)) = matched.filter(|_| !self.has_ended()) else {
            return;
        };
        self.peers[message.source].filling.remove(&message.number);
        message.buffer = vec![0; message.envelope.bytes()];
        let payload = message.buffer.as_mut_ptr() as usize;
        // SAFETY: the receive's room holds the whole message, and its owner has not been given it back. The
        // buffer is as long.
        unsafe {
            copy(address, payload, self.bytes_to_move(&message));
            if let Some(unclaimed) = self.offer(message, payload) {
                self.unexpected.insert(unclaimed);
            }
        }
        self.has_news = true;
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
        let pulled = peer.peek().and_then(|header| match header {
            // SAFETY: the caller's promise.
            Some(header) => unsafe { self.read_frame(source, &header, blocking) },
            None => Ok(Pulled::Nothing),
        });
        pulled.unwrap_or_else(|error| {
            self.end_link(source, error);
            Pulled::Frame
        })
    }

    /// # Safety
    /// As for [`pull`](Self::pull).
    #[inline(always)]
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
        Ok(pulled)
    }

    /// Acts on any frame but `Data`.
    ///
    /// # Safety
    /// `payload` is readable for the frame's payload.
    #[inline(never)]
    unsafe fn handle(&mut self, source: usize, frame: Frame, payload: usize) -> io::Result<()> {
        let bound = self.bound();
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
                    buffer: Vec::new(),
                    credit,
                };
                // SAFETY: the caller's promise.
                if let Some(mut unclaimed) = unsafe { self.offer(message, payload) } {
                    unclaimed.buffer = vec![0; unclaimed.arrived];
                    let buffer = unclaimed.buffer.as_mut_ptr() as usize;
                    // SAFETY: the caller's promise, and the buffer is as long.
                    unsafe { copy(payload, buffer, unclaimed.arrived) };
                    self.unexpected.insert(unclaimed);
                }
            }
            Frame::Accept { number } => {
                let id = peer.announced.remove(&number).ok_or_else(malformed)?;
                peer.streaming.push_back(Stream {
                    id,
                    number,
                    sent: 0,
                });
            }
            Frame::CreditQuery => peer.replies.push_back(Frame::Credit),
            Frame::Credit => peer.answered = peer.querying_for.take().ok_or_else(malformed)?,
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
                let message = self.unexpected.get_mut(source, number);
                message.filter(|it| !it.is_announced).map(|message| {
                    message.buffer.resize(message.envelope.bytes(), 0);
                    let start = message.buffer.as_mut_ptr() as usize;
                    (message, start)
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
            self.complete(id);
        }
        Ok(Pulled::Frame)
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
