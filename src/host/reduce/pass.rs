//! The loop that every built-in reduction shares.

use std::mem::MaybeUninit;

use super::arithmetic::{Arithmetic, Constants};
use super::floats::{unzip_halves, zip_halves};
use super::vector::operations::Vector;
use crate::transport::shm::prefetch;
use crate::types::element::Form;

/// Fewer bytes than this never fill a block of vectors.
pub(super) const BLOCK_BYTES: usize = 128;

/// How many subtrees can wait for their right-hand neighbour: enough for 65,536 operands.
const DEPTH: usize = 15;

/// How far ahead an operand is fetched, if it asks for that. The processor's own prefetcher keeps too few lines
/// in flight for the distance to another core's cache.
const PREFETCH_BYTES: usize = 2048;

/// One array that goes into a reduction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub ptr: *const u8,
    pub form: Form,
    /// What it has yet to be multiplied by, as the bits of an accumulator. See `HostReducer::factor`.
    pub factor: Option<u64>,
    /// Whether to fetch it ahead of its use, which pays if another core has just written it.
    pub prefetches: bool,
}

/// The arguments of one reduction.
pub(super) struct Pass<'a> {
    pub operands: &'a [Operand],
    pub sinks: &'a [*mut u8],
    pub result: Form,
    pub constants: &'a Constants,
}

/// Reduces the elements `start..end` in blocks of `N` vectors. If `N` is 1 there may be any number of them,
/// and those that do not fill a vector go by falling powers of two.
///
/// The commonest pass, the sum of two plain operands into one or two sinks, gets its own copy of the loop. There the compiler
/// can see what the operands are, so it keeps them in registers and drops every test on them.
///
/// # Safety
///
/// As for [`sweep`].
#[inline(always)]
pub(super) unsafe fn run<V: Vector, A: Arithmetic, const N: usize>(
    pass: &Pass,
    start: usize,
    end: usize,
    streaming: bool,
) {
    if const { A::IS_COMMON && V::BYTES > 8 }
        && let [left, right] = pass.operands
        && is_plain::<A>(pass, left)
        && is_plain::<A>(pass, right)
        && let (&[first] | &[first, _], [.., last]) = (pass.sinks, pass.sinks)
        && !streaming
    {
        let plain = |operand: &Operand| Operand {
            form: Form::Complete,
            factor: None,
            ..*operand
        };
        let operands = &[plain(left), plain(right)];
        let constants = &{ *pass.constants };
        let sinks = &[first, *last][..pass.sinks.len()];
        // SAFETY: the caller's promise; the new operands are read as the old ones would be.
        unsafe {
            sweep::<V, A, N>(
                &Pass {
                    operands,
                    sinks,
                    constants,
                    ..*pass
                },
                start,
                end,
                false,
            )
        }
    } else {
        // SAFETY: the caller's promise.
        unsafe { sweep::<V, A, N>(pass, start, end, streaming) }
    }
}

/// Whether the operand is element-sized and needs no scaling.
#[inline(always)]
fn is_plain<A: Arithmetic>(pass: &Pass, operand: &Operand) -> bool {
    operand.factor.is_none() && (A::SIZE == A::LANE || !pass.constants.is_wide(operand.form))
}

/// # Safety
///
/// As for [`step`], for the elements `start..end`. Unless `N` is 1, they are a whole number of blocks.
#[inline(always)]
unsafe fn sweep<V: Vector, A: Arithmetic, const N: usize>(
    pass: &Pass,
    start: usize,
    end: usize,
    streaming: bool,
) {
    let full = V::BYTES / A::LANE;
    // Unless something is stored wide, the order of the lanes is free, and `bf16`s need not cross between them.
    let is_narrow = |operand: &Operand| !pass.constants.is_wide(operand.form);
    let zipped = const { A::IS_UPPER_HALF && N > 1 }
        && !pass.constants.is_wide(pass.result)
        && pass.operands.iter().all(is_narrow);
    let mut at = start;
    while at < end {
        let lanes = if N > 1 || end - at >= full {
            full
        } else {
            1 << (end - at).ilog2()
        };
        // SAFETY: the caller's promise. `lanes` is a power of two that fits a vector and what is left,
        // and a whole block keeps the sink's alignment.
        unsafe { step::<V, A, N>(pass, at, lanes, streaming, zipped) };
        at += N * lanes;
    }
}

