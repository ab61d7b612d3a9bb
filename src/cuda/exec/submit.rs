//! Enqueuing a group: ordering it among streams, and launching it.

use std::collections::VecDeque;
use std::time::Instant;

use smallvec::SmallVec;

use super::executor::Executor;
use super::program::Program;
use super::rounds::Rounds;
use super::task::{Footprint, Task, overlap};
use crate::cuda::driver::api::KeepContext;
use crate::cuda::driver::device::{Event, Function};
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::programs::Arithmetic;
use crate::cuda::jit::utilities::DeviceCopy;
use crate::cuda::resources::GraphReference;
use crate::cuda::watchdog::CAPTURED_NUMBER;
use crate::plan::job::{Job, OrderingQueue};
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

/// One communicator's device jobs in one group.
pub(crate) struct Batch<'e> {
    executor: &'e mut Executor,
    stream: Stream,
    /// The group's other streams. `stream` waits for them, and they for it.
    others: SmallVec<[Stream; 2]>,
    capture: Option<u64>,
    /// The kernel that runs all its jobs, unless it has none, and that kernel's arithmetics.
    kernel: Option<Function>,
    arithmetics: SmallVec<[Arithmetic; 1]>,
    /// By ordering queue, with sends first and receives last.
    tasks: Vec<VecDeque<Task>>,
    /// What has yet to be enqueued, where kernels must not spin.
    rounds: Option<Rounds>,
}

fn arithmetic_of(job: &Job) -> Result<Option<Arithmetic>> {
    job.reduction
        .as_ref()
        .map(|reduction| Arithmetic::new(job.call.format, reduction))
        .transpose()
}

