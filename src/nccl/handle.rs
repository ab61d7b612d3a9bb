//! What an `ncclComm_t` points to.
//!
//! Programs abort a communicator on one thread while another is inside a call, or about to make one. So a
//! handle is never freed. Closing it frees all that it holds, and the empty handle answers late callers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use ringfold::raw::JoinMonitor;
use ringfold::{Communicator, Error, Joining, Operation};

use crate::nccl::abi::given;
use crate::nccl::exit::{self, LeavesAtExit};
use crate::nccl::operators::Operators;
use crate::nccl::status::{Code, Failure, Outcome, Progress};
use crate::nccl::turns::{Turn, Turns};

/// `ncclComm_t`.
pub type Comm = Option<&'static Handle>;

const _: () = assert!(size_of::<Handle>() < 200);

/// How long an abort lets queued work go on. cudarc aborts whenever it drops a communicator.
const ABORT_GRACE: Duration = Duration::from_millis(500);
/// How long an abort then waits for the communicator to be freed.
const ABORT_LIMIT: Duration = Duration::from_secs(2);

pub struct Handle {
    pub attributes: Attributes,
    pub operators: Operators,
    pub finalized: AtomicBool,
    pub revoked: AtomicBool,
    /// Whether `ncclCommGetUniqueId` has made an id that no grow has used yet.
    pub has_unused_id: AtomicBool,
    /// Whether a call has returned the error that ended the communicator.
    end_is_reported: AtomicBool,
    closed: AtomicBool,
    membership: OnceLock<Membership>,
    /// Reaches the communicator while a call holds the lock on `state`.
    monitor: ArcSwapOption<JoinMonitor>,
    state: Mutex<State>,
    turns: Turns,
}

/// What is known of a communicator before it has joined.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub blocking: bool,
    pub device: Option<usize>,
    /// Whether it was made from a parent communicator. The program may poll only the parent, so a call that
    /// comes before the joining has ended waits for it, and is not refused.
    pub has_parent: bool,
}

/// What is known of a communicator once it has joined.
#[derive(Clone, Copy)]
pub struct Membership {
    pub rank: usize,
    pub size: usize,
    pub all_have_gpus: bool,
}

impl Membership {
    fn of(communicator: &Communicator) -> Self {
        let rank = communicator.rank();
        let size = communicator.size();
        let device = communicator.device();
        let host = communicator.host_name();
        tracing::info!(rank, size, ?device, host, "joined");
        let mut members = communicator.members().iter();
        Self {
            rank,
            size,
            all_have_gpus: members.all(|member| member.device.is_some()),
        }
    }
}

enum State {
    Joining(Joining),
    Ready(Box<Communicator>),
    Failed(Failure),
    Closed,
}

