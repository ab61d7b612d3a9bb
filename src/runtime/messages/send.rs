//! The sender's half of the protocol.

use std::io::ErrorKind;

use super::frame::{Frame, credit_for};
use super::matching::Message;
use super::peer::{Stream, copy_of};
use super::state::{Outcome, State};
use super::transfer::{Envelope, Send, Transfer, TransferId};

/// The longest message that is sent before its receive has been posted.
const EAGER_BYTES: usize = 256 << 10;

/// The most announced messages that may wait at one peer. Each takes an envelope's memory there.
pub(super) const MOST_ANNOUNCED: usize = 1 << 20;

impl State {
    /// Whether a message is short enough to be sent before its receive has been posted.
    pub fn is_eager(&self, envelope: Envelope) -> bool {
        envelope.bytes() <= EAGER_BYTES.min(self.credit_bound as usize / 2)
    }

    #[inline(always)]
    fn has_credit(&self, to: usize, envelope: Envelope) -> bool {
        let peer = &self.peers[to];
        let in_use = peer.credit_used.wrapping_sub(peer.credit_regained);
        in_use.saturating_add(credit_for(envelope)) <= self.credit_bound
    }

    /// Counts an envelope that has gone out, and returns the number of its message.
    #[inline(always)]
    fn count_sent(&mut self, to: usize, credit: u32) -> u64 {
        let peer = &mut self.peers[to];
        peer.credit_used = peer.credit_used.wrapping_add(credit);
        peer.sent += 1;
        peer.sent - 1
    }

    /// Sends a short message in one frame, if nothing is in its way, and says whether it did. It needs no
    /// entry then, unless the socket did not take all of it.
    ///
    /// # Safety
    /// The send's buffer is readable.
    #[inline(always)]
    pub unsafe fn send_at_once(&mut self, send: &Send) -> SentAtOnce {
        let peer = &self.peers[send.to];
        let is_possible = send.envelope.bytes() <= peer.whole_bytes
            && !peer.has_output()
            && !self.world.has_left(send.to)
            && !self.is_traced
            && (self.receive_ranges.is_empty() || !send.may_overlap)
            && self.has_credit(send.to, send.envelope);
        if !is_possible
            // SAFETY: the caller's promise, and `whole_bytes` is at most `slot_bytes`.
            || !unsafe { self.peers[send.to].write(Frame::Whole(send.envelope), send.address) }
        {
            return SentAtOnce::No;
        }
        self.count_sent(send.to, credit_for(send.envelope));
        self.peers[send.to].flush();
        if self.peers[send.to].is_flushed() {
            return SentAtOnce::Yes;
        }
        let id = self.insert(&Transfer::Send(*send));
        self.peers[send.to].flushing = Some(id);
        self.needs_wakeup = true;
        SentAtOnce::Backlogged(id)
    }

    fn send_of(&mut self, id: TransferId) -> Send {
        let entry = self.entry(id);
        let Transfer::Send(send) = entry.transfer else {
            unreachable!("only sends are in the queues of sends");
        };
        let copy = entry.copy().map(|copy| copy.as_ptr() as usize);
        Send {
            address: copy.unwrap_or(send.address),
            ..send
        }
    }

    /// Makes an unfinished send read from a copy, because a receive is about to write to its buffer.
    pub fn copy_payload(&mut self, id: TransferId) {
        let send = self.send_of(id);
        // SAFETY: the buffer of an unfinished send is readable.
        let payload = unsafe { copy_of(send.address, send.envelope.bytes()) };
        self.entry(id).extras().copy = Some(payload);
        self.release_range(id);
    }

    /// Puts a send behind the earlier ones to its peer, and sends what can be sent.
    pub fn queue_send(&mut self, id: TransferId) {
        let to = self.send_of(id).to;
        if self.is_traced {
            self.trace(id, to);
        }
        if to == self.world.rank() {
            return self.send_to_self(id);
        }
        self.peers[to].queued.push_back(id);
        self.activate(to);
        self.push(to);
        self.needs_wakeup = true;
    }

    /// A message to this rank itself goes straight to a posted receive. Otherwise it is buffered whatever
    /// its length, because the thread that would post the receive may be the one that waits for the send.
    fn send_to_self(&mut self, id: TransferId) {
        let send = self.send_of(id);
        let message = Message {
            source: send.to,
            number: self.count_sent(send.to, 0),
            envelope: send.envelope,
            is_announced: false,
            arrived: send.envelope.bytes(),
            credit: 0,
            was_seen: false,
        };
        // SAFETY: the buffer of an unfinished send is readable.
        unsafe { self.arrive(message, send.address) };
        if !self.has_ended() {
            self.finish(id, Outcome::Done);
        }
    }

