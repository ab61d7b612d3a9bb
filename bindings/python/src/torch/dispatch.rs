//! Wrappers around callables, for what PyTorch does to a backend that is not written in C++.

use std::cell::RefCell;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

thread_local! {
    /// `Some` while this thread is in a [`GroupMethod`], with the `Work` that the backend has returned.
    static RETURNED: RefCell<Option<Option<Py<PyAny>>>> = const { RefCell::new(None) };
}

/// Notes the `Work` that the backend is about to return.
#[inline]
pub fn returning(work: Bound<PyAny>) -> Bound<PyAny> {
    let earlier = RETURNED.with_borrow_mut(|returned| {
        let slot = returned.as_mut()?;
        slot.replace(work.clone().unbind())
    });
    drop(earlier);
    work
}

/// Whether the backend's present call comes from Python, and not from C++ such as DDP's reducer.
pub fn is_called_from_python() -> bool {
    RETURNED.with_borrow(Option::is_some)
}

/// A method of `ProcessGroup` that returns the backend's own `Work`.
///
/// PyTorch wraps the `Work` of a Python backend in one that passes on only `wait` and `get_future`. That
/// wrapper never reports that it is complete, and knows neither a result nor a source. This calls the
/// original method, dispatcher and all, and then unwraps. The `Work` of any other backend is left alone.
#[pyclass(frozen, dict, module = "ringfold._native")]
pub struct GroupMethod {
    original: Py<PyAny>,
}

#[pymethods]
impl GroupMethod {
    #[new]
    fn new(original: Py<PyAny>) -> Self {
        Self { original }
    }

    fn __get__<'py>(
        this: Bound<'py, Self>,
        instance: Option<Bound<'py, PyAny>>,
        _owner: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static METHOD_TYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        match instance {
            None => Ok(this.into_any()),
            Some(instance) => METHOD_TYPE
                .import(this.py(), "types", "MethodType")?
                .call1((this, instance)),
        }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = arguments.py();
        let outer = RETURNED.replace(Some(None));
        let wrapped = self.original.bind(py).call(arguments, keywords);
        let own = RETURNED.replace(outer).flatten();
        let wrapped = wrapped?;
        let Some(own) = own.map(|work| work.into_bound(py)) else {
            return Ok(wrapped);
        };
        static REGISTERS_WORK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let name = "_allow_inflight_collective_as_graph_input";
        let registers_work = REGISTERS_WORK.import(py, "torch._C._distributed_c10d", name)?;
        if registers_work.call0()?.is_truthy()? {
            own.call_method1("registered_as", (wrapped,))?;
        }
        Ok(own)
    }
}

/// A call of the backend, which also takes the short forms, such as `allreduce(tensor)`.
///
/// PyTorch makes every call in its full form: no keywords, and a last argument of type `last`. Any other form
/// goes to `convert`, which has PyTorch turn it into the full one and call again.
#[pyclass(frozen, module = "ringfold._native")]
pub struct BackendMethod {
    full: Py<PyAny>,
    last: Py<PyType>,
    convert: Py<PyAny>,
}

#[pymethods]
impl BackendMethod {
    #[new]
    fn new(full: Py<PyAny>, last: Py<PyType>, convert: Py<PyAny>) -> Self {
        Self {
            full,
            last,
            convert,
        }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = arguments.py();
        let last = arguments.iter_borrowed().next_back();
        let is_full = keywords.is_none_or(|it| it.is_empty())
            && last.is_some_and(|it| it.is_exact_instance(self.last.bind(py)));
        match is_full {
            true => self.full.bind(py).call1(arguments),
            false => self.convert.bind(py).call(arguments, keywords),
        }
    }
}

/// A Python function that `torch.compile` does not trace, as with `torch.compiler.disable`. That one
/// would import the whole compiler.
#[pyclass(frozen, module = "ringfold._native")]
pub struct Untraced {
    function: Py<PyAny>,
}

#[pymethods]
impl Untraced {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self { function }
    }

    #[pyo3(signature = (*arguments, **keywords))]
    fn __call__<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = arguments.py();
        untraced(py, || self.function.bind(py).call(arguments, keywords))
    }
}

/// Runs Python code with the compiler's frame hook turned off.
pub fn untraced<T>(py: Python, run: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    static SET_HOOK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let set_hook = SET_HOOK.import(py, "torch._C._dynamo.eval_frame", "set_eval_frame")?;
    let hook = set_hook.call1((py.None(),))?;
    let outcome = run();
    set_hook.call1((hook,))?;
    outcome
}
