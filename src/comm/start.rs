//! Work that goes on in the background: collectives, and a scope in which work may borrow its buffers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::buffer::{Buffer, BufferMut};
use super::communicator::Communicator;
use super::messenger::Messenger;
use super::pending::Pending;
use crate::runtime::anchored::Anchored;
use crate::runtime::messages::{BorrowGuard, Started};
use crate::runtime::operation::Operation;
use crate::runtime::promise::promise;
use crate::runtime::worker::{Runner, Work, panicked};
use crate::types::error::{Error, Result};

impl Communicator {
    /// Makes calls on host buffers in the background, while the caller computes.
    ///
    /// `work` runs after all work started before it, and before any collective that is called later. It runs on
    /// the communicator's worker thread, or on a thread that waits for it before that one has begun. It matches
    /// blocking calls on other ranks. The buffers move into it, and come back through the handle. If it panics,
    /// the communicator ends on every rank.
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
        // SAFETY: the work borrows nothing.
        let started = unsafe { self.start_borrowing(work) };
        started.unwrap_or_else(Pending::refused)
    }

    /// # Safety
    /// What `work` and its result borrow stays borrowed until this communicator's worker has finished.
    unsafe fn start_borrowing<'w, T: Send + 'w>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'w,
    ) -> Result<Pending<T>> {
        let (promise, outcome) = promise();
        let work: Box<dyn FnOnce(&mut Self) + Send + 'w> = Box::new(move |twin| {
            let result = catch_unwind(AssertUnwindSafe(|| work(twin)));
            promise.keep(
                result.unwrap_or_else(|payload| Err(panicked(&twin.runtime.world, &*payload))),
            );
        });
        // SAFETY: only the lifetime changes, as in `std::thread::scope`. The worker's queue outlives `'w`, but
        // the caller guarantees that the work has run, and has been dropped, before `'w` ends.
        let work: Work<Self> = unsafe { std::mem::transmute(work) };
        Ok(Pending::collectives(
            outcome,
            self.runtime.queue_work(work)?,
        ))
    }

    /// Runs `body` in a scope whose background work may borrow buffers, so that they need not be copied or moved.
    /// It returns once all that work has ended.
    ///
    /// Within the scope, dropping a handle cancels nothing. If `body` returns an error, unfinished receives are
    /// cancelled; if it panics, the communicator ends.
    ///
    /// ```
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// let next = (comm.rank() + 1) % comm.size();
    /// let previous = (comm.rank() + comm.size() - 1) % comm.size();
    /// let mut grid = vec![comm.rank() as f64; 1000];
    /// let (halo, own) = grid.split_at_mut(10);
    /// let sum = comm.scope(|scope| {
    ///     _ = scope.start_receive(halo, previous);
    ///     _ = scope.start_send(&own[980..], next);
    ///     Ok(own.iter().sum::<f64>()) // Compute on the interior meanwhile.
    /// })?;
    /// assert_eq!((grid[0], sum), (previous as f64, 990.0 * comm.rank() as f64));
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    ///
    /// A buffer that work borrows must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let mut comm = ringfold::Communicator::from_env()?;
    /// comm.scope(|scope| {
    ///     let mut local = [0_u8; 4];
    ///     _ = scope.start_receive(&mut local, 0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn scope<'env, R>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'_, 'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let mut scope = Scope {
            messenger: self.messenger(),
            comm: self,
            transfers: Vec::new(),
            runners: Vec::new(),
            refusal: None,
            lifetimes: PhantomData,
        };
        let result = body(&mut scope);
        let finished = scope.finish(result.is_err());
        result.and_then(|result| finished.map(|()| result))
    }
}

