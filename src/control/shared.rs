//! What a communicator's callers and the control thread share.
//!
//! The control thread holds its own lock when it takes the one here, so a caller must release this one first.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::history::History;
use super::membership::{Activity, Decision, Departure, Trace, Wait};
use crate::bootstrap::config::Config;
use crate::bootstrap::peer_info::Contact;
use crate::os::Waker;
use crate::transport::Connection;
use crate::types::error::{Error, Result};

/// A wait that has not been reported again for this long is over.
const WAIT_EXPIRY: Duration = Duration::from_millis(300);
/// How many changes of the collectives' own timeout are kept: far more than a GPU's driver queues calls.
const MOST_OWN_TIMEOUTS: usize = 1 << 14;

/// The contacts of a communicator's ranks.
pub(crate) type Roster = BTreeMap<usize, Contact>;

/// Which conversation between callers a piece of mail belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Topic {
    /// The ranks of a join exchange their contacts.
    Join,
    /// The members of a growing job have agreed to admit the receiver.
    Admitted,
    /// Subgroups that any two ranks form in the same order.
    Subgroup,
    /// The subgroups of the split with this number.
    Split(u32),
    /// The subgroup whose name has this digest.
    Named([u8; 16]),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// How long a call may make no progress.
    pub timeout: Duration,
    /// How often the control thread looks at the communicator.
    pub tick: Duration,
    /// A rank whose machine does not answer for this long is lost.
    pub silence: Duration,
}

impl Timeouts {
    fn tick_for(timeout: Duration) -> Duration {
        (timeout / 20).clamp(Duration::from_millis(10), Duration::from_secs(1))
    }

    /// A gap between ticks that a busy machine does not explain.
    pub fn lapse(&self) -> Duration {
        2 * self.tick + Duration::from_millis(500)
    }
}

pub(crate) enum ConnectionState {
    Asked,
    Ready(Box<Connection>),
    Taken,
}

pub(crate) struct State {
    /// The data connections, by peer and channel.
    pub connections: HashMap<(usize, u8), ConnectionState>,
    /// The ranks that are known to have departed. Every connection that they made is in.
    pub departures: BTreeMap<usize, Departure>,
    /// For each peer that has answered an inquiry: how many collectives it had begun, and when it answered.
    pub heard: HashMap<usize, (u64, Instant)>,
    pub mail: HashMap<(usize, Topic), VecDeque<Vec<u8>>>,
    /// The highest number of an agreement that some rank has entered, and the latest outcome.
    pub latest_agreement: Option<u32>,
    pub decided: Option<(u32, Result<Decision>)>,
    /// While joining: why a lower neighbour could not be dialled.
    pub unreachable: Option<Error>,
    pub wakers: Vec<Weak<Waker>>,
    /// What this rank's callers are waiting for, and when each first and last said so.
    waits: Vec<(Wait, Range<Instant>)>,
    /// The latest trace of each of those waits, and when it came.
    traces: Vec<(Trace, Instant)>,
    /// The error of the last call that was refused, and how many collectives had been begun by then.
    pub refusal: Option<(String, u64)>,
    /// When this rank was last known to make progress.
    pub progressed: Instant,
    /// When the control thread last ticked.
    pub pulse: Instant,
    /// Since when it has ticked without a lapse. The time before that is held against no peer.
    pub awake_since: Instant,
    /// When a stall was last warned of.
    pub warned: Option<Instant>,
    /// The own timeout of the collectives from each number to the next. `None` stands for the communicator's.
    own_timeouts: BTreeMap<u64, Option<Duration>>,
}

impl State {
    /// The timeout that this collective has in place of the communicator's, if any.
    pub fn own_timeout(&self, collective: u64) -> Option<Duration> {
        *self.own_timeouts.range(..=collective).next_back()?.1
    }

    /// Sets the own timeout of the collectives from `first` on, and returns the one that they had.
    pub fn replace_own_timeout(&mut self, first: u64, own: Option<Duration>) -> Option<Duration> {
        let replaced = self.own_timeout(first);
        self.own_timeouts.insert(first, own);
        if self.own_timeouts.len() > MOST_OWN_TIMEOUTS {
            self.own_timeouts.pop_first();
        }
        replaced
    }

    /// Returns how long this very wait has lasted.
    pub fn note_wait(&mut self, wait: Wait, now: Instant) -> Duration {
        self.waits.retain(|(_, seen)| seen.end + WAIT_EXPIRY > now);
        let Some((_, seen)) = self.waits.iter_mut().find(|(other, _)| *other == wait) else {
            self.waits.push((wait, now..now));
            return Duration::ZERO;
        };
        seen.end = now;
        now - seen.start
    }

    pub fn note_trace(&mut self, trace: Trace) {
        let is_current = |old: &Trace| self.waits.iter().any(|it| Some(it.0) == old.first());
        self.traces
            .retain(|(old, _)| old.first() != trace.first() && is_current(old));
        self.traces.push((trace, Instant::now()));
    }

    /// The latest trace of `wait` that came after `since`, and when it came.
    pub fn trace_of(&self, wait: Wait, since: Instant) -> Option<&(Trace, Instant)> {
        let mut traces = self.traces.iter();
        traces.find(|(trace, at)| trace.first() == Some(wait) && *at > since)
    }

    /// Takes the next piece of mail from `peer` on `topic`.
    pub fn take_mail(&mut self, peer: usize, topic: Topic) -> Option<Vec<u8>> {
        let queue = self.mail.get_mut(&(peer, topic))?;
        let body = queue.pop_front();
        if queue.is_empty() {
            self.mail.remove(&(peer, topic));
        }
        body
    }
}

