//! A job on its way into a stream: each step becomes waits, a kernel or a copy, and writes.

use std::sync::atomic::Ordering::{Acquire, Release};

use smallvec::SmallVec;

use super::direct_access::{DirectCall, Progress};
use super::executor::Executor;
use super::launch::{Arguments, LAUNCH_BYTES, Operand, Sink};
use super::pass::{Operands, Pass, Sinks};
use crate::cuda::driver::api::call;
use crate::cuda::driver::device::Function;
use crate::cuda::driver::stream::Stream;
use crate::cuda::transport::queue::{Direction, FULL, Slot};
use crate::cuda::watchdog::{CAPTURED_NUMBER, Note};
use crate::plan::job::{Job, OrderingQueue, Tile, Tiling};
use crate::plan::{Cursor, Place, QUEUE_DEPTH, Step};
use crate::transport::Header;
use crate::types::error::Result;

/// From this size on, bytes that only move to another GPU or to the host go by a copy engine.
const COPY_ENGINE_BYTES: usize = 32 << 10;

pub(crate) struct Run {
    job: Job,
    /// Tells it from the executor's other jobs.
    id: u64,
    fold: Function,
    words: [u64; 2],
    tiling: Tiling,
    cursor: Cursor,
    /// Its try at doing without slots, until that is declined.
    visit: Option<DirectCall>,
}

/// Where and how a batch's steps are enqueued.
pub(crate) struct Target {
    pub stream: Stream,
    pub is_captured: bool,
    /// If set, a step is enqueued only once its flags are seen to be ready. They can be believed when the
    /// stream has ended the step with this ticket.
    pub host_polled_from: Option<u64>,
    /// Whether nothing else is enqueued between a run's steps, so that one's writes can share a batch
    /// with the next one's waits.
    pub is_undisturbed: bool,
}

/// The outcome of a try at a run's next step.
pub(crate) enum Poll {
    Enqueued,
    Done,
    /// The peer has yet to do its part for this slot.
    Peer(Slot),
    /// This rank has yet to do its part at the table.
    Absent(usize),
    /// This rank's own stream has to catch up first.
    Stream,
}

impl Run {
    /// # Safety
    /// Until the stream has passed the job, its addresses are memory that the GPU can use and that holds
    /// what its layout says; the output is used by nothing else, and the two overlap only as the
    /// collective's form in place has it. The job's plan is one that the checker accepts.
    pub unsafe fn new(executor: &mut Executor, mut job: Job, is_captured: bool) -> Result<Self> {
        if job.plan.steps().iter().any(|step| step.chunks().len() > 1)
            || job.plan.chunks_per_message() > 1
        {
            job.plan = job.plan.one_chunk_per_message().into();
        }
        let is_local = job.ordering_queue == OrderingQueue::Local
            || executor.watchdog.world.size() == 1 && job.plan.scratch_tiles() == 0;
        let tiling = job.tiling(if is_local {
            LAUNCH_BYTES
        } else {
            executor.slot_bytes
        });
        job.sequence = if is_captured {
            CAPTURED_NUMBER
        } else {
            executor.number(&job)
        };
        executor.jobs += 1;
        let (id, fold, words) = (executor.jobs, executor.provide(&job)?, job.call.to_words());
        let visit = if is_captured {
            None
        } else {
            executor.visit(&job, tiling)
        };
        Ok(Self {
            job,
            id,
            fold,
            words,
            tiling,
            cursor: Cursor::default(),
            visit,
        })
    }

    pub fn ordering_queue(&self) -> OrderingQueue {
        self.job.ordering_queue
    }

    /// Whether an empty queue can hold all that it sends or receives.
    pub fn fits_a_queue(&self) -> bool {
        self.job.ordering_queue != OrderingQueue::Collective && self.tiling.tiles <= QUEUE_DEPTH
    }

    /// A note for the watchdog that this job waits for `slots`.
    pub fn note(&self, slots: SmallVec<[Slot; 16]>) -> Note {
        let is_counted = self.job.ordering_queue == OrderingQueue::Collective
            && self.job.sequence != CAPTURED_NUMBER;
        Note {
            call: self.job.call,
            collective: is_counted.then_some(self.job.sequence),
            slots,
        }
    }

    /// A rank that it waits for at the table.
    pub fn absentee(&self) -> Option<usize> {
        self.visit.as_ref()?.absentee()
    }

