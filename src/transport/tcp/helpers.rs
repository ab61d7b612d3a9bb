//! Spreads the pieces of a record over spare cores, where that is faster than one core.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::cipher::Cipher;
use crate::os;
use crate::transport::thread_pool::ThreadPool;

/// Waking a helper takes about 20 µs, so work that is shorter than this gains nothing from one.
const WORTH_SHARING: Duration = Duration::from_micros(60);

/// One stream's access to the threads that all streams of a process share.
pub(super) struct Helpers {
    pool: OnceLock<Option<Arc<ThreadPool>>>,
    threshold: Duration,
}

impl Default for Helpers {
    fn default() -> Self {
        Self {
            pool: OnceLock::new(),
            threshold: WORTH_SHARING,
        }
    }
}

impl Helpers {
    /// Helpers that are used for every record, whatever the machine.
    #[cfg(test)]
    pub fn of(pool: Arc<ThreadPool>) -> Self {
        Self {
            pool: Some(pool).into(),
            threshold: Duration::ZERO,
        }
    }

    /// Calls `work` on each of `pieces`, which hold `bytes` in all, in any order.
    pub fn for_each<T>(
        &self,
        bytes: usize,
        pieces: impl ExactSizeIterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let count = pieces.len();
        let is_worth_sharing = count > 1 && time_to_encrypt(bytes) >= self.threshold;
        let pool = is_worth_sharing.then(|| self.pool.get_or_init(shared_pool).as_ref());
        let Some(pool) = pool.flatten() else {
            return pieces.for_each(work);
        };
        let pieces = Mutex::new(pieces);
        let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
        pool.share(count, 1, |_, share| {
            std::iter::from_fn(next).take(share).for_each(&work)
        });
    }
}

/// The time that one core of this machine needs. Processors differ by a factor of ten, so it is measured.
fn time_to_encrypt(bytes: usize) -> Duration {
    const SAMPLE_BYTES: usize = 16 << 10;
    static SAMPLE_TIME: OnceLock<Duration> = OnceLock::new();
    let sample_time = SAMPLE_TIME.get_or_init(|| {
        let cipher = Cipher::new(&[0; 32]);
        let mut sample = vec![0; SAMPLE_BYTES];
        let time = |counter| {
            let start = Instant::now();
            cipher.encrypt(counter, &mut sample);
            start.elapsed()
        };
        (0..8).map(time).min().unwrap_or_default()
    });
    *sample_time * (bytes / SAMPLE_BYTES) as u32
}

/// The pool of this process, if it has spare cores. The threads end with the last stream that uses them.
fn shared_pool() -> Option<Arc<ThreadPool>> {
    // A forked child has the pool but not its threads, so the pool is kept with the tag of its process.
    static POOL: Mutex<(u64, Weak<ThreadPool>)> = Mutex::new((0, Weak::new()));
    let mut current = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    let (process, pool) = &*current;
    if let Some(pool) = pool.upgrade().filter(|_| os::is_this_process(*process)) {
        return Some(pool);
    }
    let pool = Arc::new(ThreadPool::for_spare_cores()?);
    *current = (os::process_tag(), Arc::downgrade(&pool));
    Some(pool)
}
