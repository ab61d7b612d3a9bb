//! Joining with the settings of a process group.

use pyo3::prelude::*;

use crate::communicator::Communicator;
use crate::joining::{Settings, join, new_id};

/// `unique_id`, listening on the interfaces of `settings`.
#[pyfunction]
pub fn group_id(py: Python, local: bool, settings: Settings) -> PyResult<Vec<u8>> {
    new_id(py, local, &settings.config()?)
}

#[pyfunction]
pub fn join_group(
    id: &Bound<PyAny>,
    rank: usize,
    size: usize,
    settings: Settings,
) -> PyResult<Py<Communicator>> {
    Communicator::adopt(id.py(), join(id, rank, size, &settings)?)
}
