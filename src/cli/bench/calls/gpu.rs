//! A rank's GPU: a stream, one allocation, and graphs.

use std::ops::Range;
use std::sync::Arc;

use ringfold::cudarc::driver::sys::{self, CUstreamCaptureMode};
use ringfold::cudarc::driver::{
    CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr, DriverError,
};

use crate::cli::failure::{Failure, Result};
use ringfold::Communicator;

/// How many GPUs this process sees; at least one.
pub fn count() -> Result<usize> {
    match ringfold::cuda::device_count() {
        Ok(0) => Err(Failure::new("--memory cuda: the driver sees no GPU")),
        count => count.map_err(|error| Failure::new(format!("--memory cuda: {error}"))),
    }
}

pub struct Gpu {
    stream: Arc<CudaStream>,
    memory: CudaSlice<u8>,
}

impl Gpu {
    pub fn new(ordinal: usize, len: usize) -> Result<Self> {
        let context = CudaContext::new(ordinal)?;
        // SAFETY: the memory is used on this one stream only, so it needs no events to order it.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        // A plain allocation, as in nccl-tests: peers may not be able to reach a pool's.
        // SAFETY: the context is current, and the slice becomes the one owner of `len` new bytes.
        let memory = unsafe {
            ringfold::cudarc::driver::result::malloc_sync(len)
                .map(|at| stream.upgrade_device_ptr(at, len))
        };
        let memory = memory.map_err(Failure::doing(&format!(
            "allocate {len} bytes on GPU {ordinal}"
        )))?;
        Ok(Self { stream, memory })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.stream.context().name()?)
    }

    pub fn ordinal(&self) -> usize {
        self.stream.context().ordinal()
    }

    pub fn address(&self) -> usize {
        self.memory.device_ptr(&self.stream).0 as usize
    }

    /// The stream, as a `cudaStream_t`.
    pub fn raw_stream(&self) -> usize {
        self.stream.cu_stream() as usize
    }

    /// Orders the communicator's calls on the stream.
    pub fn attach(&self, comm: &mut Communicator) {
        comm.set_stream(&self.stream);
    }

    /// Makes it this thread's current device.
    pub fn bind(&self) -> Result<()> {
        Ok(self.stream.context().bind_to_thread()?)
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.stream.memcpy_htod(
            bytes,
            &mut self.memory.slice_mut(offset..offset + bytes.len()),
        )?;
        self.wait()
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let bytes = self.stream.clone_dtoh(&self.memory.slice(range))?;
        self.wait().map(|()| bytes)
    }

    pub fn wait(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    pub fn begin_capture(&self) -> Result<()> {
        Ok(self
            .stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?)
    }

    pub fn end_capture(&self) -> Result<Graph> {
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        Ok(Graph(self.stream.end_capture(flags)?))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // cudarc frees a slice in whatever context is current.
        _ = self.bind();
    }
}

/// The work that one stream captured.
pub struct Graph(Option<CudaGraph>);

impl Graph {
    pub fn launch(&self) -> Result<()> {
        Ok(self.0.iter().try_for_each(CudaGraph::launch)?)
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::new(format!("CUDA: {error}"))
    }
}
