//! Collectives on arrays. A number in place of an array goes to [`objects`](super::objects).

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{IntoPyObjectExt, ffi};

use super::{Communicator, Object, Outcome, Rank, refuse_gpu};
use crate::array::Finder;
use crate::call::{Arrays, Call, Counts, Kind, reduction, stream_of};
use crate::errors::refusal;

#[pymethods]
impl Communicator {
    /// Every rank gets the element-wise reduction of all ranks' arrays: in `out`, or else in place.
    ///
    /// The reduction of a number is returned.
    #[pyo3(signature = (array, out = None, *, op = "sum", stream = None, background = false))]
    fn all_reduce<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let py = array.py();
        if is_number(array, out, background)? {
            return self.all_reduce_object(array, op.into_py_any(py).ok());
        }
        let arrays = maybe_in_place(array, out, &self.reducing(stream, background))?;
        let kind = Kind::AllReduce(reduction(op)?);
        self.run(py, kind, arrays, background, None)
    }

    /// `all_reduce` in place on each of `arrays`, with the same bits, and the small ones packed together.
    #[pyo3(signature = (arrays, *, op = "sum", stream = None, background = false))]
    fn all_reduce_list<'py>(
        &self,
        arrays: Object<'_, 'py>,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let finder = self.reducing(stream, background);
        let list = arrays.try_iter()?.map(|array| finder.output(&array?));
        let list = Arrays::List(list.collect::<PyResult<_>>()?);
        let kind = Kind::AllReduce(reduction(op)?);
        self.run(arrays.py(), kind, list, background, None)
    }

    /// The root gets the reduction of all ranks' arrays: in `out`, or else in place. The others only read.
    ///
    /// The reduction of a number is returned on the root.
    #[pyo3(signature = (array, out = None, *, root = Rank(0), op = "sum", stream = None, background = false))]
    fn reduce<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        root: Rank,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let py = array.py();
        if is_number(array, out, background)? {
            return self.reduce_object(array, root, op.into_py_any(py).ok());
        }
        let finder = self.reducing(stream, background);
        let arrays = match root.0 == self.rank {
            true => maybe_in_place(array, out, &finder)?,
            false => apart(Some(array), None, &finder)?,
        };
        let kind = Kind::Reduce(reduction(op)?, root.0);
        self.run(py, kind, arrays, background, None)
    }

    /// Rank r gets the reduction of the arrays of ranks 0 to r: in `out`, or else in place.
    ///
    /// The reduction of a number is returned.
    #[pyo3(signature = (array, out = None, *, op = "sum", stream = None, background = false))]
    fn scan<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        if is_number(array, out, background)? {
            return self.reduce_first(self.rank + 1, array, op);
        }
        let arrays = maybe_in_place(array, out, &self.reducing(stream, background))?;
        let kind = Kind::Scan(reduction(op)?);
        self.run(array.py(), kind, arrays, background, None)
    }

    /// `scan` of ranks 0 to r - 1. On rank 0 the output is left as it is, and a number gives `None`.
    #[pyo3(signature = (array, out = None, *, op = "sum", stream = None, background = false))]
    fn exclusive_scan<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        if is_number(array, out, background)? {
            return self.reduce_first(self.rank, array, op);
        }
        let arrays = maybe_in_place(array, out, &self.reducing(stream, background))?;
        let kind = Kind::ExclusiveScan(reduction(op)?);
        self.run(array.py(), kind, arrays, background, None)
    }

    /// Every rank gets the root's array: in `out`, or else in place. With `out`, only the root's is read.
    ///
    /// A number is returned, and the other ranks may pass `None` for it.
    #[pyo3(signature = (array, out = None, *, root = Rank(0), stream = None, background = false))]
    fn broadcast<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        root: Rank,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        if is_number(array, out, background)? {
            return self.broadcast_object(array, root);
        }
        let finder = self.moving(stream, background);
        let arrays = match (out, root.0 == self.rank) {
            (None, true) => Arrays::Source(finder.input(array)?),
            (None, false) => apart(None, Some(array), &finder)?,
            (Some(_), is_root) => apart(is_root.then_some(array), out, &finder)?,
        };
        let kind = Kind::Broadcast(root.0);
        self.run(array.py(), kind, arrays, background, None)
    }

    /// `array` has a part for each rank, equal or of `counts` elements. Rank r gets the reduction of parts r.
    #[pyo3(signature = (array, out, *, counts = None, op = "sum", stream = None, background = false))]
    fn reduce_scatter<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Object,
        counts: Counts,
        op: &str,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let arrays = apart(Some(array), Some(out), &self.reducing(stream, background))?;
        let kind = Kind::ReduceScatter(reduction(op)?, counts);
        self.run(array.py(), kind, arrays, background, None)
    }

    /// `out` has a part for each rank, equal or of `counts` elements. Part r gets the array of rank r.
    ///
    /// Without `out` it returns a new array, with a row for each rank, or flat if there are `counts`.
    /// Numbers are returned as a list.
    #[pyo3(signature = (array, out = None, *, counts = None, stream = None, background = false))]
    fn all_gather<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        counts: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        if is_number(array, out, background)? {
            return self.all_gather_object(array);
        }
        let made = out
            .is_none()
            .then(|| self.new_whole(array, &counts))
            .transpose()?;
        let finder = self.moving(stream, background);
        let arrays = Arrays::apart(finder.input(array)?, output(out, &made, &finder)?);
        let kind = Kind::AllGather(counts);
        self.run(array.py(), kind, arrays, background, made)
    }

    /// `all_gather` to the root alone. The others need no `out`, and return `None`.
    #[pyo3(signature = (array, out = None, *, root = Rank(0), counts = None, stream = None, background = false))]
    fn gather<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Option<Object>,
        root: Rank,
        counts: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        if is_number(array, out, background)? {
            return self.gather_object(array, root);
        }
        let is_root = root.0 == self.rank;
        let made = (is_root && out.is_none())
            .then(|| self.new_whole(array, &counts))
            .transpose()?;
        let finder = self.moving(stream, background);
        let whole = output(out.filter(|_| is_root), &made, &finder)?;
        let arrays = Arrays::apart(finder.input(array)?, whole);
        let kind = Kind::Gather(root.0, counts);
        self.run(array.py(), kind, arrays, background, made)
    }

    /// Rank r gets part r of the root's array, equal or of `counts` elements. The others may pass `None`.
    #[pyo3(signature = (array, out, *, root = Rank(0), counts = None, stream = None, background = false))]
    fn scatter<'py>(
        &self,
        array: Option<Object>,
        out: Object<'_, 'py>,
        root: Rank,
        counts: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
        let array = array.filter(|_| root.0 == self.rank);
        let arrays = apart(array, Some(out), &self.moving(stream, background))?;
        let kind = Kind::Scatter(root.0, counts);
        self.run(out.py(), kind, arrays, background, None)
    }

    /// Part r of `array` goes to rank r, and part r of `out` comes from it. The parts are equal, or have
    /// `sent` and `received` elements.
    #[pyo3(signature = (array, out, *, sent = None, received = None, stream = None, background = false))]
    fn all_to_all<'py>(
        &self,
        array: Object<'_, 'py>,
        out: Object,
        sent: Counts,
        received: Counts,
        stream: Option<Object>,
        background: bool,
    ) -> Outcome<'py> {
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
        self.run(array.py(), kind, arrays, background, None)
    }

    /// `all_to_all` where only the senders know the lengths. Returns a new flat array, and the length of the
    /// part from each rank.
    #[pyo3(signature = (array, sent, *, stream = None))]
    fn all_to_all_resizing<'py>(
        &self,
        array: Object<'_, 'py>,
        sent: Vec<usize>,
        stream: Option<Object>,
    ) -> Outcome<'py> {
        let py = array.py();
        let finder = self.moving(stream, false);
        let input = finder.input(array)?;
        if sent.len() != self.size
            || sent.iter().copied().try_fold(0, usize::checked_add) != Some(input.len())
        {
            let len = input.len();
            let size = self.size;
            return Err(refusal(format!(
                "{sent:?} does not split {len} elements among {size} ranks"
            )));
        }
        let mut received = vec![0; self.size];
        self.handle
            .with(py, |comm| comm.all_to_all((&sent, &mut received)))?;
        let out = self.new_whole(array, &Some(received.clone()))?;
        let arrays = Arrays::apart(input, finder.output(&out)?);
        let result = (out, &received).into_bound_py_any(py)?;
        let kind = Kind::AllToAllUneven { sent, received };
        self.run(py, kind, arrays, false, Some(result))
    }

    /// Returns once every rank has called it. It does not wait for work on a GPU.
    #[pyo3(signature = (*, background = false))]
    fn barrier<'py>(&self, py: Python<'py>, background: bool) -> Outcome<'py> {
        self.run(py, Kind::Barrier, Arrays::NONE, background, None)
    }
}

