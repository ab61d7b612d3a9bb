//! Calls on a GPU: cudarc's slices and views as buffers, and the stream that a call is ordered on.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DeviceRepr, ValidAsZeroBits};

use super::buffer::sealed::{Internal, Sealed};
use super::buffer::{Buffer, BufferMut};
use super::communicator::Communicator;
use super::composite::announced::Resizable;
use crate::cuda::{KeepContext, Owner, Stream};
use crate::runtime::buffers::View;
use crate::runtime::operation::Operation;
use crate::types::call::Memory;
use crate::types::cause::CudaErrorKind;
use crate::types::element::Element;
use crate::types::error::{Error, Result};

macro_rules! device_buffers {
    ($($type:ty $(: $mutable:ident)?,)*) => {$(
        impl<T: Element> Sealed for $type {}

        impl<T: Element> Buffer for $type {
            type Element = T;

            fn view(&self, _: Internal) -> View<'_> {
                view::<T>(self.len(), Owner::reading(self))
            }
        }

        $(impl<T: Element> $mutable for $type {
            fn view_mut(&mut self, _: Internal) -> View<'_> {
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

impl Communicator {
    /// Orders later calls on device buffers on `stream`, unless an operation [names](Operation::on) its own.
    ///
    /// Without it, a call is ordered on the stream that its cudarc buffer was made on (the output, if there
    /// are two), or else on [`Stream::NULL`]. Calls run in the order in which they were made, whatever
    /// their streams.
    pub fn set_stream(&mut self, stream: impl Into<Stream>) {
        self.runtime.gpu.stream = Some(stream.into());
    }

    /// What carries device buffers between this rank and `peer`, or `None` without a GPU or for this rank.
    ///
    /// | Word | Meaning |
    /// |---|---|
    /// | `direct` | All ranks are in this process, and use each other's buffers where they lie. |
    /// | `p2p` | Queues in the receiver's GPU. |
    /// | `pinned` | Queues in pinned host memory that both ranks map. |
    /// | `tcp` | Queues in pinned host memory at each end, and a socket. |
    pub fn device_link(&self, peer: usize) -> Option<&'static str> {
        self.runtime.gpu.link_name(peer)
    }

    /// Undoes [`set_stream`](Self::set_stream).
    pub fn clear_stream(&mut self) {
        self.runtime.gpu.stream = None;
    }
}

impl Operation<'_> {
    /// Orders it on `stream`, if its buffers are on a GPU. A group with several streams waits for all of
    /// them, and all of them wait for it.
    pub fn on(self, stream: impl Into<Stream>) -> Self {
        Self {
            stream: Some(stream.into()),
            ..self
        }
    }
}
