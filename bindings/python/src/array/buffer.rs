//! Python's buffer protocol, read without allocating. PyO3's own buffer type would allocate.

use std::ffi::{CStr, c_char};

use pyo3::ffi;
use pyo3::prelude::*;
use ringfold::Memory;

use super::{Axis, Description, Element, Layout};
use crate::errors::refusal;

/// A buffer that an object has exported. The object keeps its memory in place until this is dropped.
pub struct Export(ffi::Py_buffer);

// SAFETY: its pointers are read, and it is released, only by a thread that is attached to the interpreter.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Export {
    /// Returns `None` if the object exports no buffer, as a NumPy array of bfloat16 does not.
    #[inline]
    pub fn of(object: &Bound<PyAny>) -> PyResult<Option<(Self, Description)>> {
        let mut export = std::mem::ManuallyDrop::new(Self(ffi::Py_buffer::new()));
        // SAFETY: the object is alive and this thread is attached. Some exporters point `shape` and
        // `strides` into the struct itself, so `describe` reads them before the struct moves.
        let description = unsafe {
            if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return Ok(None);
            }
            if ffi::PyObject_GetBuffer(object.as_ptr(), &mut export.0, ffi::PyBUF_RECORDS_RO) != 0 {
                ffi::PyErr_Clear();
                return Ok(None);
            }
            describe(&export.0)
        };
        let export = std::mem::ManuallyDrop::into_inner(export);
        Ok(Some((export, description?)))
    }
}

/// # Safety
/// An exporter has just filled `buffer`, with its format and strides, and it has not moved since.
#[inline]
unsafe fn describe(buffer: &ffi::Py_buffer) -> PyResult<Description> {
    let code = match buffer.format.is_null() {
        true => c"B",
        // SAFETY: a format that is not null is a C string that lasts as long as the export.
        false => unsafe { CStr::from_ptr(buffer.format) },
    };
    if holds_objects(code.to_bytes()) {
        return Err(refusal(
            "the array holds Python objects, whose addresses mean nothing to another rank; use a \
             method for objects, such as `broadcast_object`",
        ));
    }
    let address = buffer.buf as usize;
    let size = buffer.itemsize as usize;
    // SAFETY: the buffer is as its exporter left it.
    let layout = if unsafe { ffi::PyBuffer_IsContiguous(buffer, b'C' as c_char) } != 0 {
        Layout::contiguous(address, buffer.len as usize)
    } else {
        // SAFETY: a buffer that is not contiguous has a length and a stride for each dimension.
        let axis = |index| unsafe {
            Axis {
                len: *buffer.shape.add(index) as usize,
                stride: *buffer.strides.add(index),
            }
        };
        Layout::new(address, size, (0..buffer.ndim as usize).map(axis))
    };
    Ok(Description {
        layout,
        element: Element::coded(code.to_bytes(), size),
        memory: Memory::Host,
        is_read_only: buffer.readonly != 0,
        stream: None,
    })
}

/// Whether a format has the code `O`. The names of a record's fields stand between colons.
#[inline]
fn holds_objects(code: &[u8]) -> bool {
    let mut codes = code.split(|&byte| byte == b':').step_by(2);
    codes.any(|codes| codes.contains(&b'O'))
}

impl Drop for Export {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer was exported and is released once. Python lets a copy of the struct stand in.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.0) });
    }
}
