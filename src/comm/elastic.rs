//! Jobs that outlive their ranks: growing, joining a running job, and agreeing on what was done.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::communicator::Communicator;
use super::composite::label::Label;
use crate::control::{Config, Launch, Meeting, World};
use crate::runtime::operation::Operation;
use crate::types::call::Composite;
use crate::types::error::Result;

impl Communicator {
    /// A communicator of `size` ranks, in which the members of this one keep their ranks. Newcomers take the
    /// ranks of members that are gone, and those beyond the present size; see [`join_running`](Self::join_running).
    ///
    /// Every member that is still there calls it, whether this communicator is healthy or has failed. It
    /// waits for the newcomers up to the timeout. The members all succeed or all fail, whoever dies meanwhile.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// while comm.barrier().is_err() {
    ///     comm = comm.grow(comm.size())?; // Waits for replacements of the lost ranks.
    /// }
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn grow(&mut self, size: usize) -> Result<Self> {
        let config = self.config().clone();
        self.grow_or_cancel(None, self.rank(), size, &config, &AtomicBool::new(false))
    }

    /// [`grow`](Self::grow), with a new `rank` for this member and new settings. The newcomers are expected at the
    /// `meeting` that any member names, and otherwise where the job began.
    ///
    /// It gives up soon after another thread sets `cancel`. This rank then leaves this communicator, and the
    /// others go on without it.
    pub fn grow_or_cancel(
        &mut self,
        meeting: Option<Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        let grown = (self.runtime.world).grow(meeting.as_ref(), rank, size, config, cancel);
        Self::new(self.leave_if_cancelled(grown, cancel)?)
    }

    /// Joins the running job that began at `meeting`, when its members next [`grow`](Self::grow). This process
    /// gets `rank` once that is vacant, or with `None` any vacant rank.
    ///
    /// It is an error if no member shows up at the meeting within 30 s. A job whose members have asked for
    /// [`newcomers`](Self::newcomers) is waited for up to the timeout.
    pub fn join_running(
        meeting: impl Into<Meeting>,
        rank: Option<usize>,
        config: &Config,
    ) -> Result<Self> {
        Self::join_running_or_cancel(meeting, rank, config, &AtomicBool::new(false))
    }

    /// [`join_running`](Self::join_running), which gives up soon after another thread sets `cancel`.
    pub fn join_running_or_cancel(
        meeting: impl Into<Meeting>,
        rank: Option<usize>,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        Self::new(World::join_running(&meeting.into(), rank, config, cancel)?)
    }

    /// [`from_launcher`](Self::from_launcher), which gives up soon after another thread sets `cancel`.
    pub fn from_launcher_or_cancel(config: &Config, cancel: &AtomicBool) -> Result<Self> {
        /// Only the first communicator of a restarted process replaces that of its predecessor.
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        let Some(launch) = Launch::from_env()? else {
            return Self::new(World::solo(config)?);
        };
        let joined = if launch.size > 1 && is_restarted()? && !HAS_JOINED.load(Relaxed) {
            Self::join_running_or_cancel(launch.meeting, Some(launch.rank), config, cancel)
        } else {
            Self::join_or_cancel(launch.meeting, launch.rank, launch.size, config, cancel)
        };
        joined.inspect(|_| HAS_JOINED.store(true, Relaxed))
    }

    /// How many newcomers are waiting to be admitted. Every rank calls it, and all get the same answer.
    ///
    /// It costs one short broadcast. The first call starts a thread on rank 0 that keeps count, and may take
    /// half a second.
    pub fn newcomers(&mut self) -> Result<usize> {
        let mut count = [0_u64];
        if self.rank() == 0 {
            count[0] = self.runtime.world.count_newcomers()? as u64;
        }
        let broadcast = Operation::broadcast(&mut count, 0);
        self.run_within(Label::of(Composite::Newcomers), broadcast)?;
        Ok(count[0] as usize)
    }

    /// The last step that every surviving rank has completed: the least `completed` that any of them gives.
    ///
    /// After a failure, some ranks may have finished a call that others have not. Every rank that is still there
    /// calls this, whether the communicator is healthy or has failed, and all get the same answer, whoever dies
    /// meanwhile. A rank that has no step to speak of gives `u64::MAX`.
    pub fn agree_on_step(&mut self, completed: u64) -> Result<u64> {
        self.agree_on_step_or_cancel(completed, &AtomicBool::new(false))
    }

    /// [`agree_on_step`](Self::agree_on_step), which gives up soon after another thread sets `cancel`. This rank
    /// then leaves this communicator, and the others go on without it.
    pub fn agree_on_step_or_cancel(&mut self, completed: u64, cancel: &AtomicBool) -> Result<u64> {
        self.leave_if_cancelled(self.runtime.world.agree_on_least(completed, cancel), cancel)
    }

    /// The other ranks would wait for a rank that has given an agreement up, unless it leaves.
    pub(super) fn leave_if_cancelled<T>(
        &self,
        outcome: Result<T>,
        cancel: &AtomicBool,
    ) -> Result<T> {
        if outcome.is_err() && cancel.load(Relaxed) {
            self.runtime.engine.leave_or_warn();
        }
        outcome
    }
}

/// Whether the launcher has started this process in place of one that failed.
fn is_restarted() -> Result<bool> {
    let restarts = crate::bootstrap::config::variable("RINGFOLD_RESTARTS")?;
    Ok(restarts.is_some_and(|count| count != "0"))
}
