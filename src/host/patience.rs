//! How long a waiter stays awake: it spins, then gives way to other threads, and then must sleep.

use std::time::{Duration, Instant};

/// Looks before the first yield: about as long as a switch of processes takes.
const SPINS: u32 = 48;

/// Being woken takes tens of microseconds, so staying awake for longer than this saves little.
const WAKEFULNESS: Duration = Duration::from_millis(1);

/// Yields between two looks at the clock.
const YIELDS: u32 = 8;

#[derive(Default)]
pub(super) struct Patience {
    spins: u32,
    yields: u32,
    yielding_since: Option<Instant>,
}

impl Patience {
    #[inline]
    pub fn renew(&mut self) {
        *self = Self::default();
    }

    /// Lets a moment pass, or returns false once it is time to sleep. Spinning is futile if we are
    /// `in_the_way` of what we wait for.
    #[inline]
    pub fn wait(&mut self, in_the_way: impl FnOnce() -> bool) -> bool {
        if self.spins < SPINS && !in_the_way() {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        if self.yields == YIELDS {
            if self.yielding_since.get_or_insert_with(Instant::now).elapsed() >= WAKEFULNESS {
                return false;
            }
            self.yields = 0;
        }
        self.yields += 1;
        std::thread::yield_now();
        true
    }
}
