//! What every stage of connecting works with.

use std::sync::Arc;

use super::exchange::Exchange;
use super::self_test::Abilities;
use crate::control::World;
use crate::cuda::driver::device::Device;
use crate::cuda::driver::memory::DeviceMemory;
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::utilities::Utilities;
use crate::cuda::transport::geometry::Geometry;
use crate::cuda::transport::link::Region;
use crate::types::error::Result;

pub(super) struct Setup<'a> {
    pub world: &'a World,
    pub exchange: Exchange,
    pub device: &'a Arc<Device>,
    pub utilities: &'a Utilities,
    pub abilities: Abilities,
    /// The ranks of this host.
    pub local_ranks: Vec<usize>,
}

impl Setup<'_> {
    pub(super) fn is_sibling(&self, peer: usize) -> bool {
        let members = self.world.members();
        members[peer].process == members[self.world.rank()].process
    }

    /// Where the region from `sender` lies in the pool of `receiver`.
    pub(super) fn region(
        &self,
        pool: &DeviceMemory,
        geometry: Geometry,
        sender: usize,
        receiver: usize,
    ) -> Region {
        let before = self
            .local_ranks
            .iter()
            .filter(|&&other| other < sender && other != receiver)
            .count();
        Region {
            address: pool.address + (before * geometry.region_bytes()) as u64,
            geometry,
        }
    }

    /// Enqueues work on a new stream, and waits for it.
    pub(super) fn run_now(&self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        self.device
            .within(|| Stream::temporary(|stream| enqueue(stream).and(stream.wait())))
    }
}
