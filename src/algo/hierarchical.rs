//! Two levels: reduce within each host, cross the network once, and share within each host again.
//!
//! For every chunk, each host has one *keeper*, the only rank there that sends or receives that chunk
//! over the network. Order: in halves within each host, then in halves over the hosts.

use super::blocks::{Merge, merges};
use super::direct::{receive, reduction_of, send};
use super::position::Position;
use super::round::round;
use super::tree;
use crate::plan::Form::{Complete, Partial, Term};
use crate::plan::Place::{Input, Output, Peer, Scratch};
use crate::plan::{Form, Place, Step, Topology};
use crate::types::call::Collective;

/// Direct exchange on both levels, for a chunk per rank. The ranks of a host share the keeping.
///
/// Cost between h hosts: α + (h − 1)/h · n·β for each host.
pub(super) fn reduce(me: Position, topology: &Topology) -> Vec<Step> {
    let home = OwnHost::of(me, topology);
    let mut steps = Vec::new();
    for batch in home.batches().rev() {
        let (kept, others): (Vec<usize>, _) = batch
            .iter()
            .partition(|&&chunk| home.keeper(chunk) == me.rank);
        steps.extend(
            others
                .into_iter()
                .map(|chunk| send(chunk, home.keeper(chunk))),
        );
        for chunk in kept {
            steps.extend(home.reduce(chunk));
            steps.extend((chunk != me.rank).then(|| Step::on(chunk).read(home.sum()).send(chunk)));
        }
    }
    let add = |step: Step, ranks: &Vec<usize>| match keeper(topology, ranks, me.rank) {
        keeper if keeper == me.rank => step.read(home.sum()),
        keeper => step.receive(keeper, form_of(ranks)),
    };
    steps.push(
        topology
            .hosts()
            .iter()
            .fold(Step::on(me.rank), add)
            .write(Output),
    );
    steps
}

/// The way back: from each owner to its keepers, and from them to their neighbours.
pub(super) fn broadcast(me: Position, topology: &Topology) -> Vec<Step> {
    let home = OwnHost::of(me, topology);
    let mut steps = Vec::new();
    for batch in home.batches() {
        let (kept, others): (Vec<usize>, _) = batch
            .iter()
            .partition(|&&chunk| home.keeper(chunk) == me.rank);
        for chunk in kept {
            let step = if chunk == me.rank {
                let keepers = topology
                    .hosts()
                    .iter()
                    .map(|ranks| keeper(topology, ranks, chunk));
                Step::on(chunk)
                    .read(Output)
                    .send_all(keepers.filter(|&keeper| keeper != me.rank))
            } else {
                Step::on(chunk).receive(chunk, Complete).write(Output)
            };
            steps.push(step.send_all(home.neighbours()));
        }
        steps.extend(
            others
                .into_iter()
                .map(|chunk| receive(chunk, home.keeper(chunk))),
        );
    }
    steps
}

/// Direct exchange within each host, and recursive halving between hosts: each chunk goes up the binomial
/// tree of hosts that is rooted at its owner's host. A rank needs connections to only log₂ h other hosts.
///
/// Cost between h hosts: ⌈log₂ h⌉·α + (h − 1)/h · n·β for each host.
pub(super) fn reduce_by_halving(me: Position, topology: &Topology) -> Vec<Step> {
    let home = OwnHost::of(me, topology);
    let hosts = home.position_among_hosts();
    let kept = home.kept();
    let within = (0..me.size).filter_map(|chunk| match home.keeper(chunk) {
        keeper if keeper == me.rank => home.reduce(chunk),
        keeper => Some(send(chunk, keeper)),
    });
    let halve = |merge: Merge| {
        let up = |&chunk: &usize| {
            let step = tree::up(hosts, &merge, chunk, topology.host_of(chunk))?;
            Some(home.among_ranks(step, true, |host| home.keeper_on(host, chunk)))
        };
        round(1 + merge.level(), kept.iter().filter_map(up))
    };
    round(0, within)
        .chain(merges(hosts).flat_map(halve))
        .collect()
}

/// The way back: recursive doubling between hosts, and then from each keeper to the ranks of its host.
pub(super) fn broadcast_by_doubling(me: Position, topology: &Topology) -> Vec<Step> {
    let home = OwnHost::of(me, topology);
    let hosts = home.position_among_hosts();
    let kept = home.kept();
    let double = |merge: Merge| {
        let down = |&chunk: &usize| {
            let step = tree::down(hosts, &merge, chunk, topology.host_of(chunk))?;
            Some(home.among_ranks(step, false, |host| home.keeper_on(host, chunk)))
        };
        round(
            2 * hosts.levels() - merge.level(),
            kept.iter().filter_map(down),
        )
    };
    let within = (0..me.size).filter_map(|chunk| match home.keeper(chunk) {
        keeper if keeper != me.rank => Some(receive(chunk, keeper)),
        _ => home.share(chunk),
    });
    merges(hosts)
        .rev()
        .flat_map(double)
        .chain(round(2 * hosts.levels() + 1, within))
        .collect()
}

