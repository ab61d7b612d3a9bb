//! Making a rank's links at join: what each GPU can do, which can reach which, and where the slots go.
//!
//! Every two ranks swap peer infos over a wire of their own, and then tell each other whether they could map
//! the other's pool of slots. So joining takes no collective, and no call's number.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::queue::{
    CHANNELS, EMPTY, Link, Links, PAGE_BYTES, Path, Promise, Promises, slots_bytes,
};
use super::signal::has_stream_waits;
use crate::control::{World, name_ranks};
use crate::cuda::driver::api::lock;
use crate::cuda::driver::device::{Device, Event};
use crate::cuda::driver::memory::{DeviceMemory, IpcHandle, Pinned};
use crate::cuda::exec::direct_access::{DirectAccess, RankState};
use crate::os::{self, Handle, Interest, Segment};
use crate::plan::QUEUE_DEPTH;
use crate::plan::job::OrderingQueue;
use crate::transport::{Connection, Stream as Socket};
use crate::types::error::{Error, Result};

/// The world's channels that are ours. The second carries host slots, or the socket of sends and receives.
const WIRES: [u8; 2] = [2, 3];
/// What a rank's incoming slots may take in all, until they are at their smallest.
const POOL_BYTES: usize = 128 << 20;
const SMALLEST_SLOT: usize = 16 << 10;
const NAP: Duration = Duration::from_millis(50);

/// What the ranks have agreed on and made.
pub(crate) struct Connected {
    pub links: Links,
    pub pool: Pool,
    pub board: Arc<Pinned>,
    /// Where this rank meets the others, and the boards of all. Both are empty if there are no tables.
    pub tables: BTreeMap<OrderingQueue, Arc<DirectAccess>>,
    pub lenders: Vec<Arc<Pinned>>,
    /// The sockets for the proxy to serve: peer, channel and socket.
    pub sockets: Vec<(usize, usize, Socket)>,
    pub slot_bytes: usize,
    pub has_stream_waits: bool,
}

/// The slots on this rank's GPU, which must outlive other processes' mappings of them.
#[derive(Default)]
pub(crate) struct Pool {
    memory: Option<Arc<DeviceMemory>>,
    /// To each process that has mapped it. A byte, or the end, says that the mapping is gone.
    importers: Vec<Socket>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PeerInfo {
    /// Finds the [`Offer`], for ranks in the same process.
    token: u64,
    slot_bytes: u64,
    has_stream_waits: u32,
    is_exported: u32,
    gpu: [u8; 16],
    pool: IpcHandle,
}

/// What a rank shares with the others of its process.
struct Offer {
    device: Arc<Device>,
    pool: Option<Arc<DeviceMemory>>,
    /// The rank's [`Watchdog`](crate::cuda::Watchdog) keeps its failure here.
    board: Arc<Pinned>,
    /// One for each ordering queue, if all ranks are in this process.
    seats: BTreeMap<OrderingQueue, Arc<RankState>>,
    /// For the queues from each of them.
    promises: HashMap<usize, Promises>,
}

static OFFERS: Mutex<BTreeMap<u64, Weak<Offer>>> = Mutex::new(BTreeMap::new());

struct Setup<'a> {
    world: &'a World,
    device: &'a Arc<Device>,
    peers: Vec<usize>,
    /// The ranks of this host.
    neighbours: Vec<usize>,
    start: Instant,
}

pub(crate) fn connect(world: &World, device: &Arc<Device>) -> Result<Connected> {
    let (rank, members) = (world.rank(), world.members());
    let peers = (0..world.size()).filter(|&peer| peer != rank).collect();
    let neighbours = (0..world.size())
        .filter(|&other| members[other].host == members[rank].host)
        .collect();
    Setup {
        world,
        device,
        peers,
        neighbours,
        start: Instant::now(),
    }
    .hold()
}

