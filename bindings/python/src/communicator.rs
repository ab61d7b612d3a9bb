//! `ringfold.Communicator`.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ringfold::{Config, Result};

use crate::array::Finder;
use crate::call::{Arrays, Call, Counts, Kind, reduction, stream_of};
use crate::errors::{Translate, duration, refusal};
use crate::handle::Handle;
use crate::joining::{self, Settings};
use crate::pending::Pending;
use crate::signals::cancellable;
use crate::transfer::{Direction, Transfer};

/// How long unfinished calls may go on after an exception has left a `with` block.
const AFTER_EXCEPTION: Duration = Duration::from_secs(10);

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// A handle for a call in the background, and `None` for any other.
type Started = PyResult<Option<Pending>>;

/// One rank's membership of a group of ranks that make the same calls in the same order.
///
/// With no arguments it joins the ranks that `ringfold run`, torchrun, mpirun or srun started, or else is
/// the only rank. Otherwise `meeting` is a `unique_id()`, or a "host:port" where rank 0 listens.
/// `device` is the ordinal of this rank's GPU, and `timeout` the seconds that a call may wait.
#[pyclass(frozen, weakref, module = "ringfold")]
pub struct Communicator {
    pub handle: Handle,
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

    /// Every rank gets the element-wise reduction of all ranks' arrays: in `out`, or else in place.
    #[pyo3(signature = (array, out = None, *, op = "sum", stream = None, background = false))]
    fn all_reduce(
        &self,
        array: Object,
        out: Option<Object>,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let finder = self.reducing(stream, background);
        self.run(
            array.py(),
            Kind::AllReduce(reduction(op)?),
            maybe_in_place(array, out, &finder)?,
            background,
        )
    }

    /// `all_reduce` in place on each of `arrays`, with the same bits, and the small ones packed together.
    #[pyo3(signature = (arrays, *, op = "sum", stream = None, background = false))]
    fn all_reduce_list(
        &self,
        arrays: Object,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let finder = self.reducing(stream, background);
        let list = arrays.try_iter()?.map(|array| finder.output(&array?));
        let list = Arrays::List(list.collect::<PyResult<_>>()?);
        self.run(
            arrays.py(),
            Kind::AllReduce(reduction(op)?),
            list,
            background,
        )
    }

    /// The root gets the reduction of all ranks' arrays: in `out`, or else in place. The others only read.
    #[pyo3(signature = (array, out = None, *, root = 0, op = "sum", stream = None, background = false))]
    fn reduce(
        &self,
        array: Object,
        out: Option<Object>,
        root: usize,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let finder = self.reducing(stream, background);
        let arrays = match root == self.rank {
            true => maybe_in_place(array, out, &finder)?,
            false => apart(Some(array), None, &finder)?,
        };
        self.run(
            array.py(),
            Kind::Reduce(reduction(op)?, root),
            arrays,
            background,
        )
    }

    /// Every rank gets the root's array: in `out`, or else in place. With `out`, only the root's is read.
    #[pyo3(signature = (array, out = None, *, root = 0, stream = None, background = false))]
    fn broadcast(
        &self,
        array: Object,
        out: Option<Object>,
        root: usize,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let finder = self.moving(stream, background);
        let arrays = match out {
            Some(_) => apart((root == self.rank).then_some(array), out, &finder)?,
            None => maybe_in_place(array, None, &finder)?,
        };
        self.run(array.py(), Kind::Broadcast(root), arrays, background)
    }

    /// `array` has a part for each rank, equal or of `counts` elements. Rank r gets the reduction of parts r.
    #[pyo3(signature = (array, out, *, counts = None, op = "sum", stream = None, background = false))]
    fn reduce_scatter(
        &self,
        array: Object,
        out: Object,
        counts: Counts,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let arrays = apart(Some(array), Some(out), &self.reducing(stream, background))?;
        self.run(
            array.py(),
            Kind::ReduceScatter(reduction(op)?, counts),
            arrays,
            background,
        )
    }