    /// Sends all that the link to `to` has room for, and says whether anything went. Replies go first, and
    /// envelopes before payloads, so that a long message holds up no other.
    pub fn push(&mut self, to: usize) -> bool {
        if !self.peers[to].is_connected() {
            if !self.connect(to) {
                return false;
            }
            // The peer may have opened the link long ago, and said farewell on it since.
            self.read_available(to);
            if self.has_ended() {
                return true;
            }
        }
        if self.world.has_left(to) {
            // A write would make its kernel reset the connection, and drop what it has yet to deliver to us.
            self.peers[to].note_hang_up(ErrorKind::UnexpectedEof.into());
        }
        let mut has_moved = self.flush(to);
        while self.push_reply(to) || self.push_envelope(to) || self.push_data(to) {
            has_moved = true;
            self.flush(to);
        }
        if self.peers[to].hang_up.is_some() {
            self.fail_sends(to);
        }
        has_moved
    }

    /// Flushes the link, and says whether that has completed a send.
    pub fn flush(&mut self, to: usize) -> bool {
        let peer = &mut self.peers[to];
        peer.flush();
        let is_flushed = peer.is_flushed();
        let flushed = peer.flushing.take_if(|_| is_flushed);
        flushed.map(|id| self.finish(id, Outcome::Done)).is_some()
    }

    fn push_reply(&mut self, to: usize) -> bool {
        let peer = &mut self.peers[to];
        let reply = peer.replies.front().copied();
        // SAFETY: a reply has no payload.
        reply.is_some_and(|reply| unsafe { peer.write(reply, 0) })
            && peer.replies.pop_front().is_some()
    }

    fn push_envelope(&mut self, to: usize) -> bool {
        let Some(&id) = self.peers[to].queued.front() else {
            return false;
        };
        let Send {
            envelope, address, ..
        } = self.send_of(id);
        let is_eager = self.is_eager(envelope);
        let has_credit = is_eager && self.has_credit(to, envelope);
        let peer = &mut self.peers[to];
        let frame = if has_credit && envelope.bytes() <= peer.whole_bytes {
            Frame::Whole(envelope)
        } else if has_credit {
            Frame::Eager(envelope)
        } else if is_eager && peer.answered == 0 {
            // The peer may have returned credit that no frame has reported yet.
            // SAFETY: a query has no payload.
            let has_asked =
                peer.querying_for.is_none() && unsafe { peer.write(Frame::CreditQuery, 0) };
            if has_asked {
                peer.querying_for = Some(peer.queued.len());
            }
            return has_asked;
        } else if peer.announced.len() < MOST_ANNOUNCED {
            Frame::Announce(envelope)
        } else {
            return false;
        };
        // SAFETY: the buffer of an unfinished send is readable, and only a `Whole` frame has a payload.
        if !unsafe { peer.write(frame, address) } {
            return false;
        }
        peer.queued.pop_front();
        peer.answered = peer.answered.saturating_sub(1);
        peer.querying_for = peer.querying_for.map(|sends| sends.saturating_sub(1));
        let number = self.count_sent(to, if has_credit { credit_for(envelope) } else { 0 });
        let peer = &mut self.peers[to];
        match frame {
            Frame::Whole(_) => peer.flushing = Some(id),
            Frame::Eager(_) => peer.streaming.push_back(Stream {
                id,
                number,
                sent: 0,
            }),
            _ => {
                peer.announced.insert(number, id);
                self.entry(id).is_announced = true;
            }
        }
        true
    }

    fn push_data(&mut self, to: usize) -> bool {
        let Some(&Stream { id, number, sent }) = self.peers[to].streaming.front() else {
            return false;
        };
        let send = self.send_of(id);
        let total = send.envelope.bytes();
        let peer = &mut self.peers[to];
        let bytes = peer.data_bytes(total).min(total - sent);
        // SAFETY: the bytes lie in the buffer of an unfinished send, and `data_bytes` fits in a slot.
        if !unsafe { peer.write(Frame::Data { number, bytes }, send.address + sent) } {
            return false;
        }
        peer.streaming[0].sent += bytes;
        if sent + bytes == total {
            peer.streaming.pop_front();
            peer.flushing = Some(id);
        }
        true
    }
}

pub(super) enum SentAtOnce {
    Yes,
    /// The message is in the link, and this send ends when the kernel has taken it.
    Backlogged(TransferId),
    No,
}
