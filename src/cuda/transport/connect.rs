//! Making a rank's links at join.
//!
//! Every two ranks swap what their GPUs can do, map each other's pool of queues, and send a nonce through it,
//! since a driver may claim peer access that does not work. All ranks see the same facts, so they agree on the
//! geometry of the queues and on how kernels wait.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{Pod, Zeroable};

use super::exchange::{Exchange, PeerConnection};
use super::gate::{EventGateHalf, EventGates, MemoryGates, PAGE_BYTES, Page};
use super::geometry::Geometry;
use super::link::{Link, Links, Path, ProxyQueues, Region};
use super::pool::Pool;
use super::self_test::{Abilities, abilities};
use crate::bootstrap::config::GpuWait;
use crate::control::{World, name_ranks, warn};
use crate::cuda::control_block::free_when_idle;
use crate::cuda::driver::api::{call, lock};
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::{DeviceMemory, IpcHandle, Pinned};
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::utilities::{Piece, Utilities};
use crate::transport::Stream as Socket;
use crate::types::cause::CudaErrorKind;
use crate::types::error::{Error, Result};

/// The world's channel for set-up, gates and the proxy's socket, and the one for queues in shared memory.
const MAIN_CHANNEL: u8 = 2;
const QUEUES_CHANNEL: u8 = 3;

/// How this rank's work waits for its peers. The first three fields are the same on all ranks.
#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    /// Whether the kernels of direct calls spin, and those of captured calls. Otherwise gates hold them back.
    pub spins: bool,
    pub spins_when_captured: bool,
    pub has_stream_waits: bool,
    /// Whether two ranks of this process use one GPU, and so perhaps one hardware queue.
    pub shares_a_context: bool,
    pub holds_work_back: bool,
}

pub(crate) struct Connected<T> {
    pub links: Links,
    pub pool: Pool,
    pub waiting: Waiting,
    /// The sockets for proxy threads to serve, by peer.
    pub sockets: Vec<(usize, Socket)>,
    /// What each rank shared, if all are in this process and may use each other's buffers. Otherwise empty.
    pub shared: Vec<Arc<T>>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GpuInfo {
    /// Tests the paths from this rank, and finds its [`Offer`] within a process.
    nonce: u64,
    /// The layout of its pool.
    geometry: Geometry,
    gpu: [u8; 16],
    pool: IpcHandle,
    multiprocessors: u16,
    is_exported: u8,
    can_spin: u8,
    has_stream_waits: u8,
    can_register: u8,
    must_spin: u8,
    must_not_spin: u8,
}

/// What a rank shares with the other ranks of its process.
struct Offer {
    device: Arc<Device>,
    pool: Option<Arc<DeviceMemory>>,
    event_gates: HashMap<usize, Arc<EventGateHalf>>,
    shared: Arc<dyn Any + Send + Sync>,
}

static OFFERS: Mutex<BTreeMap<u64, Weak<Offer>>> = Mutex::new(BTreeMap::new());

/// What is known of one peer.
struct Peer {
    rank: usize,
    info: GpuInfo,
    /// Its offer, if it is in this process.
    offer: Option<Arc<Offer>>,
    /// Its pool, if each GPU can write to the other's.
    pool: Option<Arc<DeviceMemory>>,
    /// Whether both ranks can pin a segment that they share.
    shares_memory: bool,
}

struct Setup<'a> {
    world: &'a World,
    exchange: Exchange<'a>,
    device: &'a Arc<Device>,
    utilities: &'a Utilities,
    abilities: Abilities,
    /// The ranks of this host.
    neighbours: Vec<usize>,
}

/// Every rank of the world must call it. `shared` is for the other ranks of this process.
pub(crate) fn connect<T: Send + Sync + 'static>(
    world: &World,
    device: &Arc<Device>,
    utilities: &Utilities,
    shared: Arc<T>,
) -> Result<Connected<T>> {
    let members = world.members();
    let is_neighbour = |&other: &usize| members[other].host == members[world.rank()].host;
    let setup = Setup {
        world,
        exchange: Exchange::new(world),
        device,
        utilities,
        abilities: if world.size() > 1 {
            abilities(device, utilities)?
        } else {
            Abilities::default()
        },
        neighbours: (0..world.size()).filter(is_neighbour).collect(),
    };
    setup.run(shared)
}

