//! Groups: each thread's queue of calls between `ncclGroupStart` and the outermost `ncclGroupEnd`.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use ringfold::raw::JoinMonitor;
use ringfold::{Communicator, Error, Operation};

use crate::nccl::handle::Handle;
use crate::nccl::status::{Failure, Outcome, Progress};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// It has no destructor, so it still works in handlers that run at exit. Between groups it is empty.
    static GROUP: RefCell<ManuallyDrop<Option<Group>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

/// The part of a call that may wait for other ranks, and so is put off until the group's end. Its argument
/// is false if the group has failed.
type Ending = Box<dyn FnOnce(bool) -> Outcome<Progress>>;

#[derive(Default)]
struct Group {
    /// One for each communicator, in the order of first use.
    queues: Vec<Queue>,
    /// The counts of uneven calls, which the queued operations borrow.
    counts: Vec<Vec<usize>>,
    /// The joinings that its end waits for.
    joinings: Vec<JoinMonitor>,
    endings: Vec<Ending>,
    makes_communicators: bool,
    blocking: Option<bool>,
    failure: Option<Failure>,
}

struct Queue {
    handle: &'static Handle,
    operations: Vec<Operation<'static>>,
    /// The rank's sends to itself, less its receives from itself.
    unmatched_sends_to_self: isize,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

#[inline(always)]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

fn with<T>(change: impl FnOnce(&mut Group) -> T) -> T {
    GROUP.with_borrow_mut(|group| change(group.get_or_insert_default()))
}

/// Runs a call that can be part of a group. If it fails, so does the group.
#[inline(always)]
pub fn member<T>(call: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    call().inspect_err(fail_open_group)
}

#[cold]
fn fail_open_group(failure: &Failure) {
    if is_open() {
        with(|group| _ = group.failure.get_or_insert_with(|| failure.clone()));
    }
}

/// Queues an operation in the open group.
pub fn queue(handle: &'static Handle, operation: Operation<'static>) -> Outcome {
    with(|group| {
        group.admit(handle.attributes.blocking)?;
        if group.makes_communicators {
            return Err(mixed());
        }
        group.queue_of(handle).operations.push(operation);
        Ok(())
    })
}

/// NCCL requires both ends of a rank's message to itself to be in one group.
pub fn count_transfer_with_self(handle: &'static Handle, direction: Direction) -> Outcome {
    if !is_open() {
        return Err(unmatched_transfer_with_self());
    }
    with(|group| {
        group.queue_of(handle).unmatched_sends_to_self += match direction {
            Direction::Send => 1,
            Direction::Receive => -1,
        };
    });
    Ok(())
}

/// Keeps a list of counts alive until the open group has run. With no group open it is freed now.
pub fn keep_until_end(counts: Vec<usize>) {
    if is_open() {
        with(|group| group.counts.push(counts));
    }
}

/// Checks that a communicator may be made now.
pub fn admit_new_communicator(blocking: bool) -> Outcome {
    if !is_open() {
        return Ok(());
    }
    with(|group| {
        group.admit(blocking)?;
        group.makes_communicators = true;
        if group.queues.is_empty() {
            Ok(())
        } else {
            Err(mixed())
        }
    })
}

/// Makes the open group wait for a joining. The group waits for all at once, so it notices any that fails.
pub fn wait_for(joining: JoinMonitor) {
    with(|group| group.joinings.push(joining));
}

/// Runs the end of a call now, or after the open group's operations.
pub fn finish(ending: impl FnOnce(bool) -> Outcome<Progress> + 'static) -> Outcome<Progress> {
    if !is_open() {
        return ending(true);
    }
    with(|group| group.endings.push(Box::new(ending)));
    Ok(Progress::Done)
}

pub fn start() {
    DEPTH.set(DEPTH.get() + 1);
}

/// Closes one level, and runs the group if that was the outermost.
pub fn end() -> Outcome<Progress> {
    close()?.map_or(Ok(Progress::Done), Group::run)
}

/// Closes one level, and yields the group if that was the outermost.
fn close() -> Outcome<Option<Group>> {
    let depth = DEPTH
        .get()
        .checked_sub(1)
        .ok_or_else(|| Failure::usage("no group is open on this thread"))?;
    DEPTH.set(depth);
    Ok(if depth == 0 {
        GROUP.with_borrow_mut(|group| group.take())
    } else {
        None
    })
}

/// Closes one level of a group that must not run.
pub fn abandon(failure: Failure) -> Outcome {
    fail_open_group(&failure);
    close()?.map(Group::run).transpose()?;
    Err(failure)
}

impl Group {
    fn queue_of(&mut self, handle: &'static Handle) -> &mut Queue {
        let found = self
            .queues
            .iter()
            .position(|queue| std::ptr::eq(queue.handle, handle));
        let index = found.unwrap_or_else(|| {
            self.queues.push(Queue {
                handle,
                operations: Vec::new(),
                unmatched_sends_to_self: 0,
            });
            self.queues.len() - 1
        });
        &mut self.queues[index]
    }

    fn admit(&mut self, blocking: bool) -> Outcome {
        if *self.blocking.get_or_insert(blocking) == blocking {
            return Ok(());
        }
        Err(Failure::argument(
            "blocking and non-blocking communicators cannot share a group",
        ))
    }

    fn run(self) -> Outcome<Progress> {
        let launched = self.failure.map_or_else(|| launch(self.queues), Err);
        let joined = launched.and_then(|()| Ok(JoinMonitor::wait_for_all(&self.joinings)?));
        // Every ending runs, even after a failure, and the first failure is the group's.
        let mut outcome = joined.map(Progress::from);
        for ending in self.endings {
            let ended = ending(outcome.is_ok());
            outcome = outcome.and_then(|so_far| Ok(so_far.max(ended?)));
        }
        outcome
    }
}

/// Runs the operations of several communicators together.
fn launch(queues: Vec<Queue>) -> Outcome {
    if queues
        .iter()
        .any(|queue| queue.unmatched_sends_to_self != 0)
    {
        return Err(unmatched_transfer_with_self());
    }
    let handles = Vec::from_iter(queues.iter().map(|queue| queue.handle));
    let guards = handles.iter().map(|handle| handle.lock());
    let mut guards = guards.collect::<Outcome<Vec<_>>>()?;
    let communicators = guards.iter_mut().map(|guard| guard.communicator());
    let communicators = communicators.collect::<Outcome<Vec<_>>>()?;
    let operations = queues.into_iter().map(|queue| queue.operations);
    match Communicator::together(communicators.into_iter().zip(operations)) {
        Ok(()) => Ok(()),
        // Each call's own arguments have passed, so what is wrong is how they were put together.
        Err(Error::Invalid(message)) => Err(Failure::usage(message)),
        Err(error) => {
            // The group may also hold communicators that are still healthy.
            for (handle, guard) in handles.iter().zip(&mut guards) {
                if guard.communicator()?.monitor().check().as_ref() == Err(&error) {
                    handle.report(error.clone());
                }
            }
            Err(error.into())
        }
    }
}

fn unmatched_transfer_with_self() -> Failure {
    Failure::usage("a rank's send to itself and its receive must be in the same group")
}

fn mixed() -> Failure {
    Failure::usage("one group cannot both make communicators and communicate")
}
