//! Learning a process's rank, and where to meet, from the launcher that started it.

use super::config::variable;
use super::id::{Meeting, UniqueId};
use crate::os;
use crate::types::error::{Error, Result};

/// A process's place in a job, as its launcher describes it in the environment.
///
/// `ringfold run`, torchrun, Open MPI, MPICH and Slurm's `srun` are understood. A job on one host needs
/// nothing set. One on several needs `RINGFOLD_TOKEN` and, under `mpirun`, `RINGFOLD_ADDRESS`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// This process's place among those on its host; 0 if the launcher does not say.
    pub local_rank: usize,
    /// Where the ranks meet.
    pub meeting: Meeting,
}

/// The variables that one launcher sets.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// How many ranks are on this host.
    local_size: &'static str,
    /// Between them, these tell one job from another on the same host.
    job: &'static [&'static str],
}

/// The innermost first: a launcher started by another inherits that one's variables.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        rank: "RINGFOLD_RANK",
        size: "RINGFOLD_SIZE",
        local_rank: "RINGFOLD_LOCAL_RANK",
        local_size: "",
        job: &[],
    },
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    // MPICH and Intel MPI. `srun --mpi=pmi2` sets the first two as well, but not the others.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &[],
    },
    // A batch script has a SLURM_PROCID too, but only a step has this size.
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launch {
    /// Reads the environment; `None` if no launcher started this process.
    pub fn from_env() -> Result<Option<Self>> {
        let environment = Environment {
            variable: &variable,
            was_set_at_launch: &os::was_set_at_launch,
        };
        environment.launch()
    }
}

/// The rank and the size that one launcher's variables give.
struct Claim {
    launcher: &'static Launcher,
    rank: usize,
    size: usize,
}

impl std::fmt::Display for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Launcher { rank, size, .. } = self.launcher;
        write!(f, "{rank}={} and {size}={}", self.rank, self.size)
    }
}

/// Where the variables come from. Tests supply their own.
pub(crate) struct Environment<'a> {
    pub variable: &'a dyn Fn(&str) -> Result<Option<String>>,
    /// See [`os::was_set_at_launch`].
    pub was_set_at_launch: &'a dyn Fn(&str, &str) -> Option<bool>,
}

