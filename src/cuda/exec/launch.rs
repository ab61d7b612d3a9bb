//! The kernels' arguments, and launching them.

use std::ptr::null_mut;

use bytemuck::Zeroable;

use crate::cuda::driver::api::call;
use crate::cuda::driver::device::{Device, Function};
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::programs::Program;
use crate::types::element::FactorValue;
use crate::types::error::Result;

/// The most sources, and the most sinks, of one launch. It is a power of two, so reducing in groups of
/// this many keeps the order of the reduction.
pub(crate) const FAN: usize = 8;
/// The most bytes of one launch. A kernel counts in 32 bits.
pub(crate) const LAUNCH_BYTES: usize = 1 << 30;
const THREADS: usize = 256;
/// The blocks that fill a multiprocessor.
const BLOCKS: usize = 8;
/// The pieces in `Pieces` of `kernels/copy.cu`.
const PIECES: usize = 128;

/// `Step` in `kernels/step.cu`, which explains the fields.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Arguments {
    pub sources: [u64; FAN],
    pub sinks: [u64; FAN],
    pub peers: [u32; FAN],
    pub signature: [u64; 2],
    pub number: u64,
    pub replays: u64,
    pub board: u64,
    pub factors: [u64; FAN],
    pub place: u32,
    pub count: u32,
    pub source_count: u32,
    pub sink_count: u32,
    pub alignment: u32,
    pub divisor: u32,
    pub wide_result: u32,
    pub received: u32,
    pub wide: u32,
    pub scaled: u32,
    pub indirect: u32,
    pub sent: u32,
    pub skipped: u32,
    pub unused: u32,
}

/// One operand of a launch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Operand {
    pub address: u64,
    /// Who sent it, if it is a message.
    pub peer: Option<u16>,
    pub is_wide: bool,
    /// What to multiply it by.
    pub factor: Option<FactorValue>,
}

impl Operand {
    pub fn at(address: u64) -> Self {
        Self {
            address,
            ..Self::default()
        }
    }
}

/// One place for a launch's result.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sink {
    pub address: u64,
    pub is_message: bool,
    /// The payload is there already, or will be copied there.
    pub is_skipped: bool,
}

impl Sink {
    pub fn at(address: u64) -> Self {
        Self {
            address,
            ..Self::default()
        }
    }
}

/// One of many copies between device buffers.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub(crate) struct Piece {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

/// The kernels that every communicator needs, loaded at join.
pub(crate) struct Launcher {
    pub copy: Function,
    count_replay: Function,
    copy_pieces: Function,
    most_blocks: usize,
}

impl Launcher {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            copy: device.function(&Program::Copy, c"copy")?,
            count_replay: device.function(&Program::Copy, c"count_replay")?,
            copy_pieces: device.function(&Program::Copy, c"copy_pieces")?,
            most_blocks: device.multiprocessors * BLOCKS,
        })
    }

    /// Runs `copy` or a reduction over up to [`FAN`] operands and sinks, whose elements have `size` bytes.
    ///
    /// # Safety
    /// When the stream gets there, the operands and sinks hold what `common` says, and messages lie in slots.
    pub unsafe fn step(
        &self,
        (function, stream): (Function, &Stream),
        common: Arguments,
        size: usize,
        operands: &[Operand],
        sinks: &[Sink],
    ) -> Result<()> {
        let mut arguments = Arguments {
            source_count: operands.len() as u32,
            sink_count: sinks.len() as u32,
            ..common
        };
        let mut addresses = 16;
        for (at, operand) in operands.iter().enumerate() {
            (arguments.sources[at], arguments.peers[at]) =
                (operand.address, operand.peer.unwrap_or(0).into());
            arguments.received |= u32::from(operand.peer.is_some()) << at;
            arguments.wide |= u32::from(operand.is_wide) << at;
            if let Some(factor @ (FactorValue::Host(word) | FactorValue::Device(word))) =
                operand.factor
            {
                arguments.factors[at] = word;
                arguments.scaled |= 1 << at;
                arguments.indirect |= u32::from(matches!(factor, FactorValue::Device(_))) << at;
            }
            addresses |= operand.address;
        }
        for (at, sink) in sinks.iter().enumerate() {
            arguments.sinks[at] = sink.address;
            arguments.sent |= u32::from(sink.is_message) << at;
            arguments.skipped |= u32::from(sink.is_skipped) << at;
            addresses |= sink.address;
        }
        arguments.alignment = 1 << addresses.trailing_zeros();
        if sinks.iter().all(|sink| sink.is_skipped) {
            arguments.count = 0;
        }
        if arguments.count == 0 && arguments.received | arguments.sent == 0 {
            return Ok(());
        }
        let words =
            (arguments.count as usize * size).div_ceil(size.max(arguments.alignment as usize));
        // SAFETY: the caller's promise, and both kernels take one `Step`.
        unsafe { self.launch(function, stream, words, 1, &arguments) }
    }

    /// # Safety
    /// `replays` is the address of a live counter.
    pub unsafe fn count_replay(&self, stream: &Stream, replays: u64) -> Result<()> {
        // SAFETY: the caller's promise, and the kernel takes one address.
        unsafe { self.launch(self.count_replay, stream, 1, 1, &replays) }
    }

    /// # Safety
    /// When the stream gets there, each piece can be read and written, and no target overlaps another range.
    pub unsafe fn copy_pieces(&self, stream: &Stream, pieces: &[Piece]) -> Result<()> {
        pieces.chunks(PIECES).try_for_each(|pieces| {
            let mut argument = [Piece::zeroed(); PIECES];
            argument[..pieces.len()].copy_from_slice(pieces);
            let longest = pieces
                .iter()
                .map(|piece| piece.bytes as usize)
                .max()
                .unwrap_or(0);
            // SAFETY: the caller's promise, and the kernel takes one `Pieces` and a row for each.
            unsafe {
                self.launch(
                    self.copy_pieces,
                    stream,
                    longest.div_ceil(16),
                    pieces.len(),
                    &argument,
                )
            }
        })
    }

    /// Launches `rows` of up to `threads` threads. Kernels loop over what is left.
    ///
    /// # Safety
    /// The kernel takes one `T`, and is safe to run with this one.
    unsafe fn launch<T>(
        &self,
        function: Function,
        stream: &Stream,
        threads: usize,
        rows: usize,
        argument: &T,
    ) -> Result<()> {
        let blocks = threads
            .div_ceil(THREADS)
            .min(self.most_blocks.div_ceil(rows))
            .max(1) as u32;
        let (threads, rows) = (threads.clamp(1, THREADS) as u32, rows as u32);
        let mut arguments = [(&raw const *argument).cast_mut().cast()];
        let (function, arguments) = (function.0 as _, arguments.as_mut_ptr());
        // SAFETY: the caller's promise. The driver copies the argument before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function,
                blocks,
                rows,
                1,
                threads,
                1,
                1,
                0,
                stream.raw(),
                arguments,
                null_mut()
            ))
        }
    }
}
