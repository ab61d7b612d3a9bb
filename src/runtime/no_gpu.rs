//! What replaces the module `gpu/` in a build without the feature `cuda`.

use std::marker::PhantomData;
use std::sync::Arc;

use super::buffers::Buffers;
use super::operation::Operation;
use crate::control::World;
use crate::plan::job::Job;
use crate::types::call::Memory;
use crate::types::cause::CudaErrorKind;
use crate::types::error::{Error, Result};

fn unsupported() -> Error {
    Error::cuda(
        CudaErrorKind::NoGpu,
        None,
        "this build of Ringfold cannot use a GPU; turn on its feature `cuda`",
    )
}

pub(crate) struct Gpu;

impl Gpu {
    pub fn new(world: &Arc<World>) -> Result<Self> {
        if world.config().device.is_some() {
            Err(world.fail(unsupported()))
        } else {
            Ok(Self)
        }
    }

    pub fn of_twin() -> Self {
        Self
    }

    pub fn synchronize(&self, _while_waiting: impl FnMut()) -> Result<()> {
        Ok(())
    }

    pub fn monitor(&self) -> GpuMonitor {
        GpuMonitor
    }

    pub fn close(&mut self, _world: &World) {}

    /// # Safety
    /// It asks nothing.
    pub unsafe fn prepare<'g>(
        &'g mut self,
        jobs: &[Job],
        _: &[Operation],
    ) -> Result<DeviceWork<'g>> {
        if jobs.iter().any(|job| job.call.memory == Memory::Device) {
            return Err(unsupported());
        }
        Ok(DeviceWork(PhantomData))
    }

    /// # Safety
    /// It asks nothing.
    pub unsafe fn scope(&self, buffers: &[Buffers]) -> Result<DeviceScope> {
        if buffers.iter().any(Buffers::touch_a_device) {
            Err(unsupported())
        } else {
            Ok(DeviceScope)
        }
    }

    pub fn line_up(&mut self, _scope: &DeviceScope) -> Result<()> {
        Ok(())
    }

    pub fn bucket(&mut self, _bytes: usize) -> Result<usize> {
        Err(unsupported())
    }

    /// # Safety
    /// It asks nothing.
    pub unsafe fn copy(&mut self, _scope: &DeviceScope, _copies: impl Iterator) -> Result<()> {
        Err(unsupported())
    }
}

pub(crate) struct DeviceScope;

impl DeviceScope {
    pub fn include<'a>(&self, operation: Operation<'a>) -> Operation<'a> {
        operation
    }
}

pub(crate) struct DeviceWork<'g>(PhantomData<&'g ()>);

impl DeviceWork<'_> {
    pub fn is_captured(&self) -> bool {
        false
    }

    /// # Safety
    /// It asks nothing.
    pub unsafe fn push(&mut self, _job: Job) -> Result<()> {
        Err(unsupported())
    }

    pub fn submit(_all: &mut [&mut Self], _while_waiting: impl FnMut()) -> Result<()> {
        Ok(())
    }

    pub fn submit_beside(_all: &mut [&mut Self], host: impl FnOnce() -> Result<()>) -> Result<()> {
        host()
    }
}

#[derive(Clone)]
pub(crate) struct GpuMonitor;

impl GpuMonitor {
    pub fn check(&self) -> Result<()> {
        Ok(())
    }

    pub fn linger(&self) {}

    pub fn finish_before_exit(&self, _world: &World) {}
}
