//! New communicators from the ranks of an old one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam::channel::{self, RecvTimeoutError};

use super::communicator::Communicator;
use super::composite::label::Label;
use super::monitor::Monitor;
use crate::control::{CANCEL_TICK, Config, Subset};
use crate::runtime::operation::Operation;
use crate::types::call::Composite;
use crate::types::error::{Error, Result};

impl Communicator {
    /// Gives the ranks of each colour a communicator of their own, in the order of their keys and then of
    /// their ranks here. Every rank calls it; one with no colour gets `None`.
    ///
    /// The new communicator has this one's settings and device, and is independent of it from then on.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let host = comm.members()[comm.rank()].host;
    /// let neighbours = comm.split(Some(host), 0)?.unwrap();
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn split(&mut self, colour: Option<usize>, key: i64) -> Result<Option<Self>> {
        let ranks = self.ranks_of_colour(colour, key)?;
        self.split_off(ranks, &self.config().clone(), &AtomicBool::new(false))
    }

    /// [`split`](Self::split) with new settings. It gives up soon after another thread sets `cancel`, and
    /// if some rank has not yet called it by then, that aborts this communicator.
    pub fn split_or_cancel(
        &mut self,
        colour: Option<usize>,
        key: i64,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Option<Self>> {
        let ranks = self.abort_on(cancel, |comm| comm.ranks_of_colour(colour, key))?;
        self.split_off(ranks, config, cancel)
    }

    /// Gathers every rank's colour and key, and returns the ranks of this one's colour in their new order.
    fn ranks_of_colour(&mut self, colour: Option<usize>, key: i64) -> Result<Option<Vec<usize>>> {
        let ours = [
            colour.is_some().into(),
            colour.unwrap_or(0) as u64,
            key as u64,
        ];
        let mut all = vec![[0_u64; 3]; self.size()];
        let colours = Operation::all_gather((&ours, all.as_flattened_mut()));
        self.run_within(Label::of(Composite::Split), colours)?;
        let is_ours = |rank: &usize| all[*rank][..2] == ours[..2];
        let mut ranks = Vec::from_iter((0..self.size()).filter(is_ours));
        ranks.sort_by_key(|&rank| all[rank][2] as i64);
        Ok(colour.and(Some(ranks)))
    }

    fn split_off(
        &self,
        ranks: Option<Vec<usize>>,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Option<Self>> {
        let split = Subset::Split(self.runtime.world.count_split());
        let form = |ranks: Vec<usize>| {
            Self::new(self.runtime.world.subset(&ranks, split, config, cancel)?)
        };
        ranks.map(form).transpose()
    }

    /// A communicator in which `ranks[i]` is rank `i`. Only the listed ranks call it, with the same list.
    ///
    /// The new communicator has this one's settings and device, and is independent of it from then on.
    pub fn subgroup(&mut self, ranks: &[usize]) -> Result<Self> {
        self.subgroup_or_cancel(ranks, &self.config().clone(), &AtomicBool::new(false))
    }

    /// [`subgroup`](Self::subgroup) with new settings. It gives up soon after another thread sets
    /// `cancel`, which aborts this communicator.
    pub fn subgroup_or_cancel(
        &mut self,
        ranks: &[usize],
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        self.runtime.finish_collectives()?;
        match self
            .runtime
            .world
            .subset(ranks, Subset::InOrder, config, cancel)
        {
            // The ranks are out of step, and the next subgroup would read what was meant for this one.
            Err(
                error
                @ (Error::Aborted { .. } | Error::Timeout { .. } | Error::Disagreement { .. }),
            ) => Err(self.runtime.world.fail(error)),
            world => Self::new(world?),
        }
    }

    /// A communicator of the ranks that are still there, less any that some caller lists in `exclude`. It
    /// comes with their ranks in this one, in order; all get the same list.
    ///
    /// All those ranks call it, whether this communicator is healthy or has failed. An excluded rank need
    /// not, and gets an error if it does. If the network has split, only the larger side succeeds, unless a
    /// caller excludes the ranks of the other by name.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// while comm.barrier().is_err() {
    ///     let (smaller, survivors) = comm.shrink(&[])?;
    ///     eprintln!("going on with ranks {survivors:?}");
    ///     comm = smaller;
    /// }
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn shrink(&mut self, exclude: &[usize]) -> Result<(Self, Vec<usize>)> {
        self.shrink_or_cancel(exclude, &self.config().clone(), &AtomicBool::new(false))
    }

    /// [`shrink`](Self::shrink) with new settings. It gives up soon after another thread sets `cancel`.
    /// This rank then leaves this communicator, and the others go on without it.
    pub fn shrink_or_cancel(
        &mut self,
        exclude: &[usize],
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<(Self, Vec<usize>)> {
        let shrunk = self.runtime.world.shrink(exclude, config, cancel);
        let (world, survivors) = self.leave_if_cancelled(shrunk, cancel)?;
        Ok((Self::new(world)?, survivors))
    }

    /// Makes `calls` while another thread turns `cancel` into an abort.
    fn abort_on<T>(
        &mut self,
        cancel: &AtomicBool,
        calls: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let monitor = self.monitor();
        let (calling, returned) = channel::bounded::<()>(0);
        let watch = move || {
            while returned.recv_timeout(CANCEL_TICK) == Err(RecvTimeoutError::Timeout) {
                if cancel.load(Relaxed) {
                    monitor.abort();
                }
            }
        };
        std::thread::scope(|scope| {
            let _calling = calling;
            std::thread::Builder::new()
                .spawn_scoped(scope, watch)
                .map_err(Error::system("start a thread"))?;
            calls(self)
        })
    }
}

impl Monitor {
    /// A communicator in which `ranks[i]` is rank `i`. Only the listed ranks call it, with the same list and the
    /// same `name`, which no other subgroup of this communicator has.
    ///
    /// Unlike [`Communicator::subgroup`], it may be called from any thread and in any order, and works even if
    /// this communicator has failed. It gives up soon after another thread sets `cancel`.
    pub fn subgroup(
        &self,
        ranks: &[usize],
        name: &str,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Communicator> {
        Communicator::new((self.world).subset(ranks, Subset::Named(name), config, cancel)?)
    }
}
