//! Two levels: reduce within each host, cross the network once, and share within each host again.
//!
//! For every chunk, each host has one *keeper*, the only rank there that sends or receives that chunk
//! over the network. Order: in halves within each host, then in halves over the hosts.

use super::Position;
use super::direct::{receive, reduction_of, send};
use crate::plan::Form::{Complete, Partial, Term};
use crate::plan::Place::{Input, Output, Peer, Scratch};
use crate::plan::{Form, Place, Step, Topology};
use crate::types::call::Collective;

/// Direct exchange on both levels, for a chunk per rank. The ranks of a host share the keeping.
///
/// Cost between h hosts: α + (h − 1)/h · n·β for each host.
pub(super) fn reduce(me: Position, topology: &Topology) -> Vec<Step> {
    let home = Home::of(me, topology);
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
            steps.extend(home.fold(chunk));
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
    let home = Home::of(me, topology);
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

/// For a single chunk: one leader for each host, and `between` runs among the leaders as if they were
/// the whole world. It is given the leader's position and the root's host, and may use no lag.
pub(super) fn through_leaders(
    collective: Collective,
    me: Position,
    root: usize,
    topology: &Topology,
    between: impl FnOnce(Position, usize) -> Vec<Step>,
) -> Vec<Step> {
    let home = Home::of(me, topology);
    let hosts = topology.hosts();
    let leader = |host: usize| {
        if topology.host_of(root) == host {
            root
        } else {
            hosts[host][0]
        }
    };
    let (folds, shares) = (
        collective != Collective::Broadcast,
        collective != Collective::Reduce,
    );
    if leader(home.host) != me.rank {
        let (up, down) = (send(0, leader(home.host)), receive(0, leader(home.host)));
        return folds
            .then_some(up)
            .into_iter()
            .chain(shares.then_some(down))
            .collect();
    }

    let mut steps = Vec::from_iter(home.fold(0).filter(|_| folds));
    for outer in between(
        Position {
            rank: home.host,
            size: hosts.len(),
        },
        topology.host_of(root),
    ) {
        let step = outer.sources.iter().fold(Step::on(0), |step, source| {
            match (source.place, source.form) {
                (Input, _) if folds => step.read(home.sum()),
                (Peer(host), Term) => step.receive(leader(host), form_of(&hosts[host])),
                (Peer(host), form) => step.receive(leader(host), form),
                (place, _) => step.read(place),
            }
        });
        let sinks = outer.sinks.iter().map(|&sink| {
            if let Peer(host) = sink {
                Peer(leader(host))
            } else {
                sink
            }
        });
        steps.push(sinks.fold(step, Step::write));
    }
    steps.extend(
        (shares && home.ranks.len() > 1)
            .then(|| Step::on(0).read(Output).send_all(home.neighbours())),
    );
    steps
}

/// A rank's own host.
struct Home<'a> {
    me: Position,
    topology: &'a Topology,
    host: usize,
    ranks: &'a [usize],
}

impl<'a> Home<'a> {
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

    /// All chunks, this host's first, in batches in which no rank here keeps more than one.
    fn batches(&self) -> impl DoubleEndedIterator<Item = &'a [usize]> {
        let (before, from_here) = self.topology.hosts().split_at(self.host);
        from_here
            .iter()
            .chain(before)
            .flat_map(|owners| owners.chunks(self.ranks.len()))
    }

    /// The keeper's step that reduces this host's terms. A rank alone on its host needs none.
    fn fold(&self, chunk: usize) -> Option<Step> {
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
