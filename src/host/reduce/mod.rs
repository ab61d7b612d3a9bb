//! Reducing and copying in host memory: many operands to many sinks in one pass.
//!
//! `pass` holds the loop, and with it the order of the reduction. It is generic over what to compute
//! (`arithmetic`) and over the registers to compute it in (`vector`); `kernel` picks one of each.

mod arithmetic;
mod custom;
mod divide;
mod float_mode;
mod floats;
mod kernel;
mod pass;
#[cfg(all(test, target_endian = "little"))]
mod tests;
mod vector;

use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::types::element::{Form, Format, HostFunction, Reduction};
use crate::types::error::{Error, Result};
use arithmetic::Constants;
use float_mode::DefaultFloatMode;
use kernel::{Kernel, Simd};
use pass::Job;

/// The names of the sets of vector instructions that this CPU has. Reductions use the first.
pub(crate) fn instruction_sets() -> impl Iterator<Item = &'static str> {
    Simd::available().map(|(name, _)| name)
}

/// One array that goes into a reduction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub ptr: *const u8,
    pub form: Form,
    /// What it has yet to be multiplied by, as the bits of an accumulator. See [`HostReducer::factor`].
    pub factor: Option<u64>,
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
    /// half. A single operand is converted. `streaming` writes `sinks[0]` past the cache. The result does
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
                        &Job {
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

/// Copies `bytes` bytes to every sink but one that is the source. `streaming` writes `sinks[0]` past the cache.
///
/// # Safety
///
/// The source can be read, and each sink written, for `bytes` bytes. A sink overlaps no other sink, and
/// overlaps the source only by being equal to it.
#[inline]
pub(crate) unsafe fn copy(source: *const u8, sinks: &[*mut u8], bytes: usize, streaming: bool) {
    /// Up to here the source stays in the nearest cache from one sink to the next.
    const SHORT: usize = 2048;

    if (streaming && bytes >= pass::BLOCK_BYTES) || bytes > SHORT {
        // SAFETY: the caller's promise.
        return unsafe { copy_long(source, sinks, bytes, streaming) };
    }
    for &sink in sinks.iter().filter(|&&sink| !ptr::eq(sink, source)) {
        // SAFETY: the caller's promise, and each arm's range is what `copy_ends` asks for.
        unsafe {
            match bytes {
                4..8 => copy_ends::<4>(source, sink, bytes),
                8..=16 => copy_ends::<8>(source, sink, bytes),
                17..=32 => copy_ends::<16>(source, sink, bytes),
                33..=64 => copy_ends::<32>(source, sink, bytes),
                _ => ptr::copy_nonoverlapping(source, sink, bytes),
            }
        }
    }
}

/// Copies the first `N` bytes and the last, with no call.
///
/// # Safety
///
/// As for `ptr::copy_nonoverlapping`, and `N <= bytes <= 2 * N`.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(source: *const u8, sink: *mut u8, bytes: usize) {
    // SAFETY: both ends lie within `bytes`.
    unsafe {
        ptr::copy_nonoverlapping(source, sink, N);
        ptr::copy_nonoverlapping(source.add(bytes - N), sink.add(bytes - N), N);
    }
}

/// Whether `memcpy` is to be avoided. On AMD's Zen 3 its string instruction is 25 times slower if, within
/// their pages, the sink starts just after the source. Buffers from `malloc` often do.
fn trails_in_its_page(source: *const u8, sink: *mut u8) -> bool {
    (1..32).contains(&(sink.addr().wrapping_sub(source.addr()) % 4096))
}

/// Copies with `memcpy` where that is fastest, and else as a bitwise reduction of one operand, which reads
/// the source once for all sinks.
///
/// # Safety
///
/// As for [`copy`].
unsafe fn copy_long(source: *const u8, sinks: &[*mut u8], bytes: usize, streaming: bool) {
    let others: SmallVec<[*mut u8; 16]> = sinks
        .iter()
        .copied()
        .filter(|&sink| !ptr::eq(sink, source))
        .collect();
    let streaming = streaming && others.first() == sinks.first();
    let operands = &[Operand {
        ptr: source,
        form: Form::Complete,
        factor: None,
    }];
    let job = Job {
        operands,
        sinks: &others,
        result: Form::Complete,
        constants: &Constants::NONE,
    };
    // From this size on, a string instruction for each sink is faster: it writes whole cache lines without
    // first fetching them from the core that read them last.
    const STRING_BYTES: usize = 32 << 10;
    let suits_memcpy = !streaming
        && (others.len() == 1 || bytes >= STRING_BYTES)
        && !others.iter().any(|&sink| trails_in_its_page(source, sink));
    // SAFETY: the caller's promise; the copying kernel's elements are bytes, and it uses no constant.
    unsafe {
        if suits_memcpy {
            for &sink in others.iter().rev() {
                ptr::copy_nonoverlapping(source, sink, bytes);
            }
        } else if !others.is_empty() {
            Simd::best().copying_kernel().run(&job, bytes, streaming);
        }
    }
}
