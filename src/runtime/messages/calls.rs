//! Starting transfers, and the calls that block.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::engine::{Engine, Guard};
use super::links::Found;
use super::receive::report;
use super::send::SentAtOnce;
use super::started::{Ids, Started};
use super::state::{State, nothing_from_itself};
use super::transfer::{Envelope, Pattern, Receive, Send, Status, Transfer, TransferId};
use super::wait::{Blocked, Limits};
use crate::types::element::Element;
use crate::types::error::{Error, Result};

impl Engine {
    /// Starts transfers together. A send whose buffer one of the receives overwrites sends what the buffer
    /// held before.
    ///
    /// # Safety
    /// Every rank that they name exists. Until each has finished, a send's buffer is readable and nothing but
    /// this engine writes it. A receive's room and status are the engine's alone until it has been removed.
    pub unsafe fn start(self: &Arc<Self>, transfers: &[Transfer]) -> Result<Started> {
        let mut state = self.enter()?;
        // SAFETY: the caller's promise.
        let ids = unsafe { state.start(transfers) }?;
        if ids.iter().any(|&id| !state.is_finished(id)) {
            let is_long = transfers.iter().any(|it| !state.is_eager(it.envelope()));
            state.hand_over(is_long);
        }
        drop(state);
        Ok(Started::new(Arc::clone(self), ids))
    }

    /// # Safety
    /// As for [`start`](Self::start), until this returns.
    #[inline(always)]
    pub unsafe fn send(self: &Arc<Self>, send: &Send) -> Result<()> {
        let mut state = self.enter()?;
        // SAFETY: the caller's promise.
        let ids = match unsafe { state.send_at_once(send) } {
            SentAtOnce::Yes => return Ok(()),
            SentAtOnce::Backlogged(id) => Ids::from_elem(id, 1),
            // SAFETY: the caller's promise.
            SentAtOnce::No => unsafe { state.start(&[Transfer::Send(*send)]) }?,
        };
        self.complete(state, ids)
    }

    /// # Safety
    /// As for [`start`](Self::start), until this returns.
    #[inline(always)]
    pub unsafe fn receive(self: &Arc<Self>, receive: &Receive) -> Result<()> {
        let mut state = self.enter()?;
        let may_overlap = receive.may_overlap && !state.send_ranges.is_empty();
        if !(state.is_traced || may_overlap) {
            let mut interrupt = || self.check_interrupt();
            let mut limits = Limits {
                give_up: Some(&mut interrupt),
                ..Limits::default()
            };
            if let Some(source) = state.only_source(receive.pattern.source)
                && state.unexpected.find(receive.pattern, 0).is_none()
            {
                state.expect(source, receive.expected().bytes());
            }
            let found = self.wait(state, &mut limits, |state| {
                let mut has_moved = false;
                // SAFETY: the caller's promise.
                match unsafe { state.look_for(receive, &mut has_moved) } {
                    Found::Nothing if has_moved || !state.would_wait_in_vain(receive.pattern) => {
                        Continue(Blocked {
                            peer: receive.pattern.source,
                            accepts_any: receive.pattern.source.is_none(),
                            envelope: receive.expected(),
                            has_moved,
                        })
                    }
                    found => Break(found),
                }
            })?;
            if let Some(Found::Delivered(status)) = found {
                // SAFETY: the caller's promise.
                unsafe { report(receive, status) };
                return Ok(());
            }
            state = self.enter()?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_and_complete(state, receive) }
    }

    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn post_and_complete(
        self: &Arc<Self>,
        mut state: Guard,
        receive: &Receive,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let ids = unsafe { state.start(&[Transfer::Receive(*receive)]) }?;
        self.complete(state, ids)
    }

    #[inline(never)]
    fn complete(self: &Arc<Self>, state: Guard, ids: Ids) -> Result<()> {
        drop(state);
        Started::new(Arc::clone(self), ids).block(&[])
    }

    /// The status of the message that a receive with this pattern would take, once there is one.
    pub fn probe(self: &Arc<Self>, pattern: Pattern, limits: Limits) -> Result<Option<Status>> {
        let mut interrupt = || self.check_interrupt();
        let mut limits = Limits {
            give_up: Some(&mut interrupt),
            ..limits
        };
        let has_deadline = limits.deadline.is_some();
        let found = self.wait(self.enter()?, &mut limits, |state| {
            let is_known = |state: &State| state.unexpected.find(pattern, 0).is_some();
            let has_moved = match pattern.source {
                Some(source) => !is_known(state) && state.poll(source),
                None => state.poll_all(),
            };
            if let Some(message) = state.unexpected.find(pattern, state.next_source) {
                return Break(Ok(message.envelope.status(message.source)));
            }
            if !has_deadline && state.would_wait_in_vain(pattern) {
                return Break(Err(match state.gone_source(pattern.source) {
                    Some(source) => state.lose(source),
                    None => nothing_from_itself(state.world.rank()),
                }));
            }
            Continue(Blocked {
                peer: pattern.source,
                accepts_any: pattern.source.is_none(),
                envelope: Envelope {
                    tag: pattern.tag.unwrap_or(0),
                    format: u8::FORMAT,
                    len: 0,
                },
                has_moved,
            })
        });
        found?.transpose()
    }

