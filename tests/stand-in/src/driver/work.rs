//! How each kind of work is done.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::state::{Driver, Locked};
use crate::counters;
use crate::handles::Device;
use crate::memory::Place;
use crate::races::Footprint;
use crate::status::{Fault, Status};
use crate::work::{End, Flag, Test, Work};

impl Flag {
    pub fn locate(&self, driver: &Driver, device: Device) -> Result<Place, Fault> {
        if !self.address.is_multiple_of(self.size as u64) {
            return Err(Fault(
                Status::MisalignedAddress,
                format!("the flag at {:#x} is misaligned", self.address),
            ));
        }
        driver.reach(device, self.address, self.size)
    }

    pub fn load(&self, driver: &Driver, device: Device) -> Result<u64, Fault> {
        let place = self.locate(driver, device)?;
        // SAFETY: `locate` checked that the word is aligned and inside the region that `place` keeps mapped.
        Ok(unsafe {
            match self.size {
                4 => AtomicU32::from_ptr(place.pointer().cast())
                    .load(Ordering::Acquire)
                    .into(),
                _ => AtomicU64::from_ptr(place.pointer().cast()).load(Ordering::Acquire),
            }
        })
    }

    fn store(&self, driver: &Driver, device: Device) -> Result<(), Fault> {
        let place = self.locate(driver, device)?;
        // SAFETY: as in `load`.
        unsafe {
            match self.size {
                4 => AtomicU32::from_ptr(place.pointer().cast())
                    .store(self.value as u32, Ordering::Release),
                _ => {
                    AtomicU64::from_ptr(place.pointer().cast()).store(self.value, Ordering::Release)
                }
            }
        }
        Ok(())
    }

    pub fn passes(&self, test: Test, held: u64) -> bool {
        let top = |word: u64| word << (64 - 8 * self.size);
        match test {
            Test::AtLeast => top(held.wrapping_sub(self.value)) as i64 >= 0,
            Test::Equal => held == self.value,
            Test::And => held & self.value != 0,
            Test::Nor => top(!(held | self.value)) != 0,
        }
    }
}

impl End {
    /// The first byte, and the place that keeps it mapped if it belongs to the driver.
    fn locate(
        &self,
        driver: &Driver,
        device: Device,
        len: usize,
    ) -> Result<(*mut u8, Option<Place>), Fault> {
        Ok(match self {
            End::Known(address) => {
                // Without peer access the driver stages a copy through the host, which always works.
                let direct = driver.reach(device, *address, len);
                let place = direct.or_else(|_| driver.memory.span(*address, len))?;
                (place.pointer(), Some(place))
            }
            End::Pageable(address) => (*address as *mut u8, None),
            End::Staged(bytes) => (bytes.as_ptr().cast_mut(), None),
        })
    }
}

impl Work {
    /// Whether running would not block. A wait on a bad address is ready, to fault.
    pub fn is_ready(&self, driver: &Driver, device: Device) -> bool {
        match self {
            Work::Wait(flag, test) => flag
                .load(driver, device)
                .map_or(true, |held| flag.passes(*test, held)),
            _ => true,
        }
    }

    /// Does work that is ready, and returns what it touched. The scheduler itself runs kernels and
    /// host functions.
    pub fn run(&self, driver: &mut Locked, device: Device) -> Result<Footprint, Fault> {
        let mut footprint = Footprint::default();
        let mut touch = |place: &Place, len: usize, writes| {
            if place.region.home().is_some() {
                footprint.add(
                    place.region.address + place.offset as u64,
                    len as u64,
                    writes,
                );
            }
        };
        if matches!(self, Work::Wait(..) | Work::Write(_)) {
            counters::add("stream_memory_operations", 1);
        }
        match self {
            Work::Nothing | Work::Retain { .. } | Work::Host(_) | Work::Kernel(_) => {}
            Work::Wait(flag, _) => drop(flag.locate(driver, device)?),
            Work::Write(flag) => flag.store(driver, device)?,
            Work::Allocate(address) | Work::Free(address) => {
                let place = driver.memory.span(*address, 1)?;
                touch(&place, place.region.len, true);
                if matches!(self, Work::Free(_)) {
                    driver.memory.remove(|region| region.address == *address);
                }
            }
            Work::Copy { to, from, len } => {
                let (target, to) = to.locate(driver, device, *len)?;
                let (source, from) = from.locate(driver, device, *len)?;
                let home =
                    |place: &Option<Place>| place.as_ref().and_then(|place| place.region.home());
                count_copy(home(&from), home(&to), *len as u64);
                from.iter().for_each(|place| touch(place, *len, false));
                to.iter().for_each(|place| touch(place, *len, true));
                // SAFETY: each end is `len` bytes of a region that `to` or `from` keeps mapped, of staged
                // bytes that are only read, or of memory lent by a caller who is still blocked.
                driver.unlocked(|| unsafe { target.copy_from(source, *len) });
            }
            Work::Fill { to, pattern, count } => {
                let place = driver.memory.span(*to, pattern.len() * count)?;
                touch(&place, pattern.len() * count, true);
                // SAFETY: `span` checked the range, and `place` keeps it mapped.
                let bytes = unsafe {
                    std::slice::from_raw_parts_mut(place.pointer(), pattern.len() * count)
                };
                match pattern[..] {
                    [byte] => bytes.fill(byte),
                    _ => bytes
                        .chunks_mut(pattern.len())
                        .for_each(|element| element.copy_from_slice(pattern)),
                }
            }
        }
        Ok(footprint)
    }
}

fn count_copy(from: Option<Device>, to: Option<Device>, bytes: u64) {
    let counter = match (from, to) {
        (None, Some(_)) => "host_to_device_bytes",
        (Some(_), None) => "device_to_host_bytes",
        _ if from == to => return,
        _ => {
            counters::add("peer_copies", 1);
            "peer_copy_bytes"
        }
    };
    counters::add(counter, bytes);
}
