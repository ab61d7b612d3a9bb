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
}

impl Backoff {
    #[inline]
    pub fn new(crowd: u32) -> Self {
        Self {
            crowd,
            spins: 0,
            yielding_since: None,
        }
    }

    #[inline]
    pub fn renew(&mut self) {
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
