//! Launching the kernels of `kernels/utilities.cu`.

use bytemuck::Zeroable;

use super::programs::Module;
use crate::cuda::driver::device::{Device, Function, Grid};
use crate::cuda::driver::stream::Stream;
use crate::cuda::layout::{PIECES, PROGRAM_WORDS, Pieces, Upload};
use crate::types::error::Result;

const THREADS: usize = 256;
/// The blocks of that size that fill a multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

/// One of many copies between addresses that a GPU can use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

/// The methods need the device to be alive, and its context to be current.
#[derive(Clone, Copy)]
pub(crate) struct Utilities {
    upload: Function,
    self_test: Function,
    copy_pieces: Function,
    most_blocks: usize,
}

impl Utilities {
    pub fn load(device: &Device) -> Result<Self> {
        Ok(Self {
            upload: Module::Utilities.function(device, c"upload")?,
            self_test: Module::Utilities.function(device, c"self_test")?,
            copy_pieces: Module::Utilities.function(device, c"copy_pieces")?,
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

    /// Enqueues many copies, with one launch for every [`PIECES`].
    ///
    /// # Safety
    /// When the stream gets there, each piece can be read and written, and no target overlaps another range.
    pub unsafe fn copy_pieces(&self, stream: &Stream, pieces: &[Piece]) -> Result<()> {
        for pieces in pieces.chunks(PIECES) {
            let mut argument = Pieces::zeroed();
            for (at, piece) in pieces.iter().enumerate() {
                argument.from[at] = piece.from;
                argument.to[at] = piece.to;
                argument.bytes[at] = piece.bytes;
            }
            let longest = argument.bytes.into_iter().fold(1, u64::max);
            let words = longest.div_ceil(16) as usize;
            let grid = Grid {
                blocks: words
                    .div_ceil(THREADS)
                    .min(self.most_blocks.div_ceil(pieces.len())),
                rows: pieces.len(),
                threads: words.min(THREADS),
            };
            // SAFETY: the caller's promise, and the kernel takes one `Pieces` and a row for each.
            unsafe { self.copy_pieces.launch(stream, grid, &argument) }?;
        }
        Ok(())
    }
}
