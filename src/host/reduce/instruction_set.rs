//! What each kind of CPU supplies: the loops of `pass`, compiled for its vectors.

use super::arithmetic::Arithmetic;
use super::pass::Pass;

/// A set of instructions, and the loops of [`pass`](super::pass) compiled for it.
pub(super) trait InstructionSet {
    const NAME: &str;
    /// Bytes of accumulators in a block: a power of two.
    const BLOCK: usize;
    /// The same where elements are narrower than their accumulators.
    const WIDENED_BLOCK: usize = Self::BLOCK;

    fn is_available() -> bool;

    /// # Safety
    ///
    /// As for [`pass::run`](super::pass::run) with one vector to a block.
    unsafe fn pieces<A: Arithmetic>(pass: &Pass, start: usize, end: usize);

    /// Also fences what it streamed.
    ///
    /// # Safety
    ///
    /// As for [`pass::run`](super::pass::run) with blocks of the size above.
    unsafe fn blocks<A: Arithmetic>(pass: &Pass, start: usize, end: usize, streaming: bool);
}
