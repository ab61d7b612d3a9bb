//! Started collectives, and how blocking calls keep their order with them.
//!
//! Starting work lends the communicator's links for collectives to a *twin* of the communicator, on which the
//! work makes its calls. Work runs in order, one piece at a time, on whichever thread gets to it first: the
//! worker thread, or a thread that waits for it. A blocking collective takes the links back once all work has
//! run, so it costs the same as if nothing had ever been started.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use crate::control::World;
use crate::host::{Executor, LONGEST_SLEEP};
use crate::types::error::{Error, Result};

/// The name of the worker thread.
pub(crate) const THREAD_NAME: &str = "ringfold-worker";

/// Waking the worker thread costs microseconds, which is wasted if the caller waits for the work at once. While
/// callers do that, the thread is not woken, and looks for work at this interval instead.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A caller that waits this soon after starting would gain nothing from a thread on another core.
const AT_ONCE: Duration = Duration::from_micros(20);

/// Calls to make on the twin.
pub(crate) type Work<T> = Box<dyn FnOnce(&mut T) + Send>;

/// What work makes its calls on.
pub(crate) trait Twin: Send + 'static {
    fn executor(&mut self) -> &mut Executor;
}

/// The communicator's end.
pub(crate) struct Worker<T> {
    shared: Arc<Shared<T>>,
    thread: JoinHandle<()>,
    has_links: bool,
}

struct Shared<T> {
    world: Arc<World>,
    queue: Mutex<Queue<T>>,
    /// Wakes the worker thread.
    wanted: Condvar,
    /// Wakes those who wait for all work to have run.
    idle: Condvar,
}

struct Queue<T> {
    work: VecDeque<(Work<T>, Instant)>,
    /// The twin, or the thread that is running work on it.
    twin: Result<Box<T>, ThreadId>,
    /// Whether a caller has waited for its work at once since the worker thread last looked.
    was_run_at_once: bool,
    /// Whether the worker thread should leave new work to its caller for one interval.
    is_polling: bool,
    /// Whether the worker thread waits on `wanted`, and how many threads wait on `idle`.
    is_asleep: bool,
    idle_waiters: usize,
    is_closed: bool,
}

/// A worker as the handle to its work sees it.
pub(crate) trait Runner: Send + Sync {
    /// Runs queued work on this thread until `is_done`, or until another thread has taken over.
    fn run_until(&self, is_done: &dyn Fn() -> bool);

    /// Has the worker thread begin at once, because the caller will not run the work itself.
    fn hurry(&self);

    /// Waits until all work has run. It calls `while_waiting` about ten times a second.
    fn finish(&self, while_waiting: &mut dyn FnMut());
}

impl<T: Twin> Worker<T> {
    pub fn new(mut twin: T) -> Result<Self> {
        let shared = Arc::new(Shared {
            world: Arc::clone(twin.executor().world()),
            queue: Mutex::new(Queue {
                work: VecDeque::new(),
                twin: Ok(Box::new(twin)),
                was_run_at_once: false,
                is_polling: false,
                is_asleep: false,
                idle_waiters: 0,
                is_closed: false,
            }),
            wanted: Condvar::new(),
            idle: Condvar::new(),
        });
        let theirs = Arc::clone(&shared);
        let builder = std::thread::Builder::new().name(THREAD_NAME.into());
        let thread = builder.spawn(move || theirs.serve());
        let thread = thread.map_err(Error::system("start a thread"));
        Ok(Self {
            thread: thread.map_err(|error| shared.world.fail(error))?,
            shared,
            has_links: false,
        })
    }

    pub fn runner(&self) -> Arc<dyn Runner> {
        Arc::clone(&self.shared) as _
    }

    /// Whether a blocking collective must call [`finish`](Self::finish) first.
    #[inline(always)]
    pub fn has_links(&self) -> bool {
        self.has_links
    }

    /// Queues `work`, and lends it the links of `host`.
    pub fn start(&mut self, host: &mut Executor, work: Work<T>) -> Result<()> {
        let mut queue = self.shared.lock();
        if queue.is_running_here() {
            return Err(nested());
        }
        if let (false, Ok(twin)) = (self.has_links, &mut queue.twin) {
            host.swap_links(twin.executor());
            self.has_links = true;
        }
        queue.work.push_back((work, Instant::now()));
        if !queue.is_polling {
            self.shared.wake(queue);
        }
        Ok(())
    }

    /// Waits until all work has run, and gives `host` its links back.
    pub fn finish(&mut self, host: &mut Executor) -> Result<()> {
        if self.has_links {
            host.world().check_process()?;
            self.shared.finish(&mut || host.check_interrupt());
            if let Ok(twin) = &mut self.shared.lock().twin {
                host.swap_links(twin.executor());
                self.has_links = false;
            }
        }
        host.world().check()
    }

