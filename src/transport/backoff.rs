//! The waiting policy: a thread that waits spins, then yields its core, and then sleeps.
//!
//! How long each stage lasts depends on who else wants the core:
//!
//! | Who | What the waiter does | Why |
//! |---|---|---|
//! | nobody | spins, yields, sleeps | a sleeper takes tens of microseconds to wake |
//! | the awaited rank | yields at once | the message cannot come before that rank has run |
//! | a thread that computes | spins, and sleeps without yielding | a yield would lose the core for a whole time slice, while a sleeper gets it back when woken |
//!
//! The thread learns which case it is in from how long its yields take.
//!
//! On a busy machine the scheduler tends to put two ranks on one core: one rank sleeps while the other is
//! preempted, and the scheduler moves the preempted rank to the idle core. Each short message then costs a context
//! switch. So a rank that finds itself on its peer's core moves to another, and for a while it stays awake
//! through its peer's time slices. Ranks that exchange long messages stay together, and share a cache.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use crate::os;

/// The polls before the waiter first reads the clock, which would delay its noticing a short message.
const FIRST_SPINS: u32 = 48;
/// The same where ranks outnumber cores. Together they take less than a context switch.
const OVERSUBSCRIBED_SPINS: u32 = 12;

/// How long a waiter spins where each rank has a core: about as long as a peer needs for a tile.
const SPIN: Duration = Duration::from_micros(50);

/// How long a waiter stays awake. Being woken takes far less, so more would save little.
const AWAKE: Duration = Duration::from_micros(700);

/// The longest time slice that a scheduler is expected to give another thread.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// The core of a thread that is about to move. It may wait for a whole time slice on its new core. If its peer still
/// took it to be on the old one, the peer would move too, and the two would be together again.
const NO_CORE: u32 = u32::MAX - 1;

/// One wait. Make one, call [`wait`](Self::wait) after each poll that finds nothing, and
/// [`reset`](Self::reset) it after each that makes progress.
pub(crate) struct Backoff {
    ranks_per_core: u32,
    has_long_messages: bool,
    /// Whether the thread will move to another core as soon as it has told its peers that it is on none.
    is_leaving_core: bool,
    spins: u32,
    /// When the first spins ended.
    started: Option<Instant>,
    /// How long the wait had lasted when `pause` last returned true.
    #[cfg(feature = "cuda")]
    reviewed: Duration,
}

impl Backoff {
    #[inline]
    pub fn new(ranks_per_core: u32) -> Self {
        Self {
            ranks_per_core,
            has_long_messages: false,
            is_leaving_core: false,
            spins: 0,
            started: None,
            #[cfg(feature = "cuda")]
            reviewed: Duration::ZERO,
        }
    }

    #[inline]
    pub fn reset(&mut self) {
        *self = Self {
            has_long_messages: self.has_long_messages,
            ..Self::new(self.ranks_per_core)
        };
    }

    /// Says whether the awaited messages are so long that a context switch for each does not matter.
    #[inline]
    pub fn set_long_messages(&mut self, are_long: bool) {
        self.has_long_messages = are_long;
    }

    /// The core that this thread tells its peers it is on, if the OS says.
    #[inline]
    pub fn core(&self) -> Option<u32> {
        os::current_core().map(|core| if self.is_leaving_core { NO_CORE } else { core })
    }

