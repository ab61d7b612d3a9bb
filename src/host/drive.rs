//! The host executor's loop: polls a set of runs until all are done, and sleeps when none can move.
//!
//! A blocking call, a group, and one thread that drives several ranks differ only in the set.

use std::time::{Duration, Instant};

use super::executor::Executor;
use super::run::{Run, Stop};
use crate::control::Stall;
use crate::os::{self, Handle, Interest};
use crate::plan::job::Job;
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

/// The longest sleep. Between sleeps the thread reports its wait, so that timeouts and stalls are noticed.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// The runs of one communicator, and the executor that they use.
pub(crate) struct Batch<'t> {
    executor: &'t mut Executor,
    /// The runs that are still to do, in order.
    runs: &'t mut [Run],
    /// The last job to finish. Stall reports name it while its messages wait in a backlog.
    last: Option<&'t Job>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Done,
    /// The batch's world has failed, and stores the error.
    Failed,
}

/// Runs all batches to their ends, and returns the first error among them.
#[inline(always)]
pub(crate) fn drive(batches: &mut [Batch]) -> Result<()> {
    let ranks_per_core = batches
        .iter()
        .map(|batch| batch.executor.ranks_per_core)
        .max();
    let mut backoff = Backoff::new(ranks_per_core.unwrap_or(1));
    let mut idle = None;
    loop {
        let progressed = poll(batches);
        if batches.iter().all(|batch| batch.state != State::Running) {
            let failed = batches.iter().find(|batch| batch.state == State::Failed);
            return failed.map_or(Ok(()), |batch| Err(batch.failure()));
        }
        if progressed {
            backoff.reset();
            idle = None;
            continue;
        }
        backoff.set_long_messages(batches.iter().any(Batch::has_long_messages));
        if !backoff.wait(|core| batches.iter_mut().any(|it| it.peer_needs_core(core)))
            && sleep(batches, &mut idle)
        {
            backoff.reset();
        }
    }
}

/// Polls every unfinished batch once, and says whether any step ran.
#[inline(always)]
fn poll(batches: &mut [Batch]) -> bool {
    let mut progressed = false;
    for batch in batches
        .iter_mut()
        .filter(|batch| batch.state == State::Running)
    {
        batch.state = batch.poll(&mut progressed);
    }
    progressed
}

/// A time during which nothing has moved, not even part of a message.
struct Idle {
    since: Instant,
    /// The links' counts of bytes, added up, when it began.
    traffic: u64,
}

/// Sleeps until a message or room in a queue may have come. It polls once more just before it sleeps, and
/// returns true without sleeping if that poll ran a step.
#[cold]
fn sleep(batches: &mut [Batch], idle: &mut Option<Idle>) -> bool {
    let all_traffic = |batches: &[Batch]| {
        batches
            .iter()
            .map(|batch| batch.executor.links.traffic())
            .sum()
    };
    let all_waits = |batches: &mut [Batch]| Vec::from_iter(batches.iter_mut().map(Batch::waits));
    let traffic = all_traffic(batches);
    idle.take_if(|idle| idle.traffic != traffic);
    let since = idle
        .get_or_insert_with(|| Idle {
            since: Instant::now(),
            traffic,
        })
        .since;

    let waits = all_waits(batches);
    let mut interests = Vec::new();
    for (batch, waits) in batches.iter_mut().zip(&waits) {
        if batch.state == State::Running
            && let Err(error) = batch.park(waits, since, &mut interests)
        {
            batch.fail(error);
        }
    }
    // A peer may have sent or released a message before it could see that this rank sleeps, so poll once more. If
    // that moves any byte, do not sleep: the next byte may come on another socket than the one in `interests`.
    let progressed = poll(batches);
    if progressed {
        *idle = None;
    } else if all_waits(batches) == waits && all_traffic(batches) == traffic {
        os::wait(&interests, LONGEST_SLEEP);
    }
    for (batch, waits) in batches.iter_mut().zip(&waits) {
        for wait in waits {
            if let Some(link) = batch.executor.links.get(wait.peer) {
                link.unpark();
            }
        }
    }
    progressed
}

