//! The one loop: polls a set of runs until all are done, and sleeps when none can move.
//!
//! A blocking call, a group and one thread driving several ranks differ only in the set.

use std::time::{Duration, Instant};

use super::links::Links;
use super::run::Stop;
use super::{Executor, Run, channel};
use crate::control::Stall;
use crate::os::{self, Handle, Interest};
use crate::plan::job::{Job, OrderingQueue};
use crate::transport::Link;
use crate::transport::backoff::Backoff;
use crate::types::call::Call;
use crate::types::error::{Error, Result};

/// The longest sleep. Between sleeps the world gets to judge the wait.
pub(crate) const NAP: Duration = Duration::from_millis(100);

/// One communicator's share of the set.
pub(crate) struct Task<'t> {
    executor: &'t mut Executor,
    /// For each ordering queue, the runs that are still to do.
    ordering_queues: &'t mut [&'t mut [Run]],
    /// The last job to finish, to name while its messages wait in a backlog.
    last: Option<&'t Job>,
    /// Says when to stop short of the end.
    enough: Option<&'t dyn Fn(&Task) -> bool>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Done,
    /// Its world has failed, and holds the reason.
    Failed,
}

/// Runs all tasks to their ends, and returns the first error among them.
#[inline(always)]
pub(crate) fn drive(tasks: &mut [Task]) -> Result<()> {
    let mut backoff = Backoff::new(
        tasks
            .iter()
            .map(|task| task.executor.ranks_per_core)
            .max()
            .unwrap_or(1),
    );
    let mut stillness = None;
    loop {
        let progressed = poll(tasks);
        if tasks.iter().all(|task| task.state != State::Running) {
            let failed = tasks.iter().find(|task| task.state == State::Failed);
            return failed.map_or(Ok(()), |task| Err(task.failure()));
        }
        if progressed {
            backoff.reset();
            stillness = None;
            continue;
        }
        backoff.set_long_messages(tasks.iter().any(Task::has_long_messages));
        if !backoff.wait(|| holds_up_a_peer(tasks)) && sleep(tasks, &mut stillness) {
            backoff.reset();
        }
    }
}

/// Polls every unfinished task once, and says whether any step ran.
#[inline(always)]
fn poll(tasks: &mut [Task]) -> bool {
    let mut progressed = false;
    for task in tasks.iter_mut().filter(|task| task.state == State::Running) {
        task.state = task.poll(&mut progressed);
    }
    progressed
}

/// Whether a rank that we wait for may in turn be waiting for our core.
#[inline]
fn holds_up_a_peer(tasks: &mut [Task]) -> bool {
    tasks.iter_mut().any(|task| {
        let (mut runs, oversubscribed) = (
            task.ordering_queues
                .iter_mut()
                .filter_map(|ordering_queue| ordering_queue.first_mut()),
            task.executor.is_oversubscribed(),
        );
        os::current_core().map_or(oversubscribed, |core| {
            runs.any(|run| run.awaits_neighbour(task.executor, core))
        })
    })
}

/// Since when nothing has moved, not even part of a message.
struct Stillness {
    since: Instant,
    traffic: u64,
}

/// Sleeps until some obstacle may have gone. Says whether a step ran instead.
#[cold]
fn sleep(tasks: &mut [Task], stillness: &mut Option<Stillness>) -> bool {
    let all_traffic = |tasks: &[Task]| {
        tasks
            .iter()
            .flat_map(|task| &task.executor.channels)
            .map(Links::traffic)
            .sum()
    };
    let traffic = all_traffic(tasks);
    stillness.take_if(|stillness| stillness.traffic != traffic);
    let since = stillness
        .get_or_insert_with(|| Stillness {
            since: Instant::now(),
            traffic,
        })
        .since;

    let all_waits = |tasks: &mut [Task]| tasks.iter_mut().map(Task::waits).collect::<Vec<_>>();
    let (waits, mut interests) = (all_waits(tasks), Vec::new());
    for (task, waits) in tasks
        .iter_mut()
        .zip(&waits)
        .filter(|(task, _)| task.state == State::Running)
    {
        if let Err(error) = task.park(waits, since, &mut interests) {
            task.fail(error);
        }
    }
    // What a peer did before it could see that we park must be caught by one more look. If that moves any
    // byte, the next may come on another socket.
    let progressed = poll(tasks);
    if progressed {
        *stillness = None;
    } else if all_waits(tasks) == waits && all_traffic(tasks) == traffic {
        os::wait(&interests, NAP);
    }
    for (task, waits) in tasks.iter_mut().zip(&waits) {
        for wait in waits {
            task.executor.channels[wait.channel]
                .get(wait.peer)
                .into_iter()
                .for_each(Link::unpark);
        }
    }
    progressed
}

/// A link that holds a task up, and the call that waits for it.
#[derive(PartialEq)]
struct Wait {
    channel: usize,
    peer: usize,
    /// `None` while the link is still being made.
    interest: Option<Interest>,
    call: Call,
    collective: Option<u64>,
}

