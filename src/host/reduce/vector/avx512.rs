//! 64-byte vectors on x86-64 with AVX-512.
//!
//! Asking for VBMI leaves out the first CPUs with AVX-512, which slow their clocks to run it.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::operations::Vector;
use crate::host::reduce::arithmetic::Arithmetic;
use crate::host::reduce::instruction_set::InstructionSet;
use crate::host::reduce::pass::{self, Pass};

#[derive(Clone, Copy)]
pub(in crate::host::reduce) struct Avx512(__m512i);

impl InstructionSet for Avx512 {
    const NAME: &str = "AVX-512";
    const BLOCK: usize = 256;
    const WIDENED_BLOCK: usize = 512;

    fn is_available() -> bool {
        Avx2::is_available()
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vbmi")
    }

    unsafe fn pieces<A: Arithmetic>(pass: &Pass, start: usize, end: usize) {
        // SAFETY: the caller's promise; this target is available only where AVX2 is.
        unsafe { Avx2::pieces::<A>(pass, start, end) }
    }

    #[target_feature(enable = "avx512bw,avx512dq,avx512vbmi")]
    unsafe fn blocks<A: Arithmetic>(pass: &Pass, start: usize, end: usize, streaming: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { A::SIZE < A::LANE } {
                pass::run::<Self, A, { Self::WIDENED_BLOCK / Self::BYTES }>(
                    pass, start, end, streaming,
                )
            } else {
                pass::run::<Self, A, { Self::BLOCK / Self::BYTES }>(pass, start, end, streaming)
            }

            if streaming {
                _mm_sfence();
            }
        }
    }
}

impl Avx512 {
    #[inline(always)]
    fn f32s(self) -> __m512 {
        // SAFETY: `self` shows that the CPU has the instruction.
        unsafe { _mm512_castsi512_ps(self.0) }
    }

    #[inline(always)]
    fn f64s(self) -> __m512d {
        // SAFETY: `self` shows that the CPU has the instruction.
        unsafe { _mm512_castsi512_pd(self.0) }
    }
}

/// Where each byte comes from in `spread` and in `collect`, for lanes of `width` bytes.
const fn byte_moves(width: usize) -> [__m512i; 2] {
    let mut moves = [[0_u8; 64]; 2];
    let mut packed = 0;
    while packed < 16 * width {
        let spread = packed / width * 4 + 4 - width + packed % width;
        moves[0][spread] = packed as u8;
        moves[1][packed] = spread as u8;
        packed += 1;
    }
    // SAFETY: any 64 bytes are a vector.
    unsafe { std::mem::transmute(moves) }
}

