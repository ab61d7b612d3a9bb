//! `ringfold explain`: the plan that a call would run, why that one, and what it costs.

mod picture;
mod text;

use std::path::PathBuf;

use super::{Failure, Result, bytes, number, print, save};
use crate::plan::Selection;
use crate::plan::cost::{self, Cost, Link, Load, Machine};
use crate::plan::{Plan, Topology};
use crate::raw::{ElementType, Format, Reduction};
use crate::{Algorithm, Collective, Config, Memory, Operator, Scenario};

/// The most ranks that the cost model is asked about.
const MOST_RANKS: usize = 4096;
const MOST_DRAWN: usize = 16;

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
    #[arg(long)]
    crowded: bool,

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
    let usage = |error: crate::Error| Failure::usage(error.to_string());
    let (scenario, machine) = (options.scenario().map_err(usage)?, options.machine());
    let selection = scenario.select().map_err(usage)?;
    let candidates = candidates(&scenario);
    if let Some(forced) = scenario
        .forced
        .filter(|&forced| forced != selection.algorithm())
    {
        let names = Vec::from_iter(
            candidates
                .iter()
                .flat_map(|it| it.forced)
                .map(Algorithm::name),
        )
        .join(", ");
        return Err(Failure::usage(format!(
            "{} has no {forced} algorithm for these hosts; choose from auto, {names}",
            scenario.collective
        )));
    }
    if let Some(path) = &options.svg {
        if scenario.topology.size() > MOST_DRAWN {
            return Err(Failure::usage(format!(
                "--svg draws {MOST_DRAWN} ranks at most"
            )));
        }
        let title = format!(
            "{} by {selection}",
            scenario.collective.name().replace('_', "-")
        );
        save(path, &picture::draw(&title, &scenario, &selection.plans()))?;
    }

    let (load, cost) = predict(&scenario, &selection, &machine);
    let (verdict, is_proved) = text::verdict(&scenario, &selection);
    let mut parts = vec![
        text::heading(&scenario, &selection),
        text::steps(&scenario, &selection, options.rank),
        text::figures(&scenario, &load, &cost) + &verdict,
    ];
    if scenario.forced.is_none() {
        let mut rows = Vec::new();
        for other in &candidates {
            let rival = other.select()?;
            let is_chosen = rival.algorithm() == selection.algorithm();
            rows.push((
                rival.algorithm(),
                is_chosen,
                if is_chosen {
                    cost
                } else {
                    predict(other, &rival, &machine).1
                },
            ));
        }
        parts.push(text::comparison(&scenario, &rows));
    }
    print(&parts.join("\n"))?;
    Ok(u8::from(!is_proved))
}

impl Options {
    fn scenario(&self) -> crate::Result<Scenario> {
        let invalid = |problem: String| Err(crate::Error::Invalid(problem));
        let topology = self
            .hosts
            .clone()
            .unwrap_or_else(|| Topology::one_host(self.ranks.unwrap_or(4)));
        let size = topology.size();
        if let Some(ranks) = self.ranks.filter(|&ranks| ranks != size) {
            return invalid(format!("--hosts has {size} ranks, but -n says {ranks}"));
        }
        if let Some(rank) = self.rank.filter(|&rank| rank >= size) {
            return invalid(format!("there is no rank {rank} among {size} ranks"));
        }
        let Some(format) = Format::of(self.datatype) else {
            return invalid("a struct has no size of its own; choose a number type".into());
        };
        let parts = if has_parts(self.collective) { size } else { 1 };
        let grain = parts * format.size();
        if self.size < grain && self.collective != Collective::Barrier {
            return invalid(format!(
                "--size must be {grain} bytes or more; a call of no elements sends nothing"
            ));
        }
        let mut config = Config::default();
        config.set("ALGO", &self.algo)?;
        Ok(Scenario {
            bytes: if self.collective == Collective::Barrier {
                0
            } else {
                self.size / grain * grain
            },
            format,
            reduction: match self.op {
                Operator::PreMulSum => Reduction::PreMulSum(crate::raw::Factor::from_bytes(
                    format,
                    &vec![0; format.size()],
                )?),
                operator => Reduction::Builtin(operator),
            },
            root: self.root,
            memory: if self.cuda {
                Memory::Device
            } else {
                Memory::Host
            },
            crowded: self.crowded,
            forced: config.algorithm,
            ..Scenario::new(self.collective, topology)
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

/// Whether a buffer has a part for each rank.
fn has_parts(collective: Collective) -> bool {
    use Collective::*;
    matches!(
        collective,
        ReduceScatter | AllGather | AllToAll | Gather | Scatter
    )
}

/// The scenario with each algorithm forced that would then run.
fn candidates(scenario: &Scenario) -> Vec<Scenario> {
    let forcing = |&algorithm| Scenario {
        forced: Some(algorithm),
        ..scenario.clone()
    };
    let obeyed = |it: &Scenario| {
        it.select()
            .is_ok_and(|selection| Some(selection.algorithm()) == it.forced)
    };
    Algorithm::ALL.iter().map(forcing).filter(obeyed).collect()
}

fn plan_of(selection: &Selection, rank: usize) -> Plan {
    selection
        .plan(rank)
        .expect("the rank is one of the scenario's")
}

/// Cuts the buffer as the host executor would, and asks the model.
fn predict(scenario: &Scenario, selection: &Selection, machine: &Machine) -> (Load, Cost) {
    let topology = &scenario.topology;
    let load = scenario.load(&plan_of(selection, 0));
    (
        load,
        cost::estimate(topology, |rank| plan_of(selection, rank), &load, machine),
    )
}

/// Parses `4x8`, `3,3,2` or `2x8,4`.
fn hosts(text: &str) -> Result<Topology, String> {
    let (mut labels, mut host) = (Vec::new(), 0);
    for group in text.split(',') {
        let (hosts, ranks) = group.split_once(['x', 'X', '×']).unwrap_or(("1", group));
        let parse = |text| {
            number::<1, MOST_RANKS>(text).map_err(|_| {
                format!("expected a layout such as 4x8 or 3,3,2, of up to {MOST_RANKS} ranks")
            })
        };
        let (hosts, ranks) = (parse(hosts)?, parse(ranks)?);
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
