//! Joining without waiting: a communicator that another thread is still making.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use super::communicator::Communicator;
use super::monitor::Monitor;
use crate::control::{Config, Meeting, UniqueId};
use crate::runtime::promise::{Promised, already_taken, promise};
use crate::types::error::{Error, Result};

impl Communicator {
    /// Begins to [`join`](Self::join), and returns at once. One thread can begin several ranks.
    ///
    /// ```
    /// # use ringfold::{Communicator, Config, UniqueId};
    /// let id = UniqueId::local()?;
    /// let first = Communicator::begin_join(id, 0, 2, &Config::default())?;
    /// assert!(first.monitor().poll().is_pending());
    /// let second = Communicator::begin_join(id, 1, 2, &Config::default())?;
    /// assert_eq!((first.wait()?.rank(), second.wait()?.rank()), (0, 1));
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn begin_join(
        meeting: impl Into<Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
    ) -> Result<Joining> {
        let meeting = meeting.into();
        let config = config.clone();
        Joining::spawn(move |cancel| Self::join_or_cancel(meeting, rank, size, &config, cancel))
    }

    /// All ranks of a new communicator, one for each of `configs`, for this thread to drive
    /// [`together`](Self::together) or to hand to others.
    ///
    /// ```
    /// # use ringfold::{Communicator, Config};
    /// let ranks = Communicator::join_all(&vec![Config::default(); 3])?;
    /// assert_eq!(Vec::from_iter(ranks.iter().map(Communicator::rank)), [0, 1, 2]);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn join_all(configs: &[Config]) -> Result<Vec<Self>> {
        if !(1..=crate::control::MAX_RANKS).contains(&configs.len()) {
            let most = crate::control::MAX_RANKS;
            let given = configs.len();
            return Err(Error::Invalid(format!(
                "a world has from 1 to {most} ranks, not {given}"
            )));
        }
        let id = UniqueId::local()?;
        let begin = |(rank, config)| Self::begin_join(id, rank, configs.len(), config);
        let ranks: Vec<_> = configs
            .iter()
            .enumerate()
            .map(begin)
            .collect::<Result<_>>()?;
        JoinMonitor::wait_for_all(&Vec::from_iter(ranks.iter().map(Joining::monitor)))?;
        ranks.into_iter().map(Joining::wait).collect()
    }
}

/// A communicator that a thread of its own is making. It can be waited for, or awaited on any executor. Dropping
/// it gives up.
pub struct Joining {
    /// `None` once the communicator has been taken.
    made: Option<Arc<Promised<Communicator>>>,
    monitor: JoinMonitor,
}

impl Joining {
    /// Runs `make` on a new thread. It should give up soon after the flag that it is given is set.
    pub fn spawn(
        make: impl FnOnce(&AtomicBool) -> Result<Communicator> + Send + 'static,
    ) -> Result<Self> {
        let monitor = JoinMonitor::default();
        let state = Arc::clone(&monitor.state);
        let (promise, made) = promise();
        let run = move || {
            let made = catch_unwind(AssertUnwindSafe(|| make(&state.cancel)));
            let made =
                made.unwrap_or_else(|_| Err(Error::Join("the joining thread panicked".into())));
            _ = state.outcome.set(
                made.as_ref()
                    .map(Communicator::monitor)
                    .map_err(Clone::clone),
            );
            JoinMonitor { state }.pass_on_abort();
            promise.keep(made);
        };
        let builder = std::thread::Builder::new().name("ringfold-join".into());
        builder
            .spawn(run)
            .map_err(Error::system("start a thread"))?;
        Ok(Self {
            made: Some(made),
            monitor,
        })
    }

    /// A handle that watches the joining, and afterwards the communicator.
    pub fn monitor(&self) -> JoinMonitor {
        self.monitor.clone()
    }

    /// Waits until all ranks have joined.
    pub fn wait(mut self) -> Result<Communicator> {
        self.take()
    }

    fn take(&mut self) -> Result<Communicator> {
        self.made.take().ok_or_else(already_taken)?.take()
    }
}

impl Future for Joining {
    type Output = Result<Communicator>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match &self.made {
            Some(made) if made.watch(Some(context.waker())).is_none() => Poll::Pending,
            _ => Poll::Ready(self.take()),
        }
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        if self.made.is_some() {
            self.monitor.state.cancel.store(true, SeqCst);
        }
    }
}

impl fmt::Debug for Joining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Joining")
            .field(&self.monitor.poll())
            .finish()
    }
}

/// A [`Monitor`] that exists before its communicator does.
#[derive(Clone, Debug, Default)]
pub struct JoinMonitor {
    state: Arc<State>,
}

#[derive(Debug, Default)]
struct State {
    cancel: AtomicBool,
    outcome: OnceLock<Result<Monitor>>,
}

impl JoinMonitor {
    /// `Pending` while the ranks are joining; then the error that ended the joining or the communicator,
    /// if one has. It takes no lock.
    pub fn poll(&self) -> Poll<Result<()>> {
        match self.state.outcome.get() {
            None => Poll::Pending,
            Some(Ok(monitor)) => Poll::Ready(monitor.check()),
            Some(Err(error)) => Poll::Ready(Err(error.clone())),
        }
    }

    /// Waits until all have joined, or one has failed. The others cannot learn of a rank that fails before it
    /// reaches them, so waiting for each in turn could last until the timeout.
    pub fn wait_for_all(monitors: &[Self]) -> Result<()> {
        loop {
            let mut is_pending = false;
            for monitor in monitors {
                match monitor.state.outcome.get() {
                    Some(Err(error)) => return Err(error.clone()),
                    outcome => is_pending |= outcome.is_none(),
                }
            }
            if !is_pending {
                return Ok(());
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    /// Says goodbye for a process that is about to exit without dropping the communicator, so that the other
    /// ranks do not count it as lost. What a GPU has sent gets half a second to go out. Later calls fail.
    pub fn leave(&self) {
        if let Some(Ok(monitor)) = self.state.outcome.get() {
            monitor.gpu.finish_before_exit(&monitor.world);
            if let Some(engine) = monitor.engine.upgrade() {
                engine.leave_or_warn();
            }
        }
    }

    /// Ends the joining, or the communicator, on every rank.
    pub fn abort(&self) {
        self.state.cancel.store(true, SeqCst);
        self.pass_on_abort();
    }

    /// Both the thread that aborts and the one that joins call this after their store, and the fence
    /// makes at least one of them see the other's.
    fn pass_on_abort(&self) {
        fence(SeqCst);
        if let (true, Some(Ok(monitor))) =
            (self.state.cancel.load(SeqCst), self.state.outcome.get())
        {
            monitor.abort();
        }
    }
}

impl From<Monitor> for JoinMonitor {
    fn from(monitor: Monitor) -> Self {
        Self {
            state: Arc::new(State {
                cancel: false.into(),
                outcome: Ok(monitor).into(),
            }),
        }
    }
}
