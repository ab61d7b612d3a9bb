//! Making links and polling them.

use super::read::Pulled;
use super::state::State;
use super::transfer::{Receive, Status};
use crate::os::{Handle, Interest};
use crate::transport::Link;

/// The channel of the links that carry messages. Collectives have links of their own.
pub(super) const CHANNEL: u8 = 1;

/// What a blocking receive has found.
pub(super) enum Found {
    Nothing,
    /// Its message, which is in its room now.
    Delivered(Status),
    /// Its message, among the unexpected ones.
    Unexpected,
}

impl State {
    /// Adds a peer to those that are polled.
    pub fn activate(&mut self, peer: usize) {
        if let Err(at) = self.active.binary_search(&peer)
            && !self.has_ended()
        {
            self.active.insert(at, peer);
            self.needs_wakeup = true;
        }
    }

    /// Asks for the link to `peer`, and says whether it is there.
    #[cold]
    pub fn connect(&mut self, peer: usize) -> bool {
        let world = &self.world;
        let connection = world.connection(peer, CHANNEL, Link::segment_bytes(self.slot_bytes));
        let link = connection.and_then(|connection| {
            let is_lower = world.rank() < peer;
            let link = connection.map(|it| Link::new(it, self.slot_bytes, is_lower));
            link.transpose().map_err(|error| world.broken(peer, error))
        });
        match link {
            Ok(Some(link)) => {
                self.peers[peer].connect(link, self.slot_bytes);
                self.activate(peer);
                self.changes += 1;
                self.needs_wakeup = true;
            }
            Ok(None) => {}
            Err(error) => _ = self.fail(error),
        }
        self.peers[peer].is_connected()
    }

    /// Takes the links that senders have opened. A receiver opens none itself.
    #[inline]
    pub fn accept_links(&mut self) {
        for peer in self.world.offered(CHANNEL) {
            self.connect(peer);
        }
    }

    /// Reads one frame from `peer` and sends what there is room for. Sets `has_moved` if any byte moved.
    ///
    /// # Safety
    /// As for [`pull`](Self::pull).
    #[inline(always)]
    unsafe fn exchange(
        &mut self,
        peer: usize,
        blocking: Option<&Receive>,
        has_moved: &mut bool,
    ) -> Option<Status> {
        if self.has_ended() {
            return None;
        }
        let traffic = self.peers[peer].socket_traffic();
        // SAFETY: the caller's promise.
        let pulled = unsafe { self.pull(peer, blocking) };
        let has_pushed = self.peers[peer].has_output() && !self.has_ended() && self.push(peer);
        if pulled != Pulled::Nothing || has_pushed || self.peers[peer].socket_traffic() != traffic {
            *has_moved = true;
            self.needs_wakeup = true;
        }
        match pulled {
            Pulled::Delivered(status) => Some(status),
            _ => None,
        }
    }

    /// Polls one link, and says whether any byte moved.
    pub fn poll(&mut self, peer: usize) -> bool {
        if !self.peers[peer].is_connected() {
            self.accept_links();
        }
        let mut has_moved = false;
        // SAFETY: there is no blocking receive.
        unsafe { self.exchange(peer, None, &mut has_moved) };
        has_moved
    }

    /// Polls every link, and says whether any byte moved.
    pub fn poll_all(&mut self) -> bool {
        self.accept_links();
        let mut has_moved = false;
        let first = self.first_in_turn();
        for turn in 0..self.active.len() {
            if let Some(peer) = self.active_at(first + turn) {
                // SAFETY: there is no blocking receive.
                unsafe { self.exchange(peer, None, &mut has_moved) };
            }
        }
        has_moved
    }

    /// Looks for the message of a blocking receive: from each of its sources in turn, first among the
    /// unexpected messages and then in the link.
    ///
    /// # Safety
    /// The receive's room is the engine's during this call.
    #[inline(always)]
    pub unsafe fn look_for(&mut self, receive: &Receive, has_moved: &mut bool) -> Found {
        if let Some(source) = receive.pattern.source {
            if !self.peers[source].is_connected() {
                self.accept_links();
            }
            // SAFETY: the caller's promise.
            return unsafe { self.look_at(source, receive, has_moved) };
        }
        self.accept_links();
        let first = self.first_in_turn();
        for turn in 0..self.active.len() {
            // SAFETY: the caller's promise.
            let found = self
                .active_at(first + turn)
                .map(|source| unsafe { self.look_at(source, receive, has_moved) });
            if let Some(found @ (Found::Delivered(_) | Found::Unexpected)) = found {
                return found;
            }
        }
        Found::Nothing
    }

    /// # Safety
    /// As for [`look_for`](Self::look_for).
    #[inline(always)]
    unsafe fn look_at(&mut self, source: usize, receive: &Receive, has_moved: &mut bool) -> Found {
        let pattern = receive.pattern.with_source(source);
        if self.unexpected.find(pattern, 0).is_some() {
            return Found::Unexpected;
        }
        // SAFETY: the caller's promise, and no unexpected message from this source matches.
        match unsafe { self.exchange(source, Some(receive), has_moved) } {
            Some(status) => Found::Delivered(status),
            None if self.unexpected.find(pattern, 0).is_some() => Found::Unexpected,
            None => Found::Nothing,
        }
    }

    /// The index in `active` of the source whose turn it is.
    #[inline]
    fn first_in_turn(&self) -> usize {
        self.active.partition_point(|&peer| peer < self.next_source)
    }

    #[inline]
    fn active_at(&self, index: usize) -> Option<usize> {
        let wrapped = index.checked_sub(self.active.len()).unwrap_or(index);
        self.active.get(wrapped).copied()
    }

    /// Asks every link to wake this rank, and adds what to wait on to `interests`. The caller must poll
    /// once more before it sleeps.
    pub fn park(&mut self, interests: &mut Vec<(Handle, Interest)>) {
        for rank in self.active.clone() {
            let peer = &mut self.peers[rank];
            let is_gone = peer.is_gone;
            let is_backlogged = peer.is_backlogged;
            let Some(link) = peer.link().filter(|_| !is_gone) else {
                continue;
            };
            if is_backlogged {
                interests.extend(link.park(Interest::Write));
            }
            match link.park(Interest::Read) {
                Ok(interest) => interests.push(interest),
                Err(error) if matches!(link.peek(), Ok(None)) => self.end_link(rank, error),
                Err(_) => {} // What the peer sent before it hung up is read first.
            }
        }
    }

    pub fn unpark(&mut self) {
        for &rank in &self.active {
            self.peers[rank].link().into_iter().for_each(Link::unpark);
        }
    }
}