impl Environment<'_> {
    fn text(&self, name: &str) -> Result<Option<String>> {
        if name.is_empty() {
            Ok(None)
        } else {
            (self.variable)(name)
        }
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>> {
        let invalid =
            |text| Error::Invalid(format!("{name}: {text:?} is not a whole number in range"));
        self.text(name)?
            .map(|text| text.parse().map_err(|_| invalid(text)))
            .transpose()
    }

    pub fn launch(&self) -> Result<Option<Launch>> {
        let Some(Claim {
            launcher,
            rank,
            size,
        }) = self.innermost()?
        else {
            return Ok(None);
        };
        Ok(Some(Launch {
            rank,
            size,
            local_rank: self.number(launcher.local_rank)?.unwrap_or(0),
            meeting: self.meeting(launcher, size)?,
        }))
    }

    /// What `launcher`'s variables say, if they are set.
    fn claim(&self, launcher: &'static Launcher) -> Result<Option<Claim>> {
        let has_rank = self.text(launcher.rank)?.is_some();
        let has_size = self.text(launcher.size)?.is_some();
        if launcher.rank == "RINGFOLD_RANK" && has_rank != has_size {
            return Err(Error::Invalid(
                "set both RINGFOLD_RANK and RINGFOLD_SIZE, or neither".into(),
            ));
        }
        let is_set_by_slurm = launcher.rank == "PMI_RANK"
            && self.text(launcher.local_size)?.is_none()
            && self.text("SLURM_STEP_NUM_TASKS")?.is_some();
        if !has_rank || !has_size || is_set_by_slurm {
            return Ok(None);
        }
        let rank = self.number(launcher.rank)?.unwrap_or(0);
        let size = self.number(launcher.size)?.unwrap_or(0);
        super::peer_info::check_rank(rank, size).map_err(|error| {
            Error::Invalid(format!("{} and {}: {error}", launcher.rank, launcher.size))
        })?;
        Ok(Some(Claim {
            launcher,
            rank,
            size,
        }))
    }

    /// The claim of the launcher that started this process.
    fn innermost(&self) -> Result<Option<Claim>> {
        let mut claims = LAUNCHERS.iter().filter_map(|it| self.claim(it).transpose());
        let Some(first) = claims.next().transpose()? else {
            return Ok(None);
        };
        // Not only torchrun sets RANK and WORLD_SIZE: a pod exports them to everything that runs in it.
        if first.launcher.rank != "RANK" || self.text("TORCHELASTIC_RUN_ID")?.is_some() {
            return Ok(Some(first));
        }
        // A launcher that started more processes than WORLD_SIZE may have given them all the same RANK.
        let Some(other) = claims.flatten().next().filter(|it| it.size > first.size) else {
            return Ok(Some(first));
        };
        match (self.was_set_at_launch)(first.launcher.rank, other.launcher.rank) {
            Some(false) => Ok(Some(first)),
            Some(true) if first.size == 1 => Ok(Some(other)),
            _ => Err(Error::Invalid(format!(
                "two launchers disagree on this process: {first}, but {other}; unset one pair, or set \
                 RINGFOLD_RANK and RINGFOLD_SIZE, which outrank both"
            ))),
        }
    }

    fn meeting(&self, launcher: &Launcher, size: usize) -> Result<Meeting> {
        if let Some(id) = self.text("RINGFOLD_ID")? {
            return id
                .parse()
                .map(Meeting::Id)
                .map_err(|error| Error::Invalid(format!("RINGFOLD_ID: {error}")));
        }
        if let Some(address) = self.text("RINGFOLD_ADDRESS")? {
            return Ok(address.into());
        }
        if size == 1 || self.text(launcher.local_size)? == Some(size.to_string()) {
            return Ok(UniqueId::for_job(&self.job_name(launcher)?).into());
        }
        if let (Some(host), Some(port)) = (
            self.text("MASTER_ADDR")?,
            self.number::<u16>("MASTER_PORT")?,
        ) {
            // PyTorch's own store holds MASTER_PORT.
            let port = port.checked_add(1).unwrap_or(u16::MAX - 1);
            let host = host.trim_matches(['[', ']']);
            return Ok(if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            }
            .into());
        }
        if let ("SLURM_PROCID", Some(nodes)) = (launcher.rank, self.text("SLURM_STEP_NODELIST")?) {
            let number = |name| {
                self.number::<u32>(name)
                    .map(|number| u64::from(number.unwrap_or(0)))
            };
            // Below the ports that the system hands out by itself.
            let port = 20_000 + (number("SLURM_JOB_ID")? * 31 + number("SLURM_STEP_ID")?) % 9_000;
            return Ok(format!("{}:{port}", first_host(&nodes)).into());
        }
        Err(Error::Invalid(format!(
            "{} is {size}, but nothing says where the ranks meet; on every rank, set RINGFOLD_ADDRESS to \
             host:port on rank 0's host and, unless that is loopback, RINGFOLD_TOKEN to a secret",
            launcher.size
        )))
    }

    fn job_name(&self, launcher: &Launcher) -> Result<String> {
        let parts = launcher
            .job
            .iter()
            .filter_map(|name| self.text(name).transpose());
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if parts.is_empty() {
            return Ok(format!(
                "{} {}",
                launcher.rank,
                os::launcher_pid(self.number("PMI_FD")?)
            ));
        }
        Ok(format!("{} {parts:?}", launcher.rank))
    }
}

