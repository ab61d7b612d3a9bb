//! How long a waiter stays awake: it spins, then gives way to other threads, and then must sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Looks before the first yield: about as long as a switch of processes takes.
const SPINS: u32 = 32;

/// Being woken takes tens of microseconds, so staying awake for longer than this saves little.
const WAKEFULNESS: Duration = Duration::from_micros(700);

/// How many times as long as a slow yield took the thread then goes without yielding.
const SHYNESS: u32 = 20;

thread_local! {
    /// A yield to a thread that is busy computing loses the core for a whole time slice, while a sleeper
    /// gets it back as soon as it is woken. After two such yields close together, this thread sleeps in place of
    /// yielding until this time.
    static SHY_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    /// Yields since the last slow one.
    static QUICK_YIELDS: Cell<u32> = const { Cell::new(u32::MAX) };
}

pub(super) struct Patience {
    /// Whether ranks outnumber cores.
    crowded: bool,
    spins: u32,
    yielding_since: Option<Instant>,
}

impl Patience {
    #[inline]
    pub fn new(crowded: bool) -> Self {
        Self { crowded, spins: 0, yielding_since: None }
    }

    #[inline]
    pub fn renew(&mut self) {
        *self = Self::new(self.crowded);
    }

    /// Lets a moment pass, or returns false once it is time to sleep. `in_the_way` says whether what we wait
    /// for needs our core.
    #[inline]
    pub fn wait(&mut self, mut in_the_way: impl FnMut() -> bool) -> bool {
        if self.spins < SPINS && !(self.crowded && in_the_way()) {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        // Two ranks that yield to each other stay on their one core, while a sleeper is woken on an idle one.
        (self.crowded || !in_the_way()) && self.give_way()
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
        if away < WAKEFULNESS {
            QUICK_YIELDS.set(QUICK_YIELDS.get().saturating_add(1));
        } else if QUICK_YIELDS.replace(0) < 8 {
            SHY_UNTIL.set(Some(now + SHYNESS * away.min(Duration::from_millis(10))));
        }
        true
    }
}
