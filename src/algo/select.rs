//! The selector: a pure function of what every rank knows about the call and the world.

use super::blocks::most_partners;
use super::choice::Choice;
use crate::plan::{Topology, smallest_slot};
use crate::types::call::Algorithm::{self, *};
use crate::types::call::Collective::{self, *};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

const KIB: usize = 1024;

/// Direct exchange needs a link to every peer, so it is for worlds of up to this many ranks, or hosts.
const MOST_PEERS: usize = 16;

/// The same within a host, where a link costs less and each further round costs relatively more.
const MOST_LOCAL_PEERS: usize = 32;

/// Why a rule chooses as it does, worded to follow "because".
pub(crate) type Why = &'static str;

const FEWEST_BYTES: Why = "it moves the fewest bytes in the fewest rounds";
const FEWEST_MESSAGES: Why = "the message is short, so few rounds of one message each win";
const FEWEST_SWITCHES: Why =
    "ranks outnumber cores, so each further round costs switches of processes";
const FEWEST_LINKS: Why = "it moves the fewest bytes without a link to each of so many ranks";
const SHORT_PARTS: Why =
    "the parts are short, so a few messages of many parts beat a message for each";
const MANY_CHILDREN: Why = "the root alone would be slow to serve so many ranks";
const LOPSIDED: Why = "there are just over a power of two of ranks, so in doubling the last few would serve all others";
const CHAIN: Why = "the message is long enough to fill a chain, in which nobody sends it twice";
const NO_CHAIN: Why = "a chain would be too slow to fill, or would change the order of the sum";

/// What a call asks of its algorithm.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub collective: Collective,
    /// The size of the whole buffer, or 0 where not every rank knows it. The reasons above call this buffer the
    /// message.
    pub bytes: usize,
    /// The size of an element.
    pub element_bytes: usize,
    pub memory: Memory,
    /// Whether another order of reducing could give other bits.
    pub order_shows: bool,
    pub commutes: bool,
    /// Whether reducing the elements may take longer than moving them.
    pub is_costly: bool,
}

