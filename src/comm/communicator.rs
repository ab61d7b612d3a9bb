//! The communicator: joining, who is where, and waiting for all its work.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::messenger::Messenger;
use super::monitor::Monitor;
use crate::control::{Config, Meeting, Member, World};
use crate::host;
use crate::runtime::rank::{Runtime, Wrapper};
use crate::runtime::worker::Twin;
use crate::types::error::Result;

/// One rank's membership of a group of ranks that make the same calls in the same order.
///
/// Every call takes its buffers as one argument: `&mut buffer` in place, or `(&input, &mut output)`; see
/// [`IntoBuffers`](crate::IntoBuffers). It also has the methods of its [`Messenger`].
///
/// Dropping a communicator cancels the receives that have no message, waits for all other work that has been
/// [started](Self::start), and leaves the group. What it has sent is still delivered.
pub struct Communicator {
    pub(super) runtime: Runtime<Self>,
    pub(super) messenger: Messenger,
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

    pub(super) fn new(world: World) -> Result<Self> {
        Runtime::new(world).map(Self::around)
    }

    /// A handle with which any thread can send and receive, even while this one is in a collective.
    pub fn messenger(&self) -> Messenger {
        self.messenger.clone()
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.runtime.world.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.runtime.world.size()
    }

    /// Whether there is any other rank.
    pub fn is_distributed(&self) -> bool {
        self.size() > 1
    }

    /// All ranks, in order, with their hosts and devices.
    pub fn members(&self) -> &[Member] {
        self.runtime.world.members()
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
        self.runtime.world.config()
    }

    /// Runs `calls`, whose collectives may make no progress for `timeout` in place of [`Monitor::timeout`].
    ///
    /// A collective on a GPU keeps that timeout after it has been enqueued, unless a graph captures it. Sends,
    /// receives and collectives that were started earlier keep the communicator's.
    pub fn with_timeout<T>(
        &mut self,
        timeout: Duration,
        calls: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.runtime.world.check()?;
        self.runtime.finish_collectives()?;
        let world = Arc::clone(&self.runtime.world);
        let outer = world.replace_own_timeout(Some(timeout));
        let outcome = calls(self).and_then(|value| {
            self.runtime.finish_collectives()?;
            Ok(value)
        });
        world.replace_own_timeout(outer);
        outcome
    }

    /// Waits for all work that has been started, and returns the error that ended the communicator, if
    /// one has. Results on a GPU are good only once this has succeeded.
    pub fn synchronize(&mut self) -> Result<()> {
        self.runtime.synchronize()
    }

    /// Leaves the group, and returns the error that ended the communicator, if one has.
    ///
    /// Unlike dropping, it first waits until the neighbouring ranks have begun every collective that this rank
    /// has, or have left. So it also reports a [mismatch](crate::Error::Mismatch) that no call could see, as when
    /// two ranks each name themselves the root of the last broadcast. And it returns
    /// [`Error::Unreceived`](crate::Error::Unreceived) for messages that nobody received, of which dropping only warns.
    pub fn close(mut self) -> Result<()> {
        self.messenger.0.cancel_receives();
        self.synchronize()?;
        self.runtime
            .world
            .finish(&mut || self.runtime.host.check_interrupt())?;
        self.runtime.leave()
    }

    /// Lets a call that is blocked be interrupted, as by Ctrl-C in an interpreter. The blocked thread
    /// calls `is_wanted` about ten times a second, and `true` [aborts](Monitor::abort) the communicator.
    pub fn interrupt_when(&mut self, is_wanted: impl FnMut() -> bool + Send + 'static) {
        self.runtime.interrupt_when(is_wanted);
    }

    /// A handle with which another thread can watch or abort the communicator.
    pub fn monitor(&self) -> Monitor {
        Monitor {
            world: Arc::clone(&self.runtime.world),
            engine: Arc::downgrade(&self.runtime.engine),
            gpu: self.runtime.gpu.monitor(),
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

impl Wrapper for Communicator {
    fn around(runtime: Runtime<Self>) -> Self {
        Self {
            messenger: Messenger(Arc::clone(&runtime.engine)),
            runtime,
        }
    }
}

impl Twin for Communicator {
    fn executor(&mut self) -> &mut host::Executor {
        &mut self.runtime.host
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
