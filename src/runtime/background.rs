//! The two threads behind started work, and how blocking calls keep their order with it.
//!
//! Collectives have one channel of links, and sends and receives another. Starting work lends its channel to a
//! thread: the *worker* runs collectives one after another, and the [progress thread](super::progress) carries all
//! sends and receives at once. A blocking call takes the channel back as soon as that thread is idle, so
//! it costs the same as if nothing had ever been started.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use crossbeam::channel::{self, Receiver, Sender};

use super::progress::{self, Finish, Request};
use crate::comm::{Communicator, Pending};
use crate::control::World;
use crate::host::{Channel, Executor, NAP};
use crate::os::Waker;
use crate::plan::job::{Job, OrderingQueue};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

/// Calls to make on the worker's *twin* of the communicator, which holds the channel while it is lent.
type Work = Box<dyn FnOnce(&mut Communicator) + Send>;

#[derive(Default)]
pub(crate) struct Background {
    /// Whether a blocking call has to look any further than this.
    engaged: bool,
    of_twin: bool,
    worker: Option<Thread<Communicator, Work>>,
    progress_thread: Option<Thread<Executor, Request>>,
}

impl Background {
    pub fn of_twin() -> Self {
        Self {
            engaged: true,
            of_twin: true,
            worker: None,
            progress_thread: None,
        }
    }

    pub fn is_of_twin(&self) -> bool {
        self.of_twin
    }

    #[inline]
    pub fn is_engaged(&self) -> bool {
        self.engaged
    }

