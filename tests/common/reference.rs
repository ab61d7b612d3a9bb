//! Test data, and what reducing it must give: the promises of `docs/numbers.md` in plain scalar code.

#![allow(
    dead_code,
    unused_macros,
    unused_imports,
    reason = "each test uses only a part"
)]

use std::fmt::Debug;

pub use half::{bf16, f16};
use ringfold::{Element, F8E4M3, F8E5M2, Operator, Operator::*};

/// An element type that tests can make up and reduce for themselves.
pub trait Sample: Element + Debug + Default + PartialEq {
    /// The operators that it supports, but for `PreMulSum` and `Custom`.
    const OPERATORS: &[Operator];

    /// What `rank` holds at `index`. Floats are finite, with full mantissas and mixed magnitudes, and the
    /// product over ranks `0..n` stays finite.
    fn sample(rank: usize, index: usize, salt: u64) -> Self;

    /// The encoding, extended with zeros. Compare these, as `==` takes -0 for +0.
    fn bits(self) -> u64;

    /// The value that the low bits encode.
    fn with_bits(bits: u64) -> Self;

    /// Whether it is a NaN, whose bits are not promised.
    fn is_nan(self) -> bool {
        false
    }

    /// The reduction of one term from each rank, in rank order.
    fn reference(operator: Operator, terms: &[Self]) -> Self;

    /// The pre-multiplied sum of one term and one factor from each rank.
    fn reference_premul(terms: &[Self], factors: &[Self]) -> Self;
}

/// The first `count` samples of a rank.
pub fn samples<T: Sample>(rank: usize, count: usize, salt: u64) -> Vec<T> {
    (0..count)
        .map(|index| T::sample(rank, index, salt))
        .collect()
}

/// The reduction of the [`samples`] of ranks `0..ranks`.
pub fn reduced<T: Sample>(operator: Operator, ranks: usize, count: usize, salt: u64) -> Vec<T> {
    let mut terms = vec![T::default(); ranks];
    let at = |index| {
        terms
            .iter_mut()
            .enumerate()
            .for_each(|(rank, term)| *term = T::sample(rank, index, salt));
        T::reference(operator, &terms)
    };
    (0..count).map(at).collect()
}

/// Panics at the first element whose bits differ, unless both are NaN.
#[track_caller]
pub fn assert_same<T: Sample>(actual: &[T], expected: &[T], context: impl std::fmt::Display) {
    assert_eq!(actual.len(), expected.len(), "{context}: lengths");
    for (index, (&a, &e)) in actual.iter().zip(expected).enumerate() {
        let same = a.bits() == e.bits() || (a.is_nan() && e.is_nan());
        assert!(
            same,
            "{context}: element {index} of {} is {a:?}, not {e:?}",
            actual.len()
        );
    }
}

/// Reduces in the promised order: split at the largest power of two below the number of terms.
pub fn in_order<T: Copy, A>(
    terms: &[T],
    leaf: &impl Fn(T) -> A,
    combine: &impl Fn(A, A) -> A,
) -> A {
    if let [only] = terms {
        return leaf(*only);
    }
    let (left, right) = terms.split_at(1 << (terms.len() - 1).ilog2());
    combine(
        in_order(left, leaf, combine),
        in_order(right, leaf, combine),
    )
}

/// `for_each_type!(check(a, b))` calls `check::<T>(a, b)` for every built-in type.
macro_rules! for_each_type {
    ($function:ident $arguments:tt) => {
        for_each_type!(@ $function $arguments i8, u8, i16, u16, i32, u32, i64, u64, half::f16, half::bf16, f32, f64,
            ringfold::F8E4M3, ringfold::F8E5M2, bool)
    };
    (@ $function:ident $arguments:tt $($type:ty),*) => {{
        $($function::<$type> $arguments;)*
    }};
}
pub(crate) use for_each_type;

/// A well-mixed word for each triple.
pub fn hash(a: usize, b: usize, salt: u64) -> u64 {
    [a as u64, b as u64, salt]
        .iter()
        .fold(0x9e37_79b9_7f4a_7c15, |state: u64, word| {
            let mixed = (state ^ word).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ mixed >> 31).wrapping_mul(0x94d0_49bb_1331_11eb);
            mixed ^ mixed >> 29
        })
}

/// At some indices most bits are set and at others few, so that "and" and "or" of many ranks still vary.
fn random_bits(rank: usize, index: usize, salt: u64) -> u64 {
    let word = hash(rank, index, salt);
    match hash(usize::MAX, index, salt) % 4 {
        0 => word | word.rotate_left(17) | word.rotate_left(41),
        1 => word & word.rotate_left(17) & word.rotate_left(41),
        _ => word,
    }
}

