//! Making a rank's links at join.
//!
//! Over the connections of `exchange`, every two ranks swap an `offer`, which says what their `self_test` found.
//! They then try the `paths` between their GPUs, and come to an `agreement` on the queues and on how kernels wait.

mod agreement;
mod exchange;
mod offer;
mod paths;
mod self_test;
mod setup;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::gate::{EventGates, MemoryGates, PAGE_BYTES, Page};
use super::link::{Link, Links, Path, ProxyQueues};
use super::pool::Pool;
use crate::control::World;
use crate::cuda::control_block::free_when_idle;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::Pinned;
use crate::cuda::jit::utilities::Utilities;
use crate::transport::Stream as TcpStream;
use crate::types::error::Result;
pub(crate) use agreement::Waiting;
use agreement::choose_geometry;
use exchange::{Exchange, MAIN_CHANNEL, PeerConnection};
use offer::{GpuInfo, Offer, Peer};
use paths::halves;
use self_test::{Abilities, abilities};
use setup::Setup;

pub(crate) struct Connected<T> {
    pub links: Links,
    pub pool: Pool,
    pub waiting: Waiting,
    /// The sockets for proxy threads to serve, by peer.
    pub sockets: Vec<(usize, TcpStream)>,
    /// What each rank shared, if all are in this process and may use each other's buffers. Otherwise empty.
    pub shared: Vec<Arc<T>>,
}

/// A rank's connections to all its peers, before anything has run on its GPU.
pub(crate) struct Opened {
    exchange: Exchange,
    connections: Vec<PeerConnection>,
}

impl Opened {
    /// Every rank of the world must call it. `is_busy` says whether other work may hold up this rank's GPU.
    pub fn new(world: &Arc<World>, is_busy: bool) -> Result<Self> {
        let mut exchange = Exchange::new(world)?;
        let ranks = Vec::from_iter((0..world.size()).filter(|&peer| peer != world.rank()));
        let mut connections = exchange.open(&ranks, MAIN_CHANNEL, PAGE_BYTES)?;
        let are_busy = exchange.swap(&mut connections, |_| u8::from(is_busy))?;
        let busy_peer = ranks.iter().zip(are_busy).find(|&(_, busy)| busy != 0);
        exchange.busy_rank = busy_peer
            .map(|(&peer, _)| peer)
            .or(is_busy.then_some(world.rank()));
        Ok(Self {
            exchange,
            connections,
        })
    }

    /// Whether other work may hold up any rank's GPU. All ranks get the same answer.
    pub fn any_is_busy(&self) -> bool {
        self.exchange.busy_rank.is_some()
    }
}

/// Every rank of the world must call it. `shared` is for the other ranks of this process.
pub(crate) fn connect<T: Send + Sync + 'static>(
    world: &World,
    opened: Opened,
    device: &Arc<Device>,
    utilities: &Utilities,
    shared: Arc<T>,
) -> Result<Connected<T>> {
    let members = world.members();
    let is_local = |&other: &usize| members[other].host == members[world.rank()].host;
    let setup = Setup {
        world,
        exchange: opened.exchange,
        device,
        utilities,
        abilities: if world.size() > 1 {
            abilities(device, utilities)?
        } else {
            Abilities::default()
        },
        local_ranks: (0..world.size()).filter(is_local).collect(),
    };
    setup.run(opened.connections, shared)
}

