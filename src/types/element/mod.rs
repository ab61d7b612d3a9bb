//! Element types, operators and their arithmetic.

mod complex;
mod fp8;
mod indexed;
pub(super) mod kind;
mod reducer;
mod reduction;
#[cfg(test)]
mod tests;
mod traits;

pub use complex::Complex;
pub(crate) use fp8::Fp8Layout;
pub use fp8::{F8E4M3, F8E5M2};
pub use indexed::{Indexed, IndexedBy};
pub use kind::{ElementType, Form, Format, Operator};
pub use reducer::{
    BitAnd, BitOr, BitXor, Custom, Max, Mean, Min, PreMulSum, Product, Reducer, Sum,
};
pub use reduction::{CustomReduction, Factor, FactorValue, HostFunction, Reduction};
pub use traits::{Bitwise, Element, Number, Plain, Scalar};
