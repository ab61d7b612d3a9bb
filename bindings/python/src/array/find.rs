//! Finds the memory of an array that is passed to a `Communicator`.
//!
//! The buffer protocol is the quick and common case, and is read here. Any other object goes to
//! `ringfold._arrays`, which answers with a [`Region`].

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyMemoryView;
use ringfold::Memory;
use ringfold::cuda::{self, Location};

use super::buffer::Export;
use super::{Array, Axis, Class, Description, Element, Layout, Owner, dlpack, not_reducible};
use crate::errors::{Translate, refusal};

/// Memory that `owner` keeps alive. Whoever makes one must give a valid address, as with `ctypes`.
#[pyclass(frozen, module = "ringfold._native")]
pub struct Region {
    description: Description,
    _owner: Py<PyAny>,
}

#[pymethods]
impl Region {
    /// `axes` has the length and the stride in bytes of each dimension.
    #[new]
    #[pyo3(signature = (owner, address, axes, dtype, itemsize, *, on_gpu, read_only = false, stream = None))]
    #[expect(clippy::too_many_arguments, reason = "Python names them")]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        axes: Vec<(usize, isize)>,
        dtype: &str,
        itemsize: usize,
        on_gpu: bool,
        read_only: bool,
        stream: Option<usize>,
    ) -> Self {
        let axes = axes.into_iter().map(|(len, stride)| Axis { len, stride });
        let description = Description {
            layout: Layout::new(address, itemsize, axes),
            element: Element::named(dtype, itemsize),
            memory: if on_gpu { Memory::Device } else { Memory::Host },
            is_read_only: read_only,
            stream,
        };
        Self {
            description,
            _owner: owner,
        }
    }

    /// The memory of a DLPack capsule that was made for `stream`.
    #[staticmethod]
    fn from_dlpack(capsule: Bound<PyAny>, stream: Option<usize>) -> PyResult<Self> {
        let mut description = dlpack::read(capsule.cast()?)?;
        description.stream = stream;
        Ok(Self {
            description,
            _owner: capsule.unbind(),
        })
    }
}

/// What the arrays of one call have in common.
pub struct Finder<'a, 'py> {
    /// The stream that the caller named.
    pub stream: Option<&'a Bound<'py, PyAny>>,
    /// The communicator's GPU.
    pub device: Option<usize>,
    /// Whether another thread may be the one to drop the arrays.
    pub background: bool,
    /// Whether the call does arithmetic on the elements.
    pub reduces: bool,
}

impl Finder<'_, '_> {
    #[inline]
    pub fn input(&self, object: &Bound<PyAny>) -> PyResult<Array> {
        let (description, owner) = self.find(object)?;
        Array::input(description, owner)
    }

    #[inline]
    pub fn output(&self, object: &Bound<PyAny>) -> PyResult<Array> {
        let (description, owner) = self.find(object)?;
        Array::output(description, owner)
    }

    #[inline]
    fn find(&self, object: &Bound<PyAny>) -> PyResult<(Description, Owner)> {
        refuse_masked(object)?;
        let found = match Export::of(object)? {
            Some((export, description)) if !self.background => {
                (description, Owner::Export { _export: export })
            }
            Some((_, first)) => {
                // The address must come from the very export that is kept: another may be of other memory.
                let view = PyMemoryView::from(object)?.into_any();
                let description = Export::of(&view)?.map_or(first, |(_, kept)| kept);
                (description, Owner::of(view))
            }
            None => self.find_region(object)?,
        };
        if self.reduces && found.0.element.class == Class::Bytes {
            let dtype = object.getattr(intern!(object.py(), "dtype"));
            let dtype = dtype.map_or("unknown to Ringfold".into(), |dtype| dtype.to_string());
            return Err(not_reducible(&dtype));
        }
        Ok(found)
    }

    fn find_region(&self, object: &Bound<PyAny>) -> PyResult<(Description, Owner)> {
        static LOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let region = match object.is_exact_instance_of::<Region>() {
            true => object.clone(),
            false => LOCATE
                .import(object.py(), "ringfold._arrays", "locate")?
                .call1((object, self.stream))?,
        };
        let mut description = region.cast::<Region>()?.get().description.clone();
        if description.memory == Memory::Device {
            description.layout = self.on_our_gpu(&description.layout)?;
            let named = self.stream.and_then(|stream| stream.extract().ok());
            description.stream = description.stream.or(named);
        }
        Ok((description, Owner::of(region)))
    }

    /// Checks that this rank's GPU can reach an array, and returns the addresses by which it does.
    fn on_our_gpu(&self, layout: &Layout) -> PyResult<Layout> {
        let device = self.device.ok_or_else(|| {
            refusal("the array is on a GPU, but the communicator has none; make it with `device=`")
        })?;
        if !layout.is_contiguous() {
            return Err(refusal(
                "the array is on a GPU and is not contiguous in C order; pass a copy that is",
            ));
        }
        let address = match cuda::locate(layout.address()) {
            _ if layout.bytes() == 0 => layout.address(),
            Location::Device(ordinal) if ordinal == device => layout.address(),
            Location::Device(ordinal) => {
                return Err(refusal(format!(
                    "the array is on GPU {ordinal}, but this rank uses GPU {device}"
                )));
            }
            Location::Pinned => cuda::mapped_address(device, layout.address()).translate()?,
            _ => return Err(refusal("CUDA does not know the array's address")),
        };
        Ok(Layout::contiguous(address, layout.bytes()))
    }
}

/// A masked array exports its data and not its mask, so a call would use the values that are masked.
#[inline]
fn refuse_masked(object: &Bound<PyAny>) -> PyResult<()> {
    // Every subclass that is written in Python is a heap type, and a plain `ndarray` is not.
    // SAFETY: the object is alive, and so is its type.
    let flags = unsafe { pyo3::ffi::PyType_GetFlags(pyo3::ffi::Py_TYPE(object.as_ptr())) };
    if flags & pyo3::ffi::Py_TPFLAGS_HEAPTYPE != 0
        && object.hasattr(intern!(object.py(), "recordmask"))?
    {
        return Err(refusal(
            "the array is masked, and its mask would be lost; pass its `filled()`, or its `data` \
             and its `mask` in two calls",
        ));
    }
    Ok(())
}
