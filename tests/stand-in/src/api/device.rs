//! What the devices say about themselves.

use std::ffi::{CStr, c_char};

use super::{Out, put};
use crate::handles::Device;
use crate::memory::CAPACITY;
use crate::settings::{BLOCKS_PER_MULTIPROCESSOR, Settings, THREADS_PER_MULTIPROCESSOR};
use crate::status::{Result, Status, require};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const MAX_SHARED: u32 = 48 << 10;

/// The value of a `CUdevice_attribute`.
fn attribute(settings: &Settings, device: Device, attribute: usize) -> Result<u32> {
    Ok(match attribute {
        1 => MAX_THREADS,
        2..=4 => MAX_BLOCK[attribute - 2],
        5..=7 => MAX_GRID[attribute - 5],
        8 | 81 | 97 => MAX_SHARED, // per block, per multiprocessor, on request
        10 => 32,                  // warp size
        16 => settings.multiprocessors, // multiprocessors
        33 => device as u32 + 1,   // PCI bus
        34 | 50 => 0,              // PCI device and domain
        39 => THREADS_PER_MULTIPROCESSOR,
        106 => BLOCKS_PER_MULTIPROCESSOR,
        40 => 2, // copy engines
        75 => 9, // compute capability, major
        76 => 0, // and minor
        17 => settings.watchdog.is_some().into(),
        99 => (!settings.no_host_register).into(),
        18 | 20 | 35 => 0,            // integrated, compute mode, TCC
        83 | 88 | 89 | 95 | 102 => 0, // managed and pageable memory, cooperative launch, VMM
        86 | 91 | 98 => 0,            // host atomics, host pointer for registered memory, flush
        19 | 31 | 41 | 115 => 1,      // mapping, concurrency, unified addresses, pools
        122 | 123 => (!settings.no_stream_waits).into(), // 64-bit and NOR stream waits
        _ => {
            return Err(Status::InvalidValue
                .because(format!("device attribute {attribute} is not modelled")));
        }
    })
}

fn bus_id(device: Device) -> String {
    format!("0000:{:02X}:00.0", device + 1)
}

/// # Safety
/// `out` must be null or have room for `len` bytes.
unsafe fn put_text(out: *mut u8, len: i32, text: &str) -> Result {
    require!(
        !out.is_null() && len > 0,
        InvalidValue,
        "no room for {text:?}"
    );
    let len = text.len().min(len as usize - 1);
    // SAFETY: `len` was cut to leave room for the terminator.
    unsafe {
        out.copy_from(text.as_ptr(), len);
        out.add(len).write(0);
    }
    Ok(())
}

entry_points! {
    fn cuDeviceGetCount(driver, count: Out<i32>) {
        put(count, driver.contexts.len() as i32)
    }

    fn cuDeviceGet(driver, device: Out<i32>, ordinal: i32) {
        put(device, driver.device(ordinal)? as i32)
    }

    fn cuDeviceGetAttribute(driver, value: Out<u32>, which: u32, device: i32) {
        put(value, attribute(&driver.settings, driver.device(device)?, which as usize)?)
    }

    fn cuDeviceTotalMem_v2(driver, bytes: Out<usize>, device: i32) {
        driver.device(device)?;
        put(bytes, CAPACITY)
    }

    fn cuDeviceGetUuid_v2(driver, uuid: Out<[u8; 16]>, device: i32) {
        let mut bytes = *b"stand-in device ";
        bytes[15] = driver.device(device)? as u8;
        put(uuid, bytes)
    }

    fn cuDeviceGetName(driver, name: *mut u8, len: i32, device: i32) {
        driver.device(device)?;
        // SAFETY: the caller gives `len` bytes.
        unsafe { put_text(name, len, "Ringfold stand-in") }
    }

    fn cuDeviceGetPCIBusId(driver, id: *mut u8, len: i32, device: i32) {
        // SAFETY: the caller gives `len` bytes.
        unsafe { put_text(id, len, &bus_id(driver.device(device)?)) }
    }

    fn cuDeviceGetByPCIBusId(driver, device: Out<i32>, id: *const c_char) {
        // SAFETY: the caller passes a C string.
        let id = unsafe { CStr::from_ptr(id) }.to_string_lossy();
        let found = (0..driver.contexts.len()).find(|&device| bus_id(device).eq_ignore_ascii_case(&id));
        put(device, found.ok_or(Status::InvalidDevice)? as i32)
    }

    fn cuDeviceCanAccessPeer(driver, can: Out<i32>, device: i32, peer: i32) {
        put(can, driver.settings.can_access_peer(driver.device(device)?, driver.device(peer)?).into())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> u32 {
    // SAFETY: the two versions have one contract.
    unsafe { cuDeviceGetUuid_v2(uuid, device) }
}
