//! The public API.

mod announced;
mod buffer;
mod composite;
#[cfg_attr(not(feature = "cuda"), path = "no_device.rs")]
mod device;
mod elastic;
mod group;
mod inspect;
mod joining;
mod list;
mod messenger;
mod operation;
mod pending;
pub mod raw;
mod regroup;
mod single;
mod start;
mod value;
mod values;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use crate::runtime::messages::Status;
pub use crate::runtime::operation::Operation;
pub use announced::Resizable;
pub use buffer::{Buffer, BufferMut, Buffers, Container, IntoBuffers, Separate, View, WithOutput};
pub use joining::Joining;
pub use messenger::Messenger;
pub use operation::{Any, Filter};
pub use pending::{Pending, Waitable, wait_any, wait_any_within};
pub use start::Scope;
pub use value::Value;

use crate::control::{Config, Meeting, Member, World};
use crate::host::{self, Tiles};
use crate::runtime::call_cache::CallCache;
use crate::runtime::messages::Engine;
use crate::runtime::planner::Planner;
use crate::runtime::worker::{self, Runner, Twin, Work, Worker};
use crate::types::error::{Error, Result};
use device::{Gpu, GpuMonitor};

/// One rank's membership of a group of ranks that make the same calls in the same order.
///
/// Every call takes its buffers as one argument: `&mut buffer` in place, or `(&input, &mut output)`; see
/// [`IntoBuffers`]. It also has the methods of its [`Messenger`].
///
/// Dropping a communicator cancels the receives that have no message, waits for all other work that has been
/// [started](Self::start), and leaves the group. What it has sent is still delivered.
pub struct Communicator {
    call_cache: CallCache,
    planner: Planner,
    host: host::Executor,
    gpu: Gpu,
    world: Arc<World>,
    messenger: Messenger,
    /// Made when work is first started.
    worker: Option<Worker<Self>>,
    /// Whether this is the twin on which started work makes its calls.
    is_twin: bool,
    bucket: list::Bucket,
}

impl Communicator {
    /// Joins the ranks that a launcher started: `ringfold run`, torchrun, mpirun or srun. With no launcher
    /// the program runs unchanged as the only rank. Settings come from [`Config::from_env`].
    ///
    /// A process that `ringfold run` has restarted [joins the running job](Self::join_running) in its old rank.
    pub fn from_env() -> Result<Self> {
        Self::from_launcher(&Config::from_env()?)
    }

    /// [`from_env`](Self::from_env) with settings of your own.
    pub fn from_launcher(config: &Config) -> Result<Self> {
        Self::from_launcher_or_cancel(config, &AtomicBool::new(false))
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
        let planner = Planner::new(&world);
        let world = Arc::new(world);
        let gpu = Gpu::new(&world).map_err(Error::while_joining)?;
        let host = host::Executor::new(Arc::clone(&world), planner.topology());
        let slot_bytes = Tiles::of(planner.topology()).slot_bytes;
        let messenger = Messenger(Arc::new(Engine::new(world, slot_bytes)));
        Ok(Self::from_parts(planner, host, gpu, messenger))
    }

    fn from_parts(
        planner: Planner,
        mut host: host::Executor,
        gpu: Gpu,
        messenger: Messenger,
    ) -> Self {
        let engine = Arc::clone(&messenger.0);
        host.interrupt = Some(Box::new(move || {
            engine.serve_senders();
            engine.is_interrupted()
        }));
        Self {
            call_cache: CallCache::new(),
            planner,
            world: Arc::clone(host.world()),
            host,
            gpu,
            messenger,
            worker: None,
            is_twin: false,
            bucket: list::Bucket::default(),
        }
    }

