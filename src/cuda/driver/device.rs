//! A GPU's primary context, and what all of this process's communicators share in it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use sys::CUdevice_attribute::{self, *};

use super::api::{KeepContext, OutsideCapture, call, driver, is_done, lock, sys};
use super::stream::Stream;
use crate::types::error::{Error, Result};

pub(crate) struct Device {
    pub ordinal: usize,
    pub multiprocessors: usize,
    handle: sys::CUdevice,
    context: sys::CUcontext,
    /// The loaded modules, by the names that their loaders gave them.
    modules: Mutex<HashMap<String, sys::CUmodule>>,
    /// What threads are doing that may wait for the GPU's pending work.
    held_up: Mutex<Vec<&'static str>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above, and from several at once.
unsafe impl Sync for Device {}

/// A kernel of a module that its [`Device`] keeps loaded.
#[derive(Clone, Copy)]
pub(crate) struct Function(usize);

/// The shape of a launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: usize,
    pub rows: usize,
    pub threads: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self {
            blocks,
            rows: 1,
            threads,
        }
    }
}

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

/// How many GPUs this process sees. With no driver or no GPU it is an error that says so.
pub fn device_count() -> Result<usize> {
    driver()?;
    let mut count = 0;
    // SAFETY: the driver is loaded, and stores one integer.
    unsafe { call!(cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
}

/// The driver's handle for an ordinal that a user gave.
pub(crate) fn handle_of(ordinal: usize) -> Result<sys::CUdevice> {
    let count = device_count()?;
    let mut handle = 0;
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
        let device = Arc::new(Self {
            ordinal,
            multiprocessors,
            handle,
            context,
            modules: Mutex::default(),
            held_up: Mutex::default(),
        });
        open.insert(ordinal, Arc::downgrade(&device));
        Ok(device)
    }

    /// Makes the context current. The caller holds a [`KeepContext`].
    pub fn bind(&self) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }

    /// Makes the context current until the result is dropped. If it is current already, that takes one driver call.
    pub fn enter(&self) -> Result<Option<KeepContext>> {
        let restore = KeepContext::new();
        if restore.holds(self.context) {
            std::mem::forget(restore);
            return Ok(None);
        }
        self.bind().map(|()| Some(restore))
    }

    pub fn attribute(&self, which: CUdevice_attribute) -> Result<usize> {
        attribute(self.handle, which)
    }

    /// The compute capability as one number: 90 for 9.0.
    pub fn architecture(&self) -> Result<u32> {
        architecture(self.handle)
    }

    /// Runs `work` in this context, where it may allocate, free and wait whatever is being captured.
    pub fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _restore = (KeepContext::new(), OutsideCapture::new());
        self.bind()?;
        work()
    }

    /// Runs `work`, which may wait for all that is pending on the GPU. If that stalls meanwhile, its warning and
    /// its timeout give `why` as a cause.
    pub fn behind_pending_work<T>(&self, why: &'static str, work: impl FnOnce() -> T) -> T {
        lock(&self.held_up).push(why);
        let outcome = work();
        let mut held_up = lock(&self.held_up);
        if let Some(at) = held_up.iter().position(|&other| other == why) {
            held_up.remove(at);
        }
        outcome
    }

    /// The `why` of the oldest call of [`behind_pending_work`](Self::behind_pending_work) that has not returned.
    pub fn held_up(&self) -> Option<&'static str> {
        lock(&self.held_up).first().copied()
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
        let mut kind = 0_u32;
        let mut ordinal = -1_i32;
        let mut is_plain = 0_u64;
        let mut pool = 0_usize;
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
        let is_on_a_gpu = kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
        if asked.is_err() || !is_on_a_gpu || ordinal != self.ordinal as i32 {
            return Reach::Unknown;
        }
        let is_open = match pool {
            0 => is_plain != 0,
            _ => peers.all(|peer| peer.may_use_pool(pool)),
        };
        if is_open {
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

    /// The GPU's UUID, which is the same in every process and differs between hosts.
    pub fn identity(&self) -> Result<[u8; 16]> {
        let mut uuid = [0_u8; 16];
        // SAFETY: it stores one UUID of 16 bytes.
        unsafe { call!(cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), self.handle)) }.map(|()| uuid)
    }

    pub fn has_module(&self, module_name: &str) -> bool {
        lock(&self.modules).contains_key(module_name)
    }

    /// A kernel of the module called `module_name`. If this is the module's first use, `load` is called in
    /// this context to load it. Loading may wait for all of the context's work.
    pub fn function(
        &self,
        module_name: &str,
        name: &CStr,
        load: impl FnOnce() -> Result<sys::CUmodule>,
    ) -> Result<Function> {
        self.within(|| {
            // The lock is not held during a load, which would keep other threads from the loaded modules.
            let loaded = lock(&self.modules).get(module_name).copied();
            let module = match loaded {
                Some(module) => module,
                None => self.keep_module(module_name, load()?),
            };
            let mut function = null_mut();
            // SAFETY: the module stays loaded while `self` lives, and the name is a C string.
            unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            Ok(Function(function as usize))
        })
    }

    /// Returns the module to use. If another thread has loaded the same one meanwhile, both are kept, since an
    /// unload could wait for the GPU.
    fn keep_module(&self, module_name: &str, module: sys::CUmodule) -> sys::CUmodule {
        let mut modules = lock(&self.modules);
        if modules.contains_key(module_name) {
            modules.insert(format!("{module:?}"), module);
        }
        *modules.entry(module_name.into()).or_insert(module)
    }
}

impl Function {
    /// Enqueues the kernel on a grid of `blocks` × `rows` blocks. Its context is current.
    ///
    /// # Safety
    /// The kernel's only parameter is a `T`, and the kernel is safe to run with this one. Its device is alive.
    pub unsafe fn launch<T>(self, stream: &Stream, grid: Grid, argument: &T) -> Result<()> {
        let mut arguments = [(&raw const *argument).cast_mut().cast()];
        // SAFETY: the caller's promise. The driver copies the argument before it returns.
        unsafe {
            call!(cuLaunchKernel(
                self.0 as _,
                grid.blocks as u32,
                grid.rows as u32,
                1,
                grid.threads as u32,
                1,
                1,
                0,
                stream.raw(),
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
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
        let mut handle = null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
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

    /// Makes `stream` wait for the latest record. The calling thread does not wait.
    pub fn enqueue_wait(&self, stream: &Stream, flags: u32) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuStreamWaitEvent(stream.raw(), self.handle as _, flags)) }
    }

    /// Whether the latest record has been reached. It needs no current context.
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the handle is alive.
        let query = || unsafe { sys::cuEventQuery(self.handle as _) };
        self.device.within(|| is_done("cuEventQuery", query()))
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
