//! Reads a DLPack capsule without consuming it, so that dropping the capsule frees the tensor.

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use ringfold::Memory;
use ringfold::raw::ElementType;

use crate::array::{Element, Span, scattered, unsupported};
use crate::errors::refusal;

/// `DLTensor`, which is also how `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`, of major version 1.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The flags "read-only" and "is a copy": either way, writing would not reach the array.
const UNWRITABLE: u64 = 0b11;

pub fn read(capsule: &Bound<PyCapsule>) -> PyResult<Span> {
    // SAFETY: a capsule's name gives the type that it points to, which lives as long as it does. Every
    // version begins with its number.
    let (tensor, flags) = unsafe {
        if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) {
            let major = pointer.cast::<u32>().read();
            if major != 1 {
                return Err(refusal(format!(
                    "the array speaks DLPack {major}, but Ringfold speaks 1"
                )));
            }
            let versioned = pointer.cast::<Versioned>().as_ref();
            (&versioned.tensor, versioned.flags)
        } else {
            (
                capsule
                    .pointer_checked(Some(c"dltensor"))?
                    .cast::<Tensor>()
                    .as_ref(),
                0,
            )
        }
    };
    let memory = match tensor.device_type {
        1 | 3 => Memory::Host,    // Ordinary, and pinned.
        2 | 13 => Memory::Device, // CUDA, and managed.
        other => {
            return Err(refusal(format!(
                "DLPack's device type {other} is neither the CPU nor CUDA"
            )));
        }
    };
    let Tensor {
        code, bits, lanes, ..
    } = *tensor;
    let element = element(code, bits).filter(|_| lanes == 1);
    Ok(Span {
        address: tensor.data as usize + tensor.byte_offset as usize,
        len: tensor.len()?,
        element: element
            .ok_or_else(|| unsupported(&format!("(DLPack) {code}, {lanes} × {bits} bits")))?,
        memory,
        read_only: flags & UNWRITABLE != 0,
        stream: None,
    })
}

impl Tensor {
    /// The number of elements, if they lie end to end in C order.
    fn len(&self) -> PyResult<usize> {
        let list = |pointer: *const i64| match self.ndim {
            // SAFETY: `shape`, and `strides` unless it is null, have an entry for each dimension.
            ndim @ 1.. if !pointer.is_null() => unsafe {
                std::slice::from_raw_parts(pointer, ndim as usize)
            },
            _ => &[],
        };
        let (shape, strides) = (list(self.shape), list(self.strides));
        if shape.contains(&0) {
            return Ok(0);
        }
        let mut len = 1_i64;
        for (axis, &extent) in shape.iter().enumerate().rev() {
            if extent != 1 && strides.get(axis).is_some_and(|&stride| stride != len) {
                return Err(scattered());
            }
            len = len.saturating_mul(extent);
        }
        Ok(len as usize)
    }
}

fn element(code: u8, bits: u8) -> Option<Element> {
    use ElementType::*;
    match (code, bits) {
        (0 | 1, 8 | 16 | 32 | 64) => Element::integer(code == 0, usize::from(bits / 8)),
        (2, 16) => Element::new(F16, 1),
        (2, 32) => Element::new(F32, 1),
        (2, 64) => Element::new(F64, 1),
        (4, 16) => Element::new(Bf16, 1),
        (5, 32) => Element::new(F16, 2),
        (5, 64) => Element::new(F32, 2),
        (5, 128) => Element::new(F64, 2),
        (6, 8) => Element::new(Bool, 1),
        (10, 8) => Element::new(F8E4M3, 1),
        (12, 8) => Element::new(F8E5M2, 1),
        _ => None,
    }
}
