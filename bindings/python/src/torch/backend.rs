//! How the backend runs a call and returns its `Work`, and its sends and receives.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfold::Memory;

use super::checks::only;
use super::dispatch::{returning, untraced};
use super::options::Options;
use super::tensors::{Access, Tensor, Tensors};
use crate::call::{Call, stream};
use crate::communicator::Communicator;
use crate::errors::refusal;
use crate::pending::{Pending, Started};
use crate::transfer::{Direction, Transfer};

pub type Object<'a, 'py> = &'a Bound<'py, PyAny>;
pub type List<'py> = Vec<Tensor<'py>>;
pub type Work<'py> = PyResult<Bound<'py, PyAny>>;

/// The calls of one process group.
#[pyclass(frozen, module = "ringfold._native")]
pub struct BackendCalls {
    comm: Py<Communicator>,
    /// The `Gpu` of `ringfold._torch.gpu`, which takes the calls on CUDA tensors.
    pub(super) gpu: Py<PyAny>,
    /// Makes the `Work` of a collective in the background.
    new_work: Py<PyAny>,
    /// Makes the `Work` of a send or a receive.
    new_transfer: Py<PyAny>,
    /// The `Work` that all blocking calls return.
    pub(super) finished: Py<PyAny>,
    /// Sums a sparse tensor.
    pub(super) sum_sparse: Py<PyAny>,
    /// The calls made so far.
    count: AtomicU64,
    /// The `Work` of each call in the present coalescing block, if one is open.
    batch: Mutex<Option<Vec<Py<PyAny>>>>,
}

#[pymethods]
impl BackendCalls {
    #[new]
    fn new(
        comm: Py<Communicator>,
        gpu: Py<PyAny>,
        new_work: Py<PyAny>,
        new_transfer: Py<PyAny>,
        finished: Py<PyAny>,
        sum_sparse: Py<PyAny>,
    ) -> Self {
        Self {
            comm,
            gpu,
            new_work,
            new_transfer,
            finished,
            sum_sparse,
            count: AtomicU64::new(0),
            batch: Mutex::new(None),
        }
    }

    fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    /// Returns `work`, which Python has made for a coalescing block, as a call would.
    fn returning<'py>(&self, work: Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        returning(work)
    }

    fn start_batch(&self) {
        self.batch.lock().get_or_insert_default();
    }

    /// The `Work` of each call since `start_batch`.
    fn end_batch(&self) -> Vec<Py<PyAny>> {
        self.batch.lock().take().unwrap_or_default()
    }

    fn send<'py>(&self, tensors: List<'py>, to: i64, tag: i64) -> Work<'py> {
        let to = self.peer(to)?;
        self.transfer(
            &tensors,
            Direction::Send {
                to,
                tag: tag as u64,
            },
        )
    }

    /// As on Gloo, the message may be shorter than the tensor.
    fn recv<'py>(&self, tensors: List<'py>, source: i64, tag: i64) -> Work<'py> {
        let from = Some(self.peer(source)?);
        self.transfer(
            &tensors,
            Direction::ReceiveMessage {
                from,
                tag: Some(tag as u64),
            },
        )
    }

    fn recv_anysource<'py>(&self, tensors: List<'py>, tag: i64) -> Work<'py> {
        self.transfer(
            &tensors,
            Direction::ReceiveMessage {
                from: None,
                tag: Some(tag as u64),
            },
        )
    }
}

impl BackendCalls {
    #[inline]
    pub(super) fn rank(&self) -> usize {
        self.comm.get().rank
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.comm.get().size
    }

