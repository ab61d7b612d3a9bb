//! One thread of the benchmark: the buffers of the ranks that it drives, and their communicators.

use ringfold::{Communicator, Launch, Max, Meeting, UniqueId};

use super::calls::buffers::RankBuffers;
use super::calls::case::Case;
use super::flags::{Average, Link, name_of};
use super::libraries::Library;
use super::libraries::nccl::{Id, Nccl};
use super::libraries::ours::Ringfold;
use super::report::machine::Machine;
use super::report::{Against, Report, Timing};
use super::setup::{Contender, Setup};
use crate::cli::failure::{Failure, Result};

/// This process among all of the benchmark's.
#[derive(Clone)]
pub struct Placement {
    meeting: Meeting,
    process: usize,
    /// Its number among the processes of its machine.
    local_process: usize,
    pub processes: usize,
}

impl Placement {
    pub fn alone(id: UniqueId) -> Self {
        Self {
            meeting: id.into(),
            process: 0,
            local_process: 0,
            processes: 1,
        }
    }
}

impl From<Launch> for Placement {
    fn from(launch: Launch) -> Self {
        Self {
            meeting: launch.meeting,
            process: launch.rank,
            local_process: launch.local_rank,
            processes: launch.size,
        }
    }
}

pub struct Worker<'a> {
    pub setup: &'a Setup,
    /// Every worker of every process, on the host. It serves for barriers, and to pool the figures.
    pub workers: Communicator,
    /// One for each contender. They are dropped before the buffers that their calls use.
    pub libraries: Vec<Box<dyn Library>>,
    pub ranks: Vec<RankBuffers>,
    /// Of the data of the latest check.
    pub seed: u64,
}

impl<'a> Worker<'a> {
    pub fn join(setup: &'a Setup, placement: &Placement, thread: usize) -> Result<Self> {
        let mut config = setup.config.clone();
        config.algorithm = None;
        config.shared_memory = true;
        config.host_id = None;
        let threads = setup.threads_per_process;
        let index = placement.process * threads + thread;
        let count = placement.processes * threads;
        let workers = Communicator::join(placement.meeting.clone(), index, count, &config)?;

        let bytes = setup.cases.iter().map(Case::bytes).max().unwrap_or(0);
        let first_local_rank =
            (placement.local_process * threads + thread) * setup.ranks_per_thread;
        let buffers = |offset| {
            let rank = index * setup.ranks_per_thread + offset;
            let device = setup.gpus.map(|gpus| (first_local_rank + offset) % gpus);
            RankBuffers::new(
                rank,
                device,
                bytes,
                setup.options.grouped,
                setup.options.unalign,
            )
        };
        let mut worker = Self {
            setup,
            workers,
            libraries: Vec::new(),
            ranks: (0..setup.ranks_per_thread)
                .map(buffers)
                .collect::<Result<_>>()?,
            seed: 0,
        };
        for contender in &setup.contenders {
            let library = worker.join_library(contender)?;
            worker.libraries.push(library);
        }
        Ok(worker)
    }

    fn join_library(&mut self, contender: &Contender) -> Result<Box<dyn Library>> {
        let setup = self.setup;
        let mut config = setup.config.clone();
        config.algorithm = None;
        let mut proof = None;
        match contender {
            Contender::Automatic => {}
            Contender::Forced(algorithm) => config.algorithm = Some(*algorithm),
            Contender::Plans { proof: plans, .. } => proof = Some(plans.clone()),
            Contender::Other(api) => {
                let id = self.share_id(|| Ok(api.new_id()?.0))?;
                let theirs = Nccl::join(api, Id(id), &self.ranks, setup.ranks);
                return Ok(Box::new(theirs.map_err(|it| explain_refusal(setup, it))?));
            }
        }
        let is_local = self.hosts() == 1;
        let id = self.share_id(|| match is_local {
            true => Ok(UniqueId::local()?.to_bytes()),
            false => Ok(UniqueId::with_config(&config)?.to_bytes()),
        })?;
        let id = UniqueId::from_bytes(id);
        let mut ours = Ringfold::join(id, &self.ranks, setup.ranks, &config, proof)?;
        if setup.options.link == Link::Shm && !ours.all_share_memory() {
            return Err(Failure::new(
                "--link shm: these ranks do not all share memory",
            ));
        }
        if setup.against.is_some() {
            ours.enter_through_c(&self.ranks);
        }
        Ok(Box::new(ours))
    }