/// The first host in one of Slurm's lists: `gpu[07-09,12]-ib,cpu3` starts with `gpu07-ib`.
fn first_host(list: &str) -> String {
    let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
    match rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((ranges, rest)) => [
            plain,
            ranges.split([',', '-']).next().unwrap_or(""),
            &first_host(rest),
        ]
        .concat(),
        None => plain.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(variables: &str) -> Result<Option<Launch>> {
        launch_knowing(variables, Some(true))
    }

    fn launch_knowing(variables: &str, was_set: Option<bool>) -> Result<Option<Launch>> {
        let pairs = || {
            variables
                .split_whitespace()
                .filter_map(|pair| pair.split_once('='))
        };
        Environment {
            variable: &|name| {
                Ok(pairs()
                    .find(|pair| pair.0 == name)
                    .map(|pair| pair.1.to_owned()))
            },
            was_set_at_launch: &|_, _| was_set,
        }
        .launch()
    }

    fn meeting(variables: &str) -> Meeting {
        launch(variables).unwrap().unwrap().meeting
    }

    #[test]
    fn a_batch_script_is_not_a_launch() {
        assert_eq!(
            launch("SLURM_PROCID=0 SLURM_NTASKS=8 WORLD_SIZE=8"),
            Ok(None)
        );
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let found = launch(
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 \
             MASTER_ADDR=fd00::1 MASTER_PORT=29500",
        );
        assert_eq!(
            found,
            Ok(Some(Launch {
                rank: 5,
                size: 8,
                local_rank: 1,
                meeting: "[fd00::1]:29501".into()
            }))
        );
    }

    #[test]
    fn a_pods_rank_does_not_hide_the_launcher_inside_it() {
        for other in [
            "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4",
            "PMI_RANK=2 PMI_SIZE=4",
            "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4",
        ] {
            let place = |ours: &str, was_set| {
                let variables = format!("RINGFOLD_ADDRESS=localhost:1 {other} {ours}");
                let launch = launch_knowing(&variables, was_set)?.unwrap();
                Ok::<_, Error>((launch.rank, launch.size))
            };
            let alone = "RANK=0 WORLD_SIZE=1";
            assert_eq!(place(alone, Some(true)), Ok((2, 4)));
            assert_eq!(place(alone, Some(false)), Ok((0, 1)));
            let torchrun = "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=none";
            assert_eq!(place(torchrun, Some(true)), Ok((0, 1)));
            assert_eq!(place("RANK=9 WORLD_SIZE=16", Some(true)), Ok((9, 16)));
            for (ours, was_set) in [(alone, None), ("RANK=0 WORLD_SIZE=2", Some(true))] {
                let message = place(ours, was_set).unwrap_err().to_string();
                for pair in [ours, other] {
                    assert!(message.contains(&pair.replace(' ', " and ")), "{message}");
                }
            }
        }
    }

    #[test]
    fn ranks_on_one_host_derive_one_id_for_each_job() {
        for (rank, rest, job) in [
            ("RANK", "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", "MASTER_PORT"),
            (
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2",
                "PMIX_NAMESPACE",
            ),
            (
                "SLURM_PROCID",
                "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 PMI_RANK=0 PMI_SIZE=2",
                "SLURM_STEP_ID",
            ),
        ] {
            let of = |number, name| meeting(&format!("{rank}={number} {rest} {job}={name}"));
            assert!(matches!(of(0, 7), Meeting::Id(_)));
            assert_eq!(of(0, 7), of(1, 7));
            assert_ne!(of(0, 7), of(0, 8));
        }
    }

    #[test]
    fn slurm_meets_on_the_first_node() {
        let step =
            "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_JOB_ID=10";
        assert_eq!(
            meeting(&format!("{step} SLURM_STEP_NODELIST=gpu[07-09,12]-ib,cpu3")),
            "gpu07-ib:20310".into()
        );
        assert_eq!(first_host("a,b[1-2]"), "a");
    }

    #[test]
    fn what_is_missing_or_wrong_is_named() {
        for (variables, expected) in [
            (
                "PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2",
                "RINGFOLD_ADDRESS",
            ),
            ("RINGFOLD_RANK=0", "RINGFOLD_SIZE"),
            ("RANK=two WORLD_SIZE=4", "RANK: \"two\""),
            ("RANK=4 WORLD_SIZE=4", "no rank 4"),
            (
                "RINGFOLD_RANK=0 RINGFOLD_SIZE=2 RINGFOLD_ID=abc",
                "this has 3",
            ),
        ] {
            let message = launch(variables).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
