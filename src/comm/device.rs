//! The communicator's side of the GPU: cudarc's buffers, the choice of stream, and the executor.

use std::sync::{Arc, Weak};

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DeviceRepr, ValidAsZeroBits};
use smallvec::SmallVec;

use super::buffer::sealed::Sealed;
use super::{Buffer, BufferMut, Buffers, Communicator, Operation, Resizable, View};
use crate::control::World;
use crate::cuda::{self, Batch, Executor, Hold, KeepContext, Owner, Piece, Stream, Watchdog};
use crate::plan::job::Job;
use crate::types::call::Memory;
use crate::types::cause::CudaErrorKind;
use crate::types::element::Element;
use crate::types::error::{Error, Result};

macro_rules! device_buffers {
    ($($type:ty $(: $mutable:ident)?,)*) => {$(
        impl<T: Element> Sealed for $type {}

        impl<T: Element> Buffer for $type {
            type Element = T;

            fn view(&self, _: super::buffer::sealed::Pass) -> View<'_> {
                view::<T>(self.len(), Owner::reading(self))
            }
        }

        $(impl<T: Element> $mutable for $type {
            fn view_mut(&mut self, _: super::buffer::sealed::Pass) -> View<'_> {
                view::<T>(self.len(), Owner::writing(self))
            }
        })?
    )*};
}

device_buffers! {
    CudaSlice<T>: BufferMut,
    CudaViewMut<'_, T>: BufferMut,
    CudaView<'_, T>,
}

impl<T: Element + DeviceRepr + ValidAsZeroBits> Resizable for CudaSlice<T> {
    /// Replaces it with a new slice on the same stream, unless it has the length already.
    fn refit(&mut self, len: usize) -> Result<()> {
        let _restore = KeepContext::new();
        let refusal = |error: cudarc::driver::DriverError| {
            Error::cuda(
                CudaErrorKind::Driver,
                Some(error.0 as u32),
                format!(
                    "could not allocate {len} × {} on the GPU: {error}",
                    T::FORMAT
                ),
            )
        };
        if self.len() != len {
            // Zeros, because a call that fails leaves the slice unwritten.
            *self = self.stream().alloc_zeros(len).map_err(refusal)?;
        }
        Ok(())
    }
}

fn view<'a, T: Element>(len: usize, (address, owner): (usize, Owner)) -> View<'a> {
    let mut view = View::new(address, len, T::FORMAT, Memory::Device);
    view.owner = Some(owner);
    view
}

impl Communicator {
    /// Orders later calls on device buffers on `stream`, unless an operation [names](Operation::on) its own.
    ///
    /// Without it, a call is ordered on the stream that its cudarc buffer was made on (the output, if there
    /// are two), or else on [`Stream::NULL`]. Calls run in the order in which they were made, whatever
    /// their streams.
    pub fn set_stream(&mut self, stream: impl Into<Stream>) {
        self.gpu.stream = Some(stream.into());
    }

    /// What carries device buffers between this rank and `peer`, or `None` without a GPU or for this rank.
    ///
    /// | Word | Meaning |
    /// |---|---|
    /// | `direct` | All ranks are in this process, and use each other's buffers where they lie. |
    /// | `p2p` | Queues in the receiver's GPU. |
    /// | `pinned` | Queues in pinned host memory that both ranks map. |
    /// | `tcp` | Queues in pinned host memory at each end, and a socket. |
    pub fn device_link(&self, peer: usize) -> Option<&'static str> {
        self.gpu.executor.as_ref().ok()?.link_name(peer)
    }

    /// Undoes [`set_stream`](Self::set_stream).
    pub fn clear_stream(&mut self) {
        self.gpu.stream = None;
    }
}

impl Operation<'_> {
    /// Orders it on `stream`, if its buffers are on a GPU. A group with several streams waits for all of
    /// them, and all of them wait for it.
    pub fn on(self, stream: impl Into<Stream>) -> Self {
        Self {
            stream: Some(stream.into()),
            ..self
        }
    }
}

/// A communicator's GPU.
pub(crate) struct Gpu {
    /// Or the error that a call on device buffers gets.
    executor: Result<Box<Executor>>,
    stream: Option<Stream>,
}

impl Gpu {
    /// Sets the GPU up if every rank has one. If that fails, it fails for all of them.
    pub fn new(world: &Arc<World>) -> Result<Self> {
        let blame = |error| world.fail(error);
        let lacking = world
            .members()
            .iter()
            .find(|member| member.device.is_none());
        let executor = match (world.config().device, lacking) {
            (Some(ordinal), None) => match Executor::new(world, ordinal).map_err(blame) {
                // Other ranks may have finished before that rank died, and will expect this one to shrink too.
                Err(lost @ Error::Lost { .. }) => Err(lost),
                made => Ok(Box::new(made?)),
            },
            (ordinal, _) => {
                ordinal
                    .map(Executor::check_ordinal)
                    .transpose()
                    .map_err(blame)?;
                let rank = lacking
                    .filter(|_| ordinal.is_some())
                    .map_or(world.rank(), |member| member.rank);
                Err(Error::Invalid(format!(
                    "the buffers are on a GPU, but rank {rank} joined without one; set `Config::device` to the \
                     ordinal of each rank's GPU"
                )))
            }
        };
        Ok(Self {
            executor,
            stream: None,
        })
    }

