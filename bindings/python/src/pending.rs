//! The handle to a call in the background.

use std::sync::{OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringfold::{Monitor, Operation};

use crate::call::Call;
use crate::errors::{Translate, duration};
use crate::signals::TICK;
use crate::transfer::Transfer;

/// What work in the background owns until it has ended.
pub enum Started {
    Collectives { _calls: Vec<Call> },
    Transfers(Vec<Transfer>),
}

impl Started {
    fn transfers(&self) -> &[Transfer] {
        match self {
            Self::Collectives { .. } => &[],
            Self::Transfers(transfers) => transfers,
        }
    }

    pub fn operations(&mut self) -> Vec<Operation<'_>> {
        self.transfers().iter().map(Transfer::operation).collect()
    }
}

/// A call that goes on in the background. It keeps its arrays alive, and dropping it stops nothing.
#[pyclass(frozen, module = "ringfold")]
pub struct Pending {
    work: RwLock<Option<ringfold::Pending<Started>>>,
    outcome: OnceLock<ringfold::Result<()>>,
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

    fn is_done_within(&self, patience: Duration) -> bool {
        let work = self.work.read().unwrap_or_else(PoisonError::into_inner);
        work.as_ref().is_none_or(|work| {
            work.is_done() || !patience.is_zero() && work.is_done_within(patience)
        })
    }

    /// The outcome of work that is done. The first to ask lets go of the arrays.
    fn outcome(&self) -> ringfold::Result<()> {
        // They are dropped last, because that can run any Python code.
        let mut calls = None;
        let take = || {
            let work = self
                .work
                .write()
                .unwrap_or_else(PoisonError::into_inner)
                .take();
            calls = work.map(ringfold::Pending::wait).transpose()?;
            let transfers = calls.iter().flat_map(Started::transfers);
            transfers.for_each(Transfer::unpack);
            Ok(())
        };
        self.outcome.get_or_init(take).clone()
    }
}

#[pymethods]
impl Pending {
    /// Whether the call has ended, well or badly, so that `wait` would return at once.
    fn done(&self) -> bool {
        self.is_done_within(Duration::ZERO)
    }

    /// Waits for the call, and returns what it would have returned without `background`.
    fn result(&self, py: Python) -> PyResult<Option<&Py<PyAny>>> {
        self.wait(py, None).map(|_| self.made.as_ref())
    }

    /// Waits for the call, and raises its error. Returns `False` if `timeout` seconds pass first.
    ///
    /// Ctrl-C interrupts the wait, and the call goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<bool> {
        let (start, timeout) = (Instant::now(), timeout.map_or(Ok(Duration::MAX), duration)?);
        while !self.done() {
            let (left, health) = (
                timeout.saturating_sub(start.elapsed()),
                self.monitor.check(),
            );
            if py.detach(|| self.is_done_within(left.min(TICK))) {
                break;
            }
            py.check_signals()?;
            if left <= TICK {
                return Ok(false);
            }
            // Work that outlasts its communicator has no thread behind it: this process is a forked child.
            health.translate()?;
        }
        self.outcome().translate().map(|()| true)
    }
}
