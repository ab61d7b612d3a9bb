//! Questions about the driver, the GPUs and addresses, and plain allocation.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::api::{KeepContext, call, driver, lock, sys};
use super::device::{Device, architecture, can_access, device_count, handle_of};
use super::memory::DeviceMemory;
use crate::cuda::jit::nvrtc::nvrtc;
use crate::os;
use crate::types::error::{Error, Result};

/// Whether something in this process has loaded the CUDA driver. If not, no address is a GPU's.
/// It loads nothing.
pub fn is_driver_loaded() -> bool {
    static SEEN: AtomicBool = AtomicBool::new(false);
    if !SEEN.load(Relaxed)
        && os::cuda::DRIVER
            .iter()
            .rev()
            .any(|name| os::cuda::is_loaded(name))
    {
        SEEN.store(true, Relaxed);
    }
    SEEN.load(Relaxed)
}

/// The ordinal of the device whose context is current on this thread, if one is.
pub fn current_device() -> Result<Option<usize>> {
    driver()?;
    if !KeepContext::new().had_one() {
        return Ok(None);
    }
    let mut handle = 0;
    // SAFETY: the driver is loaded, and stores one handle.
    unsafe { call!(cuCtxGetDevice(&mut handle)) }?;
    Ok((0..device_count()?).find(|&ordinal| handle_of(ordinal) == Ok(handle)))
}

/// The kind of memory that an address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Ordinary host memory, or none at all.
    Pageable,
    /// Host memory that CUDA has pinned.
    Pinned,
    /// The memory of the GPU with this ordinal, or managed memory that was allocated for it.
    Device(usize),
}

/// Where `address` lies. It neither loads the driver nor initialises it: until then, all memory is pageable.
pub fn locate(address: usize) -> Location {
    use sys::CUpointer_attribute::{
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    };
    if !is_driver_loaded() {
        return Location::Pageable;
    }
    let mut kind = 0_u32;
    let mut ordinal = 0_i32;
    let mut attributes = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let mut results = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
    // SAFETY: each result has its attribute's type. The address is not read, and an unknown one gives zeros.
    // So does a driver that has not been initialised.
    unsafe {
        sys::cuPointerGetAttributes(
            2,
            attributes.as_mut_ptr(),
            results.as_mut_ptr(),
            address as u64,
        )
    };
    match kind {
        0 => Location::Pageable,
        _ if kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Location::Pinned,
        _ => Location::Device(ordinal.max(0) as usize),
    }
}

static ALLOCATIONS: Mutex<BTreeMap<usize, DeviceMemory>> = Mutex::new(BTreeMap::new());

/// Allocates `bytes` on a GPU, and returns their address, which is good until [`free`].
pub fn allocate(device: usize, bytes: usize) -> Result<usize> {
    let device: Arc<Device> = Device::open(device)?;
    let memory = DeviceMemory::new(&device, bytes.max(1))?;
    let address = memory.address as usize;
    lock(&ALLOCATIONS).insert(address, memory);
    Ok(address)
}

/// Frees what [`allocate`] returned, once the GPU's queued work is done. Any other address is an error.
pub fn free(address: usize) -> Result<()> {
    let memory = lock(&ALLOCATIONS).remove(&address);
    memory.map(drop).ok_or_else(|| {
        Error::Invalid(format!(
            "{address:#x} is not a live allocation of Ringfold's"
        ))
    })
}

/// What CUDA software and hardware this process finds. It prints as a few lines of text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Installation {
    /// The newest CUDA version that the driver supports, as major and minor; or why there is no driver.
    pub driver: Result<(u32, u32)>,
    /// NVRTC's version and where it was found; or why it was not.
    pub nvrtc: Result<((u32, u32), String)>,
    /// The GPUs, by ordinal.
    pub devices: Vec<DeviceInfo>,
}

/// One GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its product name.
    pub name: String,
    /// Its compute capability as one number: 90 for 9.0.
    pub architecture: u32,
    /// The bytes of its memory.
    pub memory: usize,
    /// The ordinals of the other GPUs whose memory it can use.
    pub peers: Vec<usize>,
}

/// Looks for the driver, NVRTC and the GPUs. It creates no context.
pub fn describe() -> Installation {
    let devices = device_count()
        .and_then(|count| (0..count).map(|ordinal| inspect(ordinal, count)).collect());
    let version = driver().map(|driver| {
        (
            driver.version as u32 / 1000,
            driver.version as u32 % 1000 / 10,
        )
    });
    Installation {
        driver: devices.as_ref().map_err(Error::clone).and(version),
        nvrtc: nvrtc().map(|nvrtc| (nvrtc.version, nvrtc.path.display().to_string())),
        devices: devices.unwrap_or_default(),
    }
}

fn inspect(ordinal: usize, count: usize) -> Result<DeviceInfo> {
    let handle = handle_of(ordinal)?;
    let mut name = [0_u8; 256];
    let mut memory = 0;
    // SAFETY: the name has room for the length given, and the other result is one `usize`.
    unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
        call!(cuDeviceTotalMem_v2(&mut memory, handle))?;
    }
    let is_peer = |&other: &usize| {
        other != ordinal && handle_of(other).is_ok_and(|to| can_access(handle, to))
    };
    Ok(DeviceInfo {
        name: CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        architecture: architecture(handle)?,
        memory,
        peers: (0..count).filter(is_peer).collect(),
    })
}

impl fmt::Display for Installation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.driver {
            Ok((major, minor)) => writeln!(f, "driver: CUDA {major}.{minor}")?,
            Err(error) => writeln!(f, "driver: {error}")?,
        }
        match &self.nvrtc {
            Ok(((major, minor), path)) => write!(f, "NVRTC: {major}.{minor} ({path})")?,
            Err(error) => write!(f, "NVRTC: {error}")?,
        }
        for (
            ordinal,
            DeviceInfo {
                name,
                architecture,
                memory,
                peers,
            },
        ) in self.devices.iter().enumerate()
        {
            let mib = memory >> 20;
            write!(
                f,
                "\ndevice {ordinal}: {name}, sm_{architecture}, {mib} MiB, peer access to {peers:?}"
            )?;
        }
        Ok(())
    }
}
