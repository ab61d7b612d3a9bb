//! A communicator's GPU: the choice of stream, and the executor.

mod work;

use std::sync::{Arc, Weak};

use super::buffers::Buffers;
use super::operation::Operation;
use crate::control::World;
use crate::cuda::{self, Batch, Executor, KeepContext, Owner, Piece, Stream, Watchdog};
use crate::plan::job::Job;
use crate::types::call::Memory;
use crate::types::error::{Error, Result};
pub(crate) use work::{DeviceScope, DeviceWork};

/// A communicator's GPU.
pub(crate) struct Gpu {
    /// Or the error that a call on device buffers gets.
    executor: Result<Box<Executor>>,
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

    pub fn synchronize(&self, while_waiting: impl FnMut()) -> Result<()> {
        self.executor
            .as_ref()
            .map_or(Ok(()), |executor| executor.synchronize(while_waiting))
    }

    pub fn link_name(&self, peer: usize) -> Option<&'static str> {
        self.executor.as_ref().ok()?.link_name(peer)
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
    unsafe fn register(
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
            unsafe { self.register(&mut scope, operation.stream.as_ref(), &operation.buffers) }?;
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
        let stream = scope.streams.first().cloned().unwrap_or(Stream::NULL);
        let pieces = Vec::from_iter(copies.map(piece));
        // SAFETY: the caller's promise.
        unsafe { self.executor()?.copy_pieces(&stream, &pieces) }
    }
}

/// A [`Monitor`](crate::Monitor)'s view of the GPU. It keeps none of the GPU's memory.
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
