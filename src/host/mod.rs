//! The host executor: runs plans on ordinary memory, on the caller's thread.

mod drive;
mod links;
pub(crate) mod reduce;
mod run;
mod step;
mod thread_pool;

use std::cell::OnceCell;
use std::sync::Arc;

pub(crate) use drive::{NAP, Task, drive};
pub(crate) use run::Run;

use crate::control::World;
use crate::os::Waker;
pub(crate) use crate::plan::Tiles;
use crate::plan::Topology;
use crate::plan::job::{Job, OrderingQueue};
use crate::types::error::Result;
use links::Links;
use reduce::Operand;
use thread_pool::ThreadPool;

/// What one rank keeps from call to call.
pub(crate) struct Executor {
    world: Arc<World>,
    /// Wakes the thread that drives this executor.
    waker: Arc<Waker>,
    /// Asked during a long wait whether to abort.
    pub interrupt: Option<Box<dyn FnMut() -> bool + Send>>,
    /// How many ranks take turns on each core of this machine.
    ranks_per_core: u32,
    tiles: Tiles,
    /// The links of collectives, and those of sends and receives.
    channels: [Links; 2],
    /// How many sends to, and receives from, each peer have begun.
    sends: Box<[u64]>,
    receives: Box<[u64]>,
    workspace: Workspace,
    /// Started by the first run that could use it.
    thread_pool: OnceCell<Option<Arc<ThreadPool>>>,
}

impl Executor {
    pub fn new(world: Arc<World>, topology: &Topology) -> Self {
        Self::with(Arc::clone(world.waker()), world, Tiles::of(topology))
    }

    /// An executor for another thread. It can run only what uses a channel that is swapped into it.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self::with(
            self.world.new_waker()?,
            Arc::clone(&self.world),
            self.tiles,
        ))
    }

    fn with(waker: Arc<Waker>, world: Arc<World>, tiles: Tiles) -> Self {
        let ranks = world.size();
        thread_pool::limit_to(world.occupancy().cores());
        Self {
            waker,
            interrupt: None,
            ranks_per_core: world.occupancy().crowd() as u32,
            world,
            tiles,
            channels: [0, 1].map(|channel| Links::new(channel, ranks, tiles.slot_bytes)),
            sends: vec![0; ranks].into(),
            receives: vec![0; ranks].into(),
            workspace: Workspace::default(),
            thread_pool: OnceCell::new(),
        }
    }

    #[inline(always)]
    fn is_oversubscribed(&self) -> bool {
        self.ranks_per_core > 1
    }

    pub fn world(&self) -> &Arc<World> {
        &self.world
    }

    pub fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }

    /// Takes on helpers whether or not there are cores for them. The result says how often they were called on.
    #[cfg(test)]
    pub fn hire(&mut self, helpers: usize) -> impl Fn() -> usize + use<> {
        let thread_pool = Arc::new(ThreadPool::of(helpers).unwrap());
        self.thread_pool = Some(Arc::clone(&thread_pool)).into();
        move || thread_pool.calls.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Trades a channel with a sibling.
    pub fn swap_channel(&mut self, other: &mut Self, channel: Channel) {
        if !Arc::ptr_eq(&self.world, &other.world) {
            return self.world.abort(); // Started work has replaced the communicator that it was lent.
        }
        std::mem::swap(
            &mut self.channels[channel as usize],
            &mut other.channels[channel as usize],
        );
        if channel == Channel::Transfers {
            std::mem::swap(&mut self.sends, &mut other.sends);
            std::mem::swap(&mut self.receives, &mut other.receives);
        }
    }

    /// Aborts the world if the caller wants a long wait to end.
    pub fn heed_interrupt(&mut self) {
        if self.interrupt.as_mut().is_some_and(|is_wanted| is_wanted()) {
            self.world.abort();
        }
    }

    /// The sequence number that a job's messages carry.
    #[inline]
    fn number(&mut self, job: &Job) -> u64 {
        let counter = match job.ordering_queue {
            OrderingQueue::Send(peer) => &mut self.sends[peer],
            OrderingQueue::Receive(peer) => &mut self.receives[peer],
            OrderingQueue::Collective | OrderingQueue::Local => return job.sequence,
        };
        *counter += 1;
        *counter - 1
    }
}

/// A set of links, one to each peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Channel {
    Collectives,
    /// Sends and receives.
    Transfers,
}

#[inline]
fn channel(ordering_queue: OrderingQueue) -> usize {
    (if ordering_queue == OrderingQueue::Collective {
        Channel::Collectives
    } else {
        Channel::Transfers
    }) as usize
}

/// Memory that steps work in, kept so that a call allocates nothing.
#[derive(Default)]
struct Workspace {
    operands: Vec<Operand>,
    targets: Vec<*mut u8>,
    /// Its spare capacity is one tile to stage messages for sockets in, and then a plan's scratch tiles.
    tiles: Vec<CacheLine>,
}

// SAFETY: the pointers are written and used within one step, and mean nothing between steps.
unsafe impl Send for Workspace {}

#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl Workspace {
    /// Makes room for `bytes` of tiles. The memory is not touched until a step writes it.
    #[inline]
    fn reserve(&mut self, bytes: usize) {
        self.tiles
            .reserve_exact(bytes.div_ceil(size_of::<CacheLine>()));
    }
}
