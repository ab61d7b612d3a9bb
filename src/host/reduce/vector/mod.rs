//! The vector `operations`, for each kind of CPU.

/// Defines safe methods whose bodies use the instructions of the vector's own CPU.
#[allow(
    unused_macros,
    reason = "some architectures have only the portable vector"
)]
macro_rules! instructions {
    ($(fn $name:ident $(<const $w:ident: usize>)? ($($argument:tt)*) -> Self $body:block)*) => {$(
        #[inline(always)]
        fn $name $(<const $w: usize>)? ($($argument)*) -> Self {
            // SAFETY: the body only computes in registers, and `self` shows that the CPU has the instructions.
            Self(unsafe { $body })
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(
    target_arch = "aarch64",
    target_feature = "neon",
    target_endian = "little"
))]
mod neon;
pub(super) mod operations;
mod portable;

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub(super) use avx512::Avx512;
#[cfg(all(
    target_arch = "aarch64",
    target_feature = "neon",
    target_endian = "little"
))]
pub(super) use neon::Neon;
pub(super) use portable::Portable;
