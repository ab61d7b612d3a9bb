//! 32-byte vectors on x86-64 with AVX2 and F16C.

use std::arch::x86_64::*;

use super::operations::Vector;
use super::portable::Portable;
use crate::host::reduce::arithmetic::Arithmetic;
use crate::host::reduce::instruction_set::InstructionSet;
use crate::host::reduce::pass::{self, Pass};

#[derive(Clone, Copy)]
pub(in crate::host::reduce) struct Avx2(pub(super) __m256i);

impl InstructionSet for Avx2 {
    const NAME: &str = "AVX2";
    const BLOCK: usize = 256;

    fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn pieces<A: Arithmetic>(pass: &Pass, start: usize, end: usize) {
        // SAFETY: the caller's promise.
        unsafe { pass::run::<Self, A, 1>(pass, start, end, false) }
    }

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn blocks<A: Arithmetic>(pass: &Pass, start: usize, end: usize, streaming: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            pass::run::<Self, A, { Self::BLOCK / Self::BYTES }>(pass, start, end, streaming);
            if streaming {
                _mm_sfence();
            }
        }
    }
}

impl Avx2 {
    #[inline(always)]
    fn f32s(self) -> __m256 {
        // SAFETY: `self` shows that the CPU has the instruction.
        unsafe { _mm256_castsi256_ps(self.0) }
    }

    #[inline(always)]
    fn f64s(self) -> __m256d {
        // SAFETY: `self` shows that the CPU has the instruction.
        unsafe { _mm256_castsi256_pd(self.0) }
    }
}