    /// For the communicator that started work runs on.
    pub fn of_twin() -> Self {
        let refusal = "started work cannot use device buffers; a call on them returns once it is enqueued anyway";
        Self {
            executor: Err(Error::Invalid(refusal.into())),
            stream: None,
        }
    }

    pub fn synchronize(&self, meanwhile: impl FnMut()) -> Result<()> {
        self.executor
            .as_ref()
            .map_or(Ok(()), |executor| executor.synchronize(meanwhile))
    }

    pub fn monitor(&self) -> GpuMonitor {
        GpuMonitor(
            self.executor
                .as_ref()
                .map_or(Weak::new(), |executor| Arc::downgrade(executor.watchdog())),
        )
    }

    /// Delivers what was enqueued, and frees everything. A forked child may touch none of it.
    pub fn close(&mut self, world: &World) {
        let executor = std::mem::replace(
            &mut self.executor,
            Err(Error::Aborted { rank: world.rank() }),
        );
        if world.is_inherited() {
            std::mem::forget((executor, self.stream.take()));
        }
    }

    fn executor(&mut self) -> Result<&mut Executor> {
        self.executor.as_deref_mut().map_err(|error| error.clone())
    }

    /// Chooses the stream for `buffers`, and adds it and them to `scope`.
    ///
    /// # Safety
    /// The buffers stay borrowed for as long as the scope lives, and are added only once.
    unsafe fn attend(
        &self,
        scope: &mut DeviceScope,
        named: Option<&Stream>,
        buffers: &Buffers,
    ) -> Result<()> {
        let executor = self.executor.as_ref().map_err(Error::clone)?;
        let owners = || {
            let outputs_first = buffers.sides().into_iter().rev().flatten();
            outputs_first.filter_map(|view| view.owner.as_ref())
        };
        // SAFETY: the caller's promise.
        let own = |owner: &Owner| unsafe { owner.stream() };
        let chosen = named.or(self.stream.as_ref()).cloned();
        let stream = chosen
            .or_else(|| owners().next().map(own))
            .unwrap_or(Stream::NULL);
        owners().try_for_each(|owner| executor.check_owner("buffer", &own(owner)))?;
        executor.check_owner("stream", &stream)?;
        scope.add(stream.clone());
        for owner in owners() {
            let _restore = KeepContext::new();
            // cudarc cannot follow a use on a stream that is not its own, so the buffer's stream joins in.
            let tracked = if stream.is_cudarc() {
                stream.clone()
            } else {
                own(owner)
            };
            // SAFETY: the caller's promise.
            scope.holds.extend(unsafe { owner.hold(&tracked) });
            scope.add(tracked);
        }
        Ok(())
    }

    /// Checks a group's device jobs, each beside its operation, and gets ready for them.
    ///
    /// # Safety
    /// The operations outlive the result.
    pub unsafe fn prepare<'g>(
        &'g mut self,
        jobs: &[Job],
        operations: &[Operation],
    ) -> Result<DeviceWork<'g>> {
        let on_device = || {
            jobs.iter()
                .zip(operations)
                .filter(|(job, _)| job.call.memory == Memory::Device)
        };
        let mut scope = DeviceScope::default();
        for (_, operation) in on_device() {
            // SAFETY: the caller's promise.
            unsafe { self.attend(&mut scope, operation.stream.as_ref(), &operation.buffers) }?;
        }
        let batch = match &scope.streams[..] {
            [] => None,
            streams => Some(Batch::new(
                self.executor()?,
                on_device().map(|(job, _)| job),
                streams,
            )?),
        };
        Ok(DeviceWork {
            batch,
            _scope: scope,
        })
    }

    /// The scope of a call that works on raw views of `buffers`, in several parts.
    ///
    /// # Safety
    /// The buffers stay borrowed for as long as the result lives.
    pub unsafe fn scope(&self, buffers: &[Buffers]) -> Result<DeviceScope> {
        let mut scope = DeviceScope::default();
        for buffers in buffers.iter().filter(|buffers| buffers.touch_a_device()) {
            // SAFETY: the caller's promise.
            unsafe { self.attend(&mut scope, None, buffers) }?;
        }
        Ok(scope)
    }

    /// Makes a scope's streams wait for each other and for earlier calls, and later calls for them. It
    /// comes before the first part of a call and after the last.
    pub fn line_up(&mut self, scope: &DeviceScope) -> Result<()> {
        if scope.streams.is_empty() {
            return Ok(());
        }
        cuda::submit(
            &mut [&mut Batch::new(self.executor()?, [], &scope.streams)?],
            |_| Ok(()),
        )
    }

    /// The address of `bytes` of device memory, always as many, for the parts of a call to work in.
    pub fn bucket(&mut self, bytes: usize) -> Result<usize> {
        self.executor()?.bucket(bytes)
    }

    /// Enqueues copies of `(from, to, bytes)`, as a part of the scope's call.
    ///
    /// # Safety
    /// Each is between two places in device memory that are valid for the call, and no other range
    /// overlaps the second.
    pub unsafe fn copy(
        &mut self,
        scope: &DeviceScope,
        copies: impl Iterator<Item = (usize, usize, usize)>,
    ) -> Result<()> {
        let piece = |(from, to, bytes)| Piece {
            from: from as u64,
            to: to as u64,
            bytes: bytes as u64,
        };
        let (stream, pieces) = (
            scope.streams.first().cloned().unwrap_or(Stream::NULL),
            Vec::from_iter(copies.map(piece)),
        );
        // SAFETY: the caller's promise.
        unsafe { self.executor()?.copy_pieces(&stream, &pieces) }
    }
}

