//! Finding the fastest path to each peer that works. A nonce crosses each, since a driver may claim peer access
//! that loses data.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::exchange::{PeerConnection, QUEUES_CHANNEL};
use super::offer::{GpuInfo, Offer, Peer};
use super::setup::Setup;
use crate::control::{name_ranks, warn};
use crate::cuda::control_block::free_when_idle;
use crate::cuda::driver::memory::{DeviceMemory, Pinned};
use crate::cuda::jit::utilities::DeviceCopy;
use crate::cuda::transport::geometry::Geometry;
use crate::cuda::transport::link::Region;
use crate::types::cause::CudaErrorKind;
use crate::types::error::{Error, Result};

/// The GPU's addresses of the nonces of a link's two regions, and the nonce that should come in.
struct Probe {
    outgoing: u64,
    incoming: u64,
    expected: u64,
}

impl Setup<'_> {
    /// Maps the pool of each peer whose GPU this one can really write to, and which can write to this one.
    pub(super) fn map_pools(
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

    /// Pinned memory for the queues to each peer of this host whose GPU cannot be reached.
    pub(super) fn share_memory(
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
        let copy = |addresses: &dyn Fn(usize, &Probe) -> (u64, u64)| {
            let copies = probes
                .iter()
                .enumerate()
                .filter_map(|(at, probe)| Some(addresses(at, probe.as_ref()?)));
            let copies = Vec::from_iter(copies.map(|(from, to)| DeviceCopy { from, to, bytes: 8 }));
            // SAFETY: each copy is between a word of `words` and the nonce of a mapped region.
            self.run_now(|stream| unsafe { self.utilities.copy_many(stream, &copies) })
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

    /// Logs the path to each peer, and why it is no faster one.
    pub(super) fn log_paths(&self, peers: &[Peer], geometry: Geometry) {
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for peer in peers {
            let path = if peer.pool.is_some() {
                "device memory, because each GPU can write to the other's"
            } else if !self.local_ranks.contains(&peer.rank) {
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

/// The incoming and the outgoing region in pinned memory that holds both.
pub(super) fn halves(
    memory: &Pinned,
    geometry: Geometry,
    incoming_is_first: bool,
) -> (Region, Region) {
    let first = Region {
        address: memory.address,
        geometry,
    };
    let second = Region {
        address: memory.address + geometry.region_bytes() as u64,
        geometry,
    };
    if incoming_is_first {
        (first, second)
    } else {
        (second, first)
    }
}
