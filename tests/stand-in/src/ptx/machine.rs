//! What all running kernels share.

use std::time::Instant;

use fastrand::Rng;

use super::happens_before::Detector;
use super::lanes::Lanes;

pub struct Machine {
    pub random: Rng,
    /// How many more warp instructions may run. A test's hook lowers it to stop the kernels at one.
    pub fuel: u64,
    /// Present if memory is weak.
    pub(super) detector: Option<Detector>,
    /// The register files of warps that have ended.
    pub(super) spare_registers: Vec<Vec<Lanes>>,
    pub(super) started: Instant,
}

impl Machine {
    pub fn new(seed: u64, weak_memory: bool) -> Self {
        Self {
            random: Rng::with_seed(seed),
            fuel: u64::MAX,
            detector: weak_memory.then(Detector::default),
            spare_registers: Vec::new(),
            started: Instant::now(),
        }
    }

    /// A number of instructions below 2^`bits`. Each magnitude is as likely as any other, so that some
    /// interleavings are fine while most of the work is done in long runs.
    pub(super) fn random_length(&mut self, bits: u32) -> u64 {
        let magnitude = 1 << self.random.u32(..bits);
        self.random.u64(magnitude..2 * magnitude)
    }
}
