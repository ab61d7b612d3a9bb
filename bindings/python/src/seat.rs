//! Lends a communicator to one Python thread at a time, without the GIL and within reach of Ctrl-C.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use ringfold::{Communicator, Error, Monitor, Result};

use crate::errors::exception;

/// How often a waiting thread looks for signals.
pub const TICK: Duration = Duration::from_millis(100);

thread_local! {
    /// What a signal handler raised while this thread was waiting.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// Whether this thread is running a signal handler in the middle of a call.
    static IS_HANDLING: Cell<bool> = const { Cell::new(false) };
}

/// Runs Python's signal handlers, and says whether one has raised an exception during this call.
fn is_interrupted() -> bool {
    let was_handling = IS_HANDLING.replace(true);
    let raised = RAISED
        .take()
        .or_else(|| Python::try_attach(|py| py.check_signals().err()).flatten());
    IS_HANDLING.set(was_handling);
    let is_interrupted = raised.is_some();
    RAISED.set(raised);
    is_interrupted
}

/// Runs `work` without the GIL. A signal handler's exception outranks the error that it caused.
#[inline]
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(work);
    RAISED
        .take()
        .map_or_else(|| outcome.map_err(exception), Err)
}

/// Runs `work`, which cannot look for signals itself, on another thread. An interruption, or the end of
/// `patience`, sets its flag and aborts what is `watched`.
pub fn attended<T: Send>(
    patience: Duration,
    watched: Option<&Monitor>,
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send,
) -> Result<T> {
    let (cancel, start, (report, outcome)) = (&AtomicBool::new(false), Instant::now(), channel());
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, move || _ = report.send(work(cancel)))
            .map_err(|error| Error::System(format!("could not start a thread: {error}").into()))?;
        loop {
            match outcome.recv_timeout(TICK) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::System("a thread panicked".into()));
                }
                Err(_) if is_interrupted() || start.elapsed() >= patience => {
                    cancel.store(true, Relaxed);
                    watched.inspect(|monitor| monitor.abort());
                }
                Err(_) => {}
            }
        }
    })
}

pub struct Seat {
    /// `None` once it is closed.
    comm: Mutex<Option<Communicator>>,
    pub monitor: Monitor,
}

impl Seat {
    pub fn new(mut comm: Communicator) -> Self {
        comm.interrupt_when(is_interrupted);
        Self {
            monitor: comm.monitor(),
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
        detached(py, || {
            let mut comm = self
                .comm
                .try_lock()
                .map_or_else(|| self.queue(Duration::MAX), Ok)?;
            work(
                comm.as_mut()
                    .ok_or_else(|| Error::Invalid("the communicator is closed".into()))?,
            )
        })
    }

    #[cold]
    fn queue(&self, patience: Duration) -> Result<MutexGuard<'_, Option<Communicator>>> {
        if IS_HANDLING.get() {
            return Err(Error::Invalid(
                "a signal handler cannot use a communicator during a call".into(),
            ));
        }
        let start = Instant::now();
        loop {
            // In a forked child, the thread that holds the lock does not exist.
            let health = self.monitor.check();
            if let Some(comm) = self.comm.try_lock_for(TICK) {
                return Ok(comm);
            }
            health?;
            if is_interrupted() || start.elapsed() >= patience {
                self.monitor.abort();
            }
        }
    }

    /// Leaves the group, after unfinished calls have had `patience` to end.
    pub fn close(&self, py: Python, patience: Duration) -> PyResult<()> {
        detached(py, || {
            match self
                .comm
                .try_lock()
                .map_or_else(|| self.queue(patience), Ok)
                .map(|mut comm| comm.take())
            {
                // An earlier failure has been there for the asking, but an abort that we cause has not.
                Ok(Some(mut comm)) => attended(patience, Some(&self.monitor), move |cancel| {
                    comm.synchronize().or_else(|error| {
                        if cancel.load(Relaxed) {
                            Err(error)
                        } else {
                            Ok(())
                        }
                    })
                })?,
                Ok(None) => {}
                Err(_) => self.monitor.abort(),
            }
            Ok(())
        })
    }
}
