//! Threads that help a rank with long reductions and copies, on cores that no rank needs.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam::utils::CachePadded;
use rayon::ThreadPoolBuilder;

use super::backoff::Backoff;
use crate::os;

/// A few cores are enough to use all the bandwidth of a machine's memory.
const MOST_CORES: usize = 4;

/// The fewest cores that a rank of this process has had to itself. A small world may be a part of a
/// larger one, whose other ranks are at work too.
static FEWEST_CORES: AtomicUsize = AtomicUsize::new(MOST_CORES);

/// Notes that a rank of this process has only so many cores to itself.
pub(crate) fn limit_to(cores: usize) {
    FEWEST_CORES.fetch_min(cores, Relaxed);
}

/// A pool of the library's own. The program's global rayon pool may be busy, and does not survive a fork.
pub(crate) struct ThreadPool {
    pool: ManuallyDrop<rayon::ThreadPool>,
    process: u64,
    /// How often the helpers have been used.
    #[cfg(test)]
    pub calls: AtomicUsize,
}

impl ThreadPool {
    /// A helper for each spare core, if there is one.
    pub fn for_spare_cores() -> Option<Self> {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        Self::of(
            FEWEST_CORES
                .load(Relaxed)
                .min(allowed)
                .checked_sub(1)
                .filter(|&helpers| helpers > 0)?,
        )
    }

    pub fn of(helpers: usize) -> Option<Self> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(helpers)
            .thread_name(|_| "ringfold-helper".into());
        Some(Self {
            pool: ManuallyDrop::new(pool.build().ok()?),
            process: os::process_tag(),
            #[cfg(test)]
            calls: 0.into(),
        })
    }

    /// Cuts `len` elements into ranges of `portion` elements, and calls `work` with the start and the length of each.
    /// The calling thread works too.
    pub fn share(&self, len: usize, portion: usize, work: impl Fn(usize, usize) + Sync) {
        // A thread of another pool would run that pool's jobs while it waits, in the middle of a step.
        if len <= portion || rayon::current_thread_index().is_some() {
            return work(0, len);
        }
        #[cfg(test)]
        self.calls.fetch_add(1, Relaxed);
        let helpers = self
            .pool
            .current_num_threads()
            .min(len.div_ceil(portion) - 1);
        let next = CachePadded::new(AtomicUsize::new(0));
        let finished = AtomicUsize::new(0);
        let take_portions = || {
            let starts = std::iter::repeat_with(|| next.fetch_add(portion, Relaxed));
            starts
                .take_while(|&start| start < len)
                .for_each(|start| work(start, portion.min(len - start)));
        };
        self.pool.in_place_scope(|scope| {
            for _ in 0..helpers {
                scope.spawn(|_| {
                    take_portions();
                    finished.fetch_add(1, Release);
                });
            }
            take_portions();
            // The scope sleeps until the helpers are done. Being woken takes longer than a portion, so stay awake first.
            let mut backoff = Backoff::new(1);
            backoff.set_long_messages(true);
            while finished.load(Acquire) < helpers && backoff.wait(|_| false) {}
        });
    }
}

impl Drop for ThreadPool {
    /// In a forked child the helpers do not exist, and may have left their locks held.
    fn drop(&mut self) {
        if os::is_this_process(self.process) {
            // SAFETY: the pool is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pool) };
        }
    }
}
