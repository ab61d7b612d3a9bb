//! How each float type gets to its accumulator and back. Narrowing rounds to nearest, ties to even.

use super::vector::operations::Vector;
use crate::types::element::{F8E4M3, F8E5M2, Fp8Layout};

const SIGN: u32 = 1 << 31;

/// A float type. The items mean what those of [`Arithmetic`](super::arithmetic::Arithmetic) do.
pub(super) trait Float {
    const SIZE: usize;
    const LANE: usize = 4;
    const IS_UPPER_HALF: bool = false;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements
    }

    #[inline(always)]
    fn admit<V: Vector>(accumulators: V) -> V {
        accumulators
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators
    }
}

pub(super) struct F32;

impl Float for F32 {
    const SIZE: usize = 4;
}

pub(super) struct F64;

impl Float for F64 {
    const SIZE: usize = 8;
    const LANE: usize = 8;
}

pub(super) struct F16;

impl Float for F16 {
    const SIZE: usize = 2;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements.widen_f16()
    }

    #[inline(always)]
    fn narrow<V: Vector>(accumulators: V) -> V {
        accumulators.narrow_f16()
    }
}

pub(super) struct Bf16;

impl Float for Bf16 {
    const SIZE: usize = 2;
    const IS_UPPER_HALF: bool = true;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        elements.spread()
    }

    /// Rounding would spoil a NaN with payload in its low half, such as a GPU makes. No other NaN has
    /// any there, because arithmetic only passes payloads on.
    #[inline(always)]
    fn admit<V: Vector>(v: V) -> V {
        v.if_nan_f32(word(v, 0x7fc0_0000), v)
    }

    #[inline(always)]
    fn narrow<V: Vector>(v: V) -> V {
        round_off(v, 16).collect::<2>()
    }
}

pub(super) type E4M3 = Fp8<4>;
pub(super) type E5M2 = Fp8<5>;

pub(super) struct Fp8<const EXPONENT_BITS: u32>;

impl<const EXPONENT_BITS: u32> Fp8<EXPONENT_BITS> {
    const LAYOUT: Fp8Layout = if EXPONENT_BITS == 4 {
        F8E4M3::LAYOUT
    } else {
        F8E5M2::LAYOUT
    };
}

impl<const EXPONENT_BITS: u32> Float for Fp8<EXPONENT_BITS> {
    const SIZE: usize = 1;

    /// Goes by way of `f16`, which the processor converts, subnormals included.
    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        let v = elements.extend_bytes();
        let half = |bits| v.splat::<2>(bits);
        if EXPONENT_BITS == 5 {
            // This type is the upper byte of an `f16`.
            return v.mul::<2>(half(1 << 8)).widen_f16();
        }
        // The sign is now in bits 15 and 14, and the other bits are placed as in an `f16` that is 256 times
        // too small. Bit 14 must become 1 for NaN and 0 otherwise. NaN is the one code with all ones, so
        // only there does adding 1 to the code carry into that bit.
        let placed = v.mul::<2>(half(1 << 7));
        let small = placed.xor(placed.add::<2>(half(1 << 7)).and(half(1 << 14)));
        small.widen_f16().mul_f32(word(v, 256_f32.to_bits()))
    }

    /// Lets the processor round: it adds a number whose last place is worth that of the result.
    #[inline(always)]
    fn narrow<V: Vector>(v: V) -> V {
        let layout = Self::LAYOUT;
        let magnitude = v
            .and(word(v, !SIGN))
            .min::<4>(word(v, layout.largest_finite()));
        // Subnormals have the last place of the smallest normal numbers.
        let smallest = word(v, layout.smallest_normal());
        let exponent = magnitude
            .if_greater::<4>(smallest, magnitude, smallest)
            .shift_right::<4>(23);
        // The addend has the code's exponent in its own low bits, and the addition puts the rounded
        // significand there too. So the low byte of the sum is the code.
        let in_both_places = (1 << 23) + (1 << layout.mantissa_bits);
        let offset = (layout.shift() << 23) - (layout.smallest_normal() >> layout.shift());
        let addend = exponent
            .mul::<4>(word(v, in_both_places))
            .add::<4>(word(v, offset));
        let code = v.if_nan_f32(word(v, Fp8Layout::NAN), magnitude.add_f32(addend));
        code.mul::<4>(word(v, 1 << 24))
            .or(v.and(word(v, SIGN)))
            .collect::<1>()
    }
}

/// Widens a vector that is full of `bf16`s: those at even places, and those at odd ones.
#[inline(always)]
pub(super) fn unzip_halves<V: Vector>(v: V) -> [V; 2] {
    [v.mul::<4>(word(v, 1 << 16)), v.and(word(v, 0xffff_0000))]
}

/// The inverse, which rounds.
#[inline(always)]
pub(super) fn zip_halves<V: Vector>(even: V, odd: V) -> V {
    round_off(even, 16)
        .shift_right::<4>(16)
        .or(round_off(odd, 16).and(word(odd, 0xffff_0000)))
}

#[inline(always)]
fn word<V: Vector>(like: V, bits: u32) -> V {
    like.splat::<4>(bits.into())
}

/// Adds what makes dropping the low `bits` of each 4-byte lane round to nearest, ties to even.
#[inline(always)]
fn round_off<V: Vector>(v: V, bits: u32) -> V {
    let odd = v.shift_right::<4>(bits).and(word(v, 1));
    v.add::<4>(word(v, (1 << (bits - 1)) - 1)).add::<4>(odd)
}
