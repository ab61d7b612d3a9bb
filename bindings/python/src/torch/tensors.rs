//! Finds the memory of a call's tensors.
//!
//! A plain CPU tensor is read here. A tensor on a GPU, and one whose values are not simply those in its
//! memory, first goes to the `Staging` of `ringfold._torch.staging`, which answers with a contiguous one.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ringfold::Memory;

use super::dispatch::untraced;
use crate::array::{Array, Axis, Class, Description, Element, Layout, Owner, not_reducible};
use crate::errors::refusal;

pub type Tensor<'py> = Bound<'py, PyAny>;

/// What a call does with a tensor. The names are those of `Staging`'s methods.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Update,
}

/// The tensors of one call.
pub struct Tensors<'py> {
    py: Python<'py>,
    known: &'static Known,
    /// Where the first tensor is. The others must be there too.
    pub memory: Memory,
    /// Made when the first tensor needs it.
    pub staging: Option<Bound<'py, PyAny>>,
}

impl<'py> Tensors<'py> {
    #[inline]
    pub fn beside(first: &Tensor<'py>) -> PyResult<Self> {
        let py = first.py();
        let is_cpu = first.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
        Ok(Self {
            py,
            known: Known::get(py)?,
            memory: if is_cpu { Memory::Host } else { Memory::Device },
            staging: None,
        })
    }

    /// The tensors of a call that has none.
    pub fn none(py: Python<'py>) -> PyResult<Self> {
        Ok(Self {
            py,
            known: Known::get(py)?,
            memory: Memory::Host,
            staging: None,
        })
    }

    #[inline]
    pub fn array(&mut self, tensor: &Tensor<'py>, access: Access) -> PyResult<Array> {
        let (description, owner) = self.find(tensor, access)?;
        match access {
            Access::Read => Array::input(description, owner),
            _ => Array::output(description, owner),
        }
    }

    /// [`array`](Self::array) for a reduction.
    #[inline]
    pub fn reducible(&mut self, tensor: &Tensor<'py>, access: Access) -> PyResult<Array> {
        let array = self.array(tensor, access)?;
        if array.element.class == Class::Bytes {
            return Err(not_reducible(&tensor.getattr("dtype")?.to_string()));
        }
        Ok(array)
    }

    /// A tensor for each of `size` ranks.
    pub fn parts(
        &mut self,
        tensors: &[Tensor<'py>],
        size: usize,
        access: Access,
    ) -> PyResult<Vec<Array>> {
        if tensors.len() != size {
            let listed = tensors.len();
            return Err(refusal(format!(
                "the list has {listed} tensors, but there are {size} ranks"
            )));
        }
        tensors.iter().map(|it| self.array(it, access)).collect()
    }

    #[inline]
    fn find(&mut self, tensor: &Tensor<'py>, access: Access) -> PyResult<(Description, Owner)> {
        if self.memory == Memory::Host && self.is_plain(tensor)? {
            let is_contiguous = tensor.call_method0(intern!(self.py, "is_contiguous"))?;
            return self.describe(tensor, is_contiguous.is_truthy()?);
        }
        let method = match access {
            Access::Read => "read",
            Access::Write => "write",
            Access::Update => "update",
        };
        let contiguous = self.stage(tensor, method)?;
        self.describe(&contiguous, true)
    }

    /// Whether a tensor is on the CPU, with its values in its memory as they are.
    #[inline]
    fn is_plain(&self, tensor: &Tensor<'py>) -> PyResult<bool> {
        let py = self.py;
        let class = tensor.get_type();
        Ok(self.known.plain_types.iter().any(|plain| plain.is(&class))
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor
                .getattr(intern!(py, "layout"))?
                .is(&self.known.strided)
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?)
    }

    #[cold]
    fn stage(&mut self, tensor: &Tensor<'py>, method: &str) -> PyResult<Tensor<'py>> {
        static STAGING: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = self.py;
        untraced(py, || {
            let staging = match &mut self.staging {
                Some(staging) => staging,
                none => {
                    let class = STAGING.import(py, "ringfold._torch.staging", "Staging")?;
                    none.insert(class.call1((self.memory == Memory::Device,))?)
                }
            };
            staging.call_method1(method, (tensor,))
        })
    }

    #[inline]
    fn describe(
        &self,
        tensor: &Tensor<'py>,
        is_contiguous: bool,
    ) -> PyResult<(Description, Owner)> {
        let py = self.py;
        let element = self.known.element(&tensor.getattr(intern!(py, "dtype"))?)?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let layout = if is_contiguous {
            let len: usize = tensor.call_method0(intern!(py, "numel"))?.extract()?;
            Layout::contiguous(address, len.saturating_mul(element.size()))
        } else {
            let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
            let strides: Vec<isize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
            let axes = shape.into_iter().zip(strides).map(|(len, stride)| Axis {
                len,
                stride: stride * element.size() as isize,
            });
            Layout::new(address, element.size(), axes)
        };
        let description = Description {
            layout,
            element,
            memory: self.memory,
            is_read_only: false,
            stream: None,
        };
        Ok((description, Owner::of(tensor.clone())))
    }
}

/// PyTorch's objects that are compared by identity.
struct Known {
    /// `Tensor` and `Parameter`.
    plain_types: [Py<PyAny>; 2],
    strided: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, Element)>,
}

impl Known {
    #[inline]
    fn get(py: Python) -> PyResult<&'static Self> {
        static KNOWN: PyOnceLock<Known> = PyOnceLock::new();
        KNOWN.get_or_try_init(py, || Self::load(py))
    }

    fn load(py: Python) -> PyResult<Self> {
        let torch = py.import("torch")?;
        let dtype_class = torch.getattr("dtype")?;
        let mut dtypes = Vec::new();
        for dtype in torch.dict().values() {
            if dtype.get_type().is(&dtype_class) {
                let name = dtype.to_string();
                let size = dtype.getattr("itemsize")?.extract()?;
                let element = Element::named(name.trim_start_matches("torch."), size);
                dtypes.push((dtype.unbind(), element));
            }
        }
        let parameter = torch.getattr("nn")?.getattr("Parameter")?;
        Ok(Self {
            plain_types: [torch.getattr("Tensor")?.unbind(), parameter.unbind()],
            strided: torch.getattr("strided")?.unbind(),
            dtypes,
        })
    }

    #[inline]
    fn element(&self, dtype: &Bound<PyAny>) -> PyResult<Element> {
        match self.dtypes.iter().find(|known| known.0.is(dtype)) {
            Some(&(_, element)) => Ok(element),
            None => Ok(Element::bytes(dtype.getattr("itemsize")?.extract()?)),
        }
    }
}
