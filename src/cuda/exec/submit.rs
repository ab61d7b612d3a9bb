//! When each step may be enqueued, so that no order of calls can deadlock a stream.
//!
//! A stream runs in order, and a wait may hold up every stream of its context. So a wait is enqueued only
//! if nothing that is enqueued after it could be needed to end it:
//!
//! - One ordering queue's steps, in their order, are what the checker has proved. They are enqueued at once.
//! - So is a group of sends and receives that each fit their queue, with the sends first.
//! - Between ranks of one process, a wait is held back until the write that ends it has been enqueued.
//!   If all ranks are in one process, any order that this allows is safe.
//! - Otherwise, for a larger group or for ranks that share a context, no fixed order is safe against all
//!   that peers may do. The caller is then *host polled*: it enqueues a step once it sees the flags ready.
//! - A capture cannot look. It takes one tile of each ordering queue in turn, and collectives last, which is safe
//!   if the peers have captured the other ends in one group too.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Release;
use std::time::Instant;

use smallvec::SmallVec;

use super::executor::Executor;
use super::run::{Poll, Run, Target, obstacle};
use crate::cuda::driver::api::KeepContext;
use crate::cuda::driver::device::Event;
use crate::cuda::driver::stream::Stream;
use crate::cuda::transport::queue::{Direction, Slot};
use crate::plan::job::{Job, OrderingQueue};
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

/// One communicator's device jobs in one group.
pub(crate) struct Batch<'e> {
    executor: &'e mut Executor,
    target: Target,
    /// The group's other streams. The target waits for them, and they for it.
    others: SmallVec<[Stream; 2]>,
    capture: Option<u64>,
    /// Sends first and receives last.
    ordering_queues: Vec<VecDeque<Run>>,
    /// Whether each ordering queue is finished before the next is begun.
    in_turn: bool,
}

impl<'e> Batch<'e> {
    /// Checks the jobs and gets their kernels; nothing has been enqueued if it fails.
    /// The first of `streams` does the work.
    pub fn new<'j>(
        executor: &'e mut Executor,
        jobs: impl IntoIterator<Item = &'j Job>,
        streams: &[Stream],
    ) -> Result<Self> {
        executor.watchdog.check()?;
        jobs.into_iter()
            .try_for_each(|job| executor.provide(job).map(drop))?;
        let _restore = KeepContext::new();
        executor.device.bind()?;
        let stream = streams.first().cloned().unwrap_or(Stream::NULL);
        let others = SmallVec::from_iter(streams.iter().skip(1).cloned());
        let capture = stream.capture()?;
        let refuse = |why: &str| {
            Err(Error::Invalid(format!(
                "this call cannot be captured in a CUDA graph: {why}"
            )))
        };
        for other in streams.iter().skip(1) {
            if other.capture()? != capture {
                return refuse("its streams are not all in the same capture");
            }
        }
        if capture.is_some() && !executor.has_stream_waits {
            return refuse("the driver lacks stream memory operations");
        }
        if capture.is_some() && executor.shares_a_context {
            return refuse(
                "ranks of this process share a GPU, so their graphs could wait for each other for ever",
            );
        }
        let target = Target {
            stream,
            is_captured: capture.is_some(),
            host_polled_from: None,
            is_undisturbed: false,
        };
        Ok(Self {
            executor,
            target,
            others,
            capture,
            ordering_queues: Vec::new(),
            in_turn: false,
        })
    }

    /// Whether the jobs are recorded and not run. They then take no place among the world's calls.
    pub fn is_captured(&self) -> bool {
        self.target.is_captured
    }

    /// Adds one of the jobs that `new` was shown.
    ///
    /// # Safety
    /// As for [`Run::new`].
    pub unsafe fn push(&mut self, job: Job) -> Result<()> {
        // SAFETY: the caller's promise.
        let run = unsafe { Run::new(self.executor, job, self.target.is_captured) }?;
        match self
            .ordering_queues
            .binary_search_by_key(&run.ordering_queue(), |ordering_queue| {
                ordering_queue[0].ordering_queue()
            }) {
            Ok(at) => self.ordering_queues[at].push_back(run),
            Err(at) => self.ordering_queues.insert(at, [run].into()),
        }
        Ok(())
    }

    /// Puts the batch behind the communicator's earlier work and its other streams, and picks its order.
    fn begin(&mut self, is_alone: bool) -> Result<()> {
        let (executor, stream) = (&mut *self.executor, &self.target.stream);
        executor.device.bind()?;
        for other in &self.others {
            executor.ordering_event.record(other, 0)?;
            executor.ordering_event.hold(stream, 0)?;
        }
        match self.capture {
            None => executor.watchdog.last.hold(stream, 0)?,
            capture if capture == executor.captured.0 => executor.captured.1.hold(stream, 0)?,
            Some(_) => executor.watchdog.last.hold(stream, Event::EXTERNAL)?,
        }

        let remote = || {
            self.ordering_queues
                .iter()
                .filter(|ordering_queue| ordering_queue[0].ordering_queue() != OrderingQueue::Local)
        };
        let is_simple = remote().count() <= 1
            || remote().all(|ordering_queue| {
                ordering_queue.len() == 1 && ordering_queue[0].fits_a_queue()
            });
        let is_host_polled = !executor.has_stream_waits
            || self.capture.is_none()
                && !executor.is_one_process
                && (executor.shares_a_context || !is_simple);
        self.in_turn =
            is_simple && !is_host_polled && (self.capture.is_some() || !executor.is_one_process);
        self.target.is_undisturbed = self.in_turn && is_alone;
        if is_host_polled {
            let (ticket, position) = (
                executor.watchdog.issue(None, false),
                executor.watchdog.position(),
            );
            self.target.host_polled_from = Some(ticket.number);
            if executor.has_stream_waits {
                executor.signals.write(position, ticket.ended());
                executor.flush(stream)?;
                executor.has_promised = true;
            } else {
                position.host.store(ticket.ended(), Release);
            }
        }
        Ok(())
    }

    /// Tries one step of each ordering queue whose turn it is, and says whether anything was enqueued.
    fn advance(
        &mut self,
        mut blocked: impl FnMut(&mut Executor, &Target, &Run, Poll) -> Result<()>,
    ) -> Result<bool> {
        let (turns, mut progressed) = (
            if self.in_turn {
                1
            } else {
                self.ordering_queues.len()
            },
            false,
        );
        let holds_collectives = self.target.is_captured && turns > 1;
        for ordering_queue in self.ordering_queues.iter_mut().take(turns) {
            while let Some(run) = ordering_queue.front_mut() {
                if holds_collectives && run.ordering_queue() == OrderingQueue::Collective {
                    break;
                }
                match run.poll(self.executor, &self.target)? {
                    Poll::Done => drop(ordering_queue.pop_front()),
                    Poll::Enqueued => {
                        progressed = true;
                        break;
                    }
                    obstacle => {
                        blocked(self.executor, &self.target, run, obstacle)?;
                        break;
                    }
                }
            }
            progressed |= ordering_queue.is_empty();
        }
        self.ordering_queues
            .retain(|ordering_queue| !ordering_queue.is_empty());
        if !progressed || self.ordering_queues.is_empty() {
            self.executor.flush_stream(&self.target.stream)?;
        }
        Ok(progressed)
    }

    /// Makes the other streams, and the communicator's later work, wait for what has been enqueued.
    /// Its context is current.
    fn end(&mut self) -> Result<()> {
        let (executor, stream) = (&mut *self.executor, &self.target.stream);
        let mut end = &executor.watchdog.last;
        end.record(
            stream,
            if self.capture.is_some() {
                Event::EXTERNAL
            } else {
                0
            },
        )?;
        if self.capture.is_some() {
            (executor.captured.0, end) = (self.capture, &executor.captured.1);
            end.record(stream, 0)?;
        }
        self.others
            .iter()
            .try_for_each(|other| end.hold(other, 0))?;
        executor.flush_stream(stream)
    }

    fn fail(&mut self, error: Error) -> Error {
        // The world fails first, which frees any worker that a run must wait for as it leaves the table.
        let error = self.executor.fail(error);
        self.ordering_queues.clear();
        error
    }
}

