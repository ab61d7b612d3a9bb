//! The handle to a call in the background.

use std::sync::OnceLock;
use std::time::Instant;

use parking_lot::RwLock;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use ringfold::raw::wait_any_until;
use ringfold::{Error, Monitor, Operation, Result, Status};

use crate::call::Call;
use crate::errors::{Translate, duration, refusal};
use crate::signals::{detached, is_interrupted};
use crate::transfer::{Transfer, status_object};

/// What work in the background owns until it has ended.
pub enum Started {
    Collectives { _calls: Vec<Call> },
    Transfer(Box<Transfer>),
    Transfers(Vec<Transfer>),
}

impl Started {
    pub fn operations(&mut self) -> Vec<Operation<'_>> {
        match self {
            Self::Collectives { .. } => Vec::new(),
            Self::Transfer(transfer) => vec![transfer.operation()],
            Self::Transfers(transfers) => transfers.iter_mut().map(Transfer::operation).collect(),
        }
    }

    /// Completes the arrays of its receives.
    fn complete(mut self) -> Self {
        match &mut self {
            Self::Collectives { .. } => {}
            Self::Transfer(transfer) => transfer.complete(),
            Self::Transfers(transfers) => transfers.iter_mut().for_each(Transfer::complete),
        }
        self
    }

    fn status(&self) -> Option<Status> {
        match self {
            Self::Transfer(transfer) => transfer.status(),
            _ => None,
        }
    }
}

/// A call that goes on in the background. It keeps its arrays alive, and dropping it stops nothing.
#[pyclass(frozen, module = "ringfold")]
pub struct Pending {
    /// Threads that wait share it. The first to find it done takes it, and leaves the `outcome`.
    work: RwLock<Option<ringfold::Pending<Started>>>,
    outcome: OnceLock<Result<Option<Status>>>,
    monitor: Monitor,
    /// The array that the call has made for its result.
    pub made: Option<Py<PyAny>>,
}

impl Pending {
    pub fn new(work: ringfold::Pending<Started>, monitor: Monitor) -> Self {
        Self {
            work: RwLock::new(Some(work)),
            outcome: OnceLock::new(),
            monitor,
            made: None,
        }
    }

    /// The outcome of work that is done. The first thread to ask lets go of the arrays.
    fn outcome(&self, py: Python) -> PyResult<Option<Status>> {
        loop {
            if let Some(outcome) = self.outcome.get() {
                return outcome.clone().translate();
            }
            let Some(mut work) = self.work.try_write() else {
                // Another waiter is about to notice that the work is done, and may need the GIL for that.
                py.detach(std::thread::yield_now);
                continue;
            };
            if let Some(started) = work.take().map(ringfold::Pending::wait) {
                let status = started.as_ref().map(Started::status).map_err(Clone::clone);
                let started = started.map(Started::complete);
                self.outcome.get_or_init(|| status);
                // Letting go of an array can run any Python code, so the lock is released first.
                drop(work);
                drop(started);
            }
        }
    }
}

#[pymethods]
impl Pending {
    /// Whether the call has ended, well or badly, so that `wait` would return at once.
    pub fn done(&self, py: Python) -> bool {
        let is_done = self
            .work
            .read_recursive()
            .as_ref()
            .is_none_or(ringfold::Pending::is_done);
        if is_done {
            // This completes a staged array. `wait` raises the error, if there is one.
            _ = self.outcome(py);
        }
        is_done
    }

    /// Waits for the call, and raises its error. Returns `False` if `timeout` seconds pass first.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<bool> {
        if first_done(py, &[self], timeout)?.is_none() {
            return Ok(false);
        }
        self.outcome(py).map(|_| true)
    }

    /// Waits for the call, and returns what it would have returned without `background`.
    fn result<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.wait(py, None)?;
        match self.outcome(py)? {
            Some(status) => status_object(py, status),
            None => self.made.as_ref().into_bound_py_any(py),
        }
    }

    /// Undoes a receive that neither `wait` nor `done` has reported. If it had a message, that stays for another receive.
    ///
    /// Sends and collectives cannot be undone, and go on. Afterwards `wait` raises `Cancelled`.
    fn cancel(&self, py: Python) -> PyResult<()> {
        let Some(work) = self.work.try_write().map(|mut work| work.take()) else {
            return Err(refusal("another thread is waiting for the call"));
        };
        self.outcome.get_or_init(|| Err(Error::Cancelled));
        py.detach(|| work.map(ringfold::Pending::cancel));
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(work) = self.work.get_mut().take() {
            work.detach();
        }
    }
}

/// Waits until one of `calls` has ended, and returns its index. Of several, it names the first to end.
///
/// Returns `None` if `timeout` seconds pass first, or if there are no calls.
#[pyfunction]
#[pyo3(signature = (calls, timeout = None))]
pub fn wait_any(
    py: Python,
    calls: Vec<Py<Pending>>,
    timeout: Option<f64>,
) -> PyResult<Option<usize>> {
    first_done(py, &Vec::from_iter(calls.iter().map(Py::get)), timeout)
}

fn first_done(py: Python, calls: &[&Pending], timeout: Option<f64>) -> PyResult<Option<usize>> {
    let timeout = timeout.map(duration).transpose()?;
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    detached(py, || {
        let works = Vec::from_iter(calls.iter().map(|call| call.work.read_recursive()));
        if let Some(taken) = works.iter().position(|work| work.is_none()) {
            return Ok(Some(taken));
        }
        // Work that outlasts its communicator's failure has no thread behind it: this is a forked child.
        let mut failure = Ok(());
        let mut has_outlasted = false;
        let give_up = || {
            has_outlasted = failure.is_err();
            failure = calls.iter().try_for_each(|call| call.monitor.check());
            has_outlasted || is_interrupted()
        };
        match wait_any_until(
            works.iter().flat_map(|work| work.as_ref()),
            deadline,
            give_up,
        ) {
            None if has_outlasted => failure.map(|()| None),
            first => Ok(first),
        }
    })
}
