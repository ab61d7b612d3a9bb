//! The engine's lock, and how threads that share it wake each other.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::state::State;
use crate::control::World;
use crate::os::{self, Interest, Waker};
use crate::types::error::{Error, Result};

/// Says whether the user wants a long wait to end.
pub(crate) type Interrupt = Box<dyn FnMut() -> bool + Send>;

/// One rank's sends and receives. Any thread may use it.
pub(crate) struct Engine {
    pub(super) world: Arc<World>,
    shared: Mutex<Shared>,
    /// Wakes the thread that sleeps on the links. It is made by the first message call.
    pub(super) waker: OnceLock<Arc<Waker>>,
    /// Wakes the other threads that wait meanwhile.
    changed: Condvar,
    interrupt: Mutex<Option<Interrupt>>,
}

struct Shared {
    state: State,
    threads: Threads,
}

/// What the threads that use an engine know of each other.
#[derive(Default)]
pub(super) struct Threads {
    pub progress: Option<JoinHandle<()>>,
    /// Counts how often callers have taken the lock, and how often they have polled every link. If neither count changes, the
    /// progress thread takes over.
    pub calls: u64,
    pub full_polls: u64,
    /// Whether a transfer has been left unfinished since the progress thread last looked.
    pub has_new_work: bool,
    /// Whether the progress thread should take over at its next look, even if callers have just used the engine.
    pub is_urgent: bool,
    /// Whether the progress thread would be slow to look again unless it is unparked.
    pub is_pausing_long: bool,
    /// Whether a thread sleeps on the links, and whether it has been woken already. Only one does at a time.
    pub has_sleeper: bool,
    is_sleeper_woken: bool,
    /// The threads that wait on the condition variable because there is a sleeper.
    followers: usize,
}

impl Threads {
    pub fn unpark_progress(&mut self) {
        self.is_pausing_long = false;
        if let Some(progress) = &self.progress {
            progress.thread().unpark();
        }
    }
}

impl Engine {
    /// `slot_bytes` is the longest payload on a link, and is the same on all ranks.
    pub fn new(world: Arc<World>, slot_bytes: usize) -> Self {
        Self {
            shared: Mutex::new(Shared {
                state: State::new(Arc::clone(&world), slot_bytes),
                threads: Threads::default(),
            }),
            world,
            waker: OnceLock::new(),
            changed: Condvar::new(),
            interrupt: Mutex::new(None),
        }
    }

    #[inline(always)]
    pub fn world(&self) -> &Arc<World> {
        &self.world
    }

    pub fn set_interrupt(&self, interrupt: Interrupt) {
        *self
            .interrupt
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Some(interrupt);
    }

    /// Asks the user whether a long wait should end, unless another thread is asking.
    pub fn is_interrupted(&self) -> bool {
        let interrupt = self.interrupt.try_lock();
        interrupt.is_ok_and(|mut interrupt| interrupt.as_mut().is_some_and(|is_wanted| is_wanted()))
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_> {
        Guard {
            engine: self,
            shared: Some(self.lock_shared()),
        }
    }

    #[inline(always)]
    fn lock_shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lock, unless this process is a forked child, in which another thread may hold it for ever.
    #[inline(always)]
    pub(super) fn lock_checked(&self) -> Result<Guard<'_>> {
        self.world.check_process()?;
        Ok(self.lock())
    }
}

/// Holds the engine's lock. Letting go of it wakes whoever has to know what happened meanwhile.
pub(super) struct Guard<'e> {
    pub engine: &'e Engine,
    /// `None` only while [`unlocked`](Self::unlocked) runs, and in `drop`.
    shared: Option<MutexGuard<'e, Shared>>,
}

impl<'e> Guard<'e> {
    #[inline(always)]
    fn shared(&mut self) -> &mut Shared {
        self.shared.as_mut().expect("the guard holds the lock")
    }

