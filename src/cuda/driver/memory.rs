//! Memory that a GPU can reach, each kind freed when it is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::api::{call, sys};
use super::device::Device;
use crate::os::Segment;
use crate::types::error::{Error, Result};

/// The name under which another process can map a [`DeviceMemory`].
pub(crate) type IpcHandle = [u8; 64];

/// Memory on a GPU: our own, or another process's.
pub(crate) struct DeviceMemory {
    pub address: u64,
    imported: bool,
    device: Arc<Device>,
}

impl DeviceMemory {
    pub fn new(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it stores one address, which `drop` frees.
        device.within(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) })?;
        Ok(Self {
            address,
            imported: false,
            device: Arc::clone(device),
        })
    }

    /// It must not be dropped until every importer has dropped its mapping, or died.
    pub fn export(&self) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address is the base of a live allocation, and it stores one handle.
        self.device
            .within(|| unsafe { call!(cuIpcGetMemHandle(&mut handle, self.address)) })?;
        Ok(bytemuck::cast(handle.reserved))
    }

    pub fn import(device: &Arc<Device>, handle: IpcHandle) -> Result<Self> {
        let (mut address, handle) = (
            0,
            sys::CUipcMemHandle {
                reserved: bytemuck::cast(handle),
            },
        );
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and stores one address, which `drop` closes.
        device.within(|| unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) })?;
        Ok(Self {
            address,
            imported: true,
            device: Arc::clone(device),
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it undoes `new` or `import`. Every owner waits for its work before it lets go.
        let _ = self.device.within(|| unsafe {
            if self.imported {
                call!(cuIpcCloseMemHandle(self.address))
            } else {
                call!(cuMemFree_v2(self.address))
            }
        });
    }
}

/// A segment that is pinned, and mapped for a GPU.
pub(crate) struct Pinned {
    /// Where the GPU sees it.
    pub address: u64,
    segment: Segment,
    device: Arc<Device>,
}

/// One word of a [`Pinned`], as the host and the GPU see it.
#[derive(Clone, Copy)]
pub(crate) struct Word<'a> {
    pub host: &'a AtomicU32,
    pub address: u64,
}

impl Pinned {
    pub fn new(device: &Arc<Device>, segment: Segment) -> Result<Self> {
        let (host, flags) = (segment.as_ptr().cast(), sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        device.within(|| {
            // SAFETY: the range is the segment, which stays mapped until `drop` has unregistered it.
            unsafe { call!(cuMemHostRegister_v2(host, segment.len(), flags)) }?;
            let mut pinned = Self {
                address: 0,
                segment,
                device: Arc::clone(device),
            };
            // SAFETY: the range is registered, and it stores one address.
            unsafe { call!(cuMemHostGetDevicePointer_v2(&mut pinned.address, host, 0)) }?;
            Ok(pinned)
        })
    }

    /// Zeroed memory for this process alone.
    pub fn private(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        Self::new(
            device,
            Segment::create_with_handle(bytes)
                .map_err(Error::system("allocate memory to pin"))?
                .0,
        )
    }

    /// The host's address of `bytes` at `offset`.
    pub fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.segment.len());
        self.segment.as_ptr().wrapping_add(offset)
    }

    pub fn word(&self, offset: usize) -> Word<'_> {
        assert!(offset.is_multiple_of(4));
        // SAFETY: it is aligned and inside the mapping, which lives as long as `self`. The host touches
        // such words only atomically.
        let host = unsafe { AtomicU32::from_ptr(self.at(offset, 4).cast()) };
        Word {
            host,
            address: self.address + offset as u64,
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it undoes `new`. Every owner waits for its work before it lets go.
        let _ = self
            .device
            .within(|| unsafe { call!(cuMemHostUnregister(self.segment.as_ptr().cast())) });
    }
}
