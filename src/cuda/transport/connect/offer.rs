//! What a rank tells its peers about its GPU, and what it shares with those of its own process.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{Pod, Zeroable};

use super::exchange::PeerConnection;
use super::setup::Setup;
use crate::bootstrap::config::GpuWait;
use crate::cuda::driver::api::{call, lock};
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::{DeviceMemory, IpcHandle};
use crate::cuda::transport::gate::EventGateHalf;
use crate::cuda::transport::geometry::Geometry;
use crate::types::error::{Error, Result};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GpuInfo {
    /// Tests the paths from this rank, and finds its [`Offer`] within a process.
    pub nonce: u64,
    /// The layout of its pool.
    pub geometry: Geometry,
    pub gpu: [u8; 16],
    pub pool: IpcHandle,
    pub multiprocessors: u16,
    pub is_exported: u8,
    pub can_spin: u8,
    pub has_stream_waits: u8,
    pub can_register: u8,
    pub must_spin: u8,
    pub must_not_spin: u8,
}

/// What a rank shares with the other ranks of its process.
pub(super) struct Offer {
    pub device: Arc<Device>,
    pub pool: Option<Arc<DeviceMemory>>,
    pub event_gates: HashMap<usize, Arc<EventGateHalf>>,
    pub shared: Arc<dyn Any + Send + Sync>,
}

/// What is known of one peer.
pub(super) struct Peer {
    pub rank: usize,
    pub info: GpuInfo,
    /// Its offer, if it is in this process.
    pub offer: Option<Arc<Offer>>,
    /// Its pool, if each GPU can write to the other's.
    pub pool: Option<Arc<DeviceMemory>>,
    /// Whether both ranks can pin a segment that they share.
    pub shares_memory: bool,
}

static OFFERS: Mutex<BTreeMap<u64, Weak<Offer>>> = Mutex::new(BTreeMap::new());

impl Setup<'_> {
    pub(super) fn offer(
        &self,
        shared: Arc<dyn Any + Send + Sync>,
    ) -> Result<(Arc<Offer>, GpuInfo)> {
        let config = self.world.config();
        let size = self.world.size();
        let multiprocessors = self.device.multiprocessors;
        let geometry = Geometry::propose(
            size,
            self.local_ranks.len() == size,
            multiprocessors,
            config.gpu_buffer,
        );
        let senders = self.local_ranks.len() - 1;
        let pool = (senders > 0 && config.peer_access)
            .then(|| self.new_pool(geometry, senders))
            .transpose()?;
        let has_other_processes = self
            .local_ranks
            .iter()
            .any(|&other| !self.is_sibling(other));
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

    pub(super) fn peer(&self, connection: &PeerConnection, info: GpuInfo) -> Result<Peer> {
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
}
