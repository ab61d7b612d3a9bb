//! Running tasks where kernels must not spin: one launch for each round, behind [gates](crate::cuda::transport::gate).
//!
//! Each task first tries [direct access](super::direct), and runs rounds only if that is declined.
//!
//! A round is one step on one tile of every stripe. A stream runs in order, and a wait may hold up every stream of
//! its context. So a stream waits at a gate only if nothing that is enqueued later could be needed to open it:
//!
//! - The checker has proved the order of one ordering queue's rounds, so they are all enqueued at once.
//! - A group of sends and receives that each fit their queue is also enqueued at once, with the sends first.
//! - Between ranks of one process, a round is held back until the round that opens its gate has been enqueued.
//! - Otherwise, for a larger group or for ranks that share a context, no fixed order is safe against all that
//!   peers may do. The calling thread then polls the gates itself, and launches a round once they are open.
//! - A capture cannot poll. It takes one round of each ordering queue in turn, and collectives last, which is
//!   safe if the peers have captured the other ends in one group too.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Release;
use std::time::Instant;

use smallvec::SmallVec;

use super::direct::{DirectCall, Progress};
use super::executor::Executor;
use super::program::Program;
use super::steps::{KernelStep, Steps};
use super::task::Task;
use crate::cuda::driver::device::Function;
use crate::cuda::driver::stream::Stream;
use crate::cuda::driver::stream_waits::MemoryOperations;
use crate::cuda::layout::{MAX_FAN, SLOTS};
use crate::cuda::transport::gate::{EventGates, Gate, MemoryGates};
use crate::cuda::transport::geometry::{Direction, Route};
use crate::cuda::transport::link::Links;
use crate::cuda::watchdog::{RoundNote, Wait};
use crate::plan::job::OrderingQueue;
use crate::types::error::Result;

type Gates = SmallVec<[Gate; 2 * MAX_FAN]>;

/// One communicator's tasks in one group.
pub(super) struct Rounds {
    /// Sends first and receives last.
    ordering_queues: Vec<VecDeque<TaskInRounds>>,
    settings: RoundSettings,
    /// Whether each ordering queue is finished before the next is begun.
    is_sequential: bool,
}

/// Where and how rounds are enqueued.
struct RoundSettings {
    kernel: Function,
    stream: Stream,
    is_captured: bool,
    /// Whether the calling thread, and not the stream, waits at gates in memory and writes them.
    is_host_polled: bool,
}

/// What kind of gate a link has for these rounds.
enum LinkGates<'l> {
    Events(&'l EventGates),
    Memory(&'l MemoryGates),
}

impl RoundSettings {
    fn gates<'l>(&self, links: &'l Links, gate: Gate) -> LinkGates<'l> {
        let link = links.to(gate.route.peer);
        match link.event_gates.as_ref().filter(|_| !self.is_captured) {
            Some(gates) => LinkGates::Events(gates),
            None => LinkGates::Memory(
                link.memory_gates
                    .as_ref()
                    .expect("links have gates if rounds can run"),
            ),
        }
    }

    /// Whether a round must not be enqueued yet because of this gate.
    fn is_held_by(&self, links: &Links, gate: Gate) -> bool {
        match self.gates(links, gate) {
            LinkGates::Events(gates) => !gates.is_open(gate),
            LinkGates::Memory(gates) => self.is_host_polled && !gates.is_open(gate),
        }
    }
}

/// The outcome of a try at a task's next round.
enum Poll {
    Advanced,
    Done,
    Held(Obstacle),
}

#[derive(Clone, Copy)]
enum Obstacle {
    Gate(Gate),
    /// The peer that has yet to do its part in direct access.
    Rank(usize),
    /// This rank's own stream has to catch up first.
    Stream,
}

