//! The memory that a rank's kernels point to. It lives as long as the communicator or any of its graphs.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::control_block::{ControlBlock, free_when_idle};
use super::driver::api::lock;
use super::driver::device::Device;
use super::driver::memory::{DeviceMemory, Pinned};
use super::layout::REPORT_WORDS;
use super::transport::link::Links;
use super::transport::pool::Pool;

use crate::types::error::Result;

pub(crate) struct Allocations {
    pub links: Links,
    /// After `links`, which hold our mappings of other pools: dropping it tells their owners that those are gone.
    _pool: Pool,
    pub control: Arc<ControlBlock>,
    /// For each queue end, the kernel's report of a stall or a mismatch.
    pub reports: Pinned,
    device_memory: Mutex<Vec<DeviceMemory>>,
    pub device: Arc<Device>,
}

/// Frees its allocations once that cannot hold up another communicator.
pub(crate) struct Resources(Option<Allocations>);

impl Resources {
    pub fn new(
        device: &Arc<Device>,
        control: Arc<ControlBlock>,
        links: Links,
        pool: Pool,
    ) -> Result<Self> {
        Ok(Self(Some(Allocations {
            reports: Pinned::new(device, links.end_count() * 8 * REPORT_WORDS)?,
            links,
            _pool: pool,
            control,
            device_memory: Mutex::default(),
            device: Arc::clone(device),
        })))
    }

    /// The address of new device memory that lives as long as `self`.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let memory = DeviceMemory::new(&self.device, bytes)?;
        let address = memory.address;
        lock(&self.device_memory).push(memory);
        Ok(address)
    }
}

impl Deref for Resources {
    type Target = Allocations;

    fn deref(&self) -> &Allocations {
        self.0.as_ref().expect("only `drop` takes them")
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.control.close();
        free_when_idle(self.0.take());
    }
}

/// Makes the watchdog outlive the communicator, and keeps the resources, for as long as a graph exists.
pub(crate) struct GraphReference(Arc<Resources>);

impl GraphReference {
    pub fn new(resources: &Arc<Resources>) -> Self {
        resources.control.add_graph();
        Self(Arc::clone(resources))
    }
}

impl Drop for GraphReference {
    fn drop(&mut self) {
        self.0.control.remove_graph();
    }
}

/// Device memory that grows on demand. Queued work and graphs may still use the smaller blocks, so those
/// stay allocated; together they are smaller than the last.
#[derive(Default)]
pub(crate) struct GrowingBuffer {
    pub address: u64,
    pub bytes: usize,
}

impl GrowingBuffer {
    /// Makes sure that it has `bytes`, and returns its address.
    pub fn reserve(&mut self, resources: &Resources, bytes: usize) -> Result<u64> {
        if bytes > self.bytes {
            let bytes = bytes.next_power_of_two().max(64 << 10);
            self.address = resources.allocate(bytes)?;
            self.bytes = bytes;
        }
        Ok(self.address)
    }
}
