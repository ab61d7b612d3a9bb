//! Reads a DLPack capsule without consuming it, so that dropping the capsule frees the tensor.

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use ringfold::Memory;
use ringfold::raw::ElementType;

use super::{Axis, Description, Element, Layout};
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

pub fn read(capsule: &Bound<PyCapsule>) -> PyResult<Description> {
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
    let element = tensor.element()?;
    Ok(Description {
        layout: tensor.layout(element.size()),
        element,
        memory,
        is_read_only: flags & UNWRITABLE != 0,
        stream: None,
    })
}

impl Tensor {
    fn layout(&self, size: usize) -> Layout {
        let list = |pointer: *const i64| match self.ndim {
            // SAFETY: `shape`, and `strides` unless it is null, have an entry for each dimension.
            ndim @ 1.. if !pointer.is_null() => unsafe {
                std::slice::from_raw_parts(pointer, ndim as usize)
            },
            _ => &[],
        };
        let address = self.data as usize + self.byte_offset as usize;
        let lengths = list(self.shape).iter().map(|&len| len as usize);
        if self.strides.is_null() {
            return Layout::contiguous(address, lengths.fold(size, usize::saturating_mul));
        }
        let axes = lengths.zip(list(self.strides)).map(|(len, &stride)| Axis {
            len,
            stride: stride as isize * size as isize,
        });
        Layout::new(address, size, axes)
    }

    fn element(&self) -> PyResult<Element> {
        use ElementType::*;
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        if bits == 0 || !bits.is_multiple_of(8) {
            return Err(refusal(format!(
                "the array's elements have {bits} bits; pass a view of it as whole bytes"
            )));
        }
        let known = match (self.code, self.bits) {
            (0 | 1, _) => Element::integer(self.code == 0, usize::from(self.bits / 8)),
            (2, 16) => Element::real(F16),
            (2, 32) => Element::real(F32),
            (2, 64) => Element::real(F64),
            (4, 16) => Element::real(Bf16),
            (5, 64) => Element::complex(F32),
            (5, 128) => Element::complex(F64),
            (6, 8) => Element::real(Bool),
            (10, 8) => Element::real(F8E4M3),
            (12, 8) => Element::real(F8E5M2),
            _ => None,
        };
        Ok(Element::or_bytes(known, bits / 8))
    }
}