/// A number of either sign within about `2^±octaves`. Ranks `2k` and `2k + 1` have nearly reciprocal sizes.
fn random_real(rank: usize, index: usize, salt: u64, octaves: u64) -> f64 {
    let unit = |word: u64| (word >> 11) as f64 / (1_u64 << 53) as f64;
    let pair = hash(rank / 2, index, !salt);
    let own = hash(rank, index, salt);
    let size = (1.0 + unit(pair)) * f64::from(1 << ((pair & 0xff) % octaves));
    let size = if (rank ^ (pair >> 8) as usize) & 1 == 0 {
        size
    } else {
        1.0 / size
    };
    size * (0.95 + 0.1 * unit(own)) * if own & 1 == 0 { 1.0 } else { -1.0 }
}

macro_rules! integers {
    ($($type:ty: $unsigned:ty),*) => {$(
        impl Sample for $type {
            const OPERATORS: &[Operator] = &[Sum, Product, Min, Max, Mean, BitOr, BitAnd, BitXor];

            fn sample(rank: usize, index: usize, salt: u64) -> Self {
                random_bits(rank, index, salt) as Self
            }

            fn bits(self) -> u64 {
                (self as $unsigned).into()
            }

            fn with_bits(bits: u64) -> Self {
                bits as Self
            }

            fn reference(operator: Operator, terms: &[Self]) -> Self {
                let combine = |a: Self, b: Self| match operator {
                    Sum | Mean => a.wrapping_add(b),
                    Product => a.wrapping_mul(b),
                    Min => a.min(b),
                    Max => a.max(b),
                    BitOr => a | b,
                    BitAnd => a & b,
                    BitXor => a ^ b,
                    _ => panic!("no reference for {operator}"),
                };
                let value = terms.iter().copied().reduce(combine).unwrap();
                if operator == Mean { (i128::from(value) / terms.len() as i128) as Self } else { value }
            }

            fn reference_premul(terms: &[Self], factors: &[Self]) -> Self {
                terms.iter().zip(factors).fold(0, |sum, (term, factor)| sum.wrapping_add(term.wrapping_mul(*factor)))
            }
        }
    )*};
}

integers!(i8: u8, u8: u8, i16: u16, u16: u16, i32: u32, u32: u32, i64: u64, u64: u64);

macro_rules! floats {
    ($($type:ty: $accumulator:ty, $octaves:literal octaves, $narrow:expr;)*) => {$(
        impl Sample for $type {
            const OPERATORS: &[Operator] = &[Sum, Product, Min, Max, Mean];

            fn sample(rank: usize, index: usize, salt: u64) -> Self {
                $narrow(random_real(rank, index, salt, $octaves) as $accumulator)
            }

            fn bits(self) -> u64 {
                self.to_bits().into()
            }

            fn with_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }

            fn is_nan(self) -> bool {
                <$accumulator>::from(self).is_nan()
            }

            fn reference(operator: Operator, terms: &[Self]) -> Self {
                let widen = <$accumulator>::from;
                let numbers = terms.iter().copied().filter(|&term| !widen(term).is_nan());
                let order = |a: &Self, b: &Self| widen(*a).total_cmp(&widen(*b));
                match operator {
                    Sum => $narrow(in_order(terms, &widen, &|a, b| a + b)),
                    Mean => $narrow(in_order(terms, &widen, &|a, b| a + b) / terms.len() as $accumulator),
                    Product => $narrow(in_order(terms, &widen, &|a, b| a * b)),
                    Min => numbers.min_by(order).unwrap_or(terms[0]),
                    Max => numbers.max_by(order).unwrap_or(terms[0]),
                    _ => panic!("no reference for {operator}"),
                }
            }

            fn reference_premul(terms: &[Self], factors: &[Self]) -> Self {
                let widen = <$accumulator>::from;
                let scaled: Vec<_> = terms.iter().zip(factors).map(|(&a, &b)| widen(a) * widen(b)).collect();
                $narrow(in_order(&scaled, &|term| term, &|a, b| a + b))
            }
        }
    )*};
}

floats! {
    f16: f32, 10 octaves, f16::from_f32;
    bf16: f32, 14 octaves, bf16::from_f32;
    f32: f32, 8 octaves, f32::from;
    f64: f64, 8 octaves, f64::from;
    F8E4M3: f32, 4 octaves, F8E4M3::from_f32;
    F8E5M2: f32, 8 octaves, F8E5M2::from_f32;
}

impl Sample for bool {
    const OPERATORS: &[Operator] = &[Sum, Product, Min, Max, BitOr, BitAnd, BitXor];

    fn sample(rank: usize, index: usize, salt: u64) -> Self {
        Self::with_bits(random_bits(rank, index, salt))
    }

    fn bits(self) -> u64 {
        self.into()
    }

    fn with_bits(bits: u64) -> Self {
        bits & 1 == 1
    }

    fn reference(operator: Operator, terms: &[Self]) -> Self {
        let set = terms.iter().filter(|&&term| term).count();
        match operator {
            Sum | Max | BitOr => set > 0,
            Product | Min | BitAnd => set == terms.len(),
            BitXor => set % 2 == 1,
            _ => panic!("no reference for {operator} on bool"),
        }
    }

    fn reference_premul(_: &[Self], _: &[Self]) -> Self {
        panic!("bool has no pre-multiplied sum")
    }
}
