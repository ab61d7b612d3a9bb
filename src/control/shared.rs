//! What a world's callers and its control thread share.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Acquire, Ordering::Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::history::{History, Record};
use super::stall::{Status, View, Wait};
use crate::bootstrap::message::Topic;
use crate::bootstrap::peer_info::PeerInfo;
use crate::os::Waker;
use crate::transport::Connection;
use crate::types::error::{Error, Result};

/// A wait that has not been reported again for this long is over.
const WAIT_EXPIRY: Duration = Duration::from_millis(300);

/// How often ranks give signs of life, and how long they may fail to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub timeout: Duration,
    pub heartbeat: Duration,
    /// A rank that is silent for this long is lost.
    pub silence: Duration,
}

impl Timeouts {
    /// Every rank beats fast enough for the one with the shortest timeout.
    pub fn new(rank: usize, peer_infos: &[PeerInfo]) -> Self {
        let timeout = peer_infos[rank].timeout;
        let shortest = peer_infos
            .iter()
            .map(|peer_info| peer_info.timeout)
            .min()
            .unwrap_or(timeout);
        let heartbeat = (shortest / 20).clamp(Duration::from_millis(10), Duration::from_secs(1));
        // Silence is judged at each beat, and must be reported before the timeout or the minute is up.
        let silence = timeout
            .min(Duration::from_secs(60))
            .saturating_sub(2 * heartbeat);
        Self {
            timeout,
            heartbeat,
            silence: silence.max(Duration::from_secs(1)),
        }
    }

    /// A gap between heartbeats that a busy machine does not explain.
    pub fn lapse(&self) -> Duration {
        2 * self.heartbeat + Duration::from_millis(500)
    }
}

/// Something that a caller wants of the control thread.
pub(crate) enum Request {
    Connection {
        peer: usize,
        channel: u8,
        bytes: u64,
    },
    Post {
        to: Vec<usize>,
        topic: Topic,
        body: Vec<u8>,
    },
    Leave,
    /// Drops every connection, as the death of the process would.
    #[cfg(test)]
    Vanish,
}

pub(crate) enum ConnectionState {
    Asked,
    Ready(Connection),
    Taken,
}

#[derive(Clone, Debug)]
pub(crate) enum Presence {
    Here,
    /// It said goodbye, and every wire that it made with us is ready.
    Left(Record),
    Lost,
}

pub(crate) struct Peer {
    pub presence: Presence,
    /// Its last heartbeat, and when that came.
    pub status: Status,
    pub heard: Instant,
}

pub(crate) struct State {
    pub requests: Vec<Request>,
    pub wires: HashMap<(usize, u8), ConnectionState>,
    pub peers: Vec<Peer>,
    pub mail: HashMap<(usize, Topic), VecDeque<Vec<u8>>>,
    pub wakers: Vec<Weak<Waker>>,
    /// What this rank's callers are waiting for, and when each first and last said so.
    waits: Vec<(Wait, Range<Instant>)>,
    /// When this rank was last known to make progress.
    pub progressed: Instant,
    /// When the control thread last ran.
    pub pulse: Instant,
    /// Since when it has run without a lapse. Time before that is held against nobody.
    pub awake_since: Instant,
    /// When a stall was last warned of.
    pub warned: Option<Instant>,
}

impl State {
    /// Returns how long this very wait has lasted.
    pub fn note_wait(&mut self, wait: Wait, now: Instant) -> Duration {
        let first = self
            .waits
            .iter()
            .find(|(other, _)| *other == wait)
            .map_or(now, |(_, seen)| seen.start);
        self.waits
            .retain(|(other, seen)| *other != wait && seen.end + WAIT_EXPIRY > now);
        self.waits.push((wait, first..now));
        now - first
    }

    pub fn waits(&self, now: Instant) -> Vec<Wait> {
        self.waits
            .iter()
            .filter(|(_, seen)| seen.end + WAIT_EXPIRY > now)
            .map(|(wait, _)| *wait)
            .collect()
    }

    pub fn views(&self, timeouts: &Timeouts, now: Instant) -> Vec<View> {
        let view = |peer: &Peer| {
            let (mut status, age) = (peer.status.clone(), now - peer.heard);
            status.idle = status.idle.saturating_add(age);
            let left = matches!(peer.presence, Presence::Left(_));
            View {
                status,
                silent: (age > timeouts.lapse() && !left).then_some(age),
                left,
            }
        };
        self.peers.iter().map(view).collect()
    }

    pub fn is_gone(&self, peer: usize) -> bool {
        !matches!(self.peers[peer].presence, Presence::Here)
    }
}

pub(crate) struct Shared {
    pub rank: usize,
    pub timeouts: Timeouts,
    pub history: History,
    /// The first failure. Callers learn of it through `failed`.
    pub failure: OnceLock<Error>,
    /// Set once the peers have been sent the failure. A caller that exits on it then hides no cause.
    pub failed: AtomicBool,
    /// Mirrors `Presence::Left`, to be read without the lock.
    pub left: Box<[AtomicBool]>,
    /// How many connections are ready and have not been taken.
    pub untaken: AtomicUsize,
    /// Wakes the control thread.
    pub waker: Waker,
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    pub fn new(rank: usize, peer_infos: &[PeerInfo]) -> Result<Arc<Self>> {
        let now = Instant::now();
        let peer = |_| Peer {
            presence: Presence::Here,
            status: Status::default(),
            heard: now,
        };
        let state = State {
            requests: Vec::new(),
            wires: HashMap::new(),
            peers: peer_infos.iter().map(peer).collect(),
            mail: HashMap::new(),
            wakers: Vec::new(),
            waits: Vec::new(),
            progressed: now,
            pulse: now,
            awake_since: now,
            warned: None,
        };
        Ok(Arc::new(Self {
            rank,
            timeouts: Timeouts::new(rank, peer_infos),
            history: History::new(),
            failure: OnceLock::new(),
            failed: AtomicBool::new(false),
            left: peer_infos.iter().map(|_| AtomicBool::new(false)).collect(),
            untaken: AtomicUsize::new(0),
            waker: Waker::new().map_err(Error::system("create an waker"))?,
            state: Mutex::new(state),
            changed: Condvar::new(),
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn request(&self, request: Request) {
        self.lock().requests.push(request);
        self.waker.ring();
    }

    /// Changes the state, and wakes everyone who waits for news.
    pub fn publish(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.lock();
        change(&mut state);
        state
            .wakers
            .retain(|waker| waker.upgrade().inspect(|waker| waker.ring()).is_some());
        drop(state);
        self.changed.notify_all();
    }

    pub fn publish_failure(&self) {
        self.publish(|_| self.failed.store(true, Release));
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    /// Looks at the state whenever it changes, until `look` finds something or `timeout` has passed.
    pub fn watch<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        drop(
            self.changed
                .wait_timeout_while(self.lock(), timeout, |state| {
                    found = look(state);
                    found.is_none()
                }),
        );
        found
    }
}
