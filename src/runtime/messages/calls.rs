//! Starting transfers, and the calls that block.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::engine::{Engine, Guard};
use super::links::Found;
use super::receive::report;
use super::send::SentAtOnce;
use super::started::{Ids, Started};
use super::state::{State, nothing_from_itself};
use super::timeout::{Blocked, NO_PROGRESS};
use super::transfer::{Envelope, Pattern, Receive, Send, Status, Transfer, TransferId};
use super::wait::Limits;
use crate::types::element::Element;
use crate::types::error::{Error, Result};

impl Engine {
    /// Starts transfers together. A send whose buffer one of the receives overwrites sends what the buffer
    /// held before.
    ///
    /// # Safety
    /// Every rank that they name exists. Until each has finished, a send's buffer is readable and nothing but
    /// this engine writes it. A receive's room and status are the engine's alone until it has been removed.
    #[inline(always)]
    pub unsafe fn start(self: &Arc<Self>, transfers: &[Transfer]) -> Result<Started> {
        let mut started = Started::new(Arc::clone(self));
        // SAFETY: the caller's promise.
        unsafe { self.start_into(transfers, started.ids_mut()) }?;
        Ok(started)
    }

    /// # Safety
    /// As for [`start`](Self::start).
    unsafe fn start_into(self: &Arc<Self>, transfers: &[Transfer], ids: &mut Ids) -> Result<()> {
        let mut state = self.enter_to_receive()?;
        // SAFETY: the caller's promise.
        unsafe { state.start(transfers, ids) }?;
        if ids.iter().any(|&id| !state.is_finished(id)) {
            let is_long = transfers.iter().any(|it| !state.is_eager(it.envelope()));
            state.hand_over(is_long);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`start`](Self::start), until this returns.
    #[inline(never)]
    pub unsafe fn send(self: &Arc<Self>, send: &Send) -> Result<()> {
        let mut state = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            match state.send_at_once(send) {
                SentAtOnce::Yes => Ok(()),
                SentAtOnce::Backlogged(id) => state.block(&[id], &[]),
                SentAtOnce::No => state.start_and_block(&[Transfer::Send(*send)]),
            }
        }
    }

