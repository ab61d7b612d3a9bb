//! Lets an example keep its tensors on a GPU if there is one, and on the host if not. The communicator's
//! calls are the same for both.

use std::ops::Range;
use std::sync::Arc;

use ringfold::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaViewMut, DeviceRepr, ValidAsZeroBits,
};
use ringfold::{BufferMut, Communicator, Config, Element, Launch, Resizable};

use super::Outcome;

pub trait Number: Element + DeviceRepr + ValidAsZeroBits {}

impl<T: Element + DeviceRepr + ValidAsZeroBits> Number for T {}

/// Somewhere to keep tensors.
pub trait Memory {
    type Tensor<T: Number>: Resizable<Element = T>;
    type Window<'a, T: Number>: BufferMut<Element = T>;

    fn store<T: Number>(&self, values: &[T]) -> Outcome<Self::Tensor<T>>;

    /// Reads a result, once `synchronize` has said that it is good.
    fn fetch<T: Number>(
        &self,
        comm: &mut Communicator,
        tensor: &Self::Tensor<T>,
    ) -> Outcome<Vec<T>>;

    fn window<T: Number>(
        tensor: &mut Self::Tensor<T>,
        elements: Range<usize>,
    ) -> Self::Window<'_, T>;
}

pub struct Host;

impl Memory for Host {
    type Tensor<T: Number> = Vec<T>;
    type Window<'a, T: Number> = &'a mut [T];

    fn store<T: Number>(&self, values: &[T]) -> Outcome<Vec<T>> {
        Ok(values.to_vec())
    }

    fn fetch<T: Number>(&self, comm: &mut Communicator, tensor: &Vec<T>) -> Outcome<Vec<T>> {
        comm.synchronize()?;
        Ok(tensor.clone())
    }

    fn window<T: Number>(tensor: &mut Vec<T>, elements: Range<usize>) -> &mut [T] {
        &mut tensor[elements]
    }
}

/// A stream of our own. Calls on the slices that it allocates are ordered on it.
pub struct Gpu(Arc<CudaStream>);

impl Memory for Gpu {
    type Tensor<T: Number> = CudaSlice<T>;
    type Window<'a, T: Number> = CudaViewMut<'a, T>;

    fn store<T: Number>(&self, values: &[T]) -> Outcome<CudaSlice<T>> {
        Ok(self.0.clone_htod(values)?)
    }

    fn fetch<T: Number>(&self, comm: &mut Communicator, tensor: &CudaSlice<T>) -> Outcome<Vec<T>> {
        comm.synchronize()?;
        Ok(self.0.clone_dtoh(tensor)?)
    }

    fn window<T: Number>(tensor: &mut CudaSlice<T>, elements: Range<usize>) -> CudaViewMut<'_, T> {
        tensor.slice_mut(elements)
    }
}

/// This rank's settings, and its GPU if the host has any. Ranks share GPUs if they outnumber them.
pub fn choose(launch: &Launch) -> Outcome<(Config, Option<Gpu>)> {
    let mut config = Config::from_env()?;
    config.device = launch
        .local_rank
        .checked_rem(ringfold::cuda::device_count().unwrap_or(0));
    let stream = config
        .device
        .map(|ordinal| CudaContext::new(ordinal)?.new_stream())
        .transpose()?;
    match &stream {
        Some(stream) if launch.rank == 0 => {
            println!("tensors are on the GPU: {}", stream.context().name()?)
        }
        None if launch.rank == 0 => println!("there is no GPU, so tensors are on the host"),
        _ => {}
    }
    Ok((config, stream.map(Gpu)))
}
