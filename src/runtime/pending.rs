//! The handle to work that has been started.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::types::error::{Error, Result};

/// Work that goes on in the background, and will yield a `T`. See [`start`](crate::comm::Communicator::start).
///
/// It can be waited for, polled, or awaited on any executor. Dropping or leaking it stops nothing: the
/// work owns its buffers, and runs to its end.
#[must_use = "the work goes on, but its buffers and its error are lost without the handle"]
pub struct Pending<T>(Arc<Shared<T>>);

/// The other end: where the work leaves its outcome.
pub(crate) struct Promise<T>(Arc<Shared<T>>);

struct Shared<T> {
    state: Mutex<State<T>>,
    finished: Condvar,
}

struct State<T> {
    done: bool,
    outcome: Option<Result<T>>,
    waker: Option<Waker>,
}

impl<T> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> State<T> {
    fn take(&mut self) -> Result<T> {
        self.outcome
            .take()
            .unwrap_or_else(|| Err(Error::Invalid("this result has been taken already".into())))
    }
}

impl<T> Pending<T> {
    pub(crate) fn new() -> (Self, Promise<T>) {
        let state = Mutex::new(State {
            done: false,
            outcome: None,
            waker: None,
        });
        let shared = Arc::new(Shared {
            state,
            finished: Condvar::new(),
        });
        (Self(Arc::clone(&shared)), Promise(shared))
    }

    /// Work that could not be started.
    pub(crate) fn refused(error: Error) -> Self {
        let (pending, promise) = Self::new();
        promise.keep(Err(error));
        pending
    }

    /// Sleeps until the work has ended, and returns what it yields.
    pub fn wait(self) -> Result<T> {
        let state = self
            .0
            .finished
            .wait_while(self.0.lock(), |state| !state.done);
        state.unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Whether the work has ended, well or badly, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.0.lock().done
    }

    /// [`is_done`](Self::is_done), after sleeping until it is or `timeout` has passed.
    pub fn is_done_within(&self, timeout: Duration) -> bool {
        let woken = self
            .0
            .finished
            .wait_timeout_while(self.0.lock(), timeout, |state| !state.done);
        woken.unwrap_or_else(PoisonError::into_inner).0.done
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.0.lock();
        if state.done {
            return Poll::Ready(state.take());
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("done", &self.is_done())
            .finish()
    }
}

impl<T> Promise<T> {
    pub fn keep(self, outcome: Result<T>) {
        self.0.lock().outcome = Some(outcome);
    }
}

impl<T> Drop for Promise<T> {
    /// Wakes the waiter, so that it does not wait for ever even if the promise was not kept.
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.done = true;
        state
            .outcome
            .get_or_insert_with(|| Err(Error::System("the background thread has ended".into())));
        let waker = state.waker.take();
        drop(state);
        self.0.finished.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}
