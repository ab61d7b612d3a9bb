//! A GPU's primary context, and what all of this process's communicators share in it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use sys::CUdevice_attribute::{self, *};

use super::api::{KeepContext, OutsideCapture, call, driver, is_done, lock, sys};
use super::query::device_count;
use super::stream::Stream;
use crate::cuda::jit::nvrtc;
use crate::cuda::jit::programs::Program;
use crate::types::error::{Error, Result};

pub(crate) struct Device {
    pub ordinal: usize,
    pub multiprocessors: usize,
    /// Whether stream waits have passed their self-test here, once it has run.
    pub has_stream_waits: OnceLock<bool>,
    handle: sys::CUdevice,
    context: sys::CUcontext,
    modules: Mutex<HashMap<Program, sys::CUmodule>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and from several at once.
unsafe impl Sync for Device {}

/// A kernel of a module that its [`Device`] keeps loaded.
#[derive(Clone, Copy)]
pub(crate) struct Function(pub usize);

/// How a buffer can be used from another GPU.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reach {
    /// Peer access covers what `cuMemAlloc` gave, which is also all that IPC can export, and pools that are open.
    Kernels,
    /// Other pools, and mapped ranges, have access lists of their own.
    Copies,
    /// It is not this GPU's memory.
    Unknown,
}

/// The driver's handle for an ordinal that a user gave.
pub(crate) fn handle_of(ordinal: usize) -> Result<sys::CUdevice> {
    let (count, mut handle) = (device_count()?, 0);
    if ordinal >= count {
        return Err(Error::Invalid(format!(
            "there is no CUDA device {ordinal}: this process sees {count}, numbered from 0"
        )));
    }
    // SAFETY: `device_count` loaded the driver, and it stores one handle.
    unsafe { call!(cuDeviceGet(&mut handle, ordinal as i32)) }.map(|()| handle)
}

pub(crate) fn attribute(handle: sys::CUdevice, attribute: CUdevice_attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the handle came from the driver, which stores one integer.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, handle)) }.map(|()| value as usize)
}

