//! How many queues there are between two ranks, how large their slots are, and where each lies.

use bytemuck::{Pod, Zeroable};

use crate::cuda::layout::{HEAD_BYTES, MAX_STRIPES, SLOTS};
use crate::plan::smallest_slot;

/// Collectives use channel 0, and sends and receives channel 1.
pub(crate) const CHANNELS: usize = 2;
/// The stripes that saturate PCIe or a network. More would only pin more memory.
const HOST_STRIPES: usize = 8;
/// By estimate a block takes 20 µs over a slot of this size, which hides its fences.
const LARGEST_SLOT: usize = 256 << 10;
/// The most bytes that all of a rank's incoming slots take, unless even the smallest geometry needs more. A world on
/// several hosts gets half of this.
const TOTAL_BYTES: usize = 256 << 20;
/// A region begins with room for the nonce that tests its path.
const NONCE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    In,
    Out,
}

/// One direction of one channel of a link. It has a queue for each stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub peer: usize,
    pub direction: Direction,
    pub channel: usize,
}

impl Route {
    /// All routes among `ranks`, in the order in which the kernel indexes its queue ends.
    pub fn all(ranks: usize) -> impl Iterator<Item = Self> {
        (0..ranks).flat_map(Self::to)
    }

    pub fn to(peer: usize) -> impl Iterator<Item = Self> {
        [Direction::In, Direction::Out]
            .into_iter()
            .flat_map(move |direction| {
                (0..CHANNELS).map(move |channel| Self {
                    peer,
                    direction,
                    channel,
                })
            })
    }
}

/// The shape of the queues from one rank to another, which together make a *region* of memory: a nonce, then
/// the head of each queue, then the slots of each.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Geometry {
    stripes: u32,
    slot_bytes: u32,
}

impl Geometry {
    /// What one rank can afford, if it may spend `bytes_per_peer`. Every block of a kernel must be able to run
    /// at once, so there are no more stripes than multiprocessors.
    pub fn propose(
        ranks: usize,
        is_one_host: bool,
        multiprocessors: usize,
        bytes_per_peer: usize,
    ) -> Self {
        let (most_stripes, total) = match is_one_host {
            true => (MAX_STRIPES, TOTAL_BYTES),
            false => (HOST_STRIPES, TOTAL_BYTES / 2),
        };
        let smallest = smallest_slot(ranks);
        let share = bytes_per_peer.min(total / (ranks - 1).max(1)) / (CHANNELS * SLOTS);
        let stripes = (share / smallest).clamp(1, most_stripes.min(multiprocessors));
        let slot_bytes = (share / stripes).min(LARGEST_SLOT).max(smallest);
        Self {
            stripes: stripes as u32,
            slot_bytes: 1 << slot_bytes.ilog2(),
        }
    }

    /// Whether [`propose`](Self::propose) could have returned it.
    pub fn is_valid(self, ranks: usize) -> bool {
        (1..=MAX_STRIPES).contains(&self.stripes())
            && self.slot_bytes.is_power_of_two()
            && (smallest_slot(ranks)..=LARGEST_SLOT).contains(&self.slot_bytes())
    }

    /// The largest geometry that fits within both.
    pub fn intersect(self, other: Self) -> Self {
        Self {
            stripes: self.stripes.min(other.stripes),
            slot_bytes: self.slot_bytes.min(other.slot_bytes),
        }
    }

    pub fn with_at_most(self, stripes: usize) -> Self {
        Self {
            stripes: self.stripes.min(stripes.max(1) as u32),
            ..self
        }
    }

    /// The geometry for a world in which some messages pass through host memory.
    pub fn for_host_memory(self) -> Self {
        self.with_at_most(HOST_STRIPES)
    }

    pub fn stripes(self) -> usize {
        self.stripes as usize
    }

    pub fn slot_bytes(self) -> usize {
        self.slot_bytes as usize
    }

    pub fn head_offset(self, channel: usize, stripe: usize) -> usize {
        NONCE_BYTES + (channel * self.stripes() + stripe) * HEAD_BYTES
    }

    /// The bytes at the start of a region that must be zero before it is used.
    pub fn heads_bytes(self) -> usize {
        self.head_offset(CHANNELS, 0)
    }

    pub fn slots_offset(self, channel: usize, stripe: usize) -> usize {
        self.heads_bytes() + (channel * self.stripes() + stripe) * SLOTS * self.slot_bytes()
    }

    pub fn region_bytes(self) -> usize {
        self.slots_offset(CHANNELS, 0).next_multiple_of(4096)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_stay_within_their_budget_until_they_are_at_their_smallest() {
        for ranks in (2..=64).chain([1024]) {
            let geometry = Geometry::propose(ranks, true, 132, usize::MAX);
            let slots = (ranks - 1) * CHANNELS * SLOTS * geometry.stripes() * geometry.slot_bytes();
            assert!(
                geometry.is_valid(ranks) && slots <= TOTAL_BYTES,
                "{ranks} ranks: {geometry:?}"
            );
        }
        let eight = Geometry::propose(8, true, 132, usize::MAX);
        assert_eq!((eight.stripes(), eight.slot_bytes()), (32, 128 << 10));
        let least = Geometry::propose(8, true, 132, 0);
        assert_eq!((least.stripes(), least.slot_bytes()), (1, 16 << 10));
    }
}
