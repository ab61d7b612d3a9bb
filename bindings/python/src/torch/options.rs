//! Reads the options of a call, such as an `AllreduceOptions`.

use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ringfold::Operator;
use ringfold::raw::{Factor, Reduction};

use super::dispatch::untraced;
use crate::array::Element;
use crate::errors::{Translate, refusal};

#[derive(Clone, Copy)]
pub struct Options<'a, 'py>(pub &'a Bound<'py, PyAny>);

impl Options<'_, '_> {
    #[inline]
    pub fn is_async(self) -> PyResult<bool> {
        self.0.getattr(intern!(self.0.py(), "asyncOp"))?.is_truthy()
    }

    /// The call's own timeout. PyTorch marks its absence with a negative one.
    #[inline]
    pub fn timeout(self) -> PyResult<Option<Duration>> {
        let py = self.0.py();
        let timeout = self.0.getattr(intern!(py, "timeout"))?;
        if timeout.getattr(intern!(py, "days"))?.extract::<i64>()? < 0 {
            return Ok(None);
        }
        Ok(Some(timeout.extract::<Duration>()?).filter(|it| !it.is_zero()))
    }

    pub fn root(self, size: usize) -> PyResult<usize> {
        let root: i64 = self
            .0
            .getattr(intern!(self.0.py(), "rootRank"))?
            .extract()?;
        let valid = usize::try_from(root).ok().filter(|&root| root < size);
        valid.ok_or_else(|| {
            refusal(format!(
                "invalid root rank: there is no rank {root} among {size} ranks"
            ))
        })
    }

    /// The reduction, which must suit `tensor`, whose type is `element`.
    #[inline]
    pub fn reduction(self, tensor: &Bound<PyAny>, element: Element) -> PyResult<Reduction> {
        let py = self.0.py();
        let op = self.0.getattr(intern!(py, "reduceOp"))?;
        let hash = op.hash()?;
        let reduction = match operators(py)?.iter().find(|known| known.0 == hash) {
            Some((_, Operator::PreMulSum)) => Reduction::PreMulSum(factor(&op, tensor, element)?),
            Some(&(_, operator)) => Reduction::Builtin(operator),
            None => return Err(refusal(format!("{op} is not an operator"))),
        };
        reduction.check(element.format).translate()?;
        Ok(reduction)
    }
}

/// The hash of each `ReduceOp`, which is the quickest way to tell them apart, with its operator.
fn operators(py: Python<'_>) -> PyResult<&[(isize, Operator)]> {
    static OPERATORS: PyOnceLock<Vec<(isize, Operator)>> = PyOnceLock::new();
    let load = || {
        let table = py
            .import("ringfold._torch.reductions")?
            .getattr("OPERATORS")?;
        let table: Vec<(isize, String)> = table.extract()?;
        let parse = |(hash, name): (isize, String)| match name.as_str() {
            "premultiplied" => Ok((hash, Operator::PreMulSum)),
            name => Ok((hash, name.parse().translate()?)),
        };
        table.into_iter().map(parse).collect::<PyResult<_>>()
    };
    OPERATORS.get_or_try_init(py, load).map(Vec::as_slice)
}

#[cold]
fn factor(op: &Bound<PyAny>, tensor: &Bound<PyAny>, element: Element) -> PyResult<Factor> {
    static FACTOR_BYTES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let convert = FACTOR_BYTES.import(op.py(), "ringfold._torch.reductions", "factor_bytes")?;
    let bytes: Vec<u8> = untraced(op.py(), || convert.call1((op, tensor))?.extract())?;
    Factor::from_bytes(element.format, &bytes).translate()
}