/// The exclusive right to use a communicator.
pub struct Guard(MutexGuard<'static, State>);

impl Guard {
    #[inline(always)]
    pub fn communicator(&mut self) -> Outcome<&mut Communicator> {
        match &mut *self.0 {
            State::Ready(communicator) => Ok(communicator),
            State::Failed(failure) => Err(failure.clone()),
            State::Joining(_) => Err(unready()),
            State::Closed => Err(closed()),
        }
    }
}

impl Handle {
    pub fn joining(joining: Joining, attributes: Attributes) -> &'static Self {
        Self::new(joining.monitor(), State::Joining(joining), attributes)
    }

    /// A blocking handle for a communicator that has joined.
    pub fn ready(communicator: Box<Communicator>) -> &'static Self {
        let attributes = Attributes {
            blocking: true,
            device: communicator.device(),
            has_parent: false,
        };
        let membership = Membership::of(&communicator);
        let monitor = communicator.monitor().into();
        let handle = Self::new(monitor, State::Ready(communicator), attributes);
        handle.membership.get_or_init(|| membership);
        handle
    }

    fn new(monitor: JoinMonitor, state: State, attributes: Attributes) -> &'static Self {
        let handle = Box::leak(Box::new(Self {
            attributes,
            operators: Operators::default(),
            finalized: false.into(),
            revoked: false.into(),
            has_unused_id: false.into(),
            end_is_reported: false.into(),
            closed: false.into(),
            membership: OnceLock::new(),
            monitor: ArcSwapOption::from_pointee(monitor),
            state: Mutex::new(state),
            turns: Turns::default(),
        }));
        exit::remember(handle);
        handle
    }

    /// Takes the communicator out, so that Rust code can call it directly. Until it is
    /// [put back](Self::put_back), calls on the handle are refused.
    pub fn take_out(&self) -> Option<Box<Communicator>> {
        let mut state = self.state_even_if_poisoned();
        match std::mem::replace(&mut *state, State::Closed) {
            State::Ready(communicator) => Some(communicator),
            other => {
                *state = other;
                None
            }
        }
    }

    pub fn put_back(&self, communicator: Box<Communicator>) {
        *self.state_even_if_poisoned() = State::Ready(communicator);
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
        match handle.membership.get() {
            Some(&membership) => Ok((handle, membership)),
            None => Ok((handle, handle.first_use()?)),
        }
    }

    #[cold]
    fn first_use(&'static self) -> Outcome<Membership> {
        let monitor = self.monitor.load();
        let is_joining = monitor.as_ref().is_some_and(|it| it.poll().is_pending());
        if is_joining && !self.attributes.has_parent {
            Err(unready())
        } else {
            self.wait_until_joined()
        }
    }

    pub fn wait_until_joined(&'static self) -> Outcome<Membership> {
        let mut guard = self.lock()?;
        *guard.0 = match std::mem::replace(&mut *guard.0, State::Closed) {
            State::Joining(joining) => match joining.wait() {
                Ok(communicator) => State::Ready(communicator.into()),
                Err(error) => State::Failed(error.into()),
            },
            other => other,
        };
        let communicator = guard.communicator()?;
        Ok(*self.membership.get_or_init(|| Membership::of(communicator)))
    }

    #[inline(always)]
    pub fn lock(&'static self) -> Outcome<Guard> {
        let poisoned = |_| {
            Failure::new(
                Code::InternalError,
                "an earlier call on this communicator panicked",
            )
        };
        self.state.lock().map(Guard).map_err(poisoned)
    }

    fn state_even_if_poisoned(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What `ncclCommGetAsyncError` reports. It takes no lock and does not call CUDA.
    pub fn poll(&self) -> Outcome<Progress> {
        // This is read first, because background work publishes its failure before it ends.
        let is_busy = self.is_busy();
        match self.monitor.load().as_ref().ok_or_else(closed)?.poll() {
            // A watchdog that is still running must not take the leaving for a failure, and end the process.
            Poll::Ready(Err(_)) if exit::has_begun() => Ok(Progress::Pending),
            Poll::Ready(Err(error)) if !self.revoked.load(Acquire) => Err(self.report(error)),
            Poll::Ready(_) if !is_busy => Ok(Progress::Done),
            _ => Ok(Progress::Pending),
        }
    }

    /// Runs one operation now.
    #[inline(always)]
    pub fn run(&'static self, operation: impl FnOnce() -> Operation<'static>) -> Outcome {
        let outcome = self.lock()?.communicator()?.run(operation());
        outcome.map_err(|error| self.report(error))
    }

    /// Reserves a turn for work that another thread will do on the communicator.
    /// Until that work has run, a non-blocking communicator is "in progress".
    pub fn in_turn(&'static self) -> InTurn {
        InTurn {
            handle: self,
            turn: self.turns.draw(),
        }
    }

    /// Refuses a collective, send or receive that may not be made now.
    #[inline(always)]
    pub fn admit_operation(&self) -> Outcome {
        if self.finalized.load(Acquire) {
            return Err(Failure::usage("the communicator has been finalized"));
        }
        if self.revoked.load(Acquire) {
            return Err(Failure::usage("the communicator has been revoked"));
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
        !self.attributes.blocking && self.turns.any_open()
    }

    /// Ends the joining, or the communicator, on every rank. The handle stays open.
    pub fn interrupt(&self) {
        if let Some(monitor) = &*self.monitor.load() {
            monitor.abort();
        }
    }

    /// Turns a call's error into its failure, and notes whether the program has now been told of the end.
    #[cold]
    pub fn report(&self, error: Error) -> Failure {
        self.end_is_reported.fetch_or(error.is_fatal(), AcqRel);
        error.into()
    }

    /// Leaves once all work has ended. It returns a mismatch of which the program has not been told.
    pub fn destroy(&'static self) -> Outcome {
        // The handle is closed last, so that another thread can abort it while this one waits for its work.
        drop(self.turns.draw());
        let ending = match &mut *self.state_even_if_poisoned() {
            State::Ready(communicator) => finish(communicator),
            _ => Ok(()),
        };
        self.empty();
        self.close()?;
        match ending {
            Err(error) if error.is_mismatch() && !self.end_is_reported.load(Acquire) => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }

    /// Leaves now. The communicator ends on every rank only if a call or queued work has to be interrupted.
    /// Otherwise slower peers still get what this rank has sent.
    pub fn abort(&'static self) -> Outcome {
        self.close()?;
        let is_in_use = matches!(self.state.try_lock(), Err(TryLockError::WouldBlock));
        // Another thread frees the communicator. The call in progress may be a group that also waits on
        // another communicator, which the program aborts only after this abort has returned.
        let (done, emptied) = mpsc::channel::<()>();
        let emptying = spawn(move || {
            self.empty();
            drop(done);
        });
        let is_late = |limit| emptied.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
        if is_in_use || emptying.is_err() || is_late(ABORT_GRACE) {
            self.interrupt();
            is_late(ABORT_LIMIT);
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
        *self.state_even_if_poisoned() = State::Closed;
        self.monitor.store(None);
        self.operators.clear();
    }
}

impl LeavesAtExit for Handle {
    #[inline(always)]
    fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    fn leave_if_idle(&self) {
        if let (Ok(_idle), Some(monitor)) = (self.state.try_lock(), &*self.monitor.load()) {
            monitor.leave();
        }
    }
}

/// The right to work on a communicator after all that earlier calls have left to other threads.
pub struct InTurn {
    handle: &'static Handle,
    turn: Turn<'static>,
}

impl InTurn {
    pub fn run<T>(
        self,
        work: impl FnOnce(&mut Communicator) -> ringfold::Result<T>,
    ) -> ringfold::Result<T> {
        self.turn.wait();
        let gone = |_| Error::Invalid("the communicator was closed before its turn came".into());
        self.handle.wait_until_joined().map_err(gone)?;
        let mut guard = self.handle.lock().map_err(gone)?;
        work(guard.communicator().map_err(gone)?)
    }
}

/// Waits for the communicator's work, and until the neighbouring ranks have confirmed its last calls.
pub fn finish(communicator: &mut Communicator) -> ringfold::Result<()> {
    communicator.synchronize()?;
    communicator.monitor().finish()
}

pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Outcome<JoinHandle<T>> {
    let builder = std::thread::Builder::new().name("ringfold-nccl".into());
    builder.spawn(work).map_err(|error| {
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
