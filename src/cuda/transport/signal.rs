//! Flags in pinned memory: waiting for them and writing them from a stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use sys::CUstreamBatchMemOpType::{
    CU_STREAM_MEM_OP_WAIT_VALUE_32, CU_STREAM_MEM_OP_WRITE_VALUE_32,
};

use crate::cuda::driver::api::{call, sys};
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::{Pinned, Word};
use crate::cuda::driver::stream::Stream;
use crate::types::error::Result;

/// cuda.h asks for fewer than 256 operations in a batch.
const BATCH: usize = 255;
/// How long the self-test gives a stream to notice a store.
const SELF_TEST_LIMIT: Duration = Duration::from_secs(5);

/// Waits and writes that are about to be enqueued together, in order.
#[derive(Default)]
pub(crate) struct Signals(Vec<sys::CUstreamBatchMemOpParams>);

// SAFETY: the operations are plain numbers.
unsafe impl Send for Signals {}

impl Signals {
    /// Waits until the word has any of `bits`.
    pub fn wait(&mut self, word: Word, bits: u32) {
        let mut operation = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
        operation.waitValue.address = word.address;
        operation.waitValue.__bindgen_anon_1.value = bits;
        operation.waitValue.flags = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as u32;
        self.0.push(operation);
    }

    /// Writes the word, once the whole system can see what the stream wrote before.
    pub fn write(&mut self, word: Word, value: u32) {
        let mut operation = sys::CUstreamBatchMemOpParams { pad: [0; 6] };
        operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
        operation.writeValue.address = word.address;
        operation.writeValue.__bindgen_anon_1.value = value;
        self.0.push(operation);
    }

    /// # Safety
    /// The words stay pinned until the stream has passed them.
    pub unsafe fn enqueue(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the count is that of the batch.
        let outcome = self.0.chunks_mut(BATCH).try_for_each(|batch| unsafe {
            call!(cuStreamBatchMemOp_v2(
                stream.raw(),
                batch.len() as u32,
                batch.as_mut_ptr(),
                0
            ))
        });
        self.0.clear();
        outcome
    }
}

/// Whether a stream of this device holds at a wait, goes on after the host's store, and writes what the
/// host can read. It is tried once.
pub(crate) fn has_stream_waits(device: &Arc<Device>) -> Result<bool> {
    if let Some(&known) = device.has_stream_waits.get() {
        return Ok(known);
    }
    let page = Pinned::private(device, 4096)?;
    let (gate, proof) = (page.word(0), page.word(64));
    let mut is_stuck = false;
    let test = |stream: &Stream| {
        let mut signals = Signals::default();
        signals.wait(gate, 2);
        signals.write(proof, 1);
        // SAFETY: the page is freed only after the stream has become idle, and leaked otherwise.
        if unsafe { signals.enqueue(stream) }.is_err() {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_micros(500));
        let held = proof.host.load(Acquire) == 0;
        gate.host.store(3, Release);
        let start = Instant::now();
        while !is_stuck && !stream.is_idle()? {
            std::thread::sleep(Duration::from_micros(50));
            is_stuck = start.elapsed() > SELF_TEST_LIMIT;
        }
        Ok(held && proof.host.load(Acquire) == 1)
    };
    let passed = device.within(|| Stream::temporary(test))?;
    if is_stuck {
        std::mem::forget(page);
    }
    Ok(*device.has_stream_waits.get_or_init(|| passed))
}
