//! Running a group of operations, or the groups of several communicators at once.

use std::sync::Arc;

use smallvec::SmallVec;

use super::buffers::View;
use super::gpu::DeviceWork;
use super::messages::{BorrowGuard, Engine, Started, Transfer};
use super::operation::{Operation, Partner};
use super::rank::{Runtime, Wrapper};
use super::transfers;
use super::worker::Worker;
use crate::control::World;
use crate::host::{self, Batch, Executor, Run};
use crate::plan::job::{Job, OrderingQueue};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

pub(crate) fn run_groups<T: Wrapper>(
    mut groups: Vec<(&mut Runtime<T>, Vec<Operation>)>,
    adjust: impl Fn(&mut Job),
) -> Result<()> {
    let mut checked = Vec::with_capacity(groups.len());
    for (runtime, operations) in &mut groups {
        let world = Arc::clone(&runtime.world);
        let group = CheckedGroup::new(runtime, operations, &adjust);
        checked.push(group.map_err(|error| world.refused(error))?);
    }

    // Messages go first, and their engine's thread serves them if the jobs take long.
    let mut messages = SmallVec::<[Started; 1]>::new();
    let mut outcome = Ok(());
    for group in checked.iter().filter(|group| !group.transfers.is_empty()) {
        // SAFETY: `groups` borrows the buffers until the loop below has ended each, or a guard has ended its
        // communicator. `transfers::of` has checked the ranks.
        match unsafe { group.engine.start(&group.transfers) } {
            Ok(started) => messages.push(started),
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    let engines = SmallVec::<[_; 1]>::from_iter(messages.iter().map(|it| &**it.engine()));
    let guards = SmallVec::<[_; 1]>::from_iter(engines.iter().copied().map(BorrowGuard));
    if outcome.is_ok() && checked.iter().any(|group| !group.jobs.is_empty()) {
        outcome = run_jobs(&mut checked);
    }
    let others = if engines.len() > 1 { &engines[..] } else { &[] };
    for started in &messages {
        if outcome.is_err() {
            started.cancel_unfinished_receives();
        }
        outcome = outcome.and(started.block(others));
    }
    guards.into_iter().for_each(BorrowGuard::disarm);
    outcome
}

/// One communicator's group, once it has been checked.
struct CheckedGroup<'c, T> {
    world: &'c World,
    host: &'c mut Executor,
    worker: Option<&'c mut Worker<T>>,
    engine: &'c Arc<Engine>,
    /// Its sends and receives of host buffers.
    transfers: SmallVec<[Transfer; 4]>,
    /// Its other operations.
    jobs: Vec<Job>,
    on_device: DeviceWork<'c>,
}

impl<'c, T: Wrapper> CheckedGroup<'c, T> {
    fn new(
        runtime: &'c mut Runtime<T>,
        operations: &'c mut [Operation],
        adjust: impl Fn(&mut Job),
    ) -> Result<Self> {
        // The engine makes its own check, since it still hands out the messages of ranks that have left.
        if operations.is_empty() || !operations.iter().all(Operation::is_message) {
            runtime.world.check()?;
        }
        operations.sort_by_key(Operation::is_message);
        let planned = operations.partition_point(|operation| !operation.is_message());
        let (planned, messages) = operations.split_at(planned);
        check_apart(planned, messages)?;
        let transfers = messages.iter().map(|it| transfers::of(it, &runtime.world));
        let transfers = transfers.collect::<Result<_>>()?;
        let jobs = planned
            .iter()
            .map(|operation| runtime.planner.job(operation));
        let mut jobs = jobs.collect::<Result<Vec<_>>>()?;
        join_local_pairs(&mut jobs, runtime.world.rank())?;
        jobs.iter_mut().for_each(adjust);
        Ok(Self {
            // SAFETY: the group borrows the operations.
            on_device: unsafe { runtime.gpu.prepare(&jobs, planned) }?,
            world: &runtime.world,
            host: &mut runtime.host,
            worker: runtime.worker.as_mut(),
            engine: &runtime.engine,
            transfers,
            jobs,
        })
    }
}

/// Messages run beside a group's collectives, so neither may write what the other uses.
fn check_apart(planned: &[Operation], messages: &[Operation]) -> Result<()> {
    for message in messages {
        let is_receive = !matches!(message.partner, Partner::To(_));
        let Some(view) = message.buffers.input().or(message.buffers.output.as_ref()) else {
            continue;
        };
        let overlaps = |views: &[View]| {
            views
                .iter()
                .any(|it| it.memory == view.memory && it.overlaps(view))
        };
        let conflicts = |operation: &&Operation| {
            let [inputs, outputs] = operation.buffers.sides();
            overlaps(outputs) || is_receive && overlaps(inputs)
        };
        if let Some(operation) = planned.iter().filter(|_| view.is_raw).find(conflicts) {
            return Err(Error::Invalid(format!(
                "in one group, the buffer {:#x?} of a send or receive overlaps a buffer of {}, and one of them \
                 writes it",
                view.bytes(),
                operation.collective
            )));
        }
    }
    Ok(())
}

/// Runs the groups' jobs on the host, and enqueues those on a GPU.
fn run_jobs<T: Wrapper>(checked: &mut [CheckedGroup<T>]) -> Result<()> {
    for group in checked.iter_mut() {
        let is_collective = |job: &Job| job.ordering_queue == OrderingQueue::Collective;
        if let Some(worker) = &mut group.worker
            && group.jobs.iter().any(is_collective)
        {
            worker.finish(group.host)?;
        }
    }

    let mut started = Vec::new();
    let mut enqueued = Vec::new();
    let mut spans = Vec::new();
    for CheckedGroup {
        world,
        host,
        on_device,
        jobs,
        ..
    } in checked
    {
        let mut runs = Vec::new();
        for mut job in jobs
            .drain(..)
            .filter(|job| job.ordering_queue != OrderingQueue::Receive(world.rank()))
        {
            if job.call.memory == Memory::Host || !on_device.is_captured() {
                number(world, &mut job);
            }
            if job.call.memory == Memory::Device {
                spans.extend(world.trace(&job));
            }
            match job.call.memory {
                // SAFETY: the group borrows the operations, and so their buffers, until the runs have ended. The
                // planner has checked their lengths and overlap, and hands out only plans that the checker accepts.
                Memory::Host => runs.push(unsafe { Run::new(host, job) }?),
                // SAFETY: as above. After that, cudarc frees a slice only behind its stream, and the maker
                // of a raw view keeps its memory alive until the stream has passed the call.
                Memory::Device => unsafe { on_device.push(job) }?,
            }
        }
        enqueued.push(on_device);
        started.push((&mut **host, runs));
    }
    if started.iter().all(|(_, runs)| runs.is_empty()) {
        DeviceWork::submit(&mut enqueued, || {
            started
                .iter_mut()
                .for_each(|(host, _)| host.check_interrupt())
        })?;
    } else {
        let batches = started
            .iter_mut()
            .map(|(host, runs)| Batch::new(host, runs));
        DeviceWork::submit_beside(&mut enqueued, || host::drive(&mut Vec::from_iter(batches)))?;
    }
    Ok(())
}

/// Gives a collective its place among the communicator's collectives.
#[inline]
pub(crate) fn number(world: &World, job: &mut Job) {
    if job.ordering_queue == OrderingQueue::Collective {
        job.number = world.begin(job.call);
    }
}

/// Makes each send on a GPU to this rank itself a copy to the output of its receive, which has nothing left to do.
fn join_local_pairs(jobs: &mut [Job], rank: usize) -> Result<()> {
    let is_local = |job: &Job| {
        job.ordering_queue == OrderingQueue::Send(rank)
            || job.ordering_queue == OrderingQueue::Receive(rank)
    };
    if !jobs.iter().any(is_local) {
        return Ok(());
    }
    let local = jobs.iter_mut().filter(|job| is_local(job));
    let (sends, receives): (Vec<_>, Vec<_>) =
        local.partition(|job| job.ordering_queue == OrderingQueue::Send(rank));
    if sends.len() != receives.len() {
        return Err(Error::Invalid(format!(
            "rank {rank} sends to itself {} times and receives from itself {} times; each send needs its receive \
             in the same group",
            sends.len(),
            receives.len()
        )));
    }
    for (send, receive) in sends.into_iter().zip(receives) {
        let sent = send.call;
        let received = receive.call;
        if sent != received {
            return Err(Error::Invalid(format!(
                "rank {rank} sends {sent} to itself, but receives {received}"
            )));
        }
        let bytes = send.tiling(usize::MAX).longest * sent.format.size();
        if (1..bytes).contains(&send.input.abs_diff(receive.output)) {
            return Err(Error::Invalid(format!(
                "rank {rank} sends to itself between buffers that overlap"
            )));
        }
        send.ordering_queue = OrderingQueue::Local;
        send.output = receive.output;
    }
    Ok(())
}