    /// `out` has a part for each rank, equal or of `counts` elements. Part r gets the array of rank r.
    #[pyo3(signature = (array, out, *, counts = None, stream = None, background = false))]
    fn all_gather(
        &self,
        array: Object,
        out: Object,
        counts: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let arrays = apart(Some(array), Some(out), &self.moving(stream, background))?;
        self.run(array.py(), Kind::AllGather(counts), arrays, background)
    }

    /// `all_gather` to the root alone. The others may pass `None` for `out`.
    #[pyo3(signature = (array, out, *, root = 0, counts = None, stream = None, background = false))]
    fn gather(
        &self,
        array: Object,
        out: Option<Object>,
        root: usize,
        counts: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let arrays = apart(
            Some(array),
            out.filter(|_| root == self.rank),
            &self.moving(stream, background),
        )?;
        self.run(array.py(), Kind::Gather(root, counts), arrays, background)
    }

    /// Rank r gets part r of the root's array, equal or of `counts` elements. The others may pass `None`.
    #[pyo3(signature = (array, out, *, root = 0, counts = None, stream = None, background = false))]
    fn scatter(
        &self,
        array: Option<Object>,
        out: Object,
        root: usize,
        counts: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let arrays = apart(
            array.filter(|_| root == self.rank),
            Some(out),
            &self.moving(stream, background),
        )?;
        self.run(out.py(), Kind::Scatter(root, counts), arrays, background)
    }

    /// Part r of `array` goes to rank r, and part r of `out` comes from it. The parts are equal, or have
    /// `sent` and `received` elements.
    #[pyo3(signature = (array, out, *, sent = None, received = None, stream = None, background = false))]
    fn all_to_all(
        &self,
        array: Object,
        out: Object,
        sent: Counts,
        received: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let kind = match (sent, received) {
            (None, None) => Kind::AllToAll,
            (Some(sent), Some(received)) => Kind::AllToAllUneven { sent, received },
            _ => {
                return Err(refusal(
                    "all_to_all: give both `sent` and `received`, or neither",
                ));
            }
        };
        let arrays = apart(Some(array), Some(out), &self.moving(stream, background))?;
        self.run(array.py(), kind, arrays, background)
    }

    /// Returns once every rank has called it. It does not wait for work on a GPU.
    #[pyo3(signature = (*, background = false))]
    fn barrier(&self, py: Python, background: bool) -> Started {
        self.run(py, Kind::Barrier, Arrays::NONE, background)
    }

    /// Sends an array to the rank that receives it next, with the same type, length and tag.
    #[pyo3(signature = (array, to, *, tag = 0, stream = None, background = false))]
    fn send(
        &self,
        array: Object,
        to: usize,
        tag: u64,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        self.transfer(
            array.py(),
            vec![sending(array, to, tag, &self.moving(stream, background))?],
            background,
        )
    }

    /// Fills an array with the next send from a rank.
    #[pyo3(signature = (out, source, *, tag = 0, stream = None, background = false))]
    fn receive(
        &self,
        out: Object,
        source: usize,
        tag: u64,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        self.transfer(
            out.py(),
            vec![receiving(
                out,
                source,
                tag,
                &self.moving(stream, background),
            )?],
            background,
        )
    }

    /// Sends and receives, each an `(array, rank)`, that progress together and so cannot deadlock.
    #[pyo3(signature = (sends, receives, *, stream = None, background = false))]
    fn exchange(
        &self,
        py: Python,
        sends: Vec<(Bound<PyAny>, usize)>,
        receives: Vec<(Bound<PyAny>, usize)>,
        stream: Option<Object>,
        background: bool,
    ) -> Started {
        let finder = self.moving(stream, background);
        let sends = sends
            .iter()
            .map(|(array, to)| sending(array, *to, 0, &finder));
        let receives = receives
            .iter()
            .map(|(out, from)| receiving(out, *from, 0, &finder));
        self.transfer(
            py,
            sends.chain(receives).collect::<PyResult<_>>()?,
            background,
        )
    }

    /// Gives the ranks of each colour a communicator of their own, in the order of their keys and then of
    /// their ranks here. Every rank calls it; one whose colour is `None` gets `None`.
    #[pyo3(signature = (colour, key = 0))]
    fn split(&self, py: Python, colour: Option<usize>, key: i64) -> PyResult<Option<Py<Self>>> {
        let new = self.regroup(py, |comm, config, cancel| {
            comm.split_or_cancel(colour, key, config, cancel)
        })?;
        new.map(|comm| Self::adopt(py, comm)).transpose()
    }