impl Setup<'_> {
    fn run<T: Send + Sync + 'static>(&self, shared: Arc<T>) -> Result<Connected<T>> {
        let rank = self.world.rank();
        let (offer, ours) = self.offer(Arc::clone(&shared) as _)?;
        // If joining fails, nobody can say which processes have mapped the pool, so it is never freed.
        let exported = ManuallyDrop::new(offer.pool.clone().filter(|_| ours.is_exported != 0));
        let ranks = Vec::from_iter((0..self.world.size()).filter(|&peer| peer != rank));
        let mut connections = self.exchange.open(&ranks, MAIN_CHANNEL, PAGE_BYTES)?;
        let infos = self.exchange.swap(&mut connections, |_| ours)?;
        let mut peers = connections
            .iter()
            .zip(infos)
            .map(|(connection, info)| self.peer(connection, info))
            .collect::<Result<Vec<_>>>()?;
        self.map_pools(&offer, &ours, &mut connections, &mut peers)?;

        let is_direct = peers.iter().all(|peer| peer.pool.is_some());
        let needs_no_socket = peers
            .iter()
            .all(|peer| peer.pool.is_some() || peer.shares_memory);
        let all_are_direct = self.holds_for_all(&mut connections, is_direct)?;
        let world_has_sockets = !self.holds_for_all(&mut connections, needs_no_socket)?;
        let everyone = Vec::from_iter(peers.iter().map(|peer| peer.info).chain([ours]));
        let waiting = self.choose_waiting(&everyone);
        let geometry = choose_geometry(&everyone, waiting.spins, all_are_direct);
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
        if all_are_direct && !waiting.spins && peers.iter().all(|peer| peer.offer.is_some()) {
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

    fn is_sibling(&self, peer: usize) -> bool {
        let members = self.world.members();
        members[peer].process == members[self.world.rank()].process
    }

    /// Where the region from `sender` lies in the pool of `receiver`.
    fn region(
        &self,
        pool: &DeviceMemory,
        layout: Geometry,
        sender: usize,
        receiver: usize,
    ) -> Region {
        let before = self
            .neighbours
            .iter()
            .filter(|&&other| other < sender && other != receiver)
            .count();
        Region {
            address: pool.address + (before * layout.region_bytes()) as u64,
            layout,
        }
    }

    fn offer(&self, shared: Arc<dyn Any + Send + Sync>) -> Result<(Arc<Offer>, GpuInfo)> {
        let config = self.world.config();
        let size = self.world.size();
        let multiprocessors = self.device.multiprocessors;
        let geometry = Geometry::propose(
            size,
            self.neighbours.len() == size,
            multiprocessors,
            config.gpu_buffer,
        );
        let senders = self.neighbours.len() - 1;
        let pool = (senders > 0 && config.peer_access)
            .then(|| self.new_pool(geometry, senders))
            .transpose()?;
        let has_other_processes = self.neighbours.iter().any(|&other| !self.is_sibling(other));
        let exported = pool
            .as_ref()
            .filter(|_| has_other_processes)
            .and_then(|pool| pool.export().ok());

        let mut event_gates = HashMap::new();
        for peer in (0..size).filter(|&peer| peer != self.world.rank() && self.is_sibling(peer)) {
            event_gates.insert(peer, Arc::new(EventGateHalf::new(self.device)?));
        }
        let offer = Arc::new(Offer {
            device: Arc::clone(self.device),
            pool,
            event_gates,
            shared,
        });
        let info = GpuInfo {
            nonce: getrandom::u64().map_err(|error| {
                Error::System(format!("could not draw a nonce: {error}").into())
            })? | 1,
            geometry,
            gpu: self.device.identity()?,
            pool: exported.unwrap_or([0; 64]),
            multiprocessors: multiprocessors as u16,
            is_exported: exported.is_some().into(),
            can_spin: self.abilities.can_spin.into(),
            has_stream_waits: self.abilities.has_stream_waits.into(),
            can_register: self.abilities.can_register.into(),
            must_spin: (config.gpu_wait == GpuWait::Kernel).into(),
            must_not_spin: (config.gpu_wait == GpuWait::Stream).into(),
        };
        let mut offers = lock(&OFFERS);
        offers.retain(|_, offer| offer.strong_count() > 0);
        offers.insert(info.nonce, Arc::downgrade(&offer));
        Ok((offer, info))
    }

    /// Device memory for a region from each of `senders`, with its heads zeroed.
    fn new_pool(&self, geometry: Geometry, senders: usize) -> Result<Arc<DeviceMemory>> {
        let pool = DeviceMemory::new(self.device, senders * geometry.region_bytes())?;
        self.run_now(|stream| {
            (0..senders).try_for_each(|sender| {
                let region = pool.address + (sender * geometry.region_bytes()) as u64;
                // SAFETY: the range lies in the pool, which outlives the stream's work.
                unsafe {
                    call!(cuMemsetD32Async(
                        region,
                        0,
                        geometry.heads_bytes() / 4,
                        stream.raw()
                    ))
                }
            })
        })?;
        Ok(Arc::new(pool))
    }

    /// Enqueues work on a new stream, and waits for it.
    fn run_now(&self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        self.device
            .within(|| Stream::temporary(|stream| enqueue(stream).and(stream.wait())))
    }

    fn peer(&self, connection: &PeerConnection, info: GpuInfo) -> Result<Peer> {
        if !info.geometry.is_valid(self.world.size()) {
            let detail = format!(
                "it proposes GPU queues of {:?}, which no rank can have",
                info.geometry
            );
            return Err(Error::Disagreement {
                rank: self.world.rank(),
                peer: connection.peer,
                detail,
            });
        }
        let offer = || lock(&OFFERS).get(&info.nonce)?.upgrade();
        Ok(Peer {
            rank: connection.peer,
            info,
            offer: self.is_sibling(connection.peer).then(offer).flatten(),
            pool: None,
            shares_memory: connection.segment.is_some()
                && self.abilities.can_register
                && info.can_register != 0,
        })
    }

    /// Maps the pool of each peer whose GPU this one can really write to, and which can write to this one.
    fn map_pools(
        &self,
        offer: &Offer,
        ours: &GpuInfo,
        connections: &mut [PeerConnection],
        peers: &mut [Peer],
    ) -> Result<()> {
        let rank = self.world.rank();
        for (peer, connection) in peers.iter_mut().zip(&*connections) {
            if offer.pool.is_none() || connection.segment.is_none() {
                continue;
            }
            peer.pool = match &peer.offer {
                Some(theirs) => theirs
                    .pool
                    .clone()
                    .filter(|_| self.device.reach(&theirs.device)),
                None if peer.info.is_exported != 0 => {
                    DeviceMemory::import(self.device, peer.info.pool)
                        .ok()
                        .map(Arc::new)
                }
                None => None,
            };
        }
        let are_mapped = self.exchange.both(
            connections,
            &Vec::from_iter(peers.iter().map(|peer| peer.pool.is_some())),
        )?;
        let probe = |(peer, &is_mapped): (&Peer, &bool)| {
            let their_pool = peer.pool.as_ref().filter(|_| is_mapped)?;
            Some(Probe {
                outgoing: self
                    .region(their_pool, peer.info.geometry, rank, peer.rank)
                    .address,
                incoming: self
                    .region(offer.pool.as_ref()?, ours.geometry, peer.rank, rank)
                    .address,
                expected: peer.info.nonce,
            })
        };
        let probes = Vec::from_iter(peers.iter().zip(&are_mapped).map(probe));
        let works = self.test_paths(ours.nonce, connections, &probes)?;
        for (at, peer) in peers.iter_mut().enumerate().filter(|(at, _)| !works[*at]) {
            free_when_idle(peer.pool.take());
            if are_mapped[at] && rank < peer.rank {
                warn(&format!(
                    "the driver claims peer access between the GPUs of ranks {rank} and {}, but a test word did not \
                     arrive, so their data goes through host memory; check the machine's IOMMU and PCIe ACS settings",
                    peer.rank
                ));
            }
        }
        Ok(())
    }

    /// A kernel writes our nonce through each path, and another reads what the peer's kernel wrote. Returns for
    /// each connection whether both nonces arrived.
    fn test_paths(
        &self,
        nonce: u64,
        connections: &mut [PeerConnection],
        probes: &[Option<Probe>],
    ) -> Result<Vec<bool>> {
        let words = Pinned::new(self.device, 8 * (1 + probes.len()))?;
        words.long_word(0).store(nonce, Release);
        let copy = |piece: &dyn Fn(usize, &Probe) -> (u64, u64)| {
            let pieces = probes
                .iter()
                .enumerate()
                .filter_map(|(at, probe)| Some(piece(at, probe.as_ref()?)));
            let pieces = Vec::from_iter(pieces.map(|(from, to)| Piece { from, to, bytes: 8 }));
            // SAFETY: each piece is between a word of `words` and the nonce of a mapped region.
            self.run_now(|stream| unsafe { self.utilities.copy_pieces(stream, &pieces) })
        };
        copy(&|_, probe| (words.address, probe.outgoing))?;
        self.exchange.swap(connections, |_| 0_u8)?;
        copy(&|at, probe| (probe.incoming, words.address + 8 * (1 + at) as u64))?;
        let has_arrived = |(at, probe): (usize, &Option<Probe>)| {
            probe
                .as_ref()
                .is_some_and(|probe| words.long_word(8 * (1 + at)).load(Acquire) == probe.expected)
        };
        let have_arrived = Vec::from_iter(probes.iter().enumerate().map(has_arrived));
        free_when_idle(words);
        self.exchange.both(connections, &have_arrived)
    }

    fn choose_waiting(&self, everyone: &[GpuInfo]) -> Waiting {
        let members = self.world.members();
        let siblings = Vec::from_iter(members.iter().filter(|member| self.is_sibling(member.rank)));
        let obstacle = if everyone.iter().any(|info| info.must_not_spin != 0) {
            Some("RINGFOLD_GPU_WAIT=stream asks for it")
        } else if everyone.iter().any(|info| ranks_on(everyone, info) > 1) {
            Some("some ranks share a GPU")
        } else if everyone.iter().any(|info| info.can_spin == 0) {
            Some("some rank's GPU has a display watchdog, or its launches block")
        } else {
            None
        };
        let is_forced = members.len() == 1 || everyone.iter().all(|info| info.must_spin != 0);
        // A thread that frees memory waits for its GPU, and a sibling's kernel there could be spinning for it.
        let why_not = obstacle
            .or((siblings.len() == members.len()).then_some("all ranks are in this process"));
        let mut devices = Vec::from_iter(siblings.iter().map(|member| member.device));
        devices.sort_unstable();
        let waiting = Waiting {
            spins: is_forced || why_not.is_none(),
            spins_when_captured: is_forced || obstacle.is_none(),
            has_stream_waits: everyone.iter().all(|info| info.has_stream_waits != 0),
            shares_a_context: devices.windows(2).any(|pair| pair[0] == pair[1]),
            holds_work_back: self.abilities.holds_work_back,
        };
        let rank = self.world.rank();
        match why_not.filter(|_| !waiting.spins) {
            None => tracing::info!(rank, "each call on the GPU is one launch"),
            Some(why) => tracing::info!(
                rank,
                stream_waits = waiting.has_stream_waits,
                "the GPU's kernel is launched once for each round, because {why}"
            ),
        }
        waiting
    }

    /// Pinned memory for the queues to each peer of this host whose GPU cannot be reached.
    fn share_memory(
        &self,
        ours: &GpuInfo,
        peers: &[Peer],
        geometry: Geometry,
    ) -> Result<HashMap<usize, Pinned>> {
        let peers = Vec::from_iter(
            peers
                .iter()
                .filter(|peer| peer.pool.is_none() && peer.shares_memory),
        );
        if peers.is_empty() {
            return Ok(HashMap::new());
        }
        let ranks = Vec::from_iter(peers.iter().map(|peer| peer.rank));
        let mut connections =
            self.exchange
                .open(&ranks, QUEUES_CHANNEL, 2 * geometry.region_bytes())?;
        let mut memories = HashMap::new();
        let mut probes = Vec::new();
        for (peer, connection) in peers.iter().zip(&mut connections) {
            let memory = connection
                .segment
                .take()
                .map(|segment| Pinned::register(self.device, segment))
                .transpose()?;
            probes.push(memory.as_ref().map(|memory| {
                let (incoming, outgoing) = halves(memory, geometry, self.world.rank() < peer.rank);
                Probe {
                    outgoing: outgoing.address,
                    incoming: incoming.address,
                    expected: peer.info.nonce,
                }
            }));
            memories.extend(memory.map(|memory| (peer.rank, memory)));
        }
        match self
            .test_paths(ours.nonce, &mut connections, &probes)?
            .iter()
            .position(|works| !works)
        {
            None => Ok(memories),
            Some(at) => Err(Error::cuda(
                CudaErrorKind::Driver,
                None,
                format!(
                    "a test word did not pass between this GPU and that of rank {} through pinned shared memory; \
                     set RINGFOLD_SHM_DISABLE=1 to use sockets",
                    ranks[at]
                ),
            )),
        }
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
                    Path::Peer {
                        _their_pool: theirs,
                    },
                    (incoming, outgoing),
                )
            } else if let Some(memory) = shared_memory {
                let regions = halves(&memory, geometry, is_lower);
                (Path::Host { _memory: memory }, regions)
            } else {
                connected.sockets.push((peer.rank, connection.socket));
                let memory = Pinned::new(self.device, 2 * geometry.region_bytes())?;
                let regions = halves(&memory, geometry, true);
                (Path::Socket(ProxyQueues::new(memory)), regions)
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
                .filter(|_| !matches!(path, Path::Socket(_)));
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

    /// Logs the path to each peer, and why it is no faster one.
    fn log_paths(&self, peers: &[Peer], geometry: Geometry) {
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for peer in peers {
            let path = if peer.pool.is_some() {
                "device memory, because each GPU can write to the other's"
            } else if !self.neighbours.contains(&peer.rank) {
                "pinned host memory and TCP, because the ranks share no memory"
            } else if !peer.shares_memory {
                "pinned host memory and a socket, because a driver cannot pin shared memory"
            } else if self.world.config().peer_access {
                "pinned host memory, because peer access does not work, or the peer has turned it off"
            } else {
                "pinned host memory, because peer access is off here (RINGFOLD_P2P_DISABLE)"
            };
            groups.entry(path).or_default().push(peer.rank);
        }
        for (path, ranks) in groups {
            tracing::info!(
                rank = self.world.rank(),
                stripes = geometry.stripes(),
                slot_bytes = geometry.slot_bytes(),
                "GPU buffers go to {} through {path}",
                name_ranks(ranks)
            );
        }
    }
}