    #[inline(always)]
    pub fn threads(&mut self) -> &mut Threads {
        &mut self.shared().threads
    }

    /// Lets go of the lock while `work` runs. If that panics, the communicator ends.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.unlock();
        let borrow_guard = BorrowGuard(self.engine);
        let result = work();
        borrow_guard.disarm();
        self.shared = Some(self.engine.lock_shared());
        result
    }

    /// Sleeps until a link may be ready or another thread has changed something, for at most `timeout`. The caller
    /// has found nothing to do since it took the lock, and lets go of the lock before it sleeps again.
    #[cold]
    pub fn sleep(&mut self, timeout: Duration) {
        let engine = self.engine;
        if self.threads().has_sleeper {
            return self.follow(timeout);
        }
        let Some(waker) = engine.waker.get() else {
            return;
        };
        waker.clear();
        let changes = self.changes;
        let mut interests = vec![(waker.handle(), Interest::Read)];
        self.park(&mut interests);
        // What happened before the waker was cleared, or before a peer could see us park, wakes nobody.
        let has_moved = self.poll_all();
        self.review_peers();
        if !has_moved && self.changes == changes && self.check().is_ok() {
            self.wake_sleepers();
            self.threads().has_sleeper = true;
            self.threads().is_sleeper_woken = false;
            self.unlocked(|| os::wait(&interests, timeout));
            self.threads().has_sleeper = false;
            self.needs_wakeup = true; // A follower may have to become the sleeper.
        }
        self.unpark();
    }

    fn follow(&mut self, timeout: Duration) {
        self.wake_sleepers();
        if self.to_wake.is_empty() && self.to_drop.is_empty() {
            self.threads().followers += 1;
            let shared = self.shared.take().expect("the guard holds the lock");
            let woken = self.engine.changed.wait_timeout(shared, timeout);
            self.shared = Some(woken.unwrap_or_else(PoisonError::into_inner).0);
            self.threads().followers -= 1;
        }
    }

    /// Wakes the threads that sleep in the engine, if anything has happened.
    fn wake_sleepers(&mut self) {
        let engine = self.engine;
        let Shared { state, threads } = self.shared();
        if !std::mem::take(&mut state.needs_wakeup) {
            return;
        }
        if threads.has_sleeper && !std::mem::replace(&mut threads.is_sleeper_woken, true) {
            engine.waker.get().inspect(|waker| waker.wake());
        }
        if threads.followers > 0 {
            engine.changed.notify_all();
        }
    }

    #[inline(always)]
    fn unlock(&mut self) {
        let Some(Shared { state, threads }) = self.shared.as_deref_mut() else {
            return;
        };
        let is_watched = threads.has_sleeper || threads.followers > 0;
        if is_watched || !state.to_wake.is_empty() || !state.to_drop.is_empty() {
            self.unlock_and_wake();
        }
        self.shared = None;
    }

    #[inline(never)]
    fn unlock_and_wake(&mut self) {
        self.wake_sleepers();
        let wakers = std::mem::take(&mut self.to_wake);
        let owners = std::mem::take(&mut self.to_drop);
        self.shared = None;
        // Both may run the user's code.
        let borrow_guard = BorrowGuard(self.engine);
        wakers.into_iter().for_each(std::task::Waker::wake);
        drop(owners);
        borrow_guard.disarm();
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.unlock();
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self
            .shared
            .as_ref()
            .expect("the guard holds the lock")
            .state
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.shared().state
    }
}

/// Ends the communicator unless it is disarmed. The engine then lets go of every buffer, so a call that
/// borrows buffers can be left early, by a panic or a fatal error.
pub(crate) struct BorrowGuard<'e>(pub &'e Engine);

impl BorrowGuard<'_> {
    pub fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for BorrowGuard<'_> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.lock_checked() {
            let rank = state.world.rank();
            let cause = "it panicked during a call".into();
            state.fail(Error::Lost { rank, cause });
        }
    }
}
