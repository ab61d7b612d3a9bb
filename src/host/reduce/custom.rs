//! Reducing with a caller's function, a tile at a time.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::copy::copy;
use super::pass::Operand;
use crate::types::element::{ElementType, Format, HostFunction};

/// The alignment that a [`HostFunction`] is promised.
const ALIGNMENT: usize = 16;

/// Room for at least one element of any format.
#[repr(C, align(64))]
struct Tile([u8; Format::MAX_SIZE]);

/// [`HostReducer::reduce`](super::HostReducer::reduce) for a custom reducer.
///
/// # Safety
///
/// As there, with every operand and sink element-sized.
pub(super) unsafe fn reduce(
    function: &HostFunction,
    format: Format,
    operands: &[Operand],
    sinks: &[*mut u8],
    count: usize,
    streaming: bool,
) {
    let total = count * format.size();
    let step = size_of::<Tile>() / format.size() * format.size();
    let mut tile = MaybeUninit::<Tile>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    for offset in (0..total).step_by(step) {
        let bytes = step.min(total - offset);
        // SAFETY: `offset + bytes` is within every operand and sink, and `bytes` fits the tile, which
        // `reduce_into` fills. This part of every operand is read before any sink is written.
        unsafe {
            reduce_into(tile, function, operands, offset, bytes);
            if format.kind() == ElementType::Bool {
                // A function on bytes can return any byte, and a `bool` must be 0 or 1.
                slice::from_raw_parts_mut(tile, bytes)
                    .iter_mut()
                    .for_each(|byte| *byte = u8::from(*byte != 0));
            }
            for (index, sink) in sinks.iter().enumerate() {
                copy(tile, &[sink.add(offset)], bytes, streaming && index == 0);
            }
        }
    }
}

/// Fills the first `bytes` of `tile` with the reduction of the operands' bytes from `offset` on.
///
/// # Safety
///
/// `tile` points to a [`Tile`] that holds `bytes`, and each operand can be read up to `offset + bytes`.
unsafe fn reduce_into(
    tile: *mut u8,
    function: &HostFunction,
    operands: &[Operand],
    offset: usize,
    bytes: usize,
) {
    // SAFETY: the caller's promise. Each slice is made after its bytes were written, and `tile` is
    // neither an operand nor `spare`.
    unsafe {
        if operands.len() <= 1 {
            return ptr::copy_nonoverlapping(operands[0].ptr.add(offset), tile, bytes);
        }
        let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
        reduce_into(tile, function, left, offset, bytes);
        let mut spare = MaybeUninit::<Tile>::uninit();
        let right = match right {
            [only] if only.ptr.add(offset).addr().is_multiple_of(ALIGNMENT) => only.ptr.add(offset),
            _ => {
                reduce_into(spare.as_mut_ptr().cast(), function, right, offset, bytes);
                spare.as_ptr().cast()
            }
        };
        function(
            slice::from_raw_parts_mut(tile, bytes),
            slice::from_raw_parts(right, bytes),
        );
    }
}
