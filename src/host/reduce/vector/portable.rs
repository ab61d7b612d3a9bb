//! Lanes in an ordinary 64-bit word, for any CPU. It is also the plainest statement of each operation.

use half::f16;

use super::operations::Vector;
use crate::host::reduce::arithmetic::Arithmetic;
use crate::host::reduce::instruction_set::InstructionSet;
use crate::host::reduce::pass::{self, Pass};

#[derive(Clone, Copy)]
pub(in crate::host::reduce) struct Portable(u64);

impl InstructionSet for Portable {
    const NAME: &str = "portable";
    const BLOCK: usize = 8;

    fn is_available() -> bool {
        true
    }

    #[inline(never)]
    unsafe fn pieces<A: Arithmetic>(pass: &Pass, start: usize, end: usize) {
        // SAFETY: the caller's promise.
        unsafe { pass::run::<Self, A, 1>(pass, start, end, false) }
    }

    unsafe fn blocks<A: Arithmetic>(pass: &Pass, start: usize, end: usize, _streaming: bool) {
        // SAFETY: the caller's promise, which covers that of `pieces`.
        unsafe { Self::pieces::<A>(pass, start, end) }
    }
}

impl Portable {
    /// Where lane `index` of `width` bytes starts, in bits. Lanes are numbered as they lie in memory.
    #[inline(always)]
    fn position(index: usize, width: usize) -> usize {
        8 * if cfg!(target_endian = "big") {
            8 - (index + 1) * width
        } else {
            index * width
        }
    }

    #[inline(always)]
    fn lane(self, index: usize, width: usize) -> u64 {
        self.0 >> Self::position(index, width) & u64::MAX >> (64 - 8 * width)
    }

    #[inline(always)]
    fn signed_lane(self, index: usize, width: usize) -> i64 {
        (self.lane(index, width) << (64 - 8 * width)) as i64
    }

    #[inline(always)]
    fn build(lanes: usize, width: usize, lane: impl Fn(usize) -> u64) -> Self {
        let mut word = 0;
        for index in 0..lanes {
            word |= (lane(index) & u64::MAX >> (64 - 8 * width)) << Self::position(index, width);
        }
        Self(word)
    }

    #[inline(always)]
    fn zip(self, other: Self, width: usize, f: impl Fn(u64, u64) -> u64) -> Self {
        Self::build(8 / width, width, |i| {
            f(self.lane(i, width), other.lane(i, width))
        })
    }

    #[inline(always)]
    fn zip_f32(self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        self.zip(other, 4, |a, b| {
            f(f32::from_bits(a as u32), f32::from_bits(b as u32))
                .to_bits()
                .into()
        })
    }

    #[inline(always)]
    fn zip_f64(self, other: Self, f: impl Fn(f64, f64) -> f64) -> Self {
        Self(f(f64::from_bits(self.0), f64::from_bits(other.0)).to_bits())
    }
}

impl Vector for Portable {
    const BYTES: usize = 8;

    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: each arm reads `bytes`, which the caller allows.
        let lane = unsafe {
            match bytes {
                8 => return Self(from.cast::<u64>().read_unaligned()),
                4 => from.cast::<u32>().read_unaligned().into(),
                2 => from.cast::<u16>().read_unaligned().into(),
                _ => u64::from(from.read()),
            }
        };
        Self(lane << Self::position(0, bytes))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: each arm writes `bytes`, which the caller allows.
        unsafe {
            match bytes {
                8 => to.cast::<u64>().write_unaligned(self.0),
                4 => to.cast::<u32>().write_unaligned(self.lane(0, 4) as u32),
                2 => to.cast::<u16>().write_unaligned(self.lane(0, 2) as u16),
                _ => to.write(self.lane(0, 1) as u8),
            }
        }
    }

    #[inline]
    fn splat<const W: usize>(self, bits: u64) -> Self {
        Self::build(8 / W, W, |_| bits)
    }

    #[inline]
    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    fn xor(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }

    #[inline]
    fn add<const W: usize>(self, other: Self) -> Self {
        self.zip(other, W, u64::wrapping_add)
    }

    #[inline]
    fn sub<const W: usize>(self, other: Self) -> Self {
        self.zip(other, W, u64::wrapping_sub)
    }

    #[inline]
    fn mul<const W: usize>(self, other: Self) -> Self {
        self.zip(other, W, u64::wrapping_mul)
    }

    #[inline]
    fn mul_low_halves(self, other: Self) -> Self {
        Self(u64::from(self.0 as u32) * u64::from(other.0 as u32))
    }

    #[inline]
    fn shift_right<const W: usize>(self, bits: u32) -> Self {
        Self::build(8 / W, W, |i| self.lane(i, W) >> bits)
    }

    #[inline]
    fn min<const W: usize>(self, other: Self) -> Self {
        self.if_greater::<W>(other, other, self)
    }

    #[inline]
    fn if_greater<const W: usize>(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self::build(8 / W, W, |i| {
            if self.signed_lane(i, W) > other.signed_lane(i, W) {
                then
            } else {
                otherwise
            }
            .lane(i, W)
        })
    }

    #[inline]
    fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
        Self::build(2, 4, |i| {
            if f32::from_bits(self.lane(i, 4) as u32).is_nan() {
                then
            } else {
                otherwise
            }
            .lane(i, 4)
        })
    }

    #[inline]
    fn add_f32(self, other: Self) -> Self {
        self.zip_f32(other, |a, b| a + b)
    }

    #[inline]
    fn add_f64(self, other: Self) -> Self {
        self.zip_f64(other, |a, b| a + b)
    }

    #[inline]
    fn mul_f32(self, other: Self) -> Self {
        self.zip_f32(other, |a, b| a * b)
    }

    #[inline]
    fn mul_f64(self, other: Self) -> Self {
        self.zip_f64(other, |a, b| a * b)
    }

    #[inline]
    fn div_f32(self, other: Self) -> Self {
        self.zip_f32(other, |a, b| a / b)
    }

    #[inline]
    fn div_f64(self, other: Self) -> Self {
        self.zip_f64(other, |a, b| a / b)
    }

    #[inline]
    fn extend_bytes(self) -> Self {
        Self::build(2, 2, |i| u64::from(self.lane(i, 1) as i8 as u16))
    }

    #[inline]
    fn spread(self) -> Self {
        Self::build(2, 4, |i| self.lane(i, 2) << 16)
    }

    #[inline]
    fn collect<const W: usize>(self) -> Self {
        Self::build(2, W, |i| self.lane(i, 4) >> (32 - 8 * W))
    }

    #[inline]
    fn widen_f16(self) -> Self {
        Self::build(2, 4, |i| {
            f16::from_bits(self.lane(i, 2) as u16)
                .to_f32_const()
                .to_bits()
                .into()
        })
    }

    #[inline]
    fn narrow_f16(self) -> Self {
        Self::build(2, 2, |i| {
            f16::from_f32_const(f32::from_bits(self.lane(i, 4) as u32))
                .to_bits()
                .into()
        })
    }
}

impl From<u64> for Portable {
    #[inline(always)]
    fn from(word: u64) -> Self {
        Self(word)
    }
}

impl From<Portable> for u64 {
    #[inline(always)]
    fn from(vector: Portable) -> Self {
        vector.0
    }
}