impl Rounds {
    /// The context is current, and `stream` follows the communicator's earlier work.
    ///
    /// # Safety
    /// As for [`Launcher::launch`](super::launch::Launcher::launch), for each task.
    pub unsafe fn new(
        executor: &mut Executor,
        tasks: Vec<VecDeque<Task>>,
        kernel: Function,
        stream: Stream,
        is_captured: bool,
    ) -> Result<Self> {
        let waiting = executor.waiting;
        let links = &executor.launcher.resources.links;
        let uses_memory_gates =
            is_captured || links.iter().any(|(_, link)| link.event_gates.is_none());
        let remote = || {
            tasks
                .iter()
                .filter(|tasks| tasks[0].job.ordering_queue != OrderingQueue::Local)
        };
        let is_simple = remote().count() <= 1
            || remote().all(|tasks| tasks.len() == 1 && fits_a_queue(&tasks[0]));
        let is_host_polled = uses_memory_gates
            && !is_captured
            && (!waiting.has_stream_waits || waiting.shares_a_context || !is_simple);
        if is_host_polled {
            // The gates' values are up to date only once the rank's earlier rounds have written them.
            executor.events.round.record(&stream, 0)?;
        }
        let mut in_rounds = |task: Task| {
            let direct = executor.direct.as_mut().filter(|_| !is_captured);
            TaskInRounds {
                direct: direct.and_then(|direct| direct.call(&task, fits_a_queue(&task))),
                next: next_round(&task, Position::default()),
                task,
                next_gates: SmallVec::new(),
                gates_to_write: is_host_polled.then(Gates::new),
            }
        };
        Ok(Self {
            ordering_queues: tasks
                .into_iter()
                .map(|tasks| tasks.into_iter().map(&mut in_rounds).collect())
                .collect(),
            settings: RoundSettings {
                kernel,
                stream,
                is_captured,
                is_host_polled,
            },
            is_sequential: is_simple && uses_memory_gates && !is_host_polled,
        })
    }

    pub fn is_done(&self) -> bool {
        self.ordering_queues.is_empty()
    }

    /// Tries one round of each ordering queue, or of the first if they run sequentially, and says whether anything
    /// was enqueued. If the caller has been held back `since` some time, this reports each obstacle to the watchdog
    /// as a stall.
    pub fn advance(&mut self, executor: &mut Executor, since: Option<Instant>) -> Result<bool> {
        let active = if self.is_sequential {
            1
        } else {
            self.ordering_queues.len()
        };
        let defers_collectives = self.settings.is_captured && active > 1;
        let mut has_advanced = false;
        for tasks in self.ordering_queues.iter_mut().take(active) {
            while let Some(current) = tasks.front_mut() {
                if defers_collectives
                    && current.task.job.ordering_queue == OrderingQueue::Collective
                {
                    break;
                }
                match current.poll(executor, &self.settings)? {
                    Poll::Done => drop(tasks.pop_front()),
                    Poll::Advanced => {
                        has_advanced = true;
                        break;
                    }
                    Poll::Held(obstacle) => {
                        since.map_or(Ok(()), |since| {
                            current.report(executor, &self.settings, obstacle, since)
                        })?;
                        break;
                    }
                }
            }
            has_advanced |= tasks.is_empty();
        }
        self.ordering_queues.retain(|tasks| !tasks.is_empty());
        if has_advanced && !self.settings.is_captured {
            executor.flush(&self.settings.stream)?;
        }
        Ok(has_advanced)
    }
}

/// Whether it is a send or a receive that an empty queue can hold whole.
fn fits_a_queue(task: &Task) -> bool {
    task.job.ordering_queue != OrderingQueue::Collective && task.tiles_per_stripe(0) <= SLOTS
}

#[derive(Clone, Copy, Default)]
struct Position {
    turn: usize,
    step: usize,
}

/// The first round at or after `from`, in the order in which the kernel would run them all.
fn next_round(task: &Task, from: Position) -> Option<Position> {
    let steps = &task.steps.steps;
    let turns = |step: &KernelStep| {
        let tiles = step
            .chunks
            .iter()
            .map(|&chunk| task.tiles_per_stripe(chunk))
            .max();
        step.lag..step.lag + tiles.unwrap_or(0)
    };
    let find = |turn: usize, first: usize| {
        let step = (first..steps.len()).find(|&step| turns(&steps[step]).contains(&turn))?;
        Some(Position { turn, step })
    };
    find(from.turn, from.step).or_else(|| {
        let end = steps.iter().map(|step| turns(step).end).max()?;
        (from.turn + 1..end).find_map(|turn| find(turn, 0))
    })
}

