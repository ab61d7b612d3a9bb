//! Sends and receives. Those of host arrays wait for no other thread's call.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use super::objects::{pickle, unpickle};
use super::{Communicator, Object, Outcome, Rank, refuse_gpu};
use crate::call::stream_of;
use crate::errors::duration;
use crate::pending::Started;
use crate::signals::detached;
use crate::transfer::{Direction, Transfer, status_object};

#[pymethods]
impl Communicator {
    /// Sends an array. A short one is sent at once, and a long one waits for its receive.
    #[pyo3(signature = (array, to, *, tag = 0, stream = None, background = false))]
    fn send<'py>(
        &self,
        array: Object<'_, 'py>,
        to: Rank,
        tag: u64,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let direction = Direction::Send { to: to.0, tag };
        let transfer = Transfer::new(self.moving(stream, background).input(array)?, direction);
        self.transfer(array.py(), transfer, background)
    }

    /// Fills an array with the oldest message of a rank that has this tag. It must be of just that length.
    #[pyo3(signature = (out, source, *, tag = 0, stream = None, background = false))]
    fn receive<'py>(
        &self,
        out: Object<'_, 'py>,
        source: Rank,
        tag: u64,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let direction = Direction::Receive {
            from: source.0,
            tag,
        };
        let transfer = Transfer::new(self.moving(stream, background).output(out)?, direction);
        self.transfer(out.py(), transfer, background)
    }

    /// Receives a message into the start of a host array, and returns its `Status`. `None` matches any
    /// source or tag.
    #[pyo3(signature = (room, source = None, *, tag = None, background = false))]
    fn receive_message<'py>(
        &self,
        room: Object<'_, 'py>,
        source: Option<Rank>,
        tag: Option<u64>,
        background: bool,
    ) -> Outcome<'py> {
        let from = source.map(|rank| rank.0);
        let array = self.moving(None, background).output(room)?;
        let transfer = Transfer::new(array, Direction::ReceiveMessage { from, tag });
        self.transfer(room.py(), transfer, background)
    }

    /// Waits for a message, and returns its `Status` without receiving it; or `None` after `timeout` seconds.
    #[pyo3(signature = (source = None, *, tag = None, timeout = None))]
    fn probe<'py>(
        &self,
        py: Python<'py>,
        source: Option<Rank>,
        tag: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let from = source.map(|rank| rank.0);
        let messenger = self.handle.messenger()?;
        let status = match timeout.map(duration).transpose()? {
            None => detached(py, || messenger.probe(from, tag).map(Some)),
            Some(timeout) => detached(py, || messenger.probe_within(from, tag, timeout)),
        };
        status?.map(|status| status_object(py, status)).transpose()
    }

    /// Sends any object that can be pickled.
    #[pyo3(signature = (value, to, *, tag = 0))]
    fn send_object(&self, value: Object, to: Rank, tag: u64) -> PyResult<()> {
        let bytes = pickle(value)?;
        let messenger = self.handle.messenger()?;
        detached(value.py(), || messenger.send_message(&bytes, to.0, tag))
    }

    /// Returns what `send_object` has sent, and its `Status`. `None` matches any source or tag.
    #[pyo3(signature = (source = None, *, tag = None))]
    fn receive_object<'py>(
        &self,
        py: Python<'py>,
        source: Option<Rank>,
        tag: Option<u64>,
    ) -> Outcome<'py> {
        let from = source.map(|rank| rank.0);
        let messenger = self.handle.messenger()?;
        let mut bytes = Vec::new();
        let status = detached(py, || messenger.receive_resizing(&mut bytes, from, tag))?;
        (unpickle(py, &bytes)?, status_object(py, status)?).into_bound_py_any(py)
    }

    /// Sends and receives, each an `(array, rank)`, that progress together and so cannot deadlock.
    #[pyo3(signature = (sends, receives, *, stream = None, background = false))]
    fn exchange<'py>(
        &self,
        py: Python<'py>,
        sends: Vec<(Bound<PyAny>, Rank)>,
        receives: Vec<(Bound<PyAny>, Rank)>,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let finder = self.moving(stream, background);
        let mut transfers = Vec::new();
        for (array, Rank(to)) in sends {
            transfers.push(Transfer::new(
                finder.input(&array)?,
                Direction::Send { to, tag: 0 },
            ));
        }
        for (out, Rank(from)) in receives {
            transfers.push(Transfer::new(
                finder.output(&out)?,
                Direction::Receive { from, tag: 0 },
            ));
        }
        let stream = stream_of(transfers.iter().map(|it| &it.array))?;
        if background {
            refuse_gpu(stream)?;
            let is_staged = transfers.iter().any(|it| it.array.is_staged());
            return self.start(py, Started::Transfers(transfers), is_staged);
        }
        self.handle.with(py, |comm| {
            stream.into_iter().for_each(|it| comm.set_stream(it));
            comm.group(transfers.iter_mut().map(Transfer::operation))
        })?;
        py.None().into_bound_py_any(py)
    }
}

impl Communicator {
    fn start<'py>(&self, py: Python<'py>, transfers: Started, is_staged: bool) -> Outcome<'py> {
        let pending = Bound::new(py, self.handle.start_transfers(transfers)?)?;
        if is_staged {
            // Pruning only when the list is full keeps the cost of a start constant on average.
            let is_full = {
                let staged = self.staged.lock();
                staged.len() == staged.capacity()
            };
            if is_full {
                self.complete_staged(py);
            }
            self.staged.lock().push(pending.clone().unbind());
        }
        Ok(pending.into_any())
    }

    /// Writes the finished receives that are staged to their arrays, and forgets them.
    pub(super) fn complete_staged(&self, py: Python) {
        let mut unfinished = std::mem::take(&mut *self.staged.lock());
        unfinished.retain(|pending| !pending.get().done(py));
        let mut staged = self.staged.lock();
        staged.reserve(2 * unfinished.len());
        staged.append(&mut unfinished);
    }

    #[inline]
    fn transfer<'py>(
        &self,
        py: Python<'py>,
        mut transfer: Transfer,
        background: bool,
    ) -> Outcome<'py> {
        let stream = stream_of(std::iter::once(&transfer.array))?;
        if background {
            refuse_gpu(stream)?;
            let is_staged = transfer.array.is_staged();
            return self.start(py, Started::Transfer(Box::new(transfer)), is_staged);
        }
        match stream {
            None => {
                let messenger = self.handle.messenger()?;
                detached(py, || messenger.transfer(transfer.operation()))?;
            }
            Some(stream) => self.handle.with(py, |comm| {
                comm.set_stream(stream);
                comm.run(transfer.operation())
            })?,
        }
        let status = transfer.status().map(|status| status_object(py, status));
        status.transpose()?.into_bound_py_any(py)
    }
}
