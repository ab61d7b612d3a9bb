//! The handle to transfers that were started together.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::engine::Engine;
use super::state::{Entry, Outcome, Owner, State, nothing_from_itself};
use super::transfer::{Transfer, TransferId};
use super::wait::{Blocked, Limits};
use crate::types::error::{Error, Result};

pub(super) type Ids = SmallVec<[TransferId; 1]>;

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
    pub(super) fn new(engine: Arc<Engine>, ids: Ids) -> Self {
        Self { engine, ids }
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// Waits until all have finished or a limit is reached, and says whether they have finished.
    pub fn wait(&self, limits: &mut Limits) -> bool {
        // An error ends every transfer.
        let is_done =
            self.ids.is_empty() || self.engine.wait_for_all(&self.ids, limits) != Ok(false);
        if is_done {
            self.release_ranges();
        }
        is_done
    }

    /// The caller knows now that the receives are done, so it may send from their buffers.
    fn release_ranges(&self) {
        if !self.ids.is_empty()
            && let Ok(mut state) = self.engine.lock_checked()
        {
            self.ids.iter().for_each(|&id| state.release_range(id));
        }
    }

    /// Waits until all have finished, and returns the first error. Nothing of them remains in the engine.
    pub fn take_outcome(&self) -> Result<()> {
        if self.ids.is_empty() {
            return Ok(());
        }
        let waited = self.engine.wait_for_all(&self.ids, &mut Limits::default());
        let outcome = self.engine.lock_checked()?.take_outcomes(&self.ids);
        outcome.and(waited.map(drop))
    }

    /// [`take_outcome`](Self::take_outcome) for a blocking call, whose thread also serves `others`.
    pub fn block(&self, others: &[&Engine]) -> Result<()> {
        if self.ids.is_empty() {
            return Ok(());
        }
        let mut state = self.engine.lock_checked()?;
        for &id in &self.ids {
            if let Some(entry) = state.get(id).filter(|entry| entry.outcome.is_none())
                && let Transfer::Receive(receive) = entry.transfer
                && state.is_only_from_itself(receive.pattern)
            {
                state.posted.remove(receive.pattern, id);
                let error = nothing_from_itself(state.world.rank());
                state.finish(id, Outcome::Failed(error));
            }
        }
        drop(state);
        // The user's interrupt may panic, and the engine must not go on using the caller's buffers.
        let guard = BorrowGuard(&self.engine);
        let waited = self.engine.block_on(&self.ids, others);
        guard.disarm();
        let outcome = self.engine.lock().take_outcomes(&self.ids);
        outcome.and(waited)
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
                state.remove(id);
            } else {
                state.entry(id).owner = Some(Arc::clone(&owner));
            }
        }
    }

    /// Their place in the order in which work finishes, if all have finished. If not, `waker` replaces the one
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
        let Ok(state) = engine.lock_checked() else {
            return Some(0);
        };
        let mut changes = None;
        let mut accepts_any = false;
        let first = engine.wait(state, limits, |state| {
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
        all[first].release_ranges();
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
                _ = self.engine.check_timeout(&blocked, since);
                _ = state.check();
            }
        }
    }
}

/// Ends the communicator unless it is disarmed. The engine then lets go of every buffer, so a call that
/// borrows buffers can be left early, by a panic or a fatal error.
pub(crate) struct BorrowGuard<'e>(pub &'e Engine);

impl BorrowGuard<'_> {
    pub fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for BorrowGuard<'_> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.lock_checked() {
            let rank = state.world.rank();
            let cause = "it panicked during a call".into();
            state.fail(Error::Lost { rank, cause });
        }
    }
}
