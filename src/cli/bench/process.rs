//! Runs one process's worker threads, and watches them for failures and for `-T`.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::report::Report;
use super::report::live::LiveReport;
use super::setup::Setup;
use super::timing;
pub use super::worker::Placement;
use super::worker::Worker;
use crate::cli::failure::{Failure, Result};

/// What a process has found.
#[derive(Default)]
pub struct Outcome {
    /// The wrong elements on all ranks.
    pub wrong: u64,
    /// Only the first process has it.
    pub report: Option<Report>,
}

/// What a worker tells the process's main thread.
enum Event {
    Begins(String),
    Ended(Result<Box<Outcome>>),
}

/// The first failure returns at once, since another library may never let the other threads end.
pub fn run(setup: Setup, placement: Placement) -> Result<Outcome> {
    let setup = Arc::new(setup);
    let (sender, events) = channel();
    let mut threads = Vec::new();
    for thread in 0..setup.threads_per_process {
        let setup = Arc::clone(&setup);
        let placement = placement.clone();
        let sender = sender.clone();
        let body = move || {
            let outcome = work(&setup, &placement, thread, &sender);
            _ = sender.send(Event::Ended(outcome.map(Box::new)));
        };
        let started = std::thread::Builder::new().spawn(body);
        threads.push(started.map_err(Failure::doing("start a thread"))?);
    }
    drop(sender);

    let limit = match setup.options.timeout {
        0 => Duration::MAX,
        seconds => Duration::from_secs(seconds as u64),
    };
    let mut doing = "joining".to_owned();
    let mut outcome = Outcome::default();
    loop {
        match events.recv_timeout(limit) {
            Ok(Event::Begins(what)) => doing = what,
            Ok(Event::Ended(Ok(ended))) => {
                outcome.wrong = outcome.wrong.max(ended.wrong);
                outcome.report = outcome.report.or(ended.report);
            }
            Ok(Event::Ended(Err(mut failure))) => {
                failure.message = format!("{doing}: {}", failure.message);
                return Err(failure);
            }
            Err(RecvTimeoutError::Timeout) => {
                let seconds = limit.as_secs();
                return Err(Failure::new(format!("{doing}: took over {seconds} s (-T)")));
            }
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    match threads.into_iter().all(|thread| thread.join().is_ok()) {
        true => Ok(outcome),
        false => Err(Failure::new(format!("{doing}: a thread panicked"))),
    }
}

/// Goes through all cases, in step with the other workers.
fn work(
    setup: &Setup,
    placement: &Placement,
    thread: usize,
    events: &Sender<Event>,
) -> Result<Outcome> {
    let announce = |what: String| {
        if thread == 0 {
            _ = events.send(Event::Begins(what));
        }
    };
    let mut worker = Worker::join(setup, placement, thread)?;
    let description = worker.describe_run()?;
    let mut live = description
        .map(|report| LiveReport::begin(setup, report))
        .transpose()?;
    let cycles = match setup.options.cycles {
        0 => usize::MAX,
        cycles => cycles,
    };
    let mut wrong = 0;
    for case in std::iter::repeat_n(&setup.cases, cycles).flatten() {
        announce(case.to_string());
        if let Some(live) = &live {
            live.show_progress(case);
        }
        let records = timing::measure(&mut worker, case)?;
        wrong += records
            .iter()
            .filter_map(|record| record.wrong)
            .sum::<u64>();
        let is_read = live.as_mut().map_or(Ok(true), |live| live.add(records))?;
        if worker.any(!is_read)? {
            break;
        }
    }
    announce("finishing".into());
    let report = live.map(LiveReport::end).transpose()?;
    worker.leave()?;
    Ok(Outcome { wrong, report })
}