/// The most chunks in a message of those two: all that the first rank of the smallest host keeps.
pub(super) fn chunks_per_message(topology: &Topology) -> usize {
    let sizes = || topology.hosts().iter().map(Vec::len);
    let smallest = sizes().min().unwrap_or(1);
    sizes().map(|size| size.div_ceil(smallest)).sum()
}

/// For a single chunk: one leader for each host, and `between` runs among the leaders as if they were
/// the whole world. It is given the leader's position and the root's host, and may use no lag.
pub(super) fn through_leaders(
    collective: Collective,
    me: Position,
    root: usize,
    topology: &Topology,
    between: impl FnOnce(Position, usize) -> Vec<Step>,
) -> Vec<Step> {
    let home = OwnHost::of(me, topology);
    let hosts = topology.hosts();
    let leader = |host: usize| {
        if topology.host_of(root) == host {
            root
        } else {
            hosts[host][0]
        }
    };
    let reduces = collective != Collective::Broadcast;
    let shares = collective != Collective::Reduce;
    if leader(home.host) != me.rank {
        let up = send(0, leader(home.host));
        let down = receive(0, leader(home.host));
        return reduces
            .then_some(up)
            .into_iter()
            .chain(shares.then_some(down))
            .collect();
    }

    let mut steps = Vec::from_iter(home.reduce(0).filter(|_| reduces));
    let outer = between(home.position_among_hosts(), topology.host_of(root));
    steps.extend(
        outer
            .into_iter()
            .map(|step| home.among_ranks(step, reduces, leader)),
    );
    steps.extend(home.share(0).filter(|_| shares));
    steps
}

/// A rank's own host.
struct OwnHost<'a> {
    me: Position,
    topology: &'a Topology,
    host: usize,
    ranks: &'a [usize],
}

impl<'a> OwnHost<'a> {
    fn of(me: Position, topology: &'a Topology) -> Self {
        let host = topology.host_of(me.rank);
        Self {
            me,
            topology,
            host,
            ranks: &topology.hosts()[host],
        }
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.ranks
            .iter()
            .copied()
            .filter(|&rank| rank != self.me.rank)
    }

    fn keeper(&self, chunk: usize) -> usize {
        keeper(self.topology, self.ranks, chunk)
    }

    fn keeper_on(&self, host: usize, chunk: usize) -> usize {
        keeper(self.topology, &self.topology.hosts()[host], chunk)
    }

    /// The chunks that this rank keeps.
    fn kept(&self) -> Vec<usize> {
        Vec::from_iter((0..self.me.size).filter(|&chunk| self.keeper(chunk) == self.me.rank))
    }

    fn position_among_hosts(&self) -> Position {
        Position {
            rank: self.host,
            size: self.topology.hosts().len(),
        }
    }

    /// Turns a step among hosts into a step among ranks, given the rank that acts for each host. If the
    /// collective `reduces`, a host's input is the reduction of its ranks' inputs.
    fn among_ranks(
        &self,
        mut step: Step,
        reduces: bool,
        rank_for: impl Fn(usize) -> usize,
    ) -> Step {
        for source in &mut step.sources {
            match source.place {
                Input if reduces => {
                    source.place = self.sum();
                    source.form = form_of(self.ranks);
                }
                Peer(host) => {
                    source.place = Peer(rank_for(host));
                    if source.form == Term {
                        source.form = form_of(&self.topology.hosts()[host]);
                    }
                }
                _ => {}
            }
        }
        for sink in &mut step.sinks {
            if let Peer(host) = *sink {
                *sink = Peer(rank_for(host));
            }
        }
        step
    }

    /// The step that sends a result to the other ranks of this host, if there are any.
    fn share(&self, chunk: usize) -> Option<Step> {
        (self.ranks.len() > 1).then(|| Step::on(chunk).read(Output).send_all(self.neighbours()))
    }

    /// All chunks, this host's first, in batches in which no rank here keeps more than one.
    fn batches(&self) -> impl DoubleEndedIterator<Item = &'a [usize]> {
        let (before, from_here) = self.topology.hosts().split_at(self.host);
        from_here
            .iter()
            .chain(before)
            .flat_map(|owners| owners.chunks(self.ranks.len()))
    }

    /// The keeper's step that reduces this host's terms. A rank alone on its host needs none.
    fn reduce(&self, chunk: usize) -> Option<Step> {
        (self.ranks.len() > 1)
            .then(|| reduction_of(chunk, self.ranks.iter().copied(), self.me).write(Scratch))
    }

    /// Where that leaves the host's reduction.
    fn sum(&self) -> Place {
        if self.ranks.len() > 1 { Scratch } else { Input }
    }
}

/// Among the `ranks` of a host, the one that stands where the chunk's owner stands on its own.
fn keeper(topology: &Topology, ranks: &[usize], chunk: usize) -> usize {
    let position = topology.hosts()[topology.host_of(chunk)].partition_point(|&rank| rank < chunk);
    ranks[position % ranks.len()]
}

/// What the reduction of one host's terms is.
fn form_of(ranks: &[usize]) -> Form {
    if ranks.len() > 1 { Partial } else { Term }
}
