//! The choice of compiled loop for a type, an operator and a CPU.

use std::sync::LazyLock;

use super::arithmetic::{
    And, Arithmetic, FloatProduct, FloatSum, IntegerProduct, IntegerSum, Least, Or, Xor,
};
use super::floats::{Bf16, E4M3, E5M2, F16, F32, F64};
use super::instruction_set::InstructionSet;
use super::pass::Pass;
use super::vector;
use crate::types::element::{ElementType, Operator};

const CACHE_LINE: usize = 64;

/// A set of vector instructions. Only [`Simd::available`] makes one, so this CPU has it.
#[derive(Clone, Copy)]
pub(super) struct Simd(fn(ElementType, Operator) -> &'static Kernel);

impl Simd {
    /// Every set that this CPU has, with its name, the fastest first.
    pub fn available() -> impl Iterator<Item = (&'static str, Self)> {
        fn offer<T: InstructionSet>() -> Option<(&'static str, Simd)> {
            T::is_available().then_some((T::NAME, Simd(select::<T>)))
        }
        [
            #[cfg(target_arch = "x86_64")]
            offer::<vector::Avx512>(),
            #[cfg(target_arch = "x86_64")]
            offer::<vector::Avx2>(),
            #[cfg(all(
                target_arch = "aarch64",
                target_feature = "neon",
                target_endian = "little"
            ))]
            offer::<vector::Neon>(),
            offer::<vector::Portable>(),
        ]
        .into_iter()
        .flatten()
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Simd> = LazyLock::new(|| {
            Simd::available()
                .next()
                .expect("the portable set is always available")
                .1
        });
        *BEST
    }

    /// The kernel for a pair that `Reduction::check` has passed.
    #[inline]
    pub fn kernel(self, kind: ElementType, operator: Operator) -> &'static Kernel {
        self.0(kind, operator)
    }

    /// A kernel that, given one operand, copies its bytes.
    pub fn copying_kernel(self) -> &'static Kernel {
        self.kernel(ElementType::U8, Operator::BitOr)
    }
}

fn select<T: InstructionSet>(kind: ElementType, operator: Operator) -> &'static Kernel {
    use ElementType as E;
    use Operator::*;

    macro_rules! kernel {
        ($arithmetic:ty) => {
            &const { Kernel::new::<T, $arithmetic>() }
        };
    }
    macro_rules! by_size {
        ($name:ident $(, $more:literal)?) => {
            match kind {
                E::I16 | E::U16 | E::F16 | E::Bf16 => kernel!($name<2 $(, $more)?>),
                E::I32 | E::U32 | E::F32 => kernel!($name<4 $(, $more)?>),
                E::I64 | E::U64 | E::F64 => kernel!($name<8 $(, $more)?>),
                _ => kernel!($name<1 $(, $more)?>),
            }
        };
    }
    macro_rules! by_type {
        ($float:ident, $integer:ident) => {
            match kind {
                E::F32 => kernel!($float<F32>),
                E::F64 => kernel!($float<F64>),
                E::F16 => kernel!($float<F16>),
                E::Bf16 => kernel!($float<Bf16>),
                E::F8E4M3 => kernel!($float<E4M3>),
                E::F8E5M2 => kernel!($float<E5M2>),
                _ => by_size!($integer),
            }
        };
    }
    macro_rules! bitwise {
        ($name:ident) => {
            match kind {
                E::I16 | E::U16 => &const { Kernel::new::<T, $name>().for_elements_of(2) },
                E::I32 | E::U32 => &const { Kernel::new::<T, $name>().for_elements_of(4) },
                E::I64 | E::U64 => &const { Kernel::new::<T, $name>().for_elements_of(8) },
                _ => kernel!($name),
            }
        };
    }

    match operator.combining(kind) {
        BitOr => bitwise!(Or),
        BitAnd => bitwise!(And),
        BitXor => bitwise!(Xor),
        Min | Max if kind.is_float() => by_size!(Least, true),
        Min | Max => by_size!(Least, false),
        Product => by_type!(FloatProduct, IntegerProduct),
        _ => by_type!(FloatSum, IntegerSum),
    }
}

/// The loops of one [`Arithmetic`], compiled for one [`InstructionSet`].
pub(super) struct Kernel {
    pieces: unsafe fn(&Pass, usize, usize),
    blocks: unsafe fn(&Pass, usize, usize, bool),
    /// Lanes in a block: a power of two.
    block: usize,
    /// Bytes of a lane in memory, when it is not wide.
    size: usize,
    /// More than one where elements of any size are reduced as bytes.
    lanes_per_element: usize,
}

impl Kernel {
    const fn new<T: InstructionSet, A: Arithmetic>() -> Self {
        let block = if A::SIZE < A::LANE {
            T::WIDENED_BLOCK
        } else {
            T::BLOCK
        } / A::LANE;
        Self {
            pieces: T::pieces::<A>,
            blocks: T::blocks::<A>,
            block,
            size: A::SIZE,
            lanes_per_element: 1,
        }
    }

    const fn for_elements_of(self, bytes: usize) -> Self {
        Self {
            lanes_per_element: bytes,
            ..self
        }
    }

    /// # Safety
    ///
    /// As for [`HostReducer::reduce`](super::HostReducer::reduce), and the pass's constants are for this kernel.
    #[inline]
    pub unsafe fn run(&self, pass: &Pass, count: usize, streaming: bool) {
        let lanes = count * self.lanes_per_element;
        // SAFETY: the caller's promise; a kernel comes only from a `Simd`, so the CPU can run it.
        unsafe {
            if lanes < self.block {
                (self.pieces)(pass, 0, lanes)
            } else {
                self.run_long(pass, lanes, streaming)
            }
        }
    }

    /// Runs in blocks, which start on a cache line of the first sink if that is needed or pays.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::run`], and `lanes` fills a block.
    unsafe fn run_long(&self, pass: &Pass, lanes: usize, streaming: bool) {
        let width = if pass.constants.is_wide(pass.result) {
            size_of::<f32>()
        } else {
            self.size
        };
        let gap = pass
            .sinks
            .first()
            .map_or(0, |sink| sink.addr().wrapping_neg() % CACHE_LINE);
        let aligns = (streaming || lanes >= 16 * self.block) && gap & (width - 1) == 0;
        let start = if aligns {
            (gap >> width.trailing_zeros()).min(lanes)
        } else {
            0
        };
        let end = start + ((lanes - start) & !(self.block - 1));
        // SAFETY: the caller's promise. The three ranges cover `0..lanes` in order, so a narrow sink
        // never overtakes the wide operand under it. Blocks stream only from a cache line's start.
        unsafe {
            if start > 0 {
                (self.pieces)(pass, 0, start);
            }
            (self.blocks)(pass, start, end, streaming && aligns);
            if end < lanes {
                (self.pieces)(pass, end, lanes);
            }
        }
    }
}
