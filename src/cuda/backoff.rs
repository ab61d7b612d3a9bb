//! Waiting on the host for what cannot wake us: a GPU's progress, or a peer's call.

use std::time::{Duration, Instant};

/// How long a waiter only yields its core. A sleep would add more than a short wait is worth.
const EAGER: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(4);
/// How often a long wait is due for review.
const REVIEW: Duration = Duration::from_millis(50);

/// One wait. Its naps are a small part of the time that it has lasted.
pub(crate) struct Backoff {
    pub since: Instant,
    reviewed: Duration,
}

impl Backoff {
    pub fn start() -> Self {
        Self {
            since: Instant::now(),
            reviewed: Duration::ZERO,
        }
    }

    /// Lets some time pass, and says whether the wait is due for review.
    pub fn pause(&mut self) -> bool {
        let waited = self.since.elapsed();
        if waited < EAGER {
            std::thread::yield_now();
        } else {
            std::thread::sleep((waited / 32).min(LONGEST_NAP));
        }
        let is_due = waited > self.reviewed + REVIEW;
        self.reviewed = if is_due { waited } else { self.reviewed };
        is_due
    }
}
