//! Element types and operators as run-time values.

use crate::names::named_enum;

named_enum! {
    /// The type of a buffer's elements.
    ElementType, "an element type" {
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
        /// A plain struct, which only a custom reducer can fold.
        Opaque = "struct",
    }
}

named_enum! {
    /// How a reduction combines two elements.
    Operator, "an operator" {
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

impl Format {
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
            kind => kind.fmt(f),
        }
    }
}

/// What a value is on its way from inputs to a result. It decides how wide the value is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Some rank's input, not yet combined with another.
    Term,
    /// A fold of some ranks' inputs, kept in the accumulator's type: `f32` for the narrow floats.
    Partial,
    /// A result: divided if it is a mean, and rounded to the element type.
    Complete,
}