/// The streams that a call uses, of which the first does the work, and its claims on cudarc's buffers.
#[derive(Default)]
pub(crate) struct DeviceScope {
    streams: SmallVec<[Stream; 2]>,
    holds: SmallVec<[Hold; 2]>,
}

impl DeviceScope {
    fn add(&mut self, stream: Stream) {
        if self
            .streams
            .iter()
            .all(|known| known.as_raw() != stream.as_raw())
        {
            self.streams.push(stream);
        }
    }

    /// Makes `operation` a part of the call.
    pub fn direct<'a>(&self, operation: Operation<'a>) -> Operation<'a> {
        Operation {
            stream: self.streams.first().cloned(),
            ..operation
        }
    }
}

/// One communicator's device jobs in a group, of which there may be none.
pub(crate) struct DeviceWork<'g> {
    batch: Option<Batch<'g>>,
    _scope: DeviceScope,
}

impl DeviceWork<'_> {
    /// Whether the jobs are being recorded in a graph.
    pub fn is_captured(&self) -> bool {
        self.batch.as_ref().is_some_and(Batch::is_captured)
    }

    /// Adds one of the device jobs that it was prepared for.
    ///
    /// # Safety
    /// The planner made the job, from buffers that stay valid until the stream has passed it.
    pub unsafe fn push(&mut self, job: Job) -> Result<()> {
        // SAFETY: the caller's promise; the planner checks lengths and overlap, and gives only proved plans.
        self.batch
            .as_mut()
            .map_or(Ok(()), |batch| unsafe { batch.push(job) })
    }

    /// Enqueues the work. During a long wait for a peer it calls `meanwhile` now and again.
    pub fn submit(all: &mut [&mut Self], mut meanwhile: impl FnMut()) -> Result<()> {
        Self::enqueue(all, |is_long| {
            is_long.then(&mut meanwhile);
            Ok(())
        })
    }

    fn enqueue(all: &mut [&mut Self], meanwhile: impl FnMut(bool) -> Result<()>) -> Result<()> {
        let batches = all.iter_mut().filter_map(|work| work.batch.as_mut());
        cuda::submit(&mut SmallVec::<[_; 1]>::from_iter(batches), meanwhile)
    }

    /// Enqueues the work, and runs `host`, the groups' other jobs. Should a peer hold the enqueuing up,
    /// `host` moves to a thread of its own, since that peer may be waiting for it.
    pub fn submit_beside(
        all: &mut [&mut Self],
        host: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        if all.iter().all(|work| work.batch.is_none()) {
            return host();
        }
        let mut host = Some(host);
        let outcome = std::thread::scope(|scope| {
            let mut thread = None;
            let enqueued = Self::enqueue(all, |_| {
                if let Some(host) = host.take() {
                    let spawned = std::thread::Builder::new().spawn_scoped(scope, host);
                    thread = Some(spawned.map_err(Error::system("start a thread"))?);
                }
                Ok(())
            });
            let ran = thread.map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            enqueued.and(ran.unwrap_or(Ok(())))
        });
        outcome.and(host.map_or(Ok(()), |host| host()))
    }
}

/// A [`Monitor`](super::Monitor)'s view of the GPU. It keeps none of the GPU's memory.
#[derive(Clone)]
pub(crate) struct GpuMonitor(Weak<Watchdog>);

impl GpuMonitor {
    pub fn check(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |watchdog| watchdog.check())
    }

    /// Gives healthy queued work a moment to finish.
    pub fn linger(&self) {
        self.0.upgrade().inspect(|watchdog| _ = watchdog.linger());
    }

    /// The same for a process that is about to exit. If work is still unfinished then, the communicator
    /// fails, so that peers do not take this rank for one that left with all its sends delivered.
    pub fn finish_before_exit(&self, world: &World) {
        if self.0.upgrade().is_some_and(|watchdog| !watchdog.linger()) {
            world.fail(Error::Lost {
                rank: world.rank(),
                cause: "it exited before its work on the GPU had finished".into(),
            });
        }
    }
}
