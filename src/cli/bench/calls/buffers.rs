//! One rank's buffers, on the host or on a GPU: filling them for a call, and checking what it left.

use std::hint::black_box;
use std::ops::Range;

use super::case::{Case, Origin, Role, Span};
use super::data::{self, Data};
use super::gpu::Gpu;
use crate::cli::failure::{Failure, Result};
use ringfold::Memory;
use ringfold::raw::{ElementType, Reduction};

/// The alignment of each buffer, before `-u`.
const ALIGN: usize = 4096;

/// The elements after each output, which a call must leave alone.
const GUARD: usize = 16;

/// The memory of one rank: an input and an output for each call of a group.
pub struct RankBuffers {
    pub rank: usize,
    storage: Storage,
    /// The address of the storage's first byte.
    base: usize,
    /// The distance from one buffer to the next.
    stride: usize,
    calls: usize,
    unalign: usize,
}

enum Storage {
    Host(Vec<u8>),
    Gpu(Gpu),
}

/// One rank's arguments for a case.
pub struct Arguments {
    pub role: Role,
    pub reduction: Option<Reduction>,
    pub memory: Memory,
    /// For each call of a group.
    pub calls: Vec<Addresses>,
    in_place: bool,
}

/// Where one call's buffers start.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub input: usize,
    pub output: usize,
}

