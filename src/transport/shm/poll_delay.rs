//! How long a receiver keeps from looking at a cell.
//!
//! A sender takes its next cell's cache line ahead of time, so that a message costs one trip between cores.
//! A look that comes too soon takes the line back, and makes that three. So a receiver learns how soon the
//! messages of a peer that runs in step with it come, and waits that long first.

/// The longest wait, in spins: a few trips between distant cores.
const LONGEST: u16 = 48;
/// The parts of a spin that are counted.
const PARTS: u16 = 8;
/// The parts that a look too soon adds, where one in time takes one away.
const PENALTY: u16 = 3;

#[derive(Default)]
pub(crate) struct PollDelay(u16);

impl PollDelay {
    #[inline(always)]
    pub fn keep(&self) {
        (0..self.0 / PARTS).for_each(|_| std::hint::spin_loop());
    }

    /// Learns from how many `looks` found nothing, or that the message did not come soon at all.
    #[inline(always)]
    pub fn learn(&mut self, looks: Option<usize>) {
        self.0 = match looks {
            Some(0) => self.0.saturating_sub(1),
            Some(_) => (self.0 + PENALTY).min(LONGEST * PARTS),
            None => self.0 / 2,
        };
    }
}
