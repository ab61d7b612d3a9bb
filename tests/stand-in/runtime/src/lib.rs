//! A mock of `libcudart`, with the calls that nccl-tests makes. See `docs/stand-in.md`.
//!
//! NVIDIA's runtime needs undocumented tables of the driver, so it cannot run on the stand-in. This one
//! uses only the public driver API. Its error codes are the driver's, which agree with the runtime's for
//! success and for "not ready".
//!
//! Callers keep cuda_runtime_api.h's side of the contract: each pointer is valid for the use it describes.
#![cfg(target_os = "linux")]
#![allow(non_snake_case)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::time::Duration;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUevent, CUgraph, CUgraphExec, CUresult, CUstream};

type Result<T = ()> = std::result::Result<T, DriverError>;

/// Makes a driver call.
macro_rules! driver {
    ($name:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: the arguments are the caller's, who promises for each what the driver needs, or are locals.
        unsafe { cudarc::driver::sys::$name($($argument),*) }.result()
    };
}

/// Exports each function. Its body runs in the context of the thread's device, and yields a `Result`.
macro_rules! runtime_calls {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> cudarc::driver::sys::CUresult {
            $crate::enter(|| $body)
        }
    )*};
}

mod fatbin;
mod kernels;

fn enter(body: impl FnOnce() -> Result) -> CUresult {
    match ensure_context().and_then(|()| body()) {
        Ok(()) => CUresult::CUDA_SUCCESS,
        Err(DriverError(code)) => {
            if code != CUresult::CUDA_ERROR_NOT_READY {
                LAST_ERROR.set(code);
            }
            code
        }
    }
}

thread_local! {
    static LAST_ERROR: Cell<CUresult> = const { Cell::new(CUresult::CUDA_SUCCESS) };
}

/// A thread that has no context gets that of device 0.
fn ensure_context() -> Result {
    let mut context = null_mut();
    if driver!(cuCtxGetCurrent(&mut context)).is_ok() && !context.is_null() {
        return Ok(());
    }
    driver!(cuInit(0))?;
    set_device(0)
}

fn set_device(device: i32) -> Result {
    static CONTEXTS: Mutex<BTreeMap<i32, usize>> = Mutex::new(BTreeMap::new());
    let context = match CONTEXTS.lock().unwrap().entry(device) {
        Entry::Occupied(entry) => *entry.get(),
        Entry::Vacant(entry) => {
            let mut context = null_mut();
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            *entry.insert(context as usize)
        }
    };
    driver!(cuCtxSetCurrent(context as sys::CUcontext))
}

/// The start of `cudaDeviceProp`, which is the same in CUDA 12 and 13.
#[repr(C)]
struct Properties {
    name: [c_char; 256],
    identifiers: [u8; 28],
    total_memory: usize,
}

/// The size of `cudaDeviceProp` in CUDA 13. In CUDA 12 it is larger.
const PROPERTIES_SIZE: usize = 1008;

/// # Safety
/// `properties` must point to a `cudaDeviceProp`.
unsafe fn describe(properties: *mut Properties, device: i32) -> Result {
    // SAFETY: the caller gives room for the whole struct, and zero is a value of every field.
    let properties = unsafe {
        properties.cast::<u8>().write_bytes(0, PROPERTIES_SIZE);
        &mut *properties
    };
    driver!(cuDeviceGetName(properties.name.as_mut_ptr(), 256, device))?;
    driver!(cuDeviceTotalMem_v2(&mut properties.total_memory, device))
}