pub(crate) struct Shared {
    pub rank: usize,
    pub size: usize,
    pub history: Arc<History>,
    /// Whether data connections between hosts are encrypted. Control connections always are.
    pub encrypts_data: bool,
    timeout_in_milliseconds: AtomicU64,
    silence: Duration,
    /// The first failure. `failed` is set after it, and is cheaper to read.
    pub failure: OnceLock<Error>,
    failed: AtomicBool,
    /// Which ranks have left or ended, and whether any has, to be read without the lock.
    pub left: Box<[AtomicBool]>,
    pub has_departures: AtomicBool,
    /// How many connections are ready and have not been taken.
    pub untaken: AtomicUsize,
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    pub fn new(rank: usize, size: usize, config: &Config) -> Result<Arc<Self>> {
        let now = Instant::now();
        let state = State {
            connections: HashMap::new(),
            departures: BTreeMap::new(),
            heard: HashMap::new(),
            mail: HashMap::new(),
            latest_agreement: None,
            decided: None,
            unreachable: None,
            wakers: Vec::new(),
            waits: Vec::new(),
            traces: Vec::new(),
            refusal: None,
            progressed: now,
            pulse: now,
            awake_since: now,
            warned: None,
            own_timeouts: BTreeMap::new(),
        };
        // Silence shows only after a probe, is judged at a tick, and must be reported before the limit is up.
        let timeout = config.checked_timeout()?;
        let limit = config.silence.min(timeout);
        let silence = limit.saturating_sub(4 * Timeouts::tick_for(timeout));
        let shared = Self {
            rank,
            size,
            history: Arc::new(History::new()),
            encrypts_data: config.encryption,
            timeout_in_milliseconds: AtomicU64::new(0),
            silence: silence.max(limit * 3 / 4).max(Duration::from_secs(1)),
            failure: OnceLock::new(),
            failed: AtomicBool::new(false),
            left: (0..size).map(|_| AtomicBool::new(false)).collect(),
            has_departures: AtomicBool::new(false),
            untaken: AtomicUsize::new(0),
            state: Mutex::new(state),
            changed: Condvar::new(),
        };
        shared.set_timeout(timeout);
        Ok(Arc::new(shared))
    }

    pub fn timeouts(&self) -> Timeouts {
        let timeout = Duration::from_millis(self.timeout_in_milliseconds.load(Relaxed));
        Timeouts {
            timeout,
            tick: Timeouts::tick_for(timeout.min(2 * self.silence)),
            silence: self.silence,
        }
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let milliseconds = timeout.as_nanos().div_ceil(1_000_000) as u64;
        self.timeout_in_milliseconds.store(milliseconds, Relaxed);
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes the callers that are in [`Self::watch`].
    pub fn notify(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    /// The same, and wakes the executors' threads too.
    pub fn publish(&self, change: impl FnOnce(&mut State)) {
        self.notify(|state| {
            change(state);
            let wake = |waker: &Weak<Waker>| waker.upgrade().inspect(|it| it.wake()).is_some();
            state.wakers.retain(wake);
        });
    }

    /// Ends the communicator on this rank, unless it has ended already.
    pub fn publish_failure(&self, error: Error) {
        _ = self.failure.set(error);
        self.publish(|_| self.failed.store(true, Release));
    }

    pub fn publish_departure(&self, peer: usize, departure: Departure) {
        self.publish(|state| {
            self.left[peer].store(departure != Departure::Unreachable, Release);
            self.has_departures.store(true, Release);
            state.departures.insert(peer, departure);
        });
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    pub fn note_pulse(&self, now: Instant) {
        let mut state = self.lock();
        // The ticks of a timeout that has just been shortened were up to a second apart.
        let longest_gap = self.timeouts().lapse().max(Duration::from_millis(1200));
        if now - std::mem::replace(&mut state.pulse, now) > longest_gap {
            state.awake_since = now;
        }
    }

    /// How long this process has been running since `start`. That is no time while it has only just been resumed.
    pub fn awake_for(&self, start: Instant) -> Duration {
        let state = self.lock();
        if state.pulse.elapsed() > self.timeouts().lapse() {
            return Duration::ZERO;
        }
        start.max(state.awake_since).elapsed()
    }

    /// What the callers are doing. Of their waits it lists those that have lasted `least_wait`.
    pub fn activity(&self, now: Instant, least_wait: Duration) -> Activity {
        let mut state = self.lock();
        let is_listed =
            |seen: &Range<Instant>| seen.end + WAIT_EXPIRY > now && now - seen.start >= least_wait;
        let listed = state.waits.iter().filter(|(_, seen)| is_listed(seen));
        let mut waits = Vec::from_iter(listed.map(|(wait, _)| *wait));
        waits.sort_by_key(|wait| wait.collective.is_none());
        let begun = self.history.begun();
        state.refusal.take_if(|(_, then)| *then != begun);
        Activity {
            waits,
            idle: now - state.progressed,
            refusal: state.refusal.as_ref().map(|(error, _)| error.clone()),
        }
    }

    /// Looks at the state whenever it changes, until `look` finds something or `timeout` has passed.
    pub fn watch<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let keep_waiting = |state: &mut State| {
            found = look(state);
            found.is_none()
        };
        drop((self.changed).wait_timeout_while(self.lock(), timeout, keep_waiting));
        found
    }
}
