//! Arrays whose elements do not lie end to end. A call works on a contiguous copy of them, in C order.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};

use pyo3::PyResult;
use pyo3::exceptions::PyMemoryError;

/// One dimension of an array.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    /// The bytes from one element to the next. It may be negative.
    pub stride: isize,
}

/// Where the bytes of an array lie: a run of contiguous bytes at each index of the axes.
#[derive(Clone)]
pub struct Layout {
    address: usize,
    run: usize,
    /// The outermost comes first. Each has at least two runs.
    axes: Vec<Axis>,
}

impl Layout {
    #[inline]
    pub fn contiguous(address: usize, bytes: usize) -> Self {
        Self {
            address,
            run: bytes,
            axes: Vec::new(),
        }
    }

    /// The layout of elements of `size` bytes. The inner axes that are contiguous become the run.
    pub fn new(address: usize, size: usize, axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut axes = Vec::from_iter(axes.into_iter().filter(|axis| axis.len != 1));
        if axes.iter().any(|axis| axis.len == 0) {
            return Self::contiguous(address, 0);
        }
        let mut run = size;
        while let Some(inner) = axes.pop_if(|axis| axis.stride == run as isize) {
            run = run.saturating_mul(inner.len);
        }
        Self { address, run, axes }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// The size of all elements together.
    #[inline]
    pub fn bytes(&self) -> usize {
        let lengths = self.axes.iter().map(|axis| axis.len);
        lengths.fold(self.run, usize::saturating_mul)
    }

    /// Whether several elements have one address, as after `expand` or `broadcast_to`.
    pub fn is_expanded(&self) -> bool {
        self.axes.iter().any(|axis| axis.stride == 0)
    }

    /// The addresses of a contiguous layout.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.run
    }

    /// Calls `visit` with the address of each run, in C order.
    fn for_each_run(&self, visit: &mut impl FnMut(usize)) {
        fn walk(address: usize, axes: &[Axis], visit: &mut impl FnMut(usize)) {
            let Some((outer, inner)) = axes.split_first() else {
                return visit(address);
            };
            for index in 0..outer.len {
                let address = address.wrapping_add_signed(index as isize * outer.stride);
                match inner {
                    [] => visit(address),
                    _ => walk(address, inner, visit),
                }
            }
        }
        walk(self.address, &self.axes, visit);
    }
}

/// The contiguous copy of an array.
pub struct Staging {
    copy: NonNull<[MaybeUninit<u8>]>,
    array: Layout,
}

// SAFETY: it owns `copy`, as a box would. Only the one call that it belongs to reads or writes the bytes.
unsafe impl Send for Staging {}
// SAFETY: as above.
unsafe impl Sync for Staging {}

impl Staging {
    pub fn new(array: Layout) -> PyResult<Self> {
        let bytes = array.bytes();
        let mut copy = Vec::new();
        if copy.try_reserve_exact(bytes).is_err() {
            let problem = format!("no room for a contiguous copy of {bytes} bytes");
            return Err(PyMemoryError::new_err(problem));
        }
        copy.resize_with(bytes, MaybeUninit::uninit);
        let copy = NonNull::from(Box::leak(copy.into_boxed_slice()));
        Ok(Self { copy, array })
    }

    /// Where the copy lies.
    pub fn layout(&self) -> Layout {
        Layout::contiguous(self.copy.as_ptr().cast::<u8>() as usize, self.copy.len())
    }

    /// Fills the copy from the array.
    ///
    /// # Safety
    /// The array's layout describes readable memory, and no other thread uses the copy.
    pub unsafe fn pack(&self) {
        // SAFETY: the caller guarantees that the array is valid, and `for_each_run` stays within the copy.
        self.for_each_run(usize::MAX, |array, copy, bytes| unsafe {
            copy_run(array, copy, bytes)
        });
    }

    /// Writes the first `limit` bytes of the copy to the array.
    ///
    /// # Safety
    /// The array's layout describes writable memory, and no other thread uses the copy.
    pub unsafe fn unpack(&self, limit: usize) {
        // SAFETY: as in `pack`.
        self.for_each_run(limit, |array, copy, bytes| unsafe {
            copy_run(copy, array, bytes)
        });
    }

    /// Calls `visit` for each run within `limit`, with its address, its place in the copy and its size.
    fn for_each_run(&self, limit: usize, mut visit: impl FnMut(*mut u8, *mut u8, usize)) {
        let copy = self.copy.as_ptr().cast::<u8>();
        let limit = limit.min(self.copy.len());
        let mut offset = 0;
        self.array.for_each_run(&mut |address| {
            let bytes = self.array.run.min(limit - offset);
            visit(address as *mut u8, copy.wrapping_add(offset), bytes);
            offset += bytes;
        });
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.copy.as_ptr()) });
    }
}

/// Copies `bytes` bytes. The sizes of single elements are constants here, so that each is one move.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy_run(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: every arm copies `bytes` bytes, which the caller guarantees to be valid.
    unsafe {
        match bytes {
            0 => {}
            2 => ptr::copy_nonoverlapping(from, to, 2),
            4 => ptr::copy_nonoverlapping(from, to, 4),
            8 => ptr::copy_nonoverlapping(from, to, 8),
            _ => ptr::copy_nonoverlapping(from, to, bytes),
        }
    }
}
