//! Builds a rank's plan for a chosen algorithm and a collective.

use super::position::Position;
use super::{
    bruck, direct, double_tree, doubling, grid, halving_doubling, hierarchical, ring, scan, tree,
};
use crate::plan::{Plan, Step, Topology};
use crate::types::call::{Algorithm, Collective};

/// An algorithm as it is applied: to all ranks, or between hosts after each has reduced its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    pub algorithm: Algorithm,
    pub between_hosts: bool,
}

impl Choice {
    pub const fn flat(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            between_hosts: false,
        }
    }

    pub const fn layered(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            between_hosts: true,
        }
    }

    /// The name that users know it by.
    #[inline]
    pub fn name(self) -> Algorithm {
        if self.between_hosts {
            Algorithm::Hierarchical
        } else {
            self.algorithm
        }
    }

    /// The plan of `rank`, or `None` if this is no way to carry out `collective`.
    pub fn plan(
        self,
        collective: Collective,
        rank: usize,
        root: usize,
        topology: &Topology,
    ) -> Option<Plan> {
        let me = Position {
            rank,
            size: topology.size(),
        };
        let Draft { chunks, steps } = match self.between_hosts {
            false => flat(self.algorithm, collective, me, root)?,
            true => layered(self.algorithm, collective, me, root, topology)?,
        };
        // A rank on its own has nobody to send to, whatever the algorithm.
        if me.size == 1 && !collective.is_scan() {
            return Some(Plan::new(1, [direct::keep(0)]));
        }
        // Lags hide the latency of a network. On one host they would only push tiles out of the cache.
        let steps = match (self.algorithm, self.between_hosts, topology.hosts().len()) {
            (Algorithm::Direct, false, 2..) => direct::pipelined(steps),
            (Algorithm::HalvingDoubling | Algorithm::Bruck, _, 1) => {
                Vec::from_iter(steps.into_iter().map(|step| step.lag(0)))
            }
            _ => steps,
        };
        Some(Plan::new(chunks, steps).with_chunks_per_message(self.chunks_per_message(topology)))
    }

    /// The most chunks that a message of any rank has.
    fn chunks_per_message(self, topology: &Topology) -> usize {
        match self.algorithm {
            Algorithm::HalvingDoubling if self.between_hosts => {
                hierarchical::chunks_per_message(topology)
            }
            Algorithm::HalvingDoubling => topology.size().div_ceil(2),
            Algorithm::Bruck => topology.size() / 2,
            Algorithm::Grid => grid::chunks_per_message(topology.size()),
            _ => 1,
        }
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.between_hosts {
            true => write!(f, "{} ({} between hosts)", self.name(), self.algorithm),
            false => self.algorithm.fmt(f),
        }
    }
}

/// The plans of a send, of a receive, and of a send to oneself together with its receive.
pub(crate) fn point_to_point(from: usize, to: usize, rank: usize) -> Plan {
    let step = match (rank == from, rank == to) {
        (true, true) => direct::keep(0),
        (true, false) => direct::send(0, to),
        (false, _) => direct::receive(0, from),
    };
    Plan::new(1, [step])
}

/// What an algorithm yields for one rank.
#[derive(Default)]
struct Draft {
    chunks: usize,
    steps: Vec<Step>,
}

fn flat(algorithm: Algorithm, collective: Collective, me: Position, root: usize) -> Option<Draft> {
    use {Algorithm::*, Collective::*};
    let everyone = Vec::from_iter(0..me.size);
    let owners = if collective.is_rooted() {
        &[root][..]
    } else {
        &everyone
    };
    let halves = |reduce, broadcast| from_halves(collective, me, owners, reduce, broadcast);
    let whole = |chunks, steps| Some(Draft { chunks, steps });
    match (algorithm, collective) {
        (Ring, _) => halves(ring::reduce(me, owners), ring::broadcast(me, owners)),
        (Direct, AllToAll) => whole(me.size * me.size, direct::all_to_all(me)),
        (Direct, Gather) => whole(me.size, direct::gather(me, root)),
        (Direct, Scatter) => whole(me.size, direct::scatter(me, root)),
        (Direct, _) => halves(direct::reduce(me, owners), direct::broadcast(me, owners)),
        (Tree, AllReduce | Barrier) => whole(1, tree::all_reduce(me)),
        (Tree, Reduce | Broadcast) => halves(tree::reduce(me, root), tree::broadcast(me, root)),
        (HalvingDoubling, AllReduce | ReduceScatter | AllGather) => halves(
            halving_doubling::reduce(me),
            halving_doubling::broadcast(me),
        ),
        // Two ranks make a single row.
        (Grid, AllReduce | ReduceScatter | AllGather) if me.size <= 2 => {
            flat(Direct, collective, me, root)
        }
        (Grid, AllReduce | ReduceScatter | AllGather) => {
            halves(grid::reduce(me), grid::broadcast(me))
        }
        (Bruck, AllGather) => halves(Vec::new(), bruck::broadcast(me)),
        (Bruck, AllToAll) => whole(me.size * me.size, bruck::all_to_all(me)),
        (OneShot, AllReduce | Barrier) => whole(1, direct::one_shot(me)),
        (Doubling, AllReduce | Barrier) => whole(1, doubling::all_reduce(me)),
        (Doubling, Scan | ExclusiveScan) => whole(1, scan::scan(me, collective == Scan)),
        (DoubleTree, AllReduce) => whole(2, double_tree::all_reduce(me)),
        _ => None,
    }
}

fn layered(
    outer: Algorithm,
    collective: Collective,
    me: Position,
    root: usize,
    topology: &Topology,
) -> Option<Draft> {
    use {Algorithm::*, Collective::*};
    let halves = |reduce, broadcast| {
        from_halves(
            collective,
            me,
            &Vec::from_iter(0..me.size),
            reduce,
            broadcast,
        )
    };
    match (outer, collective) {
        _ if !topology.is_layered() => None,
        (Direct, AllReduce | ReduceScatter | AllGather) => halves(
            hierarchical::reduce(me, topology),
            hierarchical::broadcast(me, topology),
        ),
        (HalvingDoubling, AllReduce | ReduceScatter | AllGather) => halves(
            hierarchical::reduce_by_halving(me, topology),
            hierarchical::broadcast_by_doubling(me, topology),
        ),
        (Doubling, AllReduce | Barrier) | (Tree | Ring, Reduce | Broadcast) => {
            let between = |position, root| {
                flat(outer, collective, position, root)
                    .unwrap_or_default()
                    .steps
            };
            let steps = hierarchical::through_leaders(collective, me, root, topology, between);
            Some(Draft { chunks: 1, steps })
        }
        _ => None,
    }
}

fn from_halves(
    collective: Collective,
    me: Position,
    owners: &[usize],
    reduce: Vec<Step>,
    broadcast: Vec<Step>,
) -> Option<Draft> {
    let own_input = owners
        .iter()
        .position(|&owner| owner == me.rank)
        .map(direct::keep);
    let steps = match collective {
        Collective::AllReduce => [reduce, broadcast].concat(),
        Collective::ReduceScatter | Collective::Reduce => reduce,
        Collective::AllGather | Collective::Broadcast => {
            own_input.into_iter().chain(broadcast).collect()
        }
        _ => return None,
    };
    Some(Draft {
        chunks: owners.len(),
        steps,
    })
}
