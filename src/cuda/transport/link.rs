//! A link: the queues between two ranks' GPUs. `kernels/queue.cu` has the protocol.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicU32};

use bytemuck::Zeroable;

use super::gate::{EventGates, MemoryGates};
use super::geometry::{CHANNELS, Direction, Geometry, Route};
use crate::cuda::driver::memory::{DeviceMemory, Pinned};
use crate::cuda::layout::{QueueEnd, SHORT_BYTES};

/// Over a socket, each message costs system calls.
const SHORTEST_TILE_WITH_SOCKETS: usize = 64 << 10;

/// Where a link's queues are.
pub(crate) enum Path {
    /// In the memory of each receiver's GPU.
    PeerMemory { _their_pool: Arc<DeviceMemory> },
    /// In pinned memory that both ranks have mapped.
    Pinned { _memory: Pinned },
    /// In pinned memory at each end. Proxy threads carry the messages and credits between the two copies.
    Proxy(ProxyQueues),
}

/// One end's copy of the queues of a link over a socket: the incoming region, and then the outgoing one.
pub(crate) struct ProxyQueues {
    pub memory: Pinned,
    /// Whether the socket has ended, so that no more will come.
    pub has_ended: AtomicBool,
    /// Counts requests to deliver all that the kernel has published. The proxy copies the count to
    /// `deliveries_confirmed` once the peer has acknowledged those messages.
    pub deliveries_requested: AtomicU32,
    pub deliveries_confirmed: AtomicU32,
}

impl ProxyQueues {
    pub fn new(memory: Pinned) -> Self {
        Self {
            memory,
            has_ended: AtomicBool::new(false),
            deliveries_requested: AtomicU32::new(0),
            deliveries_confirmed: AtomicU32::new(0),
        }
    }
}

/// The queues of one direction, at the GPU's `address`.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub address: u64,
    /// The geometry that it was laid out for. The world's may be smaller.
    pub geometry: Geometry,
}

pub(crate) struct Link {
    pub path: Path,
    pub incoming: Region,
    pub outgoing: Region,
    /// These exist only in a world whose kernels may not always spin.
    pub memory_gates: Option<MemoryGates>,
    pub event_gates: Option<EventGates>,
}

impl Link {
    pub fn proxy_queues(&self) -> Option<&ProxyQueues> {
        match &self.path {
            Path::Proxy(queues) => Some(queues),
            _ => None,
        }
    }

    fn queue_end(&self, route: Route, stripe: usize) -> QueueEnd {
        let (region, opposite) = match route.direction {
            Direction::In => (self.incoming, self.outgoing),
            Direction::Out => (self.outgoing, self.incoming),
        };
        let head = |region: Region| {
            region.address + region.geometry.head_offset(route.channel, stripe) as u64
        };
        QueueEnd {
            head: head(region),
            slots: region.address + region.geometry.slots_offset(route.channel, stripe) as u64,
            // The credit lies with the sender, which polls it, in the head of the opposite queue.
            credit: head(opposite),
            // Flags would double the bytes on the network.
            takes_short: self.proxy_queues().is_none().into(),
            ..Zeroable::zeroed()
        }
    }
}

/// A rank's links, and what all ranks have agreed on about them.
pub(crate) struct Links {
    /// By peer. A rank has no link to itself.
    pub by_peer: Vec<Option<Link>>,
    pub geometry: Geometry,
    /// Whether any two ranks of the world are linked by a socket.
    pub world_has_sockets: bool,
}

impl Links {
    pub fn to(&self, peer: usize) -> &Link {
        self.by_peer[peer]
            .as_ref()
            .expect("a checked plan names only other ranks")
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Link)> {
        self.by_peer
            .iter()
            .enumerate()
            .filter_map(|(peer, link)| Some((peer, link.as_ref()?)))
    }

    /// The bytes below which a chunk is not cut further to occupy more stripes.
    pub fn shortest_tile(&self) -> usize {
        if self.world_has_sockets {
            SHORTEST_TILE_WITH_SOCKETS
        } else {
            SHORT_BYTES
        }
    }

    pub fn end_count(&self) -> usize {
        self.by_peer.len() * 2 * CHANNELS * self.geometry.stripes()
    }

    /// The kernel's table of queue ends, before any message.
    pub fn queue_ends(&self) -> Vec<QueueEnd> {
        let ends = |route: Route| {
            let link = self.by_peer[route.peer].as_ref();
            (0..self.geometry.stripes()).map(move |stripe| {
                link.map_or(Zeroable::zeroed(), |link| link.queue_end(route, stripe))
            })
        };
        Route::all(self.by_peer.len()).flat_map(ends).collect()
    }

    /// Asks the proxies to confirm the delivery of all that kernels have published so far.
    pub fn request_delivery(&self) {
        for queues in self.iter().filter_map(|(_, link)| link.proxy_queues()) {
            queues.deliveries_requested.fetch_add(1, AcqRel);
        }
    }

    /// The peers for which the last request has not been confirmed, and still could be.
    pub fn undelivered(&self) -> impl Iterator<Item = usize> {
        let is_pending = |queues: &ProxyQueues| {
            queues.deliveries_confirmed.load(Acquire) != queues.deliveries_requested.load(Acquire)
                && !queues.has_ended.load(Acquire)
        };
        self.iter()
            .filter(move |(_, link)| link.proxy_queues().is_some_and(is_pending))
            .map(|(peer, _)| peer)
    }
}
