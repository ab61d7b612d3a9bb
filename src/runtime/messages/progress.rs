//! The progress thread, and the beginning and end of an engine's work.
//!
//! While callers keep using the engine, the thread only looks in now and then, and peers need not wake it. When it
//! finds that nobody has used it since its last look, or that a future waits, it serves the links itself.

use std::sync::Arc;
use std::time::Duration;

use super::engine::{Engine, Guard};
use super::links::CHANNEL;
use super::peer::Peer;
use super::state::{Outcome, closed};
use crate::host::LONGEST_SLEEP;
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

/// The pause between two looks after a transfer has been left unfinished. It then doubles up to the longest.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

/// The most frames that one look reads from a link which busy callers neglect.
const FRAMES_PER_LOOK: usize = 64;

impl Engine {
    /// Takes the lock for a call. The first call makes what the engine needs.
    #[inline(always)]
    pub(super) fn enter(self: &Arc<Self>) -> Result<Guard<'_>> {
        self.world.check()?;
        let mut state = self.lock();
        state.threads().calls += 1;
        if state.peers.is_empty() || state.has_ended() {
            self.open(&mut state)?;
        }
        Ok(state)
    }

    /// [`enter`](Self::enter) for a call that may receive. It also succeeds once a rank is lost, because the messages
    /// of departed ranks can still be received. The state has ended then.
    #[inline(always)]
    pub(super) fn enter_to_receive(self: &Arc<Self>) -> Result<Guard<'_>> {
        self.enter().or_else(|error| self.enter_after(error))
    }

    #[cold]
    fn enter_after(&self, error: Error) -> Result<Guard<'_>> {
        if !matches!(error, Error::Lost { .. }) {
            return Err(error);
        }
        let mut state = self.lock_checked()?;
        state.make_peers();
        state.end_all(&error);
        Ok(state)
    }

    #[cold]
    fn open(self: &Arc<Self>, state: &mut Guard) -> Result<()> {
        state.check()?;
        let waker = self.world.new_waker()?;
        self.waker.get_or_init(|| waker);
        if self.world.size() > 1 {
            let engine = Arc::clone(self);
            let builder = std::thread::Builder::new().name("ringfold-progress".into());
            let thread = builder.spawn(move || engine.serve());
            state.threads().progress = Some(thread.map_err(Error::system("start a thread"))?);
        }
        state.make_peers();
        Ok(())
    }

    /// Starts the progress thread if a peer is sending to this rank, which has made no message call yet.
    /// A rank that is blocked in a collective calls this now and then, since that peer may be holding it up.
    pub fn serve_senders(self: &Arc<Self>) {
        if self.waker.get().is_none() && !self.world.offered(CHANNEL).is_empty() {
            _ = self.enter();
        }
    }

    fn serve(&self) {
        let has_spare_core = self.world.occupancy().cores() > 1;
        let mut backoff = Backoff::new(1);
        let mut may_spin = false;
        let mut pause = SHORTEST_PAUSE;
        let mut calls = 0;
        let mut full_polls = 0;
        loop {
            let mut state = self.lock();
            if state.has_ended() {
                return;
            }
            let is_awaited = state.awaited > 0;
            let threads = state.threads();
            let was_called = std::mem::replace(&mut calls, threads.calls) != calls;
            let was_polled = std::mem::replace(&mut full_polls, threads.full_polls) != full_polls;
            let has_new_work = std::mem::take(&mut threads.has_new_work);
            let is_needed = std::mem::take(&mut threads.is_urgent) || is_awaited;

            if threads.has_sleeper || was_called && !is_needed {
                pause = match has_new_work {
                    true => SHORTEST_PAUSE,
                    false => LONGEST_PAUSE.min(2 * pause),
                };
                threads.is_pausing_long = pause > 2 * SHORTEST_PAUSE;
                if !threads.has_sleeper && !was_polled {
                    _ = (0..FRAMES_PER_LOOK).all(|_| state.poll_all());
                }
                drop(state);
                std::thread::park_timeout(pause);
                continue;
            }

            threads.is_pausing_long = false;
            if state.poll_all() {
                backoff.reset();
                may_spin = has_spare_core && state.unfinished > 0;
            } else if may_spin {
                drop(state);
                may_spin = backoff.wait(|_| false);
            } else if state.check().is_ok() {
                state.sleep(10 * LONGEST_SLEEP);
            }
        }
    }

    /// Ends every receive that has no message yet.
    pub fn cancel_receives(&self) {
        let Ok(mut state) = self.lock_checked() else {
            return;
        };
        if state.unfinished > 0 {
            // A message that has come already is still received.
            _ = (0..FRAMES_PER_LOOK).all(|_| state.poll_all());
        }
        for id in state.posted.take_chosen(|_| true) {
            state.finish_with(id, Error::Cancelled);
        }
        // Whether a receive's source happened to leave first makes no difference.
        for (_, entry) in &mut state.entries {
            if matches!(entry.outcome, Some(Outcome::SourceGone(_))) && entry.matched.is_none() {
                entry.outcome = Some(Outcome::Failed(Box::new(Error::Cancelled)));
            }
        }
    }

    /// Ends whatever is unfinished, and the progress thread. The links stay open.
    pub fn stop(&self) {
        let Ok(mut state) = self.lock_checked() else {
            return;
        };
        state.end_all(&closed());
        state.needs_wakeup = true;
        state.threads().unpark_progress();
        let thread = state.threads().progress.take();
        drop(state);
        // The buffers of a transfer may own the communicator, so that thread may be the one to drop it.
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            _ = thread.join();
        }
    }

    /// Closes the links, after [`stop`](Self::stop). Handles may keep the engine itself for longer.
    pub fn disconnect(&self) {
        if let Ok(mut state) = self.lock_checked() {
            state.peers.iter_mut().for_each(Peer::disconnect);
            state.unexpected = Default::default();
        }
    }
}

impl Guard<'_> {
    /// Has the progress thread look soon at transfers that their caller leaves unfinished. If they are long
    /// and it has a core to run on, it begins at once.
    #[inline]
    pub fn hand_over(&mut self, is_long: bool) {
        let is_urgent = is_long && self.world.occupancy().cores() > 1;
        let threads = self.threads();
        threads.has_new_work = true;
        threads.is_urgent |= is_urgent;
        if threads.is_pausing_long || is_urgent {
            threads.unpark_progress();
        }
    }
}
