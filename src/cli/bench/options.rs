//! The flags. The short ones, and their long names, are those of nccl-tests.

use std::path::PathBuf;

use clap::ValueEnum;

use super::case::Pattern;
use crate::cli::{Failure, Result, bytes, number};
use crate::config::MAX_RANKS;
use crate::raw::ElementType;
use crate::{Algorithm, Operator};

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
    /// send-receive, a form with uneven parts such as all-gather-uneven, or all
    #[arg(default_value = "all-reduce", value_delimiter = ',', value_parser = patterns)]
    pub collectives: Vec<Choice<Pattern>>,

    /// Ranks in all [default: -t times -g if given, else 2, or one for each GPU]
    #[arg(long, help_heading = "Ranks", value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    pub ranks: Option<usize>,
    /// Threads in each process [default: 1]
    #[arg(short = 't', long = "nthreads", help_heading = "Ranks", value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    pub threads: Option<usize>,
    /// Ranks that each thread drives [default: 1]
    #[arg(short = 'g', long = "ngpus", help_heading = "Ranks", value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    pub seats: Option<usize>,
    /// Where the buffers live [default: host; with --against, cuda if there is a GPU]
    #[arg(long, help_heading = "Ranks", value_parser = word::<Place>, value_name = "host|cuda")]
    pub memory: Option<Place>,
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
    /// Force an algorithm (ring, tree, direct, ...); several are timed side by side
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

    #[command(flatten)]
    foreign: Foreign,
}

/// The flags of nccl-tests that mean nothing here: each one's letter, long name, and the reason.
const FOREIGN: [(char, &str, &str); 11] = [
    ('p', "parallel_init", "ranks always join in parallel"),
    ('y', "stream_null", "each rank has a stream of its own"),
    (
        'C',
        "report_cputime",
        "only the time to completion is reported",
    ),
    ('I', "per_iter_timing", "iterations are timed in batches"),
    ('K', "per_iter_skip", "iterations are timed in batches"),
    ('S', "report_timestamps", "rows carry no timestamp"),
    ('M', "memory_report", "memory use is not reported"),
    ('R', "local_register", "buffers need no registering"),
    ('x', "cta_policy", "there is no such policy"),
    ('D', "device_implementation", "there is no device-side API"),
    ('V', "device_cta_count", "there is no device-side API"),
];

/// Accepts each of [`FOREIGN`] as 0, which is how scripts turn them off, and refuses any other value.
struct Foreign;

