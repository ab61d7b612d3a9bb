//! The Rust types that a buffer may hold.

use half::{bf16, f16};

use super::fp8::{F8E4M3, F8E5M2};
use super::kind::{ElementType, Format};
use crate::types::error::{Error, Result};

/// A type that collectives can carry. For a struct of your own, implement [`Plain`].
///
/// # Safety
///
/// The type is `FORMAT.size()` bytes long and has no padding, and any bytes that are a value of
/// `FORMAT` are a value of the type. For every format but `bool`'s, that means any bytes at all.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// The type as a run-time value.
    const FORMAT: Format;
}

/// Marks a struct of 1 to 4096 bytes as an [`Element`]. Only a [`Custom`](super::Custom) reducer reduces it.
///
/// ```
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Split {
///     gain: f32,
///     feature: u32,
/// }
///
/// impl ringfold::Plain for Split {}
/// ```
pub trait Plain: bytemuck::Pod + Send + Sync {}

impl<T: Send + Sync, const N: usize> Plain for [T; N] where Self: bytemuck::Pod {}

// SAFETY: a `Pod` has no padding and admits any bytes, and the size is its own.
unsafe impl<T: Plain> Element for T {
    const FORMAT: Format = {
        let size = size_of::<T>();
        assert!(
            size >= 1 && size <= Format::MAX_SIZE,
            "an element has 1 to 4096 bytes"
        );
        Format {
            kind: ElementType::Opaque,
            size: size as u16,
        }
    };
}

/// The integers, the floats and `bool`: what has a sum, a product, a minimum and a maximum.
pub trait Scalar: Element {}

/// The integers and the floats: what has a mean and can be scaled.
pub trait Number: Scalar {}

/// The integers and `bool`: what has a bitwise or, and, and exclusive or.
pub trait Bitwise: Scalar {}

macro_rules! scalars {
    ($($type:ty = $kind:expr => $($class:ident),+;)*) => {$(
        // SAFETY: this is the very type that the format names, and it has no padding.
        unsafe impl Element for $type {
            const FORMAT: Format = Format::of($kind).unwrap();
        }
        impl Scalar for $type {}
        $(impl $class for $type {})+
    )*};
}

scalars! {
    i8 = ElementType::I8 => Number, Bitwise;
    u8 = ElementType::U8 => Number, Bitwise;
    i16 = ElementType::I16 => Number, Bitwise;
    u16 = ElementType::U16 => Number, Bitwise;
    i32 = ElementType::I32 => Number, Bitwise;
    u32 = ElementType::U32 => Number, Bitwise;
    i64 = ElementType::I64 => Number, Bitwise;
    u64 = ElementType::U64 => Number, Bitwise;
    isize = if usize::BITS == 64 { ElementType::I64 } else { ElementType::I32 } => Number, Bitwise;
    usize = if usize::BITS == 64 { ElementType::U64 } else { ElementType::U32 } => Number, Bitwise;
    f16 = ElementType::F16 => Number;
    bf16 = ElementType::Bf16 => Number;
    f32 = ElementType::F32 => Number;
    f64 = ElementType::F64 => Number;
    F8E4M3 = ElementType::F8E4M3 => Number;
    F8E5M2 = ElementType::F8E5M2 => Number;
    bool = ElementType::Bool => Bitwise;
}

impl Format {
    /// The format of a plain struct of 1 to [`Format::MAX_SIZE`] bytes.
    pub fn opaque(size: usize) -> Result<Self> {
        if !(1..=Self::MAX_SIZE).contains(&size) {
            return Err(Error::Invalid(format!(
                "an element has 1 to {} bytes, not {size}",
                Self::MAX_SIZE
            )));
        }
        Ok(Self {
            kind: ElementType::Opaque,
            size: size as u16,
        })
    }
}
