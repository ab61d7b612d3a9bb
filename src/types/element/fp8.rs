//! The two 8-bit floats of the Open Compute Project's specification.

use std::cmp::Ordering;
use std::fmt;

/// How an 8-bit float spends the seven bits after its sign.
#[derive(Clone, Copy)]
pub(crate) struct Fp8Layout {
    pub mantissa_bits: u32,
    bias: u32,
    /// The code of the largest finite value. The codes above it are infinity or NaN.
    pub largest: u32,
}

impl Fp8Layout {
    pub const NAN: u32 = 0x7f;

    /// How many more mantissa bits an `f32` has.
    pub const fn shift(self) -> u32 {
        23 - self.mantissa_bits
    }

    /// Added to a normal code that has been shifted into place, it gives the bits of the `f32`.
    pub const fn rebias(self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The smallest normal value, as the bits of an `f32`.
    pub const fn smallest_normal(self) -> u32 {
        self.rebias() + (1 << 23)
    }

    /// The largest finite value, as the bits of an `f32`.
    pub const fn largest_finite(self) -> u32 {
        self.rebias() + (self.largest << self.shift())
    }

    /// The bits of the power of two whose last place in an `f32` is worth the smallest subnormal.
    /// Adding it to a subnormal value rounds that value and leaves its code in the low bits.
    pub const fn subnormal_unit(self) -> u32 {
        self.smallest_normal() + (self.shift() << 23)
    }

    const fn encode(self, value: f32) -> u8 {
        let bits = value.abs().to_bits();
        let code = if value.is_nan() {
            Self::NAN
        } else if bits >= self.largest_finite() {
            self.largest
        } else if bits < self.smallest_normal() {
            (value.abs() + f32::from_bits(self.subnormal_unit())).to_bits() - self.subnormal_unit()
        } else {
            let odd = bits >> self.shift() & 1;
            (bits - self.rebias() + (1 << (self.shift() - 1)) - 1 + odd) >> self.shift()
        };
        (value.to_bits() >> 24 & 0x80 | code) as u8
    }

    const fn decode(self, byte: u8) -> f32 {
        let code = byte as u32 & 0x7f;
        let magnitude = if code > self.largest {
            f32::from_bits(code << self.shift() | f32::INFINITY.to_bits())
        } else if code < 1 << self.mantissa_bits {
            f32::from_bits(self.subnormal_unit() + code) - f32::from_bits(self.subnormal_unit())
        } else {
            f32::from_bits((code << self.shift()) + self.rebias())
        };
        if byte < 0x80 { magnitude } else { -magnitude }
    }
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, $layout:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            pub(crate) const LAYOUT: Fp8Layout = $layout;

            /// The largest finite value.
            pub const MAX: Self = Self(Self::LAYOUT.largest as u8);

            /// Rounds to the nearest value, ties to even. Anything larger than [`Self::MAX`], infinity
            /// included, becomes `MAX` with its sign, as in CUDA's `satfinite`. NaN stays NaN.
            pub const fn from_f32(value: f32) -> Self {
                Self(Self::LAYOUT.encode(value))
            }

            /// The same value, exactly.
            pub const fn to_f32(self) -> f32 {
                Self::LAYOUT.decode(self.0)
            }

            /// The value with this encoding.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The encoding.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> f32 {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_f32(), f)
            }
        }

        // SAFETY: it is one byte, laid out as CUDA's type of the same name.
        #[cfg(feature = "cuda")]
        unsafe impl cudarc::driver::DeviceRepr for $name {}

        // SAFETY: the zero byte is +0.
        #[cfg(feature = "cuda")]
        unsafe impl cudarc::driver::ValidAsZeroBits for $name {}
    };
}

fp8! {
    /// An 8-bit float with four exponent bits and three of mantissa. It reaches 448 and has no infinity.
    F8E4M3, Fp8Layout { mantissa_bits: 3, bias: 7, largest: 0x7e }
}

fp8! {
    /// An 8-bit float with five exponent bits and two of mantissa. It reaches 57344.
    F8E5M2, Fp8Layout { mantissa_bits: 2, bias: 15, largest: 0x7b }
}
