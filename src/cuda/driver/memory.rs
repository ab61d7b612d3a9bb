//! Memory that a GPU can reach, each kind freed when it is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::api::{call, sys};
use super::device::Device;
use crate::os::Segment;
use crate::types::error::Result;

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
        let export = || unsafe { call!(cuIpcGetMemHandle(&mut handle, self.address)) };
        self.device.within(export)?;
        Ok(bytemuck::cast(handle.reserved))
    }

    pub fn import(device: &Arc<Device>, handle: IpcHandle) -> Result<Self> {
        let mut address = 0;
        let handle = sys::CUipcMemHandle {
            reserved: bytemuck::cast(handle),
        };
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

/// Zeroed host memory that is pinned, and mapped for a GPU.
pub(crate) struct Pinned {
    /// Where the GPU sees it.
    pub address: u64,
    host: *mut u8,
    len: usize,
    /// The segment that was registered, unless the driver allocated the memory.
    segment: Option<Segment>,
    device: Arc<Device>,
}

// SAFETY: the memory belongs to no thread. It is reached through atomics, or through raw pointers.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Memory for this process alone.
    ///
    /// Where the driver allows, it is a segment of our own. Threads can still read that after the program has
    /// reset the device or the driver has shut down, and a fork does not move it.
    pub fn new(device: &Arc<Device>, len: usize) -> Result<Self> {
        Self::try_segment(device, len).map_or_else(|| Self::allocate(device, len), Ok)
    }

    /// A new segment, pinned; `None` if the driver cannot pin one.
    pub fn try_segment(device: &Arc<Device>, len: usize) -> Option<Self> {
        let supported = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED;
        if device.attribute(supported) == Ok(0) {
            return None;
        }
        let (segment, _) = Segment::create_with_handle(len.next_multiple_of(4096)).ok()?;
        Self::register(device, segment).ok()
    }

    fn allocate(device: &Arc<Device>, len: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut host = std::ptr::null_mut();
        // SAFETY: it stores the address of `len` bytes, which are then zeroed, and which `drop` frees.
        device.within(|| unsafe {
            call!(cuMemHostAlloc(&mut host, len, flags))?;
            host.cast::<u8>().write_bytes(0, len);
            Self::map(device, host.cast(), len, None)
        })
    }

    /// Pins a segment that is shared with another rank. Some drivers cannot.
    pub fn register(device: &Arc<Device>, segment: Segment) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let host = segment.as_ptr();
        let len = segment.len();
        // SAFETY: the range is the segment, which stays mapped until `drop` has unregistered it.
        device.within(|| unsafe {
            call!(cuMemHostRegister_v2(host.cast(), len, flags))?;
            Self::map(device, host, len, Some(segment))
        })
    }

    /// # Safety
    /// The range has just been pinned: as the segment if there is one, and else by allocation.
    unsafe fn map(
        device: &Arc<Device>,
        host: *mut u8,
        len: usize,
        segment: Option<Segment>,
    ) -> Result<Self> {
        let mut pinned = Self {
            address: 0,
            host,
            len,
            segment,
            device: Arc::clone(device),
        };
        // SAFETY: the range is pinned, and it stores one address.
        unsafe {
            call!(cuMemHostGetDevicePointer_v2(
                &mut pinned.address,
                host.cast(),
                0
            ))
        }?;
        Ok(pinned)
    }

    /// The host's address of `bytes` at `offset`.
    pub fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.len);
        self.host.wrapping_add(offset)
    }

    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: it is aligned and inside the memory, which lives as long as `self`. The host touches such
        // words only atomically.
        unsafe { AtomicU32::from_ptr(self.at(offset, 4).cast()) }
    }

    pub fn long_word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: as in `word`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// The data of `N` flagged words (see `kernels/memory.cu`) and their flag, if all have the same flag.
    pub fn read_flagged<const N: usize>(&self, offset: usize) -> Option<([u32; N], u32)> {
        let words: [u64; N] =
            std::array::from_fn(|at| self.long_word(offset + 8 * at).load(Acquire));
        let flag = words[0] >> 32;
        let is_whole = words.iter().all(|word| word >> 32 == flag);
        is_whole.then(|| (words.map(|word| word as u32), flag as u32))
    }

    /// Writes flagged words, after all that this thread wrote before.
    pub fn write_flagged(&self, offset: usize, data: &[u32], flag: u32) {
        for (at, &data) in data.iter().enumerate() {
            let word = u64::from(flag) << 32 | u64::from(data);
            self.long_word(offset + 8 * at).store(word, Release);
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it undoes `new` or `register`. Every owner waits for its work before it lets go.
        let _ = self.device.within(|| unsafe {
            match self.segment {
                Some(_) => call!(cuMemHostUnregister(self.host.cast())),
                None => call!(cuMemFreeHost(self.host.cast())),
            }
        });
    }
}
