//! The buffers of a call, with their types erased.

use std::collections::TryReserveError;
use std::marker::PhantomData;
use std::ops::Range;

use crate::types::call::Memory;
use crate::types::element::{Element, Format};

/// A buffer whose type is known only at run time. Bindings to other languages make these.
#[derive(Debug)]
pub struct View<'a> {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) format: Format,
    pub(crate) memory: Memory,
    /// Whether it came as an address, so that the borrow checker has not ruled out an overlap.
    pub(crate) is_raw: bool,
    #[cfg(feature = "cuda")]
    pub(crate) owner: Option<crate::cuda::Owner>,
    borrow: PhantomData<&'a ()>,
}

impl View<'_> {
    #[inline]
    pub(crate) fn new(address: usize, len: usize, format: Format, memory: Memory) -> Self {
        Self {
            address,
            len,
            format,
            memory,
            is_raw: false,
            #[cfg(feature = "cuda")]
            owner: None,
            borrow: PhantomData,
        }
    }

    /// `len` elements at `address`, which needs no alignment on the host and the element's on a GPU.
    ///
    /// # Safety
    ///
    /// The memory is of the kind named and holds `len` valid elements. It stays so, and nothing else
    /// writes it, until the call that gets the view has finished: on the host when it returns, on a GPU
    /// when its stream has passed it. If that call writes it, it is writable and nothing else reads it.
    #[inline]
    pub unsafe fn from_raw(address: usize, len: usize, format: Format, memory: Memory) -> Self {
        Self {
            is_raw: true,
            ..Self::new(address, len, format, memory)
        }
    }

    #[inline]
    pub(crate) fn overlaps(&self, other: &View) -> bool {
        let ours = self.bytes();
        let theirs = other.bytes();
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.address..self.address + self.len * self.format.size()
    }
}

/// The buffers of one call, with their types erased. See [`IntoBuffers`](crate::IntoBuffers).
#[derive(Debug)]
pub struct Buffers<'a> {
    pub(crate) input: Option<View<'a>>,
    pub(crate) output: Option<View<'a>>,
    /// Whether the output holds the input too.
    pub(crate) in_place: bool,
    pub(crate) separate: Option<Box<SeparateParts<'a>>>,
}

/// The sides of a call that have a separate buffer for each rank's part. The view of such a side has their
/// total length, and the address 0.
#[derive(Debug, Default)]
pub(crate) struct SeparateParts<'a> {
    pub inputs: Vec<View<'a>>,
    pub outputs: Vec<View<'a>>,
}

fn joined<'a>(parts: &[View]) -> Option<View<'a>> {
    let View { format, memory, .. } = *parts.first()?;
    let len = parts
        .iter()
        .fold(0, |total, part| part.len.saturating_add(total));
    Some(View::new(0, len, format, memory))
}

impl<'a> Buffers<'a> {
    /// An input and an output; either may be left out on a rank that has no use for it. They may overlap
    /// only exactly as the collective's form in place would have it.
    #[inline]
    pub fn new(input: Option<View<'a>>, output: Option<View<'a>>) -> Self {
        Self {
            input,
            output,
            in_place: false,
            separate: None,
        }
    }

    /// Whether the call is in place, by either way of saying so.
    pub(crate) fn overlap(&self) -> bool {
        let [inputs, outputs] = self.sides();
        let is_written = |input: &View| outputs.iter().any(|output| input.overlaps(output));
        self.in_place || inputs.iter().any(is_written)
    }

    #[inline]
    pub(crate) fn touch_a_device(&self) -> bool {
        self.input
            .iter()
            .chain(&self.output)
            .any(|view| view.memory == Memory::Device)
    }

    /// One buffer as both.
    #[inline]
    pub fn in_place(buffer: View<'a>) -> Self {
        Self {
            input: None,
            output: Some(buffer),
            in_place: true,
            separate: None,
        }
    }

    /// Replaces the input by a buffer for each rank's part, for a scatter, a reduce-scatter or an all-to-all.
    pub fn with_input_parts(mut self, parts: Vec<View<'a>>) -> Self {
        self.input = joined(&parts);
        self.in_place = false;
        self.separate.get_or_insert_default().inputs = parts;
        self
    }

    /// Replaces the output by a buffer for each rank's part, for a gather, an all-gather or an all-to-all.
    pub fn with_output_parts(mut self, parts: Vec<View<'a>>) -> Self {
        if std::mem::take(&mut self.in_place) {
            self.input = self.output.take();
        }
        self.output = joined(&parts);
        self.separate.get_or_insert_default().outputs = parts;
        self
    }

    /// The buffer that holds the input, in place or not.
    #[inline(always)]
    pub(crate) fn input(&self) -> Option<&View<'a>> {
        match self.in_place {
            true => self.output.as_ref(),
            false => self.input.as_ref(),
        }
    }

    /// The memory that the call is given to read, and that which it is given to write.
    pub(crate) fn sides(&self) -> [&[View<'a>]; 2] {
        let whole = [self.input.as_slice(), self.output.as_slice()];
        let Some(separate) = &self.separate else {
            return whole;
        };
        let parts = [&separate.inputs[..], &separate.outputs[..]];
        [0, 1].map(|side| {
            if parts[side].is_empty() {
                whole[side]
            } else {
                parts[side]
            }
        })
    }
}

/// Gives `vector` this length. What it holds is unspecified.
pub(crate) fn resize<T: Element>(vector: &mut Vec<T>, len: usize) -> Result<(), TryReserveError> {
    vector.try_reserve_exact(len.saturating_sub(vector.len()))?;
    // SAFETY: an `Element` admits any bytes or is `bool`, so zeros are one.
    vector.resize(len, unsafe { std::mem::zeroed() });
    Ok(())
}

/// A call's use of some memory.
pub(crate) struct Use {
    pub memory: Memory,
    pub bytes: Range<usize>,
    pub is_written: bool,
}

impl Use {
    pub fn of(view: &View, is_written: bool) -> Self {
        Self {
            memory: view.memory,
            bytes: view.bytes(),
            is_written,
        }
    }
}

/// The positions of two uses that overlap although one of them writes. The one that starts first comes first.
pub(crate) fn find_conflict(uses: &[Use]) -> Option<(usize, usize)> {
    let mut order = Vec::from_iter((0..uses.len()).filter(|&at| !uses[at].bytes.is_empty()));
    order.sort_unstable_by_key(|&at| (uses[at].memory as u8, uses[at].bytes.start, at));
    for in_one_memory in order.chunk_by(|&a, &b| uses[a].memory == uses[b].memory) {
        // The end and the position of the use that reaches farthest so far: among all, and among writes.
        let mut farthest = (0, 0);
        let mut farthest_write = (0, 0);
        for &at in in_one_memory {
            let Use {
                bytes, is_written, ..
            } = &uses[at];
            let (end, earlier) = if *is_written {
                farthest
            } else {
                farthest_write
            };
            if bytes.start < end {
                return Some((earlier, at));
            }
            farthest = farthest.max((bytes.end, at));
            if *is_written {
                farthest_write = (bytes.end, at);
            }
        }
    }
    None
}
