//! The thread that carries started sends and receives, all at once.
//!
//! It runs the same loop as a group, over the first run of each strand, and leaves that loop whenever one
//! of them ends or more arrive.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::background::Desk;
use crate::error::Result;
use crate::host::{self, Executor, Run, Task};
use crate::job::{Job, Strand};

pub(super) type Finish = Box<dyn FnOnce(Result<()>) + Send>;

/// Sends and receives that were started together. Their buffers are theirs until `finish` is called.
pub(super) struct Errand {
    pub jobs: Vec<Job<'static>>,
    pub finish: Finish,
}

/// Shared by an errand's runs. It reports when the last of them lets go.
struct Report<'d> {
    desk: &'d Desk<Executor, Errand>,
    finish: Option<Finish>,
    outcome: RefCell<Result<()>>,
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        if let Some(finish) = self.finish.take() {
            self.desk.complete(|| finish(self.outcome.replace(Ok(()))));
        }
    }
}

/// The unfinished runs of each strand that has any, in order.
type Queues<'d> = BTreeMap<Strand, VecDeque<(Run<'static>, Rc<Report<'d>>)>>;

pub(super) fn serve(desk: &Desk<Executor, Errand>) {
    let mut queues = Queues::new();
    while let Some(first) = if queues.is_empty() {
        desk.inbox.recv().ok().map(Some)
    } else {
        Some(None)
    } {
        for errand in first.into_iter().chain(desk.inbox.try_iter()) {
            accept(desk, errand, &mut queues);
        }
        if !queues.is_empty() {
            advance(desk, &mut queues);
        }
    }
}

fn accept<'d>(desk: &'d Desk<Executor, Errand>, errand: Errand, queues: &mut Queues<'d>) {
    let report = Rc::new(Report {
        desk,
        finish: Some(errand.finish),
        outcome: RefCell::new(Ok(())),
    });
    let mut executor = desk.state();
    let rank = executor.world().rank();
    for job in errand
        .jobs
        .into_iter()
        .filter(|job| job.strand != Strand::Receive(rank))
    {
        // SAFETY: whoever made the errand vouches for its buffers until `finish` is called, and the report
        // that calls it outlives the run.
        match executor
            .world()
            .check()
            .and_then(|()| unsafe { Run::new(&mut executor, job) })
        {
            Ok(run) => queues
                .entry(run.strand())
                .or_default()
                .push_back((run, Rc::clone(&report))),
            Err(error) => *report.outcome.borrow_mut() = Err(error),
        }
    }
}

/// Drives the runs until one ends or an errand arrives, and lets go of those that have ended.
fn advance(desk: &Desk<Executor, Errand>, queues: &mut Queues) {
    let names = Vec::from_iter(queues.keys().copied());
    let ended = |task: &Task| Vec::from_iter(task.delivered(&names));
    let has_news = |task: &Task| !desk.inbox.is_empty() || task.delivered(&names).next().is_some();
    // Finished work may have owned the communicator, and so have freed the plans. That ends the world.
    let healthy = desk.state().world().check();
    let outcome = healthy.and_then(|()| {
        let mut executor = desk.state();
        let mut firsts = Vec::from_iter(
            queues
                .values_mut()
                .map(|queue| std::slice::from_mut(&mut queue[0].0)),
        );
        let mut tasks = [Task::new(&mut executor, &mut firsts).until(&has_news)];
        host::drive(&mut tasks).map(|()| ended(&tasks[0]))
    });
    match outcome {
        Ok(ended) => queues.retain(|strand, queue| {
            if ended.contains(strand) {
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