impl Vector for Avx2 {
    const BYTES: usize = 32;

    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the CPU has AVX2, and each arm reads `bytes`, which the caller allows.
        unsafe {
            Self(_mm256_zextsi128_si256(match bytes {
                32 => return Self(from.cast::<__m256i>().read_unaligned()),
                16 => from.cast::<__m128i>().read_unaligned(),
                8 => _mm_cvtsi64_si128(from.cast::<i64>().read_unaligned()),
                4 => _mm_cvtsi32_si128(from.cast::<i32>().read_unaligned()),
                2 => _mm_cvtsi32_si128(from.cast::<u16>().read_unaligned().into()),
                _ => _mm_cvtsi32_si128(from.read().into()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: `self` shows that the CPU has AVX2, and each arm writes `bytes`, which the caller allows.
        unsafe {
            let low = _mm256_castsi256_si128(self.0);
            match bytes {
                32 => to.cast::<__m256i>().write_unaligned(self.0),
                16 => to.cast::<__m128i>().write_unaligned(low),
                _ => Portable::from(_mm_cvtsi128_si64(low) as u64).store(to, bytes),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: as in `store`; the caller vouches for the alignment and the fence.
        unsafe {
            match bytes {
                32 => _mm256_stream_si256(to.cast(), self.0),
                16 => _mm_stream_si128(to.cast(), _mm256_castsi256_si128(self.0)),
                _ => self.store(to, bytes),
            }
        }
    }

    instructions! {
        fn splat<const W: usize>(self, bits: u64) -> Self {
            match W {
                1 => _mm256_set1_epi8(bits as i8),
                2 => _mm256_set1_epi16(bits as i16),
                4 => _mm256_set1_epi32(bits as i32),
                _ => _mm256_set1_epi64x(bits as i64),
            }
        }

        fn and(self, other: Self) -> Self {
            _mm256_and_si256(self.0, other.0)
        }

        fn or(self, other: Self) -> Self {
            _mm256_or_si256(self.0, other.0)
        }

        fn xor(self, other: Self) -> Self {
            _mm256_xor_si256(self.0, other.0)
        }

        fn add<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => _mm256_add_epi8(self.0, other.0),
                2 => _mm256_add_epi16(self.0, other.0),
                4 => _mm256_add_epi32(self.0, other.0),
                _ => _mm256_add_epi64(self.0, other.0),
            }
        }

        fn sub<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => _mm256_sub_epi8(self.0, other.0),
                2 => _mm256_sub_epi16(self.0, other.0),
                4 => _mm256_sub_epi32(self.0, other.0),
                _ => _mm256_sub_epi64(self.0, other.0),
            }
        }

        fn mul<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => {
                    let even = self.mul::<2>(other).and(self.splat::<2>(0x00ff));
                    even.or(self.shift_right::<2>(8).mul::<2>(other.and(self.splat::<2>(0xff00)))).0
                },
                2 => _mm256_mullo_epi16(self.0, other.0),
                4 => _mm256_mullo_epi32(self.0, other.0),
                _ => {
                    let cross = self.shift_right::<8>(32).mul_low_halves(other);
                    let cross = cross.add::<8>(other.shift_right::<8>(32).mul_low_halves(self));
                    _mm256_add_epi64(self.mul_low_halves(other).0, _mm256_slli_epi64::<32>(cross.0))
                },
            }
        }

        fn mul_low_halves(self, other: Self) -> Self {
            _mm256_mul_epu32(self.0, other.0)
        }

        fn shift_right<const W: usize>(self, bits: u32) -> Self {
            match W {
                1 => self.shift_right::<2>(bits).and(self.splat::<1>(0xff >> bits)).0,
                2 => _mm256_srl_epi16(self.0, _mm_cvtsi32_si128(bits as i32)),
                4 => _mm256_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32)),
                _ => _mm256_srl_epi64(self.0, _mm_cvtsi32_si128(bits as i32)),
            }
        }

        fn min<const W: usize>(self, other: Self) -> Self {
            match W {
                1 => _mm256_min_epi8(self.0, other.0),
                2 => _mm256_min_epi16(self.0, other.0),
                4 => _mm256_min_epi32(self.0, other.0),
                _ => self.if_greater::<8>(other, other, self).0,
            }
        }

        fn if_greater<const W: usize>(self, other: Self, then: Self, otherwise: Self) -> Self {
            match W {
                1 => _mm256_blendv_epi8(otherwise.0, then.0, _mm256_cmpgt_epi8(self.0, other.0)),
                2 => _mm256_blendv_epi8(otherwise.0, then.0, _mm256_cmpgt_epi16(self.0, other.0)),
                4 => _mm256_blendv_epi8(otherwise.0, then.0, _mm256_cmpgt_epi32(self.0, other.0)),
                _ => _mm256_blendv_epi8(otherwise.0, then.0, _mm256_cmpgt_epi64(self.0, other.0)),
            }
        }

        fn if_nan_f32(self, then: Self, otherwise: Self) -> Self {
            let nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(self.f32s(), self.f32s());
            _mm256_blendv_epi8(otherwise.0, then.0, _mm256_castps_si256(nan))
        }

        fn add_f32(self, other: Self) -> Self {
            _mm256_castps_si256(_mm256_add_ps(self.f32s(), other.f32s()))
        }

        fn add_f64(self, other: Self) -> Self {
            _mm256_castpd_si256(_mm256_add_pd(self.f64s(), other.f64s()))
        }

        fn mul_f32(self, other: Self) -> Self {
            _mm256_castps_si256(_mm256_mul_ps(self.f32s(), other.f32s()))
        }

        fn mul_f64(self, other: Self) -> Self {
            _mm256_castpd_si256(_mm256_mul_pd(self.f64s(), other.f64s()))
        }

        fn div_f32(self, other: Self) -> Self {
            _mm256_castps_si256(_mm256_div_ps(self.f32s(), other.f32s()))
        }

        fn div_f64(self, other: Self) -> Self {
            _mm256_castpd_si256(_mm256_div_pd(self.f64s(), other.f64s()))
        }

        fn extend_bytes(self) -> Self {
            _mm256_castsi128_si256(_mm_cvtepi8_epi16(_mm256_castsi256_si128(self.0)))
        }

        fn spread(self) -> Self {
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(self.0)))
        }

        fn collect<const W: usize>(self) -> Self {
            match W {
                1 => {
                    let tops = _mm256_shuffle_epi8(self.0, self.splat::<4>(0x0f0b_0703).0);
                    _mm256_permutevar8x32_epi32(tops, self.splat::<8>(4 << 32).0)
                },
                _ => {
                    let tops = _mm256_shuffle_epi8(self.0, self.splat::<8>(0x0f0e_0b0a_0706_0302).0);
                    _mm256_permute4x64_epi64::<0b1000>(tops)
                },
            }
        }

        fn widen_f16(self) -> Self {
            _mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(self.0)))
        }

        fn narrow_f16(self) -> Self {
            _mm256_castsi128_si256(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.f32s()))
        }
    }
}