    /// Queues `work`. The first time, it makes the worker.
    pub fn start_work(&mut self, host: &mut Executor, work: Work) -> Result<()> {
        self.check_start(host, "start more work")?;
        let worker = match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(Thread::spawn(
                "ringfold-worker",
                Communicator::twin(host.sibling()?),
                serve,
            )?),
        };
        self.engaged = true;
        worker.post(host, work);
        Ok(())
    }

    /// Hands sends and receives to the progress thread, which calls `finish` after its last use of them.
    ///
    /// # Safety
    /// The jobs come from the planner of the communicator that owns `self`, and their buffers are as
    /// [`Run::new`](crate::host::Run::new) needs them until `finish` is called or dropped.
    pub unsafe fn start_transfers(
        &mut self,
        host: &mut Executor,
        jobs: Vec<Job>,
        finish: Finish,
    ) -> Result<()> {
        self.check_start(host, TRANSFER)?;
        let progress_thread = match &mut self.progress_thread {
            Some(progress_thread) => progress_thread,
            none => none.insert(Thread::spawn(
                "ringfold-progress",
                host.sibling()?,
                progress::serve,
            )?),
        };
        self.engaged = true;
        progress_thread.post(host, Request { jobs, finish });
        Ok(())
    }

    fn check_start(&self, host: &Executor, attempt: &str) -> Result<()> {
        host.world().check_process()?;
        if self.of_twin {
            Err(Error::Invalid(format!(
                "work that has been started cannot {attempt}"
            )))
        } else {
            Ok(())
        }
    }

    /// Makes way for a blocking call, and says whether that has carried its `job` out already.
    ///
    /// # Safety
    /// As for [`make_way`](Self::make_way), until this returns.
    #[cold]
    pub unsafe fn intercept(&mut self, host: &mut Executor, job: &Job) -> Result<bool> {
        if job.ordering_queue == OrderingQueue::Collective {
            return self.finish_collectives(host).map(|()| false);
        }
        // SAFETY: the caller vouches for the job, and the guard is gone before this returns.
        let diverted = unsafe { self.make_way(host, &mut vec![job.clone()]) }?;
        diverted.map_or(Ok(false), |diverted| diverted.wait(host).map(|()| true))
    }

    /// Makes way for a blocking group. Its sends and receives go to the progress thread, and out of `jobs`, if
    /// they would otherwise have to wait for started work. Its collectives do wait.
    ///
    /// # Safety
    /// The jobs come from the planner of the communicator that owns `self`, and their buffers are as
    /// [`Run::new`](crate::host::Run::new) needs them until the guard, which is not leaked, is dropped.
    pub unsafe fn make_way(
        &mut self,
        host: &mut Executor,
        jobs: &mut Vec<Job>,
    ) -> Result<Option<Diverted>> {
        let is_transfer = |job: &Job| {
            job.ordering_queue != OrderingQueue::Collective && job.call.memory == Memory::Host
        };
        let has_collectives = jobs
            .iter()
            .any(|job| job.ordering_queue == OrderingQueue::Collective);
        let mut diverted = None;
        if self.engaged && jobs.iter().any(is_transfer) {
            self.check_start(host, TRANSFER)?;
            if is_busy(&self.progress_thread) || has_collectives && is_busy(&self.worker) {
                let (pending, promise) = Pending::new();
                let transfers = jobs.extract_if(.., |job| is_transfer(job)).collect();
                // SAFETY: the guard keeps the caller, and so the buffers, until the promise is gone.
                unsafe {
                    self.start_transfers(host, transfers, Box::new(|outcome| promise.keep(outcome)))
                }?;
                diverted = Some(Diverted(Some(pending)));
            } else {
                self.finish_transfers(host)?;
            }
        }
        if has_collectives {
            self.finish_collectives(host)?;
        }
        Ok(diverted)
    }

    /// Waits for all started work.
    pub fn finish(&mut self, host: &mut Executor) -> Result<()> {
        let collectives = self.finish_collectives(host);
        self.finish_transfers(host).and(collectives)
    }

    /// Waits for all started collectives, and takes their channel back.
    pub fn finish_collectives(&mut self, host: &mut Executor) -> Result<()> {
        self.worker
            .iter_mut()
            .try_for_each(|worker| worker.finish(host))?;
        self.review(host)
    }

    /// Waits for all started sends and receives, and takes their channel back.
    fn finish_transfers(&mut self, host: &mut Executor) -> Result<()> {
        self.progress_thread
            .iter_mut()
            .try_for_each(|progress_thread| progress_thread.finish(host))?;
        self.review(host)
    }

    fn review(&mut self, host: &Executor) -> Result<()> {
        self.engaged = self.of_twin
            || self
                .worker
                .as_ref()
                .is_some_and(|worker| worker.has_channel)
            || self
                .progress_thread
                .as_ref()
                .is_some_and(|progress_thread| progress_thread.has_channel);
        host.world().check()
    }

    /// Lets all started work run to its end, unless this thread is panicking, and joins both threads.
    pub fn stop(&mut self, world: &World) {
        if world.is_inherited() {
            // A forked child has the handles, but no threads behind them.
            return std::mem::forget(std::mem::take(self));
        }
        if std::thread::panicking() {
            world.leave();
        }
        self.progress_thread
            .take()
            .into_iter()
            .for_each(Thread::join);
        self.worker.take().into_iter().for_each(Thread::join);
    }
}

const TRANSFER: &str = "send or receive; use start_send, start_receive or start_transfers";

fn is_busy<S, M>(thread: &Option<Thread<S, M>>) -> bool {
    thread
        .as_ref()
        .is_some_and(|thread| *lock(&thread.worker_state.unfinished) > 0)
}

/// The worker's loop.
fn serve(worker_state: &WorkerState<Communicator, Work>) {
    for work in &worker_state.inbox {
        worker_state.complete(|| work(&mut worker_state.state()));
    }
}

/// The sends and receives of a blocking call that the progress thread is carrying. They borrow the caller's
/// buffers, so dropping this waits for them.
pub(crate) struct Diverted(Option<Pending<()>>);

impl Diverted {
    pub fn wait(mut self, host: &mut Executor) -> Result<()> {
        while self
            .0
            .as_ref()
            .is_some_and(|pending| !pending.is_done_within(NAP))
        {
            host.heed_interrupt();
        }
        self.0.take().map_or(Ok(()), Pending::wait)
    }
}

impl Drop for Diverted {
    fn drop(&mut self) {
        _ = self.0.take().map(Pending::wait);
    }
}

/// What a thread works with: something that can hold a channel.
pub(crate) trait Holder: Send + 'static {
    const CHANNEL: Channel;

    fn executor(&mut self) -> &mut Executor;
}

