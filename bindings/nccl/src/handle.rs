//! What an `ncclComm_t` points to.
//!
//! Programs abort a communicator on one thread while another is inside a call, or about to make one. So a
//! handle is never freed: closing it frees all that it holds, and the small shell answers late callers.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::task::Poll;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use ringfold::raw::JoinMonitor;
use ringfold::{Communicator, Joining};

use crate::abi::given;
use crate::exit;
use crate::operators::Operators;
use crate::status::{Code, Failure, Outcome, Progress};

/// `ncclComm_t`.
pub type Comm = Option<&'static Handle>;

const _: () = assert!(size_of::<Handle>() < 200);

/// How long an abort lets queued work go on. cudarc aborts whenever it drops a communicator.
const ABORT_GRACE: Duration = Duration::from_millis(500);
/// How long it then waits for the communicator to be freed.
const ABORT_PATIENCE: Duration = Duration::from_secs(2);
/// How often a thread looks whether its turn has come.
const TURN_TICK: Duration = Duration::from_millis(1);

pub struct Handle {
    pub attributes: Attributes,
    pub operators: Operators,
    pub finalized: AtomicBool,
    closed: AtomicBool,
    membership: OnceLock<Membership>,
    /// Reaches the communicator while a call holds `slot`.
    monitor: ArcSwapOption<JoinMonitor>,
    slot: Mutex<Slot>,
    /// How many [`Turn`]s have been given out, and how many have ended.
    turns: [AtomicU32; 2],
}

/// What is known of a communicator before it has joined.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub blocking: bool,
    pub device: Option<usize>,
    /// Whether it comes from another. Its maker may poll that one only, so a call waits for the joining.
    pub derived: bool,
}

#[derive(Clone, Copy)]
pub struct Membership {
    pub rank: usize,
    pub size: usize,
    pub all_have_gpus: bool,
}

enum Slot {
    Joining(Joining),
    Ready(Box<Communicator>),
    Failed(Failure),
    Closed,
}