    /// A communicator in which `ranks[i]` is rank i. Only those ranks call it.
    fn subgroup(&self, py: Python, ranks: Vec<usize>) -> PyResult<Py<Self>> {
        Self::adopt(
            py,
            self.regroup(py, |comm, config, cancel| {
                comm.subgroup_or_cancel(&ranks, config, cancel)
            })?,
        )
    }

    /// A communicator of the ranks that are still there and not excluded, and their ranks in this one.
    #[pyo3(signature = (exclude = Vec::new()), text_signature = "($self, exclude=())")]
    fn shrink(&self, py: Python, exclude: Vec<usize>) -> PyResult<(Py<Self>, Vec<usize>)> {
        let (comm, ranks) = self.regroup(py, |comm, config, cancel| {
            comm.shrink_or_cancel(&exclude, config, cancel)
        })?;
        Ok((Self::adopt(py, comm)?, ranks))
    }

    /// Waits for all calls in the background and on the GPU, whose results are good once this returns.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        self.handle.with(py, ringfold::Communicator::synchronize)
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
    #[pyo3(signature = (timeout = None))]
    fn close(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        self.handle
            .close(py, timeout.map_or(Ok(Duration::MAX), duration)?)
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
        let (rank, size, device) = (comm.rank(), comm.size(), comm.device());
        let this = Py::new(
            py,
            Self {
                handle: Handle::new(comm),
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

    /// Makes one collective call.
    #[inline]
    fn run(&self, py: Python, kind: Kind, arrays: Arrays, background: bool) -> Started {
        let call = Call::new(kind, arrays, self.rank)?;
        let stream = stream_of(call.arrays.iter())?;
        if background {
            refuse_gpu(stream)?;
            return self.handle.start(py, vec![call], None).map(Some);
        }
        self.handle.with(py, |comm| {
            stream.into_iter().for_each(|it| comm.set_stream(it));
            call.run(comm).map(|()| None)
        })
    }

    /// Makes sends and receives, together.
    fn transfer(&self, py: Python, transfers: Vec<Transfer>, background: bool) -> Started {
        let stream = stream_of(transfers.iter().map(|it| &it.array))?;
        if background {
            refuse_gpu(stream)?;
            return self.handle.start_transfers(py, transfers).map(Some);
        }
        self.handle.with(py, |comm| {
            stream.into_iter().for_each(|it| comm.set_stream(it));
            transfers.iter().for_each(Transfer::pack);
            match &transfers[..] {
                [only] => comm.run(only.operation())?,
                _ => comm.group(transfers.iter().map(Transfer::operation))?,
            }
            transfers.iter().for_each(Transfer::unpack);
            Ok(None)
        })
    }

    fn regroup<T: Send>(
        &self,
        py: Python,
        how: impl FnOnce(&mut ringfold::Communicator, &Config, &AtomicBool) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.handle.with(py, |comm| {
            let config = comm.config().clone();
            cancellable(|| false, |cancel| how(comm, &config, cancel))
        })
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

#[inline]
fn maybe_in_place(array: Object, out: Option<Object>, finder: &Finder) -> PyResult<Arrays> {
    match out {
        Some(_) => apart(Some(array), out, finder),
        None => finder.output(array).map(Arrays::InPlace),
    }
}

#[inline]
fn apart(array: Option<Object>, out: Option<Object>, finder: &Finder) -> PyResult<Arrays> {
    let input = array.map(|array| finder.input(array)).transpose()?;
    let output = out.map(|out| finder.output(out)).transpose()?;
    Ok(Arrays::apart(input, output))
}

fn sending(array: Object, to: usize, tag: u64, finder: &Finder) -> PyResult<Transfer> {
    Ok(Transfer {
        array: finder.input(array)?,
        direction: Direction::To(to),
        tag,
    })
}

fn receiving(out: Object, from: usize, tag: u64, finder: &Finder) -> PyResult<Transfer> {
    Ok(Transfer {
        array: finder.output(out)?,
        direction: Direction::From(from),
        tag,
    })
}
