//! What happens when a peer leaves, and when this rank does. No message is lost without an error.
//!
//! - A send to a rank that has left ends the communicator.
//! - What that rank sent can still be received, even after the communicator has ended.
//! - A rank that leaves reports the messages that it has read and never received. It also sends each peer a
//!   `Farewell` frame with the number that it has read. So the peer can report the ones that came too late.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::frame::Frame;
use super::links::CHANNEL;
use super::matching::Message;
use super::peer::HangUp;
use super::state::{Outcome, State, closed};
use super::transfer::{Pattern, Transfer, TransferId};
use crate::host::LONGEST_SLEEP;
use crate::log::warn;
use crate::os::{self, Interest};
use crate::types::error::{Error, Result};

/// The longest time between a rank's goodbye and the end of its links, in either order.
const LEAVING_TIME: Duration = Duration::from_secs(2);

/// How long a rank that leaves waits for a link that a sender has just asked for.
const DIAL_TIME: Duration = Duration::from_millis(400);

impl Engine {
    /// Ends all transfers and leaves the communicator. Returns an error if a message from or to this rank is known
    /// never to be received.
    pub fn leave(&self) -> Result<()> {
        let outcome = match self.lock_checked() {
            Ok(mut state) if !self.world.has_failed() => state.close_links(),
            _ => Ok(()),
        };
        self.world.leave();
        outcome
    }

    /// [`leave`](Self::leave) for a caller that cannot return an error.
    pub fn leave_or_warn(&self) {
        if let Err(error) = self.leave() {
            warn(&error.to_string());
        }
    }
}

impl State {
    /// Says farewell on every link, and returns the first loss that is known.
    fn close_links(&mut self) -> Result<()> {
        self.end_all(&closed());
        self.world.finish_dials(CHANNEL, DIAL_TIME);
        if !self.world.offered(CHANNEL).is_empty() {
            self.make_peers();
            self.accept_links();
        }
        let mut outcome = Ok(());
        for rank in 0..self.peers.len() {
            if self.peers[rank].is_connected() {
                outcome = outcome.and(self.close_link(rank));
            }
        }
        self.check_all_received().and(outcome)
    }

    /// Says farewell to a peer, and returns an error if it has left without reading all our messages.
    fn close_link(&mut self, rank: usize) -> Result<()> {
        let has_said_goodbye = self.world.has_said_goodbye(rank);
        if self.world.has_left(rank) {
            self.read_to_end(rank);
        } else {
            self.read_available(rank);
            let peer = &mut self.peers[rank];
            let envelopes = peer.received;
            // SAFETY: a farewell has no payload.
            unsafe { peer.write(Frame::Farewell { envelopes }, 0) };
            peer.flush();
            // If the peer leaves at this same moment, at least one of the two now sees the other's last frames.
            self.read_available(rank);
        }
        let peer = &self.peers[rank];
        // A rank that says goodbye has said farewell on every link that it had taken, if there was room.
        let has_never_taken_link = has_said_goodbye && peer.frames_read == 0;
        match peer.farewell.or(has_never_taken_link.then_some(0)) {
            Some(read) if read < peer.sent => Err(Error::Unreceived {
                sender: self.world.rank(),
                receiver: rank,
                count: peer.sent - read,
                first_tag: None,
            }),
            _ => Ok(()),
        }
    }

    fn check_all_received(&self) -> Result<()> {
        let mut unreceived = self.unexpected.iter().filter(|message| !message.was_seen);
        let Some(first) = unreceived.next() else {
            return Ok(());
        };
        let later = unreceived.filter(|message| message.source == first.source);
        Err(Error::Unreceived {
            sender: first.source,
            receiver: self.world.rank(),
            count: 1 + later.count() as u64,
            first_tag: Some(first.envelope.tag),
        })
    }

    /// Notices peers that have left, and links that were reset although their peer has not left.
    pub fn review_peers(&mut self) {
        for rank in 0..self.peers.len() {
            if self.has_ended() {
                return;
            }
            let peer = &self.peers[rank];
            if !self.world.has_left(rank) {
                let hang_up = peer.hang_up.as_ref();
                let is_reset = |hang_up: &&HangUp| hang_up.error.kind() != ErrorKind::UnexpectedEof;
                if hang_up
                    .filter(is_reset)
                    .is_some_and(|it| it.at.elapsed() > LEAVING_TIME)
                {
                    self.lose(rank);
                }
            } else if !peer.is_gone {
                // A peer's links are all offered before it counts as having left.
                self.accept_links();
                let peer = &mut self.peers[rank];
                let is_drained =
                    !peer.is_connected() || peer.shares_memory() && matches!(peer.peek(), Ok(None));
                if is_drained {
                    self.end_link(rank, ErrorKind::UnexpectedEof.into());
                }
            }
        }
    }

