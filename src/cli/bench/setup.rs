//! What to measure, with every default filled in.

use std::sync::Arc;

use ringfold::config::MAX_RANKS;
use ringfold::plan::Proof;
use ringfold::{Algorithm, Config};

use super::calls::case::Case;
use super::calls::gpu;
use super::flags::{Blocking, Link, MemoryKind, Options};
use super::libraries::nccl::Api;
use crate::cli::failure::{Failure, Result};

/// A column of the table: one way of making the calls.
#[derive(Clone)]
pub enum Contender {
    /// Ringfold, choosing an algorithm for each call.
    Automatic,
    /// Ringfold with this algorithm. It takes part only in the calls for which that algorithm exists.
    Forced(Algorithm),
    /// Ringfold with a program's own plans.
    Plans { name: String, proof: Arc<Proof> },
    /// The library that `--against` names.
    Other(&'static Api),
}

impl Contender {
    pub const AUTOMATIC: &str = "ringfold";
    pub const OTHER: &str = "nccl";

    pub fn name(&self) -> &str {
        match self {
            Self::Automatic => Self::AUTOMATIC,
            Self::Forced(algorithm) => algorithm.name(),
            Self::Plans { name, .. } => name,
            Self::Other(_) => Self::OTHER,
        }
    }
}

pub struct Setup {
    pub options: Options,
    pub cases: Vec<Case>,
    pub config: Config,
    pub contenders: Vec<Contender>,
    pub against: Option<&'static Api>,
    pub ranks: usize,
    pub threads_per_process: usize,
    pub ranks_per_thread: usize,
    /// The GPUs that a process sees, if the buffers live there.
    pub gpus: Option<usize>,
}

impl Setup {
    /// `processes` is their number if they have been started already. `contenders` are the program's own.
    pub fn new(
        options: Options,
        processes: Option<usize>,
        mut contenders: Vec<Contender>,
    ) -> Result<Self> {
        let gpus = gpus_to_use(&options)?;
        check_flags(&options, gpus.is_some())?;
        let threads_per_process = options.threads.unwrap_or(1);
        let ranks_per_thread = options.ranks_per_thread.unwrap_or(1);
        let ranks_per_process = threads_per_process * ranks_per_thread;
        let ranks = count_ranks(&options, processes, ranks_per_process, gpus)?;

        let mut config = Config::from_env()?;
        config.shared_memory &= options.link != Link::Tcp;
        config.peer_access &= options.link == Link::Auto;

        let against = options.against.as_deref().map(Api::load).transpose()?;
        let mut algorithms = options.algorithms.clone();
        if algorithms.is_empty() {
            algorithms.push(config.algorithm);
            algorithms.extend(against.map(|_| Some(Algorithm::Ring)));
        }
        for (index, algorithm) in algorithms.iter().enumerate() {
            if !algorithms[..index].contains(algorithm) {
                contenders.push(algorithm.map_or(Contender::Automatic, Contender::Forced));
            }
        }
        contenders.extend(against.map(Contender::Other));
        check_names(&contenders)?;

        Ok(Self {
            cases: Case::list(&options, ranks)?,
            options,
            config,
            contenders,
            against,
            ranks,
            threads_per_process,
            ranks_per_thread,
            gpus,
        })
    }

    pub fn processes(&self) -> usize {
        self.ranks / (self.threads_per_process * self.ranks_per_thread)
    }

    /// The variables that must be 1 to hold NCCL to the link that `--link` names.
    pub fn nccl_link_switches(&self) -> &'static [&'static str] {
        match self.options.link {
            _ if self.against.is_none() => &[],
            Link::Auto => &[],
            Link::Shm => &["NCCL_P2P_DISABLE"],
            Link::Tcp => &["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"],
        }
    }

    /// NCCL's variables for a process that the benchmark starts itself.
    pub fn nccl_variables(&self, process: usize) -> Vec<(&'static str, String)> {
        if self.against.is_none() {
            return Vec::new();
        }
        let mut variables = vec![("NCCL_SOCKET_IFNAME", "lo".into())];
        variables.extend(
            self.nccl_link_switches()
                .iter()
                .map(|&name| (name, "1".into())),
        );
        if self.options.link == Link::Tcp {
            variables.push(("NCCL_HOSTID", format!("process-{process}")));
        }
        if self.shares_gpus() {
            variables.push(("NCCL_MULTI_RANK_GPU_ENABLE", "1".into()));
        }
        variables
    }

    pub fn shares_gpus(&self) -> bool {
        self.gpus.is_some_and(|gpus| self.ranks > gpus)
    }
}

/// As in nccl-tests, `-g` means GPUs where there are some. So does a comparison with NCCL.
fn gpus_to_use(options: &Options) -> Result<Option<usize>> {
    let suggests_gpus = options.against.is_some() || options.ranks_per_thread.is_some();
    let needs_host = options.write_inputs || options.read_outputs;
    Ok(match options.memory {
        Some(MemoryKind::Cuda) => Some(gpu::count()?),
        None if suggests_gpus && !needs_host => gpu::count().ok(),
        None | Some(MemoryKind::Host) => None,
    })
}

fn count_ranks(
    options: &Options,
    processes: Option<usize>,
    per_process: usize,
    gpus: Option<usize>,
) -> Result<usize> {
    if per_process > MAX_RANKS {
        return Err(Failure::usage(format!(
            "-t times -g is {per_process}, but a process holds at most {MAX_RANKS} ranks"
        )));
    }
    let started = processes.map(|processes| processes * per_process);
    let ranks = match (started, options.ranks) {
        (Some(started), Some(ranks)) if ranks != started => {
            return Err(Failure::usage(format!(
                "{ranks} ranks are wanted, but the launcher's processes hold {started}"
            )));
        }
        (Some(ranks), _) | (None, Some(ranks)) => ranks,
        (None, None) if options.threads.or(options.ranks_per_thread).is_some() => per_process,
        (None, None) => gpus.unwrap_or(0).max(2),
    };
    if !ranks.is_multiple_of(per_process) {
        return Err(Failure::usage(format!(
            "--ranks is {ranks}, which is no multiple of -t times -g ({per_process})"
        )));
    }
    Ok(ranks)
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

/// A name is one cell of the table, and tells a column's figures from all others.
fn check_names(contenders: &[Contender]) -> Result<()> {
    for contender in contenders {
        let Contender::Plans { name, .. } = contender else {
            continue;
        };
        let is_taken = contenders.iter().filter(|it| it.name() == name).count() > 1
            || [Contender::AUTOMATIC, Contender::OTHER].contains(&name.as_str());
        if is_taken
            || name.is_empty()
            || name.contains(|c: char| c.is_whitespace() || c.is_control())
        {
            return Err(Failure::usage(format!(
                "{name:?} cannot name plans: a name is one word that no other column has"
            )));
        }
    }
    Ok(())
}
