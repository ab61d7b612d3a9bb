//! Runs one operation. A repeated collective on host buffers allocates nothing and takes no lock.

use super::call_cache::Key;
use super::group::{number, run_groups};
use super::operation::Operation;
use super::rank::{Runtime, Wrapper};
use crate::host::{self, Batch, Executor, Run};
use crate::plan::job::Job;
use crate::types::error::Result;

impl<T: Wrapper> Runtime<T> {
    /// Runs one of the operations that a composite call is made of. `adjust` may change the job's signature
    /// and ordering queue before it runs.
    pub(crate) fn run_adjusted(
        &mut self,
        operation: Operation,
        adjust: impl Fn(&mut Job),
    ) -> Result<()> {
        if operation.buffers.touch_a_device() {
            return run_groups(vec![(self, vec![operation])], adjust);
        }
        self.world.check()?;
        self.plan_and_run(&operation, None, &adjust)
    }

    /// Runs one collective on host buffers, from the call cache if it has been made before.
    pub fn run_on_host(&mut self, operation: &Operation) -> Result<()> {
        self.world.check()?;
        let owns_links = self
            .worker
            .as_ref()
            .is_none_or(|worker| !worker.has_links());
        let key = Key::of(operation);
        let cached = key.filter(|_| owns_links);
        let Some(run) = cached.and_then(|key| self.call_cache.find(key, &operation.buffers)) else {
            return self.plan_and_run(operation, key, &|_| {});
        };
        // SAFETY: `operation` borrows the buffers until the run has ended, and they have the types, lengths
        // and overlap of those that the run was checked for.
        unsafe { run.restart(&mut self.host) };
        finish(&mut self.host, run)
    }

    /// Checks, plans and runs the operation, and keeps the run if there is a `key` to find it by.
    #[inline(never)]
    fn plan_and_run(
        &mut self,
        operation: &Operation,
        key: Option<Key>,
        adjust: &dyn Fn(&mut Job),
    ) -> Result<()> {
        let mut run = Run::blank();
        let job = &mut run.job;
        let bound = self.planner.bind(&operation.collective, operation, job);
        bound.map_err(|error| self.world.refused(error))?;
        adjust(job);
        self.finish_collectives()?;
        number(&self.world, job);
        // SAFETY: `operation` borrows the buffers until after the run, the planner checked their lengths
        // and overlap, and hands out only built-in plans, which the tests prove, or a user's proved ones.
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
    host::drive(&mut [Batch::new(executor, std::slice::from_mut(run))])
}