    /// Reads all that a peer sent before it hung up. Over TCP this waits for what is still in the network.
    #[cold]
    fn read_to_end(&mut self, rank: usize) {
        let mut last_heard = Instant::now();
        while !self.peers[rank].is_gone {
            if self.read_available(rank) {
                last_heard = Instant::now();
                continue;
            }
            let peer = &mut self.peers[rank];
            let may_bring_more =
                !(peer.is_gone || peer.shares_memory()) && last_heard.elapsed() < LEAVING_TIME;
            let socket = peer.link().filter(|_| may_bring_more);
            match socket.map(|link| link.park(Interest::Read)) {
                Some(Ok(interest)) => os::wait(&[interest], LONGEST_SLEEP),
                _ => self.end_link(rank, ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    /// Nothing more can come from `rank`, so the receives that need it end, and the sends to it fail.
    #[cold]
    pub fn end_link(&mut self, rank: usize, error: io::Error) {
        let peer = &mut self.peers[rank];
        if std::mem::replace(&mut peer.is_gone, true) {
            return;
        }
        self.gone += 1;
        if error.kind() == ErrorKind::InvalidData && !self.has_ended() {
            let error = self.world.broken(rank, error);
            self.fail(error);
            return;
        }
        let peer = &mut self.peers[rank];
        peer.note_hang_up(error);
        let mut ids = Vec::from_iter(std::mem::take(&mut peer.filling).into_values());
        let is_last = self.gone_source(None).is_some();
        let needs_rank = |pattern: Pattern| pattern.source.map_or(is_last, |it| it == rank);
        ids.extend(self.posted.take_chosen(needs_rank));
        for id in ids {
            self.finish(id, Outcome::SourceGone(rank));
        }
        self.changes += 1;
        self.needs_wakeup = true;
        self.fail_sends(rank);
    }

    /// Ends the communicator if a send to this peer, which has hung up, is unfinished. The receives that are posted
    /// get its last messages first.
    #[cold]
    pub fn fail_sends(&mut self, to: usize) {
        if self.peers[to].has_sends() && !self.has_ended() {
            self.read_to_end(to);
            if !self.has_ended() {
                self.lose(to);
            }
        }
        self.peers[to].replies.clear();
    }

    /// Forgets a finished transfer whose handle is gone. If it is a send that its destination's departure has failed,
    /// a warning stands in for the error.
    pub fn remove_detached(&mut self, id: TransferId) {
        let transfer = self.get(id).map(|entry| entry.transfer);
        if let Some(Outcome::Failed(error)) = self.remove(id)
            && let Some(Transfer::Send(send)) = transfer
            && matches!(*error, Error::Lost { rank, .. } if rank == send.to)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let rank = self.world.rank();
            warn(&format!(
                "a send that rank {rank} did not wait for has failed: {error}"
            ));
        }
    }

    /// If no more messages can come from `source`, or for any source from any other rank, a rank that is gone.
    #[inline]
    pub fn gone_source(&self, source: Option<usize>) -> Option<usize> {
        match source {
            _ if self.gone == 0 => None,
            Some(source) => self.peers[source].is_gone.then_some(source),
            None if self.gone + 1 < self.peers.len() => None,
            None => self.peers.iter().position(|peer| peer.is_gone),
        }
    }

    /// Ends the communicator because a call needs `rank`, whose link has closed.
    #[cold]
    pub fn lose(&mut self, rank: usize) -> Error {
        let hang_up = self.peers[rank].hang_up.take();
        let cause = hang_up.map_or(ErrorKind::UnexpectedEof.into(), |hang_up| hang_up.error);
        let error = self.world.broken(rank, cause);
        self.fail(error)
    }

    /// Finishes a transfer that is started after the communicator has ended.
    #[cold]
    pub fn finish_after_end(&mut self, id: TransferId) {
        let found = match self.entry(id).transfer {
            Transfer::Receive(receive) => self.find_after_end(receive.pattern),
            Transfer::Send(_) => Err(self.ending_error()),
        };
        match found {
            Ok(message) => self.deliver_unexpected(id, message),
            Err(error) => self.finish_with(id, error),
        }
    }

    /// The whole message that a departed rank has sent and `pattern` accepts, or else the error that has ended the
    /// communicator. Only a lost rank leaves the others' messages to be trusted: a mismatch or damage does not.
    #[cold]
    pub fn find_after_end(&mut self, pattern: Pattern) -> Result<Message> {
        let error = self.ending_error();
        if !matches!(error, Error::Lost { .. }) {
            return Err(error);
        }
        let sources = pattern.source.map_or(0..self.peers.len(), |it| it..it + 1);
        for source in sources {
            if !(self.peers[source].is_gone || self.world.has_left(source)) {
                continue;
            }
            if self.world.offered(CHANNEL).contains(&source) {
                self.connect(source);
            }
            self.read_to_end(source);
            let oldest = self.unexpected.find(pattern.with_source(source), 0);
            if let Some(&message) = oldest.filter(|message| message.is_complete()) {
                return Ok(message);
            }
        }
        Err(error)
    }

    fn ending_error(&self) -> Error {
        self.ending.clone().unwrap_or_else(closed)
    }
}