    /// Queues work for the twin: the same rank, with a host executor of its own.
    fn queue_work(&mut self, work: Work<Self>) -> Result<Arc<dyn Runner>> {
        self.world.check_process()?;
        if self.is_twin {
            return Err(worker::nested());
        }
        let worker = match &mut self.worker {
            Some(worker) => worker,
            none => {
                let planner = Planner::new(&self.world);
                let messenger = self.messenger.clone();
                let mut twin =
                    Self::from_parts(planner, self.host.sibling()?, Gpu::of_twin(), messenger);
                twin.is_twin = true;
                none.insert(Worker::new(twin)?)
            }
        };
        worker.start(&mut self.host, work)?;
        Ok(worker.runner())
    }

    fn runner(&self) -> Option<Arc<dyn Runner>> {
        self.worker.as_ref().map(Worker::runner)
    }

    /// Waits for started collectives, so that a blocking one comes after them.
    #[inline(always)]
    fn finish_collectives(&mut self) -> Result<()> {
        match &mut self.worker {
            Some(worker) if worker.has_links() => worker.finish(&mut self.host),
            _ => Ok(()),
        }
    }

    /// A handle with which any thread can send and receive, even while this one is in a collective.
    pub fn messenger(&self) -> Messenger {
        self.messenger.clone()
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
        self.finish_collectives()?;
        self.messenger.0.finish_all()?;
        self.gpu.synchronize(|| self.host.heed_interrupt())?;
        self.world.check()
    }

    /// Leaves the group, and returns the error that ended the communicator, if one has.
    ///
    /// Unlike dropping, it first waits until the neighbouring ranks have begun every collective that this rank
    /// has, or have left. So it also reports a [mismatch](crate::Error::Mismatch) that no call could see, as when
    /// two ranks each name themselves the root of the last broadcast.
    pub fn close(mut self) -> Result<()> {
        self.messenger.0.cancel_receives();
        self.synchronize()?;
        self.world.finish(&mut || self.host.heed_interrupt())
    }

    /// Lets a call that is blocked be interrupted, as by Ctrl-C in an interpreter. The blocked thread
    /// calls `is_wanted` about ten times a second, and `true` [aborts](Monitor::abort) the communicator.
    pub fn interrupt_when(&mut self, mut is_wanted: impl FnMut() -> bool + Send + 'static) {
        // The worker thread and its twin's calls belong to no caller, so they ask nothing.
        let is_worker = || std::thread::current().name() == Some(worker::THREAD_NAME);
        let engine = &self.messenger.0;
        engine.set_interrupt(Box::new(move || !is_worker() && is_wanted()));
    }

    /// A handle with which another thread can watch or abort the communicator.
    pub fn monitor(&self) -> Monitor {
        Monitor {
            world: Arc::clone(&self.world),
            gpu: self.gpu.monitor(),
        }
    }
}

impl Deref for Communicator {
    type Target = Messenger;

    #[inline]
    fn deref(&self) -> &Messenger {
        &self.messenger
    }
}

impl Twin for Communicator {
    fn executor(&mut self) -> &mut host::Executor {
        &mut self.host
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_twin {
            return; // The communicator that it stands for may still have work on its GPU to deliver.
        }
        if std::thread::panicking() {
            self.world.leave();
        }
        match self.worker.take() {
            // A forked child has the handle, but no thread behind it.
            worker if self.world.is_inherited() => std::mem::forget(worker),
            worker => worker.into_iter().for_each(Worker::stop),
        }
        let engine = &self.messenger.0;
        engine.cancel_receives();
        _ = engine.finish_all();
        engine.stop();
        self.gpu.close(&self.world);
        self.world.leave();
        engine.disconnect();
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

    /// The check that [`Communicator::close`] makes before it leaves. The communicator can still be used.
    pub fn finish(&self) -> Result<()> {
        self.gpu.check()?;
        self.world.finish(&mut || ())
    }

    /// How long a call may make no progress. At first this is [`Config::timeout`].
    pub fn timeout(&self) -> Duration {
        self.world.timeout()
    }

    /// Changes that time on this rank, also for calls that are in progress.
    pub fn set_timeout(&self, timeout: Duration) {
        self.world.set_timeout(timeout);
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