pub(crate) struct Selector {
    pub topology: Topology,
    /// Whether some machine has more ranks than cores. Waiting then costs a switch of processes, and
    /// the total of all ranks' work counts, not the longest path.
    oversubscribed: bool,
    /// Whether doubling or halving would give some rank too many partners.
    is_lopsided: bool,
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
            is_lopsided: most_partners(topology.size()) > MOST_PEERS,
            topology,
            oversubscribed,
            forced: Collective::ALL.iter().map(applicable).collect(),
        }
    }

    /// The choice, and the reason of the rule that made it. Logs and `ringfold explain` print that reason.
    #[inline(always)]
    pub fn choose(&self, need: Need) -> Result<(Choice, Why)> {
        let flat = |(algorithm, why)| (Choice::flat(algorithm), why);
        // Bruck's all-to-all passes parts through ranks that must know their lengths.
        let is_uneven = need.collective == AllToAll && need.bytes == 0;
        if let Some(forced) = self.forced[need.collective as usize].filter(|_| !is_uneven) {
            if !need.commutes && forced.has_its_own_order() && self.topology.size() > 1 {
                return Err(out_of_order(forced));
            }
            return Ok(flat((forced, "the settings force it")));
        }
        if need.collective.is_scan() {
            return Ok(flat((Doubling, "it is the one algorithm for scans")));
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
            .any(|(collective, forced)| {
                collective.reduces() && !collective.is_scan() && forced.is_some()
            })
    }

    /// Whether a slot holds an element of each rank's chunk, so that a message may carry many chunks.
    fn may_join_chunks(&self, need: Need) -> bool {
        let ranks = self.topology.size();
        need.element_bytes * ranks <= smallest_slot(ranks)
    }

    /// Whether the call is an all-to-all whose parts are all of one length, of up to `bytes`.
    fn has_short_parts(&self, need: Need, bytes: usize) -> bool {
        need.collective == AllToAll
            && (1..=bytes * self.topology.size()).contains(&need.bytes)
            && self.may_join_chunks(need)
    }

    fn for_short_message(&self) -> (Algorithm, Why) {
        match self.is_lopsided {
            true => (Tree, LOPSIDED),
            false => (Doubling, FEWEST_MESSAGES),
        }
    }

    /// Any two ranks can have a link of their own, so direct exchange is usually fastest among a few ranks.
    #[inline(always)]
    fn within_host(&self, need: Need) -> (Algorithm, Why) {
        let ranks = self.topology.size();
        // One shot saves a round, and moves about p/2 times the bytes. The saving is larger where ranks
        // outnumber cores, since a round then takes context switches, and on GPUs. Two ranks move no more
        // bytes that way, and only reduce each element twice.
        let (most_ranks, round_bytes) = match need.memory {
            Memory::Device => (8, 1024 * KIB),
            _ if self.oversubscribed => (16, 128 * KIB),
            _ if ranks == 2 && !need.is_costly => (2, 64 * KIB),
            _ => (16, 32 * KIB),
        };
        let is_large = ranks > MOST_LOCAL_PEERS && need.memory == Memory::Host;
        match need.collective {
            AllReduce | Barrier if ranks <= most_ranks && need.bytes <= round_bytes / ranks => (
                OneShot,
                "with so few ranks and bytes, a single round is worth its extra copies",
            ),
            AllReduce | Barrier if ranks > 8 && need.bytes <= 32 * KIB => self.for_short_message(),
            AllReduce | ReduceScatter | AllGather if is_large && self.may_join_chunks(need) => {
                (Grid, FEWEST_LINKS)
            }
            // Bruck's algorithm is no faster here once the links exist, but it needs far fewer.
            AllToAll
                if is_large && ranks > 2 * MOST_LOCAL_PEERS && self.has_short_parts(need, 256) =>
            {
                (Bruck, SHORT_PARTS)
            }
            Broadcast | Reduce if is_large => (Tree, MANY_CHILDREN),
            Broadcast
                if need.memory == Memory::Host
                    && (self.oversubscribed || need.bytes >= 4 * KIB) =>
            {
                (
                    Direct,
                    "on one host all ranks can read one copy of the message, in a single round",
                )
            }
            Reduce
                if self.oversubscribed
                    && need.memory == Memory::Host
                    && need.bytes <= 256 * KIB =>
            {
                (Direct, FEWEST_SWITCHES)
            }
            Broadcast | Reduce if ranks > 8 => (Tree, MANY_CHILDREN),
            _ => (
                Direct,
                "on one host every pair has its own link, so each chunk can go straight there",
            ),
        }
    }

    /// Each message costs system calls, and all of a rank's messages share one network port.
    fn over_network(&self, need: Need) -> (Algorithm, Why) {
        let ranks = self.topology.size();
        let is_large = ranks > MOST_PEERS && self.may_join_chunks(need);
        match need.collective {
            AllReduce | Barrier if need.bytes <= 64 * KIB => self.for_short_message(),
            AllGather if is_large => (Bruck, FEWEST_LINKS),
            AllReduce | ReduceScatter if is_large && self.is_lopsided => (Grid, LOPSIDED),
            AllReduce | ReduceScatter if is_large => (HalvingDoubling, FEWEST_LINKS),
            AllToAll if ranks > 8 && self.has_short_parts(need, 4 * KIB) => (Bruck, SHORT_PARTS),
            ReduceScatter | AllGather
                if self.oversubscribed
                    && ranks > 3
                    && self.may_join_chunks(need)
                    && (1..=64 * KIB).contains(&need.bytes) =>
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
            AllReduce | ReduceScatter | AllGather
                if hosts > MOST_PEERS && self.may_join_chunks(need) =>
            {
                (Choice::layered(HalvingDoubling), FEWEST_LINKS)
            }
            AllToAll
                if self.topology.size() > MOST_PEERS && self.has_short_parts(need, 4 * KIB) =>
            {
                (Choice::flat(Bruck), SHORT_PARTS)
            }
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
        "the {algorithm} algorithm does not reduce in rank order, which this reducer needs; leave the algorithm \
         on auto, or declare the reducer commutative"
    ))
}
