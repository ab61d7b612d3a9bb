//! A value that one thread produces and others wait for, by blocking or as a future.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use super::messages::next_finish_order;
use crate::types::error::{Error, Result};

/// The producer's end.
pub(crate) struct Promise<T>(Arc<Promised<T>>);

/// The consumer's end.
pub(crate) struct Promised<T> {
    state: Mutex<State<T>>,
    finished: Condvar,
}

struct State<T> {
    /// Its place in the order in which work finishes, once it has.
    finish_order: Option<u64>,
    outcome: Option<Result<T>>,
    waker: Option<Waker>,
    /// Whether any thread has waited on the condition variable.
    has_sleepers: bool,
}

pub(crate) fn promise<T>() -> (Promise<T>, Arc<Promised<T>>) {
    let promised = Arc::new(Promised {
        state: Mutex::new(State {
            finish_order: None,
            outcome: None,
            waker: None,
            has_sleepers: false,
        }),
        finished: Condvar::new(),
    });
    (Promise(Arc::clone(&promised)), promised)
}

impl<T> Promised<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_done(&self) -> bool {
        self.lock().finish_order.is_some()
    }

    /// Sleeps for at most `timeout`, and says whether the value is there.
    pub fn is_done_within(&self, timeout: Duration) -> bool {
        let is_pending = |state: &mut State<T>| {
            state.has_sleepers |= state.finish_order.is_none();
            state.finish_order.is_none()
        };
        let woken = self
            .finished
            .wait_timeout_while(self.lock(), timeout, is_pending);
        !woken.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Its place in the order in which work finishes, if it has. If not, `waker` replaces the one to call then.
    pub fn watch(&self, waker: Option<&Waker>) -> Option<u64> {
        let mut state = self.lock();
        let order = state.finish_order;
        let old = std::mem::replace(&mut state.waker, waker.filter(|_| order.is_none()).cloned());
        drop(state);
        drop(old);
        order
    }

    /// Waits for the value, and takes it.
    pub fn take(&self) -> Result<T> {
        loop {
            if let Some(outcome) = self.lock().outcome.take() {
                return outcome;
            }
            if self.is_done_within(Duration::MAX) && self.lock().outcome.is_none() {
                return Err(already_taken());
            }
        }
    }
}

pub(crate) fn already_taken() -> Error {
    Error::Invalid("this result has been taken already".into())
}

impl<T> Promise<T> {
    pub fn keep(self, outcome: Result<T>) {
        self.0.lock().outcome = Some(outcome);
    }
}

impl<T> Drop for Promise<T> {
    /// Wakes the consumer, so that it does not wait for ever even if the promise was not kept.
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.finish_order = Some(next_finish_order());
        let broken = || Err(Error::System("the background thread has ended".into()));
        state.outcome.get_or_insert_with(broken);
        let waker = state.waker.take();
        let has_sleepers = state.has_sleepers;
        drop(state);
        if has_sleepers {
            self.0.finished.notify_all();
        }
        waker.into_iter().for_each(Waker::wake);
    }
}