impl<'e> Batch<'e> {
    /// Checks the jobs, and gets their kernel and their memory. That may wait for the GPU, so it comes before any
    /// communicator's part of the group is enqueued. The first of `streams` does the work.
    pub fn new<'j>(
        executor: &'e mut Executor,
        jobs: impl IntoIterator<Item = &'j Job>,
        streams: &[Stream],
    ) -> Result<Self> {
        executor.watchdog.check()?;
        let mut arithmetics = SmallVec::<[_; 1]>::new();
        let mut has_jobs = false;
        for job in jobs {
            has_jobs = true;
            executor.reserve_for(job)?;
            arithmetics.extend(arithmetic_of(job)?.filter(|it| !arithmetics.contains(it)));
        }
        if arithmetics.len() > 1 {
            // So that one kernel serves the same mixture in any order.
            arithmetics.sort_by_cached_key(|arithmetic| format!("{arithmetic:?}"));
        }
        let wanted = if arithmetics.is_empty() {
            &Arithmetic::COMMON[..1]
        } else {
            &arithmetics[..]
        };
        let mut kernel = None;
        if let Some(general) = executor.launcher.general_kernel_if_needed(wanted)? {
            kernel = Some(general);
            arithmetics = Arithmetic::all_builtin().into();
        } else if has_jobs {
            kernel = Some(executor.launcher.kernel(wanted)?);
        }

        let stream = streams.first().cloned().unwrap_or(Stream::NULL);
        let others = SmallVec::<[_; 2]>::from_iter(streams.iter().skip(1).cloned());
        let capture = stream.capture_on(|| executor.device.enter())?;
        let refuse = |why: &str| {
            Err(Error::Invalid(format!(
                "this call cannot be captured in a CUDA graph: {why}"
            )))
        };
        for other in &others {
            if other.capture_on(|| executor.device.enter())? != capture {
                return refuse("its streams are not all in the same capture");
            }
        }
        let waiting = executor.waiting;
        if capture.is_some() && !waiting.spins_when_captured {
            if !waiting.has_stream_waits {
                return refuse(
                    "its kernel must not spin here, and some rank's streams cannot wait in its place",
                );
            }
            if waiting.shares_a_context {
                return refuse(
                    "ranks of this process share a GPU, so their graphs could wait for each other for ever",
                );
            }
        }
        if capture.is_some() {
            // A replay waits for its peers on the GPU, even where uncaptured calls do not.
            executor.launcher.load_general()?;
        }
        Ok(Self {
            executor,
            stream,
            others,
            capture,
            kernel,
            arithmetics,
            tasks: Vec::new(),
            rounds: None,
        })
    }

    /// Whether the jobs are recorded and not run. They then take no place among the world's calls.
    pub fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Adds a job.
    ///
    /// # Safety
    /// It is one of the jobs that `new` was given, and the checker accepts its plan. Until the stream has passed
    /// it, its addresses are memory that the GPU can use and that holds what its layout says. Nothing outside the
    /// batch uses its output, which overlaps its input only as in an in-place call of the collective.
    pub unsafe fn push(&mut self, mut job: Job) -> Result<()> {
        job.number.sequence = if self.is_captured() {
            CAPTURED_NUMBER
        } else {
            self.executor.number(&job)
        };
        let mut task = self.executor.task(job);
        task.is_captured = self.is_captured();
        if self.arithmetics.len() > 1 {
            let own = arithmetic_of(&task.job)?;
            task.arithmetic = self
                .arithmetics
                .iter()
                .position(|it| Some(it) == own.as_ref())
                .unwrap_or(0);
        }
        match self
            .tasks
            .binary_search_by_key(&task.job.ordering_queue, |tasks| {
                tasks[0].job.ordering_queue
            }) {
            Ok(at) => self.tasks[at].push_back(task),
            Err(at) => self.tasks.insert(at, [task].into()),
        }
        Ok(())
    }

    /// Points each send whose input a receive of the group overwrites at a copy, so that the send carries what the
    /// buffer held before the group. Returns the copies to make.
    fn save_overwritten_inputs(&mut self) -> Result<Vec<DeviceCopy>> {
        if self.tasks.len() < 2 {
            return Ok(Vec::new());
        }
        let transfers = self
            .tasks
            .iter()
            .flatten()
            .filter(|task| task.job.ordering_queue != OrderingQueue::Collective);
        let outputs = Vec::from_iter(transfers.flat_map(|task| task.footprint().writes));
        let mut sends = Vec::new();
        let mut total = 0;
        for task in self.tasks.iter_mut().flatten() {
            let job = &task.job;
            let sends_data = match job.ordering_queue {
                OrderingQueue::Send(_) => true,
                OrderingQueue::Local => job.input != job.output,
                _ => false,
            };
            if sends_data && overlap(&task.footprint().reads, &outputs) {
                let bytes = task.chunk(0).count * job.call.format.size();
                sends.push((task, total, bytes));
                total += bytes.next_multiple_of(16);
            }
        }
        let copies = self
            .executor
            .saved_inputs
            .reserve(&self.executor.launcher.resources, total)?;
        let redirect = |(task, offset, bytes): (&mut Task, usize, usize)| {
            let to = copies + offset as u64;
            let from = std::mem::replace(&mut task.job.input, to as usize) as u64;
            DeviceCopy {
                from,
                to,
                bytes: bytes as u64,
            }
        };
        Ok(sends.into_iter().map(redirect).collect())
    }

    /// Makes the batch's stream wait for the communicator's earlier work and for the batch's other streams. Then
    /// launches the batch, or prepares its rounds. The context is current.
    fn begin(&mut self, copies: &[DeviceCopy]) -> Result<()> {
        let executor = &mut *self.executor;
        let stream = &self.stream;
        let events = &executor.events;
        for other in &self.others {
            events.joining.record(other, 0)?;
            events.joining.enqueue_wait(stream, 0)?;
        }
        match self.capture {
            None => events.last.enqueue_wait(stream, 0)?,
            capture if capture == events.capture => events.last_captured.enqueue_wait(stream, 0)?,
            Some(_) => {
                events.last.enqueue_wait(stream, Event::EXTERNAL)?;
                stream.give_to_graph(GraphReference::new(&executor.launcher.resources))?;
                executor.watchdog.wake_proxies();
            }
        }
        // SAFETY: each copy is from a send's input to `saved_inputs`. Earlier launches that read that
        // memory are ahead in the stream.
        unsafe { executor.launcher.utilities.copy_many(stream, copies) }?;

        let Some(kernel) = self.kernel else {
            return Ok(());
        };
        let is_captured = self.capture.is_some();
        let spins = if is_captured {
            executor.waiting.spins_when_captured
        } else {
            executor.waiting.spins
        };
        if !spins {
            let tasks = std::mem::take(&mut self.tasks);
            // SAFETY: the promise of the caller of `push`, and `new` reserved what the tasks need.
            self.rounds =
                Some(unsafe { Rounds::new(executor, tasks, kernel, stream.clone(), is_captured) }?);
        }
        while !self.tasks.is_empty() {
            let program = take_program(&mut self.tasks);
            // SAFETY: as above.
            unsafe {
                executor
                    .launcher
                    .launch(kernel, program, stream, is_captured)
            }?;
        }
        Ok(())
    }

    fn has_rounds_left(&self) -> bool {
        self.rounds.as_ref().is_some_and(|rounds| !rounds.is_done())
    }

    /// Makes the other streams, and the communicator's later work, wait for what has been enqueued.
    /// The context is current.
    fn end(&mut self) -> Result<()> {
        let events = &mut self.executor.events;
        let end = if self.capture.is_some() {
            events.last.record(&self.stream, Event::EXTERNAL)?;
            events.capture = self.capture;
            &events.last_captured
        } else {
            &*events.last
        };
        end.record(&self.stream, 0)?;
        self.others
            .iter()
            .try_for_each(|other| end.enqueue_wait(other, 0))?;
        match self.capture {
            None => self.executor.flush(&self.stream),
            Some(_) => Ok(()),
        }
    }

    fn fail(&mut self, error: Error) -> Error {
        // Dropping an unfinished direct call may wait for another rank. The world fails first, which ends
        // that rank's own waits.
        let error = self.executor.fail(error);
        self.tasks.clear();
        self.rounds = None;
        error
    }
}

