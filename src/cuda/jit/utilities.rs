//! Launching the kernels of `kernels/utilities.cu`.

use bytemuck::Zeroable;

use super::programs::Module;
use crate::cuda::driver::device::{Device, Function, Grid};
use crate::cuda::driver::stream::Stream;
use crate::cuda::layout::{COPIES, Copies, PROGRAM_WORDS, Upload};
use crate::types::error::Result;

const THREADS: usize = 256;
/// The blocks of that size that fill a multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

/// One of many copies between addresses that a GPU can use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceCopy {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

/// The methods need the device to be alive, and its context to be current.
#[derive(Clone, Copy)]
pub(crate) struct Utilities {
    upload: Function,
    self_test: Function,
    copy_many: Function,
    most_blocks: usize,
}

impl Utilities {
    pub fn load(device: &Device) -> Result<Self> {
        Ok(Self {
            upload: Module::Utilities.function(device, c"upload")?,
            self_test: Module::Utilities.function(device, c"self_test")?,
            copy_many: Module::Utilities.function(device, c"copy_many")?,
            most_blocks: device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR,
        })
    }

    /// Enqueues a copy of `words` to device memory, which can be captured in a graph.
    ///
    /// # Safety
    /// When the stream gets there, `target` has room for the words.
    pub unsafe fn upload(&self, stream: &Stream, words: &[u64], target: u64) -> Result<()> {
        let mut part = Upload {
            target,
            ..Zeroable::zeroed()
        };
        for words in words.chunks(PROGRAM_WORDS) {
            part.word_count = words.len() as u64;
            part.words[..words.len()].copy_from_slice(words);
            // SAFETY: the caller's promise, and the kernel takes one `Upload`.
            unsafe { self.upload.launch(stream, Grid::new(1, THREADS), &part) }?;
            part.target += size_of_val(words) as u64;
        }
        Ok(())
    }

    /// # Safety
    /// `words` is the GPU's address of three pinned words, which outlive the kernel.
    pub unsafe fn self_test(&self, stream: &Stream, words: u64) -> Result<()> {
        // SAFETY: the caller's promise, and the kernel takes one address.
        unsafe { self.self_test.launch(stream, Grid::new(1, 1), &words) }
    }

    /// Enqueues many copies, with one launch for every [`COPIES`].
    ///
    /// # Safety
    /// When the stream gets there, the addresses of each copy are valid, and no target overlaps another range.
    pub unsafe fn copy_many(&self, stream: &Stream, copies: &[DeviceCopy]) -> Result<()> {
        for copies in copies.chunks(COPIES) {
            let mut argument = Copies::zeroed();
            for (at, copy) in copies.iter().enumerate() {
                argument.from[at] = copy.from;
                argument.to[at] = copy.to;
                argument.bytes[at] = copy.bytes;
            }
            let longest = argument.bytes.into_iter().fold(1, u64::max);
            let words = longest.div_ceil(16) as usize;
            let grid = Grid {
                blocks: words
                    .div_ceil(THREADS)
                    .min(self.most_blocks.div_ceil(copies.len())),
                rows: copies.len(),
                threads: words.min(THREADS),
            };
            // SAFETY: the caller's promise, and the kernel takes one `Copies` and a row for each.
            unsafe { self.copy_many.launch(stream, grid, &argument) }?;
        }
        Ok(())
    }
}
