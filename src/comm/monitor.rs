//! Watching or aborting a communicator from any thread.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::control::World;
use crate::runtime::gpu::GpuMonitor;
use crate::runtime::messages::Engine;
use crate::types::error::Result;

/// Watches or aborts a [`Communicator`](crate::Communicator) from any thread, even while a call is in progress.
#[derive(Clone)]
pub struct Monitor {
    pub(super) world: Arc<World>,
    /// It is weak because the engine holds the user's interrupt, which may hold a monitor.
    pub(super) engine: Weak<Engine>,
    pub(super) gpu: GpuMonitor,
}

impl Monitor {
    /// The error that has ended the communicator, if one has. It takes no lock while there is none.
    pub fn check(&self) -> Result<()> {
        self.gpu.check()?;
        self.world.check()
    }

    /// The check that [`Communicator::close`](crate::Communicator::close) makes before it leaves. The communicator can still be used.
    pub fn finish(&self) -> Result<()> {
        self.gpu.check()?;
        self.world.finish(&mut || ())
    }

    /// How long a call may make no progress. At first this is [`Config::timeout`](crate::Config::timeout).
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
