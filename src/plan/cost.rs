//! The cost model: plays plans against a clock.
//!
//! A message of b bytes keeps its sender busy for gap + b·β, and can be used α + b·β after it was begun.
//! Each operand after a reduction's first costs γ a byte. Ranks take their steps in the executors' order, so
//! the gain from pipelining tiles needs no formula of its own. With no gap, and one tile, the results are
//! the textbook's formulas.
//!
//! Every rank has a core, queues never fill, and the ranks of a host share one network port.

use std::collections::{HashMap, VecDeque};

use crate::plan::cursor::Cursor;
use crate::plan::definition::Plan;
use crate::plan::step::{Place, Step};
use crate::plan::topology::Topology;
use crate::types::element::Form;

/// The most sources and sinks, in all ranks' plans, that are held in memory at once.
const MOST_OPERANDS: usize = 500_000;

/// One kind of link. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// α: the time that an empty message takes.
    pub latency: f64,
    /// The part of that for which its sender is busy.
    pub gap: f64,
    /// β: the time that each byte adds.
    pub per_byte: f64,
}

/// What plans run on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    /// Between the ranks of a host.
    pub local: Link,
    /// Between hosts.
    pub network: Link,
    /// γ: the seconds that it takes to reduce one byte of an operand.
    pub reduce_per_byte: f64,
}

impl Machine {
    /// Fitted to shared memory and loopback TCP between two cores of an AMD EPYC. The gaps, and γ's share
    /// of the time for a byte, are estimates.
    pub const MEASURED: Self = Self {
        local: Link {
            latency: 0.24e-6,
            gap: 0.1e-6,
            per_byte: 0.08e-9,
        },
        network: Link {
            latency: 9.6e-6,
            gap: 4e-6,
            per_byte: 0.46e-9,
        },
        reduce_per_byte: 0.02e-9,
    };

    /// On this, time counts rounds.
    const ROUNDS: Self = {
        let link = Link {
            latency: 1.0,
            gap: 0.0,
            per_byte: 0.0,
        };
        Self {
            local: link,
            network: link,
            reduce_per_byte: 0.0,
        }
    };
}

/// The data that plans move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// The elements in all chunks together.
    pub elements: usize,
    /// The elements in a chunk, for as long as they last.
    pub chunk: usize,
    /// The tiles that a chunk is cut into.
    pub tiles: usize,
    /// The bytes of an element as a term, as a partial sum, and complete.
    pub widths: [usize; 3],
}

impl Load {
    const NOTHING: Self = Self {
        elements: 0,
        chunk: 0,
        tiles: 1,
        widths: [0; 3],
    };

    /// A load of `elements` elements of `element_bytes` each, cut evenly into the chunks of `plan`, and
    /// each chunk into `tiles` tiles. Partial sums are as wide as elements.
    ///
    /// For an all-to-all, `elements` counts the inputs of all ranks together.
    pub fn new(plan: &Plan, elements: usize, element_bytes: usize, tiles: usize) -> Self {
        Self {
            elements,
            chunk: elements.div_ceil(plan.chunks().max(1)),
            tiles: tiles.max(1),
            widths: [element_bytes; 3],
        }
    }

    /// The bytes in all of a step's chunks.
    fn bytes(&self, step: &Step, form: Form) -> usize {
        let len = |&chunk: &usize| {
            self.chunk
                .min(self.elements.saturating_sub(chunk * self.chunk))
        };
        step.chunks().iter().map(len).sum::<usize>() * self.widths[form as usize]
    }
}

/// What a collective is predicted to cost.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cost {
    /// The longest chain of messages, for one tile, in which each has to wait for the one before.
    pub rounds: usize,
    /// The most messages that a rank sends for one tile.
    pub messages: usize,
    /// The most bytes that a rank sends.
    pub bytes: usize,
    /// The most bytes that a host sends over the network.
    pub network_bytes: usize,
    /// The time until the last rank is done.
    pub seconds: f64,
    /// Whether the plans were too large to hold, so that a few ranks stood for all.
    pub sampled: bool,
}

