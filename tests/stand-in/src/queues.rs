//! The devices' queues of work.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, OnceLock};
use std::time::{Duration, Instant};

use crate::handles::{Device, Handle, QueueId};
use crate::races::Clock;
use crate::work::Work;

/// The end of a task: unset until it has run, and then the time and the task's clock.
pub type Mark = Arc<OnceLock<(Instant, Clock)>>;

pub fn reached(mark: &Mark) -> bool {
    mark.get().is_some()
}

pub struct Task {
    pub work: Work,
    pub device: Device,
    pub stream: Handle,
    pub after: Vec<Mark>,
    /// What had run when it was queued.
    pub clock: Clock,
    pub end: Mark,
    /// How often the host had asked about work when it was queued.
    pub asked: u64,
}

#[derive(Default)]
pub struct Queues {
    /// None is empty. A task stays first in its queue while it runs.
    pub queues: BTreeMap<QueueId, VecDeque<Task>>,
    /// The queue whose host function is running.
    pub in_host_function: Option<QueueId>,
    /// The marks that blocked callers are waiting for.
    pub awaited: Vec<Mark>,
    /// How often the host has queried work or waited for it.
    pub asked: u64,
}

pub static WORK_ARRIVED: Condvar = Condvar::new();
pub const LONG: Duration = Duration::from_secs(60);
