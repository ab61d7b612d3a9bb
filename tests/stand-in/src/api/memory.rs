//! Allocation, registration and questions about pointers.

use std::sync::Arc;

use super::{Out, context, ipc, put};
use crate::counters;
use crate::driver::{Driver, Locked};
use crate::handles::{Device, Handle};
use crate::memory::{CAPACITY, Kind, Place, Region, is_device_address, shareable_file};
use crate::status::{Result, Status, require};
use crate::work::Work;

const FIRST_POOL: Handle = 0x200;
const ON_DEVICE: i32 = 1;
const READ_WRITE: i32 = 3;

impl Locked {
    /// The start of a call that a real driver may hold up until the context is idle.
    pub(super) fn may_synchronise(&mut self) -> Result<Device> {
        let device = self.current()?;
        if self.settings.strict {
            self.drain(device);
        }
        Ok(device)
    }

    /// The start of a call that loads or unloads code.
    pub(super) fn begin_load(&mut self) -> Result<Device> {
        if self.settings.context_lock {
            self.drain_holding_context_lock(self.current()?);
        }
        self.may_synchronise()
    }

    pub(super) fn begin_allocation(&mut self) -> Result<Device> {
        self.forbid_during_capture()?;
        counters::add("allocations", 1);
        self.may_synchronise()
    }

    /// Frees a region once its context is idle.
    pub(super) fn free(&mut self, region: &Region) -> Result {
        self.forbid_during_capture()?;
        self.drain_holding_context_lock(region.owner);
        self.memory.remove(|other| other.address == region.address);
        self.races.flags.clear(); // The address of pinned memory may be used again.
        self.healthy(region.owner).map(drop)
    }
}

impl Driver {
    /// The region that starts at `address`, if it is of a kind that the call accepts.
    pub(super) fn base(&self, address: u64, accepts: fn(&Kind) -> bool) -> Result<Arc<Region>> {
        self.current()?;
        let place = self
            .memory
            .find(address)
            .filter(|place| place.offset == 0 && accepts(&place.region.kind));
        let refuse = || {
            Status::InvalidValue.because(format!(
                "{address:#x} starts no allocation of the right kind"
            ))
        };
        place.map(|place| place.region).ok_or_else(refuse)
    }

    /// Stores a `CUpointer_attribute`. Those of an unknown pointer are zero, but its ordinal is -2.
    ///
    /// # Safety
    /// `out` must have room for the attribute's type.
    unsafe fn pointer_attribute(&self, out: *mut u8, attribute: u32, address: u64) -> Result {
        let place = self.memory.find(address);
        let of = |value: &dyn Fn(&Region, u64) -> u64| {
            place
                .as_ref()
                .map_or(0, |Place { region, offset }| value(region, *offset as u64))
        };
        let (size, value) = match attribute {
            1 => (
                8,
                of(&|r, _| {
                    if matches!(r.kind, Kind::Pool) {
                        0
                    } else {
                        context::handle_of(r.owner) as u64
                    }
                }),
            ),
            2 => (4, of(&|r, _| if r.home().is_some() { 2 } else { 1 })), // memory type
            3 => (8, of(&|r, offset| r.address + offset)),
            4 => (
                8,
                of(&|r, offset| {
                    if r.home().is_none() {
                        r.host + offset
                    } else {
                        0
                    }
                }),
            ),
            7 => (8, of(&|r, _| r.address)), // buffer id
            8 => (4, 0),                     // is managed
            9 if place.is_none() => (4, -2_i64 as u64),
            9 => (4, of(&|r, _| r.home().unwrap_or(r.owner) as u64)),
            10 => (
                4,
                of(&|r, _| (matches!(r.kind, Kind::Plain(_)) && !self.settings.no_ipc).into()),
            ),
            11 => (8, of(&|_, offset| address - offset)),
            12 => (8, of(&|r, _| r.len as u64)),
            13 => (4, of(&|_, _| 1)), // is mapped
            17 => (
                8,
                of(&|r, _| {
                    if matches!(r.kind, Kind::Pool) {
                        (FIRST_POOL + r.owner) as u64
                    } else {
                        0
                    }
                }),
            ),
            _ => {
                return Err(Status::InvalidValue
                    .because(format!("pointer attribute {attribute} is not modelled")));
            }
        };
        require!(
            !out.is_null(),
            InvalidValue,
            "nowhere to store pointer attribute {attribute}"
        );
        // SAFETY: `size` is that of the attribute's type.
        unsafe { out.copy_from(value.to_le_bytes().as_ptr(), size) };
        Ok(())
    }
}

fn allocate_pinned(driver: &mut Locked, host: Out<u64>, len: usize) -> Result {
    let device = driver.begin_allocation()?;
    put(host, driver.memory.map(Kind::Pinned, device, len)?)
}

fn is_allocated_on_device(kind: &Kind) -> bool {
    matches!(kind, Kind::Plain(_) | Kind::Pool)
}

