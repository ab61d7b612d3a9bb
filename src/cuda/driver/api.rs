//! Loading the driver, calling it, and leaving the thread as it was found.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

pub(crate) use cudarc::driver::sys;
use libloading::Library;
use sys::{CUresult, CUstreamCaptureMode};

use crate::os;
use crate::types::cause::CudaErrorKind;
use crate::types::error::{Error, Result};

/// Calls the driver, which must have been loaded. An error names the function.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::api::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

/// The oldest driver that has every function used here.
const OLDEST: i32 = 12_000;

/// `cuStreamGetCaptureInfo_v2`. Drivers 12 and 13 both export it, but cudarc declares it for only some builds.
type CaptureInfo = unsafe extern "C" fn(
    sys::CUstream,
    *mut u32,
    *mut u64,
    *mut sys::CUgraph,
    *mut c_void,
    *mut c_void,
) -> CUresult;

/// Proof that the driver is loaded and initialised, without which cudarc would panic.
pub(crate) struct Driver {
    /// 1000 × major + 10 × minor.
    pub version: i32,
    pub capture_info: CaptureInfo,
    _library: Library,
}

pub(crate) fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(load);
    DRIVER.as_ref().map_err(Error::clone)
}

fn load() -> Result<Driver> {
    // SAFETY: these names are the CUDA driver's, whose initialisers ask nothing of us.
    let library = os::cuda::DRIVER
        .iter()
        .find_map(|name| unsafe { Library::new(*name) }.ok());
    let library = library.ok_or_else(|| {
        Error::cuda(CudaErrorKind::NoGpu, None, format!("no CUDA driver was found ({} is not on the loader's path); install NVIDIA's driver, version 525 or \
             newer, and give a container access to it",
            os::cuda::DRIVER.join(" or ")
        ))
    })?;
    let mut version = 0;
    // SAFETY: cudarc finds the library that is now loaded. Every driver has this function.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    // SAFETY: the type is that of the function in cuda.h.
    let capture_info =
        unsafe { library.get::<CaptureInfo>("cuStreamGetCaptureInfo_v2") }.map(|symbol| *symbol);
    let (Ok(capture_info), OLDEST..) = (capture_info, version) else {
        return Err(Error::cuda(
            CudaErrorKind::Driver,
            None,
            format!(
                "the driver supports CUDA {}.{}, but 12.0 is needed; install NVIDIA's driver, version 525 or newer",
                version / 1000,
                version % 1000 / 10
            ),
        ));
    };
    // SAFETY: it takes no pointer.
    unsafe { call!(cuInit(0)) }?;
    Ok(Driver {
        version,
        capture_info,
        _library: library,
    })
}

#[inline]
pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        Ok(())
    } else {
        Err(describe(function, status))
    }
}

#[cold]
fn describe(function: &str, status: CUresult) -> Error {
    let mut text = null();
    // SAFETY: on success the driver stores the address of a static C string.
    let text = unsafe {
        let known = sys::cuGetErrorString(status, &mut text) == CUresult::CUDA_SUCCESS;
        if known {
            CStr::from_ptr(text)
        } else {
            c"unknown error"
        }
    };
    let kind = match status {
        CUresult::CUDA_ERROR_NO_DEVICE => CudaErrorKind::NoGpu,
        _ => CudaErrorKind::Driver,
    };
    Error::cuda(
        kind,
        Some(status as u32),
        format!(
            "{function} failed with CUDA error {}: {}",
            status as u32,
            text.to_string_lossy()
        ),
    )
}

/// The answer of a query: whether the work is done.
pub(crate) fn is_done(function: &str, status: CUresult) -> Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(function, status).map(|()| true)
    }
}

/// Puts the thread's current context back when it is dropped. The driver must have been loaded.
pub(crate) struct KeepContext(sys::CUcontext);

impl KeepContext {
    pub fn new() -> Self {
        let mut context = null_mut();
        // SAFETY: it stores one handle. If it fails, the driver is shutting down and there is none.
        unsafe { sys::cuCtxGetCurrent(&mut context) };
        Self(context)
    }

    pub(super) fn holds(&self, context: sys::CUcontext) -> bool {
        self.0 == context
    }

    pub(crate) fn had_one(&self) -> bool {
        !self.0.is_null()
    }
}

impl Drop for KeepContext {
    fn drop(&mut self) {
        // SAFETY: the context was current on this thread a moment ago. A null one unbinds ours.
        unsafe { sys::cuCtxSetCurrent(self.0) };
    }
}

/// While it lives, this thread may allocate, free and wait without spoiling any thread's graph capture.
pub(crate) struct OutsideCapture(CUstreamCaptureMode, PhantomData<*const ()>);

impl OutsideCapture {
    pub fn new() -> Self {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps `mode` with the thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Self(mode, PhantomData)
    }
}

impl Drop for OutsideCapture {
    fn drop(&mut self) {
        // SAFETY: as above, on the same thread.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// A mutex's value. Nothing here leaves one half changed, so a panic elsewhere does not matter.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