/// A link that holds a batch up.
#[derive(PartialEq)]
struct Wait {
    peer: usize,
    /// `None` while the link is still being made.
    interest: Option<Interest>,
}

impl<'t> Batch<'t> {
    #[inline]
    pub fn new(executor: &'t mut Executor, runs: &'t mut [Run]) -> Self {
        Self {
            executor,
            runs,
            last: None,
            state: State::Running,
        }
    }

    /// Polls the runs in order. The batch is done when every run is done and no backlog holds a message.
    #[inline(always)]
    fn poll(&mut self, progressed: &mut bool) -> State {
        while let Some(run) = self.runs.first_mut() {
            match run.poll(self.executor, progressed) {
                Ok(()) => self.last = self.runs.split_off_first_mut().map(|run| &run.job),
                Err(Stop::At(_)) => break,
                Err(Stop::Failed) => return State::Failed,
            }
        }
        let Executor { world, links, .. } = &mut *self.executor;
        if !links.unflushed().is_empty()
            && let Err((peer, error)) = links.flush()
        {
            world.broken(peer, error);
            return State::Failed;
        }
        if self.runs.is_empty() && links.unflushed().is_empty() {
            State::Done
        } else {
            State::Running
        }
    }

    #[inline]
    fn has_long_messages(&self) -> bool {
        self.runs.first().is_some_and(Run::has_long_messages)
    }

    /// Whether a rank that the batch waits for may in turn be waiting for this thread's core.
    #[inline]
    fn peer_needs_core(&mut self, core: Option<u32>) -> bool {
        match (core, self.runs.first()) {
            (Some(core), Some(run)) => run.peer_needs_core(self.executor, core),
            _ => self.executor.is_oversubscribed(),
        }
    }

    /// The error that ended the batch. `World::fail` keeps only its first error, and returns that one.
    #[cold]
    fn failure(&self) -> Error {
        let world = &self.executor.world;
        world.fail(Error::Aborted { rank: world.rank() })
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.executor.world.fail(error);
        self.state = State::Failed;
    }

    fn waits(&mut self) -> Vec<Wait> {
        if self.state != State::Running {
            return Vec::new();
        }
        let links = &mut self.executor.links;
        let obstacle = self.runs.first().map(|run| Wait {
            peer: run.obstacle.peer,
            interest: links.get(run.obstacle.peer).map(|_| run.obstacle.interest),
        });
        let backlog = |&peer: &usize| Wait {
            peer,
            interest: Some(Interest::Write),
        };
        obstacle
            .into_iter()
            .chain(links.unflushed().iter().map(backlog))
            .collect()
    }

    /// Reports each wait to the world, which may end it with an error, and adds what to sleep on to `interests`.
    fn park(
        &mut self,
        waits: &[Wait],
        since: Instant,
        interests: &mut Vec<(Handle, Interest)>,
    ) -> Result<()> {
        if since.elapsed() >= LONGEST_SLEEP {
            self.executor.check_interrupt();
        }
        let Executor {
            world,
            waker,
            links,
            ..
        } = &mut *self.executor;
        waker.clear();
        world.check()?;
        interests.push((waker.handle(), Interest::Read));
        let Some(job) = self.runs.first().map(|run| &run.job).or(self.last) else {
            return Ok(());
        };
        for &Wait { peer, interest } in waits {
            world.stalled(&Stall {
                peer,
                collective: Some(job.number.sequence),
                call: job.call,
                since,
            })?;
            if let Some((link, interest)) = links.get(peer).zip(interest) {
                interests.push(
                    link.park(interest)
                        .map_err(|error| world.broken(peer, error))?,
                );
            }
        }
        Ok(())
    }
}

impl Drop for Batch<'_> {
    /// Only a panic, in a custom reducer, leaves a batch unfinished. Its peers must not wait for the rest.
    #[inline]
    fn drop(&mut self) {
        if self.state == State::Running {
            self.fail(Error::Lost {
                rank: self.executor.world.rank(),
                cause: "it panicked during a call".into(),
            });
        }
    }
}
