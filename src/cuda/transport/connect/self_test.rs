//! Finds out, once for each GPU, in which ways its work can wait for a peer.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT;

use crate::cuda::driver::api::{lock, sys};
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::Pinned;
use crate::cuda::driver::stream::Stream;
use crate::cuda::driver::stream_waits::MemoryOperations;
use crate::cuda::jit::utilities::Utilities;
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

/// Limits are counted in ticks, and not read from a clock, so that a process that was stopped misjudges nothing.
const TICK: Duration = Duration::from_micros(500);
/// About a second, which is less than a display watchdog allows a kernel.
const TICKS: usize = 1600;
/// How long a stream gets to notice that it has been released.
const STREAM_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub(crate) struct Abilities {
    /// A launch returns before its kernel has run, the kernel sees the host's stores, and no watchdog kills it.
    pub can_spin: bool,
    /// The same holds for a stream's wait, and it can wait on shared memory.
    pub has_stream_waits: bool,
    /// Shared memory can be pinned.
    pub can_register: bool,
    /// The driver may not start work until it is asked about it, as on Windows.
    pub holds_work_back: bool,
}

pub(crate) fn abilities(device: &Arc<Device>, utilities: &Utilities) -> Result<Abilities> {
    static KNOWN: Mutex<BTreeMap<usize, Abilities>> = Mutex::new(BTreeMap::new());
    let mut known = lock(&KNOWN);
    if let Some(&abilities) = known.get(&device.ordinal) {
        return Ok(abilities);
    }
    let kernel =
        device.within(|| Stream::temporary(|stream| test_kernel(device, utilities, stream)))?;
    let can_register = Pinned::try_segment(device, 4096).is_some();
    let abilities = Abilities {
        can_spin: kernel.is_asynchronous
            && kernel.saw_the_host
            && device.attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? == 0,
        has_stream_waits: kernel.is_asynchronous
            && can_register
            && device.within(|| Stream::temporary(|stream| test_stream_wait(device, stream)))?,
        can_register,
        holds_work_back: cfg!(windows) || !kernel.started_unasked,
    };
    Ok(*known.entry(device.ordinal).or_insert(abilities))
}

/// Runs `enqueue`, which enqueues work that waits for `word`, and then sets the word. If the driver blocks in
/// `enqueue`, as under `CUDA_LAUNCH_BLOCKING=1` or a sanitizer, another thread sets the word after a second.
fn then_release<T>(word: &AtomicU32, enqueue: impl FnOnce() -> Result<T>) -> Result<T> {
    std::thread::scope(|scope| {
        let (_alive, ended) = mpsc::channel::<()>();
        let release = move || {
            let _ = (0..TICKS).all(|_| ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout));
            word.store(1, Release);
        };
        std::thread::Builder::new()
            .spawn_scoped(scope, release)
            .map_err(Error::system("start a thread"))?;
        enqueue()
    })
}

struct KernelTest {
    is_asynchronous: bool,
    started_unasked: bool,
    saw_the_host: bool,
}

fn test_kernel(device: &Arc<Device>, utilities: &Utilities, stream: &Stream) -> Result<KernelTest> {
    let page = Pinned::new(device, 12)?;
    let is_set = |word: usize| page.word(4 * word).load(Acquire) != 0;
    let (is_asynchronous, started_unasked) = then_release(page.word(0), || {
        // SAFETY: the page is freed only after the stream has been waited for. A free would wait, too.
        unsafe { utilities.self_test(stream, page.address) }?;
        let is_asynchronous = !is_set(0);
        let has_started = |_| {
            std::thread::sleep(TICK);
            is_set(1)
        };
        Ok((is_asynchronous, (0..TICKS).any(has_started)))
    })?;
    stream.wait()?;
    Ok(KernelTest {
        is_asynchronous,
        started_unasked,
        saw_the_host: is_set(2),
    })
}

/// Whether a stream stops at a wait, goes on after the host's store, and writes what the host can read.
fn test_stream_wait(device: &Arc<Device>, stream: &Stream) -> Result<bool> {
    let page = Pinned::new(device, 128)?;
    let proof = page.word(64);
    let has_waited = then_release(page.word(0), || {
        let mut operations = MemoryOperations::default();
        operations.wait(page.address, 1);
        operations.write(page.address + 64, 1);
        // SAFETY: the page is freed only after the stream has become idle, and is leaked otherwise.
        let enqueued = unsafe { operations.enqueue(stream) };
        std::thread::sleep(TICK);
        Ok(enqueued.is_ok() && proof.load(Acquire) == 0)
    })?;
    let mut backoff = Backoff::polling();
    while !stream.is_idle()? {
        if backoff.since().elapsed() > STREAM_LIMIT {
            std::mem::forget(page);
            return Ok(false);
        }
        backoff.pause();
    }
    Ok(has_waited && proof.load(Acquire) == 1)
}
