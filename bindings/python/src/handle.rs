//! Lends a communicator to one Python thread at a time, without the GIL and within reach of Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use ringfold::{Communicator, Error, Messenger, Monitor, Result};

use crate::call::Call;
use crate::errors::{is_unreported, refusal};
use crate::pending::{Pending, Started};
use crate::signals::{TICK, cancellable, detached, is_interrupted};

const CLOSED: &str = "the communicator is closed";

pub struct Handle {
    /// `None` once it is closed.
    comm: Mutex<Option<Communicator>>,
    messenger: Messenger,
    is_closed: AtomicBool,
    joined: Instant,
    pub monitor: Monitor,
}

impl Handle {
    pub fn new(mut comm: Communicator) -> Self {
        comm.interrupt_when(is_interrupted);
        Self {
            monitor: comm.monitor(),
            messenger: comm.messenger(),
            is_closed: AtomicBool::new(false),
            joined: Instant::now(),
            comm: Mutex::new(Some(comm)),
        }
    }

    /// Runs `work` on the communicator, once no other thread has it.
    #[inline]
    pub fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || match self.lock(Duration::MAX)?.as_mut() {
            Some(comm) => work(comm),
            None => Err(Error::Invalid(CLOSED.into())),
        })
    }

    /// Starts collectives in the background. They run in order, after those started earlier.
    pub fn start(
        &self,
        py: Python,
        calls: Vec<Call>,
        timeout: Option<Duration>,
    ) -> PyResult<Pending> {
        let run = move |comm: &mut Communicator| {
            Call::run_all(&calls, comm, timeout)?;
            Ok(Started::Collectives { _calls: calls })
        };
        self.with(py, |comm| Ok(Pending::new(comm.start(run), comm.monitor())))
    }

    /// Starts sends and receives in the background, together. It waits for no other thread's call.
    #[inline]
    pub fn start_transfers(&self, transfers: Started) -> PyResult<Pending> {
        let work = self
            .messenger()?
            .start_transfers(transfers, Started::operations);
        Ok(Pending::new(work, self.monitor.clone()))
    }

    /// The sends and receives of host arrays, which any number of threads may use at once.
    #[inline]
    pub fn messenger(&self) -> PyResult<&Messenger> {
        match self.is_closed.load(Relaxed) {
            false => Ok(&self.messenger),
            true => Err(refusal(CLOSED)),
        }
    }

    #[inline]
    fn lock(&self, timeout: Duration) -> Result<MutexGuard<'_, Option<Communicator>>> {
        self.comm.try_lock().map_or_else(|| self.queue(timeout), Ok)
    }

    /// Waits for another thread's call to end, and aborts it after `timeout`.
    #[cold]
    fn queue(&self, timeout: Duration) -> Result<MutexGuard<'_, Option<Communicator>>> {
        let start = Instant::now();
        loop {
            // In a forked child, the thread that holds the lock does not exist.
            let health = self.monitor.check();
            if let Some(comm) = self.comm.try_lock_for(TICK) {
                return Ok(comm);
            }
            health?;
            if is_interrupted() || start.elapsed() >= timeout {
                self.monitor.abort();
            }
        }
    }

    /// Leaves the group, after unfinished calls have had `timeout` to end. Receives that have no message
    /// are cancelled at once.
    pub fn close(&self, py: Python, timeout: Duration) -> PyResult<()> {
        detached(py, || {
            let start = Instant::now();
            let mut comm = match self.lock(timeout).map(|mut comm| comm.take()) {
                Ok(Some(comm)) => comm,
                Ok(None) => return Ok(()),
                Err(_) => {
                    self.monitor.abort();
                    return Ok(());
                }
            };
            self.is_closed.store(true, Relaxed);
            self.messenger.cancel_receives();
            let had_failed = self.monitor.check().is_err();
            // An earlier failure has been there for the asking, but a mismatch may be one that no call could see.
            let leave = move || match comm.synchronize() {
                Err(error) if !had_failed => Err(error),
                _ => comm
                    .close()
                    .or_else(|error| match is_unreported(&error, self.joined) {
                        true => Err(error),
                        false => Ok(()),
                    }),
            };
            if timeout == Duration::MAX {
                return leave();
            }
            let abort_if_due = || {
                if start.elapsed() >= timeout || is_interrupted() {
                    self.monitor.abort();
                }
                false
            };
            cancellable(abort_if_due, move |_| leave())
        })
    }
}