    /// Makes `calls` in order: on a GPU's stream, in the background, or on this thread.
    #[inline]
    pub(super) fn run<'py>(
        &self,
        calls: impl AsRef<[Call]> + Into<Vec<Call>> + Sync,
        found: Tensors<'py>,
        outputs: &[Tensor<'py>],
        opts: Object<'_, 'py>,
    ) -> Work<'py> {
        let py = opts.py();
        let is_async = Options(opts).is_async()?;
        let timeout = Options(opts).timeout()?;
        let handle = &self.comm.get().handle;
        let work = if found.memory == Memory::Device {
            let calls = GpuCalls {
                calls: calls.into(),
                timeout,
            };
            let arguments = (calls, found.staging, outputs, is_async);
            untraced(py, || {
                self.gpu
                    .bind(py)
                    .call_method1(intern!(py, "collective"), arguments)
            })?
        } else if is_async {
            let pending = handle.start(py, calls.into(), timeout)?;
            background_work(self.new_work.bind(py), pending, found, outputs)?
        } else {
            handle.with(py, |comm| Call::run_all(calls.as_ref(), comm, timeout))?;
            if let Some(staging) = found.staging {
                untraced(py, || staging.call_method0("copy_back"))?;
            }
            self.finished.bind(py).clone()
        };
        self.noted(work)
    }

    /// Records a call that is about to return `work`.
    #[inline]
    pub(super) fn noted<'py>(&self, work: Bound<'py, PyAny>) -> Work<'py> {
        let number = self.count.fetch_add(1, Relaxed) + 1;
        if !work.is(&self.finished) {
            work.setattr(intern!(work.py(), "number"), number)?;
        }
        if let Some(batch) = self.batch.lock().as_mut() {
            batch.push(work.clone().unbind());
        }
        Ok(returning(work))
    }

    fn transfer<'py>(&self, tensors: &[Tensor<'py>], direction: Direction) -> Work<'py> {
        let tensor = only(tensors)?;
        let py = tensor.py();
        let mut found = Tensors::beside(tensor)?;
        let (peer, access) = match direction {
            Direction::Send { to, .. } => (Some(to), Access::Read),
            Direction::Receive { from, .. } => (Some(from), Access::Write),
            Direction::ReceiveMessage { from, .. } => (from, Access::Update),
        };
        if found.memory == Memory::Device {
            let peer = peer.ok_or_else(|| {
                refusal("a CUDA tensor cannot be received from any source; name the rank")
            })?;
            let arguments = (tensor, peer, access == Access::Read);
            return self.noted(untraced(py, || {
                self.gpu.bind(py).call_method1("transfer", arguments)
            })?);
        }
        let transfer = Transfer::new(found.array(tensor, access)?, direction);
        let pending = self
            .comm
            .get()
            .handle
            .start_transfers(Started::Transfer(Box::new(transfer)))?;
        self.noted(background_work(
            self.new_transfer.bind(py),
            pending,
            found,
            tensors,
        )?)
    }

    fn peer(&self, rank: i64) -> PyResult<usize> {
        let size = self.size();
        let valid = usize::try_from(rank).ok().filter(|&rank| rank < size);
        valid.ok_or_else(|| refusal(format!("there is no rank {rank} among {size} ranks")))
    }
}

fn background_work<'py>(
    class: &Bound<'py, PyAny>,
    pending: Pending,
    found: Tensors<'py>,
    outputs: &[Tensor<'py>],
) -> Work<'py> {
    let py = class.py();
    let work = class.call0()?;
    work.setattr(intern!(py, "pending"), pending)?;
    work.setattr(intern!(py, "outputs"), PyList::new(py, outputs)?)?;
    if let Some(staging) = found.staging {
        work.setattr(intern!(py, "staging"), staging)?;
    }
    Ok(work)
}

/// Collectives on CUDA tensors, for `ringfold._torch.gpu` to enqueue.
#[pyclass(frozen, module = "ringfold._native")]
pub struct GpuCalls {
    calls: Vec<Call>,
    /// Their own, if they have one.
    #[pyo3(get)]
    timeout: Option<Duration>,
}

#[pymethods]
impl GpuCalls {
    /// `handle` is that of a stream on the GPU of `comm`, where the tensors are too.
    fn enqueue(&self, py: Python, comm: &Communicator, handle: usize) -> PyResult<()> {
        comm.handle.with(py, |comm| {
            comm.set_stream(stream(handle));
            Call::run_all(&self.calls, comm, self.timeout)
        })
    }
}
