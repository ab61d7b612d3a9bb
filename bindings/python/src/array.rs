//! Finds the memory of a Python array, and keeps it where it is.
//!
//! The buffer protocol is read here, because it is the quick and common case. Any other object goes to
//! `ringfold._arrays`, which answers with a [`Region`].

use std::ffi::{CStr, c_char};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};
use ringfold::cuda::{self, Location};
use ringfold::raw::{ElementType, Format};
use ringfold::{Memory, View};

use crate::errors::{Translate, refusal};

/// An element type. The library has no complex numbers, so one counts as two of its `format`.
#[derive(Clone, Copy)]
pub struct Element {
    pub format: Format,
    pub lanes: usize,
}

impl Element {
    pub fn new(kind: ElementType, lanes: usize) -> Option<Self> {
        Format::of(kind).map(|format| Self { format, lanes })
    }

    /// An integer of so many bytes.
    pub fn integer(signed: bool, bytes: usize) -> Option<Self> {
        use ElementType::*;
        let kinds = if signed {
            [I8, I16, I32, I64]
        } else {
            [U8, U16, U32, U64]
        };
        Self::new(
            kinds[[1, 2, 4, 8].iter().position(|&size| size == bytes)?],
            1,
        )
    }

    /// From the name that NumPy and PyTorch both use.
    fn named(name: &str) -> Option<Self> {
        use ElementType::*;
        let (kind, lanes) = match name {
            "float32" => (F32, 1),
            "float64" => (F64, 1),
            "float16" => (F16, 1),
            "bfloat16" => (Bf16, 1),
            "float8_e4m3fn" => (F8E4M3, 1),
            "float8_e5m2" => (F8E5M2, 1),
            "complex32" => (F16, 2),
            "complex64" => (F32, 2),
            "complex128" => (F64, 2),
            "bool" => (Bool, 1),
            _ => {
                let bits: usize = name
                    .trim_start_matches('u')
                    .strip_prefix("int")?
                    .parse()
                    .ok()?;
                return Self::integer(name.starts_with('i'), bits / 8)
                    .filter(|_| bits.is_multiple_of(8));
            }
        };
        Self::new(kind, lanes)
    }

    /// From a format of Python's `struct` module.
    fn coded(code: &[u8], bytes: usize) -> Option<Self> {
        use ElementType::*;
        const NATIVE: u8 = if cfg!(target_endian = "little") {
            b'<'
        } else {
            b'>'
        };
        let code = if let [b'@' | b'=' | NATIVE, rest @ ..] = code {
            rest
        } else {
            code
        };
        let element = match code {
            b"f" => Self::new(F32, 1),
            b"d" => Self::new(F64, 1),
            b"e" => Self::new(F16, 1),
            b"Zf" => Self::new(F32, 2),
            b"Zd" => Self::new(F64, 2),
            b"?" => Self::new(Bool, 1),
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Self::integer(true, bytes),
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Self::integer(false, bytes),
            _ => None,
        };
        element.filter(|element| element.format.size() * element.lanes == bytes)
    }
}

/// Where an array's elements lie, end to end.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub len: usize,
    pub element: Element,
    pub memory: Memory,
    pub read_only: bool,
    /// The CUDA stream on which its owner wants it used.
    pub stream: Option<usize>,
}

/// Memory that `owner` keeps alive. Whoever makes one vouches for the address, as with `ctypes`.
#[pyclass(frozen, module = "ringfold._native")]
pub struct Region {
    pub span: Span,
    pub _owner: Py<PyAny>,
}

#[pymethods]
impl Region {
    #[new]
    #[pyo3(signature = (owner, address, len, dtype, on_gpu, read_only = false, stream = None))]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        len: usize,
        dtype: &str,
        on_gpu: bool,
        read_only: bool,
        stream: Option<usize>,
    ) -> PyResult<Self> {
        let element = Element::named(dtype).ok_or_else(|| unsupported(dtype))?;
        let memory = if on_gpu { Memory::Device } else { Memory::Host };
        Self::checked(
            Span {
                address,
                len,
                element,
                memory,
                read_only,
                stream,
            },
            owner,
        )
    }

    /// The memory of a DLPack capsule that was made for `stream`.
    #[staticmethod]
    fn from_dlpack(capsule: Bound<PyAny>, stream: Option<usize>) -> PyResult<Self> {
        Self::checked(
            Span {
                stream,
                ..crate::dlpack::read(capsule.cast()?)?
            },
            capsule.unbind(),
        )
    }
}

impl Region {
    fn checked(span: Span, owner: Py<PyAny>) -> PyResult<Self> {
        let bytes = span
            .len
            .checked_mul(span.element.format.size() * span.element.lanes);
        if span.address == 0 && span.len > 0
            || bytes.and_then(|n| n.checked_add(span.address)).is_none()
        {
            return Err(refusal(format!(
                "the array has no memory for its {} elements",
                span.len
            )));
        }
        Ok(Self {
            span,
            _owner: owner,
        })
    }
}

pub fn unsupported(dtype: &str) -> PyErr {
    refusal(format!(
        "elements of type {dtype} are not supported; use booleans, integers, floats or complex numbers of \
         a standard size, in this machine's byte order"
    ))
}

pub fn scattered() -> PyErr {
    refusal(
        "the array is not contiguous in C order; pass a copy that is, such as numpy.ascontiguousarray's",
    )
}

