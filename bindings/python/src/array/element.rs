//! Element types, from the names and codes that Python's array libraries give them.

use pyo3::PyErr;
use ringfold::raw::{ElementType, Format};

use super::indexed::IndexedType;
use crate::errors::refusal;

/// An array's element type, as `width` consecutive elements of a type that the library knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Element {
    pub format: Format,
    pub width: usize,
    pub class: Class,
}

/// Which operators suit an element type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// A type of the library's own.
    Number,
    /// A record of a value and its index, which has only a minimum and a maximum.
    Indexed(IndexedType),
    /// Any other type. It travels as bytes, and cannot be reduced.
    Bytes,
}

impl Element {
    pub fn real(kind: ElementType) -> Option<Self> {
        Some(Self {
            format: Format::of(kind)?,
            width: 1,
            class: Class::Number,
        })
    }

    /// A complex number whose parts are of type `kind`.
    pub fn complex(kind: ElementType) -> Option<Self> {
        Some(Self {
            format: Format::of(kind)?.complex()?,
            width: 1,
            class: Class::Number,
        })
    }

    pub fn bytes(size: usize) -> Self {
        Self {
            format: <u8 as ringfold::Element>::FORMAT,
            width: size,
            class: Class::Bytes,
        }
    }

    pub fn integer(is_signed: bool, size: usize) -> Option<Self> {
        use ElementType::*;
        let kinds = match is_signed {
            true => [I8, I16, I32, I64],
            false => [U8, U16, U32, U64],
        };
        let index = [1, 2, 4, 8].iter().position(|&known| known == size)?;
        Self::real(kinds[index])
    }

    /// The type that NumPy and PyTorch both call `name`, whose elements have `size` bytes.
    pub fn named(name: &str, size: usize) -> Self {
        use ElementType::*;
        let known = match name {
            "float32" => Self::real(F32),
            "float64" => Self::real(F64),
            "float16" => Self::real(F16),
            "bfloat16" => Self::real(Bf16),
            "float8_e4m3fn" => Self::real(F8E4M3),
            "float8_e5m2" => Self::real(F8E5M2),
            "complex64" => Self::complex(F32),
            "complex128" => Self::complex(F64),
            "bool" => Self::real(Bool),
            "int8" | "int16" | "int32" | "int64" => Self::integer(true, size),
            "uint8" | "uint16" | "uint32" | "uint64" => Self::integer(false, size),
            _ => None,
        };
        Self::or_bytes(known, size)
    }

    /// The type that has this `code` in Python's `struct` module, whose elements have `size` bytes.
    #[inline]
    pub fn coded(code: &[u8], size: usize) -> Self {
        use ElementType::*;
        const NATIVE_ORDER: u8 = if cfg!(target_endian = "little") {
            b'<'
        } else {
            b'>'
        };
        let code = match code {
            [b'@' | b'=' | NATIVE_ORDER, rest @ ..] => rest,
            _ => code,
        };
        let known = match code {
            b"f" => Self::real(F32),
            b"d" => Self::real(F64),
            b"e" => Self::real(F16),
            b"Zf" => Self::complex(F32),
            b"Zd" => Self::complex(F64),
            b"?" => Self::real(Bool),
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Self::integer(true, size),
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Self::integer(false, size),
            _ => Self::indexed(code, size),
        };
        Self::or_bytes(known, size)
    }

    /// A record of a value and its index, each of which takes half of the `size` bytes.
    fn indexed(code: &[u8], size: usize) -> Option<Self> {
        let indexed = IndexedType::coded(code, &|field| Self::coded(field, size / 2).format)?;
        Some(Self {
            format: indexed.format(),
            width: 1,
            class: Class::Indexed(indexed),
        })
    }

    #[inline]
    pub fn or_bytes(known: Option<Self>, size: usize) -> Self {
        known
            .filter(|element| element.size() == size)
            .unwrap_or(Self::bytes(size))
    }

    /// The size of one element, in bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.format.size() * self.width
    }
}

/// The error for a reduction of [`Class::Bytes`].
#[cold]
pub fn not_reducible(dtype: &str) -> PyErr {
    refusal(format!(
        "elements of type {dtype} can be moved, but not reduced; use booleans, integers, floats or \
         complex numbers of a standard size, in this machine's byte order"
    ))
}
