//! Running one operation on host buffers, with nothing allocated, locked or moved.

use super::group::{number, run_groups};
use super::{Communicator, Operation};
use crate::host::{self, Executor, Run, Task};
use crate::plan::job::Job;
use crate::runtime::call_cache::Key;
use crate::types::error::Result;

impl Communicator {
    /// Runs one operation. On host buffers it is complete on return; on device buffers it is enqueued.
    #[inline]
    pub fn run(&mut self, operation: Operation) -> Result<()> {
        if operation.is_message() {
            return self.messenger.transfer(operation);
        }
        if operation.buffers.touch_a_device() {
            return self.run_adjusted(operation, |_| {});
        }
        self.run_on_host(&operation)
    }

    /// [`run`](Self::run), with a last say in the job's signature and ordering queue.
    pub(crate) fn run_adjusted(
        &mut self,
        operation: Operation,
        adjust: impl Fn(&mut Job),
    ) -> Result<()> {
        if operation.buffers.touch_a_device() {
            return run_groups(vec![(self, vec![operation])], adjust);
        }
        self.world.check()?;
        self.run_afresh(&operation, None, &adjust)
    }

    fn run_on_host(&mut self, operation: &Operation) -> Result<()> {
        self.world.check()?;
        let has_links = self
            .worker
            .as_ref()
            .is_none_or(|worker| !worker.has_links());
        let key = Key::of(operation);
        let cached = key.filter(|_| has_links);
        let Some(run) = cached.and_then(|key| self.call_cache.find(key, &operation.buffers)) else {
            return self.run_afresh(operation, key, &|_| {});
        };
        // SAFETY: `operation` borrows the buffers until the run has ended, and they have the types, lengths
        // and overlap of those that the run was checked for.
        unsafe { run.restart(&mut self.host) };
        finish(&mut self.host, run)
    }

    /// Checks, plans and runs the operation, and keeps the run if there is a `key` to find it by.
    #[inline(never)]
    fn run_afresh(
        &mut self,
        operation: &Operation,
        key: Option<Key>,
        adjust: &dyn Fn(&mut Job),
    ) -> Result<()> {
        let mut run = Run::blank();
        let job = &mut run.job;
        let bound = self.planner.bind(operation, job);
        bound.map_err(|error| self.world.refused(error))?;
        adjust(job);
        self.finish_collectives()?;
        number(&self.world, job);
        // SAFETY: `operation` borrows the buffers until after the run, the planner checked their lengths
        // and overlap, and every plan that it hands out is one that the checker accepts.
        unsafe { run.start(&mut self.host) }?;
        finish(&mut self.host, &mut run)?;
        // A traced run is not kept, so repeated calls need not ask whether there is a timeline.
        if let Some(key) = key.filter(|_| run.span.is_none()) {
            self.call_cache.keep(key, &operation.buffers, run);
        }
        Ok(())
    }
}

#[inline(always)]
fn finish(executor: &mut Executor, run: &mut Run) -> Result<()> {
    host::drive(&mut [Task::new(executor, std::slice::from_mut(run))])
}

#[cfg(test)]
mod tests {
    use half::f16;

    use crate::raw::{Factor, Reduction};
    use crate::{Algorithm, Communicator, Config, UniqueId};

    /// The ring's operands differ in width: the input holds `f16`, and messages scaled sums in `f32`.
    #[test]
    fn helpers_share_long_folds_and_copies() {
        const COUNT: usize = (10 << 20) + 77;
        let term = |rank: usize, at: usize| (at * 7 + at / 1021 + 5 * rank) % 61;
        for (algorithm, shared_memory) in [(Some(Algorithm::Ring), true), (None, false)] {
            let (id, config) = (
                UniqueId::local().unwrap(),
                Config {
                    algorithm,
                    shared_memory,
                    ..Config::default()
                },
            );
            let run = |rank: usize| {
                let mut comm = Communicator::join(id, rank, 3, &config).unwrap();
                let calls_for_help = comm.host.start_helpers(1 + rank);
                let mut values =
                    Vec::from_iter((0..COUNT).map(|at| f16::from_f32(term(rank, at) as f32)));
                let factor = Factor::new(f16::from_f32(1.0 + rank as f32));
                comm.all_reduce(&mut values, Reduction::PreMulSum(factor))
                    .unwrap();
                let sum = |at| {
                    (0..3)
                        .map(|rank| (1 + rank) * term(rank, at))
                        .sum::<usize>() as f32
                };
                assert_eq!((0..COUNT).find(|&at| values[at].to_f32() != sum(at)), None);
                assert!(calls_for_help() > 0);
            };
            std::thread::scope(|scope| (0..3).for_each(|rank| _ = scope.spawn(move || run(rank))));
        }
    }
}