/// Reduces `N` vectors of `lanes` elements from element `at` on. It reads every operand before it writes a sink.
///
/// Operands are taken in pairs, and subtrees merge as the digits of a binary counter carry: pair `p`
/// completes one subtree for each trailing one of `p`, and the last pair takes in all that still wait.
/// That is the same tree as splitting at the largest power of two.
///
/// # Safety
///
/// The CPU has `V`. The pass's operands and sinks hold these elements. `lanes` is a power of two that fits
/// a vector. If `streaming`, element `at` of the first sink is aligned for [`Vector::stream`]. If `zipped`,
/// `N` is even, the vectors are full, and operands and sinks hold `bf16`s.
#[inline(always)]
unsafe fn step<V: Vector, A: Arithmetic, const N: usize>(
    pass: &Pass,
    at: usize,
    lanes: usize,
    streaming: bool,
    zipped: bool,
) {
    let mut waiting = [const { MaybeUninit::<[V; N]>::uninit() }; DEPTH];
    let mut depth = 0;
    let mut next = 0;
    let mut value = loop {
        // SAFETY: the caller's promise.
        let mut value = unsafe { load::<V, A, N>(pass, &pass.operands[next], at, lanes, zipped) };
        if let Some(right) = pass.operands.get(next + 1) {
            // SAFETY: the caller's promise.
            value = combine::<V, A, N>(value, unsafe {
                load::<V, A, N>(pass, right, at, lanes, zipped)
            });
        }
        if pass.operands.len() <= 2 {
            break value;
        }
        let last = next + 2 >= pass.operands.len();
        let remaining = if last {
            0
        } else {
            depth - (next / 2).trailing_ones() as usize
        };
        while depth > remaining {
            depth -= 1;
            // SAFETY: every entry below `depth` has been written.
            value =
                combine::<V, A, N>(unsafe { waiting.get_unchecked(depth).assume_init() }, value);
        }
        if last {
            break value;
        }
        waiting[depth].write(value);
        depth += 1;
        next += 2;
    };

    A::finish(&mut value, pass.result, pass.constants);
    // SAFETY: the caller's promise, for the width that the result's form has.
    unsafe {
        if zipped {
            for i in 0..N / 2 {
                value[i] = zip_halves(value[2 * i], value[2 * i + 1]);
            }
            store(
                &value[..N / 2],
                pass.sinks,
                at * A::SIZE,
                V::BYTES,
                streaming,
            );
        } else if A::SIZE == A::LANE || pass.constants.is_wide(pass.result) {
            store(&value, pass.sinks, at * A::LANE, lanes * A::LANE, streaming);
        } else {
            for vector in &mut value {
                *vector = A::narrow(*vector);
            }
            store(&value, pass.sinks, at * A::SIZE, lanes * A::SIZE, streaming);
        }
    }
}

#[inline(always)]
fn combine<V: Vector, A: Arithmetic, const N: usize>(mut left: [V; N], right: [V; N]) -> [V; N] {
    for i in 0..N {
        left[i] = A::combine(left[i], right[i]);
    }
    left
}

/// Reads one operand into accumulators.
///
/// # Safety
///
/// As for [`step`].
#[inline(always)]
unsafe fn load<V: Vector, A: Arithmetic, const N: usize>(
    pass: &Pass,
    operand: &Operand,
    at: usize,
    lanes: usize,
    zipped: bool,
) -> [V; N] {
    let is_wide = A::SIZE < A::LANE && pass.constants.is_wide(operand.form);
    if N > 1 && operand.prefetches {
        let width = if is_wide { A::LANE } else { A::SIZE };
        let ahead = operand.ptr.wrapping_add(at * width + PREFETCH_BYTES);
        for line in 0..(N * V::BYTES / A::LANE * width).div_ceil(64) {
            prefetch::to_read(ahead.wrapping_add(64 * line));
        }
    }
    // SAFETY: the caller's promise, for the width that this operand has.
    let mut value = unsafe {
        if zipped {
            let from = operand.ptr.add(at * A::SIZE);
            let mut value = [V::load(from, V::BYTES); N];
            for i in 0..N / 2 {
                [value[2 * i], value[2 * i + 1]] =
                    unzip_halves(V::load(from.add(i * V::BYTES), V::BYTES));
            }
            value
        } else if A::SIZE == A::LANE || is_wide {
            let mut value: [V; N] = read(operand.ptr.add(at * A::LANE), lanes * A::LANE);
            for vector in &mut value {
                *vector = A::admit(*vector);
            }
            value
        } else {
            let mut value: [V; N] = read(operand.ptr.add(at * A::SIZE), lanes * A::SIZE);
            for vector in &mut value {
                *vector = A::widen(*vector);
            }
            value
        }
    };
    A::prepare(&mut value, operand.factor, pass.constants);
    value
}

/// # Safety
///
/// As for [`Vector::load`], for `N` neighbouring runs of `bytes`.
#[inline(always)]
unsafe fn read<V: Vector, const N: usize>(from: *const u8, bytes: usize) -> [V; N] {
    // SAFETY: the caller's promise.
    unsafe {
        let mut value = [V::load(from, bytes); N];
        for (i, vector) in value.iter_mut().enumerate().skip(1) {
            *vector = V::load(from.add(i * bytes), bytes);
        }
        value
    }
}

/// # Safety
///
/// As for [`Vector::store`], for neighbouring runs of `bytes` at `offset` in each sink; if
/// `streaming`, as for [`Vector::stream`] in the first.
#[inline(always)]
unsafe fn store<V: Vector>(
    value: &[V],
    mut sinks: &[*mut u8],
    offset: usize,
    bytes: usize,
    streaming: bool,
) {
    if streaming && let [first, rest @ ..] = sinks {
        for (i, vector) in value.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { vector.stream(first.add(offset + i * bytes), bytes) };
        }
        sinks = rest;
    }
    for &sink in sinks {
        for (i, vector) in value.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { vector.store(sink.add(offset + i * bytes), bytes) };
        }
    }
}
