//! `ringfold.Communicator`: joining and leaving here, and its other methods by topic in the modules.

mod collectives;
mod messages;
mod objects;
mod regroup;

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::array::Finder;
use crate::errors::{Translate, duration, refusal};
use crate::handle::Handle;
use crate::joining::{self, Settings};
use crate::pending::Pending;

/// How long unfinished calls may go on after an exception has left a `with` block.
const AFTER_EXCEPTION: Duration = Duration::from_secs(10);

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// What a call returns: `None`, a result that it has made, or the `Pending` of a call in the background.
type Outcome<'py> = PyResult<Bound<'py, PyAny>>;

/// A rank's number as an argument, with a clear error for a negative one.
#[derive(Clone, Copy)]
struct Rank(usize);

impl<'py> FromPyObject<'_, 'py> for Rank {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let number: i64 = object.extract()?;
        usize::try_from(number).map(Self).map_err(|_| {
            refusal(format!(
                "{number} is not a rank: they count from 0. To receive from any rank, pass `None` as the \
                 source of `receive_message` or `receive_object`"
            ))
        })
    }
}

/// One rank's membership of a group of ranks that make the same calls in the same order.
///
/// With no arguments it joins the ranks that `ringfold run`, torchrun, mpirun or srun started, or else is
/// the only rank. Otherwise `meeting` is a `unique_id()`, or a "host:port" where rank 0 listens.
/// `device` is the ordinal of this rank's GPU, and `timeout` the seconds that a call may wait.
#[pyclass(frozen, weakref, module = "ringfold")]
pub struct Communicator {
    pub handle: Handle,
    /// Transfers in the background whose arrays are staged. `synchronize` must complete them.
    staged: Mutex<Vec<Py<Pending>>>,
    /// This rank's number, from 0.
    #[pyo3(get)]
    pub rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    pub size: usize,
    /// The ordinal of this rank's GPU, if it joined with one.
    #[pyo3(get)]
    device: Option<usize>,
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (meeting = None, rank = None, size = None, *, device = None, timeout = None))]
    fn new(
        py: Python,
        meeting: Option<Object>,
        rank: Option<usize>,
        size: Option<usize>,
        device: Option<usize>,
        timeout: Option<f64>,
    ) -> PyResult<Py<Self>> {
        let settings = Settings {
            device,
            timeout,
            interfaces: None,
        };
        let comm = match (meeting, rank, size) {
            (Some(meeting), Some(rank), Some(size)) => {
                joining::join(meeting, rank, size, &settings)
            }
            (None, None, None) => joining::join_launched(py, &settings),
            _ => Err(refusal("give all of `meeting`, `rank` and `size`, or none")),
        };
        Self::adopt(py, comm?)
    }

    /// Joins a job that is running, once its members `grow`. Without `rank` it takes any that is free.
    #[staticmethod]
    #[pyo3(signature = (meeting, rank = None, *, device = None, timeout = None))]
    fn join_running(
        meeting: Object,
        rank: Option<Rank>,
        device: Option<usize>,
        timeout: Option<f64>,
    ) -> PyResult<Py<Self>> {
        let settings = Settings {
            device,
            timeout,
            interfaces: None,
        };
        let comm = joining::join_running(meeting, rank.map(|rank| rank.0), &settings)?;
        Self::adopt(meeting.py(), comm)
    }

    /// The seconds that a call may wait without progress. Setting it affects this rank alone.
    #[getter]
    fn timeout(&self) -> f64 {
        self.handle.monitor.timeout().as_secs_f64()
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        match duration(seconds)? {
            Duration::ZERO => return Err(refusal("a timeout must be more than zero")),
            timeout => self.handle.monitor.set_timeout(timeout),
        }
        Ok(())
    }

    /// Waits for all calls in the background and on the GPU, whose results are good once this returns.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        let outcome = self.handle.with(py, ringfold::Communicator::synchronize);
        self.complete_staged(py);
        outcome
    }

    /// Raises the error that has ended the communicator, if one has. It does not wait.
    fn check(&self) -> PyResult<()> {
        self.handle.monitor.check().translate()
    }

    /// Ends the communicator on every rank. Any thread may call it, even during a call.
    fn abort(&self, py: Python) {
        py.detach(|| self.handle.monitor.abort());
    }

    /// Leaves the group once unfinished calls have ended. After `timeout` seconds they are aborted.
    ///
    /// It raises a `MismatchError` that no call could see, as when two ranks were each the last broadcast's root.
    #[pyo3(signature = (timeout = None))]
    fn close(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        let outcome = self
            .handle
            .close(py, timeout.map_or(Ok(Duration::MAX), duration)?);
        self.complete_staged(py);
        outcome
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, _value, _traceback, /))]
    fn __exit__(&self, kind: Object, _value: Object, _traceback: Object) -> PyResult<()> {
        if kind.is_none() {
            return self.close(kind.py(), None);
        }
        // The exception that is on its way says more than an abort would.
        self.handle.close(kind.py(), AFTER_EXCEPTION).or(Ok(()))
    }

    fn __repr__(&self) -> String {
        format!(
            "<ringfold.Communicator: rank {} of {}>",
            self.rank, self.size
        )
    }
}

impl Communicator {
    /// Wraps a communicator, and has it closed at exit: a rank that ends without leaving counts as lost.
    pub fn adopt(py: Python, comm: ringfold::Communicator) -> PyResult<Py<Self>> {
        static CLOSE_AT_EXIT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let rank = comm.rank();
        let size = comm.size();
        let device = comm.device();
        let this = Py::new(
            py,
            Self {
                handle: Handle::new(comm),
                staged: Mutex::default(),
                rank,
                size,
                device,
            },
        )?;
        CLOSE_AT_EXIT
            .import(py, "ringfold._exit", "close_at_exit")?
            .call1((&this,))?;
        Ok(this)
    }

    /// Finds the arrays of a call that only moves data.
    #[inline]
    fn moving<'a, 'py>(
        &self,
        stream: Option<Object<'a, 'py>>,
        background: bool,
    ) -> Finder<'a, 'py> {
        Finder {
            stream,
            device: self.device,
            background,
            reduces: false,
        }
    }

    /// Finds the arrays of a reduction.
    #[inline]
    fn reducing<'a, 'py>(
        &self,
        stream: Option<Object<'a, 'py>>,
        background: bool,
    ) -> Finder<'a, 'py> {
        Finder {
            reduces: true,
            ..self.moving(stream, background)
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            self.close(py, None)
                .map_err(|error| error.write_unraisable(py, None))
        });
    }
}

fn refuse_gpu(stream: Option<ringfold::Stream>) -> PyResult<()> {
    match stream {
        None => Ok(()),
        Some(_) => Err(refusal(
            "`background` is for host arrays; a call on a GPU returns once it is enqueued",
        )),
    }
}
