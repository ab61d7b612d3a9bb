//! Calls that return at once, and go on in the background.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use super::group::join_local_pairs;
use super::{Buffer, BufferMut, Communicator, Operation, Pending};
use crate::plan::job::{Job, OrderingQueue};
use crate::runtime::background::panicked;
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

impl Communicator {
    /// Makes collective calls on host buffers in the background, while the caller computes.
    ///
    /// `work` runs on the communicator's worker thread, after all work started before it and before any
    /// collective that is called later. It matches blocking calls on other ranks. The buffers move into it,
    /// and come back through the handle. If it panics, the communicator ends on every rank.
    ///
    /// Sends and receives are not ordered with collectives, so they have
    /// [calls of their own](Self::start_send), and `work` may not make any.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let mut gradients = vec![1.0_f32; 1 << 20];
    /// let pending = comm.start(move |comm| comm.all_reduce(&mut gradients, ringfold::Sum).map(|()| gradients));
    /// // Compute something else.
    /// assert_eq!(pending.wait()?[0], comm.size() as f32);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let ((pending, promise), world) = (Pending::new(), Arc::clone(&self.world));
        let work = Box::new(move |comm: &mut Self| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(comm)));
            promise.keep(outcome.unwrap_or_else(|payload| Err(panicked(&world, &*payload))));
        });
        self.background
            .start_work(&mut self.host, work)
            .map_or_else(Pending::refused, |()| pending)
    }

    /// [`send`](Self::send) in the background. The handle gives the buffer back.
    ///
    /// Started sends and receives progress together, with each other and with whatever is called later.
    /// Only the sends to one peer keep their order, as do the receives from one peer, started or not.
    pub fn start_send<B: Buffer + Send + 'static>(&mut self, buffer: B, to: usize) -> Pending<B> {
        self.start_transfers(buffer, |buffer| vec![Operation::send(&*buffer, to)])
    }

    /// [`receive`](Self::receive) in the background, like [`start_send`](Self::start_send).
    pub fn start_receive<B: BufferMut + Send + 'static>(
        &mut self,
        buffer: B,
        from: usize,
    ) -> Pending<B> {
        self.start_transfers(buffer, |buffer| vec![Operation::receive(buffer, from)])
    }

    /// A [group](Self::group) of sends and receives in the background, like [`start_send`](Self::start_send).
    /// `buffers` is anything that owns their memory, and `transfers` lists them.
    ///
    /// ```
    /// # use ringfold::Operation;
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let peer = comm.size() - 1 - comm.rank();
    /// let pending = comm.start_transfers((vec![7_u8; 100], vec![0_u8; 100]), |(ours, theirs)| {
    ///     vec![Operation::send(&*ours, peer), Operation::receive(theirs, peer)]
    /// });
    /// assert_eq!(pending.wait()?.1, [7; 100]);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn start_transfers<B: Send + 'static>(
        &mut self,
        buffers: B,
        transfers: impl FnOnce(&mut B) -> Vec<Operation<'_>>,
    ) -> Pending<B> {
        let ((pending, promise), buffers) = (Pending::new(), Anchored::new(buffers));
        // SAFETY: `buffers` is not touched again until the operations and their jobs are finished with.
        let mut operations = transfers(unsafe { &mut *buffers.0.as_ptr() });
        let start = || {
            self.world.check()?;
            let jobs = operations
                .iter_mut()
                .map(|operation| self.planner.job(operation));
            let mut jobs: Vec<Job> = jobs.collect::<Result<_>>()?;
            let is_misplaced = |job: &&Job| {
                job.ordering_queue == OrderingQueue::Collective || job.call.memory != Memory::Host
            };
            if let Some(Job { call, .. }) = jobs.iter().find(is_misplaced) {
                let problem =
                    format!("start_transfers takes sends and receives of host buffers, not {call}");
                return Err(Error::Invalid(problem));
            }
            join_local_pairs(&mut jobs, self.world.rank())?;
            let finish = Box::new(move |outcome: Result<()>| {
                promise.keep(outcome.map(|()| buffers.release()))
            });
            // SAFETY: the jobs come from this communicator's planner. Their memory is borrowed from
            // `buffers` or for ever, since `transfers` suits any lifetime, and `finish` owns `buffers`.
            unsafe {
                self.background
                    .start_transfers(&mut self.host, jobs, finish)
            }
        };
        start().map_or_else(Pending::refused, |()| pending)
    }
}

/// A box that can be moved while its contents are borrowed.
struct Anchored<B>(NonNull<B>);

// SAFETY: it owns its `B`, as a `Box` does.
unsafe impl<B: Send> Send for Anchored<B> {}

impl<B> Anchored<B> {
    fn new(contents: B) -> Self {
        Self(Box::leak(Box::new(contents)).into())
    }

    fn release(self) -> B {
        // SAFETY: the pointer came from a box, and `drop` will not free it again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Anchored<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, which `release` has not taken.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
