//! Copying one source to several sinks.

use std::ptr;

use smallvec::SmallVec;

use super::arithmetic::Constants;
use super::kernel::Simd;
use super::pass::{self, Operand, Pass};
use crate::types::element::Form;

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
        prefetches: true,
    }];
    let pass = Pass {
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
            Simd::best().copying_kernel().run(&pass, bytes, streaming);
        }
    }
}
