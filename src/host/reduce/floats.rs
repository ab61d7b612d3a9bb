//! How each float type gets to its accumulator and back. Narrowing rounds to nearest, ties to even.

use super::vector::Vector;
use crate::types::element::{F8E4M3, F8E5M2, Fp8Layout};

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();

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
        elements.spread::<2>()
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

/// The cases are those of the scalar conversions in [`Fp8Layout`], all computed and then chosen among.
impl<const EXPONENT_BITS: u32> Float for Fp8<EXPONENT_BITS> {
    const SIZE: usize = 1;

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> V {
        let (layout, v) = (Self::LAYOUT, elements.spread::<1>());
        let magnitude = v.and(word(v, !SIGN));
        let (code, placed) = (
            magnitude.shift_right::<4>(24),
            magnitude.shift_right::<4>(24 - layout.shift()),
        );
        let unit = layout.subnormal_unit();
        let subnormal = code.or(word(v, unit)).add_f32(word(v, unit | SIGN));
        let normal = placed.add::<4>(word(v, layout.rebias()));
        let finite = word(v, 1 << layout.mantissa_bits).if_greater::<4>(code, subnormal, normal);
        code.if_greater::<4>(
            word(v, layout.largest),
            placed.or(word(v, INFINITY)),
            finite,
        )
        .or(v.and(word(v, SIGN)))
    }

    #[inline(always)]
    fn narrow<V: Vector>(v: V) -> V {
        let layout = Self::LAYOUT;
        let bits = v
            .and(word(v, !SIGN))
            .min::<4>(word(v, layout.largest_finite()));
        // Only the low byte of each case is kept, and that of the unit is zero.
        let subnormal = bits.add_f32(word(v, layout.subnormal_unit()));
        let normal = round_off(bits.sub::<4>(word(v, layout.rebias())), layout.shift())
            .shift_right::<4>(layout.shift());
        let finite = word(v, layout.smallest_normal()).if_greater::<4>(bits, subnormal, normal);
        let code = v.if_nan_f32(word(v, Fp8Layout::NAN), finite);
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