/// The right to use a communicator.
pub struct Guard(MutexGuard<'static, Slot>);

impl Guard {
    #[inline(always)]
    pub fn communicator(&mut self) -> Outcome<&mut Communicator> {
        match &mut *self.0 {
            Slot::Ready(communicator) => Ok(communicator),
            Slot::Failed(failure) => Err(failure.clone()),
            Slot::Joining(_) => Err(unready()),
            Slot::Closed => Err(closed()),
        }
    }
}

impl Handle {
    pub fn joining(joining: Joining, attributes: Attributes) -> &'static Self {
        Self::new(joining.monitor(), Slot::Joining(joining), attributes)
    }

    pub fn ready(communicator: Communicator, blocking: bool) -> &'static Self {
        let attributes = Attributes {
            blocking,
            device: communicator.device(),
            derived: false,
        };
        Self::new(
            communicator.monitor().into(),
            Slot::Ready(communicator.into()),
            attributes,
        )
    }

    fn new(monitor: JoinMonitor, slot: Slot, attributes: Attributes) -> &'static Self {
        let handle = Box::leak(Box::new(Self {
            attributes,
            operators: Operators::default(),
            finalized: false.into(),
            closed: false.into(),
            membership: OnceLock::new(),
            monitor: ArcSwapOption::from_pointee(monitor),
            slot: Mutex::new(slot),
            turns: Default::default(),
        }));
        exit::remember(handle);
        handle
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    /// The handle, if it is neither null nor closed.
    #[inline(always)]
    pub fn open(comm: Comm) -> Outcome<&'static Self> {
        let handle = given("comm", comm)?;
        if handle.is_closed() {
            Err(closed())
        } else {
            Ok(handle)
        }
    }

    /// The handle and its membership, if it can take a call now.
    #[inline(always)]
    pub fn usable(comm: Comm) -> Outcome<(&'static Self, Membership)> {
        let handle = Self::open(comm)?;
        let membership = handle
            .membership
            .get()
            .copied()
            .map_or_else(|| handle.first_use(), Ok)?;
        Ok((handle, membership))
    }

    #[cold]
    fn first_use(&'static self) -> Outcome<Membership> {
        if !self.attributes.derived && self.is_joining() {
            Err(unready())
        } else {
            self.wait()
        }
    }

    pub fn is_joining(&self) -> bool {
        self.monitor
            .load()
            .as_ref()
            .is_some_and(|monitor| monitor.poll().is_pending())
    }

    /// Waits until it has joined.
    pub fn wait(&'static self) -> Outcome<Membership> {
        let mut guard = self.lock()?;
        *guard.0 = match std::mem::replace(&mut *guard.0, Slot::Closed) {
            Slot::Joining(joining) => joining
                .wait()
                .map(Box::new)
                .map_or_else(|error| Slot::Failed(error.into()), Slot::Ready),
            settled => settled,
        };
        let communicator = guard.communicator()?;
        Ok(*self.membership.get_or_init(|| {
            let (rank, size, device) = (
                communicator.rank(),
                communicator.size(),
                communicator.device(),
            );
            tracing::info!(
                rank,
                size,
                ?device,
                host = communicator.host_name(),
                "joined"
            );
            Membership {
                rank,
                size,
                all_have_gpus: communicator
                    .members()
                    .iter()
                    .all(|member| member.device.is_some()),
            }
        }))
    }

    #[inline(always)]
    pub fn lock(&'static self) -> Outcome<Guard> {
        let poisoned = |_| {
            Failure::new(
                Code::InternalError,
                "an earlier call on this communicator panicked",
            )
        };
        self.slot.lock().map(Guard).map_err(poisoned)
    }

    /// Its state, without a lock or a call to CUDA.
    pub fn poll(&self) -> Outcome<Progress> {
        // Read first: work that has ended has published its failure.
        let is_busy = self.is_busy();
        match self.monitor.load().as_ref().ok_or_else(closed)?.poll() {
            // A watchdog that is still running must not take the leaving for a failure, and end the process.
            Poll::Ready(Err(_)) if exit::has_begun() => Ok(Progress::Pending),
            Poll::Ready(Err(error)) => Err(error.into()),
            Poll::Ready(Ok(())) if !is_busy => Ok(Progress::Done),
            _ => Ok(Progress::Pending),
        }
    }

    /// A place in the line of work that other threads do on this communicator.
    pub fn turn(&'static self) -> Turn {
        Turn {
            handle: self,
            number: self.turns[0].fetch_add(1, AcqRel),
        }
    }

    /// Whether it may communicate now.
    #[inline(always)]
    pub fn admit_operation(&self) -> Outcome {
        if self.finalized.load(Acquire) {
            return Err(Failure::usage("the communicator has been finalized"));
        }
        if self.is_busy() {
            Err(unready())
        } else {
            Ok(())
        }
    }

    /// Whether a non-blocking call has left work to another thread.
    #[inline(always)]
    fn is_busy(&self) -> bool {
        !self.attributes.blocking && self.turns[1].load(Acquire) != self.turns[0].load(Acquire)
    }

    /// Ends the joining, or the communicator, on every rank. The handle stays open.
    pub fn give_up(&self) {
        self.monitor
            .load()
            .iter()
            .for_each(|monitor| monitor.abort());
    }

    /// Says goodbye and frees nothing, unless a call is in progress.
    pub fn leave_if_idle(&self) {
        if let Ok(_idle) = self.slot.try_lock() {
            self.monitor
                .load()
                .iter()
                .for_each(|monitor| monitor.leave());
        }
    }

    /// Leaves once all work has ended.
    pub fn destroy(&'static self) -> Outcome {
        // Dropping a communicator waits for its work, and until then another thread can still abort it.
        drop(self.turn());
        self.empty();
        self.close()
    }

    /// Leaves now. Only if a call or queued work has to be interrupted does that end the communicator on
    /// every rank; otherwise slower peers still get what this rank has sent.
    pub fn abort(&'static self) -> Outcome {
        self.close()?;
        let is_in_use = matches!(self.slot.try_lock(), Err(TryLockError::WouldBlock));
        // Another thread frees it, as the call in progress may be a group that also waits on another
        // communicator, whose abort comes only after this one has returned.
        let (done, emptied) = mpsc::channel::<()>();
        let emptying = spawn(move || {
            self.empty();
            drop(done);
        });
        let is_late = |limit| emptied.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
        if is_in_use || emptying.is_err() || is_late(ABORT_GRACE) {
            self.give_up();
            is_late(ABORT_PATIENCE);
        }
        emptying.map(drop)
    }

    fn close(&self) -> Outcome {
        if self.closed.swap(true, AcqRel) {
            Err(closed())
        } else {
            Ok(())
        }
    }

    fn empty(&self) {
        *self.slot.lock().unwrap_or_else(PoisonError::into_inner) = Slot::Closed;
        self.monitor.store(None);
        self.operators.clear();
    }
}

/// Work on a communicator that another thread will do, after that of earlier turns. Until it has ended a
/// non-blocking communicator's state is "in progress".
pub struct Turn {
    handle: &'static Handle,
    number: u32,
}

impl Turn {
    pub fn take<T>(
        self,
        work: impl FnOnce(&mut Communicator) -> ringfold::Result<T>,
    ) -> ringfold::Result<T> {
        self.wait();
        let gone =
            |_| ringfold::Error::Invalid("the communicator was closed before its turn came".into());
        self.handle.wait().map_err(gone)?;
        work(
            self.handle
                .lock()
                .map_err(gone)?
                .communicator()
                .map_err(gone)?,
        )
    }

    fn wait(&self) {
        while self.handle.turns[1].load(Acquire) != self.number {
            std::thread::sleep(TURN_TICK);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.wait();
        self.handle.turns[1].store(self.number.wrapping_add(1), Release);
    }
}

pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Outcome<std::thread::JoinHandle<T>> {
    let thread = std::thread::Builder::new()
        .name("ringfold-nccl".into())
        .spawn(work);
    thread.map_err(|error| {
        Failure::new(
            Code::SystemError,
            format_args!("could not start a thread: {error}"),
        )
    })
}

fn closed() -> Failure {
    Failure::argument("the communicator has been destroyed or aborted")
}

fn unready() -> Failure {
    Failure::argument(
        "the communicator is not ready; end its group, or poll ncclCommGetAsyncError while that gives ncclInProgress",
    )
}
