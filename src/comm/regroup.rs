//! New communicators from the ranks of an old one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam::channel::{self, RecvTimeoutError};

use super::composite::Label;
use super::{Communicator, Operation};
use crate::control::{CANCEL_TICK, Config};
use crate::types::call::Composite;
use crate::types::error::{Error, Result};

/// Any two ranks form their subgroups in the same order, so all can share one topic. Splits count from 1.
const SUBGROUPS: u64 = 0;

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
        self.split_or_cancel(colour, key, &self.config().clone(), &AtomicBool::new(false))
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
        let ours = [
            colour.is_some().into(),
            colour.unwrap_or(0) as u64,
            key as u64,
        ];
        let mut all = vec![[0_u64; 3]; self.size()];
        self.abort_on(cancel, |comm| {
            let colours = Operation::all_gather((&ours, all.as_flattened_mut()));
            comm.run_within(Label::of(Composite::Split), colours)
        })?;
        let nonce = self.world.count_split();
        if colour.is_none() {
            return Ok(None);
        }
        let mut ranks =
            Vec::from_iter((0..self.size()).filter(|&rank| all[rank][..2] == ours[..2]));
        ranks.sort_by_key(|&rank| all[rank][2] as i64);
        Self::new(self.world.subset(&ranks, nonce, config, cancel)?).map(Some)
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
        self.finish_collectives()?;
        Self::new(
            self.world
                .subset(ranks, SUBGROUPS, config, cancel)
                .map_err(|error| match error {
                    // The ranks are out of step, and the next subgroup would read what was meant for this one.
                    Error::Aborted { .. } | Error::Timeout { .. } | Error::Disagreement { .. } => {
                        self.world.fail(error)
                    }
                    _ => error,
                })?,
        )
    }

    /// A communicator of the ranks that are still there, less any that some caller lists in `exclude`. It
    /// comes with their ranks in this one, in order; all get the same list.
    ///
    /// All those ranks call it, whether this communicator is healthy or has failed. An excluded rank need
    /// not, and gets an error if it does.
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
        let (world, survivors) = self
            .world
            .shrink(exclude, config, cancel)
            .inspect_err(|_| {
                if cancel.load(Relaxed) {
                    self.world.leave();
                }
            })?;
        Ok((Self::new(world)?, survivors))
    }

    /// Makes `calls` while another thread turns `cancel` into an abort.
    fn abort_on(
        &mut self,
        cancel: &AtomicBool,
        calls: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (monitor, (calling, returned)) = (self.monitor(), channel::bounded::<()>(0));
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
