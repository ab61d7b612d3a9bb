//! Element types and operators as run-time values.

use crate::types::named_enum::named_enum;

named_enum! {
    /// The type of a buffer's elements.
    ElementType {
        /// [`i8`]
        I8 = "i8",
        /// [`u8`]
        U8 = "u8",
        /// [`i16`]
        I16 = "i16",
        /// [`u16`]
        U16 = "u16",
        /// [`i32`]
        I32 = "i32",
        /// [`u32`]
        U32 = "u32",
        /// [`i64`]
        I64 = "i64",
        /// [`u64`]
        U64 = "u64",
        /// IEEE 754 half precision.
        F16 = "f16",
        /// Brain floating point: the upper half of an `f32`.
        Bf16 = "bf16",
        /// [`f32`]
        F32 = "f32",
        /// [`f64`]
        F64 = "f64",
        /// 8-bit float with four exponent bits and no infinity.
        F8E4M3 = "f8e4m3",
        /// 8-bit float with five exponent bits.
        F8E5M2 = "f8e5m2",
        /// [`bool`]
        Bool = "bool",
        /// A plain struct, which only a custom reducer can reduce.
        Opaque = "struct",
    }
}

named_enum! {
    /// How a reduction combines two elements.
    Operator {
        /// Addition.
        Sum = "sum",
        /// Multiplication.
        Product = "product",
        /// The smaller; a number beats NaN, and -0 is below +0.
        Min = "min",
        /// The larger; a number beats NaN, and +0 is above -0.
        Max = "max",
        /// The sum divided by the number of ranks.
        Mean = "mean",
        /// Bitwise or.
        BitOr = "or",
        /// Bitwise and.
        BitAnd = "and",
        /// Bitwise exclusive or.
        BitXor = "xor",
        /// The sum after each rank has multiplied its input by a factor of its own.
        PreMulSum = "premulsum",
        /// A reducer supplied by the caller.
        Custom = "custom",
    }
}

/// An element type together with its size, which for a plain struct the type alone does not give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Format {
    pub(crate) kind: ElementType,
    pub(crate) size: u16,
}

impl ElementType {
    /// Whether it is a floating-point type.
    #[inline]
    pub(crate) const fn is_float(self) -> bool {
        self.is_narrow_float() || matches!(self, Self::F32 | Self::F64)
    }

    /// Whether it is a floating-point type that is accumulated in `f32` and has fewer bits.
    #[inline]
    pub(crate) const fn is_narrow_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F8E4M3 | Self::F8E5M2)
    }

    /// How many of its encodings are NaN, for each value of the sign bit.
    pub(crate) const fn nans_of_each_sign(self) -> u64 {
        match self {
            Self::F8E4M3 => 1,
            Self::F8E5M2 => (1 << 2) - 1,
            Self::Bf16 => (1 << 7) - 1,
            Self::F16 => (1 << 10) - 1,
            Self::F32 => (1 << 23) - 1,
            Self::F64 => (1 << 52) - 1,
            _ => 0,
        }
    }

    /// Whether it is an integer type with negative values.
    #[inline]
    pub(crate) const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl Operator {
    /// The operator that combines two values of `kind` in a reduction by this one. A mean and a
    /// pre-multiplied sum add, and arithmetic on `bool` is logical.
    #[inline]
    pub(crate) const fn combining(self, kind: ElementType) -> Self {
        match (self, kind) {
            (Self::Sum | Self::Max, ElementType::Bool) => Self::BitOr,
            (Self::Product | Self::Min, ElementType::Bool) => Self::BitAnd,
            (Self::Mean | Self::PreMulSum, _) => Self::Sum,
            _ => self,
        }
    }
}

impl Format {
    /// The most bytes that an element may have.
    pub const MAX_SIZE: usize = 4096;

    /// The format of a built-in type; `None` for [`ElementType::Opaque`], which has no one size.
    #[inline]
    pub const fn of(kind: ElementType) -> Option<Self> {
        use ElementType::*;
        let size = match kind {
            I8 | U8 | F8E4M3 | F8E5M2 | Bool => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
            Opaque => return None,
        };
        Some(Self { kind, size })
    }

    /// The element type.
    pub const fn kind(self) -> ElementType {
        self.kind
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        self.size as usize
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            ElementType::Opaque => write!(f, "{}-byte struct", self.size),
            kind if Format::of(kind) != Some(*self) => write!(f, "complex {kind}"),
            kind => kind.fmt(f),
        }
    }
}

/// What a value is on its way from inputs to a result. It decides how wide the value is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Form {
    /// Some rank's input, not yet combined with another.
    Term,
    /// A reduction of some ranks' inputs, kept in the accumulator's type: `f32` for the narrow floats.
    Partial,
    /// A result: divided if it is a mean, and rounded to the element type.
    Complete,
}
