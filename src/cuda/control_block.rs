//! The host's side of the control block: pinned words through which threads follow and stop a rank's
//! kernels without calling CUDA.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::driver::api::lock;
use super::driver::device::{Device, Event};
use super::driver::memory::Pinned;
use super::layout::{ABORT, ControlBlock as Record};
use crate::transport::backoff::Backoff;
use crate::types::error::Result;

/// The word in which a stream notes which round it waits for, on a cache line after the kernels' record.
const ROUND_OFFSET: usize = size_of::<Record>().next_multiple_of(128);

/// The control blocks of all communicators in this process.
static ALL: Mutex<Vec<Weak<ControlBlock>>> = Mutex::new(Vec::new());

pub(crate) struct ControlBlock {
    memory: Pinned,
    /// The ordinal of the rank's GPU.
    ordinal: usize,
    /// The latest launch that uses queues: its number in the high half, and its blocks in the low half.
    latest_launch: AtomicU64,
    /// The event that is recorded after the rank's latest call or replay. Graphs wait for it and record it too.
    pub last: Arc<Event>,
    /// Whether the rank enqueues work that waits for calls which its peers have yet to make.
    enqueues_waits: AtomicBool,
    /// The captured graphs that still exist. Each can be launched at any time.
    graphs: AtomicUsize,
    is_closed: AtomicBool,
}

impl ControlBlock {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let block = Arc::new(Self {
            memory: Pinned::new(device, ROUND_OFFSET + 4)?,
            ordinal: device.ordinal,
            latest_launch: AtomicU64::new(0),
            last: Arc::new(Event::new(device)?),
            enqueues_waits: AtomicBool::new(false),
            graphs: AtomicUsize::new(0),
            is_closed: AtomicBool::new(false),
        });
        let mut all = lock(&ALL);
        all.retain(|block| block.strong_count() > 0);
        all.push(Arc::downgrade(&block));
        Ok(block)
    }

    /// Those of the communicators of this process that have not been dropped.
    fn all_open() -> Vec<Arc<Self>> {
        let mut all = Vec::from_iter(lock(&ALL).iter().filter_map(Weak::upgrade));
        all.retain(|block| !block.is_closed());
        all
    }

    /// Whether any communicator of this process has work pending.
    fn any_is_pending() -> bool {
        Self::all_open().iter().any(|block| block.is_pending())
    }

    /// Whether work of this process on a GPU may be waiting for a call that a peer has yet to make.
    pub fn any_awaits_a_peer(ordinal: usize) -> bool {
        let awaits =
            |block: &Self| block.enqueues_waits() && block.is_running() || block.is_replaying();
        Self::all_open()
            .iter()
            .any(|block| block.ordinal == ordinal && awaits(block))
    }

    /// Those of the other communicators of this process on the same GPU.
    pub fn others_on_this_gpu(&self) -> Vec<Arc<Self>> {
        let mut others = Self::all_open();
        others.retain(|block| block.ordinal == self.ordinal && !std::ptr::eq(&**block, self));
        others
    }

    /// The GPU's address of the kernels' record.
    pub fn address(&self) -> u64 {
        self.memory.address
    }

    fn commands(&self) -> &AtomicU32 {
        self.memory.word(offset_of!(Record, commands))
    }

    /// Makes every block give up that is stalled, or stalls later.
    pub fn abort(&self) {
        self.commands().fetch_or(ABORT as u32, AcqRel);
    }

    pub fn is_aborted(&self) -> bool {
        self.commands().load(Acquire) & ABORT as u32 != 0
    }

    /// Asks stalled blocks to poll again. The bits of `commands` above `ABORT` count these requests. A report whose
    /// `commands` is at least the returned value comes from a poll after this request.
    pub fn request_poll(&self) -> u32 {
        self.commands().fetch_add(2, AcqRel) + 2
    }

    /// Whether a block has given up, so that outputs were left unwritten.
    pub fn has_failed(&self) -> bool {
        self.memory.word(offset_of!(Record, failed)).load(Acquire) != 0
    }

    /// Notes a launch that is about to be enqueued, and returns its number, which is never 0.
    pub fn number_launch(&self, blocks: usize) -> u32 {
        let previous = (self.latest_launch.load(Acquire) >> 32) as u32;
        let number = previous.checked_add(1).unwrap_or(1);
        self.latest_launch
            .store(u64::from(number) << 32 | blocks as u64, Release);
        number
    }

    /// Whether the latest launch with a number has yet to finish. Launches run in order.
    pub fn is_running(&self) -> bool {
        let latest = self.latest_launch.load(Acquire);
        let finished = |block: u32| {
            self.memory
                .word(offset_of!(Record, finished) + 4 * block as usize)
        };
        (0..latest as u32).any(|block| finished(block).load(Acquire) != (latest >> 32) as u32)
    }

    /// Whether a graph may have been launched and not have finished. Only the driver knows, so it is asked.
    fn is_replaying(&self) -> bool {
        self.has_graphs() && self.last.is_reached() == Ok(false)
    }

    /// Whether a launch or a replay has yet to finish. It may call CUDA.
    pub fn is_pending(&self) -> bool {
        self.is_running() || self.is_replaying()
    }

    pub fn enqueues_waits(&self) -> bool {
        self.enqueues_waits.load(Acquire)
    }

    pub fn set_enqueues_waits(&self, enqueues_waits: bool) {
        self.enqueues_waits.store(enqueues_waits, Release);
    }

    /// The word in which a stream notes which round it waits for.
    pub fn round(&self) -> &AtomicU32 {
        self.memory.word(ROUND_OFFSET)
    }

    pub fn round_address(&self) -> u64 {
        self.memory.address + ROUND_OFFSET as u64
    }

    pub fn add_graph(&self) {
        self.graphs.fetch_add(1, AcqRel);
    }

    pub fn remove_graph(&self) {
        self.graphs.fetch_sub(1, AcqRel);
    }

    pub fn has_graphs(&self) -> bool {
        self.graphs.load(Acquire) > 0
    }

    /// Tells the rank's threads that the communicator is gone.
    pub fn close(&self) {
        self.is_closed.store(true, Release);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }
}

/// Drops `memory` now, unless a kernel of this process may be waiting for a peer. A free waits for all of the
/// context's work, and that peer may need this thread's next call, so a new thread then drops it later.
pub(crate) fn free_when_idle(memory: impl Send + 'static) {
    if !ControlBlock::any_is_pending() {
        return;
    }
    let free_later = move || {
        let mut backoff = Backoff::polling();
        while ControlBlock::any_is_pending() {
            backoff.pause();
        }
        drop(memory);
    };
    let _ = std::thread::Builder::new()
        .name("ringfold-free".into())
        .spawn(free_later);
}

/// Says whether `is_over` became true within `limit`.
pub(crate) fn wait_until(limit: Duration, is_over: impl Fn() -> bool) -> bool {
    let mut backoff = Backoff::polling();
    while !is_over() {
        if backoff.since().elapsed() >= limit {
            return false;
        }
        backoff.pause();
    }
    true
}
