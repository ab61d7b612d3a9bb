//! The state of one rank's host executor.

use std::cell::OnceCell;
use std::sync::Arc;

use super::links::Links;
use super::workspace::Workspace;
use crate::control::World;
use crate::os::Waker;
use crate::plan::{TileSizes, Topology};
use crate::transport::thread_pool::{self, ThreadPool};
use crate::types::error::Result;

/// What one rank keeps from call to call.
pub(crate) struct Executor {
    pub(super) world: Arc<World>,
    /// Wakes the thread that drives this executor.
    pub(super) waker: Arc<Waker>,
    /// The executor calls this during a long wait, and aborts the world if it returns true.
    pub interrupt: Option<Box<dyn FnMut() -> bool + Send>>,
    /// How many ranks take turns on each core of this machine.
    pub(super) ranks_per_core: u32,
    pub(super) tile_sizes: TileSizes,
    pub(super) links: Links,
    pub(super) workspace: Workspace,
    /// Started by the first run that could use it.
    pub(super) thread_pool: OnceCell<Option<Arc<ThreadPool>>>,
}

impl Executor {
    pub fn new(world: Arc<World>, topology: &Topology) -> Self {
        Self::with(Arc::clone(world.waker()), world, TileSizes::of(topology))
    }

    /// An executor for another thread. It can run nothing until it is given the links by `swap_links`.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self::with(
            self.world.new_waker()?,
            Arc::clone(&self.world),
            self.tile_sizes,
        ))
    }

    fn with(waker: Arc<Waker>, world: Arc<World>, tile_sizes: TileSizes) -> Self {
        thread_pool::limit_to(world.occupancy().cores());
        Self {
            waker,
            interrupt: None,
            ranks_per_core: world.occupancy().ranks_per_core() as u32,
            links: Links::new(world.size(), tile_sizes.slot_bytes),
            world,
            tile_sizes,
            workspace: Workspace::default(),
            thread_pool: OnceCell::new(),
        }
    }

    #[inline(always)]
    pub(super) fn is_oversubscribed(&self) -> bool {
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
    pub fn check_interrupt(&mut self) {
        if self.interrupt.as_mut().is_some_and(|is_wanted| is_wanted()) {
            self.world.abort();
        }
    }
}
