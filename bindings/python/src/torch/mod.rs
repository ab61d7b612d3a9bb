//! The calls of the `torch.distributed` backend. `ringfold._torch` connects them to PyTorch.
//!
//! Nothing here links to libtorch: tensors and options are read through their Python attributes. A call on
//! plain CPU tensors runs no Python code, which keeps it short and keeps `torch.compile` from tracing it.

mod backend;
mod checks;
mod collectives;
mod dispatch;
mod joining;
mod options;
mod tensors;

use pyo3::prelude::*;

pub fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<backend::BackendCalls>()?;
    module.add_class::<backend::GpuCalls>()?;
    module.add_class::<dispatch::BackendMethod>()?;
    module.add_class::<dispatch::GroupMethod>()?;
    module.add_class::<dispatch::Untraced>()?;
    module.add_function(wrap_pyfunction!(joining::named_subgroup, module)?)?;
    module.add_class::<joining::IdIssuer>()?;
    module.add_class::<joining::IdRequest>()
}