/// Predicts the cost of the plans that `plan_of` gives for each rank, which [`check`](super::check) accepts.
///
/// Memory is bounded. Where the plans are too large, as those with a chunk for each of hundreds of ranks
/// are, only some ranks are played, and the others are taken to keep up with them.
pub fn estimate(
    topology: &Topology,
    plan_of: impl Fn(usize) -> Plan,
    load: &Load,
    machine: &Machine,
) -> Cost {
    let mut operands = 0;
    let fits = |plan: Plan| {
        operands += plan
            .steps()
            .iter()
            .map(|step| step.sources.len() + step.sinks.len() + step.chunks().len() / 4)
            .sum::<usize>();
        (operands <= MOST_OPERANDS).then_some(plan)
    };
    match (0..topology.size())
        .map(&plan_of)
        .map(fits)
        .collect::<Option<Vec<Plan>>>()
    {
        Some(plans) => of_all(topology, &plans, load, machine),
        None => of_sample(topology, &plan_of, load, machine),
    }
}

/// Calls `on_step` with each rank's steps on one tile, and the round that each is in. A message's sending
/// is visited before its receipt.
pub fn schedule<'p>(plans: &'p [Plan], mut on_step: impl FnMut(usize, &'p Step, usize)) {
    let topology = Topology::one_host(plans.len());
    let setting = Setting {
        topology: &topology,
        load: &Load::NOTHING,
        machine: &Machine::ROUNDS,
        shares: &[1.0],
    };
    setting.play(plans, 1, |rank, step, time| {
        on_step(rank, step, time as usize)
    });
}

fn of_all(topology: &Topology, plans: &[Plan], load: &Load, machine: &Machine) -> Cost {
    let traffic = |&rank: &usize| Traffic::of(topology, rank, &plans[rank], load);
    let hosts = Vec::from_iter(
        topology
            .hosts()
            .iter()
            .map(|ranks| Vec::from_iter(ranks.iter().map(traffic))),
    );
    let shares = Vec::from_iter(hosts.iter().map(|ranks| Traffic::sharers(ranks)));
    let setting = Setting {
        topology,
        load,
        machine,
        shares: &shares,
    };
    let lag = plans.iter().map(|plan| plan.longest_lag).max().unwrap_or(0);
    let mut rounds = 0;
    schedule(plans, |_, _, round| rounds = rounds.max(round));
    let seconds = extrapolate(load.tiles, lag, |tiles| {
        setting.play(plans, tiles, |_, _, _| {})
    });
    Traffic::cost(&hosts, rounds, seconds, false)
}

/// Plays the ranks of the first host, or a few of them if it is the only one, each on its own.
fn of_sample(
    topology: &Topology,
    plan_of: &dyn Fn(usize) -> Plan,
    load: &Load,
    machine: &Machine,
) -> Cost {
    let home = &topology.hosts()[0];
    let stride = if topology.hosts().len() == 1 {
        home.len().div_ceil(4)
    } else {
        1
    };
    let sample = || {
        home.iter()
            .step_by(stride)
            .map(|&rank| (rank, plan_of(rank)))
    };
    let traffic =
        Vec::from_iter(sample().map(|(rank, plan)| Traffic::of(topology, rank, &plan, load)));
    let setting = Setting {
        topology,
        load,
        machine,
        shares: &[Traffic::sharers(&traffic)],
    };
    let counting = Setting {
        machine: &Machine::ROUNDS,
        ..setting
    };

    // The time is the mean over the sample of a rank that waits for its peers, but no less than the
    // busiest rank needs without any waiting.
    let mut rounds = 0;
    let mut mean = 0.0;
    let mut busiest = 0.0_f64;
    for (rank, plan) in sample() {
        let time = |waits| {
            extrapolate(load.tiles, plan.longest_lag, |n| {
                setting.mirror(rank, &plan, n, waits)
            })
        };
        rounds = rounds.max(counting.mirror(rank, &plan, 1, true) as usize);
        mean += time(true) / traffic.len() as f64;
        busiest = busiest.max(time(false));
    }
    Traffic::cost(&[traffic], rounds, busiest.max(mean), true)
}

