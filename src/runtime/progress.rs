//! The thread that carries started sends and receives, all at once.
//!
//! It runs the same loop as a group, over the first run of each ordering queue, and leaves that loop whenever one
//! of them ends or more arrive.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::background::WorkerState;
use crate::host::{self, Executor, Run, Task};
use crate::plan::job::{Job, OrderingQueue};
use crate::types::error::Result;

pub(crate) type Finish = Box<dyn FnOnce(Result<()>) + Send>;

/// Sends and receives that were started together. Their buffers are theirs until `finish` is called.
pub(crate) struct Request {
    pub jobs: Vec<Job>,
    pub finish: Finish,
}

/// Shared by a request's runs. It reports when the last of them lets go.
struct Report<'d> {
    worker_state: &'d WorkerState<Executor, Request>,
    finish: Option<Finish>,
    outcome: RefCell<Result<()>>,
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        if let Some(finish) = self.finish.take() {
            self.worker_state
                .complete(|| finish(self.outcome.replace(Ok(()))));
        }
    }
}

/// The unfinished runs of each ordering queue that has any, in order.
type Queues<'d> = BTreeMap<OrderingQueue, VecDeque<(Run, Rc<Report<'d>>)>>;

pub(crate) fn serve(worker_state: &WorkerState<Executor, Request>) {
    let mut queues = Queues::new();
    while let Some(first) = if queues.is_empty() {
        worker_state.inbox.recv().ok().map(Some)
    } else {
        Some(None)
    } {
        for request in first.into_iter().chain(worker_state.inbox.try_iter()) {
            accept(worker_state, request, &mut queues);
        }
        if !queues.is_empty() {
            advance(worker_state, &mut queues);
        }
    }
}

fn accept<'d>(
    worker_state: &'d WorkerState<Executor, Request>,
    request: Request,
    queues: &mut Queues<'d>,
) {
    let report = Rc::new(Report {
        worker_state,
        finish: Some(request.finish),
        outcome: RefCell::new(Ok(())),
    });
    let mut executor = worker_state.state();
    let rank = executor.world().rank();
    for job in request
        .jobs
        .into_iter()
        .filter(|job| job.ordering_queue != OrderingQueue::Receive(rank))
    {
        // SAFETY: whoever made the request vouches for its buffers until `finish` is called, and the report
        // that calls it outlives the run.
        match executor
            .world()
            .check()
            .and_then(|()| unsafe { Run::new(&mut executor, job) })
        {
            Ok(run) => queues
                .entry(run.ordering_queue())
                .or_default()
                .push_back((run, Rc::clone(&report))),
            Err(error) => *report.outcome.borrow_mut() = Err(error),
        }
    }
}

/// Drives the runs until one ends or a request arrives, and lets go of those that have ended.
fn advance(worker_state: &WorkerState<Executor, Request>, queues: &mut Queues) {
    let names = Vec::from_iter(queues.keys().copied());
    let ended = |task: &Task| Vec::from_iter(task.delivered(&names));
    let has_news =
        |task: &Task| !worker_state.inbox.is_empty() || task.delivered(&names).next().is_some();
    // Finished work may have owned the communicator, and so have freed the plans. That ends the world.
    let healthy = worker_state.state().world().check();
    let outcome = healthy.and_then(|()| {
        let mut executor = worker_state.state();
        let mut firsts = Vec::from_iter(
            queues
                .values_mut()
                .map(|queue| std::slice::from_mut(&mut queue[0].0)),
        );
        let mut tasks = [Task::new(&mut executor, &mut firsts).until(&has_news)];
        host::drive(&mut tasks).map(|()| ended(&tasks[0]))
    });
    match outcome {
        Ok(ended) => queues.retain(|ordering_queue, queue| {
            if ended.contains(ordering_queue) {
                queue.pop_front();
            }
            !queue.is_empty()
        }),
        Err(error) => {
            for (_, report) in std::mem::take(queues).into_values().flatten() {
                *report.outcome.borrow_mut() = Err(error.clone());
            }
        }
    }
}