runtime_calls! {
    fn cudaGetDeviceCount(count: *mut i32) { driver!(cuDeviceGetCount(count)) }

    fn cudaSetDevice(device: i32) { set_device(device) }

    fn cudaGetDevice(device: *mut i32) { driver!(cuCtxGetDevice(device)) }

    /// Gives only the name and the size of the memory.
    fn cudaGetDeviceProperties(properties: *mut Properties, device: i32) {
        // SAFETY: the caller passes a `cudaDeviceProp`.
        unsafe { describe(properties, device) }
    }

    fn cudaDeviceGetAttribute(value: *mut i32, attribute: sys::CUdevice_attribute, device: i32) {
        driver!(cuDeviceGetAttribute(value, attribute, device))
    }

    fn cudaDeviceSynchronize() { driver!(cuCtxSynchronize()) }

    /// Waits for the device, but frees nothing.
    fn cudaDeviceReset() { driver!(cuCtxSynchronize()) }

    fn cudaMemGetInfo(free: *mut usize, total: *mut usize) {
        let mut unwanted = 0;
        let unwanted = &raw mut unwanted;
        let wanted = |out: *mut usize| if out.is_null() { unwanted } else { out };
        driver!(cuMemGetInfo_v2(wanted(free), wanted(total)))
    }

    fn cudaMalloc(address: *mut u64, len: usize) { driver!(cuMemAlloc_v2(address, len.max(1))) }

    fn cudaFree(address: u64) { driver!(cuMemFree_v2(address)) }

    fn cudaHostAlloc(host: *mut *mut c_void, len: usize, flags: u32) { driver!(cuMemHostAlloc(host, len, flags)) }

    fn cudaFreeHost(host: *mut c_void) { driver!(cuMemFreeHost(host)) }

    fn cudaMemset(address: u64, value: i32, len: usize) { driver!(cuMemsetD8_v2(address, value as u8, len)) }

    fn cudaMemcpy(to: u64, from: u64, len: usize, _kind: u32) { driver!(cuMemcpy(to, from, len)) }

    fn cudaMemcpyAsync(to: u64, from: u64, len: usize, _kind: u32, stream: CUstream) {
        driver!(cuMemcpyAsync(to, from, len, stream))
    }

    fn cudaStreamCreateWithFlags(stream: *mut CUstream, flags: u32) { driver!(cuStreamCreate(stream, flags)) }

    fn cudaStreamDestroy(stream: CUstream) { driver!(cuStreamDestroy_v2(stream)) }

    fn cudaStreamSynchronize(stream: CUstream) { driver!(cuStreamSynchronize(stream)) }

    /// A program that polls in a tight loop would take a core from the stand-in, so "not ready" sleeps.
    fn cudaStreamQuery(stream: CUstream) {
        driver!(cuStreamQuery(stream)).inspect_err(|_| std::thread::sleep(Duration::from_micros(100)))
    }

    fn cudaEventCreate(event: *mut CUevent) { driver!(cuEventCreate(event, 0)) }

    fn cudaEventDestroy(event: CUevent) { driver!(cuEventDestroy_v2(event)) }

    fn cudaEventRecord(event: CUevent, stream: CUstream) { driver!(cuEventRecord(event, stream)) }

    fn cudaEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) {
        // SAFETY: the stand-in checks the events, and the caller gives room for the time.
        unsafe { cudarc::driver::result::event::elapsed(start, end).map(|time| milliseconds.write(time)) }
    }

    fn cudaStreamBeginCapture(stream: CUstream, mode: sys::CUstreamCaptureMode) {
        driver!(cuStreamBeginCapture_v2(stream, mode))
    }

    fn cudaStreamEndCapture(stream: CUstream, graph: *mut CUgraph) { driver!(cuStreamEndCapture(stream, graph)) }

    fn cudaGraphInstantiate(executable: *mut CUgraphExec, graph: CUgraph, flags: u64) {
        driver!(cuGraphInstantiateWithFlags(executable, graph, flags))
    }

    fn cudaGraphLaunch(executable: CUgraphExec, stream: CUstream) { driver!(cuGraphLaunch(executable, stream)) }

    fn cudaGraphExecDestroy(executable: CUgraphExec) { driver!(cuGraphExecDestroy(executable)) }

    fn cudaGraphDestroy(graph: CUgraph) { driver!(cuGraphDestroy(graph)) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> CUresult {
    LAST_ERROR.replace(CUresult::CUDA_SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(error: CUresult) -> *const c_char {
    let mut name = c"unknown error".as_ptr();
    _ = driver!(cuGetErrorName(error, &mut name));
    name
}
