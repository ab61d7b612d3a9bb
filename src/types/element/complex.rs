//! Complex numbers as elements.
//!
//! Their format has the type of their parts and twice its size. The planner turns a call on them into one on
//! twice as many real numbers, or on structs if the reducer is custom, so no executor meets that format.

pub use num_complex::Complex;

use super::kind::{ElementType, Format, Operator};
use super::reducer::{Custom, Mean, Product, Reducer, Sum};
use super::reduction::Reduction;
use super::traits::Element;

impl Format {
    /// The format of complex numbers whose parts have this one, which is that of `f32` or `f64`.
    pub const fn complex(self) -> Option<Self> {
        match (self.kind, self.size) {
            (ElementType::F32, 4) | (ElementType::F64, 8) => Some(Self {
                kind: self.kind,
                size: 2 * self.size,
            }),
            _ => None,
        }
    }

    /// The format of the parts, if the elements are complex.
    #[inline(always)]
    pub(crate) fn real_part(self) -> Option<Self> {
        match (self.kind, self.size) {
            (ElementType::F32, 8) | (ElementType::F64, 16) => Format::of(self.kind),
            _ => None,
        }
    }

    /// The format as a custom reducer sees it: a complex number is a struct.
    pub(crate) fn for_custom_reducer(self) -> Self {
        let kind = self.real_part().map_or(self.kind, |_| ElementType::Opaque);
        Self { kind, ..self }
    }
}

macro_rules! complex_numbers {
    ($($part:ty = $name_in_c:literal),*) => {$(
        // SAFETY: `Complex` is `repr(C)` and holds two floats, so it has no padding and admits any bytes.
        unsafe impl Element for Complex<$part> {
            const FORMAT: Format = <$part>::FORMAT.complex().unwrap();
        }

        impl Reducer<Complex<$part>> for Sum {
            fn reduction(&self) -> Reduction {
                Reduction::Builtin(Operator::Sum)
            }
        }

        impl Reducer<Complex<$part>> for Mean {
            fn reduction(&self) -> Reduction {
                Reduction::Builtin(Operator::Mean)
            }
        }

        impl Reducer<Complex<$part>> for Product {
            fn reduction(&self) -> Reduction {
                let on_host = Custom::commutative(|a: Complex<$part>, b| a * b);
                on_host.provided(concat!(
                    "struct T { ", $name_in_c, " re, im; };\n",
                    "T combine(T a, T b) { return T{a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }"
                ).into())
            }
        }
    )*};
}

complex_numbers!(f32 = "float", f64 = "double");
