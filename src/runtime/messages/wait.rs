//! The loop in which a caller waits: it polls the links, spins, and then sleeps.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use super::engine::{Engine, Guard};
use super::peer::Peer;
use super::state::State;
use super::timeout::{Blocked, Clock, Progress};
use crate::host::LONGEST_SLEEP;
use crate::os::Interest;
use crate::transport::Link;
use crate::transport::backoff::Backoff;
use crate::types::error::Result;

/// A caller that waits for one link also polls all the others on every so many turns.
const TURNS_PER_FULL_POLL: u32 = 32;

/// A caller that traffic keeps busy looks at its limits and at the timeout on every so many turns.
const TURNS_PER_LIMIT_CHECK: u32 = 256;

/// How often a waiter looks at the links in shared memory before it lets go of the lock.
const LOOKS_PER_TURN: usize = 24;

/// For the waiting policy, messages of this length take longer than a context switch.
const LONG_BYTES: usize = 256 << 10;

/// When a wait ends early, and what else its thread has to do.
#[derive(Default)]
pub(crate) struct Limits<'l> {
    pub deadline: Option<Instant>,
    /// Asked about ten times a second.
    pub give_up: Option<&'l mut dyn FnMut() -> bool>,
    /// Other engines that this thread is responsible for.
    pub others: &'l [&'l Engine],
}

impl Limits<'_> {
    /// A wait that ends after `timeout`.
    pub fn within(timeout: Duration) -> Self {
        Self {
            deadline: Instant::now().checked_add(timeout),
            ..Self::default()
        }
    }

    /// How long the thread may sleep now; `None` once the deadline has passed.
    pub fn sleep_time(&self) -> Option<Duration> {
        let Some(deadline) = self.deadline else {
            return Some(LONGEST_SLEEP);
        };
        let left = deadline.checked_duration_since(Instant::now());
        left.filter(|left| !left.is_zero())
            .map(|it| it.min(LONGEST_SLEEP))
    }

    pub fn gives_up(&mut self) -> bool {
        self.give_up.as_mut().is_some_and(|give_up| give_up())
    }
}

impl Guard<'_> {
    /// Calls `turn` until it breaks; it polls the links that it needs. Returns `None` if a limit ends the wait.
    /// The timeout counts from the last change of `progress`.
    #[inline(never)]
    pub fn wait<R>(
        &mut self,
        limits: &mut Limits,
        progress: Progress,
        mut turn: impl FnMut(&mut State) -> ControlFlow<R, Blocked>,
    ) -> Result<Option<R>> {
        let ranks_per_core = self.world.occupancy().ranks_per_core() as u32;
        let mut backoff = Backoff::new(ranks_per_core);
        let mut clock = Clock::default();
        let mut must_sleep = false;
        let mut has_slept = false;
        for turns in (1..=u32::MAX).cycle() {
            self.threads().calls += 1;
            let mut blocked = match turn(self) {
                Break(result) => {
                    if has_slept && self.awaited > 0 {
                        self.threads().unpark_progress(); // It has left the futures to this thread.
                    }
                    return Ok(Some(result));
                }
                Continue(blocked) => blocked,
            };
            let is_check_due = turns % TURNS_PER_LIMIT_CHECK == 0;
            let changes = self.changes;
            if !blocked.has_moved || is_check_due {
                let is_late = limits.deadline.is_some() && limits.sleep_time().is_none();
                if is_late || must_sleep || turns % TURNS_PER_FULL_POLL == 0 {
                    self.threads().full_polls += 1;
                    blocked.has_moved |= self.poll_all();
                }
                if is_late || must_sleep || is_check_due {
                    self.review_peers();
                }
                // A failure ends the transfers, which the next turn sees.
                let health = self.check();
                blocked.has_moved |= self.changes != changes;
                if !blocked.has_moved {
                    health?;
                }
                if is_late && (is_check_due || !blocked.has_moved) {
                    break;
                }
            }

            let is_idle = must_sleep && !blocked.has_moved;
            // Other traffic can keep this thread from ever sleeping, so the timeout is checked then too.
            if is_idle || is_check_due {
                let is_in_time = self.changes != changes || clock.check(self, &blocked, progress);
                if is_idle && is_in_time {
                    self.sleep(limits.sleep_time().unwrap_or_default());
                    has_slept = true;
                }
                if self.unlocked(|| clock.is_poll_due() && limits.gives_up()) {
                    break;
                }
                continue;
            }

            let needs_core = !blocked.has_moved
                && self.needs_this_core(blocked.peer, backoff.core(), ranks_per_core);
            let may_spin = !(blocked.has_moved || needs_core) && limits.others.is_empty();
            if may_spin && self.spin(blocked.peer) {
                continue;
            }
            must_sleep = self.unlocked(|| {
                for other in limits.others {
                    blocked.has_moved |= other.poll_once();
                }
                if blocked.has_moved {
                    backoff.reset();
                }
                backoff.set_long_messages(blocked.envelope.bytes() >= LONG_BYTES);
                !blocked.has_moved && !backoff.wait(|_| needs_core)
            });
        }
        Ok(None)
    }
}

impl Engine {
    /// Polls every link once, and says whether any byte moved.
    pub fn poll_once(&self) -> bool {
        let mut state = self.lock();
        state.threads().calls += 1;
        state.threads().full_polls += 1;
        state.poll_all()
    }
}

impl State {
    /// Spins for a moment unless a frame from `peer` has come, and learns how soon that peer's frames come.
    /// It comes before a wait's first poll.
    #[inline(always)]
    pub fn expect(&mut self, peer: usize, bytes: usize) {
        let peer = &mut self.peers[peer];
        if self.has_own_core
            && !peer.has_output()
            && let Some(link) = peer.link().and_then(Link::shared)
        {
            link.spin_for_message(bytes);
        }
    }

    /// Spins for a moment if only frames in shared memory can end the wait, and says whether one has come.
    /// It notices a frame sooner than a whole turn would.
    #[inline(always)]
    fn spin(&mut self, peer: Option<usize>) -> bool {
        let ranks = peer.as_ref().map_or(&self.active[..], std::slice::from_ref);
        let peers = &mut self.peers;
        let is_quiet =
            |peer: &Peer| !peer.has_output() && (peer.shares_memory() || !peer.is_connected());
        if !self.has_own_core
            || ranks.is_empty()
            || !ranks.iter().all(|&rank| is_quiet(&peers[rank]))
        {
            return false;
        }
        for _ in 0..LOOKS_PER_TURN.div_ceil(ranks.len().div_ceil(4)) {
            let has_frame = |peer: &mut Peer| !peer.is_gone && matches!(peer.peek(), Ok(Some(_)));
            if ranks.iter().any(|&rank| has_frame(&mut peers[rank])) {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Whether `peer`, or any peer, cannot answer until it gets the core that this thread is on.
    #[inline]
    fn needs_this_core(
        &mut self,
        peer: Option<usize>,
        core: Option<u32>,
        ranks_per_core: u32,
    ) -> bool {
        let is_oversubscribed = ranks_per_core > 1;
        let Some(core) = core else {
            return is_oversubscribed;
        };
        let peers = match &peer {
            Some(peer) => std::slice::from_ref(peer),
            None => &self.active[..],
        };
        peers.iter().any(|&peer| {
            let link = self.peers[peer].link();
            let needs_core = link.and_then(|link| link.needs_core(core, Interest::Read));
            needs_core.unwrap_or(is_oversubscribed)
        })
    }
}