impl Communicator {
    /// Makes one collective call, whose result is the array that has been `made` for it, if any.
    #[inline]
    fn run<'py>(
        &self,
        py: Python<'py>,
        kind: Kind,
        arrays: Arrays,
        background: bool,
        made: Option<Bound<'py, PyAny>>,
    ) -> Outcome<'py> {
        let call = Call::new(kind, arrays, self.rank)?;
        let stream = stream_of(call.arrays.iter())?;
        if background {
            refuse_gpu(stream)?;
            let mut pending = self.handle.start(py, vec![call], None)?;
            pending.made = made.map(Bound::unbind);
            return pending.into_bound_py_any(py);
        }
        self.handle.with(py, |comm| {
            stream.into_iter().for_each(|it| comm.set_stream(it));
            call.run(comm)
        })?;
        made.into_bound_py_any(py)
    }

    /// A new array with room for every rank's `part`.
    fn new_whole<'py>(&self, part: Object<'_, 'py>, counts: &Counts) -> Outcome<'py> {
        static NEW_WHOLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let new_whole = NEW_WHOLE.import(part.py(), "ringfold._arrays", "new_whole")?;
        new_whole.call1((part, self.size, counts))
    }
}

/// Whether a call has been given a number, or `None`, and is to return its result.
#[inline]
fn is_number(value: Object, out: Option<Object>, background: bool) -> PyResult<bool> {
    static IS_NUMBER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    // Most arrays are sequences, which is quick to see.
    // SAFETY: the object is alive and this thread is attached.
    if out.is_some() || unsafe { ffi::PySequence_Check(value.as_ptr()) } != 0 {
        return Ok(false);
    }
    let is_number = IS_NUMBER.import(value.py(), "ringfold._objects", "is_number")?;
    match is_number.call1((value,))?.is_truthy()? {
        true if background => Err(refusal(
            "a call in the background takes an array, not a number",
        )),
        is_number => Ok(is_number),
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
    Ok(Arrays::apart(input, output(out, &None, finder)?))
}

/// The output that the caller has given, or else the one that has been made.
#[inline]
fn output(
    given: Option<Object>,
    made: &Option<Bound<PyAny>>,
    finder: &Finder,
) -> PyResult<Option<crate::array::Array>> {
    match (given, made) {
        (Some(out), _) => finder.output(out).map(Some),
        (None, made) => made.as_ref().map(|out| finder.output(out)).transpose(),
    }
}