/// The compute capability as one number: 90 for 9.0.
pub(crate) fn architecture(handle: sys::CUdevice) -> Result<u32> {
    let major = attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok((10 * major + attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32)
}

pub(crate) fn can_access(from: sys::CUdevice, to: sys::CUdevice) -> bool {
    let mut can = 0;
    // SAFETY: the handles came from the driver, which stores one integer.
    from == to || unsafe { call!(cuDeviceCanAccessPeer(&mut can, from, to)) }.is_ok() && can != 0
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<BTreeMap<usize, Weak<Device>>> = Mutex::new(BTreeMap::new());
        let handle = handle_of(ordinal)?;
        let mut open = lock(&OPEN);
        if let Some(device) = open.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(device);
        }
        let multiprocessors = attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1);
        let mut context = null_mut();
        // SAFETY: it stores one handle, which `drop` releases.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, handle)) }?;
        let (modules, has_stream_waits) = Default::default();
        let device = Arc::new(Self {
            ordinal,
            multiprocessors,
            has_stream_waits,
            handle,
            context,
            modules,
        });
        open.insert(ordinal, Arc::downgrade(&device));
        Ok(device)
    }

    /// Makes the context current. The caller holds a [`KeepContext`].
    pub fn bind(&self) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    /// Runs `work` in this context, where it may allocate, free and wait whatever is being captured.
    pub fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _restore = (KeepContext::new(), OutsideCapture::new());
        self.bind()?;
        work()
    }

    pub fn has_context(&self, context: sys::CUcontext) -> bool {
        self.context == context
    }

    /// Lets this device's kernels use the memory of `other`, if they can.
    pub fn reach(&self, other: &Self) -> bool {
        use sys::CUresult::{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUDA_SUCCESS};
        // SAFETY: both contexts are alive.
        let enable = || Ok(unsafe { sys::cuCtxEnablePeerAccess(other.context, 0) });
        self.handle == other.handle
            || can_access(self.handle, other.handle)
                && matches!(
                    self.within(enable),
                    Ok(CUDA_SUCCESS | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
                )
    }

    /// What `peers`, which have peer access to this GPU, can do with the memory at `address`.
    pub fn reach_of<'d>(&self, address: usize, mut peers: impl Iterator<Item = &'d Self>) -> Reach {
        use sys::CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let (mut kind, mut ordinal, mut is_plain, mut pool) = (0_u32, -1_i32, 0_u64, 0_usize);
        let mut results = [
            (&raw mut kind).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut is_plain).cast(),
            (&raw mut pool).cast(),
        ];
        // SAFETY: each result has room for its attribute. The address is not read.
        let asked = unsafe {
            call!(cuPointerGetAttributes(
                4,
                attributes.as_mut_ptr(),
                results.as_mut_ptr(),
                address as u64
            ))
        };
        if asked.is_err()
            || (kind, ordinal)
                != (
                    sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32,
                    self.ordinal as i32,
                )
        {
            Reach::Unknown
        } else if if pool == 0 {
            is_plain != 0
        } else {
            peers.all(|peer| peer.may_use_pool(pool))
        } {
            Reach::Kernels
        } else {
            Reach::Copies
        }
    }

    /// Whether a pool's owner has opened it to this GPU. We never do: it would change all of its allocations.
    fn may_use_pool(&self, pool: usize) -> bool {
        let mut access = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
        // A `CUmemLocation`, whose fields cudarc spells differently for each version of CUDA.
        let mut location = [
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
            self.ordinal as i32,
        ];
        // SAFETY: the pool has a live allocation, and the driver reads one location and stores one flag.
        let asked = unsafe {
            call!(cuMemPoolGetAccess(
                &mut access,
                pool as _,
                location.as_mut_ptr().cast()
            ))
        };
        asked.is_ok() && access == sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    }

    /// Enqueues a copy from this GPU to another. Only the call that names both contexts can reach a pool.
    ///
    /// # Safety
    /// When the stream gets there, both addresses hold `bytes` of their GPU's memory.
    pub unsafe fn copy_to_peer(
        &self,
        from: u64,
        (peer, to): (&Self, u64),
        bytes: usize,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and both contexts are alive.
        unsafe {
            call!(cuMemcpyPeerAsync(
                to,
                peer.context,
                from,
                self.context,
                bytes,
                stream.raw()
            ))
        }
    }

    /// What tells this GPU from others, whatever number another process knows it by.
    pub fn identity(&self) -> Result<[u8; 16]> {
        let mut address = [0_u8; 16];
        // SAFETY: it writes a string of at most the length given; a PCI address needs 13 bytes.
        unsafe {
            call!(cuDeviceGetPCIBusId(
                address.as_mut_ptr().cast(),
                16,
                self.handle
            ))
        }
        .map(|()| address)
    }

    /// A kernel, compiled and loaded if this is its first use. Loading may wait for all of the context's work.
    pub fn function(&self, program: &Program, name: &CStr) -> Result<Function> {
        self.within(|| {
            let loaded = lock(&self.modules).get(program).copied();
            let module = loaded.map_or_else(|| self.load(program), Ok)?;
            let mut function = null_mut();
            // SAFETY: the module stays loaded while `self` lives, and the name is a C string.
            unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            Ok(Function(function as usize))
        })
    }

    fn load(&self, program: &Program) -> Result<sys::CUmodule> {
        let compiler = nvrtc::nvrtc()?;
        let image = program.image(compiler.nearest(architecture(self.handle)?))?;
        let mut modules = lock(&self.modules);
        if let Some(&module) = modules.get(program) {
            return Ok(module);
        }
        let mut module = null_mut();
        // SAFETY: the images are what NVRTC made: a cubin, and PTX with its terminating zero.
        let mut load =
            |image: &[u8]| unsafe { call!(cuModuleLoadData(&mut module, image.as_ptr().cast())) };
        if let Err(error) = load(&image.cubin).or_else(|_| load(&image.ptx)) {
            let supported = driver()?.version / 1000;
            return Err(match compiler.version.0 > supported as u32 {
                true => error.with_cuda_note(&format!("; NVRTC {} is newer than the driver, so update the driver or use NVRTC {supported}",
                    compiler.version.0
                )),
                false => error,
            });
        }
        modules.insert(program.clone(), module);
        Ok(module)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whoever used the modules held `self`, and waited for its work before letting go.
        let unload = |module| unsafe { call!(cuModuleUnload(module)) };
        let _ = self.within(|| lock(&self.modules).values().copied().try_for_each(unload));
        // SAFETY: it undoes the one retain in `open`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.handle) };
    }
}

/// An event without timing. Its methods need its context to be current.
pub(crate) struct Event {
    handle: usize,
    device: Arc<Device>,
}

impl Event {
    /// As a flag of a record or a wait in a capture: act on the event itself, whenever the graph runs.
    pub const EXTERNAL: u32 = 1;

    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let (mut handle, flags) = (
            null_mut(),
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32,
        );
        // SAFETY: it stores one handle, which `drop` destroys.
        device.within(|| unsafe { call!(cuEventCreate(&mut handle, flags)) })?;
        Ok(Self {
            handle: handle as usize,
            device: Arc::clone(device),
        })
    }

    pub fn record(&self, stream: &Stream, flags: u32) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe {
            call!(cuEventRecordWithFlags(
                self.handle as _,
                stream.raw(),
                flags
            ))
        }
    }

    /// Makes `stream` wait for the latest record.
    pub fn hold(&self, stream: &Stream, flags: u32) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuStreamWaitEvent(stream.raw(), self.handle as _, flags)) }
    }

    /// Whether the latest record has been reached. It needs no current context.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the handle is alive.
        self.device.within(|| {
            is_done("cuEventQuery", unsafe {
                sys::cuEventQuery(self.handle as _)
            })
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again, and the driver keeps what queued work still needs.
        let _ = self
            .device
            .within(|| unsafe { call!(cuEventDestroy_v2(self.handle as _)) });
    }
}