/// Starts work that borrows its buffers; see [`Communicator::scope`]. It has the communicator's other methods too.
pub struct Scope<'comm, 'scope, 'env: 'scope> {
    comm: &'comm mut Communicator,
    /// The scope keeps its own references to the work, because `body` could swap the communicator for another.
    messenger: Messenger,
    transfers: Vec<Started>,
    runners: Vec<Arc<dyn Runner>>,
    /// The first work that could not be started. Its handle may have been dropped.
    refusal: Option<Error>,
    /// Neither lifetime may shrink, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> Scope<'_, 'scope, '_> {
    /// [`Communicator::start`] for work that borrows.
    pub fn start<T: Send + 'scope>(
        &mut self,
        work: impl FnOnce(&mut Communicator) -> Result<T> + Send + 'scope,
    ) -> Pending<T> {
        // SAFETY: the scope waits for this communicator's worker before the borrows end.
        let started = unsafe { self.comm.start_borrowing(work) };
        if let Some(runner) = self.comm.runtime.runner()
            && !self.runners.iter().any(|known| Arc::ptr_eq(known, &runner))
        {
            self.runners.push(runner);
        }
        started.unwrap_or_else(|error| self.refuse(error))
    }

    /// [`Messenger::start_send`] for a borrowed buffer.
    pub fn start_send<B: Buffer + ?Sized>(&mut self, buffer: &'scope B, to: usize) -> Pending<()> {
        self.start_group([Operation::send(buffer, to)])
    }

    /// [`Messenger::start_receive`] for a borrowed buffer. The handle gives the borrow back.
    pub fn start_receive<B: BufferMut + ?Sized>(
        &mut self,
        buffer: &'scope mut B,
        from: usize,
    ) -> Pending<&'scope mut B> {
        let buffer = Anchored::new(buffer);
        // SAFETY: the handle gives the borrow back only when the engine has let go of the transfer.
        let operation = Operation::receive(&mut **unsafe { buffer.borrow() }, from);
        self.start_keeping([operation], buffer)
    }

    /// A [group](Communicator::group) of sends and receives in the background. They may have tags and any source.
    pub fn start_group<'a: 'scope>(
        &mut self,
        operations: impl IntoIterator<Item = Operation<'a>>,
    ) -> Pending<()> {
        self.start_keeping(operations, Anchored::new(()))
    }

    fn start_keeping<'a: 'scope, T>(
        &mut self,
        operations: impl IntoIterator<Item = Operation<'a>>,
        result: Anchored<T>,
    ) -> Pending<T> {
        // SAFETY: the scope takes the outcome, or ends the communicator, before the borrows end.
        let started = match unsafe { self.messenger.start_borrowing(operations) } {
            Ok(started) => started,
            Err(error) => return self.refuse(error),
        };
        if self.transfers.len() == self.transfers.capacity() && self.transfers.len() >= 64 {
            // A loop within one scope must not keep every transfer that it has waited for.
            self.transfers.retain(Started::has_outcome_to_take);
            self.transfers.reserve(self.transfers.len());
        }
        self.transfers.push(started.clone());
        Pending::scoped(started, result)
    }

    fn refuse<T>(&mut self, error: Error) -> Pending<T> {
        self.refusal.get_or_insert_with(|| error.clone());
        Pending::refused(error)
    }

    fn finish(&mut self, has_failed: bool) -> Result<()> {
        let mut result = self.refusal.take().map_or(Ok(()), Err);
        if has_failed || result.is_err() {
            let youngest_first = self.transfers.iter().rev();
            youngest_first.for_each(Started::cancel_unfinished_receives);
        }
        // Each stays in its list until it is done, for `drop` to see if the user's interrupt panics.
        for runner in &self.runners {
            runner.finish(&mut || self.comm.runtime.host.check_interrupt());
        }
        for started in &self.transfers {
            result = result.and(started.block(&[]));
        }
        if !self.runners.is_empty() {
            result = result.and(self.comm.runtime.world.check());
        }
        self.transfers.clear();
        self.runners.clear();
        result
    }
}

impl Drop for Scope<'_, '_, '_> {
    /// Only a panic leaves work unfinished. Ending the communicator ends that work soon.
    fn drop(&mut self) {
        if !self.transfers.is_empty() || !self.runners.is_empty() {
            drop(BorrowGuard(&self.messenger.0));
            self.transfers.iter().for_each(|it| _ = it.take_outcome());
            self.runners.iter().for_each(|it| it.finish(&mut || {}));
        }
    }
}

impl Deref for Scope<'_, '_, '_> {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        self.comm
    }
}

impl DerefMut for Scope<'_, '_, '_> {
    fn deref_mut(&mut self) -> &mut Communicator {
        self.comm
    }
}

impl fmt::Debug for Scope<'_, '_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.comm).finish()
    }
}
