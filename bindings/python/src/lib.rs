//! `ringfold._native`: translates Python's calls and arrays for the library. `_native.pyi` has the types.

mod array;
mod call;
mod communicator;
mod errors;
mod handle;
mod joining;
mod pending;
mod signals;
mod torch;
mod transfer;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `ringfold` command, which `myself` starts again, and returns its exit status.
#[pyfunction]
fn command(py: Python, arguments: Vec<OsString>, myself: Vec<OsString>) -> u8 {
    py.detach(|| ringfold::cli::main(arguments, Some(&myself)))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    signals::initialise(module.py())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::Region>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<pending::Pending>()?;
    module.add_function(wrap_pyfunction!(joining::unique_id, module)?)?;
    module.add_function(wrap_pyfunction!(pending::wait_any, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    torch::add_to(module)
}