/// The GPU's addresses of the nonces of a link's two regions, and the nonce that should come in.
struct Probe {
    outgoing: u64,
    incoming: u64,
    expected: u64,
}

/// The number of ranks that use the same GPU as the one with this `info`.
fn ranks_on(everyone: &[GpuInfo], info: &GpuInfo) -> usize {
    everyone
        .iter()
        .filter(|other| other.gpu == info.gpu)
        .count()
}

fn choose_geometry(everyone: &[GpuInfo], spins: bool, all_are_direct: bool) -> Geometry {
    // Spinning kernels that were forced onto one GPU must all fit on it at once.
    let affordable = |info: &GpuInfo| match spins {
        true => info
            .geometry
            .with_at_most(usize::from(info.multiprocessors) / ranks_on(everyone, info)),
        false => info.geometry,
    };
    let geometry = everyone
        .iter()
        .map(affordable)
        .fold(everyone[0].geometry, Geometry::meet);
    if all_are_direct {
        geometry
    } else {
        geometry.for_host_memory()
    }
}

/// The incoming and the outgoing region in pinned memory that holds both.
fn halves(memory: &Pinned, layout: Geometry, incoming_is_first: bool) -> (Region, Region) {
    let first = Region {
        address: memory.address,
        layout,
    };
    let second = Region {
        address: memory.address + layout.region_bytes() as u64,
        layout,
    };
    if incoming_is_first {
        (first, second)
    } else {
        (second, first)
    }
}
