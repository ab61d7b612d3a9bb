//! The state spaces that a kernel sees, and where their bytes are.
//!
//! In a generic address the top four bits name the state space; they are zero for global memory.

use std::sync::Arc;

use super::buffer::{Buffer, Location, Window};
use super::cache::Cache;
use super::happens_before::History;
use super::kernel::Launch;
use super::lanes::WARP;
use super::machine::Machine;
use crate::counters;
use crate::handles::Device;
use crate::memory::Region;
use crate::races::Footprint;
use crate::status::{Fault, Status};

pub const GLOBAL: u64 = 0;
pub const LOCAL: u64 = 1 << 60;
pub const SHARED: u64 = 2 << 60;
pub const PARAMETERS: u64 = 3 << 60;
pub const STATICS: u64 = 4 << 60;
pub const SPACE: u64 = 15 << 60;

/// The shared address of the memory whose size is given at launch.
pub const DYNAMIC_SHARED: u64 = 1 << 20;

/// Finds the region of global memory that holds so many bytes at an address.
pub type Reach<'a> = &'a dyn Fn(u64, usize) -> Result<Arc<Region>, Fault>;

/// The bytes that a launch has moved.
#[derive(Default)]
pub struct Traffic {
    /// By `Location`, then by whether the access is strong, then by whether it writes.
    bytes: [[[u64; 2]; 2]; 4],
}

impl Traffic {
    pub fn add(&mut self, location: Location, is_strong: bool, writes: bool, bytes: u64) {
        self.bytes[location as usize][usize::from(is_strong)][usize::from(writes)] += bytes;
    }

    /// Adds to the counters. Strong loads are left out, since a spin repeats them any number of times.
    pub fn count(&self) {
        let [_, own, peer, pinned] = self.bytes;
        let total = |[[loads, stores], [_, flags]]: [[u64; 2]; 2]| loads + stores + flags;
        counters::add("kernel_bytes", total(own) + total(peer));
        counters::add("peer_kernel_bytes", total(peer));
        counters::add("peer_store_bytes", peer[0][1]);
        counters::add("peer_flag_bytes", peer[1][1]);
        counters::add("pinned_store_bytes", pinned[0][1]);
        counters::add("pinned_flag_bytes", pinned[1][1]);
    }
}

/// The memory that all the blocks of a launch share.
pub struct GridMemory {
    device: Device,
    /// The regions met so far, which stay mapped until the launch ends.
    regions: Vec<(Window, Arc<Region>)>,
    parameters: Buffer,
    statics: Arc<Buffer>,
    pub traffic: Traffic,
    pub footprint: Footprint,
}

impl GridMemory {
    pub fn new(launch: &Launch, device: Device) -> Self {
        Self {
            device,
            regions: Vec::new(),
            parameters: Buffer::holding(&launch.arguments),
            statics: launch.kernel.statics.clone(),
            traffic: Traffic::default(),
            footprint: Footprint::default(),
        }
    }
}

/// A block's part in the weak memory model.
pub struct WeakView {
    pub cache: Cache,
    pub history: History,
}

pub struct BlockMemory {
    shared: Buffer,
    dynamic_shared: Buffer,
    pub weak: Option<WeakView>,
}

impl BlockMemory {
    pub fn new(launch: &Launch, history: Option<History>) -> Self {
        Self {
            shared: Buffer::poisoned(launch.kernel.shared_size),
            dynamic_shared: Buffer::poisoned(launch.dynamic_shared),
            weak: history.map(|history| WeakView {
                cache: Cache::default(),
                history,
            }),
        }
    }
}

/// All that a running warp can reach, apart from its registers and local memory.
pub struct Spaces<'a> {
    pub machine: &'a mut Machine,
    pub grid: &'a mut GridMemory,
    pub block: &'a mut BlockMemory,
    pub reach: Reach<'a>,
}

impl Spaces<'_> {
    /// The window that holds `size` bytes at `address`.
    pub fn window(&mut self, address: u64, size: u64, local: &Buffer) -> Result<Window, Fault> {
        let (name, window) = match address & SPACE {
            LOCAL => {
                let lane_stride = local.len / WARP;
                (
                    "local",
                    Window {
                        len: lane_stride as u64,
                        lane_stride,
                        ..local.window(LOCAL)
                    },
                )
            }
            SHARED if address < SHARED + DYNAMIC_SHARED => {
                ("shared", self.block.shared.window(SHARED))
            }
            SHARED => (
                "dynamic shared",
                self.block.dynamic_shared.window(SHARED + DYNAMIC_SHARED),
            ),
            PARAMETERS => ("parameter", self.grid.parameters.window(PARAMETERS)),
            STATICS => ("module", self.grid.statics.window(STATICS)),
            _ => return self.global_window(address, size),
        };
        if window.holds(address, size) {
            return Ok(window);
        }
        let offset = address - window.start;
        Err(Fault(
            Status::IllegalAddress,
            format!("{size} bytes at offset {offset} overrun {name} memory"),
        ))
    }

    fn global_window(&mut self, address: u64, size: u64) -> Result<Window, Fault> {
        let mut known = self.grid.regions.iter().map(|(window, _)| window);
        if let Some(window) = known.find(|window| window.holds(address, size)) {
            return Ok(*window);
        }
        let region = (self.reach)(address, size as usize)?;
        let window = Window {
            start: region.address,
            len: region.len as u64,
            host: region.host as *mut u8,
            lane_stride: 0,
            location: match region.home() {
                Some(home) if home == self.grid.device => Location::OwnDevice,
                Some(_) => Location::Peer,
                None => Location::Pinned,
            },
        };
        self.grid.regions.push((window, region));
        Ok(window)
    }
}
