//! Which device a communicator gets, and where a pointer points.

use ringfold::{Memory, Operation};

use crate::abi::RawStream;
use crate::handle::Handle;
use crate::status::{Code, Failure, Outcome};

fn no_gpu() -> Failure {
    Failure::new(Code::UnhandledCudaError, "this build takes host memory only")
}

pub fn current_device() -> Outcome<Option<usize>> {
    Ok(None)
}

pub fn device_count() -> Outcome<usize> {
    Err(no_gpu())
}

#[inline]
pub fn locate(_: &Handle, address: usize, _: bool, _: RawStream) -> Outcome<(usize, Memory)> {
    Ok((address, Memory::Host))
}

pub fn device_address(_: &Handle, _: usize) -> Outcome<u64> {
    Err(no_gpu())
}

#[inline]
pub fn on_stream(_: &Handle, operation: Operation<'static>, _: RawStream) -> Operation<'static> {
    operation
}
