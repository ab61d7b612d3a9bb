//! 16-byte vectors on 64-bit Arm. The `f16` conversions are assembly, as Rust 1.89 has no intrinsics for them.

use std::arch::aarch64::*;
use std::arch::asm;

use super::operations::Vector;
use super::portable::Portable;
use crate::host::reduce::arithmetic::Arithmetic;
use crate::host::reduce::instruction_set::InstructionSet;
use crate::host::reduce::pass::{self, Pass};

#[derive(Clone, Copy)]
pub(in crate::host::reduce) struct Neon(uint8x16_t);

impl InstructionSet for Neon {
    const NAME: &str = "NEON";
    const BLOCK: usize = 128;

    fn is_available() -> bool {
        true
    }

    unsafe fn pieces<A: Arithmetic>(pass: &Pass, start: usize, end: usize) {
        // SAFETY: the caller's promise.
        unsafe { pass::run::<Self, A, 1>(pass, start, end, false) }
    }

    /// Never streams: these cores notice a run of whole-line writes by themselves.
    unsafe fn blocks<A: Arithmetic>(pass: &Pass, start: usize, end: usize, _streaming: bool) {
        // SAFETY: the caller's promise.
        unsafe { pass::run::<Self, A, { Self::BLOCK / Self::BYTES }>(pass, start, end, false) }
    }
}

/// The same 16 bytes as lanes of another type.
///
/// # Safety
///
/// Both types are 16 bytes of integers or floats.
#[inline(always)]
unsafe fn cast<A: Copy, B: Copy>(vector: A) -> B {
    const { assert!(size_of::<A>() == 16 && size_of::<B>() == 16) };
    // SAFETY: the sizes are equal, and any bytes are integers or floats.
    unsafe { std::mem::transmute_copy(&vector) }
}

impl Vector for Neon {
    const BYTES: usize = 16;

    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: each arm reads `bytes`, which the caller allows.
        Self(unsafe {
            match bytes {
                16 => vld1q_u8(from),
                _ => vcombine_u8(vcreate_u8(Portable::load(from, bytes).into()), vdup_n_u8(0)),
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: each arm writes `bytes`, which the caller allows.
        unsafe {
            match bytes {
                16 => vst1q_u8(to, self.0),
                _ => Portable::from(vgetq_lane_u64::<0>(cast(self.0))).store(to, bytes),
            }
        }
    }

    instructions! {
        fn splat<const W: usize>(self, bits: u64) -> Self {
            match W {
                1 => cast(vdupq_n_u8(bits as u8)),
                2 => cast(vdupq_n_u16(bits as u16)),
                4 => cast(vdupq_n_u32(bits as u32)),
                _ => cast(vdupq_n_u64(bits)),
            }
        }

        fn and(self, other: Self) -> Self {
            vandq_u8(self.0, other.0)
        }

        fn or(self, other: Self) -> Self {
            vorrq_u8(self.0, other.0)
        }

        fn xor(self, other: Self) -> Self {
            veorq_u8(self.0, other.0)
        }

        fn add<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => cast(vaddq_u8(cast(self.0), cast(other.0))),
                2 => cast(vaddq_u16(cast(self.0), cast(other.0))),
                4 => cast(vaddq_u32(cast(self.0), cast(other.0))),
                _ => cast(vaddq_u64(cast(self.0), cast(other.0))),
            }
        }

        fn sub<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => cast(vsubq_u8(cast(self.0), cast(other.0))),
                2 => cast(vsubq_u16(cast(self.0), cast(other.0))),
                4 => cast(vsubq_u32(cast(self.0), cast(other.0))),
                _ => cast(vsubq_u64(cast(self.0), cast(other.0))),
            }
        }

        fn mul<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => cast(vmulq_u8(cast(self.0), cast(other.0))),
                2 => cast(vmulq_u16(cast(self.0), cast(other.0))),
                4 => cast(vmulq_u32(cast(self.0), cast(other.0))),
                _ => {
                    let ([a, b], [c, d]): ([u64; 2], [u64; 2]) = (cast(self.0), cast(other.0));
                    cast([a.wrapping_mul(c), b.wrapping_mul(d)])
                },
            }
        }

        fn mul_low_halves(self, other: Self) -> Self {
            cast(vmull_u32(vmovn_u64(cast(self.0)), vmovn_u64(cast(other.0))))
        }

        fn shift_right<const W: usize>(self, bits: u32) -> Self {
            match W {
                1 => cast(vshlq_u8(cast(self.0), vdupq_n_s8(-(bits as i8)))),
                2 => cast(vshlq_u16(cast(self.0), vdupq_n_s16(-(bits as i16)))),
                4 => cast(vshlq_u32(cast(self.0), vdupq_n_s32(-(bits as i32)))),
                _ => cast(vshlq_u64(cast(self.0), vdupq_n_s64(-(bits as i64)))),
            }
        }

        fn min<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => cast(vminq_s8(cast(self.0), cast(other.0))),
                2 => cast(vminq_s16(cast(self.0), cast(other.0))),
                4 => cast(vminq_s32(cast(self.0), cast(other.0))),
                _ => self.if_greater::<8>(other, other, self).0,
            }
        }

        fn if_greater<const W: usize>(self, other: Self, then: Self, otherwise: Self) -> Self {
            match W {
                1 => vbslq_u8(cast(vcgtq_s8(cast(self.0), cast(other.0))), then.0, otherwise.0),
                2 => vbslq_u8(cast(vcgtq_s16(cast(self.0), cast(other.0))), then.0, otherwise.0),
                4 => vbslq_u8(cast(vcgtq_s32(cast(self.0), cast(other.0))), then.0, otherwise.0),
                _ => vbslq_u8(cast(vcgtq_s64(cast(self.0), cast(other.0))), then.0, otherwise.0),
            }
        }

        fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
            vbslq_u8(cast(vceqq_f32(cast(self.0), cast(self.0))), otherwise.0, then.0)
        }

        fn add_f32(self, other: Self) -> Self {
            cast(vaddq_f32(cast(self.0), cast(other.0)))
        }

        fn add_f64(self, other: Self) -> Self {
            cast(vaddq_f64(cast(self.0), cast(other.0)))
        }

        fn mul_f32(self, other: Self) -> Self {
            cast(vmulq_f32(cast(self.0), cast(other.0)))
        }

        fn mul_f64(self, other: Self) -> Self {
            cast(vmulq_f64(cast(self.0), cast(other.0)))
        }

        fn div_f32(self, other: Self) -> Self {
            cast(vdivq_f32(cast(self.0), cast(other.0)))
        }

        fn div_f64(self, other: Self) -> Self {
            cast(vdivq_f64(cast(self.0), cast(other.0)))
        }

        fn extend_bytes(self) -> Self {
            cast(vmovl_s8(vget_low_s8(cast(self.0))))
        }

        fn spread(self) -> Self {
            cast(vzip1q_u16(vdupq_n_u16(0), cast(self.0)))
        }

        fn collect<const W: usize>(self) -> Self {
            let halves = cast(vuzp2q_u16(cast(self.0), cast(self.0)));
            if W == 1 { vuzp2q_u8(halves, halves) } else { halves }
        }

        fn widen_f16(self) -> Self {
            let mut v = self.0;
            asm!("fcvtl {0:v}.4s, {0:v}.4h", inout(vreg) v, options(pure, nomem, nostack));
            v
        }

        fn narrow_f16(self) -> Self {
            let mut v = self.0;
            asm!("fcvtn {0:v}.4h, {0:v}.4s", inout(vreg) v, options(pure, nomem, nostack));
            v
        }
    }
}
