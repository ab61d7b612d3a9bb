//! Stream memory operations: a stream waits for a word in pinned memory, or writes one.

use sys::CUstreamBatchMemOpType::{
    CU_STREAM_MEM_OP_WAIT_VALUE_32, CU_STREAM_MEM_OP_WRITE_VALUE_32,
};

use super::api::{call, sys};
use super::stream::Stream;
use crate::types::error::Result;

/// cuda.h asks for fewer than 256 operations in a batch.
const BATCH: usize = 255;

/// Waits and writes that are about to be enqueued together, in order.
#[derive(Default)]
pub(crate) struct MemoryOperations(Vec<sys::CUstreamBatchMemOpParams>);

impl MemoryOperations {
    /// Waits until the word at the GPU's `address` has any of `bits`.
    pub fn wait(&mut self, address: u64, bits: u32) {
        let mut operation = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
        operation.waitValue.address = address;
        operation.waitValue.__bindgen_anon_1.value = bits;
        operation.waitValue.flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as u32;
        self.0.push(operation);
    }

    /// Writes the word, once the whole system can see what the stream wrote before.
    pub fn write(&mut self, address: u64, value: u32) {
        let mut operation = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
        operation.writeValue.address = address;
        operation.writeValue.__bindgen_anon_1.value = value;
        self.0.push(operation);
    }

    /// # Safety
    /// The words stay pinned until the stream has passed them.
    pub unsafe fn enqueue(mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the count is that of the batch.
        self.0.chunks_mut(BATCH).try_for_each(|batch| unsafe {
            call!(cuStreamBatchMemOp_v2(
                stream.raw(),
                batch.len() as u32,
                batch.as_mut_ptr(),
                0
            ))
        })
    }
}