    /// An id that the first worker makes.
    fn share_id(&mut self, make: impl FnOnce() -> Result<[u8; 128]>) -> Result<[u8; 128]> {
        let mut id = match self.workers.rank() {
            0 => make()?,
            _ => [0; 128],
        };
        self.workers.broadcast(&mut id, 0)?;
        Ok(id)
    }

    fn hosts(&self) -> usize {
        let members = self.workers.members().iter();
        members.map(|member| member.host + 1).max().unwrap_or(1)
    }

    /// The first worker gets a report that says what is measured and where, and has no figures yet.
    pub fn describe_run(&mut self) -> Result<Option<Report>> {
        let members = self.workers.members();
        let host = members[self.workers.rank()].host;
        let is_first_of_host = members[..self.workers.rank()]
            .iter()
            .all(|it| it.host != host);
        let machine = is_first_of_host.then(Machine::describe);
        let Some(machines) = self.workers.gather_values(&machine, &[0])? else {
            return Ok(None);
        };
        let setup = self.setup;
        let options = &setup.options;
        let against = match options.against.as_ref().zip(setup.against) {
            Some((path, api)) => Some(Against::new(path, api.version()?)),
            None => None,
        };
        Ok(Some(Report {
            version: env!("CARGO_PKG_VERSION").into(),
            ranks: setup.ranks,
            processes: setup.processes(),
            threads: setup.threads_per_process,
            hosts: self.hosts(),
            machines: machines.into_iter().flatten().collect(),
            memory: if setup.gpus.is_some() { "cuda" } else { "host" }.into(),
            gpu: self.ranks[0].gpu().map(|gpu| gpu.name()).transpose()?,
            gpus: setup.gpus.map(|gpus| gpus.min(setup.ranks)),
            link: match setup.config.shared_memory {
                true => name_of(&options.link),
                false => name_of(&Link::Tcp),
            },
            timing: Timing {
                iterations: options.iterations,
                grouped: options.grouped,
                graph_replays: options.replays,
                blocking: name_of(&options.blocking),
                average: name_of(&options.average),
                unalign: options.unalign,
                write_inputs: options.write_inputs,
                read_outputs: options.read_outputs,
                debug_build: cfg!(debug_assertions),
            },
            libraries: Vec::from_iter(setup.contenders.iter().map(|it| it.name().into())),
            against,
            results: Vec::new(),
            wrong: (options.checks > 0).then_some(0),
            warnings: Vec::new(),
        }))
    }

    /// Whether any worker says yes.
    pub fn any(&mut self, yes: bool) -> Result<bool> {
        let mut yes = [yes];
        self.workers.all_reduce(&mut yes, Max)?;
        Ok(yes[0])
    }

    /// Makes one time out of all workers' times. Every worker gets the same.
    pub fn pool(&mut self, seconds: f64, average: Average) -> Result<f64> {
        let mut all = vec![0.0; self.workers.size()];
        self.workers.all_gather((&[seconds], &mut all))?;
        Ok(match average {
            Average::First => all[0],
            Average::Mean => all.iter().sum::<f64>() / all.len() as f64,
            Average::Least => all.into_iter().fold(f64::INFINITY, f64::min),
            Average::Greatest => all.into_iter().fold(0.0, f64::max),
        })
    }

    pub fn leave(mut self) -> Result<()> {
        self.workers.barrier()?;
        self.libraries.into_iter().try_for_each(Library::close)?;
        Ok(self.workers.barrier()?)
    }
}

/// Adds the likely cause to NCCL's refusal to join.
fn explain_refusal(setup: &Setup, failure: Failure) -> Failure {
    let hint = match setup.gpus {
        None => "NVIDIA's NCCL needs a GPU",
        _ if setup.shares_gpus() => {
            "ranks that share a GPU need NCCL 2.30 or newer with NCCL_MULTI_RANK_GPU_ENABLE=1, or a process \
             each and --link tcp"
        }
        _ => return failure,
    };
    Failure::new(format!("{} ({hint})", failure.message))
}
