//! The handle to work that has been started, and waiting for any of several.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crate::runtime::anchored::Anchored;
use crate::runtime::messages::{Limits, Owner, Started};
use crate::runtime::promise::{Promised, already_taken};
use crate::runtime::worker::Runner;
use crate::types::error::{Error, Result};

/// Work that goes on in the background, and will yield a `T`.
///
/// It can be waited for or polled from any thread, or awaited on any executor. The work owns its buffers, so
/// dropping or leaking the handle is safe. Dropping it [cancels](Self::cancel) receives, and stops nothing else.
///
/// The communicator's timeout applies to a send or a receive only while a thread is blocked waiting for it.
#[must_use = "without the handle a receive is cancelled, and the buffers and the error of other work are lost"]
pub struct Pending<T>(Work<T>);

enum Work<T> {
    Collectives {
        outcome: Arc<Promised<T>>,
        runner: Arc<dyn Runner>,
    },
    Transfers {
        started: Started,
        buffers: Anchored<T>,
        /// Hands the buffers to the engine. It is `None` in a scope, which waits for the transfers itself.
        into_owner: Option<fn(Anchored<T>) -> Owner>,
    },
    /// It could not be started.
    Refused(Error),
    Taken,
}

impl<T> Pending<T> {
    pub(super) fn collectives(outcome: Arc<Promised<T>>, runner: Arc<dyn Runner>) -> Self {
        Self(Work::Collectives { outcome, runner })
    }

    /// Transfers whose memory `buffers` owns.
    #[inline]
    pub(super) fn owning(started: Started, buffers: Anchored<T>) -> Self
    where
        T: Send + 'static,
    {
        Self(Work::Transfers {
            started,
            buffers,
            into_owner: Some(|buffers| Arc::new(buffers)),
        })
    }

    /// Transfers whose memory a scope keeps borrowed.
    pub(super) fn scoped(started: Started, buffers: Anchored<T>) -> Self {
        Self(Work::Transfers {
            started,
            buffers,
            into_owner: None,
        })
    }

    pub(super) fn refused(error: Error) -> Self {
        Self(Work::Refused(error))
    }

    /// Blocks until the work has ended, and returns what it yields. This thread does what remains of the work,
    /// unless another is doing it already.
    #[inline]
    pub fn wait(self) -> Result<T> {
        // Once the work has been taken, there is nothing left to drop.
        std::mem::ManuallyDrop::new(self).take()
    }

    #[inline]
    fn take(&mut self) -> Result<T> {
        match std::mem::replace(&mut self.0, Work::Taken) {
            Work::Collectives { outcome, runner } => {
                runner.run_until(&|| outcome.is_done());
                outcome.take()
            }
            Work::Transfers {
                started, buffers, ..
            } => started.take_outcome().map(|()| buffers.into_inner()),
            Work::Refused(error) => Err(error),
            Work::Taken => Err(already_taken()),
        }
    }

    /// Whether the work has ended, well or badly, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.is_done_within(Duration::ZERO)
    }

    /// [`is_done`](Self::is_done), after waiting until it is or `timeout` has passed.
    pub fn is_done_within(&self, timeout: Duration) -> bool {
        match &self.0 {
            Work::Collectives { outcome, runner } => {
                outcome.is_done() || {
                    runner.hurry();
                    outcome.is_done_within(timeout)
                }
            }
            Work::Transfers { started, .. } => started.wait(&mut Limits::within(timeout)),
            Work::Refused(_) | Work::Taken => true,
        }
    }

    /// Undoes its receives, even those that are done. A message that one of them had matched goes back to its
    /// place in the queue, so none is lost. Sends and collectives cannot be undone, and go on.
    pub fn cancel(self) {
        if let Work::Transfers { started, .. } = &self.0 {
            started.cancel_receives();
        }
    }

    /// Gives up the handle, and lets all the work go on, receives too.
    pub fn detach(mut self) {
        self.let_go(false);
    }

    fn let_go(&mut self, cancels: bool) {
        if let Work::Transfers {
            started,
            buffers,
            into_owner: Some(into_owner),
        } = std::mem::replace(&mut self.0, Work::Taken)
        {
            if cancels {
                started.cancel_receives();
            }
            started.detach(|| into_owner(buffers));
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.let_go(true);
    }
}

impl<T> Unpin for Pending<T> {}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.is_done() || sealed::Watch::watch(&*self, Some(context.waker())).is_some() {
            return Poll::Ready(self.take());
        }
        Poll::Pending
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("done", &self.is_done())
            .finish()
    }
}

/// A [`Pending`] of any type. With `&dyn Waitable`, [`wait_any`] takes handles of different types.
pub trait Waitable: sealed::Watch {}

impl<T> Waitable for Pending<T> {}

mod sealed {
    use std::task::Waker;

    use crate::runtime::messages::Started;

