//! `ringfold explain`: the plan that a call would run, why that one, and what it costs.

use std::path::PathBuf;

use ringfold::plan::Topology;
use ringfold::plan::cost::{Link, Machine};
use ringfold::raw::{ElementType, Factor, Format, Reduction};
use ringfold::study::Explanation;
use ringfold::{Collective, Config, Memory, Operator, Scenario};

use super::failure::{Failure, Result};
use super::output::{print, save};
use super::parse::{bytes, number};

/// The most ranks that the cost model is asked about.
const MOST_RANKS: usize = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// all-reduce, reduce-scatter, all-gather, broadcast, reduce, all-to-all, gather, scatter or barrier
    collective: Collective,

    /// An algorithm to force, as RINGFOLD_ALGO does
    #[arg(long, value_name = "NAME", default_value = "auto")]
    algo: String,

    /// How many ranks, all on one host [default: 4]
    #[arg(short = 'n', long, value_name = "N", value_parser = number::<1, MOST_RANKS>)]
    ranks: Option<usize>,

    /// The ranks of each host: 4x8 is four hosts of eight, and 3,3,2 three hosts
    #[arg(long, value_name = "LAYOUT", value_parser = hosts)]
    hosts: Option<Topology>,

    /// The size of the whole buffer, with all ranks' parts
    #[arg(short, long, value_parser = bytes, default_value = "1M")]
    size: usize,

    /// The type of the elements
    #[arg(short, long, value_name = "TYPE", default_value = "f32")]
    datatype: ElementType,

    /// The operator
    #[arg(short, long, default_value = "sum")]
    op: Operator,

    /// The root
    #[arg(short, long, value_parser = number::<0, MOST_RANKS>, default_value = "0")]
    root: usize,

    /// Select for buffers on GPUs
    #[arg(long)]
    cuda: bool,

    /// Select for machines with more ranks than cores
    #[arg(long, alias = "crowded")]
    oversubscribed: bool,

    /// The network's latency in microseconds [default: that of loopback]
    #[arg(long, value_name = "US", value_parser = positive)]
    latency: Option<f64>,

    /// A host's bandwidth in gigabits a second [default: that of loopback]
    #[arg(long, value_name = "GBIT", value_parser = positive)]
    bandwidth: Option<f64>,

    /// List all the steps of this rank, and no other's
    #[arg(long, value_parser = number::<0, MOST_RANKS>)]
    rank: Option<usize>,

    /// Draw the plan
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<u8> {
    let scenario = options.scenario()?;
    let explanation = Explanation::of_built_in(&scenario)
        .and_then(|explanation| explanation.on(options.machine()).listing(options.rank))
        .map_err(Failure::usage)?;
    if let Some(path) = &options.svg {
        save(path, &explanation.svg().map_err(Failure::usage)?)?;
    }
    print(&explanation.to_string())?;
    Ok(u8::from(explanation.flaw().is_some()))
}

impl Options {
    fn scenario(&self) -> Result<Scenario> {
        let one_host = || Topology::one_host(self.ranks.unwrap_or(4));
        let topology = self.hosts.clone().unwrap_or_else(one_host);
        let ranks = topology.size();
        if let Some(asked) = self.ranks.filter(|&asked| asked != ranks) {
            let problem = format!("--hosts has {ranks} ranks, but -n says {asked}");
            return Err(Failure::usage(problem));
        }
        let no_size = || Failure::usage("a struct has no size of its own; choose a number type");
        let format = Format::of(self.datatype).ok_or_else(no_size)?;
        let mut config = Config::default();
        config.set("ALGO", &self.algo).map_err(Failure::usage)?;

        let mut scenario = Scenario::new(self.collective, topology);
        scenario.bytes = self.whole_bytes(ranks, format)?;
        scenario.format = format;
        scenario.reduction = self.reduction(format).map_err(Failure::usage)?;
        scenario.root = self.root;
        if self.cuda {
            scenario.memory = Memory::Device;
        }
        scenario.oversubscribed = self.oversubscribed;
        scenario.forced = config.algorithm;
        Ok(scenario)
    }

    /// `--size`, rounded down to whole elements in each part.
    fn whole_bytes(&self, ranks: usize, format: Format) -> Result<usize> {
        if self.collective == Collective::Barrier {
            return Ok(0);
        }
        let parts = if self.collective.has_parts() {
            ranks
        } else {
            1
        };
        let least = parts * format.size();
        if self.size < least {
            return Err(Failure::usage(format!(
                "--size must be {least} bytes or more; a call of no elements sends nothing"
            )));
        }
        Ok(self.size / least * least)
    }

    fn reduction(&self, format: Format) -> ringfold::Result<Reduction> {
        Ok(match self.op {
            // The factor's value has no effect on the plan.
            Operator::PreMulSum => {
                Reduction::PreMulSum(Factor::from_bytes(format, &vec![0; format.size()])?)
            }
            operator => Reduction::Builtin(operator),
        })
    }

    fn machine(&self) -> Machine {
        let loopback = Machine::MEASURED.network;
        let latency = self
            .latency
            .map_or(loopback.latency, |micros| micros * 1e-6);
        let per_byte = self
            .bandwidth
            .map_or(loopback.per_byte, |gigabits| 8e-9 / gigabits);
        Machine {
            network: Link {
                latency,
                gap: loopback.gap.min(latency),
                per_byte,
            },
            ..Machine::MEASURED
        }
    }
}

/// Parses `4x8`, `3,3,2` or `2x8,4`.
fn hosts(text: &str) -> Result<Topology, String> {
    let mut labels = Vec::new();
    let mut host = 0;
    for group in text.split(',') {
        let (hosts, ranks) = group.split_once(['x', 'X', '×']).unwrap_or(("1", group));
        let parse = |text| {
            number::<1, MOST_RANKS>(text).map_err(|_| {
                format!("expected a layout such as 4x8 or 3,3,2, of up to {MOST_RANKS} ranks")
            })
        };
        let hosts = parse(hosts)?;
        let ranks = parse(ranks)?;
        if labels.len() + hosts * ranks > MOST_RANKS {
            return Err(format!("the cost model reaches {MOST_RANKS} ranks"));
        }
        labels.extend((0..hosts * ranks).map(|rank| host + rank / ranks));
        host += hosts;
    }
    Ok(Topology::new(labels))
}

fn positive(text: &str) -> Result<f64, String> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (1e-3..=1e9).contains(number));
    number.ok_or_else(|| "expected a number from 0.001 to 1000000000, with no unit".into())
}