    /// Waits for every transfer that has been started.
    pub fn finish_all(&self) -> Result<()> {
        if self.waker.get().is_none() {
            return Ok(());
        }
        let ids = self.lock_checked()?.unfinished_ids();
        self.block_on(&ids, &[])
    }

    /// Waits for transfers on behalf of a blocking call, which the user can interrupt.
    pub(super) fn block_on(&self, ids: &[TransferId], others: &[&Engine]) -> Result<()> {
        let mut interrupt = || self.check_interrupt();
        let mut limits = Limits {
            deadline: None,
            give_up: Some(&mut interrupt),
            others,
        };
        self.wait_for_all(ids, &mut limits).map(drop)
    }

    /// Waits until all these transfers have finished, and says whether they have.
    pub(super) fn wait_for_all(&self, ids: &[TransferId], limits: &mut Limits) -> Result<bool> {
        let mut rest = ids;
        let mut is_first_poll = limits.deadline.is_none() && limits.others.is_empty();
        let finished = self.wait(self.lock_checked()?, limits, |state| {
            let mut has_moved = None;
            loop {
                while let [first, later @ ..] = rest
                    && state.is_finished(*first)
                {
                    rest = later;
                }
                let Some(&first) = rest.first() else {
                    return Break(());
                };
                let transfer = &state.entry(first).transfer;
                let peer = transfer.peer();
                if let Some(has_moved) = has_moved {
                    return Continue(Blocked {
                        peer,
                        accepts_any: peer.is_none(),
                        envelope: transfer.envelope(),
                        has_moved,
                    });
                }
                if std::mem::take(&mut is_first_poll)
                    && let Some(peer) = peer
                {
                    let bytes = transfer.envelope().bytes();
                    state.expect(peer, bytes);
                }
                has_moved = Some(match peer {
                    Some(peer) if state.unfinished == 1 => state.poll(peer),
                    _ => state.poll_all(),
                });
            }
        });
        Ok(finished?.is_some())
    }

    /// Aborts the communicator if the user wants a blocking call to end. The wait then ends with that error.
    fn check_interrupt(&self) -> bool {
        if self.is_interrupted() {
            self.world.abort();
        }
        false
    }
}

impl State {
    /// # Safety
    /// As for [`Engine::start`].
    unsafe fn start(&mut self, transfers: &[Transfer]) -> Result<Ids> {
        if let [Transfer::Send(send)] = transfers {
            // SAFETY: the caller's promise.
            match unsafe { self.send_at_once(send) } {
                SentAtOnce::Yes => return Ok(Ids::new()),
                SentAtOnce::Backlogged(id) => return Ok(Ids::from_elem(id, 1)),
                SentAtOnce::No => {}
            }
        }
        let is_send = |transfer: &Transfer| matches!(transfer, Transfer::Send(_));
        let ranges = |of_sends: bool| {
            let chosen = transfers.iter().filter(move |it| is_send(it) == of_sends);
            chosen.filter_map(Transfer::shared_range)
        };
        if let Some(range) = ranges(true).find(|it| self.receive_ranges.overlapping(it).is_some()) {
            return Err(Error::Invalid(format!(
                "send: the buffer {range:#x?} overlaps that of a receive which has been started and not waited \
                 for; start the send first, or both in one group"
            )));
        }
        let ids = Ids::from_iter(transfers.iter().map(|&transfer| self.insert(transfer)));
        for range in ranges(false) {
            while let Some(send) = self.send_ranges.overlapping(&range) {
                self.copy_payload(send);
            }
        }
        // Receives go first, so that a message to this rank itself needs no buffer.
        for (transfer, &id) in transfers.iter().zip(&ids) {
            if !is_send(transfer) && !self.has_ended() {
                self.post(id);
            }
        }
        for (transfer, &id) in transfers.iter().zip(&ids) {
            if is_send(transfer) && !self.has_ended() {
                self.queue_send(id);
            }
        }
        Ok(ids)
    }

    /// The rank from which a message must come, if there is only one.
    #[inline(always)]
    fn only_source(&self, source: Option<usize>) -> Option<usize> {
        source.or((self.peers.len() == 2).then(|| 1 - self.world.rank()))
    }

    /// Whether a blocking call would wait in vain for another message with this pattern.
    #[inline(always)]
    fn would_wait_in_vain(&self, pattern: Pattern) -> bool {
        self.gone_source(pattern.source).is_some() || self.is_only_from_itself(pattern)
    }

    #[inline(always)]
    pub fn is_only_from_itself(&self, pattern: Pattern) -> bool {
        pattern.source == Some(self.world.rank()) || self.peers.len() == 1
    }
}
