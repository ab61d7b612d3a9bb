//! Starts a process for each rank on this machine, and supervises them until all have ended.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use ringfold::UniqueId;
use ringfold::raw::process::{ProcessGroup, describe_exit, owns_terminal};

use super::failure::{Failure, Result};
use super::output::complain;

/// How long the other ranks have to print their own errors after one has failed.
const REPORTING_TIME: Duration = Duration::from_secs(2);

/// How long a rank may take to end after it has been asked to.
const ENDING_TIME: Duration = Duration::from_secs(10);

/// What the launcher does when a rank fails. By default it ends the job.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Recovery {
    /// Leave the other ranks running when one fails
    #[arg(long)]
    keep_going: bool,

    /// Start a failed rank again while the others run, up to N times in the whole job
    #[arg(long, value_name = "N", default_value = "0")]
    max_restarts: usize,
}

enum Event {
    Ended {
        rank: usize,
        status: io::Result<ExitStatus>,
    },
    Interrupted {
        status: u8,
    },
}

/// Runs `command(rank)` for each rank, and returns the job's exit status.
pub fn launch(
    ranks: usize,
    recovery: Recovery,
    command: &dyn Fn(usize) -> Result<Command>,
) -> Result<u8> {
    let (sender, events) = channel();
    let interrupts = sender.clone();
    let group = ProcessGroup::new(move |status| _ = interrupts.send(Event::Interrupted { status }))
        .map_err(Failure::doing("prepare to start ranks"))?;
    let mut job = Job {
        command,
        recovery,
        variables: job_variables(ranks)?,
        group,
        sender,
        events,
        running: 0,
        restarts: vec![0; ranks],
    };
    (0..ranks).try_for_each(|rank| job.start(rank))?;
    let status = job.supervise()?;
    if !job.all_end_within(ENDING_TIME) {
        complain(&format!(
            "killing the ranks that still run ({})",
            job.running
        ));
        job.group.kill();
        job.all_end_within(ENDING_TIME);
    }
    Ok(status)
}

/// The variables that hold a process's rank. All but the first two are torchrun's.
const RANK_VARIABLES: [&str; 5] = [
    "RINGFOLD_RANK",
    "RINGFOLD_LOCAL_RANK",
    "RANK",
    "LOCAL_RANK",
    "ROLE_RANK",
];

/// The variables that are equal on all ranks: Ringfold's, and those that PyTorch expects from torchrun.
fn job_variables(ranks: usize) -> Result<Vec<(&'static str, String)>> {
    let store = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|port| port.local_addr());
    let mut variables = vec![
        ("RINGFOLD_ID", UniqueId::local_reusable()?.to_string()),
        ("RINGFOLD_SIZE", ranks.to_string()),
        ("WORLD_SIZE", ranks.to_string()),
        ("LOCAL_WORLD_SIZE", ranks.to_string()),
        ("ROLE_WORLD_SIZE", ranks.to_string()),
        ("ROLE_NAME", "default".into()),
        ("GROUP_RANK", "0".into()),
        ("GROUP_WORLD_SIZE", "1".into()),
        ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
        // Without a loopback interface there is no port, but ranks that only share memory still work.
        ("MASTER_PORT", store.map_or(0, |at| at.port()).to_string()),
        ("TORCHELASTIC_RUN_ID", std::process::id().to_string()),
        // Rank 0 hosts PyTorch's store, since this launcher has none.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
    ];
    // Otherwise each rank's OpenMP would start a thread for every core of the machine.
    if ranks > 1 && std::env::var_os("OMP_NUM_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        variables.push(("OMP_NUM_THREADS", (cores / ranks).max(1).to_string()));
    }
    Ok(variables)
}

struct Job<'a> {
    command: &'a dyn Fn(usize) -> Result<Command>,
    recovery: Recovery,
    variables: Vec<(&'static str, String)>,
    group: ProcessGroup,
    sender: Sender<Event>,
    events: Receiver<Event>,
    running: usize,
    /// How often each rank has been started again.
    restarts: Vec<usize>,
}