/// Enqueues all batches, and returns the first error among them. If the caller is held back, `meanwhile`
/// is called at once and then now and again, and is told whether the wait has been long.
pub(crate) fn submit(
    batches: &mut [&mut Batch],
    mut meanwhile: impl FnMut(bool) -> Result<()>,
) -> Result<()> {
    let _restore = (!batches.is_empty()).then(KeepContext::new);
    let mut outcome = Ok(());
    let mut settle = |batch: &mut Batch, result: Result<bool>| {
        result.unwrap_or_else(|error| {
            let error = batch.fail(error);
            outcome = outcome.clone().and(Err(error));
            true
        })
    };
    let (several, mut wait, mut report_since) = (batches.len() > 1, None, None);
    for batch in batches.iter_mut() {
        let begun = batch.begin(!several).map(|()| true);
        settle(batch, begun);
    }
    let bind = |batch: &Batch| {
        if several {
            batch.executor.device.bind()
        } else {
            Ok(())
        }
    };
    while batches
        .iter()
        .any(|batch| !batch.ordering_queues.is_empty())
    {
        let mut progressed = false;
        for batch in batches
            .iter_mut()
            .filter(|batch| !batch.ordering_queues.is_empty())
        {
            let advanced = bind(batch).and_then(|()| {
                batch.advance(|executor, target, run, obstacle| {
                    report_since.map_or(Ok(()), |since| {
                        report(executor, target, run, obstacle, since)
                    })
                })
            });
            progressed |= settle(batch, advanced);
        }
        if progressed {
            (wait, report_since) = (None, None);
            continue;
        }
        if wait.is_none() || report_since.is_some() {
            // The caller's check for an interrupt may run anything, such as Python's signal handlers.
            let _restore = report_since.map(|_| KeepContext::new());
            if let Err(error) = meanwhile(report_since.is_some()) {
                batches
                    .iter_mut()
                    .for_each(|batch| _ = settle(batch, Err(error.clone())));
            }
        }
        let wait = wait.get_or_insert_with(Backoff::polling);
        report_since = wait.pause().then_some(wait.since());
    }
    for batch in batches.iter_mut() {
        let ended = bind(batch).and_then(|()| batch.end()).map(|()| true);
        settle(batch, ended);
    }
    outcome
}

/// Lets the world judge why a run is held back.
#[cold]
fn report(
    executor: &mut Executor,
    target: &Target,
    run: &Run,
    found: Poll,
    since: Instant,
) -> Result<()> {
    let watchdog = executor.watchdog.clone();
    watchdog.check()?;
    match found {
        Poll::Peer(slot) => watchdog.stalled(&run.note(SmallVec::new()), slot, since, || {
            matches!(obstacle(executor, target, slot), Some(Poll::Peer(_)))
        }),
        Poll::Absent(rank) => {
            let slot = Slot {
                peer: rank as u16,
                direction: Direction::In,
                channel: 0,
                index: 0,
            };
            watchdog.stalled(&run.note(SmallVec::new()), slot, since, || {
                run.absentee() == Some(rank)
            })
        }
        // A fault on the GPU stops the stream, and only the driver can tell.
        _ => executor.device.within(|| target.stream.is_idle()).map(drop),
    }
}