impl Setup<'_> {
    fn hold(&self) -> Result<Connected> {
        let (offer, ours) = self.offer()?;
        // If joining fails, nobody can say which processes have mapped the pool, so it is never freed.
        let exported =
            std::mem::ManuallyDrop::new(offer.pool.clone().filter(|_| ours.is_exported != 0));
        let (pages, mut sockets): (Vec<_>, Vec<_>) = self
            .wires(&self.peers, WIRES[0], PAGE_BYTES)?
            .into_iter()
            .unzip();
        let peer_infos = self.swap(&mut sockets, |_| ours)?;
        let everyone = || peer_infos.iter().chain([&ours]);
        let slot_bytes = everyone()
            .map(|peer_info| peer_info.slot_bytes as usize)
            .min()
            .unwrap_or(0)
            .max(SMALLEST_SLOT);

        let siblings = Vec::from_iter(self.peers.iter().zip(&peer_infos).map(
            |(&peer, peer_info)| {
                self.is_sibling(peer)
                    .then(|| lock(&OFFERS).get(&peer_info.token)?.upgrade())
                    .flatten()
            },
        ));
        let mut pools = Vec::from_iter((0..peer_infos.len()).map(|at| {
            (offer.pool.is_some() && pages[at].is_some())
                .then(|| self.map(&peer_infos[at], siblings[at].as_deref()))
                .flatten()
        }));
        let answers = self.swap(&mut sockets, |at| u8::from(pools[at].is_some()))?;
        pools
            .iter_mut()
            .zip(&answers)
            .filter(|(_, answer)| **answer == 0)
            .for_each(|(pool, _)| *pool = None);

        let offers = self.all_offers(
            &offer,
            &siblings,
            &mut sockets,
            pools.iter().all(Option::is_some),
        )?;
        let (tables, lenders) = (
            self.tables(&offers),
            offers.iter().map(|it| Arc::clone(&it.board)).collect(),
        );

        let far = Vec::from_iter(
            self.peers
                .iter()
                .zip(&pools)
                .filter(|(_, pool)| pool.is_none())
                .map(|(&peer, _)| peer),
        );
        let both_ways = (2 * slots_bytes(slot_bytes)).next_multiple_of(PAGE_BYTES);
        let mut second_wires: HashMap<_, _> = far
            .iter()
            .copied()
            .zip(self.wires(&far, WIRES[1], both_ways)?)
            .collect();

        let (rank, mut links) = (
            self.world.rank(),
            Vec::from_iter((0..self.world.size()).map(|_| None)),
        );
        let (mut proxied, mut pool) = (Vec::new(), Pool::default());
        let mut accounts = BTreeMap::<_, Vec<usize>>::new();
        for (at, (page, socket)) in pages.into_iter().zip(sockets).enumerate() {
            let peer = self.peers[at];
            if answers[at] != 0 {
                pool.memory.clone_from(&offer.pool);
            }
            let is_importer = siblings[at].is_none() && answers[at] != 0;
            let path = match (
                pools[at].take().zip(offer.pool.as_ref()),
                second_wires.remove(&peer),
            ) {
                (Some((theirs, own)), _) => {
                    let inbound = own.address + self.place_in_pool(peer, rank, slot_bytes);
                    let outbound = theirs.address + self.place_in_pool(rank, peer, slot_bytes);
                    pool.importers.extend(is_importer.then_some(socket));
                    Path::Peer {
                        addresses: [inbound, outbound],
                        same_gpu: peer_infos[at].gpu == ours.gpu,
                        _theirs: theirs,
                    }
                }
                (_, Some((Some(slots), _))) => {
                    pool.importers.extend(is_importer.then_some(socket));
                    Path::Host(Pinned::new(self.device, slots)?)
                }
                (_, second) => {
                    proxied.push((peer, 0, socket));
                    proxied.extend(second.map(|(_, socket)| (peer, 1, socket)));
                    Path::Socket {
                        slots: Pinned::private(self.device, both_ways)?,
                        ended: Default::default(),
                    }
                }
            };
            let (how, why) = self.account_for(&path, offer.pool.is_some());
            accounts.entry((how, why)).or_default().push(peer);
            let page = match page {
                Some(page) => Pinned::new(self.device, page)?,
                None => Pinned::private(self.device, PAGE_BYTES)?,
            };
            let promises = siblings[at].as_ref().and_then(|theirs| {
                Some([
                    offer.promises.get(&peer)?.clone(),
                    theirs.promises.get(&rank)?.clone(),
                ])
            });
            links[peer] = Some(
                Link {
                    path,
                    page,
                    slot_bytes,
                    is_lower: rank < peer,
                    promises,
                }
                .open(),
            );
        }
        let has_stream_waits = everyone().all(|peer_info| peer_info.has_stream_waits != 0);
        for ((how, why), peers) in accounts {
            tracing::info!(
                rank,
                slot_bytes,
                "GPU buffers go to {} through {how}, because {why}",
                name_ranks(peers)
            );
        }
        if !has_stream_waits {
            tracing::info!(
                rank,
                "calls on the GPU will block, because some rank's driver has no stream waits"
            );
        }
        drop(std::mem::ManuallyDrop::into_inner(exported));
        let (links, board) = (Links(links), Arc::clone(&offer.board));
        Ok(Connected {
            links,
            pool,
            board,
            tables,
            lenders,
            sockets: proxied,
            slot_bytes,
            has_stream_waits,
        })
    }

    /// The offers of all ranks if they are in this process and each reaches every other's GPU, and else none.
    fn all_offers<'o>(
        &self,
        own: &'o Offer,
        siblings: &'o [Option<Arc<Offer>>],
        sockets: &mut [Socket],
        reaches_all: bool,
    ) -> Result<Vec<&'o Offer>> {
        if own.seats.is_empty()
            || self.swap(sockets, |_| u8::from(reaches_all))?.contains(&0)
            || !reaches_all
        {
            return Ok(Vec::new());
        }
        let (rank, mut offers) = (
            self.world.rank(),
            Vec::from_iter(siblings.iter().flatten().map(|it| &**it)),
        );
        offers.insert(rank, own);
        tracing::info!(
            rank,
            "calls use GPU buffers where they lie, because all ranks are in this process"
        );
        Ok(offers)
    }

    fn tables(&self, offers: &[&Offer]) -> BTreeMap<OrderingQueue, Arc<DirectAccess>> {
        let rank = self.world.rank();
        let seat = |rank: usize, ordering_queue| Arc::clone(&offers[rank].seats[&ordering_queue]);
        let pair = |from, to| {
            vec![
                seat(from, OrderingQueue::Send(to)),
                seat(to, OrderingQueue::Receive(from)),
            ]
        };
        let table = |&ordering_queue| {
            let seats = match ordering_queue {
                OrderingQueue::Send(peer) => pair(rank, peer),
                OrderingQueue::Receive(peer) => pair(peer, rank),
                _ => (0..offers.len())
                    .map(|other| seat(other, ordering_queue))
                    .collect(),
            };
            (ordering_queue, Arc::new(DirectAccess::new(rank, seats)))
        };
        offers
            .get(rank)
            .iter()
            .flat_map(|own| own.seats.keys())
            .map(table)
            .collect()
    }

    /// For the log: what a path is, and why it is no faster one.
    fn account_for(&self, path: &Path, has_pool: bool) -> (&'static str, &'static str) {
        let pinned = "pinned host memory";
        match path {
            Path::Peer { same_gpu: true, .. } => ("device memory", "they share a GPU"),
            Path::Peer { .. } => ("device memory", "the GPUs have peer access"),
            Path::Host(_) if has_pool => (
                pinned,
                "the driver refuses peer access, or the peer has turned it off",
            ),
            Path::Host(_) => (pinned, "peer access is off here (RINGFOLD_P2P_DISABLE)"),
            Path::Socket { .. } => ("pinned host memory and TCP", "the ranks share no memory"),
        }
    }

    fn is_sibling(&self, peer: usize) -> bool {
        self.world.members()[peer].process == self.world.members()[self.world.rank()].process
    }

    /// Enough for a tile to keep every multiprocessor busy; less where a socket should start early, or
    /// where there are many peers.
    fn slot_bytes(&self) -> usize {
        let busy = self.device.multiprocessors * (32 << 10);
        let largest = if self.neighbours.len() == self.world.size() {
            4 << 20
        } else {
            1 << 20
        };
        let share = POOL_BYTES / (CHANNELS * QUEUE_DEPTH * self.peers.len().max(1));
        1 << busy.min(largest).min(share).max(SMALLEST_SLOT).ilog2()
    }

    fn place_in_pool(&self, sender: usize, receiver: usize, slot_bytes: usize) -> u64 {
        let before = self
            .neighbours
            .iter()
            .filter(|&&other| other < sender && other != receiver)
            .count();
        (before * slots_bytes(slot_bytes)) as u64
    }

    fn offer(&self) -> Result<(Arc<Offer>, PeerInfo)> {
        let (device, slot_bytes, senders) =
            (self.device, self.slot_bytes(), self.neighbours.len() - 1);
        let pool = (senders > 0 && self.world.config().peer_access)
            .then(|| DeviceMemory::new(device, senders * slots_bytes(slot_bytes)).map(Arc::new))
            .transpose()?;
        let has_strangers = self.neighbours.iter().any(|&other| !self.is_sibling(other));
        let exported = pool
            .as_ref()
            .filter(|_| has_strangers)
            .and_then(|pool| pool.export().ok());

        let mut promises = HashMap::new();
        for &peer in self.peers.iter().filter(|&&peer| self.is_sibling(peer)) {
            let shares_context = self.world.members()[peer].device == Some(device.ordinal);
            let promise = |_| {
                let event = shares_context.then(|| Event::new(device)).transpose()?;
                Ok(Promise {
                    flag: AtomicU32::new(EMPTY),
                    event,
                })
            };
            promises.insert(
                peer,
                (0..CHANNELS * QUEUE_DEPTH)
                    .map(promise)
                    .collect::<Result<_>>()?,
            );
        }
        let mut seats = BTreeMap::new();
        if !self.peers.is_empty() && promises.len() == self.peers.len() {
            let transfers = self
                .peers
                .iter()
                .flat_map(|&peer| [OrderingQueue::Send(peer), OrderingQueue::Receive(peer)]);
            for ordering_queue in transfers.chain([OrderingQueue::Collective]) {
                seats.insert(
                    ordering_queue,
                    Arc::new(RankState::new(self.world.rank(), device)?),
                );
            }
        }
        let board = Pinned::private(device, PAGE_BYTES)?.into();
        let offer = Arc::new(Offer {
            device: Arc::clone(device),
            pool,
            board,
            seats,
            promises,
        });
        let peer_info = PeerInfo {
            token: Arc::as_ptr(&offer) as u64,
            slot_bytes: slot_bytes as u64,
            has_stream_waits: (self.peers.is_empty() || has_stream_waits(device)?).into(),
            is_exported: exported.is_some().into(),
            gpu: device.identity()?,
            pool: exported.unwrap_or([0; 64]),
        };
        let mut offers = lock(&OFFERS);
        offers.retain(|_, offer| offer.strong_count() > 0);
        offers.insert(peer_info.token, Arc::downgrade(&offer));
        Ok((offer, peer_info))
    }

    /// A peer's pool, if this GPU can write to it.
    fn map(&self, peer_info: &PeerInfo, sibling: Option<&Offer>) -> Option<Arc<DeviceMemory>> {
        match sibling {
            Some(offer) => offer
                .pool
                .clone()
                .filter(|_| self.device.reach(&offer.device)),
            None if peer_info.is_exported != 0 => DeviceMemory::import(self.device, peer_info.pool)
                .ok()
                .map(Arc::new),
            None => None,
        }
    }

    /// The wires to `peers`, each as its segment, if it has one, and its socket.
    fn wires(
        &self,
        peers: &[usize],
        channel: u8,
        bytes: usize,
    ) -> Result<Vec<(Option<Segment>, Socket)>> {
        let mut wires = Vec::from_iter(peers.iter().map(|_| None));
        loop {
            self.world.waker().clear();
            for (wire, &peer) in wires
                .iter_mut()
                .zip(peers)
                .filter(|(wire, _)| wire.is_none())
            {
                *wire = self
                    .world
                    .wire(peer, channel, bytes)?
                    .map(|wire| match wire {
                        Connection::Shared { segment, bell } => (Some(segment), bell.into()),
                        Connection::Tcp(socket) => (None, socket),
                    });
            }
            match wires.iter().position(Option::is_none) {
                Some(missing) => self.pause(peers[missing], None)?,
                None => return Ok(wires.into_iter().flatten().collect()),
            }
        }
    }

    /// Sends a message to every peer, and returns theirs.
    fn swap<T: Pod>(&self, sockets: &mut [Socket], message: impl Fn(usize) -> T) -> Result<Vec<T>> {
        for (at, socket) in sockets.iter_mut().enumerate() {
            let broken = |error| self.world.broken(self.peers[at], error);
            socket
                .send(bytemuck::bytes_of(&message(at)))
                .map_err(broken)?;
            while !socket.flush().map_err(broken)? {
                self.world.waker().clear();
                self.pause(self.peers[at], Some(socket.awaited(Interest::Write)))?;
            }
        }
        let receive = |(socket, &peer)| {
            let mut message = T::zeroed();
            self.receive(peer, socket, bytemuck::bytes_of_mut(&mut message))?;
            Ok(message)
        };
        sockets
            .iter_mut()
            .zip(self.peers.iter())
            .map(receive)
            .collect()
    }

    fn receive(&self, peer: usize, socket: &mut Socket, bytes: &mut [u8]) -> Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            self.world.waker().clear();
            match socket.read(&mut bytes[done..]) {
                Ok(0) => return Err(self.world.broken(peer, io::ErrorKind::UnexpectedEof.into())),
                Ok(moved) => done += moved,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.pause(peer, Some(socket.awaited(Interest::Read)))?
                }
                Err(error) => return Err(self.world.broken(peer, error)),
            }
        }
        Ok(())
    }

    fn pause(&self, peer: usize, interest: Option<(Handle, Interest)>) -> Result<()> {
        self.world.check()?;
        let (waited, timeout) = (self.start.elapsed(), self.world.config().timeout);
        if waited > timeout.max(Duration::from_secs(30)) {
            let detail = format!("it joined {waited:.1?} ago, but has not set up its GPU");
            return Err(Error::Timeout { rank: peer, detail });
        }
        os::wait(
            &Vec::from_iter(
                interest
                    .into_iter()
                    .chain([(self.world.waker().handle(), Interest::Read)]),
            ),
            NAP,
        );
        Ok(())
    }
}

impl Drop for Pool {
    /// Frees the slots once no other process has them mapped: now, or else later on a thread of its own.
    /// This rank has dropped its links, and tells its peers so.
    fn drop(&mut self) {
        let (memory, mut importers) = (self.memory.take(), std::mem::take(&mut self.importers));
        importers
            .iter_mut()
            .for_each(|socket| drop(socket.send(&[1])));
        if !await_importers(&mut importers, Duration::from_millis(20)) {
            let free_later = move || {
                while !await_importers(&mut importers, Duration::from_secs(3600)) {}
                drop(memory);
            };
            let _ = std::thread::Builder::new()
                .name("ringfold-pool".into())
                .spawn(free_later);
        }
    }
}

/// Says whether all have let go within `limit`, and removes those that have.
fn await_importers(importers: &mut Vec<Socket>, limit: Duration) -> bool {
    let start = Instant::now();
    loop {
        let is_silent = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        importers.retain_mut(|socket| socket.read(&mut [0]).is_err_and(is_silent));
        match (importers.first(), limit.checked_sub(start.elapsed())) {
            (Some(socket), Some(left)) => os::wait(&[socket.awaited(Interest::Read)], left),
            (remaining, _) => return remaining.is_none(),
        }
    }
}
