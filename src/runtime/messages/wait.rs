//! The loop in which a caller waits: it polls the links, spins, and then sleeps.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use super::engine::{Engine, Guard};
use super::peer::Peer;
use super::state::State;
use super::transfer::Envelope;
use crate::control::Stall;
use crate::host::LONGEST_SLEEP;
use crate::os::{self, Interest};
use crate::transport::Link;
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

/// A caller that waits for one link also polls all the others on every so many turns.
const TURNS_PER_FULL_POLL: u32 = 32;

/// A caller that traffic keeps busy looks at its limits on every so many turns.
const TURNS_PER_LIMIT_CHECK: u32 = 256;

/// How often a waiter looks at the links in shared memory before it lets go of the lock.
const LOOKS_PER_TURN: usize = 24;

/// A message from any source may be due from a rank that has crashed. The wait fails after this long without one.
const WAIT_AFTER_CRASH: Duration = Duration::from_secs(5);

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

/// What a caller is still waiting for after one turn.
pub(super) struct Blocked {
    /// The rank without which the wait cannot end, if there is one such rank.
    pub peer: Option<usize>,
    /// Whether it waits for a message from any source.
    pub accepts_any: bool,
    pub envelope: Envelope,
    /// Whether any byte moved during the turn.
    pub has_moved: bool,
}

impl Engine {
    /// Calls `turn` until it breaks; it polls the links that it needs. Returns `None` if a limit ends the wait.
    #[inline(always)]
    pub(super) fn wait<'e, R>(
        &'e self,
        mut state: Guard<'e>,
        limits: &mut Limits,
        mut turn: impl FnMut(&mut State) -> ControlFlow<R, Blocked>,
    ) -> Result<Option<R>> {
        let ranks_per_core = self.world.occupancy().ranks_per_core() as u32;
        let mut backoff = Backoff::new(ranks_per_core);
        let mut clock = Clock::default();
        let mut must_sleep = false;
        for turns in (1..=u32::MAX).cycle() {
            state.threads().calls += 1;
            let mut blocked = match turn(&mut state) {
                Break(result) => {
                    if clock.since.is_some() && state.awaited > 0 {
                        state.threads().unpark_progress(); // It has left the futures to this thread.
                    }
                    return Ok(Some(result));
                }
                Continue(blocked) => blocked,
            };
            if !blocked.has_moved {
                let changes = state.changes;
                let is_late = limits.deadline.is_some() && limits.sleep_time().is_none();
                if is_late || must_sleep || turns % TURNS_PER_FULL_POLL == 0 {
                    state.threads().full_polls += 1;
                    blocked.has_moved = state.poll_all();
                }
                if is_late || must_sleep {
                    state.review_peers();
                }
                // A failure ends the transfers, which the next turn sees.
                let health = state.check();
                blocked.has_moved |= state.changes != changes;
                if !blocked.has_moved {
                    health?;
                    if is_late {
                        break;
                    }
                }
            } else if turns % TURNS_PER_LIMIT_CHECK == 0 && limits.sleep_time().is_none() {
                break;
            }

            if must_sleep && !blocked.has_moved {
                if !self.sleep(state, &blocked, &mut clock, limits) {
                    return Ok(None);
                }
            } else {
                let needs_core =
                    !blocked.has_moved && state.needs_this_core(blocked.peer, ranks_per_core);
                let may_spin = !(blocked.has_moved || needs_core) && limits.others.is_empty();
                if may_spin && state.spin(blocked.peer) {
                    continue;
                }
                drop(state);
                // Other traffic can keep this thread from sleeping.
                if turns % TURNS_PER_LIMIT_CHECK == 0 && clock.gives_up(limits) {
                    return Ok(None);
                }
                for other in limits.others {
                    blocked.has_moved |= other.poll_once();
                }
                if blocked.has_moved {
                    backoff.reset();
                    clock.has_moved = true;
                }
                backoff.set_long_messages(blocked.envelope.bytes() >= LONG_BYTES);
                must_sleep = !blocked.has_moved && !backoff.wait(|| needs_core);
            }
            state = self.lock();
        }
        Ok(None)
    }

    /// Polls every link once, and says whether any byte moved.
    pub fn poll_once(&self) -> bool {
        let mut state = self.lock();
        state.threads().calls += 1;
        state.threads().full_polls += 1;
        state.poll_all()
    }

    /// Checks the timeout, sleeps, and says whether to go on.
    #[cold]
    fn sleep(
        &self,
        mut state: Guard,
        blocked: &Blocked,
        clock: &mut Clock,
        limits: &mut Limits,
    ) -> bool {
        if std::mem::take(&mut clock.has_moved) {
            clock.since = None;
        }
        let since = *clock.since.get_or_insert_with(Instant::now);
        match self.check_timeout(blocked, since) {
            Ok(()) => state.sleep(limits.sleep_time().unwrap_or_default()),
            Err(error) => {
                state.end_all(&error);
                drop(state);
            }
        }
        !clock.gives_up(limits)
    }

    /// Ends the communicator if a wait has made no progress for too long.
    pub(super) fn check_timeout(&self, blocked: &Blocked, since: Instant) -> Result<()> {
        let world = &self.world;
        let peer = blocked.peer;
        let call = blocked.envelope.call();
        if let Some(peer) = peer.filter(|&peer| peer != world.rank()) {
            return world.stalled(&Stall {
                peer,
                collective: None,
                call,
                since,
            });
        }
        let waited = since.elapsed();
        if blocked.accepts_any
            && waited >= WAIT_AFTER_CRASH.min(world.timeout())
            && let Some(crashed) = world.first_crash()
        {
            return Err(world.fail(world.explain_absence(crashed)));
        }
        if waited < world.timeout() {
            return Ok(());
        }
        let rank = world.rank();
        let mut present =
            (0..world.size()).filter(|&other| other != rank && !world.has_left(other));
        let source = if peer.is_some() { "itself" } else { "any rank" };
        Err(world.fail(Error::Timeout {
            rank: peer.or_else(|| present.next()).unwrap_or(rank),
            detail: format!(
                "no progress for {waited:.1?}: rank {rank} waits for {source} in {call}, and no matching message \
                 has come"
            ),
        }))
    }
}

/// The times of one wait. A short wait reads no clock.
#[derive(Default)]
struct Clock {
    /// Since when no byte has moved, and whether one has moved since that was set.
    since: Option<Instant>,
    has_moved: bool,
    /// When the caller was last asked whether to give up.
    asked: Option<Instant>,
}

impl Clock {
    /// Asks the caller whether to give up, if that is due.
    fn gives_up(&mut self, limits: &mut Limits) -> bool {
        let asked = self.asked.get_or_insert_with(Instant::now);
        if asked.elapsed() < LONGEST_SLEEP {
            return false;
        }
        *asked = Instant::now();
        limits.gives_up()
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
    fn needs_this_core(&mut self, peer: Option<usize>, ranks_per_core: u32) -> bool {
        let is_oversubscribed = ranks_per_core > 1;
        let Some(core) = os::current_core() else {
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
