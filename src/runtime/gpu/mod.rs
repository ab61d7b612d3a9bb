//! A communicator's GPU: the choice of stream, and the executor.

mod work;

use std::sync::{Arc, OnceLock, Weak};

use super::buffers::Buffers;
use super::operation::Operation;
use crate::control::World;
use crate::cuda::{
    self, Batch, DeviceCopy, Executor, KeepContext, Owner, Startup, Stream, Unfinished, Watchdog,
};
use crate::plan::job::Job;
use crate::types::call::Memory;
use crate::types::error::{Error, Result};
pub(crate) use work::{DeviceScope, DeviceWork};

/// A communicator's GPU.
pub(crate) struct Gpu {
    /// Or the error that a call on device buffers gets. It is empty until someone has waited for `unfinished`.
    executor: OnceLock<Result<Box<Executor>>>,
    unfinished: Option<Unfinished>,
    monitor: GpuMonitor,
    /// The stream for calls that name none.
    pub stream: Option<Stream>,
}

impl Gpu {
    /// Sets the GPU up if every rank has one. If that fails, it fails for all of them.
    pub fn new(world: &Arc<World>) -> Result<Self> {
        let blame = |error| world.fail(error);
        let lacking = world
            .members()
            .iter()
            .find(|member| member.device.is_none());
        let startup = match (world.config().device, lacking) {
            (Some(ordinal), None) => match Startup::new(world, ordinal).map_err(blame) {
                // Other ranks may have finished before that rank died, and will expect this one to shrink too.
                Err(lost @ Error::Lost { .. }) => Err(lost),
                made => Ok(made?),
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
        Ok(Self::of(startup))
    }

    fn of(startup: Result<Startup>) -> Self {
        let monitor = GpuMonitor::default();
        let (executor, unfinished) = match startup {
            Ok(Startup::Done(executor)) => (Ok(monitor.attach(executor)).into(), None),
            Ok(Startup::Unfinished(unfinished)) => (OnceLock::new(), Some(unfinished)),
            Err(error) => (Err(error).into(), None),
        };
        Self {
            executor,
            unfinished,
            monitor,
            stream: None,
        }
    }

    /// For the communicator that started work runs on.
    pub fn of_twin() -> Self {
        let refusal = "started work cannot use device buffers; a call on them returns once it is enqueued anyway";
        Self::of(Err(Error::Invalid(refusal.into())))
    }

    pub fn synchronize(&self, while_waiting: impl FnMut()) -> Result<()> {
        match self.executor.get() {
            Some(Ok(executor)) => executor.synchronize(while_waiting),
            _ => Ok(()),
        }
    }

    pub fn link_name(&self, peer: usize) -> Option<&'static str> {
        self.executor().ok()?.link_name(peer)
    }

    pub fn monitor(&self) -> GpuMonitor {
        self.monitor.clone()
    }

    /// Delivers what was enqueued, and frees everything. A forked child may touch none of it.
    pub fn close(&mut self, world: &World) {
        // The peers need this rank to finish its part of the set-up.
        let _ = self.executor();
        let closed = Self::of(Err(Error::Aborted { rank: world.rank() }));
        let open = std::mem::replace(self, closed);
        if world.is_inherited() {
            std::mem::forget(open);
        }
    }

    /// Waits for the set-up, if the join has left it unfinished.
    fn executor(&self) -> Result<&Executor> {
        let finish = || {
            let unfinished = self
                .unfinished
                .as_ref()
                .expect("a GPU has an executor or a set-up");
            unfinished
                .wait()
                .map(|executor| self.monitor.attach(executor))
        };
        self.executor
            .get_or_init(finish)
            .as_deref()
            .map_err(Error::clone)
    }

    fn executor_mut(&mut self) -> Result<&mut Executor> {
        self.executor()?;
        let executor = self.executor.get_mut().expect("`executor` has set it");
        executor.as_deref_mut().map_err(|error| error.clone())
    }

    /// Chooses the stream for `buffers`, and adds it and them to `scope`.
    ///
    /// # Safety
    /// The buffers stay borrowed for as long as the scope lives, and are added only once.
    unsafe fn register(
        &self,
        scope: &mut DeviceScope,
        named: Option<&Stream>,
        buffers: &Buffers,
    ) -> Result<()> {
        let executor = self.executor()?;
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
            unsafe { self.register(&mut scope, operation.stream.as_ref(), &operation.buffers) }?;
        }
        let batch = match &scope.streams[..] {
            [] => None,
            streams => Some(Batch::new(
                self.executor_mut()?,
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
            unsafe { self.register(&mut scope, None, buffers) }?;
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
            &mut [&mut Batch::new(self.executor_mut()?, [], &scope.streams)?],
            |_| Ok(()),
        )
    }

    /// The address of `bytes` of device memory, always as many, for the parts of a call to work in.
    pub fn bucket(&mut self, bytes: usize) -> Result<usize> {
        self.executor_mut()?.bucket(bytes)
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
        let copy = |(from, to, bytes)| DeviceCopy {
            from: from as u64,
            to: to as u64,
            bytes: bytes as u64,
        };
        let stream = scope.streams.first().cloned().unwrap_or(Stream::NULL);
        let copies = Vec::from_iter(copies.map(copy));
        // SAFETY: the caller's promise.
        unsafe { self.executor_mut()?.copy_many(&stream, &copies) }
    }
}

/// A [`Monitor`](crate::Monitor)'s view of the GPU. It keeps none of the GPU's memory.
#[derive(Clone, Default)]
pub(crate) struct GpuMonitor(Arc<OnceLock<Weak<Watchdog>>>);

impl GpuMonitor {
    fn attach(&self, executor: Box<Executor>) -> Box<Executor> {
        let _ = self.0.set(Arc::downgrade(executor.watchdog()));
        executor
    }

    fn watchdog(&self) -> Option<Arc<Watchdog>> {
        self.0.get()?.upgrade()
    }

    pub fn check(&self) -> Result<()> {
        self.watchdog().map_or(Ok(()), |watchdog| watchdog.check())
    }

    /// Gives healthy queued work a moment to finish.
    pub fn linger(&self) {
        self.watchdog().inspect(|watchdog| _ = watchdog.linger());
    }

    /// The same for a process that is about to exit. If work is still unfinished then, the communicator
    /// fails, so that peers do not take this rank for one that left with all its sends delivered.
    pub fn finish_before_exit(&self, world: &World) {
        if self.watchdog().is_some_and(|watchdog| !watchdog.linger()) {
            world.fail(Error::Lost {
                rank: world.rank(),
                cause: "it exited before its work on the GPU had finished".into(),
            });
        }
    }
}