impl clap::Args for Foreign {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(FOREIGN.map(|(short, long, reason)| {
            let parse = move |text: &str| match text.trim() {
                "0" => Ok(()),
                _ => Err(format!("nccl-tests' -{short} means nothing here: {reason}")),
            };
            let flag = clap::Arg::new(long).short(short).long(long).hide(true);
            flag.num_args(0..=1)
                .default_missing_value("1")
                .value_parser(parse)
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Foreign {
    fn from_arg_matches(_: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, _: &clap::ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Place {
    #[value(alias = "cpu")]
    Host,
    #[value(aliases = ["gpu", "device"])]
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Link {
    Auto,
    #[value(aliases = ["shared", "pinned"])]
    Shm,
    #[value(alias = "socket")]
    Tcp,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Average {
    #[value(name = "0")]
    First,
    #[value(name = "1", aliases = ["mean", "avg"])]
    Mean,
    #[value(name = "2", alias = "min")]
    Least,
    #[value(name = "3", alias = "max")]
    Greatest,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Blocking {
    #[value(name = "0")]
    No,
    #[value(name = "1")]
    Barrier,
    #[value(name = "2")]
    Wait,
    #[value(name = "3")]
    UntimedBarrier,
}

/// An algorithm, or `None` to select for each call.
pub type Forced = Option<Algorithm>;

/// One value, or all of them.
#[derive(Clone, Copy)]
pub enum Choice<T> {
    All,
    One(T),
}

impl<T: Copy + PartialEq> Choice<T> {
    /// The values chosen, each once.
    pub fn expand(choices: &[Self], all: impl IntoIterator<Item = T>) -> Vec<T> {
        let (all, mut chosen) = (Vec::from_iter(all), Vec::new());
        for choice in choices {
            let values = if let Self::One(value) = choice {
                std::slice::from_ref(value)
            } else {
                &all
            };
            for value in values {
                if !chosen.contains(value) {
                    chosen.push(*value);
                }
            }
        }
        chosen
    }
}

impl Options {
    /// The most sizes in a table.
    const MAX_SIZES: usize = 10_000;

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

/// The name under which a flag takes this value.
pub fn name_of(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map_or_else(String::new, |value| value.get_name().into())
}

fn word<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text.trim(), true).map_err(|_| {
        format!(
            "choose from {}",
            Vec::from_iter(T::value_variants().iter().map(name_of)).join(", ")
        )
    })
}

/// Parses `all`, or else the text in lower case without its separators.
fn choice<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Choice<T>, String> {
    match text
        .trim()
        .to_lowercase()
        .replace(['-', '_', ' '], "")
        .as_str()
    {
        "all" => Ok(Choice::All),
        plain => parse(plain).map(Choice::One),
    }
}

/// Finds a value by its own name or by another.
fn named<T: Copy + std::fmt::Display>(
    plain: &str,
    all: &[T],
    others: &[(&str, &str)],
) -> Result<T, String> {
    let plain = others
        .iter()
        .find(|other| other.0 == plain)
        .map_or(plain, |other| other.1);
    let names = Vec::from_iter(all.iter().map(T::to_string));
    let found = names.iter().position(|name| name.replace('_', "") == plain);
    found
        .map(|at| all[at])
        .ok_or_else(|| format!("choose from {}, all", names.join(", ")))
}

fn patterns(text: &str) -> Result<Choice<Pattern>, String> {
    let others = [
        ("sendrecv", "sendreceive"),
        ("bcast", "broadcast"),
        ("allgatherv", "allgatheruneven"),
        ("reducescatterv", "reducescatteruneven"),
        ("alltoallv", "alltoalluneven"),
        ("gatherv", "gatheruneven"),
        ("scatterv", "scatteruneven"),
    ];
    choice(text, |plain| named(plain, &Pattern::all(), &others))
}

pub fn all_types() -> Vec<ElementType> {
    ElementType::ALL
        .iter()
        .copied()
        .filter(|&kind| kind != ElementType::Opaque)
        .collect()
}

fn types(text: &str) -> Result<Choice<ElementType>, String> {
    let others = [
        ("half", "f16"),
        ("float", "f32"),
        ("double", "f64"),
        ("int", "i32"),
    ];
    choice(text, |plain| match plain {
        "float" | "int" => named(plain, &all_types(), &others),
        _ => named(
            &plain
                .replace("uint", "u")
                .replace("int", "i")
                .replace("float", "f")
                .replace("fp", "f"),
            &all_types(),
            &others,
        ),
    })
}

pub fn all_operators() -> Vec<Operator> {
    Operator::ALL
        .iter()
        .copied()
        .filter(|&operator| operator != Operator::Custom)
        .collect()
}

fn operators(text: &str) -> Result<Choice<Operator>, String> {
    let others = [
        ("prod", "product"),
        ("avg", "mean"),
        ("average", "mean"),
        ("mulsum", "premulsum"),
    ];
    choice(text, |plain| named(plain, &all_operators(), &others))
}

fn root(text: &str) -> Result<Choice<usize>, String> {
    match text.trim() {
        "-1" => Ok(Choice::All),
        text => choice(text, |_| {
            text.parse().map_err(|_| "expected a rank, or all".into())
        }),
    }
}

fn algorithm(text: &str) -> crate::Result<Forced> {
    let mut config = crate::Config::default();
    config.set("algo", text).map(|()| config.algorithm)
}