    /// Enqueues the next step, if it may be. The executor's context is current.
    pub fn poll(&mut self, executor: &mut Executor, target: &Target) -> Result<Poll> {
        // A receive goes where its send has gone. A message in the slots is older than a post that was
        // there first, so the table is looked at first.
        if let OrderingQueue::Receive(peer) = self.job.ordering_queue
            && let Some(is_expected) = self.visit.as_ref().and_then(DirectCall::is_expected)
        {
            let slot = Slot {
                peer: peer as u16,
                direction: Direction::In,
                channel: 1,
                index: 0,
            };
            if executor
                .watchdog
                .links
                .of(slot)
                .promise(slot)
                .is_some_and(|it| it.flag.load(Acquire) & FULL != 0)
            {
                self.visit = None;
            } else if !is_expected {
                return Ok(Poll::Peer(slot));
            }
        }
        if let Some(visit) = &mut self.visit {
            // SAFETY: the promise of `new`'s caller, and `new` found both for this job.
            match unsafe { visit.poll(executor, (&self.job, self.fold), &target.stream) }? {
                Progress::Advanced => return Ok(Poll::Enqueued),
                Progress::Absent(rank) => return Ok(Poll::Absent(rank)),
                Progress::Done => return Ok(Poll::Done),
                Progress::Declined => self.visit = None,
            }
        }
        while let Some((step, index)) = self.cursor.current(&self.job.plan, self.tiling.tiles) {
            let Some(tile) = self.job.tile(self.tiling, step.chunks()[0], index) else {
                self.cursor.advance();
                continue;
            };
            let turn = Turn {
                run: self,
                step,
                index,
                tile,
                slots: self.slots(executor, step),
                target,
            };
            if let Some(obstacle) = turn
                .slots
                .iter()
                .find_map(|&slot| obstacle(executor, target, slot))
            {
                return executor.flush(&target.stream).map(|()| obstacle);
            }
            turn.enqueue(executor)?;
            self.cursor.advance();
            return Ok(Poll::Enqueued);
        }
        executor.flush(&target.stream)?;
        if target.is_captured
            && self.job.ordering_queue != OrderingQueue::Local
            && executor.watchdog.world.size() > 1
        {
            // SAFETY: the executor keeps its counters for as long as its graphs may run.
            unsafe {
                executor
                    .launcher
                    .count_replay(&target.stream, executor.replays(self.job.ordering_queue))
            }?;
        }
        Ok(Poll::Done)
    }

    /// The slots that a step uses: those of its sources, and then those of its sinks.
    fn slots(&self, executor: &mut Executor, step: &Step) -> SmallVec<[Slot; 16]> {
        let sources = step
            .sources
            .iter()
            .map(|source| (source.place, Direction::In));
        let places = sources.chain(step.sinks.iter().map(|&sink| (sink, Direction::Out)));
        let channel = u8::from(self.job.ordering_queue != OrderingQueue::Collective);
        let slot = |(place, direction)| {
            let Place::Peer(peer) = place else {
                return None;
            };
            let first = Slot {
                peer: peer as u16,
                direction,
                channel,
                index: 0,
            };
            let queue = executor.queue(first);
            Some(if queue.job == self.id {
                Slot {
                    index: queue.next,
                    ..first
                }
            } else {
                first
            })
        };
        places.filter_map(slot).collect()
    }
}

/// What keeps a wait for `slot` from being enqueued now.
pub(crate) fn obstacle(executor: &mut Executor, target: &Target, slot: Slot) -> Option<Poll> {
    let last_use = executor.queue(slot).tickets[usize::from(slot.index)];
    let link = executor.watchdog.links.of(slot);
    let promise = link.promise(slot).filter(|_| !target.is_captured);
    if promise.is_some_and(|promise| promise.flag.load(Acquire) & slot.wanted() == 0) {
        return Some(Poll::Peer(slot));
    }
    if !executor
        .watchdog
        .has_ended(target.host_polled_from?.max(last_use))
    {
        return Some(Poll::Stream);
    }
    (!link.is_ready(slot)).then_some(Poll::Peer(slot))
}

/// One step on one tile.
struct Turn<'t> {
    run: &'t Run,
    step: &'t Step,
    index: usize,
    tile: Tile,
    slots: SmallVec<[Slot; 16]>,
    target: &'t Target,
}