    pub struct Transfers<'p>(pub(super) &'p Started);

    pub trait Watch {
        fn transfers(&self) -> Option<Transfers<'_>>;

        /// Runs started collectives on this thread, unless another is running them.
        fn run_here(&self);

        /// Its place in the order in which work finishes, if it has. If not, `waker` is called when it does.
        fn watch(&self, waker: Option<&Waker>) -> Option<u64>;
    }
}

impl<T> sealed::Watch for Pending<T> {
    fn transfers(&self) -> Option<sealed::Transfers<'_>> {
        match &self.0 {
            Work::Transfers { started, .. } => Some(sealed::Transfers(started)),
            _ => None,
        }
    }

    fn run_here(&self) {
        if let Work::Collectives { outcome, runner } = &self.0 {
            runner.run_until(&|| outcome.is_done());
        }
    }

    fn watch(&self, waker: Option<&Waker>) -> Option<u64> {
        match &self.0 {
            Work::Collectives { outcome, runner } => {
                runner.hurry();
                outcome.watch(waker)
            }
            Work::Transfers { started, .. } => started.watch(waker),
            Work::Refused(_) | Work::Taken => Some(0),
        }
    }
}

/// Blocks until one of `handles` is done, and returns its position; `None` if there are none. Of several that
/// are done it names the one that finished first, so none is passed over for ever.
///
/// ```
/// # let comm = ringfold::Communicator::from_env()?;
/// # let peer = comm.rank();
/// let mut receives = Vec::from_iter((0..3).map(|tag| comm.start_receive_message([0_u8], peer, tag)));
/// # comm.send_message(&[7_u8], peer, 2)?;
/// let first = ringfold::wait_any(&receives).unwrap();
/// let (byte, status) = receives.swap_remove(first).wait()?;
/// assert_eq!((byte, status.tag), ([7], 2));
/// # Ok::<(), ringfold::Error>(())
/// ```
pub fn wait_any<'p, W: Waitable + ?Sized + 'p>(
    handles: impl IntoIterator<Item = &'p W>,
) -> Option<usize> {
    wait_any_until(handles, None, || false)
}

/// [`wait_any`], which also returns `None` once `timeout` has passed.
pub fn wait_any_within<'p, W: Waitable + ?Sized + 'p>(
    handles: impl IntoIterator<Item = &'p W>,
    timeout: Duration,
) -> Option<usize> {
    wait_any_until(handles, Instant::now().checked_add(timeout), || false)
}

/// [`wait_any`], which also returns `None` at the `deadline` or when `give_up` says so. It asks `give_up` about ten
/// times a second, which is how an interpreter can honour Ctrl-C. The work goes on.
///
/// With one handle to collectives and no deadline, this thread may run them itself, as in [`Pending::wait`]. They
/// can then be ended only through [`interrupt_when`](crate::Communicator::interrupt_when).
pub fn wait_any_until<'p, W: Waitable + ?Sized + 'p>(
    handles: impl IntoIterator<Item = &'p W>,
    deadline: Option<Instant>,
    mut give_up: impl FnMut() -> bool,
) -> Option<usize> {
    let handles = smallvec::SmallVec::<[_; 4]>::from_iter(handles);
    let mut limits = Limits {
        deadline,
        give_up: Some(&mut give_up),
        others: &[],
    };
    let transfers = handles.iter().filter_map(|it| Some(it.transfers()?.0));
    let transfers = smallvec::SmallVec::<[_; 4]>::from_iter(transfers);
    let has_one_engine = transfers
        .windows(2)
        .all(|pair| Arc::ptr_eq(pair[0].engine(), pair[1].engine()));
    if has_one_engine && transfers.len() == handles.len() {
        return Started::wait_any(&transfers, &mut limits);
    }

    if let ([only], None) = (&handles[..], deadline) {
        only.run_here();
        if only.watch(None).is_some() {
            return Some(0);
        }
    }

    // Other threads do the work, and wake this one.
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let since = Instant::now();
    let first = loop {
        let orders = handles.iter().map(|handle| handle.watch(Some(&waker)));
        let done = orders.zip(0..).filter_map(|(order, at)| Some((order?, at)));
        if let Some((_, at)) = done.min() {
            break Some(at);
        }
        let Some(time) = limits.sleep_time() else {
            break None;
        };
        let before = Instant::now();
        std::thread::park_timeout(time);
        if before.elapsed() >= time && limits.gives_up() {
            break None;
        }
        if transfers.len() == handles.len() {
            transfers[0].check_timeout(since);
        }
    };
    handles.iter().for_each(|handle| _ = handle.watch(None));
    if let Some(transfers) = first.and_then(|at| handles[at].transfers()) {
        // They have finished, so this only notes that the program has seen that.
        transfers.0.wait(&mut Limits::within(Duration::ZERO));
    }
    first
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