impl<'t> Task<'t> {
    /// Each of `ordering_queues` holds the runs of one ordering queue, in order.
    #[inline]
    pub fn new(executor: &'t mut Executor, ordering_queues: &'t mut [&'t mut [Run]]) -> Self {
        Self {
            executor,
            ordering_queues,
            last: None,
            enough: None,
            state: State::Running,
        }
    }

    /// Makes the task end as soon as `enough` holds; its runs can be resumed in another. Whoever makes
    /// that hold from outside rings the executor's waker.
    pub fn until(mut self, enough: &'t dyn Fn(&Task) -> bool) -> Self {
        self.enough = Some(enough);
        self
    }

    /// Given the `names` of its ordering queues, those that are done and have no message in a backlog.
    pub fn delivered(&self, names: &[OrderingQueue]) -> impl Iterator<Item = OrderingQueue> {
        let is_backlogged = |name| match name {
            OrderingQueue::Send(peer) => self.executor.channels[channel(name)]
                .backlogged()
                .contains(&peer),
            _ => false,
        };
        let done = names
            .iter()
            .zip(&*self.ordering_queues)
            .filter(|(_, runs)| runs.is_empty());
        done.map(|(&name, _)| name)
            .filter(move |&name| !is_backlogged(name))
    }

    /// It is done when every run is, and every message is with the kernel or the peer.
    #[inline(always)]
    fn poll(&mut self, progressed: &mut bool) -> State {
        let mut done = true;
        for ordering_queue in self.ordering_queues.iter_mut() {
            while let Some(run) = ordering_queue.first_mut() {
                match run.poll(self.executor, progressed) {
                    Ok(()) => self.last = ordering_queue.split_off_first_mut().map(|run| &run.job),
                    Err(Stop::At(_)) => break,
                    Err(Stop::Failed) => return State::Failed,
                }
            }
            done &= ordering_queue.is_empty();
        }
        let Executor {
            world, channels, ..
        } = &mut *self.executor;
        for links in channels
            .iter_mut()
            .filter(|links| !links.backlogged().is_empty())
        {
            if let Err((peer, error)) = links.flush() {
                world.broken(peer, error);
                return State::Failed;
            }
            done &= links.backlogged().is_empty();
        }
        if done || self.enough.is_some_and(|enough| enough(self)) {
            State::Done
        } else {
            State::Running
        }
    }

    #[inline]
    fn has_long_messages(&self) -> bool {
        let mut runs = self.ordering_queues.iter().filter_map(|runs| runs.first());
        runs.any(Run::has_long_messages)
    }

    /// Why it failed. Failing a world again gives the first reason.
    #[cold]
    fn failure(&self) -> Error {
        self.executor.world.fail(Error::Aborted {
            rank: self.executor.world.rank(),
        })
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        self.executor.world.fail(error);
        self.state = State::Failed;
    }

    fn waits(&mut self) -> Vec<Wait> {
        let mut waits = Vec::new();
        if self.state != State::Running {
            return waits;
        }
        let wait = |job: &Job, channel, peer, interest| {
            let collective =
                (job.ordering_queue == OrderingQueue::Collective).then_some(job.sequence);
            Wait {
                channel,
                peer,
                interest,
                call: job.call,
                collective,
            }
        };
        let mut latest = self.last;
        for run in self
            .ordering_queues
            .iter()
            .filter_map(|ordering_queue| ordering_queue.first())
        {
            let (channel, peer) = (channel(run.ordering_queue()), run.obstacle.peer);
            let made = self.executor.channels[channel].get(peer).is_some();
            waits.push(wait(
                &run.job,
                channel,
                peer,
                made.then_some(run.obstacle.interest),
            ));
            latest = Some(&run.job);
        }
        for (channel, links) in self.executor.channels.iter().enumerate() {
            let backlogs = links.backlogged().iter();
            waits.extend(
                backlogs
                    .filter_map(|&peer| Some(wait(latest?, channel, peer, Some(Interest::Write)))),
            );
        }
        waits
    }

    /// Lets the world judge each wait, and adds what will end it to `interests`.
    fn park(
        &mut self,
        waits: &[Wait],
        since: Instant,
        interests: &mut Vec<(Handle, Interest)>,
    ) -> Result<()> {
        if since.elapsed() >= NAP {
            self.executor.heed_interrupt();
        }
        let Executor {
            world,
            waker,
            channels,
            ..
        } = &mut *self.executor;
        waker.clear();
        world.check()?;
        interests.push((waker.handle(), Interest::Read));
        for &Wait {
            channel,
            peer,
            interest,
            call,
            collective,
        } in waits
        {
            world.stalled(&Stall {
                peer,
                collective,
                call,
                since,
            })?;
            if let Some((link, interest)) = channels[channel].get(peer).zip(interest) {
                interests.push(
                    link.park(interest)
                        .map_err(|error| world.broken(peer, error))?,
                );
            }
        }
        Ok(())
    }
}

impl Drop for Task<'_> {
    /// Only a panic, in a custom reducer, leaves a task unfinished. Its peers must not wait for the rest.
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