impl Turn<'_> {
    fn enqueue(self, executor: &mut Executor) -> Result<()> {
        let Target {
            stream,
            is_captured,
            ..
        } = self.target;
        // A promise may only be made of writes that have been enqueued.
        let is_promised = !is_captured
            && self
                .slots
                .iter()
                .any(|&slot| executor.watchdog.links.of(slot).promises.is_some());
        if self.slots.is_empty() || is_promised {
            executor.flush(stream)?;
        }
        if self.slots.is_empty() {
            return self.work(executor);
        }
        let ticket = executor
            .watchdog
            .issue(Some(self.run.note(self.slots.clone())), *is_captured);
        for &slot in &self.slots {
            let queue = executor.queue(slot);
            (queue.job, queue.next) = (self.run.id, (slot.index + 1) % QUEUE_DEPTH as u8);
            if !is_captured {
                queue.tickets[usize::from(slot.index)] = ticket.number;
            }
        }
        let mut signals = std::mem::take(&mut executor.signals);
        let (watchdog, links) = (&executor.watchdog, &executor.watchdog.links);
        let promises = || {
            self.slots
                .iter()
                .filter(|_| !is_captured)
                .filter_map(|&slot| Some((slot, links.of(slot).promise(slot)?)))
        };
        let events = || promises().filter_map(|(_, promise)| promise.event.as_ref());

        if executor.has_stream_waits {
            events().try_for_each(|event| event.hold(stream, 0))?;
            signals.write(watchdog.position(), ticket.begun());
            self.slots
                .iter()
                .for_each(|&slot| signals.wait(links.of(slot).flag(slot), slot.wanted()));
            // SAFETY: the executor keeps its links and its board until its work is done.
            unsafe { signals.enqueue(stream) }?;
        }
        self.work(executor)?;

        let bytes = self.tile.count * self.run.job.width(self.step.form());
        let flags = self
            .slots
            .iter()
            .map(|&slot| (links.of(slot).flag(slot), slot.left_as(bytes)));
        let writes = flags.chain([(watchdog.position(), ticket.ended())]);
        if executor.has_stream_waits {
            writes.for_each(|(word, value)| signals.write(word, value));
            if is_promised || !self.target.is_undisturbed {
                // SAFETY: as above.
                unsafe { signals.enqueue(stream) }?;
            }
            events().try_for_each(|event| event.record(stream, 0))?;
        } else {
            executor.device.within(|| stream.wait())?;
            writes.for_each(|(word, value)| word.host.store(value, Release));
        }
        promises().for_each(|(slot, promise)| promise.flag.store(slot.left_as(0), Release));
        executor.proxy.iter().for_each(|waker| waker.ring());
        executor.signals = signals;
        executor.has_promised |= !is_captured;
        Ok(())
    }

    /// Enqueues the step's kernels and copies.
    fn work(&self, executor: &Executor) -> Result<()> {
        let (step, tile, job) = (self.step, self.tile, &self.run.job);
        let (links, only_copies) = (
            &executor.watchdog.links,
            job.copies(&step.sources, step.form()),
        );
        let bytes = tile.count * job.width(step.form());
        let mut slots = self.slots.iter().copied();
        // A place's address, its slot if it has one, and whether it is in this GPU's own memory.
        let mut find = |place| match place {
            Place::Input => (tile.input as u64, None, true),
            Place::Output => (tile.output as u64, None, true),
            Place::Scratch => (
                executor.scratch(job.plan.scratch_tile(step.chunks()[0], self.index)),
                None,
                true,
            ),
            Place::Peer(_) => {
                let slot = slots.next().expect("each peer has its slot");
                (
                    links.of(slot).payload(slot),
                    Some(slot),
                    links.of(slot).is_near(slot),
                )
            }
        };

        let mut by_engine = only_copies && bytes >= COPY_ENGINE_BYTES;
        let mut operands = Operands::new();
        for source in &step.sources {
            let ((address, slot, is_near), is_input) =
                (find(source.place), source.place == Place::Input);
            by_engine &= is_near;
            operands.push(Operand {
                address,
                peer: slot.map(|slot| slot.peer),
                is_wide: !is_input && job.is_wide(source.form),
                factor: job.factor().filter(|_| is_input),
            });
        }
        let source = operands[0].address;
        let sinks = Sinks::from_iter(step.sinks.iter().map(|&sink| {
            let (address, slot, is_near) = find(sink);
            let is_skipped = only_copies && address == source || by_engine && !is_near;
            Sink {
                address,
                is_message: slot.is_some(),
                is_skipped,
            }
        }));

        let (stream, fold) = (&self.target.stream, (!only_copies).then_some(self.run.fold));
        let pass = Pass {
            executor,
            job,
            stream,
            fold,
            form: step.form(),
            common: self.arguments(executor),
        };
        // SAFETY: each place is a tile of a buffer that `Run::new`'s caller vouched for, a tile of scratch
        // memory, or a slot that the waits before it make ours.
        unsafe { pass.enqueue(operands, &sinks) }?;
        // If the kernel found a fault, the header that it wrote keeps the peer from using these bytes.
        for sink in sinks
            .iter()
            .filter(|sink| sink.is_skipped && sink.address != source)
        {
            // SAFETY: as above.
            unsafe { call!(cuMemcpyAsync(sink.address, source, bytes, stream.raw())) }?;
        }
        Ok(())
    }

    /// What all of the step's launches have in common.
    fn arguments(&self, executor: &Executor) -> Arguments {
        let job = &self.run.job;
        let header = Header::new(
            (job.sequence, job.history_hash),
            self.step.chunks()[0],
            self.index,
            job.signature(self.run.words, self.tile),
        );
        Arguments {
            signature: header.signature,
            place: header.place,
            number: job.sequence,
            replays: executor.replays(job.ordering_queue),
            board: if self.slots.is_empty() {
                0
            } else {
                executor.watchdog.board()
            },
            count: self.tile.count as u32,
            ..Arguments::default()
        }
    }
}
