//! What C programs leave unsaid: which GPU they mean, and how it reaches their pinned memory.

use super::api::{call, driver, sys};
use super::device::Device;
use super::query::{current_device, is_driver_loaded};
use crate::types::error::Result;

/// The GPU that CUDA's runtime API would use on this thread: that of the current context, or else the
/// first. It is `None` if the process has not loaded the driver, which this does not do, or has no GPU.
///
/// A program that uses the first GPU may well have no context yet: `torch.cuda.set_device(0)` makes none.
pub fn implied_device() -> Result<Option<usize>> {
    // SAFETY: it takes no pointer, and every driver has it.
    let has_no_gpu = || unsafe { sys::cuInit(0) } == sys::CUresult::CUDA_ERROR_NO_DEVICE;
    if !is_driver_loaded() || driver().is_err() && has_no_gpu() {
        return Ok(None);
    }
    Ok(Some(current_device()?.unwrap_or(0)))
}

/// The address at which a GPU reaches the pinned host memory at `address`.
pub fn mapped_address(device: usize, address: usize) -> Result<usize> {
    let mut mapped = 0_u64;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
    // SAFETY: this attribute is one device address. The memory is not read.
    let ask = || unsafe {
        call!(cuPointerGetAttribute(
            (&raw mut mapped).cast(),
            attribute,
            address as u64
        ))
    };
    Device::open(device)?.within(ask).map(|()| mapped as usize)
}
