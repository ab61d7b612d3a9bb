//! How long a waiter stays awake: it spins, then gives way to other threads, and then must sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Looks before the first yield: about as long as a tile takes, or where ranks outnumber cores, a part of
/// what a switch of processes takes.
const SPINS: u32 = 256;
const OVERSUBSCRIBED_SPINS: u32 = 12;

/// Being woken takes tens of microseconds, so staying awake for longer than this saves little.
const WAKEFULNESS: Duration = Duration::from_micros(700);

/// Slow yields in close succession that are put down to a peer's passing work, and not to a busy machine.
const TOLERATED: u32 = 3;

thread_local! {
    /// A yield to a thread that is busy computing loses the core for a whole time slice, while a sleeper gets
    /// it back as soon as it is woken. After many such yields, this thread sleeps in place of yielding until
    /// this time. Sleeping makes short calls several times slower, so the spell starts short, and doubles.
    static SHY_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    /// Slow yields with few quick ones between them, and the quick ones since the last.
    static SLOW_YIELDS: Cell<u32> = const { Cell::new(0) };
    static QUICK_YIELDS: Cell<u32> = const { Cell::new(0) };
}

pub(crate) struct Backoff {
    /// The ranks that take turns on a core.
    crowd: u32,
    spins: u32,
    yielding_since: Option<Instant>,
    /// When the wait began, and how long it had lasted at its last review.
    started: Option<Instant>,
    reviewed: Duration,
}

impl Backoff {
    #[inline]
    pub fn new(crowd: u32) -> Self {
        Self {
            crowd,
            spins: 0,
            yielding_since: None,
            started: None,
            reviewed: Duration::ZERO,
        }
    }

    #[inline]
    pub fn reset(&mut self) {
        *self = Self::new(self.crowd);
    }

    /// Lets a moment pass, or returns false once it is time to sleep. `in_the_way` says whether what we wait
    /// for needs our core.
    #[inline]
    pub fn wait(&mut self, mut in_the_way: impl FnMut() -> bool) -> bool {
        let is_oversubscribed = self.crowd > 1;
        if self.spins
            < if is_oversubscribed {
                OVERSUBSCRIBED_SPINS
            } else {
                SPINS
            }
            && !(is_oversubscribed && in_the_way())
        {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        // Two ranks that yield to each other stay on their one core, while a sleeper is woken on an idle one.
        (is_oversubscribed || !in_the_way()) && self.give_way()
    }

    fn give_way(&mut self) -> bool {
        let now = Instant::now();
        if now - *self.yielding_since.get_or_insert(now) >= WAKEFULNESS
            || SHY_UNTIL.get().is_some_and(|until| now < until)
        {
            return false;
        }
        std::thread::yield_now();
        let away = now.elapsed();
        // Each other rank on this core may have had a turn.
        if away < WAKEFULNESS * (self.crowd - 1).max(1) {
            QUICK_YIELDS.set(QUICK_YIELDS.get().saturating_add(1));
            return true;
        }
        let slow = if QUICK_YIELDS.replace(0) < 8 {
            SLOW_YIELDS.get().saturating_add(1)
        } else {
            1
        };
        SLOW_YIELDS.set(slow);
        if let Some(doublings) = slow.checked_sub(TOLERATED + 1) {
            SHY_UNTIL.set(Some(
                now + away.min(Duration::from_millis(10)) * (2 << doublings.min(4)),
            ));
        }
        true
    }
}

/// Waiting for what cannot wake the thread, such as a GPU.
#[cfg(feature = "cuda")]
impl Backoff {
    /// The longest sleep between two polls.
    const LONGEST_SLEEP: Duration = Duration::from_millis(4);
    /// How often a long wait is due for review.
    const REVIEW: Duration = Duration::from_millis(50);

    /// Begins a wait that will use [`pause`](Self::pause).
    pub fn polling() -> Self {
        Self {
            started: Some(Instant::now()),
            ..Self::new(1)
        }
    }

    /// When the wait began.
    pub fn since(&self) -> Instant {
        self.started.unwrap_or_else(Instant::now)
    }

    /// Lets some time pass, and says whether the wait is due for review. Once it is time to sleep, each
    /// sleep is a small part of the time that the wait has lasted.
    pub fn pause(&mut self) -> bool {
        let waited = self.started.get_or_insert_with(Instant::now).elapsed();
        if !self.wait(|| false) {
            std::thread::sleep((waited / 32).min(Self::LONGEST_SLEEP));
        }
        let is_due = waited > self.reviewed + Self::REVIEW;
        if is_due {
            self.reviewed = waited;
        }
        is_due
    }
}

/// How long a receiver spins before its first poll of a shared-memory queue, in eighths of a spin.
///
/// A sender takes the cache line of its next message ahead of time, so that the message costs one trip
/// between cores. A poll that comes too soon takes the line back, and the message then costs three trips.
/// So a receiver learns how soon the messages of a peer that runs in step with it come, and waits that long.
#[derive(Clone, Copy, Default)]
pub(crate) struct PollDelay(u16);

impl PollDelay {
    const EIGHTHS: u16 = 8;
    /// The longest delay is a few trips between distant cores.
    const LONGEST: u16 = 48 * Self::EIGHTHS;
    /// If the first poll finds no message, the delay grows by this much. If it finds one, the delay shrinks by 1.
    const GROWTH: u16 = 3;
    /// These polls take about as long as a short message and its answer between distant cores.
    const POLLS: usize = 32;

    /// Waits for the delay, and then polls for a moment or until the message `has_come`.
    #[inline(always)]
    pub fn spin_until(&mut self, mut has_come: impl FnMut() -> bool) {
        for _ in 0..self.0 / Self::EIGHTHS {
            std::hint::spin_loop();
        }
        for polls in 0..Self::POLLS {
            if has_come() {
                self.0 = match polls {
                    0 => self.0.saturating_sub(1),
                    _ => (self.0 + Self::GROWTH).min(Self::LONGEST),
                };
                return;
            }
            std::hint::spin_loop();
        }
        // The peer is not in step, so a delay gains nothing.
        self.0 /= 2;
    }
}
