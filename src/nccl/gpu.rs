//! Asks the CUDA driver what memory a pointer points to.

use ringfold::Memory;
use ringfold::cuda::{self, Location, Stream};

use crate::nccl::abi::RawStream;
use crate::nccl::status::{Failure, Outcome};

pub fn stream(raw: RawStream) -> Stream {
    // SAFETY: NCCL's contract: the stream is on the communicator's device, and lives until the call or its
    // group has returned.
    unsafe { Stream::from_raw(raw as usize) }
}

/// The address and the memory to give the library for a buffer, as the driver tells them.
///
/// Pinned memory counts as the GPU's, because a copy to it may still be waiting on the stream.
pub fn locate(device: Option<usize>, address: usize, raw: RawStream) -> Outcome<(usize, Memory)> {
    match (cuda::locate(address), device) {
        (Location::Pageable, Some(_)) if matches!(stream(raw).capture(), Ok(Some(_))) => {
            Err(Failure::usage(
                "a graph cannot capture a call on pageable memory; pin it, or use the GPU's",
            ))
        }
        (Location::Pageable, _) => Ok((address, Memory::Host)),
        (Location::Pinned, Some(device)) => {
            Ok((cuda::mapped_address(device, address)?, Memory::Device))
        }
        (_, Some(_)) => Ok((address, Memory::Device)),
        (_, None) => Err(Failure::usage(
            "the memory is CUDA's, but the communicator has no GPU, as the driver was not loaded when it was \
             made; call cudaSetDevice before that",
        )),
    }
}

/// Whether an empty buffer is in pageable memory. It may start just past the end of an allocation, so the byte
/// before it counts too.
pub fn is_empty_buffer_pageable(address: usize) -> bool {
    let is_pageable = |address| matches!(cuda::locate(address), Location::Pageable);
    address != 0 && is_pageable(address) && is_pageable(address - 1)
}

/// The address at which a communicator's GPU reads a scalar.
pub fn scalar_address(device: Option<usize>, address: usize) -> Outcome<u64> {
    match locate(device, address, std::ptr::null_mut())? {
        (address, Memory::Device) => Ok(address as u64),
        _ => Err(Failure::argument(
            "the scalar is in pageable host memory; pass ncclScalarHostImmediate",
        )),
    }
}
