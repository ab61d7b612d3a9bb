//! A whole run, as `--json` prints it.

use std::collections::BTreeMap;
use std::path::Path;

use ringfold::study::units::counted;
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::record::Record;

/// A benchmark's figures, and what they were measured on. It serialises as the JSON of `ringfold bench`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of Ringfold that measured.
    pub version: String,
    /// The ranks in all.
    pub ranks: usize,
    /// The processes that they were in.
    pub processes: usize,
    /// The threads in each process.
    pub threads: usize,
    /// The hosts that they were on.
    pub hosts: usize,
    #[serde(default)]
    pub(in crate::cli::bench) machines: Vec<Machine>,
    /// `host` or `cuda`.
    pub memory: String,
    /// The name of the first rank's GPU.
    pub gpu: Option<String>,
    /// The GPUs that a machine's ranks used.
    #[serde(default)]
    pub gpus: Option<usize>,
    /// The link that was asked for. Each record has the one that was used.
    pub link: String,
    pub(in crate::cli::bench) timing: Timing,
    /// The columns that were asked for.
    pub libraries: Vec<String>,
    pub(in crate::cli::bench) against: Option<Against>,
    /// The figures.
    pub results: Vec<Record>,
    /// The wrong elements in all, if any were checked.
    pub wrong: Option<u64>,
    /// Reasons not to trust some of the figures.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// The flags that shape the timing loop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timing {
    #[serde(default)]
    pub iterations: Option<usize>,
    pub grouped: usize,
    pub graph_replays: usize,
    pub blocking: String,
    pub average: String,
    pub unalign: usize,
    pub write_inputs: bool,
    pub read_outputs: bool,
    #[serde(default)]
    pub debug_build: bool,
}

/// The other library.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Against {
    pub path: String,
    pub version: String,
    /// Whether Ringfold was entered through its C functions too.
    #[serde(default)]
    pub same_entry: bool,
    /// Of the ratios, for each of our columns.
    pub geometric_mean: BTreeMap<String, Option<f64>>,
}

impl Against {
    pub fn new(path: &Path, version: String) -> Self {
        Self {
            path: path.display().to_string(),
            version,
            same_entry: cfg!(feature = "cuda"),
            geometric_mean: BTreeMap::new(),
        }
    }
}

impl Report {
    /// Refuses numbers that no run gives, and that could not be drawn.
    pub(in crate::cli::bench) fn validate(&self) -> Result<(), &'static str> {
        let is_time = |time: &f64| (1e-9..1e15).contains(time);
        let is_bandwidth = |bandwidth: &f64| (0.0..1e15).contains(bandwidth);
        let is_sound = |it: &Record| {
            is_time(&it.time_us)
                && it.batches_us.iter().all(is_time)
                && [it.algbw_gbps, it.busbw_gbps].iter().all(is_bandwidth)
                && it.bytes < 1 << 60
        };
        match self.results.iter().all(is_sound) {
            true => Ok(()),
            false => Err("it holds a time, size or bandwidth that is out of range"),
        }
    }

    /// The ranks and the memory, in a line.
    pub(super) fn setting(&self) -> String {
        let mut layout = counted(self.processes, "process");
        let ranks_per_thread = self.ranks / self.processes.saturating_mul(self.threads).max(1);
        if self.threads > 1 || ranks_per_thread > 1 {
            let threads = counted(self.threads, "thread");
            layout += &format!(" x {threads} x {}", counted(ranks_per_thread, "rank"));
        }
        let memory = match (&self.gpu, self.gpus) {
            (Some(name), Some(gpus)) => format!("CUDA memory ({gpus} x {name})"),
            (Some(name), None) => format!("CUDA memory ({name})"),
            (None, _) => "host memory".into(),
        };
        let ranks = counted(self.ranks, "rank");
        let hosts = counted(self.hosts, "host");
        format!(
            "{ranks} ({layout}) on {hosts}, {memory}, link {}",
            self.link
        )
    }
}

/// The warning that these figures deserve, if any.
pub fn noise_warning(records: &[Record]) -> Option<String> {
    let noisy = records.iter().filter(|record| record.noisy).count();
    (noisy > 0).then(|| {
        format!(
            "noise swamps the difference between the libraries in {}; measure again on an idle machine",
            counted(noisy, "comparison")
        )
    })
}
