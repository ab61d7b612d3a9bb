//! Streams, and the bookkeeping that cudarc does for the buffers used on them.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::api::{KeepContext, call, check, driver, is_done, sys};
use crate::types::error::Result;

/// A CUDA stream to order calls on: one of cudarc's, by `into()`, or any other by its handle.
#[derive(Clone)]
pub struct Stream {
    handle: usize,
    pub(crate) cudarc: Option<Arc<CudaStream>>,
}

impl Stream {
    /// The NULL stream of the communicator's device, also called the legacy default stream.
    pub const NULL: Self = Self {
        handle: 0,
        cudarc: None,
    };

    /// The per-thread default stream of whichever thread makes the call.
    pub const PER_THREAD: Self = Self {
        handle: 2,
        cudarc: None,
    };

    /// The stream whose `CUstream` or `cudaStream_t` is `handle`.
    ///
    /// # Safety
    ///
    /// Whenever this value or a clone is used, the handle is one of CUDA's default streams, or names a live
    /// stream in the primary context of the communicator's device.
    pub const unsafe fn from_raw(handle: usize) -> Self {
        Self {
            handle,
            cudarc: None,
        }
    }

    /// Its `CUstream`.
    pub const fn as_raw(&self) -> usize {
        self.handle
    }

    /// The id of the graph capture that it is in, if it is in one. A default stream is taken to be that
    /// of the thread's current context.
    pub fn capture(&self) -> Result<Option<u64>> {
        Ok(self.capture_info()?.map(|(id, _)| id))
    }

    /// Like [`capture`](Self::capture), whatever context is current. `in_context` makes the
    /// stream's own context current.
    pub(crate) fn capture_on(
        &self,
        in_context: impl FnOnce() -> Result<Option<KeepContext>>,
    ) -> Result<Option<u64>> {
        // Any other stream names its own context, so asking at once saves three driver calls.
        if self.handle != Self::PER_THREAD.handle
            && let Ok(capture) = self.capture()
        {
            return Ok(capture);
        }
        let _restore = in_context()?;
        self.capture()
    }

    fn capture_info(&self) -> Result<Option<(u64, sys::CUgraph)>> {
        if self.handle <= 1 {
            return Ok(None); // The legacy stream cannot be captured.
        }
        let mut status = 0;
        let mut id = 0;
        let mut graph = null_mut();
        // SAFETY: the stream is alive, and the results that are not wanted may be null.
        let outcome = unsafe {
            (driver()?.capture_info)(
                self.raw(),
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        };
        check("cuStreamGetCaptureInfo", outcome).map(|()| (status != 0).then_some((id, graph)))
    }

    /// Gives `value` to the graph that is being captured. It is dropped, on a new thread, once that graph and
    /// all that were instantiated from it are destroyed and have finished running.
    pub(crate) fn give_to_graph<T: Send + 'static>(&self, value: T) -> Result<()> {
        unsafe extern "C" fn destroy<T: Send + 'static>(value: *mut std::ffi::c_void) {
            // SAFETY: the driver calls this once, with the pointer that `Box::into_raw` gave below.
            let value = ManuallyDrop::new(unsafe { Box::from_raw(value.cast::<T>()) });
            // This callback may not call CUDA. If no thread can be started, the value is leaked.
            let _ = std::thread::Builder::new()
                .name("ringfold-graph".into())
                .spawn(move || drop(ManuallyDrop::into_inner(value)));
        }
        let Some((_, graph)) = self.capture_info()? else {
            return Ok(());
        };
        let value = Box::into_raw(Box::new(value)).cast();
        let mut object = null_mut();
        let no_wait = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let take_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the destructor suits the pointer. The graph lives while it is captured, and takes over the
        // object's only reference.
        unsafe {
            call!(cuUserObjectCreate(
                &mut object,
                value,
                Some(destroy::<T>),
                1,
                no_wait
            ))?;
            call!(cuGraphRetainUserObject(graph, object, 1, take_over))
        }
    }

    pub(crate) fn is_cudarc(&self) -> bool {
        self.cudarc.is_some()
    }

    pub(crate) fn raw(&self) -> sys::CUstream {
        self.handle as _
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        is_done("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw()) })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    /// Runs `work` on a new stream in the current context, and then destroys the stream without waiting.
    pub(crate) fn temporary<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let mut handle = null_mut();
        // SAFETY: it stores one handle.
        unsafe {
            call!(cuStreamCreate(
                &mut handle,
                sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
            ))
        }?;
        let outcome = work(&Self {
            handle: handle as usize,
            cudarc: None,
        });
        // SAFETY: nothing uses the handle again, and queued work still runs.
        unsafe { call!(cuStreamDestroy_v2(handle)) }.and(outcome)
    }
}

