//! The flags. The short ones, and their long names, are those of nccl-tests.

mod unused;
mod values;

use std::path::PathBuf;

use ringfold::Operator;
use ringfold::config::MAX_RANKS;
use ringfold::raw::ElementType;

use unused::Unused;
pub use values::{Average, Blocking, Choice, Link, MemoryKind, Pattern};
use values::{Forced, algorithm, operators, patterns, root, types, word};
pub use values::{all_operators, all_types, name_of};

use crate::cli::failure::{Failure, Result};
use crate::cli::parse::{bytes, number};

const MANY: usize = 1_000_000_000;

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:
  ringfold bench
  ringfold bench all-gather reduce-scatter --ranks 4 -b 1K -e 64M -f 4 -d bf16 --link tcp
  ringfold bench --against /usr/lib/libnccl.so.2 -t 2 --plot nccl.svg"
)]
pub struct Options {
    /// all-reduce, reduce-scatter, all-gather, broadcast, reduce, all-to-all, gather, scatter, barrier,
    /// send-receive, scan, exclusive-scan, a form with uneven parts such as all-gather-uneven, or all [default: all-reduce]
    #[arg(value_delimiter = ',', value_parser = patterns)]
    pub collectives: Vec<Choice<Pattern>>,

    /// Ranks in all [default: -t times -g if given, else 2, or one for each GPU]
    #[arg(long, help_heading = "Ranks", value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    pub ranks: Option<usize>,
    /// Threads in each process [default: 1]
    #[arg(short = 't', long = "nthreads", help_heading = "Ranks", value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    pub threads: Option<usize>,
    /// Ranks that each thread drives [default: 1]
    #[arg(short = 'g', long = "ngpus", help_heading = "Ranks", value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    pub ranks_per_thread: Option<usize>,
    /// Where the buffers live [default: host; with -g or --against, cuda if there is a GPU]
    #[arg(long, help_heading = "Ranks", value_parser = word::<MemoryKind>, value_name = "host|cuda")]
    pub memory: Option<MemoryKind>,
    /// auto takes the fastest; shm keeps GPUs from reaching each other directly; tcp uses only sockets
    #[arg(long, help_heading = "Ranks", default_value = "auto", value_parser = word::<Link>, value_name = "auto|shm|tcp")]
    pub link: Link,

    /// First size [default: 8]
    #[arg(short = 'b', long = "minbytes", help_heading = "Calls", value_name = "SIZE", value_parser = bytes)]
    pub first: Option<usize>,
    /// Last size [default: 32M]
    #[arg(short = 'e', long = "maxbytes", help_heading = "Calls", value_name = "SIZE", value_parser = bytes)]
    pub last: Option<usize>,
    /// Add this to get the next size
    #[arg(short = 'i', long = "stepbytes", help_heading = "Calls", value_name = "SIZE", value_parser = bytes)]
    pub step: Option<usize>,
    /// Multiply by this to get the next size [default: 2, unless -i is given]
    #[arg(short = 'f', long = "stepfactor", help_heading = "Calls", value_name = "N", value_parser = number::<1, MANY>)]
    pub factor: Option<usize>,
    /// Element types by our names or nccl-tests' (f32, bf16, u8, half, int64, ...), or all
    #[arg(short = 'd', long = "datatype", help_heading = "Calls", default_value = "f32", value_delimiter = ',', value_parser = types)]
    pub types: Vec<Choice<ElementType>>,
    /// sum, prod, min, max, avg, mulsum, or, and, xor, or all
    #[arg(short = 'o', long = "op", help_heading = "Calls", default_value = "sum", value_delimiter = ',', value_parser = operators)]
    pub operators: Vec<Choice<Operator>>,
    /// The root's rank, or all
    #[arg(short = 'r', long, help_heading = "Calls", default_value = "0", value_parser = root, allow_negative_numbers = true)]
    pub root: Choice<usize>,
    /// Start the buffers this many elements past an aligned address
    #[arg(short = 'u', long, help_heading = "Calls", default_value = "0", value_name = "N", value_parser = number::<0, 4096>)]
    pub unalign: usize,
    /// Force an algorithm (auto, ring, tree, direct, ...); several are timed side by side
    #[arg(long = "algo", help_heading = "Calls", value_name = "NAME", value_delimiter = ',', value_parser = algorithm)]
    pub algorithms: Vec<Forced>,
    /// Also time this library with NCCL's interface, and print the ratios
    #[arg(long, help_heading = "Calls", value_name = "PATH/libnccl.so.2")]
    pub against: Option<PathBuf>,