/// Once the pipeline is full, every tile adds the same time, so only the first few are played.
fn extrapolate(tiles: usize, lag: usize, time_of: impl Fn(usize) -> f64) -> f64 {
    let full = 2 * lag + 4;
    let more = 4;
    if tiles <= full + more {
        return time_of(tiles);
    }
    let early = time_of(full);
    let late = time_of(full + more);
    early + (late - early) / more as f64 * (tiles - full) as f64
}

/// What one rank sends, and receives over the network.
#[derive(Default)]
struct Traffic {
    messages: usize,
    bytes: usize,
    exported: usize,
    imported: usize,
}

impl Traffic {
    fn of(topology: &Topology, rank: usize, plan: &Plan, load: &Load) -> Self {
        let is_remote = |peer| topology.host_of(peer) != topology.host_of(rank);
        let mut traffic = Self::default();
        for step in plan.steps() {
            for peer in step.receivers() {
                let bytes = load.bytes(step, step.form());
                traffic.messages += 1;
                traffic.bytes += bytes;
                traffic.exported += if is_remote(peer) { bytes } else { 0 };
            }
            let imports = step
                .sources
                .iter()
                .filter(|source| source.place.peer().is_some_and(is_remote));
            traffic.imported += imports
                .map(|source| load.bytes(step, source.form))
                .sum::<usize>();
        }
        traffic
    }

    /// Among how many ranks a host's port is divided, counting the busiest as one.
    fn sharers(ranks: &[Self]) -> f64 {
        let uses = || {
            ranks
                .iter()
                .map(|rank| (rank.exported + rank.imported) as f64)
        };
        (uses().sum::<f64>() / uses().fold(1.0, f64::max)).max(1.0)
    }

    fn cost(hosts: &[Vec<Self>], rounds: usize, seconds: f64, sampled: bool) -> Cost {
        let most =
            |figure: fn(&Self) -> usize| hosts.iter().flatten().map(figure).max().unwrap_or(0);
        let exports = hosts
            .iter()
            .map(|ranks| ranks.iter().map(|rank| rank.exported).sum());
        let messages = most(|rank| rank.messages);
        let bytes = most(|rank| rank.bytes);
        Cost {
            rounds,
            messages,
            bytes,
            network_bytes: exports.max().unwrap_or(0),
            seconds,
            sampled,
        }
    }
}

#[derive(Clone, Copy)]
struct Setting<'a> {
    topology: &'a Topology,
    load: &'a Load,
    machine: &'a Machine,
    /// For each host, the ranks that share its port.
    shares: &'a [f64],
}

/// One rank's time.
#[derive(Clone, Copy, Default)]
struct Clock {
    now: f64,
    /// The time that its port has spent on taking messages in, one after another.
    intake: f64,
}

