//! Running a group of operations, or the groups of several communicators at once.

use super::device::DeviceWork;
use super::{Communicator, Operation};
use crate::control::World;
use crate::host::{self, Run, Task};
use crate::plan::job::{Job, OrderingQueue};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

impl Communicator {
    /// Runs operations so that they progress together: no order of sends and receives within a group can
    /// deadlock, whatever their size. Collectives keep their order, and so do the sends to each peer and
    /// the receives from each. If any operation's arguments are wrong, none runs.
    ///
    /// ```
    /// # use ringfold::{Communicator, Operation};
    /// # let mut comm = Communicator::from_env()?;
    /// let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
    /// let (mine, mut theirs) = ([comm.rank() as u32; 1000], [u32::MAX; 1000]);
    /// comm.group([Operation::send(&mine, next), Operation::receive(&mut theirs, previous)])?;
    /// assert_eq!(theirs[0] as usize, previous);
    /// # Ok::<(), ringfold::Error>(())
    /// ```
    pub fn group<'a>(&mut self, operations: impl IntoIterator<Item = Operation<'a>>) -> Result<()> {
        Self::together([(self, operations)])
    }

    /// Runs a [group](Self::group) on each of several communicators, all progressing together. This is
    /// how one thread drives several ranks.
    ///
    /// Collectives that any of them has [started](Self::start) are waited for first, so they must not need
    /// one of these groups in order to finish.
    pub fn together<'c, 'a, G>(groups: impl IntoIterator<Item = (&'c mut Self, G)>) -> Result<()>
    where
        G: IntoIterator<Item = Operation<'a>>,
    {
        run_groups(
            groups
                .into_iter()
                .map(|(comm, group)| (comm, group.into_iter().collect()))
                .collect(),
            |_| {},
        )
    }
}

pub(crate) fn run_groups(
    groups: Vec<(&mut Communicator, Vec<Operation>)>,
    adjust: impl Fn(&mut Job),
) -> Result<()> {
    let mut bound = Vec::new();
    for (
        Communicator {
            world,
            planner,
            host,
            gpu,
            background,
            ..
        },
        mut operations,
    ) in groups
    {
        world.check()?;
        let mut jobs: Vec<Job> = operations
            .iter_mut()
            .map(|operation| planner.job(operation))
            .collect::<Result<_>>()?;
        join_local_pairs(&mut jobs, world.rank())?;
        jobs.iter_mut().for_each(&adjust);
        // SAFETY: `bound` drops the operations last.
        let on_device = unsafe { gpu.prepare(&jobs, &operations) }?;
        bound.push((&**world, host, on_device, jobs, background, operations));
    }

    let mut diverted = Vec::new();
    for (_, host, _, jobs, background, _) in &mut bound {
        // SAFETY: the jobs are that communicator's, and `bound` outlives the guard.
        diverted.push(unsafe { background.make_way(host, jobs) }?);
    }

    let (mut started, mut enqueued, mut spans) = (Vec::new(), Vec::new(), Vec::new());
    for (world, host, on_device, jobs, ..) in &mut bound {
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
                // SAFETY: as in `run`; `bound` holds the operations, and so their buffers, until the end.
                Memory::Host => runs.push(unsafe { Run::new(host, job) }?),
                // SAFETY: as above. After that, cudarc frees a slice only behind its stream, and the maker
                // of a raw view vouches for it.
                Memory::Device => unsafe { on_device.push(job) }?,
            }
        }
        enqueued.push(on_device);
        runs.sort_by_key(Run::ordering_queue);
        started.push((&mut **host, runs));
    }
    let mut ordering_queues: Vec<(_, Vec<&mut [Run]>)> = started
        .iter_mut()
        .map(|(host, runs)| {
            (
                host,
                runs.chunk_by_mut(|a, b| a.ordering_queue() == b.ordering_queue())
                    .collect(),
            )
        })
        .collect();
    if ordering_queues
        .iter()
        .all(|(_, ordering_queues)| ordering_queues.is_empty())
    {
        DeviceWork::submit(&mut enqueued, || {
            ordering_queues
                .iter_mut()
                .for_each(|(host, _)| host.heed_interrupt())
        })?;
    } else {
        let tasks = ordering_queues
            .iter_mut()
            .map(|(host, ordering_queues)| Task::new(host, ordering_queues));
        DeviceWork::submit_beside(&mut enqueued, || host::drive(&mut Vec::from_iter(tasks)))?;
    }
    started
        .iter_mut()
        .zip(diverted)
        .try_for_each(|((host, _), diverted)| diverted.map_or(Ok(()), |it| it.wait(host)))
}

/// Gives a collective its place among the communicator's collectives.
#[inline]
pub(crate) fn number(world: &World, job: &mut Job) {
    if job.ordering_queue == OrderingQueue::Collective {
        (job.sequence, job.history_hash) = world.begin(job.call);
    }
}

/// Makes each send to this rank itself a copy to the output of its receive, which has nothing left to do.
#[inline]
pub(crate) fn join_local_pairs(jobs: &mut [Job], rank: usize) -> Result<()> {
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
        let (sent, received) = (send.call, receive.call);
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
        (send.ordering_queue, send.output) = (OrderingQueue::Local, receive.output);
    }
    Ok(())
}
