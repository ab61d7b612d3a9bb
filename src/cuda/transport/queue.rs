//! Queues of slots between two ranks' GPUs.
//!
//! Each slot has a flag in pinned host memory. The sender waits for `EMPTY`, fills the slot and writes
//! `FULL`; the receiver does the opposite. Every call starts again at slot 0 and no flag counts, so a graph
//! that is replayed does the right thing. Links differ only in where the slots are.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::cuda::driver::device::Event;
use crate::cuda::driver::memory::{DeviceMemory, Pinned, Word};
use crate::plan::QUEUE_DEPTH;

pub(crate) const FULL: u32 = 1;
pub(crate) const EMPTY: u32 = 2;
/// A full slot's flag holds the payload's length above those two bits, for the proxy.
pub(crate) const LENGTH_SHIFT: u32 = 2;

/// Collectives have one channel, and sends and receives the other.
pub(crate) const CHANNELS: usize = 2;
/// The bytes that hold a link's flags.
pub(crate) const PAGE_BYTES: usize = 4096;
/// The room before a slot's payload. The header lies at its end.
const HEADROOM: usize = 256;

/// The bytes of the slots of both channels in one direction.
pub(crate) fn slots_bytes(slot_bytes: usize) -> usize {
    CHANNELS * QUEUE_DEPTH * (HEADROOM + slot_bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    In,
    Out,
}

/// One slot of one of this rank's queues.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub peer: u16,
    pub direction: Direction,
    pub channel: u8,
    pub index: u8,
}

impl Slot {
    /// All the slots that are shared with `peer`.
    pub fn all(peer: usize) -> impl Iterator<Item = Self> {
        let slot = move |at: usize| Self {
            peer: peer as u16,
            direction: [Direction::In, Direction::Out][at % 2],
            channel: (at / 2 % CHANNELS) as u8,
            index: (at / 2 / CHANNELS) as u8,
        };
        (0..2 * CHANNELS * QUEUE_DEPTH).map(slot)
    }

    /// What its flag must say before this rank may use it.
    pub fn wanted(self) -> u32 {
        if self.direction == Direction::In {
            FULL
        } else {
            EMPTY
        }
    }

    /// What its flag says after this rank has used it for `bytes`.
    pub fn left_as(self, bytes: usize) -> u32 {
        if self.direction == Direction::In {
            EMPTY
        } else {
            FULL | (bytes as u32) << LENGTH_SHIFT
        }
    }

    /// Its place among the slots of one direction.
    fn position(self) -> usize {
        usize::from(self.channel) * QUEUE_DEPTH + usize::from(self.index)
    }
}

/// Where a link's slots are.
pub(crate) enum Path {
    /// In the memory of the receiver's GPU, at these addresses for each direction.
    Peer {
        addresses: [u64; 2],
        same_gpu: bool,
        _theirs: Arc<DeviceMemory>,
    },
    /// In pinned memory that both ranks have mapped.
    Host(Pinned),
    /// In pinned memory at each end, with the proxy between. It notes each channel on which no more will come.
    Socket {
        slots: Pinned,
        ended: [AtomicBool; CHANNELS],
    },
}

/// What a rank has enqueued on a slot that it shares with another rank of its process.
pub(crate) struct Promise {
    /// What the flag will say once all that is enqueued has run.
    pub flag: AtomicU32,
    /// Marks the slot's last use if both ranks are in one context, whose scheduler cannot see flags.
    pub event: Option<Event>,
}

/// A promise for each slot of one direction.
pub(crate) type Promises = Arc<[Promise]>;

pub(crate) struct Link {
    pub path: Path,
    pub page: Pinned,
    pub slot_bytes: usize,
    /// Whether this is the lower of the two ranks, which tells their halves of shared memory apart.
    pub is_lower: bool,
    /// For each direction, if the peer is in this process.
    pub promises: Option<[Promises; 2]>,
}

impl Link {
    /// Marks the slots empty: those that this end is the first to fill.
    pub fn open(self) -> Self {
        let is_proxied = matches!(self.path, Path::Socket { .. });
        for slot in Slot::all(0).filter(|slot| is_proxied || slot.direction == Direction::Out) {
            self.flag(slot).host.store(EMPTY, Release);
        }
        self
    }

    fn half(&self, slot: Slot) -> usize {
        usize::from(self.is_lower == (slot.direction == Direction::In))
    }

    pub fn flag(&self, slot: Slot) -> Word<'_> {
        self.page
            .word(64 * (1 + self.half(slot) * CHANNELS * QUEUE_DEPTH + slot.position()))
    }

    pub fn is_ready(&self, slot: Slot) -> bool {
        self.flag(slot).host.load(Acquire) & slot.wanted() != 0
    }

    /// Set by an end before it releases its waits by force. From then on the flags mean nothing.
    pub fn broken(&self) -> &AtomicU32 {
        self.page.word(0).host
    }

    pub fn promise(&self, slot: Slot) -> Option<&Promise> {
        Some(&self.promises.as_ref()?[slot.direction as usize][slot.position()])
    }

    /// The GPU's address of a slot's payload.
    pub fn payload(&self, slot: Slot) -> u64 {
        match &self.path {
            Path::Peer { addresses, .. } => {
                addresses[slot.direction as usize] + self.offset(slot) as u64
            }
            Path::Host(slots) | Path::Socket { slots, .. } => {
                slots.address + self.pinned_offset(slot) as u64
            }
        }
    }

    /// Where a slot's payload lies in the link's pinned slots.
    pub fn pinned_offset(&self, slot: Slot) -> usize {
        self.half(slot) * slots_bytes(self.slot_bytes) + self.offset(slot)
    }

    fn offset(&self, slot: Slot) -> usize {
        slot.position() * (HEADROOM + self.slot_bytes) + HEADROOM
    }

    /// Whether a slot is in the memory of this rank's own GPU.
    pub fn is_near(&self, slot: Slot) -> bool {
        matches!(self.path, Path::Peer { same_gpu, .. } if same_gpu || slot.direction == Direction::In)
    }

    /// Whether messages of a peer that has left may still be on their way to this slot.
    pub fn may_yet_fill(&self, slot: Slot) -> bool {
        let Path::Socket { ended, .. } = &self.path else {
            return false;
        };
        slot.direction == Direction::In && !ended[usize::from(slot.channel)].load(Acquire)
    }
}

/// A rank's links, by peer.
#[derive(Default)]
pub(crate) struct Links(pub Vec<Option<Link>>);

impl Links {
    pub fn of(&self, slot: Slot) -> &Link {
        self.0[usize::from(slot.peer)]
            .as_ref()
            .expect("a checked plan names only other ranks")
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Link)> {
        self.0
            .iter()
            .enumerate()
            .filter_map(|(peer, link)| Some((peer, link.as_ref()?)))
    }
}
