//! `ringfold._native`: translates Python's calls and arrays for the library. `_native.pyi` has the types.

mod array;
mod call;
mod communicator;
mod dlpack;
mod errors;
mod pending;
mod seat;

use std::ffi::OsString;

use pyo3::prelude::*;
use ringfold::UniqueId;

use errors::Translate;

/// A new id, for all ranks of one communicator to join with. It holds the job's secret.
///
/// With `local`, the ranks must be on this host, and nothing listens beyond loopback.
#[pyfunction]
#[pyo3(signature = (*, local = false))]
fn unique_id(py: Python, local: bool) -> PyResult<Vec<u8>> {
    let id = py.detach(if local {
        UniqueId::local
    } else {
        UniqueId::new
    });
    Ok(id.translate()?.to_bytes().to_vec())
}

/// Runs the `ringfold` command, which `myself` starts again, and returns its exit status.
#[pyfunction]
fn command(py: Python, arguments: Vec<OsString>, myself: Vec<OsString>) -> u8 {
    py.detach(|| ringfold::cli::main(arguments, Some(&myself)))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Region>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<pending::Pending>()?;
    module.add_function(wrap_pyfunction!(unique_id, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)
}
