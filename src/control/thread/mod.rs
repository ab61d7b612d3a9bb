//! The control thread. All communicators of a process share it, with its listeners and its connections.
//!
//! The thread waits on the sockets, makes and accepts connections, and gives the [`Router`] what has come. A
//! caller that has something to send takes the router's lock and writes to the sockets itself, so only the
//! receiving process has to wake a thread.
//!
//! The thread starts with the first communicator and ends with the last. A process has a second one only if its
//! communicators differ in where they listen.

pub(super) mod envelope;
mod participant;
mod router;
pub(super) mod sessions;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::bootstrap::config::Config;
use crate::bootstrap::connector::{Connector, Event};
use crate::bootstrap::listener::Scope;
use crate::bootstrap::peer_info::PeerInfo;
use crate::os::{self, Waker};
use crate::types::error::{Error, Result};
pub(super) use participant::Participant;
pub(super) use router::warn_of_mismatch;
use router::{Router, WAKER_KEY};

/// How long the thread waits, before it ends, for the peers to acknowledge the last goodbyes.
const FAREWELL: Duration = Duration::from_millis(400);

/// What the control thread and the callers share.
struct ThreadState {
    info: Arc<PeerInfo>,
    router: Mutex<Router>,
    waker: Waker,
}

impl ThreadState {
    /// Changes the router on the caller's thread, and does what follows from that.
    fn with<T>(&self, change: impl FnOnce(&mut Router) -> T) -> T {
        let mut router = lock(&self.router);
        let result = change(&mut router);
        if router.dispatch() {
            self.waker.wake();
        }
        result
    }

    fn run(&self, mut connector: Connector) {
        let mut due = Instant::now();
        let mut deadline = None;
        loop {
            let events = connector.poll(due.saturating_duration_since(Instant::now()));
            if matches!(&events, Ok(it) if it.iter().any(|it| matches!(it, Event::Ready(WAKER_KEY))))
            {
                self.waker.clear();
            }
            let mut router = lock(&self.router);
            let events = events.unwrap_or_else(|error| {
                router.fail_all(&error);
                Vec::new()
            });
            if router.should_stop && deadline.is_none() {
                router.begin_closing();
                deadline = Some(Instant::now() + FAREWELL);
            }
            due = router.turn(events, &mut connector);
            if let Some(deadline) = deadline {
                if router.is_delivered() || Instant::now() >= deadline {
                    // A peer that sees its connection end must find nothing listening.
                    drop(connector);
                    return router.clear();
                }
                due = due.min(deadline);
            }
        }
    }
}

/// A running control thread. Dropping this ends it.
struct ControlThread {
    state: Arc<ThreadState>,
    scope: Scope,
    config: Config,
    thread: Option<JoinHandle<()>>,
}

impl ControlThread {
    /// The thread of this process that listens as `scope` and `config` ask. It is started if there is none.
    fn get(scope: Scope, config: &Config) -> Result<Arc<Self>> {
        let mut threads = lock(&Registry::of_this_process().threads);
        threads.retain(|thread| thread.strong_count() > 0);
        let running = Vec::from_iter(threads.iter().filter_map(Weak::upgrade));
        if let Some(thread) = running.iter().find(|it| it.serves(scope, config)) {
            return Ok(Arc::clone(thread));
        }
        let thread = Arc::new(Self::start(scope, config)?);
        threads.push(Arc::downgrade(&thread));
        Ok(thread)
    }

    fn serves(&self, scope: Scope, config: &Config) -> bool {
        let ours = &self.config;
        self.scope == scope
            && ours.interfaces == config.interfaces
            && ours.family == config.family
            && ours.ports == config.ports
            && ours.advertise == config.advertise
            && ours.shared_memory == config.shared_memory
            && ours.host_id == config.host_id
    }

    fn start(scope: Scope, config: &Config) -> Result<Self> {
        let (info, listeners) = PeerInfo::with_listeners(scope, config)?;
        let connector = Connector::new(listeners, info.secret)?;
        let watch = |waker: Waker| {
            connector.poller.watch(waker.handle(), WAKER_KEY)?;
            Ok(waker)
        };
        let waker = Waker::new().and_then(watch);
        let info = Arc::new(info);
        let state = Arc::new(ThreadState {
            router: Mutex::new(Router::new(Arc::clone(&info))),
            waker: waker.map_err(Error::system("create a waker"))?,
            info,
        });
        let theirs = Arc::clone(&state);
        let thread = std::thread::Builder::new().name("ringfold".into());
        let thread = thread.spawn(move || theirs.run(connector));
        Ok(Self {
            state,
            scope,
            config: config.clone(),
            thread: Some(thread.map_err(Error::system("start a thread"))?),
        })
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        lock(&self.state.router).should_stop = true;
        self.state.waker.wake();
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

/// The control threads of one process. A forked child appends a registry of its own, because a thread of its
/// parent may have held this one's lock.
struct Registry {
    process: u64,
    threads: Mutex<Vec<Weak<ControlThread>>>,
    next: OnceLock<Box<Registry>>,
}

impl Registry {
    fn of_this_process() -> &'static Self {
        static FIRST: OnceLock<Box<Registry>> = OnceLock::new();
        let process = os::process_tag();
        let mut slot = &FIRST;
        loop {
            let registry = slot.get_or_init(|| {
                Box::new(Self {
                    process,
                    threads: Mutex::default(),
                    next: OnceLock::new(),
                })
            });
            if registry.process == process {
                return registry;
            }
            slot = &registry.next;
        }
    }
}

/// One rank's place at the control thread. Dropping it makes the rank leave.
pub(super) struct Mailbox {
    number: u64,
    state: Arc<ThreadState>,
    /// Keeps the thread running until the mailbox is closed.
    thread: Mutex<Option<Arc<ControlThread>>>,
    process: u64,
}

impl Mailbox {
    /// Reserves the mailbox with this number. It keeps what comes until [`Self::open`].
    pub fn reserve(number: u64, scope: Scope, config: &Config) -> Result<Self> {
        let thread = ControlThread::get(scope, config)?;
        lock(&thread.state.router).reserve(number);
        Ok(Self {
            number,
            state: Arc::clone(&thread.state),
            thread: Mutex::new(Some(thread)),
            process: os::process_tag(),
        })
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// The peer info of the listeners, with the settings of the first rank that used them.
    pub fn process_info(&self) -> &PeerInfo {
        &self.state.info
    }

    pub fn open(&self, participant: Participant) {
        self.state
            .with(|router| router.open(self.number, participant));
    }

    /// Runs `change` on this mailbox's rank, unless that has left, and sends what follows from it.
    pub fn with<T>(&self, change: impl FnOnce(&mut Participant) -> T) -> Option<T> {
        self.state
            .with(|router| router.participant(self.number).map(change))
    }

    /// Makes the next tick come within `period`.
    pub fn tick_within(&self, period: Duration) {
        self.state.with(|router| router.tick_within(period));
    }

    /// Says goodbye. Only the last mailbox of a process waits for the peers, and for less than half a second.
    /// Returns whether it was still open.
    pub fn close(&self) -> bool {
        let mut thread = lock(&self.thread);
        self.state.with(|router| router.close(self.number));
        thread.take().is_some()
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if os::is_this_process(self.process) {
            self.close();
        } else {
            // A forked child has no control thread, and must not touch its parent's connections.
            let thread = self.thread.get_mut();
            std::mem::forget(thread.unwrap_or_else(PoisonError::into_inner).take());
            std::mem::forget(Arc::clone(&self.state));
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