    /// # Safety
    /// As for [`start`](Self::start), until this returns.
    #[inline(never)]
    pub unsafe fn receive(self: &Arc<Self>, receive: &Receive) -> Result<()> {
        let mut state = self.enter_to_receive()?;
        let may_overlap = receive.may_overlap && !state.send_ranges.is_empty();
        if !(state.is_traced || may_overlap || state.has_ended()) {
            if let Some(source) = state.only_source(receive.pattern.source)
                && state.unexpected.find(receive.pattern, 0).is_none()
            {
                state.expect(source, receive.expected().bytes());
            }
            // SAFETY: the caller's promise.
            let found = match unsafe { state.look_for(receive, &mut false) } {
                // SAFETY: the caller's promise.
                Found::Nothing => unsafe { state.wait_for_message(receive) },
                found => found,
            };
            if let Found::Delivered(status) = found {
                // SAFETY: the caller's promise.
                unsafe { report(receive, status) };
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { state.start_and_block(&[Transfer::Receive(*receive)]) }
    }

    /// Starts transfers together, and waits for them.
    ///
    /// # Safety
    /// As for [`start`](Self::start), until this returns.
    pub unsafe fn run(self: &Arc<Self>, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enter_to_receive()?.start_and_block(transfers) }
    }

    /// Waits for started transfers, forgets them, and returns the first error among them.
    pub(super) fn take_outcome(&self, ids: &[TransferId]) -> Result<()> {
        let mut state = self.lock_checked()?;
        if !state.finish_soon(ids) {
            // An error ends every transfer, so their outcomes hold it.
            _ = state.wait_for_all(ids, &mut Limits::default());
        }
        state.take_outcomes(ids)
    }

    /// The status of the message that a receive with this pattern would take, once there is one.
    pub fn probe(self: &Arc<Self>, pattern: Pattern, limits: Limits) -> Result<Option<Status>> {
        let mut interrupt = || self.check_interrupt();
        let mut limits = Limits {
            give_up: Some(&mut interrupt),
            ..limits
        };
        let has_deadline = limits.deadline.is_some();
        let mut state = self.enter_to_receive()?;
        let found = state.wait(&mut limits, NO_PROGRESS, |state| {
            if state.has_ended() {
                return Break(state.find_after_end(pattern));
            }
            let is_known = |state: &State| state.unexpected.find(pattern, 0).is_some();
            let has_moved = match pattern.source {
                Some(source) => !is_known(state) && state.poll(source),
                None => state.poll_all(),
            };
            if let Some(&message) = state.unexpected.find(pattern, state.next_source) {
                return Break(Ok(message));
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
        let message = found?.transpose()?;
        Ok(message.map(|message| message.envelope.status(message.source)))
    }

    /// Waits for every transfer that has been started.
    pub fn finish_all(&self) -> Result<()> {
        if self.waker.get().is_none() {
            return Ok(());
        }
        let mut state = self.lock_checked()?;
        let ids = state.unfinished_ids();
        state.wait_interruptibly(&ids, &[])
    }

    /// Aborts the communicator if the user wants a blocking call to end. The wait then ends with that error.
    fn check_interrupt(&self) -> bool {
        if self.is_interrupted() {
            self.world.abort();
        }
        false
    }
}

impl Guard<'_> {
    /// Waits until a blocking receive has a message. It finds nothing if none can come, or if the communicator ends.
    ///
    /// # Safety
    /// The receive's room is the engine's during this call.
    #[inline(never)]
    unsafe fn wait_for_message(&mut self, receive: &Receive) -> Found {
        let engine = self.engine;
        let mut interrupt = || engine.check_interrupt();
        let mut limits = Limits {
            give_up: Some(&mut interrupt),
            ..Limits::default()
        };
        let found = self.wait(&mut limits, NO_PROGRESS, |state| {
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
        });
        found.ok().flatten().unwrap_or(Found::Nothing)
    }

    /// # Safety
    /// As for [`Engine::start`], until this returns.
    #[inline(never)]
    unsafe fn start_and_block(&mut self, transfers: &[Transfer]) -> Result<()> {
        let mut ids = Ids::new();
        // SAFETY: the caller's promise.
        unsafe { self.start(transfers, &mut ids) }?;
        self.block(&ids, &[])
    }

    /// [`Engine::take_outcome`] for a blocking call, whose thread also serves `others`.
    #[inline(never)]
    pub fn block(&mut self, ids: &[TransferId], others: &[&Engine]) -> Result<()> {
        if !(others.is_empty() && self.finish_soon(ids)) {
            self.refuse_receives_from_itself(ids);
            // An error ends every transfer, so their outcomes hold it.
            _ = self.wait_interruptibly(ids, others);
        }
        self.take_outcomes(ids)
    }

    /// Gives each unfinished transfer a moment and one poll, and says whether all have finished. For short messages
    /// that is usually the whole wait.
    #[inline(always)]
    fn finish_soon(&mut self, ids: &[TransferId]) -> bool {
        self.threads().calls += 1;
        let state = &mut **self;
        for &id in ids {
            let Some(entry) = state.get(id).filter(|entry| entry.outcome.is_none()) else {
                continue;
            };
            let bytes = entry.transfer.envelope().bytes();
            let peer = entry.transfer.peer();
            let Some(peer) = state.only_source(peer) else {
                return false;
            };
            state.expect(peer, bytes);
            if !(state.poll(peer) && state.is_finished(id)) {
                return false;
            }
        }
        true
    }

    /// [`wait_for_all`](Self::wait_for_all) on behalf of a blocking call, which the user can interrupt.
    fn wait_interruptibly(&mut self, ids: &[TransferId], others: &[&Engine]) -> Result<()> {
        let engine = self.engine;
        let mut interrupt = || engine.check_interrupt();
        let mut limits = Limits {
            deadline: None,
            give_up: Some(&mut interrupt),
            others,
        };
        self.wait_for_all(ids, &mut limits).map(drop)
    }

    /// Waits until all these transfers have finished, and says whether they have.
    pub fn wait_for_all(&mut self, ids: &[TransferId], limits: &mut Limits) -> Result<bool> {
        let mut rest = ids;
        let finished = self.wait(limits, &|state| state.progress_of(ids), |state| {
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
                has_moved = Some(match peer {
                    Some(peer) if state.unfinished == 1 => state.poll(peer),
                    _ => state.poll_all(),
                });
            }
        });
        Ok(finished?.is_some())
    }
}

impl State {
    /// Starts transfers, and adds the ids of those that need waiting for to `ids`, which is empty.
    ///
    /// # Safety
    /// As for [`Engine::start`].
    #[inline(always)]
    unsafe fn start(&mut self, transfers: &[Transfer], ids: &mut Ids) -> Result<()> {
        if !self.receive_ranges.is_empty() {
            self.check_send_buffers(transfers)?;
        }
        // Short sends go out first, so that they travel while the receives are posted. Once one send has to be
        // queued, the later ones are too, or they could overtake it.
        let mut queued = Ids::new();
        for transfer in transfers {
            let Transfer::Send(send) = transfer else {
                continue;
            };
            let sent = match queued.is_empty() && !self.has_ended() {
                // SAFETY: the caller's promise.
                true => unsafe { self.send_at_once(send) },
                false => SentAtOnce::No,
            };
            match sent {
                SentAtOnce::Yes => {}
                SentAtOnce::Backlogged(id) => ids.push(id),
                SentAtOnce::No => queued.push(self.insert(transfer)),
            }
        }
        for transfer in transfers {
            let Transfer::Receive(receive) = transfer else {
                continue;
            };
            if !self.send_ranges.is_empty() {
                self.copy_overwritten_payloads(transfer);
            }
            let id = self.insert(transfer);
            ids.push(id);
            match self.has_ended() {
                true => self.finish_after_end(id),
                false => self.post(id, receive.pattern),
            }
        }
        // These follow the receives, so that a message to this rank itself needs no buffer.
        for &id in &queued {
            ids.push(id);
            if !self.has_ended() {
                self.queue_send(id);
            } else if !self.is_finished(id) {
                self.finish_after_end(id);
            }
        }
        Ok(())
    }

    /// Refuses a send from a buffer that a receive may be writing.
    fn check_send_buffers(&self, transfers: &[Transfer]) -> Result<()> {
        let sends = transfers
            .iter()
            .filter(|it| matches!(it, Transfer::Send(_)));
        let mut ranges = sends.filter_map(Transfer::shared_range);
        match ranges.find(|range| self.receive_ranges.overlapping(range).is_some()) {
            Some(range) => Err(Error::Invalid(format!(
                "send: the buffer {range:#x?} overlaps that of a receive which has been started and not waited \
                 for; start the send first, or both in one group"
            ))),
            None => Ok(()),
        }
    }

    /// Gives each unfinished send whose buffer `receive` will overwrite a copy to send.
    fn copy_overwritten_payloads(&mut self, receive: &Transfer) {
        let Some(range) = receive.shared_range() else {
            return;
        };
        while let Some(send) = self.send_ranges.overlapping(&range) {
            self.copy_payload(send);
        }
    }

    /// Fails the receives that wait for this rank itself, since its thread is about to block.
    fn refuse_receives_from_itself(&mut self, ids: &[TransferId]) {
        for &id in ids {
            if let Some(entry) = self.get(id).filter(|entry| entry.outcome.is_none())
                && let Transfer::Receive(receive) = entry.transfer
                && self.is_only_from_itself(receive.pattern)
            {
                self.posted.remove(receive.pattern, id);
                self.finish_with(id, nothing_from_itself(self.world.rank()));
            }
        }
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
    fn is_only_from_itself(&self, pattern: Pattern) -> bool {
        pattern.source == Some(self.world.rank()) || self.peers.len() == 1
    }
}
