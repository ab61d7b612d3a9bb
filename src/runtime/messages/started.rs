//! The handle to transfers that were started together.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::engine::Engine;
use super::state::{Entry, Owner, State};
use super::timeout::Blocked;
use super::transfer::{Transfer, TransferId};
use super::wait::Limits;
use crate::types::error::Result;

pub(super) type Ids = SmallVec<[TransferId; 2]>;

/// Transfers that were started together. A send that finished at once has no id.
///
/// Their buffers belong to the engine until [`take_outcome`](Self::take_outcome) or
/// [`block`](Self::block) has returned. Dropping the handle does nothing.
#[derive(Clone)]
#[must_use]
pub(crate) struct Started {
    engine: Arc<Engine>,
    ids: Ids,
}

impl Started {
    #[inline(always)]
    pub(super) fn new(engine: Arc<Engine>) -> Self {
        let ids = Ids::new();
        Self { engine, ids }
    }

    #[inline(always)]
    pub(super) fn ids_mut(&mut self) -> &mut Ids {
        &mut self.ids
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Waits until all have finished or a limit is reached, and says whether they have finished.
    pub fn wait(&self, limits: &mut Limits) -> bool {
        if self.ids.is_empty() {
            return true;
        }
        let Ok(mut state) = self.engine.lock_checked() else {
            return true;
        };
        // An error ends every transfer.
        let is_done = state.wait_for_all(&self.ids, limits) != Ok(false);
        if is_done {
            self.note_seen(&mut state);
        }
        is_done
    }

    /// The caller knows now that the receives are done. So it may send from their buffers, and leaving need not
    /// report their messages if it drops this handle.
    fn note_seen(&self, state: &mut State) {
        for &id in &self.ids {
            state.release_range(id);
            if let Some((message, _)) = state.get(id).and_then(|entry| entry.matched.as_mut()) {
                message.was_seen = true;
            }
        }
    }

    /// Waits until all have finished, and returns the first error. Nothing of them remains in the engine.
    #[inline]
    pub fn take_outcome(&self) -> Result<()> {
        match self.ids.is_empty() {
            true => Ok(()),
            false => self.engine.take_outcome(&self.ids),
        }
    }

    /// [`take_outcome`](Self::take_outcome) for a blocking call, whose thread also serves `others`.
    pub fn block(&self, others: &[&Engine]) -> Result<()> {
        match self.ids.is_empty() {
            true => Ok(()),
            false => self.engine.lock_checked()?.block(&self.ids, others),
        }
    }

    pub fn has_outcome_to_take(&self) -> bool {
        let state = self.engine.lock_checked();
        state.is_ok_and(|mut state| self.ids.iter().any(|&id| state.get(id).is_some()))
    }

    /// Undoes the receives among them. Sends go on.
    pub fn cancel_receives(&self) {
        self.cancel(|_| true);
    }

    pub fn cancel_unfinished_receives(&self) {
        self.cancel(|entry| entry.outcome.is_none());
    }

    fn cancel(&self, is_chosen: impl Fn(&Entry) -> bool) {
        if self.ids.is_empty() {
            return;
        }
        let Ok(mut state) = self.engine.lock_checked() else {
            return;
        };
        // The youngest goes first, so that it does not get the message that an older one gives back.
        for &id in self.ids.iter().rev() {
            let entry = state.get(id).filter(|entry| is_chosen(entry));
            if let Some(Transfer::Receive(_)) = entry.map(|entry| entry.transfer) {
                state.cancel_receive(id);
                state.remove(id);
            }
        }
    }

    /// Lets them run on without a handle. The engine keeps `owner()` while any is unfinished.
    pub fn detach(&self, owner: impl FnOnce() -> Owner) {
        if self.ids.is_empty() {
            return;
        }
        let owner = owner();
        let Ok(mut state) = self.engine.lock_checked() else {
            return;
        };
        for &id in &self.ids {
            if state.is_finished(id) {
                state.remove_detached(id);
            } else {
                state.entry(id).extras().owner = Some(Arc::clone(&owner));
            }
        }
    }

    /// Their number in the order in which work finishes, if all have finished. If not, `waker` replaces the one
    /// that is called when that may have changed.
    pub fn watch(&self, waker: Option<&Waker>) -> Option<u64> {
        let Ok(mut state) = self.engine.lock_checked() else {
            return Some(0);
        };
        let order = self.finish_order(&mut state);
        if let Some(&id) = self.ids.iter().find(|&&id| !state.is_finished(id)) {
            let was_awaited = state.awaited > 0;
            let old = state.set_waker(id, waker.cloned());
            if !was_awaited && state.awaited > 0 {
                state.threads().unpark_progress();
            }
            drop(state);
            drop(old); // That may drop a task, and with it a handle that needs the lock.
        }
        order
    }

    fn finish_order(&self, state: &mut State) -> Option<u64> {
        self.ids
            .iter()
            .try_fold(0, |latest, &id| match state.get(id) {
                Some(entry) if entry.outcome.is_none() => None,
                Some(entry) => Some(entry.finish_order.max(latest)),
                None => Some(latest),
            })
    }

    /// Waits until one of `all`, which share an engine, has finished. Returns the index of the one that
    /// finished first, or `None` if a limit ends the wait.
    pub fn wait_any(all: &[&Self], limits: &mut Limits) -> Option<usize> {
        let engine = &all.first()?.engine;
        let Ok(mut state) = engine.lock_checked() else {
            return Some(0);
        };
        let mut changes = None;
        let mut accepts_any = false;
        let progress = |state: &mut State| all.iter().map(|it| state.progress_of(&it.ids)).sum();
        let first = state.wait(limits, &progress, |state| {
            let has_moved = state.poll_all();
            if changes.replace(state.changes) != Some(state.changes) {
                let orders = all.iter().map(|started| started.finish_order(state));
                let done = orders.zip(0..).filter_map(|(order, at)| Some((order?, at)));
                if let Some((_, at)) = done.min() {
                    return Break(at);
                }
                accepts_any = all
                    .iter()
                    .any(|it| it.first_unfinished(state).peer().is_none());
            }
            let transfer = all[0].first_unfinished(state);
            Continue(Blocked {
                peer: transfer.peer().filter(|_| all.len() == 1),
                accepts_any,
                envelope: transfer.envelope(),
                has_moved,
            })
        });
        let first = first.unwrap_or(Some(0))?;
        all[first].note_seen(&mut state);
        Some(first)
    }

    fn first_unfinished(&self, state: &mut State) -> Transfer {
        let id = self.ids.iter().find(|&&id| !state.is_finished(id));
        state.entry(*id.expect("one is unfinished")).transfer
    }

    /// Ends the communicator if a caller has waited for these, among other work, for longer than its timeout.
    pub fn check_timeout(&self, since: Instant) {
        if !self.wait(&mut Limits::within(Duration::ZERO)) {
            let mut state = self.engine.lock();
            if self.finish_order(&mut state).is_none() {
                let transfer = self.first_unfinished(&mut state);
                let blocked = Blocked {
                    peer: None,
                    accepts_any: transfer.peer().is_none(),
                    envelope: transfer.envelope(),
                    has_moved: false,
                };
                state.check_timeout(&blocked, since);
            }
        }
    }
}