    /// Lets a moment pass, or returns false once it is time to sleep. `peer_needs_core` tells the awaited rank this
    /// thread's [`core`](Self::core), and says whether that rank is known to run on it too.
    #[inline]
    pub fn wait(&mut self, mut peer_needs_core: impl FnMut(Option<u32>) -> bool) -> bool {
        let may_spin = match self.ranks_per_core {
            0 | 1 => self.spins < FIRST_SPINS && !HISTORY.with_borrow(History::shares_core),
            _ => !peer_needs_core(self.core()) && self.spins < OVERSUBSCRIBED_SPINS,
        };
        if may_spin {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        let peer_needs_core = self.ranks_per_core <= 1 && peer_needs_core(self.core());
        HISTORY.with_borrow_mut(|history| self.wait_by_the_clock(history, peer_needs_core))
    }

    fn wait_by_the_clock(&mut self, history: &mut History, peer_needs_core: bool) -> bool {
        let now = Instant::now();
        let waited = now - *self.started.get_or_insert(now);
        let mut awake = AWAKE;
        if self.ranks_per_core <= 1 {
            if !self.has_long_messages {
                if std::mem::take(&mut self.is_leaving_core) {
                    if history.leave_core(now) {
                        self.started = None;
                    }
                    return true;
                }
                if (peer_needs_core || history.suspects_peer()) && history.may_leave_core(now) {
                    self.is_leaving_core = true;
                    return true;
                }
                if history.has_moved_lately(now) {
                    awake = TIME_SLICE;
                }
            }
            if waited < SPIN && !peer_needs_core && !history.shares_core() {
                std::hint::spin_loop();
                return true;
            }
        }
        if waited >= awake || history.avoids_yields(now) {
            return false;
        }
        std::thread::yield_now();
        history.note_yield(now, now.elapsed(), self.ranks_per_core);
        true
    }
}

thread_local! {
    static HISTORY: RefCell<History> = const { RefCell::new(History::NONE) };
}

/// What a thread has learnt about its core from its earlier waits.
struct History {
    /// The yields in a row during which another thread ran briefly, as a rank does that takes turns with us.
    handovers: u32,
    /// The yields that lost the core for a time slice, with few others between them.
    slow_yields: u32,
    /// The yields since the last slow one.
    quick_yields: u32,
    /// Until then the thread sleeps in place of yielding.
    no_yields_until: Option<Instant>,
    /// When it last tried to leave its core, and how long it waits after that before it tries again.
    moved: Option<Instant>,
    move_interval: Duration,
}

impl History {
    const NONE: Self = Self {
        handovers: 0,
        slow_yields: 0,
        quick_yields: 0,
        no_yields_until: None,
        moved: None,
        move_interval: Duration::ZERO,
    };

    /// A yield that takes longer than this has let another thread run.
    const HANDOVER: Duration = Duration::from_nanos(1500);
    /// So many slow yields may be due to a peer's own work. More show that a busy thread shares the core.
    const TOLERATED_SLOW_YIELDS: u32 = 3;
    /// The thread counts as having moved lately for this long, and never waits longer between two moves.
    const MOVE_MEMORY: Duration = Duration::from_secs(2);

    fn note_yield(&mut self, start: Instant, took: Duration, ranks_per_core: u32) {
        // Each other rank on this core may have had a turn.
        if took < AWAKE * ranks_per_core.saturating_sub(1).max(1) {
            self.quick_yields = self.quick_yields.saturating_add(1);
            self.handovers = if took > Self::HANDOVER {
                self.handovers.saturating_add(1)
            } else {
                0
            };
            return;
        }
        self.slow_yields = if self.quick_yields < 8 {
            self.slow_yields.saturating_add(1)
        } else {
            1
        };
        self.quick_yields = 0;
        self.handovers = 0;
        // Sleeping makes short calls several times slower, so the time without yields starts short, and doubles.
        if let Some(doublings) = self
            .slow_yields
            .checked_sub(Self::TOLERATED_SLOW_YIELDS + 1)
        {
            self.no_yields_until = Some(start + took.min(TIME_SLICE) * (2 << doublings.min(4)));
        }
    }

    fn avoids_yields(&self, now: Instant) -> bool {
        self.no_yields_until.is_some_and(|until| now < until)
    }

    /// Whether another thread has been taking turns with this one.
    #[inline]
    fn shares_core(&self) -> bool {
        self.handovers > 1
    }

    /// Whether to assume that the thread which shares this core is the peer. A peer over TCP cannot report its core.
    /// The peer has the same evidence and only one of the two should move, so each decides by chance.
    fn suspects_peer(&self) -> bool {
        self.handovers > 16 && getrandom::u32().is_ok_and(|number| number % 32 == 0)
    }

    fn has_moved_lately(&self, now: Instant) -> bool {
        self.since_last_move(now) < Self::MOVE_MEMORY
    }

