//! Reducing and copying in host memory: many operands to many sinks in one pass.
//!
//! `pass` holds the loop, and with it the order of the reduction. It is generic over what to compute
//! (`arithmetic`) and over the registers to compute it in (`vector`); `kernel` picks one of each. A *kernel* here is
//! a SIMD loop on the CPU.

mod arithmetic;
mod copy;
mod custom;
mod divide;
mod float_mode;
mod floats;
mod instruction_set;
mod kernel;
mod pass;
#[cfg(all(test, target_endian = "little"))]
mod tests;
mod vector;

use std::sync::Arc;

use crate::types::element::{Form, Format, HostFunction, Reduction};
use crate::types::error::{Error, Result};
use arithmetic::Constants;
pub(crate) use copy::copy;
use float_mode::DefaultFloatMode;
use kernel::{Kernel, Simd};
pub(crate) use pass::Operand;
use pass::Pass;

/// The names of the sets of vector instructions that this CPU has. Reductions use the first.
pub(crate) fn instruction_sets() -> impl Iterator<Item = &'static str> {
    Simd::available().map(|(name, _)| name)
}

/// A reduction on one format, ready to run on this CPU.
#[derive(Clone)]
pub(crate) struct HostReducer {
    format: Format,
    method: Method,
}

#[derive(Clone)]
enum Method {
    Builtin(&'static Kernel, Constants),
    Custom(Arc<HostFunction>),
}

impl HostReducer {
    /// Checks that the reduction suits the format and host memory. A mean divides by `ranks`.
    #[inline]
    pub fn new(format: Format, reduction: &Reduction, ranks: usize) -> Result<Self> {
        Self::using(Simd::best(), format, reduction, ranks)
    }

    #[inline]
    fn using(simd: Simd, format: Format, reduction: &Reduction, ranks: usize) -> Result<Self> {
        reduction.check(format)?;
        let method = match reduction {
            Reduction::Custom(custom) => Method::Custom(custom.host.clone().ok_or_else(|| {
                Error::Invalid(
                    "this custom reducer has only CUDA source, so it cannot reduce host buffers"
                        .into(),
                )
            })?),
            _ => Method::Builtin(
                simd.kernel(format.kind(), reduction.operator()),
                Constants::new(format, reduction, ranks)?,
            ),
        };
        Ok(Self { format, method })
    }

    /// In a pre-multiplied sum, the factor for an operand that holds this rank's input.
    #[inline]
    pub fn factor(&self) -> Option<u64> {
        match &self.method {
            Method::Builtin(_, constants) => constants.factor(),
            Method::Custom(_) => None,
        }
    }

    /// Reduces `count` elements of 1 to 65,536 operands, and writes the value in the form `result` to every sink.
    ///
    /// The operands are split at the largest power of two below their number, and so on within each
    /// half. A single operand is converted. `streaming` writes `sinks[0]` with non-temporal stores. The result does
    /// not depend on the thread's floating-point mode. A term is always as wide as an element.
    ///
    /// # Safety
    ///
    /// Each operand can be read, and each sink written, for `count` elements of its form's width, at any
    /// alignment. A sink may start where an operand at least as wide starts; nothing else overlaps a sink.
    #[inline]
    pub unsafe fn reduce(
        &self,
        operands: &[Operand],
        sinks: &[*mut u8],
        count: usize,
        result: Form,
        streaming: bool,
    ) {
        let _mode = DefaultFloatMode::enter();
        match &self.method {
            Method::Builtin(kernel, constants) => {
                if let [only] = operands
                    && only.form == result
                    && only.factor.is_none()
                {
                    let width = if constants.is_wide(result) {
                        size_of::<f32>()
                    } else {
                        self.format.size()
                    };
                    // SAFETY: the caller's promise, for an operand and sinks of this one width.
                    return unsafe { copy(only.ptr, sinks, count * width, streaming) };
                }
                // SAFETY: the caller's promise; the kernel and the constants are for the same reduction.
                unsafe {
                    kernel.run(
                        &Pass {
                            operands,
                            sinks,
                            result,
                            constants,
                        },
                        count,
                        streaming,
                    )
                }
            }
            // SAFETY: the caller's promise; every form is element-sized under a custom reducer.
            Method::Custom(function) => unsafe {
                custom::reduce(&**function, self.format, operands, sinks, count, streaming)
            },
        }
    }
}
