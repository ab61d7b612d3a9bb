//! `ringfold bench`: checks and times collectives with nccl-tests' flags, columns and formulas.
//!
//! With no launcher it starts itself once for each process. In each, a [`Team`] per thread goes through
//! the [`Case`]s, and the first team keeps the [`Report`].

mod case;
mod data;
#[cfg_attr(not(feature = "cuda"), path = "no_gpu.rs")]
mod gpu;
mod json;
mod library;
mod nccl;
mod options;
mod plot;
mod report;
mod seat;
mod table;
mod team;

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use case::Case;
pub use options::Options;
use options::{Blocking, Forced, Link, Place};
use report::Report;
use team::Team;

use super::{Failure, Invocation, Result, launcher};
use crate::config::MAX_RANKS;
use crate::{Algorithm, Config, Launch};

pub fn main(options: Options, invocation: &Invocation) -> Result<u8> {
    let launch = Launch::from_env()?;
    let bench = Bench::new(options, launch.as_ref())?;
    let Some(launch) = launch else {
        report::check_files(&bench.options)?;
        return launcher::launch(bench.processes(), Default::default(), &|process| {
            let mut command = invocation.again()?;
            command.envs(bench.nccl_settings(process));
            if bench.against.is_some() {
                command.env("NCCL_SOCKET_IFNAME", "lo");
            }
            Ok(command)
        });
    };
    if let Some((name, _)) = bench
        .link_settings()
        .iter()
        .find(|(name, _)| std::env::var_os(name).is_none())
    {
        return Err(Failure::usage(format!(
            "under a launcher, --link reaches NCCL only if you set {name}=1"
        )));
    }
    let process = launch.rank;
    bench
        .take_part(launch)
        .map_err(|failure| Failure::new(format!("process {process}: {}", failure.message)))
}

/// What to measure, with every default settled.
struct Bench {
    options: Options,
    cases: Vec<Case>,
    config: Config,
    /// Ringfold is timed once with each.
    algorithms: Vec<Forced>,
    against: Option<&'static nccl::Api>,
    ranks: usize,
    /// Threads in a process.
    threads: usize,
    /// Ranks in a thread.
    seats: usize,
    /// The GPUs that a process sees, if the buffers live there.
    gpus: Option<usize>,
}

/// What a thread tells the process's main thread.
enum News {
    Begins(String),
    Ended(Result<u8>),
}

impl Bench {
    fn new(options: Options, launch: Option<&Launch>) -> Result<Self> {
        let gpus = match options.memory {
            Some(Place::Cuda) => Some(gpu::count()?),
            None if options.against.is_some() => gpu::count().ok(),
            _ => None,
        };
        check_flags(&options, gpus.is_some())?;

        let (threads, seats) = (options.threads.unwrap_or(1), options.seats.unwrap_or(1));
        let each = threads * seats;
        let ranks = match (launch, options.ranks) {
            (Some(launch), Some(ranks)) if ranks != launch.size * each => {
                let started = launch.size * each;
                return Err(Failure::usage(format!(
                    "--ranks is {ranks}, but the launcher's processes hold {started}"
                )));
            }
            (Some(launch), _) => launch.size * each,
            (None, Some(ranks)) => ranks,
            (None, None) if options.threads.or(options.seats).is_some() => each,
            (None, None) => gpus.unwrap_or(0).max(2),
        };
        if each > MAX_RANKS {
            return Err(Failure::usage(format!(
                "-t times -g is {each}, but a process holds at most {MAX_RANKS} ranks"
            )));
        }
        if ranks % each != 0 {
            return Err(Failure::usage(format!(
                "--ranks is {ranks}, which is no multiple of -t times -g ({each})"
            )));
        }

        let mut config = Config::from_env()?;
        config.shared_memory &= options.link != Link::Tcp;
        config.peer_access &= options.link == Link::Auto;
        let mut algorithms = options.algorithms.clone();
        if algorithms.is_empty() {
            algorithms.push(config.algorithm);
            algorithms.extend(options.against.as_ref().map(|_| Some(Algorithm::Ring)));
        }
        algorithms.dedup();
        let against = options
            .against
            .as_deref()
            .map(nccl::Api::load)
            .transpose()?;
        Ok(Self {
            cases: Case::list(&options, ranks)?,
            options,
            config,
            algorithms,
            against,
            ranks,
            threads,
            seats,
            gpus,
        })
    }

    fn processes(&self) -> usize {
        self.ranks / (self.threads * self.seats)
    }

    /// The variables that hold NCCL to the same link.
    fn link_settings(&self) -> Vec<(&'static str, String)> {
        let names: &[_] = match self.options.link {
            _ if self.against.is_none() => &[],
            Link::Auto => &[],
            Link::Shm => &["NCCL_P2P_DISABLE"],
            Link::Tcp => &["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"],
        };
        names.iter().map(|&name| (name, "1".into())).collect()
    }