/// A task whose rounds are being enqueued.
struct TaskInRounds {
    task: Task,
    /// Its attempt at direct access, until that is declined.
    direct: Option<DirectCall>,
    next: Option<Position>,
    /// The gate that it uses next on each route that it has used.
    next_gates: SmallVec<[Gate; 2]>,
    /// If the host polls: the gates to write once the stream has passed the latest round.
    gates_to_write: Option<Gates>,
}

impl TaskInRounds {
    fn route(&self, peer: usize, direction: Direction) -> Route {
        Route {
            peer,
            direction,
            channel: self.task.channel(),
        }
    }

    fn poll(&mut self, executor: &mut Executor, settings: &RoundSettings) -> Result<Poll> {
        if let Some(poll) = self.poll_direct(executor, settings)? {
            return Ok(poll);
        }
        let resources = executor.launcher.resources.clone();
        if let Some(gates_to_write) = &self.gates_to_write {
            if !executor.events.round.is_reached()? {
                return Ok(Poll::Held(Obstacle::Stream));
            }
            for &gate in gates_to_write {
                if let LinkGates::Memory(gates) = settings.gates(&resources.links, gate) {
                    gates.word(gate).store(gate.after(), Release);
                }
            }
            self.gates_to_write = None;
            return Ok(Poll::Advanced);
        }
        let Some(position) = self.next else {
            return Ok(Poll::Done);
        };
        if !self.task.steps.uses_queues {
            let mut program = Program::new();
            self.task.add_to(&mut program);
            // SAFETY: the promise of the caller of `Rounds::new`.
            unsafe {
                executor.launcher.launch(
                    settings.kernel,
                    program,
                    &settings.stream,
                    settings.is_captured,
                )
            }?;
            return Ok(Poll::Done);
        }
        let gates = self.gates(&self.task.steps.steps[position.step]);
        if let Some(&gate) = gates
            .iter()
            .find(|&&gate| settings.is_held_by(&resources.links, gate))
        {
            return Ok(Poll::Held(Obstacle::Gate(gate)));
        }
        self.next = next_round(
            &self.task,
            Position {
                step: position.step + 1,
                ..position
            },
        );
        for gate in &gates {
            self.next_gates.retain(|known| known.route != gate.route);
            self.next_gates.push(Gate {
                index: (gate.index + 1) % SLOTS,
                ..*gate
            });
        }
        self.enqueue(executor, &resources.links, settings, position, gates)?;
        Ok(Poll::Advanced)
    }

    /// `None` if the task is to go through the queues.
    fn poll_direct(
        &mut self,
        executor: &mut Executor,
        settings: &RoundSettings,
    ) -> Result<Option<Poll>> {
        // A send uses either the queue or direct access, and its receive must follow. Check for a direct offer
        // before the queue, so that an earlier queued message is never overtaken.
        if let OrderingQueue::Receive(peer) = self.task.job.ordering_queue
            && let Some(is_offered) = self.direct.as_ref().and_then(DirectCall::is_awaited)
        {
            let gate = Gate {
                route: self.route(peer, Direction::In),
                index: 0,
            };
            if !settings.is_held_by(&executor.launcher.resources.links, gate) {
                self.direct = None;
            } else if !is_offered {
                return Ok(Some(Poll::Held(Obstacle::Gate(gate))));
            }
        }
        let (Some(call), Some(direct)) = (&mut self.direct, &mut executor.direct) else {
            return Ok(None);
        };
        // SAFETY: the promise of the caller of `Rounds::new`, and the call was made for this task.
        let progress = unsafe {
            call.poll(
                direct,
                &mut executor.launcher,
                &self.task,
                settings.kernel,
                &settings.stream,
            )
        }?;
        Ok(match progress {
            Progress::Advanced => Some(Poll::Advanced),
            Progress::Awaits(rank) => Some(Poll::Held(Obstacle::Rank(rank))),
            Progress::Done => Some(Poll::Done),
            Progress::Declined => {
                self.direct = None;
                None
            }
        })
    }