/// What a call's arrays have in common.
pub struct Context<'a, 'py> {
    /// The stream that the caller named.
    pub stream: Option<&'a Bound<'py, PyAny>>,
    /// The communicator's GPU.
    pub device: Option<usize>,
    /// Whether another thread will be the one to let go of the arrays.
    pub background: bool,
}

/// An array that a call is using.
pub struct Array {
    pub span: Span,
    _keeper: Keeper,
}

#[expect(dead_code, reason = "they are held for the sake of their drops")]
enum Keeper {
    Export(Export),
    /// A thread can drop this without waiting for the interpreter.
    Object(Py<PyAny>),
}

impl Array {
    #[inline]
    pub fn reading(object: &Bound<PyAny>, context: &Context) -> PyResult<Self> {
        if let Ok(region) = object.cast_exact::<Region>() {
            return Self::in_region(region, context);
        }
        let Some(export) = Export::of(object) else {
            return Self::foreign(object, context);
        };
        if !context.background {
            return Ok(Self {
                span: export.span(object)?,
                _keeper: Keeper::Export(export),
            });
        }
        // The address must come from the very export that is kept: another may be of other memory.
        let view = PyMemoryView::from(object)?.into_any();
        let span = Export::of(&view).unwrap_or(export).span(object)?;
        Ok(Self {
            span,
            _keeper: Keeper::Object(view.unbind()),
        })
    }

    #[inline]
    pub fn writing(object: &Bound<PyAny>, context: &Context) -> PyResult<Self> {
        let array = Self::reading(object, context)?;
        if array.span.read_only {
            return Err(refusal(
                "the array is read-only, but the call writes its result there",
            ));
        }
        Ok(array)
    }

    fn foreign(object: &Bound<PyAny>, context: &Context) -> PyResult<Self> {
        static LOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let locate = LOCATE.import(object.py(), "ringfold._arrays", "locate")?;
        Self::in_region(locate.call1((object, context.stream))?.cast()?, context)
    }

    fn in_region(region: &Bound<Region>, context: &Context) -> PyResult<Self> {
        let mut span = region.get().span;
        if span.memory == Memory::Device {
            if let (None, Some(stream)) = (span.stream, context.stream) {
                span.stream = stream.extract().ok();
            }
            let device = context.device.ok_or_else(|| {
                refusal(
                    "the array is on a GPU, but the communicator has none; make it with `device=`",
                )
            })?;
            span.address = match cuda::locate(span.address) {
                _ if span.len == 0 => span.address,
                Location::Device(ordinal) if ordinal == device => span.address,
                Location::Device(ordinal) => {
                    let problem =
                        format!("the array is on GPU {ordinal}, but this rank uses GPU {device}");
                    return Err(refusal(problem));
                }
                Location::Pinned => cuda::mapped_address(device, span.address).translate()?,
                Location::Pageable => {
                    return Err(refusal("CUDA does not know the array's address"));
                }
            };
        }
        Ok(Self {
            span,
            _keeper: Keeper::Object(region.clone().into_any().unbind()),
        })
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        let Span {
            address,
            len,
            element,
            memory,
            ..
        } = self.span;
        // SAFETY: the array's owner described this memory, and the keeper holds it in place. Only arrays
        // from `writing` become outputs. As with any Python extension that releases the GIL, the program
        // answers for its own threads and streams leaving an array alone while a call uses it.
        unsafe { View::from_raw(address, len * element.lanes, element.format, memory) }
    }
}

/// A buffer that an object has exported. PyO3's would allocate.
struct Export {
    buffer: ffi::Py_buffer,
    contiguous: bool,
}

// SAFETY: its pointers are read, and it is released, only by a thread that is attached to the interpreter.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    /// `None` if the object exports nothing, as a NumPy array of bfloat16 does not.
    #[inline]
    fn of(object: &Bound<PyAny>) -> Option<Self> {
        let mut buffer = ffi::Py_buffer::new();
        // SAFETY: the object is alive and this thread is attached. Some exporters point `shape` and
        // `strides` into the struct itself, so those are read, and their verdict kept, before it moves.
        unsafe {
            if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return None;
            }
            if ffi::PyObject_GetBuffer(object.as_ptr(), &mut buffer, ffi::PyBUF_RECORDS_RO) != 0 {
                ffi::PyErr_Clear();
                return None;
            }
            let contiguous = ffi::PyBuffer_IsContiguous(&buffer, b'C' as c_char) != 0;
            Some(Self { buffer, contiguous })
        }
    }

    #[inline]
    fn span(&self, object: &Bound<PyAny>) -> PyResult<Span> {
        let ffi::Py_buffer {
            buf,
            len,
            itemsize,
            format,
            readonly,
            ..
        } = self.buffer;
        // SAFETY: a format that is not null is a C string that lasts as long as the export.
        let code = if format.is_null() {
            c"B"
        } else {
            unsafe { CStr::from_ptr(format) }
        };
        let element = Element::coded(code.to_bytes(), itemsize as usize).ok_or_else(|| {
            let dtype = object.getattr(intern!(object.py(), "dtype"));
            unsupported(&dtype.map_or_else(|_| format!("{code:?}"), |dtype| dtype.to_string()))
        })?;
        if !self.contiguous {
            return Err(scattered());
        }
        let (address, len) = (buf as usize, (len / itemsize) as usize);
        Ok(Span {
            address,
            len,
            element,
            memory: Memory::Host,
            read_only: readonly != 0,
            stream: None,
        })
    }
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer was exported and is released once. Python lets a copy of the struct stand in.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.buffer) });
    }
}