impl RankBuffers {
    /// Room for `calls` calls of up to `bytes` bytes, on `device` if there is one.
    pub fn new(
        rank: usize,
        device: Option<usize>,
        bytes: usize,
        calls: usize,
        unalign: usize,
    ) -> Result<Self> {
        let stride = (bytes + (unalign + GUARD) * size_of::<u64>()).next_multiple_of(ALIGN);
        let len = 2 * calls * stride + ALIGN;
        let (base, storage) = match device {
            Some(ordinal) => {
                Gpu::new(ordinal, len).map(|gpu| (gpu.address(), Storage::Gpu(gpu)))?
            }
            None => {
                let mut bytes =
                    ringfold::bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
                        Failure::new(format!("could not allocate {len} bytes; lower -e or -m"))
                    })?;
                (bytes.as_mut_ptr() as usize, Storage::Host(bytes))
            }
        };
        Ok(Self {
            rank,
            storage,
            base,
            stride,
            calls,
            unalign,
        })
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        if let Storage::Gpu(gpu) = &self.storage {
            Some(gpu)
        } else {
            None
        }
    }

    /// The arguments for a case that is no larger than these buffers were made for. They lie within these buffers.
    pub fn arguments(&self, case: &Case, in_place: bool) -> Result<Arguments> {
        let role = case.role(self.rank);
        let size = case.format.size();
        let buffer =
            |index| self.base.next_multiple_of(ALIGN) + index * self.stride + self.unalign * size;
        let addresses = |call: usize| match in_place {
            true => Addresses {
                input: buffer(2 * call) + role.input_start * size,
                output: buffer(2 * call) + role.output_start * size,
            },
            false => Addresses {
                input: buffer(2 * call),
                output: buffer(2 * call + 1),
            },
        };
        let calls = (0..self.calls).map(addresses).collect();
        let memory = if self.gpu().is_some() {
            Memory::Device
        } else {
            Memory::Host
        };
        Ok(Arguments {
            role,
            reduction: data::reduction(case, self.rank)?,
            memory,
            calls,
            in_place,
        })
    }

    /// Writes the inputs, and fills the outputs with values that are all wrong.
    pub fn prepare(&mut self, arguments: &Arguments, data: Data) -> Result<()> {
        let flip = if data.case.format.kind() == ElementType::Bool {
            1
        } else {
            0xff
        };
        for call in 0..self.calls {
            let data = Data {
                seed: data.seed + call as u64,
                ..data
            };
            let [input, guard] = arguments.untouched(call, data.case);
            for (address, span) in arguments.outputs(call, data.case) {
                let wrong = Vec::from_iter(data.block(span).iter().map(|byte| byte ^ flip));
                self.fill(bytes_of(address, span, data.case), &wrong)?;
            }
            for (address, span) in [guard, input] {
                self.fill(bytes_of(address, span, data.case), &data.block(span))?;
            }
        }
        Ok(())
    }

    /// Counts the elements that are wrong in the outputs, or changed where nothing may write.
    pub fn count_wrong(&self, arguments: &Arguments, data: Data, tolerance: f64) -> Result<usize> {
        let mut wrong = 0;
        for call in 0..self.calls {
            let data = Data {
                seed: data.seed + call as u64,
                ..data
            };
            let untouched = arguments
                .untouched(call, data.case)
                .into_iter()
                .skip(usize::from(arguments.in_place));
            let outputs = arguments
                .outputs(call, data.case)
                .map(|place| (place, tolerance));
            for ((address, span), tolerance) in outputs.chain(untouched.map(|place| (place, 0.0))) {
                let expected = data.block(span);
                for range in self.blocks(bytes_of(address, span, data.case), expected.len()) {
                    let expected = &expected[..range.len()];
                    wrong += match &self.storage {
                        Storage::Host(bytes) => {
                            data.differences(&bytes[range], expected, tolerance)
                        }
                        Storage::Gpu(gpu) => {
                            data.differences(&gpu.read(range)?, expected, tolerance)
                        }
                    };
                }
            }
        }
        Ok(wrong)
    }

    /// Stores to every byte of the inputs on the host.
    pub fn write_inputs(&mut self, arguments: &Arguments, case: &Case) {
        let Storage::Host(bytes) = &mut self.storage else {
            return;
        };
        // This byte, repeated, makes an ordinary number in every float format.
        let byte = if case.format.kind() == ElementType::Bool {
            1
        } else {
            0x3f
        };
        for Addresses { input, .. } in &arguments.calls {
            black_box(
                &mut bytes[input - self.base..][..arguments.role.input_len * case.format.size()],
            )
            .fill(byte);
        }
    }

    /// Loads every byte of the outputs on the host.
    pub fn read_outputs(&self, arguments: &Arguments, case: &Case) {
        let Storage::Host(bytes) = &self.storage else {
            return;
        };
        for Addresses { output, .. } in &arguments.calls {
            let output =
                &bytes[output - self.base..][..arguments.role.output_len * case.format.size()];
            black_box(output.iter().fold(0, |all, byte| all ^ byte));
        }
    }

    fn fill(&mut self, addresses: Range<usize>, block: &[u8]) -> Result<()> {
        for range in self.blocks(addresses, block.len()) {
            let block = &block[..range.len()];
            match &mut self.storage {
                Storage::Host(bytes) => bytes[range].copy_from_slice(block),
                Storage::Gpu(gpu) => gpu.write(range.start, block)?,
            }
        }
        Ok(())
    }

    /// Cuts addresses into ranges of the storage of at most `len` bytes.
    fn blocks(
        &self,
        addresses: Range<usize>,
        len: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let start = addresses.start - self.base;
        let end = addresses.end - self.base;
        (start..end)
            .step_by(len.max(1))
            .map(move |start| start..end.min(start + len))
    }
}

impl Arguments {
    /// The spans of a call's output, with their addresses.
    fn outputs(&self, call: usize, case: &Case) -> impl Iterator<Item = (usize, Span)> {
        self.role
            .output
            .iter()
            .scan(self.calls[call].output, |address, &span| {
                Some((
                    std::mem::replace(address, bytes_of(*address, span, case).end),
                    span,
                ))
            })
    }

    /// The input, and the guard after the buffer that is written.
    fn untouched(&self, call: usize, case: &Case) -> [(usize, Span); 2] {
        let Addresses { input, output } = self.calls[call];
        let size = case.format.size();
        let input_end = if self.in_place {
            input + self.role.input_len * size
        } else {
            0
        };
        let span = |start, len| Span {
            origin: Origin::InputOf(self.role.rank),
            start,
            len,
        };
        let end = input_end.max(output + self.role.output_len * size);
        [
            (input, span(0, self.role.input_len)),
            (end, span(self.role.input_len + 1, GUARD)),
        ]
    }
}

fn bytes_of(address: usize, span: Span, case: &Case) -> Range<usize> {
    address..address + span.len * case.format.size()
}