impl From<Arc<CudaStream>> for Stream {
    fn from(stream: Arc<CudaStream>) -> Self {
        Self {
            handle: stream.cu_stream() as usize,
            cudarc: Some(stream),
        }
    }
}

impl From<&Arc<CudaStream>> for Stream {
    fn from(stream: &Arc<CudaStream>) -> Self {
        Arc::clone(stream).into()
    }
}

impl From<&Stream> for Stream {
    fn from(stream: &Stream) -> Self {
        stream.clone()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x})", self.handle)
    }
}

/// The cudarc slice or view behind a [`View`](crate::View), which borrows it. Its type is erased.
#[derive(Debug)]
pub(crate) struct Owner {
    buffer: NonNull<()>,
    methods: &'static Methods,
}

#[derive(Debug)]
struct Methods {
    stream: unsafe fn(NonNull<()>) -> Arc<CudaStream>,
    acquire: unsafe fn(NonNull<()>, &CudaStream) -> SyncOnDrop<'_>,
}

// SAFETY: it stands for a reference to a buffer that is `Send` and `Sync`.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

/// Keeps a buffer marked as in use on a stream. Dropping it records the end of that use.
pub(crate) struct UseGuard {
    guard: Option<SyncOnDrop<'static>>,
    /// The guard borrows it.
    _stream: Arc<CudaStream>,
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        let _restore = KeepContext::new();
        self.guard = None;
    }
}

impl Owner {
    /// The address of a buffer that will be read, and its owner.
    pub fn reading<T, B: DevicePtr<T> + Sync>(buffer: &B) -> (usize, Self) {
        let methods = &Methods {
            // SAFETY: the methods are only called on the pointer below, while its buffer is borrowed.
            stream: |buffer| Arc::clone(unsafe { buffer.cast::<B>().as_ref() }.stream()),
            // SAFETY: as above. The guard refers to the buffer's events, which the borrow keeps alive.
            acquire: |buffer, stream| unsafe {
                lengthen(buffer.cast::<B>().as_ref().device_ptr(stream).1)
            },
        };
        (
            address_of(buffer),
            Self {
                buffer: NonNull::from(buffer).cast(),
                methods,
            },
        )
    }

    /// The same for a buffer that will be written.
    pub fn writing<T, B: DevicePtr<T> + DevicePtrMut<T> + Send + Sync>(
        buffer: &mut B,
    ) -> (usize, Self) {
        let methods = &Methods {
            // SAFETY: as in `reading`.
            stream: |buffer| Arc::clone(unsafe { buffer.cast::<B>().as_ref() }.stream()),
            // SAFETY: as in `reading`, and the borrow is exclusive.
            acquire: |buffer, stream| unsafe {
                lengthen(buffer.cast::<B>().as_mut().device_ptr_mut(stream).1)
            },
        };
        (
            address_of(buffer),
            Self {
                buffer: NonNull::from(buffer).cast(),
                methods,
            },
        )
    }

    /// The stream that the buffer was made on.
    ///
    /// # Safety
    /// The buffer is still borrowed.
    pub unsafe fn stream(&self) -> Stream {
        // SAFETY: the caller's promise.
        unsafe { (self.methods.stream)(self.buffer) }.into()
    }

    /// Makes `stream` wait for the buffer's earlier uses; `None` if it is not one of cudarc's. The caller
    /// holds a [`KeepContext`].
    ///
    /// # Safety
    /// The buffer stays borrowed until the result is dropped, and is held only once at a time.
    pub unsafe fn hold(&self, stream: &Stream) -> Option<UseGuard> {
        let stream = stream.cudarc.clone()?;
        // SAFETY: the caller's promise for the buffer, and the `UseGuard` keeps the stream alive.
        let guard = unsafe { lengthen((self.methods.acquire)(self.buffer, &stream)) };
        Some(UseGuard {
            guard: Some(guard),
            _stream: stream,
        })
    }
}

/// # Safety
/// What the guard refers to outlives it.
unsafe fn lengthen<'a>(guard: SyncOnDrop<'_>) -> SyncOnDrop<'a> {
    // SAFETY: only the lifetime changes.
    unsafe { std::mem::transmute(guard) }
}

fn address_of<T>(buffer: &impl DevicePtr<T>) -> usize {
    let _restore = KeepContext::new();
    let (address, guard) = buffer.device_ptr(buffer.stream());
    std::mem::forget(guard); // Nothing has used the buffer yet, so there is nothing to record.
    address as usize
}
