//! The public API.

mod announced;
pub(crate) mod buffer;
mod composite;
#[cfg_attr(not(feature = "cuda"), path = "no_device.rs")]
mod device;
mod group;
mod inspect;
mod joining;
mod list;
pub(crate) mod operation;
pub mod raw;
mod regroup;
mod single;
mod start;
mod values;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use crate::runtime::pending::Pending;
pub use announced::Resizable;
pub use buffer::{Buffer, BufferMut, Buffers, IntoBuffers, View};
pub use joining::Joining;
pub use operation::Operation;
pub use values::Value;

use crate::control::{Config, Launch, Meeting, Member, World};
use crate::host;
use crate::runtime::background::Background;
use crate::runtime::call_cache::CallCache;
use crate::runtime::planner::Planner;
use crate::types::error::{Error, Result};
use device::{Gpu, GpuMonitor};

/// One rank's membership of a group of ranks that make the same calls in the same order.
///
/// Every call takes its buffers as one argument: `&mut buffer` in place, or `(&input, &mut output)`; see
/// [`IntoBuffers`]. Dropping a communicator waits for work that has been [started](Self::start) and
/// leaves the group. What it has sent is still delivered.
pub struct Communicator {
    recent: CallCache,
    planner: Planner,
    pub(crate) host: host::Executor,
    gpu: Gpu,
    world: Arc<World>,
    background: Background,
    bucket: list::Bucket,
}

impl Communicator {
    /// Joins the ranks that a launcher started: `ringfold run`, torchrun, mpirun or srun. With no launcher
    /// the program runs unchanged as the only rank. Settings come from [`Config::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::from_launcher(&Config::from_env()?)
    }

    /// [`from_env`](Self::from_env) with settings of your own.
    pub fn from_launcher(config: &Config) -> Result<Self> {
        match Launch::from_env()? {
            Some(launch) => Self::join(launch.meeting, launch.rank, launch.size, config),
            None => Self::new(World::solo(config)?),
        }
    }

    /// Joins as `rank` of `size` ranks that meet through a [`UniqueId`](crate::UniqueId) or at a
    /// `"host:port"`, where rank 0 listens. Returns once all have come.
    pub fn join(
        meeting: impl Into<Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
    ) -> Result<Self> {
        Self::join_or_cancel(meeting, rank, size, config, &AtomicBool::new(false))
    }

    /// [`join`](Self::join), which gives up soon after another thread sets `cancel`.
    pub fn join_or_cancel(
        meeting: impl Into<Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        Self::new(World::join(meeting.into(), rank, size, config, cancel)?)
    }

    fn new(world: World) -> Result<Self> {
        let (planner, world) = (Planner::new(&world), Arc::new(world));
        let gpu = Gpu::new(&world).map_err(Error::while_joining)?;
        let host = host::Executor::new(Arc::clone(&world), planner.topology());
        Ok(Self {
            recent: CallCache::new(),
            planner,
            host,
            gpu,
            world,
            background: Background::default(),
            bucket: list::Bucket::default(),
        })
    }

    /// What started work makes its calls on: the same rank, with the host executor of another thread.
    pub(crate) fn twin(host: host::Executor) -> Self {
        let (world, background) = (Arc::clone(host.world()), Background::of_twin());
        Self {
            recent: CallCache::new(),
            planner: Planner::new(&world),
            host,
            gpu: Gpu::of_twin(),
            world,
            background,
            bucket: list::Bucket::default(),
        }
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// Whether there is any other rank.
    pub fn is_distributed(&self) -> bool {
        self.size() > 1
    }

    /// All ranks, in order, with their hosts and devices.
    pub fn members(&self) -> &[Member] {
        self.world.members()
    }

    /// The name of this rank's host.
    pub fn host_name(&self) -> &str {
        &self.members()[self.rank()].host_name
    }

    /// The ordinal of this rank's GPU, if it joined with one.
    pub fn device(&self) -> Option<usize> {
        self.config().device
    }

    /// The settings that it joined with.
    pub fn config(&self) -> &Config {
        self.world.config()
    }

    /// Waits for all work that has been started, and returns the error that ended the communicator, if
    /// one has. Results on a GPU are good only once this has succeeded.
    pub fn synchronize(&mut self) -> Result<()> {
        self.world.check_process()?;
        self.background.finish(&mut self.host)?;
        self.gpu.synchronize(|| self.host.heed_interrupt())?;
        self.world.check()
    }

    /// Lets a call that is blocked be interrupted, as by Ctrl-C in an interpreter. The blocked thread
    /// calls `is_wanted` about ten times a second, and `true` [aborts](Monitor::abort) the communicator.
    pub fn interrupt_when(&mut self, is_wanted: impl FnMut() -> bool + Send + 'static) {
        self.host.interrupt = Some(Box::new(is_wanted));
    }

    /// A handle with which another thread can watch or abort the communicator.
    pub fn monitor(&self) -> Monitor {
        Monitor {
            world: Arc::clone(&self.world),
            gpu: self.gpu.monitor(),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.background.is_of_twin() {
            return; // The communicator that it stands for may still have work on its GPU to deliver.
        }
        self.background.stop(&self.world);
        self.gpu.close(&self.world);
        self.world.leave();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

/// Watches or aborts a [`Communicator`] from any thread, even while a call is in progress.
#[derive(Clone)]
pub struct Monitor {
    world: Arc<World>,
    gpu: GpuMonitor,
}

impl Monitor {
    /// The error that has ended the communicator, if one has. It takes no lock while there is none.
    pub fn check(&self) -> Result<()> {
        self.gpu.check()?;
        self.world.check()
    }

    /// Ends the communicator on every rank. Pending and later calls return [`Error::Aborted`](crate::Error::Aborted).
    /// Healthy work that is queued on a GPU is first given half a second to finish.
    pub fn abort(&self) {
        self.gpu.linger();
        self.world.abort();
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor")
            .field("rank", &self.world.rank())
            .finish_non_exhaustive()
    }
}