impl Setting<'_> {
    /// Plays all ranks, each for as long as it need not wait, and returns the time at which the last ends.
    fn play<'p>(
        &self,
        plans: &'p [Plan],
        tiles: usize,
        mut on_step: impl FnMut(usize, &'p Step, f64),
    ) -> f64 {
        let mut ranks = vec![(Cursor::default(), Clock::default()); plans.len()];
        let mut arrivals = HashMap::<(usize, usize), VecDeque<f64>>::new();
        let mut awaited = vec![None; plans.len()];
        let mut ready = VecDeque::from_iter(0..plans.len());
        while let Some(rank) = ready.pop_front() {
            let (cursor, clock) = &mut ranks[rank];
            while let Some((step, _)) = cursor.current(&plans[rank], tiles) {
                let mut senders = step.senders();
                awaited[rank] = senders
                    .find(|&peer| arrivals.get(&(peer, rank)).is_none_or(VecDeque::is_empty));
                if awaited[rank].is_some() {
                    break;
                }
                let arrival = |peer, _| {
                    arrivals
                        .get_mut(&(peer, rank))
                        .and_then(VecDeque::pop_front)
                };
                self.reduce(rank, step, clock, arrival);
                on_step(rank, step, clock.now);
                self.send(rank, step, clock, |peer, arrival| {
                    arrivals.entry((rank, peer)).or_default().push_back(arrival);
                    ready.extend(
                        awaited[peer]
                            .take_if(|sender| *sender == rank)
                            .map(|_| peer),
                    );
                });
                cursor.advance();
            }
        }
        ranks.iter().map(|(_, clock)| clock.now).fold(0.0, f64::max)
    }

    /// Plays one rank alone. If it `waits`, each peer is taken to have sent a tile when this rank last sent
    /// that tile. Otherwise all messages have come already.
    fn mirror(&self, rank: usize, plan: &Plan, tiles: usize, waits: bool) -> f64 {
        let mut cursor = Cursor::default();
        let mut clock = Clock::default();
        let mut sent = vec![0.0; tiles];
        while let Some((step, tile)) = cursor.current(plan, tiles) {
            self.reduce(rank, step, &mut clock, |_, flight| {
                waits.then_some(sent[tile] + flight)
            });
            let mut sends = false;
            self.send(rank, step, &mut clock, |_, _| sends = true);
            if sends {
                sent[tile] = clock.now;
            }
            cursor.advance();
        }
        clock.now
    }

    /// Waits for a step's operands, and reduces them. `arrival` is given a peer and a message's time in flight.
    fn reduce(
        &self,
        rank: usize,
        step: &Step,
        clock: &mut Clock,
        mut arrival: impl FnMut(usize, f64) -> Option<f64>,
    ) {
        for source in &step.sources {
            let Some(peer) = source.place.peer() else {
                continue;
            };
            let (busy, flight) = self.message(rank, peer, self.tile_bytes(step, source.form));
            clock.intake += busy;
            clock.now = clock
                .now
                .max(clock.intake + flight)
                .max(arrival(peer, flight).unwrap_or(0.0));
        }
        // A copy that no link pays for costs as much as an operand.
        let is_copy =
            step.sources.len() == 1 && step.reads(Place::Input) && step.writes(Place::Output);
        let operands = step.sources.iter().skip(usize::from(!is_copy));
        clock.now += self.machine.reduce_per_byte
            * operands
                .map(|source| self.tile_bytes(step, source.form))
                .sum::<f64>();
    }

    /// Sends a step's result, and tells `post` when it reaches each peer.
    fn send(&self, rank: usize, step: &Step, clock: &mut Clock, mut post: impl FnMut(usize, f64)) {
        for peer in step.receivers() {
            let (busy, flight) = self.message(rank, peer, self.tile_bytes(step, step.form()));
            clock.now += busy;
            post(peer, clock.now + flight);
        }
    }

    /// How long a message occupies `rank`, and how long it is in flight after that.
    fn message(&self, rank: usize, peer: usize, bytes: f64) -> (f64, f64) {
        let host = self.topology.host_of(rank);
        let (link, share) = match host == self.topology.host_of(peer) {
            true => (self.machine.local, 1.0),
            false => (self.machine.network, self.shares[host]),
        };
        (
            link.gap + bytes * link.per_byte * share,
            link.latency - link.gap,
        )
    }

    fn tile_bytes(&self, step: &Step, form: Form) -> f64 {
        self.load.bytes(step, form) as f64 / self.load.tiles.max(1) as f64
    }
}

#[cfg(test)]
mod tests;
