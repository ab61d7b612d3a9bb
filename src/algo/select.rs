//! The selector: a pure function of what every rank knows about the call and the world.

use super::Choice;
use crate::call::Algorithm::{self, *};
use crate::call::Collective::{self, *};
use crate::call::Memory;
use crate::error::{Error, Result};
use crate::plan::Topology;

const KIB: usize = 1024;

/// What a call asks of its algorithm.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub collective: Collective,
    /// The size of the whole buffer, or 0 where not every rank knows it.
    pub bytes: usize,
    pub memory: Memory,
    /// Whether another order of folding could give other bits.
    pub order_shows: bool,
    pub commutes: bool,
}

pub(crate) struct Selector {
    pub topology: Topology,
    /// Whether some machine has more ranks than cores. Waiting then costs a switch of processes, and
    /// the total of all ranks' work counts, not the longest path.
    crowded: bool,
    /// For each collective, the algorithm that the settings force on it.
    forced: Vec<Option<Algorithm>>,
}

impl Selector {
    /// An algorithm that is `forced` on a collective which it cannot carry out is ignored.
    pub fn new(topology: Topology, crowded: bool, forced: impl Fn(Collective) -> Option<Algorithm>) -> Self {
        let pair = Topology::one_host(2);
        let applicable = |&collective| {
            forced(collective).filter(|&name| Choice::flat(name).plan(collective, 0, 0, &pair).is_some())
        };
        Self { topology, crowded, forced: Collective::ALL.iter().map(applicable).collect() }
    }

    #[inline(always)]
    pub fn choose(&self, need: Need) -> Result<Choice> {
        if let Some(forced) = self.forced[need.collective as usize] {
            if !need.commutes && matches!(forced, Ring | DoubleTree) && self.topology.size() > 1 {
                return Err(out_of_order(forced));
            }
            return Ok(Choice::flat(forced));
        }
        // Hosts need not hold consecutive ranks, so folding them first may break the order of ranks.
        Ok(if self.topology.is_layered() && need.commutes {
            self.between_hosts(need)
        } else if self.topology.hosts().len() == 1 {
            Choice::flat(self.within_host(need))
        } else {
            Choice::flat(self.over_network(need))
        })
    }

    /// Every two ranks have a link of their own, so direct exchange is hard to beat.
    #[inline(always)]
    fn within_host(&self, need: Need) -> Algorithm {
        let ranks = self.topology.size();
        // One shot saves a round and moves about p/2 times the bytes. A GPU's round is much dearer.
        let one_shot_bytes = if need.memory == Memory::Device { 1024 * KIB } else { 8 * KIB };
        match need.collective {
            AllReduce | Barrier if ranks <= 8 && need.bytes <= one_shot_bytes / ranks => OneShot,
            AllReduce | Barrier if need.bytes <= 4 * KIB => self.fewest_rounds(),
            Broadcast | Reduce if ranks > 8 => Tree,
            _ => Direct,
        }
    }

    /// Each message costs system calls, and all of a rank's messages share one network port.
    fn over_network(&self, need: Need) -> Algorithm {
        let ranks = self.topology.size();
        match need.collective {
            AllReduce | Barrier if need.bytes <= 64 * KIB => self.fewest_rounds(),
            AllReduce | ReduceScatter | AllGather if ranks > 16 => HalvingDoubling,
            Broadcast | Reduce if need.bytes >= 256 * KIB * ranks && !need.order_shows => Ring,
            Broadcast | Reduce => Tree,
            _ => Direct,
        }
    }

    fn between_hosts(&self, need: Need) -> Choice {
        let hosts = self.topology.hosts().len();
        match need.collective {
            AllReduce | Barrier if need.bytes <= 64 * KIB => Choice::layered(Doubling),
            AllReduce | ReduceScatter | AllGather => Choice::layered(Direct),
            Broadcast | Reduce if need.bytes >= 256 * KIB * hosts && !need.order_shows => {
                Choice::layered(Ring)
            }
            Broadcast | Reduce => Choice::layered(Tree),
            _ => Choice::flat(Direct),
        }
    }

    /// Doubling has half the rounds of the tree, and the tree the fewest messages.
    fn fewest_rounds(&self) -> Algorithm {
        if self.crowded && self.topology.size() > 2 { Tree } else { Doubling }
    }
}

#[cold]
pub(crate) fn out_of_order(algorithm: Algorithm) -> Error {
    Error::Invalid(format!(
        "the {algorithm} algorithm does not fold in rank order, which this reducer needs; leave the algorithm \
         on auto, or declare the reducer commutative"
    ))
}