    /// Lets all work run to its end, and joins the thread.
    pub fn stop(self) {
        let mut queue = self.shared.lock();
        queue.is_closed = true;
        // Started work may own the communicator, and so be the one to drop it.
        let is_within_work = queue.is_running_here();
        self.shared.wake(queue);
        if is_within_work {
            self.shared.world.abort();
        } else {
            _ = self.thread.join();
        }
    }
}

impl<T> Queue<T> {
    fn is_idle(&self) -> bool {
        self.work.is_empty() && self.twin.is_ok()
    }

    fn is_running_here(&self) -> bool {
        matches!(self.twin, Err(runner) if runner == std::thread::current().id())
    }

    /// How long the next work has been queued, if it can run now.
    fn age_of_next(&self) -> Option<Duration> {
        let (_, started) = self.work.front().filter(|_| self.twin.is_ok())?;
        Some(started.elapsed())
    }
}

impl<T: Twin> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, Queue<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake(&self, mut queue: MutexGuard<Queue<T>>) {
        queue.is_polling = false;
        queue.was_run_at_once = false;
        if std::mem::take(&mut queue.is_asleep) {
            drop(queue);
            self.wanted.notify_one();
        }
    }

    /// The worker thread's loop.
    fn serve(&self) {
        let mut queue = self.lock();
        while !(queue.is_closed && queue.is_idle()) {
            let age = queue.age_of_next();
            if age.is_some_and(|age| !queue.is_polling || age >= POLL_INTERVAL) {
                queue.is_polling = false;
                queue = self.run_next(queue);
                continue;
            }
            queue.is_polling = std::mem::take(&mut queue.was_run_at_once) || age.is_some();
            queue.is_asleep = true;
            queue = if queue.is_polling {
                let woken = self.wanted.wait_timeout(queue, POLL_INTERVAL);
                woken.unwrap_or_else(PoisonError::into_inner).0
            } else {
                let woken = self.wanted.wait(queue);
                woken.unwrap_or_else(PoisonError::into_inner)
            };
            queue.is_asleep = false;
        }
    }

    /// Runs the next work, which must be able to run now, with the lock let go of.
    fn run_next<'q>(&'q self, mut queue: MutexGuard<'q, Queue<T>>) -> MutexGuard<'q, Queue<T>> {
        let here = Err(std::thread::current().id());
        let (Some((work, _)), Ok(mut twin)) = (
            queue.work.pop_front(),
            std::mem::replace(&mut queue.twin, here),
        ) else {
            unreachable!("`age_of_next` has found work and the twin");
        };
        drop(queue);
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(&mut twin))) {
            panicked(&self.world, &*payload);
        }
        queue = self.lock();
        queue.twin = Ok(twin);
        if queue.idle_waiters > 0 && queue.is_idle() {
            self.idle.notify_all();
        }
        queue
    }
}

impl<T: Twin> Runner for Shared<T> {
    fn run_until(&self, is_done: &dyn Fn() -> bool) {
        if self.world.is_inherited() {
            return;
        }
        // Without a core of its own, the worker thread could only take the caller's.
        let has_spare_core = self.world.occupancy().cores() > 1;
        let at_once = if has_spare_core {
            AT_ONCE
        } else {
            POLL_INTERVAL
        };
        let mut queue = self.lock();
        while let Some(age) = queue.age_of_next().filter(|_| !is_done()) {
            queue.was_run_at_once = age < at_once;
            queue.is_polling &= age < at_once;
            queue = self.run_next(queue);
        }
        if queue.is_closed || !queue.is_polling && !queue.work.is_empty() {
            self.wake(queue);
        }
    }

    fn hurry(&self) {
        if !self.world.is_inherited() {
            let queue = self.lock();
            if queue.age_of_next().is_some() {
                self.wake(queue);
            }
        }
    }

    fn finish(&self, while_waiting: &mut dyn FnMut()) {
        while !self.world.is_inherited() {
            self.run_until(&|| false);
            let mut queue = self.lock();
            if queue.is_idle() || queue.is_running_here() {
                return;
            }
            queue.idle_waiters += 1;
            let woken = self
                .idle
                .wait_timeout_while(queue, LONGEST_SLEEP, |it| !it.is_idle());
            let (mut queue, wait) = woken.unwrap_or_else(PoisonError::into_inner);
            queue.idle_waiters -= 1;
            drop(queue);
            if wait.timed_out() {
                while_waiting();
            }
        }
    }
}

/// Ends the communicator because started work panicked: the other ranks would wait for the rest of it.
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

pub(crate) fn nested() -> Error {
    Error::Invalid("work that has been started cannot start more work".into())
}
