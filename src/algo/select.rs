//! The selector: a pure function of what every rank knows about the call and the world.

use super::Choice;
use crate::plan::Topology;
use crate::types::call::Algorithm::{self, *};
use crate::types::call::Collective::{self, *};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

const KIB: usize = 1024;

/// Why a rule chooses as it does, worded to follow "because".
pub(crate) type Why = &'static str;

const FEWEST_BYTES: Why = "it moves the fewest bytes in the fewest rounds";
const FEWEST_MESSAGES: Why = "the message is short, so few rounds of one message each win";
const FEWEST_SWITCHES: Why =
    "ranks outnumber cores, so each further round costs switches of processes";
const CHAIN: Why = "the message is long enough to fill a chain, in which nobody sends it twice";
const NO_CHAIN: Why = "a chain would be too slow to fill, or would change the order of the sum";

/// What a call asks of its algorithm.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub collective: Collective,
    /// The size of the whole buffer, or 0 where not every rank knows it.
    pub bytes: usize,
    pub memory: Memory,
    /// Whether another order of reducing could give other bits.
    pub order_shows: bool,
    pub commutes: bool,
}

pub(crate) struct Selector {
    pub topology: Topology,
    /// Whether some machine has more ranks than cores. Waiting then costs a switch of processes, and
    /// the total of all ranks' work counts, not the longest path.
    oversubscribed: bool,
    /// For each collective, the algorithm that the settings force on it.
    forced: Vec<Option<Algorithm>>,
}

impl Selector {
    /// An algorithm that is `forced` on a collective which it cannot carry out is ignored.
    pub fn new(
        topology: Topology,
        oversubscribed: bool,
        forced: impl Fn(Collective) -> Option<Algorithm>,
    ) -> Self {
        let pair = Topology::one_host(2);
        let applicable = |&collective| {
            forced(collective)
                .filter(|&name| Choice::flat(name).plan(collective, 0, 0, &pair).is_some())
        };
        Self {
            topology,
            oversubscribed,
            forced: Collective::ALL.iter().map(applicable).collect(),
        }
    }

    /// The choice, and the reason of the rule that made it. Logs and `ringfold explain` print that reason.
    #[inline(always)]
    pub fn choose(&self, need: Need) -> Result<(Choice, Why)> {
        let flat = |(algorithm, why)| (Choice::flat(algorithm), why);
        if let Some(forced) = self.forced[need.collective as usize] {
            if !need.commutes && forced.has_its_own_order() && self.topology.size() > 1 {
                return Err(out_of_order(forced));
            }
            return Ok(flat((forced, "the settings force it")));
        }
        // Hosts need not hold consecutive ranks, so reducing them first may break the order of ranks. It
        // would also differ from the order of a reduction whose algorithm is forced.
        let may_layer = need.commutes && !(need.order_shows && self.forces_a_reduction());
        Ok(if self.topology.is_layered() && may_layer {
            self.between_hosts(need)
        } else if self.topology.hosts().len() == 1 {
            flat(self.within_host(need))
        } else {
            flat(self.over_network(need))
        })
    }

    fn forces_a_reduction(&self) -> bool {
        Collective::ALL
            .iter()
            .zip(&self.forced)
            .any(|(collective, forced)| collective.reduces() && forced.is_some())
    }

    /// Every two ranks have a link of their own, so direct exchange is hard to beat.
    #[inline(always)]
    fn within_host(&self, need: Need) -> (Algorithm, Why) {
        let ranks = self.topology.size();
        // One shot saves a round, and moves about p/2 times the bytes. The dearer a round, the more that is
        // worth: among oversubscribed ranks it takes switches of processes, and on a GPU launches.
        let (most_ranks, round_bytes) = match need.memory {
            Memory::Device => (8, 1024 * KIB),
            _ if self.oversubscribed => (16, 128 * KIB),
            _ => (16, 32 * KIB),
        };
        match need.collective {
            AllReduce | Barrier if ranks <= most_ranks && need.bytes <= round_bytes / ranks => (
                OneShot,
                "with so few ranks and bytes, a single round is worth its extra copies",
            ),
            AllReduce | Barrier if ranks > 8 && need.bytes <= 32 * KIB => {
                (Doubling, FEWEST_MESSAGES)
            }
            Broadcast
                if need.memory == Memory::Host
                    && (self.oversubscribed || need.bytes >= 4 * KIB) =>
            {
                (
                    Direct,
                    "on one host all can read a long message where the root puts it, and in a crowd rounds are dear",
                )
            }
            Reduce
                if self.oversubscribed
                    && need.memory == Memory::Host
                    && need.bytes <= 256 * KIB =>
            {
                (Direct, FEWEST_SWITCHES)
            }
            Broadcast | Reduce if ranks > 8 => {
                (Tree, "the root alone would be slow to serve so many ranks")
            }
            _ => (
                Direct,
                "on one host every pair has its own link, so each chunk can go straight there",
            ),
        }
    }

    /// Each message costs system calls, and all of a rank's messages share one network port.
    fn over_network(&self, need: Need) -> (Algorithm, Why) {
        let ranks = self.topology.size();
        match need.collective {
            AllReduce | Barrier if need.bytes <= 64 * KIB => (Doubling, FEWEST_MESSAGES),
            AllReduce if ranks > 16 && need.bytes <= 4 * KIB * ranks => (
                Tree,
                "chunks would be too short to be worth a message to each of so many ranks",
            ),
            AllReduce | ReduceScatter | AllGather
                if ranks > 16 && need.bytes >= 1024 * KIB * ranks =>
            {
                (
                    HalvingDoubling,
                    "it moves the fewest bytes without a connection to each of so many ranks",
                )
            }
            ReduceScatter | AllGather
                if self.oversubscribed && ranks > 3 && (1..=64 * KIB).contains(&need.bytes) =>
            {
                (
                    HalvingDoubling,
                    "ranks outnumber cores, so the fewest packets win",
                )
            }
            Reduce if self.oversubscribed && ranks <= 8 && need.bytes <= 256 * KIB => {
                (Direct, FEWEST_SWITCHES)
            }
            Broadcast | Reduce if need.bytes >= 256 * KIB * ranks && !need.order_shows => {
                (Ring, CHAIN)
            }
            Broadcast | Reduce => (Tree, NO_CHAIN),
            _ => (Direct, FEWEST_BYTES),
        }
    }

    fn between_hosts(&self, need: Need) -> (Choice, Why) {
        let hosts = self.topology.hosts().len();
        match need.collective {
            AllReduce | Barrier if need.bytes <= 64 * KIB => (
                Choice::layered(Doubling),
                "the message is short, so rounds over the network count most",
            ),
            AllReduce | ReduceScatter | AllGather => (
                Choice::layered(Direct),
                "each chunk crosses the network once for a host, not for a rank",
            ),
            Broadcast | Reduce if need.bytes >= 256 * KIB * hosts && !need.order_shows => {
                (Choice::layered(Ring), CHAIN)
            }
            Broadcast | Reduce => (Choice::layered(Tree), NO_CHAIN),
            _ => (Choice::flat(Direct), FEWEST_BYTES),
        }
    }
}

#[cold]
pub(crate) fn out_of_order(algorithm: Algorithm) -> Error {
    Error::Invalid(format!(
        "the {algorithm} algorithm does not fold in rank order, which this reducer needs; leave the algorithm \
         on auto, or declare the reducer commutative"
    ))
}