entry_points! {
    fn cuMemAlloc_v2(driver, address: Out<u64>, len: usize) {
        let device = driver.begin_allocation()?;
        put(address, driver.memory.map(Kind::Plain(shareable_file(len)?), device, len)?)
    }

    fn cuMemFree_v2(driver, address: u64) {
        if address == 0 {
            return Ok(());
        }
        let region = driver.base(address, is_allocated_on_device)?;
        driver.free(&region)?;
        require!(
            !ipc::is_imported(&region),
            IllegalState,
            "{address:#x} was freed while another process has it open"
        );
        Ok(())
    }

    fn cuMemAllocAsync(driver, address: Out<u64>, len: usize, stream: Handle) {
        let stream = driver.stream(stream)?;
        driver.predecessors(stream)?;
        counters::add("allocations", 1);
        let device = driver.streams[&stream].device;
        if len == 0 {
            return put(address, 0);
        }
        let start = driver.memory.map(Kind::Pool, device, len)?;
        driver.append(stream, Vec::new(), Work::Allocate(start))?;
        put(address, start)
    }

    fn cuMemFreeAsync(driver, address: u64, stream: Handle) {
        let stream = driver.stream(stream)?;
        if address != 0 {
            driver.base(address, is_allocated_on_device)?;
            driver.append(stream, Vec::new(), Work::Free(address))?;
        }
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(driver, pool: Out<Handle>, device: i32) {
        put(pool, FIRST_POOL + driver.device(device)?)
    }

    fn cuMemPoolSetAccess(driver, pool: Handle, grants: *const [i32; 3], count: usize) {
        let owner = driver.device(pool.wrapping_sub(FIRST_POOL) as i32)?;
        // SAFETY: the caller passes `count` descriptors: a location's kind, its number, and the access.
        for &[kind, device, access] in unsafe { std::slice::from_raw_parts(grants, count) } {
            let device = driver.device(device)?;
            require!((kind, access) == (ON_DEVICE, READ_WRITE), NotSupported, "a pool can only be opened to a device");
            require!(driver.settings.can_access_peer(device, owner), InvalidDevice, "device {device} is no peer");
            driver.contexts[device].pools.insert(owner);
        }
        Ok(())
    }

    fn cuMemPoolGetAccess(driver, access: Out<i32>, pool: Handle, location: *const [i32; 2]) {
        // SAFETY: the caller passes one location.
        let [kind, device] = unsafe { *location };
        require!(kind == ON_DEVICE, InvalidValue, "the location is no device");
        let owner = driver.device(pool.wrapping_sub(FIRST_POOL) as i32)?;
        let device = driver.device(device)?;
        put(access, if device == owner || driver.contexts[device].pools.contains(&owner) { READ_WRITE } else { 0 })
    }

    fn cuMemHostAlloc(driver, host: Out<u64>, len: usize, flags: u32) {
        require!(flags < 8, InvalidValue, "unknown allocation flags {flags:#x}");
        allocate_pinned(driver, host, len)
    }

    fn cuMemAllocHost_v2(driver, host: Out<u64>, len: usize) {
        allocate_pinned(driver, host, len)
    }

    fn cuMemFreeHost(driver, host: u64) {
        let region = driver.base(host, |kind| matches!(kind, Kind::Pinned))?;
        driver.free(&region)
    }

    fn cuMemHostRegister_v2(driver, host: u64, len: usize, flags: u32) {
        require!(!driver.settings.no_host_register, NotSupported, "these devices cannot register host memory");
        let valid = host != 0 && len > 0 && !is_device_address(host.saturating_add(len as u64)) && flags < 4;
        require!(valid, InvalidValue, "cannot register {len} bytes at {host:#x} with flags {flags:#x}");
        let device = driver.begin_allocation()?;
        driver.memory.register(device, host, len)
    }

    fn cuMemHostUnregister(driver, host: u64) {
        require!(driver.memory.find(host).is_some(), NotRegistered, "{host:#x} is not registered");
        require!(!is_device_address(host), InvalidValue, "{host:#x} is a device address");
        let region = driver.base(host, |kind| matches!(kind, Kind::Registered))?;
        driver.free(&region)
    }

    fn cuMemHostGetDevicePointer_v2(driver, address: Out<u64>, host: u64, flags: u32) {
        driver.current()?;
        let place = driver.memory.find(host).filter(|_| flags == 0 && !is_device_address(host));
        let Place { region, offset } = place.ok_or(Status::InvalidValue)?;
        put(address, region.address + offset as u64)
    }

    fn cuMemGetAddressRange_v2(driver, base: Out<u64>, len: Out<usize>, address: u64) {
        driver.current()?;
        let place = driver.memory.find(address).ok_or(Status::NotFound)?;
        // Either result may be left out.
        put(base, address - place.offset as u64).and(put(len, place.region.len)).or(Ok(()))
    }

    fn cuMemGetInfo_v2(driver, free: Out<usize>, total: Out<usize>) {
        let device = driver.current()?;
        let used = driver.memory.regions().filter(|r| r.home() == Some(device)).map(|r| r.len);
        put(free, CAPACITY.saturating_sub(used.sum())).and(put(total, CAPACITY))
    }

    fn cuPointerGetAttribute(driver, out: *mut u8, attribute: u32, address: u64) {
        driver.memory.find(address).ok_or(Status::InvalidValue)?;
        // SAFETY: the caller gives room for the attribute.
        unsafe { driver.pointer_attribute(out, attribute, address) }
    }

    fn cuPointerGetAttributes(driver, count: u32, which: *const u32, outs: *const *mut u8, address: u64) {
        // SAFETY: the caller gives `count` attributes, and room for each.
        let store = |i| unsafe { driver.pointer_attribute(*outs.add(i), *which.add(i), address) };
        (0..count as usize).try_for_each(store)
    }
}
