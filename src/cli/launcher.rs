//! Starts a process for each rank on this machine, and sees them all to their end.

use std::io::{self, IsTerminal};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::{Failure, Result, complain};
use crate::UniqueId;
use crate::os::{self, ProcessGroup};

/// How long the other ranks have to report a failure in their own words.
const GRACE: Duration = Duration::from_secs(2);

/// How long a rank that has been asked to end may take.
const LAST_CALL: Duration = Duration::from_secs(10);

enum Event {
    Ended {
        rank: usize,
        status: io::Result<ExitStatus>,
    },
    Interrupted {
        status: u8,
    },
}

/// Runs `command(rank)` for each rank. Returns the status of the first failure or interruption, else 0.
pub fn launch(ranks: usize, command: impl Fn(usize) -> Result<Command>) -> Result<u8> {
    let (report, events) = channel();
    let interrupts = report.clone();
    let group = ProcessGroup::new(move |status| _ = interrupts.send(Event::Interrupted { status }))
        .map_err(Failure::doing("prepare to start ranks"))?;
    let id = UniqueId::local()?.to_string();
    for rank in 0..ranks {
        let mut command = command(rank)?;
        command
            .env("RINGFOLD_ID", &id)
            .env("RINGFOLD_SIZE", ranks.to_string());
        command
            .env("RINGFOLD_RANK", rank.to_string())
            .env("RINGFOLD_LOCAL_RANK", rank.to_string());
        start(&group, &mut command, rank, report.clone()).map_err(|error| Failure {
            // As a shell has it.
            status: if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            },
            message: format!(
                "could not start {:?} as rank {rank}: {error}",
                command.get_program()
            ),
        })?;
    }
    Ok(Watch {
        events,
        running: ranks,
    }
    .until_all_end(&group))
}

fn start(
    group: &ProcessGroup,
    command: &mut Command,
    rank: usize,
    report: Sender<Event>,
) -> io::Result<()> {
    // Rank 0 gets the input. A terminal belongs to the launcher, which passes on what is typed.
    command.stdin(match rank {
        0 if !io::stdin().is_terminal() => Stdio::inherit(),
        0 if os::owns_terminal() => Stdio::piped(),
        _ => Stdio::null(),
    });
    let mut child = group.spawn(command)?;
    if let Some(mut input) = child.stdin.take() {
        std::thread::Builder::new().spawn(move || io::copy(&mut io::stdin(), &mut input))?;
    }
    std::thread::Builder::new().spawn(move || {
        _ = report.send(Event::Ended {
            rank,
            status: child.wait(),
        })
    })?;
    Ok(())
}

struct Watch {
    events: Receiver<Event>,
    running: usize,
}

impl Watch {
    fn until_all_end(mut self, group: &ProcessGroup) -> u8 {
        let status = loop {
            match self.next(Duration::MAX) {
                None => return 0,
                Some(Event::Interrupted { status }) => break status,
                Some(Event::Ended {
                    status: Ok(status), ..
                }) if status.success() => {}
                Some(Event::Ended { rank, status }) => {
                    let (status, how) = status
                        .map_or_else(|error| (1, format!("is lost: {error}")), os::describe_exit);
                    complain(&format!("rank {rank} {how}"));
                    if !self.all_end_within(GRACE) {
                        complain(&format!(
                            "ending the ranks that still run ({})",
                            self.running
                        ));
                        group.terminate();
                    }
                    break status;
                }
            }
        };
        if !self.all_end_within(LAST_CALL) {
            complain(&format!(
                "killing the ranks that still run ({})",
                self.running
            ));
            group.kill();
            self.all_end_within(LAST_CALL);
        }
        status
    }

    /// Waits for the remaining ranks. An interruption cuts that short.
    fn all_end_within(&mut self, patience: Duration) -> bool {
        let start = Instant::now();
        while let Some(Event::Ended { .. }) = self.next(patience.saturating_sub(start.elapsed())) {}
        self.running == 0
    }

    /// `None` once no rank runs or the time is up.
    fn next(&mut self, patience: Duration) -> Option<Event> {
        if self.running == 0 {
            return None;
        }
        let event = self.events.recv_timeout(patience).ok()?;
        self.running -= usize::from(matches!(event, Event::Ended { .. }));
        Some(event)
    }
}