    fn gates(&self, step: &KernelStep) -> Gates {
        let sources = step.sources.iter().map(|operand| (operand, Direction::In));
        let sinks = step.sinks.iter().map(|operand| (operand, Direction::Out));
        let routes = sources
            .chain(sinks)
            .filter_map(|(operand, direction)| Some(self.route(operand.peer()?, direction)));
        let gate = |route| {
            self.next_gates
                .iter()
                .copied()
                .find(|gate| gate.route == route)
                .unwrap_or(Gate { route, index: 0 })
        };
        routes.map(gate).collect()
    }

    /// Enqueues the waits, the launch and the writes of one round.
    fn enqueue(
        &mut self,
        executor: &mut Executor,
        links: &Links,
        settings: &RoundSettings,
        position: Position,
        gates: Gates,
    ) -> Result<()> {
        let stream = &settings.stream;
        let mut in_memory = Gates::new();
        let mut addresses = SmallVec::<[_; 2 * MAX_FAN]>::new();
        for &gate in &gates {
            match settings.gates(links, gate) {
                LinkGates::Events(events) => events.enter(gate, stream)?,
                LinkGates::Memory(memory) => {
                    in_memory.push(gate);
                    addresses.extend(
                        memory
                            .address(gate)
                            .filter(|_| !settings.is_host_polled)
                            .map(|address| (gate, address)),
                    );
                }
            }
        }
        let mut writes = MemoryOperations::default();
        if !addresses.is_empty() {
            let note = RoundNote {
                wait: self.wait(),
                gates: in_memory.to_vec(),
            };
            let id = executor.watchdog.note_round(note, settings.is_captured);
            let round_word = executor.launcher.resources.control.round_address();
            let mut waits = MemoryOperations::default();
            waits.write(round_word, id.waiting());
            for &(gate, address) in &addresses {
                waits.wait(address, gate.before());
                writes.write(address, gate.after());
            }
            waits.write(round_word, id.passed());
            // SAFETY: the gates and the control block are resources, which outlive the rank's work and graphs.
            unsafe { waits.enqueue(stream) }?;
        }

        let mut program = Program::new();
        let step = Steps::new([self.task.steps.steps[position.step].clone()]);
        self.task.add_part_to(
            &mut program,
            &step,
            Some(position.turn),
            self.next.is_none(),
        );
        // SAFETY: the promise of the caller of `Rounds::new`. The rounds together are the task's steps, in order.
        unsafe {
            executor
                .launcher
                .launch(settings.kernel, program, stream, settings.is_captured)
        }?;
        // SAFETY: as for the waits.
        unsafe { writes.enqueue(stream) }?;
        for &gate in &gates {
            if let LinkGates::Events(events) = settings.gates(links, gate) {
                events.leave(gate, stream)?;
            }
        }
        if settings.is_host_polled && !in_memory.is_empty() {
            executor.events.round.record(stream, 0)?;
            self.gates_to_write = Some(in_memory);
        }
        Ok(())
    }

    fn wait(&self) -> Wait {
        let is_numbered =
            self.task.job.ordering_queue == OrderingQueue::Collective && !self.task.is_captured;
        Wait {
            call: self.task.job.call,
            collective: is_numbered.then_some(self.task.job.number.sequence),
        }
    }

    /// Reports the task's stall to the watchdog, which returns an error after a failure or a timeout.
    #[cold]
    fn report(
        &self,
        executor: &Executor,
        settings: &RoundSettings,
        obstacle: Obstacle,
        since: Instant,
    ) -> Result<()> {
        let watchdog = &executor.watchdog;
        watchdog.check()?;
        let links = &executor.launcher.resources.links;
        match obstacle {
            Obstacle::Gate(gate) => watchdog.stalled(self.wait(), gate.route, since, || {
                settings.is_held_by(links, gate)
            }),
            Obstacle::Rank(rank) => {
                let is_still_awaited =
                    || self.direct.as_ref().and_then(DirectCall::awaited_rank) == Some(rank);
                watchdog.stalled(
                    self.wait(),
                    self.route(rank, Direction::In),
                    since,
                    is_still_awaited,
                )
            }
            Obstacle::Stream => Ok(()),
        }
    }
}
