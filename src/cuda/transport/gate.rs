//! Gates: how a rank waits for a peer where its kernel must not spin.
//!
//! The kernel is then launched once for each round, and each route has a gate for each slot. A sender waits
//! for `EMPTY`, runs its round and writes `FULL`; a receiver does the opposite. So a kernel that starts finds
//! its messages there and its slots free. Every call starts again at gate 0, so a graph can hold the waits.
//!
//! Gates only delay launches. The kernel still checks its queues, so opening a gate by force corrupts nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::geometry::{CHANNELS, Direction, Route};
use crate::cuda::driver::device::{Device, Event};
use crate::cuda::driver::memory::Pinned;
use crate::cuda::driver::stream::Stream;
use crate::cuda::layout::SLOTS;
use crate::os::Segment;
use crate::types::error::Result;

pub(crate) const FULL: u32 = 1;
pub(crate) const EMPTY: u32 = 2;
/// The bytes that hold a link's gates.
pub(crate) const PAGE_BYTES: usize = 4096;
/// The gates of one direction.
const GATES: usize = CHANNELS * SLOTS;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gate {
    pub route: Route,
    pub index: usize,
}

impl Gate {
    /// All gates of the link to `peer`.
    pub fn all(peer: usize) -> impl Iterator<Item = Self> {
        Route::to(peer).flat_map(|route| (0..SLOTS).map(move |index| Self { route, index }))
    }

    /// The value that the gate must have before this rank's round.
    pub fn before(self) -> u32 {
        match self.route.direction {
            Direction::In => FULL,
            Direction::Out => EMPTY,
        }
    }

    /// The value that this rank writes to the gate after its round.
    pub fn after(self) -> u32 {
        self.before() ^ (FULL | EMPTY)
    }

    /// Its place among the gates of its direction.
    fn position(self) -> usize {
        self.route.channel * SLOTS + self.index
    }
}

/// The memory of a link's gates.
pub(crate) enum Page {
    Pinned(Pinned),
    /// Streams cannot see it, so the host polls it.
    Unpinned(Segment),
}

/// Gates in host memory, which say what the GPUs have done. The other end is the peer, or a proxy thread.
pub(crate) struct MemoryGates {
    page: Page,
    /// Whether this is the lower of the two ranks, which tells their halves of the page apart.
    is_lower: bool,
}

impl MemoryGates {
    /// Empties the gates of outgoing routes, and all others too unless the page `is_shared` with the peer.
    pub fn new(page: Page, is_lower: bool, is_shared: bool) -> Self {
        let gates = Self { page, is_lower };
        for gate in Gate::all(0).filter(|gate| !is_shared || gate.route.direction == Direction::Out)
        {
            gates.word(gate).store(EMPTY, Release);
        }
        gates
    }

    fn offset(&self, gate: Gate) -> usize {
        let half = usize::from(self.is_lower == (gate.route.direction == Direction::In));
        64 * (half * GATES + gate.position())
    }

    pub fn word(&self, gate: Gate) -> &AtomicU32 {
        match &self.page {
            Page::Pinned(page) => page.word(self.offset(gate)),
            Page::Unpinned(page) => {
                assert!(self.offset(gate) < page.len());
                // SAFETY: the word is aligned and inside the mapping, which `self` keeps. Both ranks touch it
                // only atomically.
                unsafe { AtomicU32::from_ptr(page.as_ptr().add(self.offset(gate)).cast()) }
            }
        }
    }

    /// The GPU's address of a gate, if streams can see it.
    pub fn address(&self, gate: Gate) -> Option<u64> {
        match &self.page {
            Page::Pinned(page) => Some(page.address + self.offset(gate) as u64),
            Page::Unpinned(_) => None,
        }
    }

    pub fn is_open(&self, gate: Gate) -> bool {
        self.word(gate).load(Acquire) & gate.before() != 0
    }
}

/// One rank's half of a pair of [`EventGates`].
pub(crate) struct EventGateHalf {
    /// The gates of the routes into this rank.
    states: [AtomicU32; GATES],
    /// For each direction and gate, the end of this rank's last round there.
    events: Vec<Event>,
}

impl EventGateHalf {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self {
            states: std::array::from_fn(|_| AtomicU32::new(EMPTY)),
            events: (0..2 * GATES)
                .map(|_| Event::new(device))
                .collect::<Result<_>>()?,
        })
    }
}

/// Gates between two ranks of one process. They say what has been *enqueued*, and events order the streams.
/// No wait is then enqueued before the work that ends it, so the ranks' streams may share a hardware queue, and a
/// thread may free memory or load a kernel at any time.
pub(crate) struct EventGates {
    pub ours: Arc<EventGateHalf>,
    pub theirs: Arc<EventGateHalf>,
}

impl EventGates {
    fn state(&self, gate: Gate) -> &AtomicU32 {
        match gate.route.direction {
            Direction::In => &self.ours.states[gate.position()],
            Direction::Out => &self.theirs.states[gate.position()],
        }
    }

    pub fn is_open(&self, gate: Gate) -> bool {
        self.state(gate).load(Acquire) == gate.before()
    }

    /// Makes `stream` wait for the peer's last round at an open gate.
    pub fn enter(&self, gate: Gate, stream: &Stream) -> Result<()> {
        let their_direction = 1 - gate.route.direction as usize;
        self.theirs.events[their_direction * GATES + gate.position()].enqueue_wait(stream, 0)
    }

    /// Hands the gate to the peer, after this rank's round has been enqueued.
    pub fn leave(&self, gate: Gate, stream: &Stream) -> Result<()> {
        self.ours.events[gate.route.direction as usize * GATES + gate.position()]
            .record(stream, 0)?;
        self.state(gate).store(gate.after(), Release);
        Ok(())
    }
}
