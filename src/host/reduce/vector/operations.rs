//! The few vector operations that all arithmetic is built from.

/// A register of lanes, each of `W` = 1, 2, 4 or 8 bytes. Integer arithmetic wraps.
///
/// The first vector can only come from `load`, so holding one proves that the CPU has its instructions.
pub(in crate::host::reduce) trait Vector: Copy {
    const BYTES: usize;

    /// Reads `bytes` into the vector's start. What the rest holds is unspecified.
    ///
    /// # Safety
    ///
    /// The CPU has this vector's instructions. `from` can be read for `bytes`, a power of two up to `BYTES`.
    unsafe fn load(from: *const u8, bytes: usize) -> Self;

    /// Writes the vector's first `bytes`.
    ///
    /// # Safety
    ///
    /// `to` can be written for `bytes`, a power of two up to `BYTES`.
    unsafe fn store(self, to: *mut u8, bytes: usize);

    /// Like `store`, but past the cache if the CPU can.
    ///
    /// # Safety
    ///
    /// As for `store`; `to` is a multiple of `bytes`; and a fence follows before the memory is used again.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.store(to, bytes) }
    }

    /// A vector with the low `W` bytes of `bits` in every lane.
    fn splat<const W: usize>(self, bits: u64) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn add<const W: usize>(self, other: Self) -> Self;
    fn sub<const W: usize>(self, other: Self) -> Self;
    fn mul<const W: usize>(self, other: Self) -> Self;
    /// The full unsigned products of the low halves of 8-byte lanes.
    fn mul_low_halves(self, other: Self) -> Self;
    /// Shifts in zeros, fewer than a lane has bits.
    fn shift_right<const W: usize>(self, bits: u32) -> Self;
    /// The signed minimum.
    fn min<const W: usize>(self, other: Self) -> Self;
    /// `then` where `self > other` as signed numbers, and `otherwise` elsewhere.
    fn if_greater<const W: usize>(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn if_nan_f32(self, then: Self, otherwise: Self) -> Self;

    fn add_f32(self, other: Self) -> Self;
    fn add_f64(self, other: Self) -> Self;
    fn mul_f32(self, other: Self) -> Self;
    fn mul_f64(self, other: Self) -> Self;
    fn div_f32(self, other: Self) -> Self;
    fn div_f64(self, other: Self) -> Self;

    /// Sign-extends bytes at the vector's start to 2-byte lanes, enough of them for `widen_f16`.
    fn extend_bytes(self) -> Self;
    /// Moves 2-byte lanes from the vector's start to the top of 4-byte lanes, above zeros.
    fn spread(self) -> Self;
    /// Moves the top 1 or 2 bytes of each 4-byte lane to the vector's start.
    fn collect<const W: usize>(self) -> Self;
    /// Converts the `f16`s at the vector's start to `f32`s.
    fn widen_f16(self) -> Self;
    /// Rounds `f32`s to `f16`s at the vector's start.
    fn narrow_f16(self) -> Self;
}
