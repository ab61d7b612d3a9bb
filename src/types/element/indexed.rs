//! A value with an index, for a minimum or a maximum that says where it came from.

use std::cmp::Ordering;

use super::kind::{ElementType, Format};
use super::reducer::{Custom, Max, Min, Reducer};
use super::reduction::Reduction;
use super::traits::Element;

/// A value and its index. [`Min`] and [`Max`] keep the least or the greatest value together with its index, and
/// of equal values the one with the lower index. A number beats NaN.
///
/// The two must have the same size, 4 or 8 bytes, so that there is no padding: `f32` goes with `u32` or `i32`,
/// and `f64` with `u64`, `i64` or `usize`.
///
/// ```
/// # use ringfold::{Indexed, Min};
/// # let mut comm = ringfold::Communicator::from_env()?;
/// let loss = 1.0 / (1.0 + comm.rank() as f32);
/// let mut best = Indexed { value: loss, index: comm.rank() as u32 };
/// comm.all_reduce(&mut best, Min)?;
/// assert_eq!(best.index as usize, comm.size() - 1);
/// # Ok::<(), ringfold::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Indexed<T, I> {
    /// What is compared.
    pub value: T,
    /// Where it came from: a rank, or a position in a distributed array.
    pub index: I,
}

/// The types that [`Indexed`] takes as a value beside an index of type `I`.
#[diagnostic::on_unimplemented(
    message = "a value of type `{Self}` cannot have an index of type `{I}`",
    note = "both must have 4 bytes or both 8, and the index is an integer: `f32` with `u32`, `f64` with `u64` or `usize`"
)]
pub trait IndexedBy<I>: sealed::SameSize<I> {}

mod sealed {
    pub trait SameSize<I>: super::Element + PartialOrd {
        /// The names of the two types in CUDA C.
        const NAMES_IN_C: [&str; 2];

        fn compare_indices(a: I, b: I) -> super::Ordering;
    }
}

macro_rules! pairs {
    ([$($value:ty = $value_in_c:literal),*] with $indices:tt) => {
        $(pairs!($value = $value_in_c, $indices);)*
    };
    ($value:ty = $value_in_c:literal, [$($index:ty = $index_in_c:literal),*]) => {$(
        impl IndexedBy<$index> for $value {}

        impl sealed::SameSize<$index> for $value {
            const NAMES_IN_C: [&str; 2] = [$value_in_c, $index_in_c];

            fn compare_indices(a: $index, b: $index) -> Ordering {
                a.cmp(&b)
            }
        }
    )*};
}

pairs!([f32 = "float", i32 = "int", u32 = "unsigned"] with [i32 = "int", u32 = "unsigned"]);
pairs!(
    [f64 = "double", i64 = "long long", u64 = "unsigned long long"]
    with [i64 = "long long", u64 = "unsigned long long"]
);
#[cfg(target_pointer_width = "64")]
pairs!(
    [f64 = "double", i64 = "long long", u64 = "unsigned long long", usize = "unsigned long long"]
    with [usize = "unsigned long long"]
);

// SAFETY: it is `repr(C)` and holds two numbers of one size, so it has no padding and admits any bytes.
unsafe impl<T: IndexedBy<I>, I: Element> Element for Indexed<T, I> {
    const FORMAT: Format = Format {
        kind: ElementType::Opaque,
        size: size_of::<Self>() as u16,
    };
}

/// The reducer that keeps the value which compares to the other as `better`.
fn keep<T: IndexedBy<I>, I: Element>(better: Ordering) -> Reduction {
    let on_host = Custom::commutative(move |a: Indexed<T, I>, b| {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        let takes_b = match b.value.partial_cmp(&a.value) {
            Some(order) if order.is_ne() => order == better,
            _ if is_nan(a.value) != is_nan(b.value) => is_nan(a.value),
            _ => T::compare_indices(b.index, a.index).is_lt(),
        };
        if takes_b { b } else { a }
    });
    let [value, index] = T::NAMES_IN_C;
    let beats = if better.is_lt() { '<' } else { '>' };
    let in_c = format!(
        "struct T {{ {value} value; {index} index; }};
        T combine(T a, T b) {{
            bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
            if (a_is_nan != b_is_nan) return a_is_nan ? b : a;
            if (b.value {beats} a.value) return b;
            if (a.value {beats} b.value) return a;
            return b.index < a.index ? b : a;
        }}"
    );
    on_host.provided(in_c)
}

impl<T: IndexedBy<I>, I: Element> Reducer<Indexed<T, I>> for Min {
    fn reduction(&self) -> Reduction {
        keep::<T, I>(Ordering::Less)
    }
}

impl<T: IndexedBy<I>, I: Element> Reducer<Indexed<T, I>> for Max {
    fn reduction(&self) -> Reduction {
        keep::<T, I>(Ordering::Greater)
    }
}

// SAFETY: it is `repr(C)` and holds two numbers, so its bytes mean the same on a GPU.
#[cfg(feature = "cuda")]
unsafe impl<T: IndexedBy<I>, I: Element> cudarc::driver::DeviceRepr for Indexed<T, I> {}

// SAFETY: zeros are a value of each of the two numbers.
#[cfg(feature = "cuda")]
unsafe impl<T: IndexedBy<I>, I: Element> cudarc::driver::ValidAsZeroBits for Indexed<T, I> {}