impl Holder for Communicator {
    const CHANNEL: Channel = Channel::Collectives;

    fn executor(&mut self) -> &mut Executor {
        &mut self.host
    }
}

impl Holder for Executor {
    const CHANNEL: Channel = Channel::Transfers;

    fn executor(&mut self) -> &mut Executor {
        self
    }
}

/// A thread that has a state `S` and is sent messages `M`, as its communicator sees it.
struct Thread<S, M> {
    worker_state: Arc<WorkerState<S, M>>,
    outbox: Sender<M>,
    /// Wakes it while it waits for links.
    waker: Arc<Waker>,
    has_channel: bool,
    handle: JoinHandle<()>,
}

/// The same, as the thread sees it.
pub(crate) struct WorkerState<S, M> {
    pub inbox: Receiver<M>,
    world: Arc<World>,
    /// The thread locks it only while some message is unfinished.
    state: Mutex<S>,
    unfinished: Mutex<usize>,
    idle: Condvar,
}

impl<S, M> WorkerState<S, M> {
    pub fn state(&self) -> MutexGuard<'_, S> {
        lock(&self.state)
    }

    /// Does the last that a message needs, which may run the user's code, and counts it as finished.
    pub fn complete(&self, last: impl FnOnce()) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(last)) {
            panicked(&self.world, &*payload);
        }
        *lock(&self.unfinished) -= 1;
        self.idle.notify_one();
    }
}

impl<S: Holder, M: Send + 'static> Thread<S, M> {
    fn spawn(name: &str, mut state: S, serve: fn(&WorkerState<S, M>)) -> Result<Self> {
        let (outbox, inbox) = channel::unbounded();
        let (world, waker) = (
            Arc::clone(state.executor().world()),
            Arc::clone(state.executor().waker()),
        );
        let (state, unfinished, idle) = (Mutex::new(state), Mutex::new(0), Condvar::new());
        let worker_state = Arc::new(WorkerState {
            inbox,
            world,
            state,
            unfinished,
            idle,
        });
        let theirs = Arc::clone(&worker_state);
        let handle = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || serve(&theirs));
        let handle = handle.map_err(|error| {
            worker_state
                .world
                .fail(Error::system("start a thread")(error))
        })?;
        Ok(Self {
            worker_state,
            outbox,
            waker,
            has_channel: false,
            handle,
        })
    }

    fn post(&mut self, host: &mut Executor, message: M) {
        if !std::mem::replace(&mut self.has_channel, true) {
            host.swap_channel(self.worker_state.state().executor(), S::CHANNEL);
        }
        *lock(&self.worker_state.unfinished) += 1;
        _ = self.outbox.send(message); // The worker_state keeps the inbox open.
        if S::CHANNEL == Channel::Transfers {
            self.waker.ring();
        }
    }

    fn finish(&mut self, host: &mut Executor) -> Result<()> {
        if self.has_channel {
            host.world().check_process()?;
            while !self.is_idle_soon() {
                host.heed_interrupt();
            }
            host.swap_channel(self.worker_state.state().executor(), S::CHANNEL);
            self.has_channel = false;
        }
        Ok(())
    }

    fn is_idle_soon(&self) -> bool {
        let woken = self.worker_state.idle.wait_timeout_while(
            lock(&self.worker_state.unfinished),
            NAP,
            |count| *count > 0,
        );
        *woken.unwrap_or_else(PoisonError::into_inner).0 == 0
    }

    fn join(self) {
        drop(self.outbox);
        // Started work may own the communicator, and so be the one to drop it.
        if self.handle.thread().id() != std::thread::current().id() {
            _ = self.handle.join();
        } else {
            self.worker_state.world.abort();
        }
    }
}

/// Ends the world because started work panicked: the other ranks would wait for the rest of it.
pub(crate) fn panicked(world: &World, payload: &(dyn Any + Send)) -> Error {
    let message = payload
        .downcast_ref::<&str>()
        .copied()
        .or(payload.downcast_ref::<String>().map(String::as_str));
    let cause = format!(
        "work that it had started panicked: {}",
        message.unwrap_or("no message")
    );
    world.fail(Error::Lost {
        rank: world.rank(),
        cause,
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