    /// Those, and the ones that let NCCL's ranks share a GPU.
    fn nccl_settings(&self, process: usize) -> Vec<(&'static str, String)> {
        let mut settings = self.link_settings();
        if self.against.is_some() && self.options.link == Link::Tcp {
            settings.push(("NCCL_HOSTID", format!("process-{process}")));
        }
        if self.against.is_some() && self.shares_gpus() {
            settings.push(("NCCL_MULTI_RANK_GPU_ENABLE", "1".into()));
        }
        settings
    }

    fn shares_gpus(&self) -> bool {
        self.gpus.is_some_and(|gpus| self.ranks > gpus)
    }

    /// Adds the likely cause to NCCL's refusal to join.
    fn explain_refusal(&self, failure: Failure) -> Failure {
        let hint = match self.gpus {
            None => "NVIDIA's NCCL needs a GPU",
            _ if self.shares_gpus() => {
                "ranks that share a GPU need NCCL 2.30 or newer with NCCL_MULTI_RANK_GPU_ENABLE=1, or a process \
                 each and --link tcp"
            }
            _ => return failure,
        };
        Failure::new(format!("{} ({hint})", failure.message))
    }

    /// Runs this process's threads. The first failure ends it, since another library may never return.
    fn take_part(self, launch: Launch) -> Result<u8> {
        let (bench, (report, news)) = (Arc::new(self), channel());
        let mut threads = Vec::new();
        for thread in 0..bench.threads {
            let (bench, launch, report) = (Arc::clone(&bench), launch.clone(), report.clone());
            let run =
                move || _ = report.send(News::Ended(bench.run_thread(&launch, thread, &report)));
            threads.push(
                std::thread::Builder::new()
                    .spawn(run)
                    .map_err(Failure::doing("start a thread"))?,
            );
        }
        drop(report);
        let limit = bench.options.timeout;
        let patience = if limit == 0 {
            Duration::MAX
        } else {
            Duration::from_secs(limit as u64)
        };
        let (mut doing, mut status) = ("joining".to_owned(), 0);
        loop {
            match news.recv_timeout(patience) {
                Ok(News::Begins(what)) => doing = what,
                Ok(News::Ended(Ok(ended))) => status = status.max(ended),
                Ok(News::Ended(Err(failure))) => {
                    return Err(Failure::new(format!("{doing}: {}", failure.message)));
                }
                Err(RecvTimeoutError::Timeout) => {
                    return Err(Failure::new(format!("{doing}: took over {limit} s (-T)")));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(if threads.into_iter().all(|thread| thread.join().is_ok()) {
                        status
                    } else {
                        1
                    });
                }
            }
        }
    }

    fn run_thread(&self, launch: &Launch, thread: usize, news: &Sender<News>) -> Result<u8> {
        let begin = |what: String| _ = (thread == 0).then(|| news.send(News::Begins(what)));
        let mut team = Team::join(self, launch, thread)?;
        let mut report = team
            .is_first()
            .then(|| Report::begin(self, team.hosts(), team.gpu_name()?))
            .transpose()?;
        let cycles = if self.options.cycles == 0 {
            usize::MAX
        } else {
            self.options.cycles
        };
        let mut wrong = 0;
        for case in std::iter::repeat_n(&self.cases, cycles).flatten() {
            begin(case.to_string());
            report.iter().for_each(|report| report.show_progress(case));
            let row = team.measure(case)?;
            wrong += row.wrong();
            let unread = report.as_mut().map(|report| report.add(row)).transpose()? == Some(false);
            if team.any(unread)? {
                break;
            }
        }
        begin("finishing".into());
        report.map(Report::end).transpose()?;
        team.leave()?;
        Ok(u8::from(wrong > 0))
    }
}

/// Refuses flags that do not go together.
fn check_flags(options: &Options, on_gpu: bool) -> Result<()> {
    let keeps_rows = options.json || options.json_file.is_some() || options.plot.is_some();
    let problem = if options.replays > 0 && !on_gpu {
        "-G replays a CUDA graph, so it needs --memory cuda"
    } else if options.replays > 0 && options.blocking != Blocking::No {
        "-z waits after each iteration, which a graph (-G) cannot do"
    } else if options.grouped > 1 && matches!(options.blocking, Blocking::Barrier | Blocking::Wait)
    {
        "-z 1 and -z 2 wait for each call, but those of a group (-m) end together; use -z 3"
    } else if on_gpu && (options.write_inputs || options.read_outputs) {
        "--write-inputs and --read-outputs show the effect of the CPU's caches, so they need --memory host"
    } else if options.cycles == 0 && keeps_rows {
        "-N 0 never ends, so there would be no JSON or plot"
    } else {
        return Ok(());
    };
    Err(Failure::usage(problem))
}
