//! Makes a process group's communicator: from another's ranks, or through PyTorch's store. The id that crosses
//! the store never reaches Python.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfold::Config;
use ringfold::exchange;

use crate::communicator::Communicator;
use crate::errors::{Translate, refusal};
use crate::joining::{Settings, join_at};
use crate::signals::{cancellable, detached};

/// A communicator of some ranks of `parent`, which they all call `name`. It waits for no call on `parent`.
///
/// It waits for its ranks for the timeout of `parent`, but raises `Aborted` after `limit` if that is sooner.
#[pyfunction]
pub fn named_subgroup(
    py: Python,
    parent: &Communicator,
    ranks: Vec<usize>,
    name: &str,
    settings: Settings,
    limit: Option<Duration>,
) -> PyResult<Py<Communicator>> {
    let config = settings.config()?;
    let form = |cancel: &_| {
        parent
            .handle
            .monitor
            .subgroup(&ranks, name, &config, cancel)
    };
    let start = Instant::now();
    let is_due = || limit.is_some_and(|limit| start.elapsed() >= limit);
    Communicator::adopt(py, detached(py, || cancellable(is_due, form))?)
}

/// Rank 0's side of handing an id over.
#[pyclass(frozen, module = "ringfold._native")]
pub struct IdIssuer {
    issuer: exchange::IdIssuer,
    config: Config,
}

#[pymethods]
impl IdIssuer {
    #[new]
    fn new(is_local: bool, settings: Settings) -> PyResult<Self> {
        let config = settings.config()?;
        let issuer = exchange::IdIssuer::new(is_local, &config).translate()?;
        Ok(Self { issuer, config })
    }

    fn answer(&self, rank: usize, request: &[u8]) -> PyResult<Vec<u8>> {
        self.issuer.answer(rank, request).translate()
    }

    fn join(&self, py: Python, size: usize) -> PyResult<Py<Communicator>> {
        let comm = join_at(py, self.issuer.id().into(), 0, size, &self.config)?;
        Communicator::adopt(py, comm)
    }
}

/// Another rank's side.
#[pyclass(frozen, module = "ringfold._native")]
pub struct IdRequest {
    request: Mutex<Option<exchange::IdRequest>>,
    /// What to post for rank 0.
    #[pyo3(get)]
    public: Vec<u8>,
    rank: usize,
    config: Config,
}

#[pymethods]
impl IdRequest {
    #[new]
    fn new(rank: usize, settings: Settings) -> PyResult<Self> {
        let config = settings.config()?;
        let request = exchange::IdRequest::new(rank, &config).translate()?;
        Ok(Self {
            public: request.bytes().to_vec(),
            request: Mutex::new(Some(request)),
            rank,
            config,
        })
    }

    fn join(&self, py: Python, answer: &[u8], size: usize) -> PyResult<Py<Communicator>> {
        let request = self.request.lock().take();
        let request = request.ok_or_else(|| refusal("a request opens only one answer"))?;
        let id = request.open(answer).translate()?;
        Communicator::adopt(py, join_at(py, id.into(), self.rank, size, &self.config)?)
    }
}
