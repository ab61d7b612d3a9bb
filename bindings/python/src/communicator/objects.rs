//! Collectives on any Python objects, which travel pickled.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList};

use super::{Communicator, Object, Outcome, Rank};
use crate::errors::{MismatchError, refusal};

#[pymethods]
impl Communicator {
    /// Returns the root's object on every rank. The other ranks' are ignored.
    #[pyo3(signature = (value = None, *, root = Rank(0)))]
    #[pyo3(name = "broadcast_object")]
    fn broadcast_optional_object<'py>(
        &self,
        py: Python<'py>,
        value: Option<Object<'_, 'py>>,
        root: Rank,
    ) -> Outcome<'py> {
        self.broadcast_object(value.unwrap_or(py.None().bind(py)), root)
    }

    /// Returns a list of every rank's object.
    pub(super) fn all_gather_object<'py>(&self, value: Object<'_, 'py>) -> Outcome<'py> {
        let ours = pickle(value)?;
        let mut all = Vec::new();
        let lengths = self
            .handle
            .with(value.py(), |comm| comm.all_concatenate(&ours, &mut all))?;
        unpickle_each(value.py(), &all, &lengths)
    }

    /// Returns a list of every rank's object on the root, and `None` on the other ranks.
    #[pyo3(signature = (value, *, root = Rank(0)))]
    pub(super) fn gather_object<'py>(&self, value: Object<'_, 'py>, root: Rank) -> Outcome<'py> {
        let py = value.py();
        let ours = pickle(value)?;
        let mut all = Vec::new();
        let lengths = self
            .handle
            .with(py, |comm| comm.concatenate(&ours, &mut all, &[root.0]))?;
        match root.0 == self.rank {
            true => unpickle_each(py, &all, &lengths),
            false => py.None().into_bound_py_any(py),
        }
    }

    /// Returns object r of the root's list on rank r. The other ranks' lists are ignored.
    #[pyo3(signature = (values = None, *, root = Rank(0)))]
    fn scatter_object<'py>(
        &self,
        py: Python<'py>,
        values: Option<Object<'_, 'py>>,
        root: Rank,
    ) -> Outcome<'py> {
        if root.0 >= self.size {
            return Err(refusal(format!(
                "there is no rank {} among {} ranks",
                root.0, self.size
            )));
        }
        let (ours, sent) = match root.0 == self.rank {
            true => self.pickle_each(values.unwrap_or(PyList::empty(py).as_any()))?,
            false => (Vec::new(), vec![0; self.size]),
        };
        let mut part = Vec::new();
        let received = self
            .handle
            .with(py, |comm| comm.all_to_all_resizing(&ours, &sent, &mut part))?;
        if part.is_empty() || received[root.0] != part.len() {
            self.handle.monitor.abort();
            return Err(MismatchError::new_err(
                "the ranks name different roots in scatter_object",
            ));
        }
        unpickle(py, &part)
    }

    /// Object r of the list goes to rank r. Returns a list of the object from each rank.
    fn all_to_all_object<'py>(&self, values: Object<'_, 'py>) -> Outcome<'py> {
        let (ours, sent) = self.pickle_each(values)?;
        let mut all = Vec::new();
        let lengths = self.handle.with(values.py(), |comm| {
            comm.all_to_all_resizing(&ours, &sent, &mut all)
        })?;
        unpickle_each(values.py(), &all, &lengths)
    }

    /// Returns every rank's object combined in rank order. `op` is an operator's name, or a function of two.
    #[pyo3(signature = (value, *, op = None), text_signature = "($self, value, *, op='sum')")]
    pub(super) fn all_reduce_object<'py>(
        &self,
        value: Object<'_, 'py>,
        op: Option<Py<PyAny>>,
    ) -> Outcome<'py> {
        let reduce = reducer(value.py(), op)?;
        reduce.call1((self.all_gather_object(value)?,))
    }

    /// `all_reduce_object` on the root. It returns `None` on the other ranks.
    #[pyo3(signature = (value, *, root = Rank(0), op = None), text_signature = "($self, value, *, root=0, op='sum')")]
    pub(super) fn reduce_object<'py>(
        &self,
        value: Object<'_, 'py>,
        root: Rank,
        op: Option<Py<PyAny>>,
    ) -> Outcome<'py> {
        let reduce = reducer(value.py(), op)?;
        let values = self.gather_object(value, root)?;
        if values.is_none() {
            Ok(values)
        } else {
            reduce.call1((values,))
        }
    }
}

impl Communicator {
    /// The reduction of the objects of the first `count` ranks, or `None` if that is no rank.
    pub(super) fn reduce_first<'py>(
        &self,
        count: usize,
        value: Object<'_, 'py>,
        op: &str,
    ) -> Outcome<'py> {
        let py = value.py();
        let reduce = reducer(py, Some(op.into_py_any(py)?))?;
        let values = self.all_gather_object(value)?.cast_into::<PyList>()?;
        match count {
            0 => py.None().into_bound_py_any(py),
            _ => reduce.call1((values.get_slice(0, count),)),
        }
    }

    /// An object for each rank, pickled one after another, and their lengths.
    fn pickle_each(&self, values: Object) -> PyResult<(Vec<u8>, Vec<usize>)> {
        let pickles = values.try_iter()?.map(|value| pickle(&value?));
        let pickles: Vec<Vec<u8>> = pickles.collect::<PyResult<_>>()?;
        if pickles.len() != self.size {
            let listed = pickles.len();
            let size = self.size;
            return Err(refusal(format!(
                "the list has {listed} objects, but there are {size} ranks"
            )));
        }
        Ok((pickles.concat(), pickles.iter().map(Vec::len).collect()))
    }

    pub(super) fn broadcast_object<'py>(&self, value: Object<'_, 'py>, root: Rank) -> Outcome<'py> {
        let is_root = root.0 == self.rank;
        let mut bytes = if is_root { pickle(value)? } else { Vec::new() };
        self.handle.with(value.py(), |comm| {
            comm.broadcast_resizing(&mut bytes, root.0)
        })?;
        if is_root {
            Ok(value.clone())
        } else {
            unpickle(value.py(), &bytes)
        }
    }
}

/// The function that reduces a list of objects with `op`, or else sums it.
fn reducer(py: Python, op: Option<Py<PyAny>>) -> Outcome {
    static REDUCER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    REDUCER
        .import(py, "ringfold._objects", "reducer")?
        .call1((op,))
}

pub fn pickle(value: Object) -> PyResult<Vec<u8>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    const PROTOCOL: u8 = 5;
    let bytes = DUMPS
        .import(value.py(), "pickle", "dumps")?
        .call1((value, PROTOCOL))?;
    Ok(bytes.cast::<PyBytes>()?.as_bytes().to_vec())
}

pub fn unpickle<'py>(py: Python<'py>, bytes: &[u8]) -> Outcome<'py> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOADS
        .import(py, "pickle", "loads")?
        .call1((PyBytes::new(py, bytes),))
}

/// A list of the objects that lie one after another in `bytes`.
fn unpickle_each<'py>(py: Python<'py>, mut bytes: &[u8], lengths: &[usize]) -> Outcome<'py> {
    let list = PyList::empty(py);
    for &length in lengths {
        let (first, rest) = bytes.split_at(length);
        list.append(unpickle(py, first)?)?;
        bytes = rest;
    }
    Ok(list.into_any())
}
