//! How long a waiter stays awake: it spins, then gives way to other threads, and then must sleep.

use std::time::{Duration, Instant};

/// Looks before the first yield: a few microseconds, which covers a peer that runs in step with us.
const SPINS: u32 = 128;

/// Being woken takes tens of microseconds, so staying awake for longer than this saves little.
const WAKEFULNESS: Duration = Duration::from_millis(1);

pub(super) struct Patience {
    /// None where ranks outnumber cores: the peer may need this very core.
    spins: u32,
    looks: u32,
    yielding_since: Option<Instant>,
}

impl Patience {
    #[inline]
    pub fn new(crowded: bool) -> Self {
        Self { spins: if crowded { 0 } else { SPINS }, looks: 0, yielding_since: None }
    }

    #[inline]
    pub fn renew(&mut self) {
        (self.looks, self.yielding_since) = (0, None);
    }

    /// Lets a moment pass, or returns false once it is time to sleep.
    #[inline]
    pub fn wait(&mut self) -> bool {
        self.looks = self.looks.saturating_add(1);
        if self.looks <= self.spins {
            std::hint::spin_loop();
            return true;
        }
        let awake = self.yielding_since.get_or_insert_with(Instant::now).elapsed() < WAKEFULNESS;
        if awake {
            std::thread::yield_now();
        }
        awake
    }
}