impl Job<'_> {
    fn start(&mut self, rank: usize) -> Result<()> {
        let mut command = (self.command)(rank)?;
        command
            .envs(self.variables.iter().cloned())
            .envs(RANK_VARIABLES.map(|name| (name, rank.to_string())))
            .env("RINGFOLD_RESTARTS", self.restarts[rank].to_string());
        self.spawn(&mut command, rank).map_err(|error| {
            // These are the statuses that a shell gives.
            let status = match error.kind() {
                io::ErrorKind::NotFound => 127,
                _ => 126,
            };
            let program = command.get_program();
            Failure::with_status(
                status,
                format!("could not start {program:?} as rank {rank}: {error}"),
            )
        })?;
        self.running += 1;
        Ok(())
    }

    fn spawn(&self, command: &mut Command, rank: usize) -> io::Result<()> {
        // Rank 0 gets the input. A terminal belongs to the launcher, which passes on what is typed.
        command.stdin(match rank {
            0 if !io::stdin().is_terminal() => Stdio::inherit(),
            0 if owns_terminal() && self.restarts[0] == 0 => Stdio::piped(),
            _ => Stdio::null(),
        });
        let mut child = self.group.spawn(command)?;
        if let Some(mut input) = child.stdin.take() {
            std::thread::Builder::new().spawn(move || io::copy(&mut io::stdin(), &mut input))?;
        }
        let sender = self.sender.clone();
        std::thread::Builder::new().spawn(move || {
            let status = child.wait();
            _ = sender.send(Event::Ended { rank, status });
        })?;
        Ok(())
    }

    /// Returns the job's status once it is decided. Ranks that still run then have been asked to end.
    ///
    /// The job can recover from a failure only while some rank runs and none has finished: the ranks that
    /// finished before a failure cannot have made up for it.
    fn supervise(&mut self) -> Result<u8> {
        let mut first_failure = None;
        let mut has_finisher = false;
        while let Some(event) = self.next(Duration::MAX) {
            let (rank, ending) = match event {
                Event::Interrupted { status } => return Ok(status),
                Event::Ended { rank, status } => (rank, status),
            };
            if ending.as_ref().is_ok_and(ExitStatus::success) {
                has_finisher = true;
                continue;
            }
            let (status, how) =
                ending.map_or_else(|error| (1, format!("is lost: {error}")), describe_exit);
            let job_status = *first_failure.get_or_insert(status);
            let can_recover = self.running > 0 && !has_finisher;
            let restarts: usize = self.restarts.iter().sum();
            let allowed = self.recovery.max_restarts;
            if can_recover && restarts < allowed {
                complain(&format!(
                    "rank {rank} {how}; starting it again (restart {} of {allowed})",
                    restarts + 1
                ));
                self.restarts[rank] += 1;
                self.start(rank)?;
            } else if can_recover && self.recovery.keep_going {
                complain(&format!("rank {rank} {how}; the others go on"));
            } else {
                complain(&format!("rank {rank} {how}"));
                self.end_the_rest();
                return Ok(job_status);
            }
        }
        Ok(0)
    }

    fn end_the_rest(&mut self) {
        if !self.all_end_within(REPORTING_TIME) {
            complain(&format!(
                "ending the ranks that still run ({})",
                self.running
            ));
            self.group.terminate();
        }
    }

    /// Waits for the remaining ranks. An interruption ends the wait early.
    fn all_end_within(&mut self, timeout: Duration) -> bool {
        let start = Instant::now();
        while let Some(Event::Ended { .. }) = self.next(timeout.saturating_sub(start.elapsed())) {}
        self.running == 0
    }

    /// `None` once no rank runs or the time is up.
    fn next(&mut self, timeout: Duration) -> Option<Event> {
        if self.running == 0 {
            return None;
        }
        let event = self.events.recv_timeout(timeout).ok()?;
        self.running -= usize::from(matches!(event, Event::Ended { .. }));
        Some(event)
    }
}

/// How this process was started.
pub struct Invocation<'a> {
    pub myself: Option<&'a [OsString]>,
    pub arguments: &'a [OsString],
}

impl Invocation<'_> {
    /// A command that does the same again.
    pub fn again(&self) -> Result<Command> {
        let mut command = match self.myself.and_then(<[_]>::first) {
            Some(program) => Command::new(program),
            None => {
                Command::new(std::env::current_exe().map_err(Failure::doing("find this program"))?)
            }
        };
        command.args(self.myself.iter().copied().flatten().skip(1));
        command.args(self.arguments);
        Ok(command)
    }
}