impl Vector for Avx512 {
    const BYTES: usize = 64;

    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the CPU has AVX-512 and so AVX2, and each arm reads `bytes`, which the caller allows.
        Self(unsafe {
            match bytes {
                64 => from.cast::<__m512i>().read_unaligned(),
                _ => _mm512_zextsi256_si512(Avx2::load(from, bytes).0),
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: `self` shows that the CPU has AVX-512, and each arm writes `bytes`, which the caller allows.
        unsafe {
            match bytes {
                64 => to.cast::<__m512i>().write_unaligned(self.0),
                _ => Avx2(_mm512_castsi512_si256(self.0)).store(to, bytes),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: as in `store`; the caller vouches for the alignment and the fence.
        unsafe {
            match bytes {
                64 => _mm512_stream_si512(to.cast(), self.0),
                _ => Avx2(_mm512_castsi512_si256(self.0)).stream(to, bytes),
            }
        }
    }

    instructions! {
        fn splat<const W: usize>(self, bits: u64) -> Self {
            match W {
                1 => _mm512_set1_epi8(bits as i8),
                2 => _mm512_set1_epi16(bits as i16),
                4 => _mm512_set1_epi32(bits as i32),
                _ => _mm512_set1_epi64(bits as i64),
            }
        }

        fn and(self, other: Self) -> Self {
            _mm512_and_si512(self.0, other.0)
        }

        fn or(self, other: Self) -> Self {
            _mm512_or_si512(self.0, other.0)
        }

        fn xor(self, other: Self) -> Self {
            _mm512_xor_si512(self.0, other.0)
        }

        fn add<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => _mm512_add_epi8(self.0, other.0),
                2 => _mm512_add_epi16(self.0, other.0),
                4 => _mm512_add_epi32(self.0, other.0),
                _ => _mm512_add_epi64(self.0, other.0),
            }
        }

        fn sub<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => _mm512_sub_epi8(self.0, other.0),
                2 => _mm512_sub_epi16(self.0, other.0),
                4 => _mm512_sub_epi32(self.0, other.0),
                _ => _mm512_sub_epi64(self.0, other.0),
            }
        }

        fn mul<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => {
                    let even = self.mul::<2>(other).and(self.splat::<2>(0x00ff));
                    even.or(self.shift_right::<2>(8).mul::<2>(other.and(self.splat::<2>(0xff00)))).0
                },
                2 => _mm512_mullo_epi16(self.0, other.0),
                4 => _mm512_mullo_epi32(self.0, other.0),
                _ => _mm512_mullo_epi64(self.0, other.0),
            }
        }

        fn mul_low_halves(self, other: Self) -> Self {
            _mm512_mul_epu32(self.0, other.0)
        }

        fn shift_right<const W: usize>(self, bits: u32) -> Self {
            match W {
                1 => self.shift_right::<2>(bits).and(self.splat::<1>(0xff >> bits)).0,
                2 => _mm512_srl_epi16(self.0, _mm_cvtsi32_si128(bits as i32)),
                4 => _mm512_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32)),
                _ => _mm512_srl_epi64(self.0, _mm_cvtsi32_si128(bits as i32)),
            }
        }

        fn min<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => _mm512_min_epi8(self.0, other.0),
                2 => _mm512_min_epi16(self.0, other.0),
                4 => _mm512_min_epi32(self.0, other.0),
                _ => _mm512_min_epi64(self.0, other.0),
            }
        }

        fn if_greater<const W: usize>(self, other: Self, then: Self, otherwise: Self) -> Self {
            match W {
                1 => _mm512_mask_blend_epi8(_mm512_cmpgt_epi8_mask(self.0, other.0), otherwise.0, then.0),
                2 => _mm512_mask_blend_epi16(_mm512_cmpgt_epi16_mask(self.0, other.0), otherwise.0, then.0),
                4 => _mm512_mask_blend_epi32(_mm512_cmpgt_epi32_mask(self.0, other.0), otherwise.0, then.0),
                _ => _mm512_mask_blend_epi64(_mm512_cmpgt_epi64_mask(self.0, other.0), otherwise.0, then.0),
            }
        }

        fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
            let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.f32s(), self.f32s());
            _mm512_mask_blend_epi32(nan, otherwise.0, then.0)
        }

        fn add_f32(self, other: Self) -> Self {
            _mm512_castps_si512(_mm512_add_ps(self.f32s(), other.f32s()))
        }

        fn add_f64(self, other: Self) -> Self {
            _mm512_castpd_si512(_mm512_add_pd(self.f64s(), other.f64s()))
        }

        fn mul_f32(self, other: Self) -> Self {
            _mm512_castps_si512(_mm512_mul_ps(self.f32s(), other.f32s()))
        }

        fn mul_f64(self, other: Self) -> Self {
            _mm512_castpd_si512(_mm512_mul_pd(self.f64s(), other.f64s()))
        }

        fn div_f32(self, other: Self) -> Self {
            _mm512_castps_si512(_mm512_div_ps(self.f32s(), other.f32s()))
        }

        fn div_f64(self, other: Self) -> Self {
            _mm512_castpd_si512(_mm512_div_pd(self.f64s(), other.f64s()))
        }

        fn extend_bytes(self) -> Self {
            _mm512_castsi256_si512(_mm256_cvtepi8_epi16(_mm512_castsi512_si128(self.0)))
        }

        fn spread(self) -> Self {
            _mm512_maskz_permutexvar_epi8(0xcccc_cccc_cccc_cccc, const { byte_moves(2)[0] }, self.0)
        }

        fn collect<const W: usize>(self) -> Self {
            _mm512_permutexvar_epi8(const { byte_moves(W)[1] }, self.0)
        }

        fn widen_f16(self) -> Self {
            let halves = _mm512_castsi512_si256(self.0);
            _mm512_castps_si512(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(halves))
        }

        fn narrow_f16(self) -> Self {
            _mm512_castsi256_si512(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.f32s()))
        }
    }
}