    fn since_last_move(&self, now: Instant) -> Duration {
        self.moved.map_or(Duration::MAX, |moved| now - moved)
    }

    fn may_leave_core(&self, now: Instant) -> bool {
        self.since_last_move(now) >= self.move_interval
    }

    /// Tries to move the thread to another core, and says whether it moved.
    fn leave_core(&mut self, now: Instant) -> bool {
        let since_last = self.since_last_move(now);
        // If the last move helped only briefly, there are too few cores, and moves become rarer.
        self.move_interval = match since_last < 2 * self.move_interval {
            true => (2 * self.move_interval).min(Self::MOVE_MEMORY),
            false => TIME_SLICE / 2,
        };
        self.moved = Some(now);
        let has_moved = os::leave_core();
        if has_moved {
            self.handovers = 0;
            self.no_yields_until = None;
        }
        has_moved
    }
}

/// Waiting for what cannot wake the thread, such as a GPU.
#[cfg(feature = "cuda")]
impl Backoff {
    /// The longest sleep between two polls.
    const LONGEST_SLEEP: Duration = Duration::from_millis(4);
    /// How often `pause` tells its caller to check for failures, timeouts and interrupts.
    const REVIEW: Duration = Duration::from_millis(50);

    /// Begins a wait that will use [`pause`](Self::pause).
    pub fn polling() -> Self {
        Self {
            started: Some(Instant::now()),
            // No rank is awaited, so there is no reason to change cores.
            has_long_messages: true,
            ..Self::new(1)
        }
    }

    /// When the wait began.
    pub fn since(&self) -> Instant {
        self.started.unwrap_or_else(Instant::now)
    }

    /// Lets some time pass, and returns true once in each [`REVIEW`](Self::REVIEW) interval. Once it is time to
    /// sleep, each sleep is a small part of the time that the wait has lasted.
    pub fn pause(&mut self) -> bool {
        let waited = self.started.get_or_insert_with(Instant::now).elapsed();
        if !self.wait(|_| false) {
            std::thread::sleep((waited / 32).min(Self::LONGEST_SLEEP));
        }
        let is_due = waited > self.reviewed + Self::REVIEW;
        if is_due {
            self.reviewed = waited;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    #[test]
    fn a_thread_learns_from_its_yields_who_shares_its_core() {
        let mut history = History::NONE;
        let now = Instant::now();
        let mut yields = |count, took| {
            (0..count).for_each(|_| history.note_yield(now, took, 1));
            (
                history.shares_core(),
                history.avoids_yields(now + MICROSECOND),
            )
        };
        assert_eq!(yields(9, 5 * MICROSECOND), (true, false));
        assert_eq!(yields(1, MICROSECOND / 4), (false, false));
        assert_eq!(yields(3, TIME_SLICE / 2), (false, false));
        assert_eq!(yields(1, TIME_SLICE / 2), (false, true));
        assert!(!history.avoids_yields(now + 2 * TIME_SLICE));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_thread_tells_its_peer_that_it_is_on_no_core_before_it_moves() {
        let has_moved = || HISTORY.with_borrow(|history| history.moved.is_some());
        let mut backoff = Backoff::new(1);
        let mut last_told = None;
        while !has_moved() {
            backoff.wait(|core| {
                last_told = core;
                core != Some(NO_CORE)
            });
        }
        assert_eq!(last_told, Some(NO_CORE));
        assert_ne!(backoff.core(), Some(NO_CORE));
    }

    #[test]
    fn moves_that_do_not_help_become_rare_and_leave_the_affinity_as_it_was() {
        let allowed = os::allowed_cpus();
        let mut history = History::NONE;
        let start = Instant::now();
        let mut tries = Vec::new();
        for millisecond in 0..10_000 {
            let now = start + Duration::from_millis(millisecond);
            if history.may_leave_core(now) {
                history.leave_core(now);
            }
            tries.extend(history.moved);
        }
        tries.dedup();
        assert!((10..16).contains(&tries.len()), "{}", tries.len());
        assert_eq!(os::allowed_cpus(), allowed);
    }
}
