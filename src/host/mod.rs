//! The host executor: runs the plans of collectives on ordinary memory, on the caller's thread.
//!
//! `drive` polls runs, a `run` walks through its plan, and a `step` moves one tile over the `links`.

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
    links: Links,
    workspace: Workspace,
    /// Started by the first run that could use it.
    thread_pool: OnceCell<Option<Arc<ThreadPool>>>,
}

impl Executor {
    pub fn new(world: Arc<World>, topology: &Topology) -> Self {
        Self::with(Arc::clone(world.waker()), world, Tiles::of(topology))
    }

    /// An executor for another thread. It can run nothing until it is given the links by `swap_links`.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self::with(
            self.world.new_waker()?,
            Arc::clone(&self.world),
            self.tiles,
        ))
    }

    fn with(waker: Arc<Waker>, world: Arc<World>, tiles: Tiles) -> Self {
        thread_pool::limit_to(world.occupancy().cores());
        Self {
            waker,
            interrupt: None,
            ranks_per_core: world.occupancy().crowd() as u32,
            links: Links::new(world.size(), tiles.slot_bytes),
            world,
            tiles,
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

    /// Starts helper threads whether or not there are cores for them. The result counts how often they were used.
    #[cfg(test)]
    pub fn start_helpers(&mut self, helpers: usize) -> impl Fn() -> usize + use<> {
        let thread_pool = Arc::new(ThreadPool::of(helpers).unwrap());
        self.thread_pool = Some(Arc::clone(&thread_pool)).into();
        move || thread_pool.calls.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Trades links with a sibling.
    pub fn swap_links(&mut self, other: &mut Self) {
        if !Arc::ptr_eq(&self.world, &other.world) {
            // Started work has replaced the communicator that it was given.
            return self.world.abort();
        }
        std::mem::swap(&mut self.links, &mut other.links);
    }

    /// Aborts the world if the caller wants a long wait to end.
    pub fn heed_interrupt(&mut self) {
        if self.interrupt.as_mut().is_some_and(|is_wanted| is_wanted()) {
            self.world.abort();
        }
    }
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