/// Takes the tasks of the next launch. Usually one launch has all tasks.
///
/// A block may begin a task while another block is still in the one before. So a task that uses memory which an
/// earlier task of its ordering queue writes, or the reverse, is left for a later launch. If other ordering queues
/// must progress meanwhile, it stays in this launch, and waits there for all blocks.
fn take_program(ordering_queues: &mut Vec<VecDeque<Task>>) -> Program {
    let mut program = Program::new();
    // Without queues no task waits, and such a launch may have more blocks than there are cursors for.
    let runs_side_by_side = ordering_queues
        .iter()
        .flatten()
        .any(|task| task.steps.uses_queues);
    let needs_one_launch = runs_side_by_side && ordering_queues.len() > 1;
    for tasks in ordering_queues.iter_mut() {
        if runs_side_by_side {
            program.begin_ordering_queue();
        }
        let mut earlier = Vec::<Footprint>::new();
        while let Some(task) = tasks.front() {
            if tasks.len() + earlier.len() > 1 {
                let footprint = task.footprint();
                if earlier.iter().any(|other| other.conflicts_with(&footprint)) {
                    if !needs_one_launch {
                        break;
                    }
                    program.await_all_blocks();
                    earlier.clear();
                }
                earlier.push(footprint);
            }
            task.add_to(&mut program);
            tasks.pop_front();
        }
    }
    ordering_queues.retain(|tasks| !tasks.is_empty());
    program
}

/// Runs one stage on each of several batches in its own context, and keeps the first error.
struct Stages<'a, 'b, 'e> {
    batches: &'a mut [&'b mut Batch<'e>],
    outcome: Result<()>,
}

impl Stages<'_, '_, '_> {
    fn each(&mut self, mut stage: impl FnMut(usize, &mut Batch) -> Result<()>) {
        let switches = self.batches.len() > 1;
        for (at, batch) in self.batches.iter_mut().enumerate() {
            let bound = if switches {
                batch.executor.device.bind()
            } else {
                Ok(())
            };
            if let Err(error) = bound.and_then(|()| stage(at, batch)) {
                let error = batch.fail(error);
                self.outcome = self.outcome.clone().and(Err(error));
            }
        }
    }
}

/// Enqueues all batches, and returns the first error among them. If the caller is held back, `while_waiting`
/// is called at once and then periodically, and is told whether the wait has been long.
pub(crate) fn submit(
    batches: &mut [&mut Batch],
    mut while_waiting: impl FnMut(bool) -> Result<()>,
) -> Result<()> {
    let _restore = match batches {
        [] => return Ok(()),
        [only] => only
            .executor
            .device
            .enter()
            .map_err(|error| only.fail(error))?,
        _ => Some(KeepContext::new()),
    };
    let mut copies = SmallVec::<[_; 1]>::from_elem(Vec::new(), batches.len());
    let mut stages = Stages {
        batches,
        outcome: Ok(()),
    };
    stages.each(|at, batch| {
        batch
            .save_overwritten_inputs()
            .map(|saving| copies[at] = saving)
    });
    stages.each(|at, batch| batch.begin(&copies[at]));

    let mut backoff: Option<Backoff> = None;
    let mut review_since: Option<Instant> = None;
    while stages.batches.iter().any(|batch| batch.has_rounds_left()) {
        let mut has_advanced = false;
        stages.each(|_, batch| match &mut batch.rounds {
            Some(rounds) => rounds
                .advance(batch.executor, review_since)
                .map(|moved| has_advanced |= moved),
            None => Ok(()),
        });
        if has_advanced {
            backoff = None;
            review_since = None;
            continue;
        }
        if backoff.is_none() || review_since.is_some() {
            // The caller's check for an interrupt may run anything, such as Python's signal handlers.
            let _restore = review_since.map(|_| KeepContext::new());
            if let Err(error) = while_waiting(review_since.is_some()) {
                stages.each(|_, _| Err(error.clone()));
            }
        }
        let backoff = backoff.get_or_insert_with(Backoff::polling);
        review_since = backoff.pause().then(|| backoff.since());
    }
    stages.each(|_, batch| batch.end());
    stages.outcome
}
