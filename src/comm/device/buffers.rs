//! cudarc's slices and views as buffers of calls.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DeviceRepr, ValidAsZeroBits};

use crate::comm::buffer::sealed::{Pass, Sealed};
use crate::comm::{Buffer, BufferMut, Resizable, View};
use crate::cuda::{KeepContext, Owner};
use crate::types::call::Memory;
use crate::types::cause::CudaErrorKind;
use crate::types::element::Element;
use crate::types::error::{Error, Result};

macro_rules! device_buffers {
    ($($type:ty $(: $mutable:ident)?,)*) => {$(
        impl<T: Element> Sealed for $type {}

        impl<T: Element> Buffer for $type {
            type Element = T;

            fn view(&self, _: Pass) -> View<'_> {
                view::<T>(self.len(), Owner::reading(self))
            }
        }

        $(impl<T: Element> $mutable for $type {
            fn view_mut(&mut self, _: Pass) -> View<'_> {
                view::<T>(self.len(), Owner::writing(self))
            }
        })?
    )*};
}

device_buffers! {
    CudaSlice<T>: BufferMut,
    CudaViewMut<'_, T>: BufferMut,
    CudaView<'_, T>,
}

impl<T: Element + DeviceRepr + ValidAsZeroBits> Resizable for CudaSlice<T> {
    /// Replaces it with a new slice on the same stream, unless it has the length already.
    fn refit(&mut self, len: usize) -> Result<()> {
        let _restore = KeepContext::new();
        let refusal = |error: cudarc::driver::DriverError| {
            Error::cuda(
                CudaErrorKind::Driver,
                Some(error.0 as u32),
                format!(
                    "could not allocate {len} × {} on the GPU: {error}",
                    T::FORMAT
                ),
            )
        };
        if self.len() != len {
            // Zeros, because a call that fails leaves the slice unwritten.
            *self = self.stream().alloc_zeros(len).map_err(refusal)?;
        }
        Ok(())
    }
}

fn view<'a, T: Element>(len: usize, (address, owner): (usize, Owner)) -> View<'a> {
    let mut view = View::new(address, len, T::FORMAT, Memory::Device);
    view.owner = Some(owner);
    view
}
