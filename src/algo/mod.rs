//! The algorithms, one to a file, and the selector that chooses among them.
//!
//! Most are written as two halves. `reduce` brings each chunk's reduction to the chunk's owner, and `broadcast`
//! takes each chunk from its owner's output to every rank. With an owner for each rank those are
//! reduce-scatter and all-gather; with the root as the only owner, reduce and broadcast; and one after
//! the other, all-reduce.
//!
//! In the costs, p is the number of ranks and n the size of the whole buffer; α is the time of a message,
//! β of moving a byte, and γ of reducing one.

mod blocks;
mod direct;
mod double_tree;
mod doubling;
mod halving_doubling;
mod hierarchical;
mod ring;
mod scenario;
mod select;
#[cfg(test)]
mod tests;
mod tree;

pub use scenario::{Scenario, Selection};
pub(crate) use select::{Need, Selector, out_of_order};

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
        let (chunks, steps) = match self.between_hosts {
            false => flat(self.algorithm, collective, me, root)?,
            true => layered(self.algorithm, collective, me, root, topology)?,
        };
        let is_far = self == Self::flat(Algorithm::Direct) && topology.hosts().len() > 1;
        let steps = if is_far {
            direct::pipelined(steps)
        } else {
            steps
        };
        // A rank on its own has nobody to send to, whatever the algorithm.
        Some(if me.size == 1 {
            Plan::new(1, [direct::keep(0)])
        } else {
            Plan::new(chunks, steps)
        })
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

/// The number of chunks, and the steps.
type Draft = (usize, Vec<Step>);

fn flat(algorithm: Algorithm, collective: Collective, me: Position, root: usize) -> Option<Draft> {
    use {Algorithm::*, Collective::*};
    let everyone = Vec::from_iter(0..me.size);
    let owners = if collective.is_rooted() {
        &[root][..]
    } else {
        &everyone
    };
    let halves = |reduce, broadcast| from_halves(collective, me, owners, reduce, broadcast);
    match (algorithm, collective) {
        (Ring, _) => halves(ring::reduce(me, owners), ring::broadcast(me, owners)),
        (Direct, AllToAll) => Some((me.size * me.size, direct::all_to_all(me))),
        (Direct, Gather) => Some((me.size, direct::gather(me, root))),
        (Direct, Scatter) => Some((me.size, direct::scatter(me, root))),
        (Direct, _) => halves(direct::reduce(me, owners), direct::broadcast(me, owners)),
        (Tree, AllReduce | Barrier) => Some((1, tree::all_reduce(me))),
        (Tree, Reduce | Broadcast) => halves(tree::reduce(me, root), tree::broadcast(me, root)),
        (HalvingDoubling, AllReduce | ReduceScatter | AllGather) => halves(
            halving_doubling::reduce(me),
            halving_doubling::broadcast(me),
        ),
        (OneShot, AllReduce | Barrier) => Some((1, direct::one_shot(me))),
        (Doubling, AllReduce | Barrier) => Some((1, doubling::all_reduce(me))),
        (DoubleTree, AllReduce) => Some((2, double_tree::all_reduce(me))),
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
    match (outer, collective) {
        _ if !topology.is_layered() => None,
        (Direct, AllReduce | ReduceScatter | AllGather) => {
            let (reduce, broadcast) = (
                hierarchical::reduce(me, topology),
                hierarchical::broadcast(me, topology),
            );
            from_halves(
                collective,
                me,
                &Vec::from_iter(0..me.size),
                reduce,
                broadcast,
            )
        }
        (Doubling, AllReduce | Barrier) | (Tree | Ring, Reduce | Broadcast) => {
            let between = |position, root| {
                flat(outer, collective, position, root)
                    .unwrap_or_default()
                    .1
            };
            Some((
                1,
                hierarchical::through_leaders(collective, me, root, topology, between),
            ))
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
    Some((owners.len(), steps))
}

/// A rank's position among `size` ranks that stand in a circle.
#[derive(Clone, Copy)]
struct Position {
    rank: usize,
    size: usize,
}

impl Position {
    fn next(self) -> usize {
        (self.rank + 1) % self.size
    }

    fn previous(self) -> usize {
        (self.rank + self.size - 1) % self.size
    }

    /// The hops forward from `rank` to here.
    fn distance_from(self, rank: usize) -> usize {
        (self.rank + self.size - rank % self.size) % self.size
    }

    /// The hops forward from here to `rank`.
    fn distance_to(self, rank: usize) -> usize {
        (rank + self.size - self.rank) % self.size
    }

    /// All other ranks, starting with the next.
    fn others(self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.size).map(move |hops| (self.rank + hops) % self.size)
    }

    /// Each chunk with its owner, sorted by a `key` of the owner.
    fn chunks_by(
        self,
        owners: &[usize],
        key: impl Fn(usize) -> usize,
    ) -> std::vec::IntoIter<(usize, usize)> {
        let mut chunks: Vec<(usize, usize)> = owners.iter().copied().enumerate().collect();
        chunks.sort_by_key(|&(_, owner)| key(owner));
        chunks.into_iter()
    }
}
