//! The address space of the devices.
//!
//! Device addresses lie above any that a process can map, so the host faults if it follows one. They
//! differ between processes, have gaps between them and are never reused. The bytes live elsewhere.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, OnceLock};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::handles::Device;
use crate::status::{Fault, Result, Status, require};

/// What fresh memory holds: a NaN in every floating-point type.
pub const POISON: u8 = 0xff;
pub const CAPACITY: usize = 16 << 30;
const FIRST_ADDRESS: u64 = 1 << 55;

pub enum Kind {
    /// From `cuMemAlloc`. Other processes map the file.
    Plain(File),
    /// From `cuMemAllocAsync`.
    Pool,
    /// Another process's memory on `home`, with the file that holds our shared lock on it.
    Imported { home: Device, file: File },
    /// From `cuMemHostAlloc`. The host and the devices use one address.
    Pinned,
    /// From `cuMemHostRegister`. The devices use an address of their own.
    Registered,
}

pub struct Region {
    pub kind: Kind,
    /// The context that made the region.
    pub owner: Device,
    /// Where devices see it.
    pub address: u64,
    /// Where the bytes are.
    pub host: u64,
    pub len: usize,
    _mapping: Option<MmapRaw>,
    /// What peers reach in its place if peer access is broken.
    decoy: OnceLock<Arc<Region>>,
}

impl Region {
    /// Zeroed memory at the same address, which the region's own device never sees.
    pub fn decoy(&self, home: Device) -> &Arc<Region> {
        self.decoy.get_or_init(|| {
            let mapping = MmapOptions::new().len(self.len).map_anon();
            let mapping = MmapRaw::from(mapping.expect("address space for a decoy"));
            Arc::new(Region {
                kind: Kind::Pool,
                owner: home,
                address: self.address,
                host: mapping.as_mut_ptr() as u64,
                len: self.len,
                _mapping: Some(mapping),
                decoy: OnceLock::new(),
            })
        })
    }

    /// The device that holds the bytes; `None` for host memory.
    pub fn home(&self) -> Option<Device> {
        match self.kind {
            Kind::Plain(_) | Kind::Pool => Some(self.owner),
            Kind::Imported { home, .. } => Some(home),
            Kind::Pinned | Kind::Registered => None,
        }
    }
}

/// A place in a region, whose bytes it keeps mapped.
pub struct Place {
    pub region: Arc<Region>,
    pub offset: usize,
}

impl Place {
    pub fn pointer(&self) -> *mut u8 {
        (self.region.host as usize + self.offset) as *mut u8
    }
}

#[derive(Default)]
pub struct Memory {
    /// By first address. Registered memory is here twice, under both of its addresses.
    regions: BTreeMap<u64, Arc<Region>>,
    used: u64,
}

pub fn is_device_address(address: u64) -> bool {
    address >= FIRST_ADDRESS
}

pub fn shareable_file(len: usize) -> Result<File> {
    let file = File::from(memfd_create("stand-in", MemfdFlags::CLOEXEC).map_err(exhausted)?);
    file.set_len(len as u64).map_err(exhausted)?;
    Ok(file)
}

fn exhausted(error: impl std::fmt::Display) -> Status {
    Status::OutOfMemory.because(error)
}

impl Memory {
    /// Maps a region and returns its address. Unless it is imported, it is poisoned.
    pub fn map(&mut self, kind: Kind, owner: Device, len: usize) -> Result<u64> {
        require!(len > 0, InvalidValue, "an allocation of no bytes");
        require!(
            len <= CAPACITY,
            OutOfMemory,
            "{len} bytes are more than a device has"
        );
        let mapping = match &kind {
            Kind::Plain(file) | Kind::Imported { file, .. } => MmapRaw::map_raw(file),
            _ => MmapOptions::new().len(len).map_anon().map(MmapRaw::from),
        }
        .map_err(exhausted)?;
        if !matches!(kind, Kind::Imported { .. }) {
            // SAFETY: the mapping is writable, `len` bytes long, and known to nobody else yet.
            unsafe { mapping.as_mut_ptr().write_bytes(POISON, len) };
        }
        let host = mapping.as_mut_ptr() as u64;
        let address = if matches!(kind, Kind::Pinned) {
            host
        } else {
            self.fresh_address(len)
        };
        self.regions.insert(
            address,
            Arc::new(Region {
                kind,
                owner,
                address,
                host,
                len,
                _mapping: Some(mapping),
                decoy: OnceLock::new(),
            }),
        );
        Ok(address)
    }

    pub fn register(&mut self, owner: Device, host: u64, len: usize) -> Result {
        let last_before_end = self.regions.range(..host + len as u64).next_back();
        let overlaps =
            last_before_end.is_some_and(|(start, region)| start + region.len as u64 > host);
        require!(
            !overlaps,
            AlreadyRegistered,
            "{len} bytes at {host:#x} overlap pinned memory"
        );
        let address = self.fresh_address(len) + host % 4096;
        let region = Arc::new(Region {
            kind: Kind::Registered,
            owner,
            address,
            host,
            len,
            _mapping: None,
            decoy: OnceLock::new(),
        });
        self.regions
            .extend([(address, region.clone()), (host, region)]);
        Ok(())
    }

    fn fresh_address(&mut self, len: usize) -> u64 {
        const GAP: u64 = 1 << 20;
        let address = FIRST_ADDRESS + (u64::from(std::process::id() % 4096) << 43) + self.used;
        self.used += (len as u64).next_multiple_of(GAP) + GAP;
        address
    }

    pub fn remove(&mut self, is_freed: impl Fn(&Region) -> bool) {
        self.regions.retain(|_, region| !is_freed(region));
    }

    pub fn regions(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.regions
            .iter()
            .filter(|(start, region)| **start == region.address)
            .map(|(_, region)| region)
    }

    /// The place that a host or device address names.
    pub fn find(&self, address: u64) -> Option<Place> {
        self.span(address, 1).ok()
    }

    /// Like `find`, for `len` bytes that must all lie in one region.
    pub fn span(&self, address: u64, len: usize) -> std::result::Result<Place, Fault> {
        let below = self.regions.range(..=address).next_back();
        let reason = match below.map(|(start, region)| (region, (address - start) as usize)) {
            Some((region, offset)) if offset.saturating_add(len) <= region.len => {
                return Ok(Place {
                    region: region.clone(),
                    offset,
                });
            }
            Some((region, offset)) if offset < region.len + 4096 => {
                format!(
                    "out of bounds, at offset {offset} of an allocation of {} bytes",
                    region.len
                )
            }
            _ => "in no live allocation".into(),
        };
        Err(Fault(
            Status::IllegalAddress,
            format!("{len} bytes at {address:#x} are {reason}"),
        ))
    }
}