    /// Timed iterations [default: enough for 5 ms, five times over, of which the median counts]
    #[arg(short = 'n', long = "iters", help_heading = "Timing", value_name = "N", value_parser = number::<1, MANY>)]
    pub iterations: Option<usize>,
    /// Iterations before the timed ones
    #[arg(short = 'w', long = "warmup_iters", help_heading = "Timing", default_value = "1", value_name = "N", value_parser = number::<0, MANY>)]
    pub warm_up: usize,
    /// Calls that each iteration makes as one group
    #[arg(short = 'm', long = "agg_iters", help_heading = "Timing", default_value = "1", value_name = "N", value_parser = number::<1, 4096>)]
    pub grouped: usize,
    /// Times to go through the table; 0 never stops
    #[arg(short = 'N', long = "run_cycles", help_heading = "Timing", default_value = "1", value_name = "N", value_parser = number::<0, MANY>)]
    pub cycles: usize,
    /// Whose time counts: 0 rank 0's, 1 the mean, 2 the least, 3 the greatest
    #[arg(short = 'a', long, help_heading = "Timing", default_value = "1", value_name = "0..3", value_parser = word::<Average>)]
    pub average: Average,
    /// After each iteration: 0 go on, 1 wait for it and meet at a barrier, 2 only wait, 3 as 1 with the barrier untimed
    #[arg(short = 'z', long, help_heading = "Timing", default_value = "0", value_name = "0..3", value_parser = word::<Blocking>)]
    pub blocking: Blocking,
    /// Capture the iterations as a CUDA graph, and replay it this many times
    #[arg(short = 'G', long = "cudagraph", help_heading = "Timing", default_value = "0", value_name = "N", value_parser = number::<0, MANY>)]
    pub replays: usize,
    /// Calls to check for each figure, each on new data
    #[arg(short = 'c', long = "check", help_heading = "Timing", default_value = "1", value_name = "N", value_parser = number::<0, MANY>)]
    pub checks: usize,
    /// Fail if a row takes longer than this; 0 sets no limit
    #[arg(short = 'T', long, help_heading = "Timing", default_value = "0", value_name = "SECONDS", value_parser = number::<0, MANY>)]
    pub timeout: usize,
    /// Write the input before each call, as a real program does, and time that too
    #[arg(long, help_heading = "Timing")]
    pub write_inputs: bool,
    /// Read the output after each call, and time that too
    #[arg(long, help_heading = "Timing")]
    pub read_outputs: bool,

    /// Print JSON in place of the table
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Write the JSON to a file
    #[arg(
        short = 'J',
        long = "output_file",
        help_heading = "Output",
        value_name = "FILE.json"
    )]
    pub json_file: Option<PathBuf>,
    /// Draw latency and bandwidth
    #[arg(long, help_heading = "Output", value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,

    /// Measure nothing, and show the figures of an earlier run
    #[arg(long, help_heading = "Output", value_name = "FILE.json")]
    pub from: Option<PathBuf>,

    #[command(flatten)]
    unused: Unused,
}

impl Options {
    /// The most sizes in a table.
    const MAX_SIZES: usize = 10_000;

    pub fn patterns(&self) -> Vec<Pattern> {
        match self.collectives.is_empty() {
            true => vec![Pattern::even(ringfold::Collective::AllReduce)],
            false => Choice::expand(&self.collectives, Pattern::all()),
        }
    }

    pub fn sizes(&self) -> Result<Vec<usize>> {
        let first = self.first.unwrap_or(8.min(self.last.unwrap_or(8)));
        let last = self.last.unwrap_or(first.max(32 << 20));
        if first > last {
            return Err(Failure::usage(format!(
                "the first size (-b {first}) is above the last (-e {last})"
            )));
        }
        let next = |&size: &usize| match (self.factor, self.step) {
            (Some(factor @ 2..), _) => size.checked_mul(factor).map(|size| size.max(1)),
            (None, None) => size.checked_mul(2).map(|size| size.max(1)),
            (_, step) => size
                .checked_add(step.unwrap_or(1 << 20))
                .filter(|&next| next > size || size < last),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes = Vec::from_iter(sizes.take(Self::MAX_SIZES + 1));
        if sizes.len() > Self::MAX_SIZES {
            return Err(Failure::usage(format!(
                "that is over {} sizes; raise -i or use -f",
                Self::MAX_SIZES
            )));
        }
        Ok(sizes)
    }
}