impl Setup<'_> {
    fn run<T: Send + Sync + 'static>(
        &self,
        mut connections: Vec<PeerConnection>,
        shared: Arc<T>,
    ) -> Result<Connected<T>> {
        let rank = self.world.rank();
        let (offer, ours) = self.offer(Arc::clone(&shared) as _)?;
        // If joining fails, nobody can say which processes have mapped the pool, so it is never freed.
        let exported = ManuallyDrop::new(offer.pool.clone().filter(|_| ours.is_exported != 0));
        let infos = self.exchange.swap(&mut connections, |_| ours)?;
        let mut peers = connections
            .iter()
            .zip(infos)
            .map(|(connection, info)| self.peer(connection, info))
            .collect::<Result<Vec<_>>>()?;
        self.map_pools(&offer, &ours, &mut connections, &mut peers)?;

        let has_peer_access = peers.iter().all(|peer| peer.pool.is_some());
        let needs_no_socket = peers
            .iter()
            .all(|peer| peer.pool.is_some() || peer.shares_memory);
        let all_have_peer_access = self.holds_for_all(&mut connections, has_peer_access)?;
        let world_has_sockets = !self.holds_for_all(&mut connections, needs_no_socket)?;
        let everyone = Vec::from_iter(peers.iter().map(|peer| peer.info).chain([ours]));
        let waiting = self.choose_waiting(&everyone);
        let geometry = choose_geometry(&everyone, waiting.spins, all_have_peer_access);
        let mut shared_memory = self.share_memory(&ours, &peers, geometry)?;

        let mut connected = Connected {
            links: Links {
                by_peer: (0..self.world.size()).map(|_| None).collect(),
                geometry,
                world_has_sockets,
            },
            pool: Pool::default(),
            waiting,
            sockets: Vec::new(),
            shared: Vec::new(),
        };
        self.log_paths(&peers, geometry);
        if all_have_peer_access && !waiting.spins && peers.iter().all(|peer| peer.offer.is_some()) {
            tracing::info!(
                rank,
                "calls use GPU buffers where they lie, because all ranks are in this process"
            );
            let theirs = peers
                .iter()
                .filter_map(|peer| Arc::clone(&peer.offer.as_ref()?.shared).downcast().ok());
            connected.shared = theirs.collect();
            connected.shared.insert(rank, shared);
        }
        for (peer, connection) in peers.into_iter().zip(connections) {
            let memory = shared_memory.remove(&peer.rank);
            self.add_link(&mut connected, (&offer, &ours), peer, connection, memory)?;
        }
        // If no link uses the pool, this frees it.
        free_when_idle((offer, ManuallyDrop::into_inner(exported)));
        Ok(connected)
    }

    /// Whether every rank of the world says yes.
    fn holds_for_all(&self, connections: &mut [PeerConnection], ours: bool) -> Result<bool> {
        Ok(!self
            .exchange
            .both(connections, &vec![ours; connections.len()])?
            .contains(&false))
    }

    fn add_link<T>(
        &self,
        connected: &mut Connected<T>,
        (offer, ours): (&Offer, &GpuInfo),
        peer: Peer,
        connection: PeerConnection,
        shared_memory: Option<Pinned>,
    ) -> Result<()> {
        let rank = self.world.rank();
        let is_lower = rank < peer.rank;
        let geometry = connected.links.geometry;
        let (path, (incoming, outgoing)) =
            if let (Some(theirs), Some(own)) = (peer.pool, &offer.pool) {
                connected.pool.memory = Some(Arc::clone(own));
                connected
                    .pool
                    .importers
                    .extend(peer.offer.is_none().then_some(connection.socket));
                let incoming = self.region(own, ours.geometry, peer.rank, rank);
                let outgoing = self.region(&theirs, peer.info.geometry, rank, peer.rank);
                (
                    Path::PeerMemory {
                        _their_pool: theirs,
                    },
                    (incoming, outgoing),
                )
            } else if let Some(memory) = shared_memory {
                let regions = halves(&memory, geometry, is_lower);
                (Path::Pinned { _memory: memory }, regions)
            } else {
                connected.sockets.push((peer.rank, connection.socket));
                let memory = Pinned::new(self.device, 2 * geometry.region_bytes())?;
                let regions = halves(&memory, geometry, true);
                (Path::Proxy(ProxyQueues::new(memory)), regions)
            };

        let waiting = connected.waiting;
        let event_gates = peer.offer.filter(|_| !waiting.spins).and_then(|theirs| {
            Some(EventGates {
                ours: Arc::clone(offer.event_gates.get(&peer.rank)?),
                theirs: Arc::clone(theirs.event_gates.get(&rank)?),
            })
        });
        // A graph cannot use event gates.
        let may_capture_rounds = !waiting.spins_when_captured && waiting.has_stream_waits;
        let memory_gates = if !waiting.spins && event_gates.is_none() || may_capture_rounds {
            let segment = connection
                .segment
                .filter(|_| !matches!(path, Path::Proxy(_)));
            let is_shared = segment.is_some();
            let page = match segment {
                Some(segment) if waiting.has_stream_waits => {
                    Page::Pinned(Pinned::register(self.device, segment)?)
                }
                Some(segment) => Page::Unpinned(segment),
                None => Page::Pinned(Pinned::new(self.device, PAGE_BYTES)?),
            };
            Some(MemoryGates::new(page, is_lower, is_shared))
        } else {
            None
        };
        connected.links.by_peer[peer.rank] = Some(Link {
            path,
            incoming,
            outgoing,
            memory_gates,
            event_gates,
        });
        Ok(())
    }
}
