//! All that one rank of a communicator keeps from call to call.

use std::sync::Arc;

use super::call_cache::CallCache;
use super::gpu::Gpu;
use super::messages::Engine;
use super::planner::Planner;
use super::worker::{self, Runner, Work, Worker};
use crate::control::World;
use crate::host::{self, TileSizes};
use crate::log::warn;
use crate::types::error::{Error, Result};

/// The public type that holds a runtime, which is `Communicator`.
///
/// Started work needs a communicator while the caller keeps its own. So it gets a second one, whose runtime is a
/// *twin* of the caller's: the same rank and message engine, with a host executor of its own.
pub(crate) trait Wrapper: worker::Twin + Sized {
    fn around(runtime: Runtime<Self>) -> Self;
}

pub(crate) struct Runtime<T: Wrapper> {
    pub(super) call_cache: CallCache,
    pub planner: Planner,
    pub host: host::Executor,
    pub gpu: Gpu,
    pub world: Arc<World>,
    pub engine: Arc<Engine>,
    /// Made when work is first started.
    pub(super) worker: Option<Worker<T>>,
    /// Dropping a twin does not leave the communicator.
    is_twin: bool,
    has_left: bool,
    /// Where small host tensors of a list are packed. It is allocated when first needed.
    pub bucket: Vec<u128>,
}

impl<T: Wrapper> Runtime<T> {
    pub fn new(world: World) -> Result<Self> {
        let planner = Planner::new(&world);
        let world = Arc::new(world);
        let gpu = Gpu::new(&world).map_err(Error::while_joining)?;
        let host = host::Executor::new(Arc::clone(&world), planner.topology());
        let engine = Engine::new(world, TileSizes::of(planner.topology()).slot_bytes);
        Ok(Self::from_parts(planner, host, gpu, Arc::new(engine)))
    }

    fn twin(&self) -> Result<Self> {
        let planner = Planner::new(&self.world);
        let engine = Arc::clone(&self.engine);
        let mut twin = Self::from_parts(planner, self.host.sibling()?, Gpu::of_twin(), engine);
        twin.is_twin = true;
        Ok(twin)
    }

    fn from_parts(
        planner: Planner,
        mut host: host::Executor,
        gpu: Gpu,
        engine: Arc<Engine>,
    ) -> Self {
        let asked = Arc::clone(&engine);
        host.interrupt = Some(Box::new(move || {
            asked.serve_senders();
            asked.is_interrupted()
        }));
        Self {
            call_cache: CallCache::new(),
            planner,
            world: Arc::clone(host.world()),
            host,
            gpu,
            engine,
            worker: None,
            is_twin: false,
            has_left: false,
            bucket: Vec::new(),
        }
    }

    /// Queues work for the twin. The first time, it makes the twin and the worker.
    pub fn queue_work(&mut self, work: Work<T>) -> Result<Arc<dyn Runner>> {
        self.world.check_process()?;
        if self.is_twin {
            return Err(worker::nested());
        }
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => Worker::new(T::around(self.twin()?))?,
        };
        let worker = self.worker.insert(worker);
        worker.start(&mut self.host, work)?;
        Ok(worker.runner())
    }

    pub fn runner(&self) -> Option<Arc<dyn Runner>> {
        self.worker.as_ref().map(Worker::runner)
    }

    /// Waits for started collectives, so that a blocking one comes after them.
    #[inline(always)]
    pub fn finish_collectives(&mut self) -> Result<()> {
        match &mut self.worker {
            Some(worker) if worker.has_links() => worker.finish(&mut self.host),
            _ => Ok(()),
        }
    }

    /// Waits for all started work and for the GPU.
    pub fn synchronize(&mut self) -> Result<()> {
        self.world.check_process()?;
        self.finish_collectives()?;
        self.engine.finish_all()?;
        self.gpu.synchronize(|| self.host.check_interrupt())?;
        self.world.check()
    }

    /// Has blocked callers ask `is_wanted` whether to abort. The worker thread is no caller, so it does not ask.
    pub fn interrupt_when(&self, mut is_wanted: impl FnMut() -> bool + Send + 'static) {
        let is_worker = || std::thread::current().name() == Some(worker::THREAD_NAME);
        self.engine
            .set_interrupt(Box::new(move || !is_worker() && is_wanted()));
    }

    /// Finishes started work and leaves the communicator. Returns an error if a message from or to this rank is
    /// known never to be received.
    pub fn leave(&mut self) -> Result<()> {
        // The communicator that a twin stands for may still have work on its GPU to deliver.
        if self.is_twin || std::mem::replace(&mut self.has_left, true) {
            return Ok(());
        }
        if std::thread::panicking() {
            self.world.leave();
        }
        match self.worker.take() {
            // A forked child has the handle, but no thread behind it.
            worker if self.world.is_inherited() => std::mem::forget(worker),
            worker => worker.into_iter().for_each(Worker::stop),
        }
        let engine = &self.engine;
        engine.cancel_receives();
        _ = engine.finish_all();
        engine.stop();
        self.gpu.close(&self.world);
        let outcome = engine.leave();
        engine.disconnect();
        outcome
    }
}

impl<T: Wrapper> Drop for Runtime<T> {
    fn drop(&mut self) {
        if let Err(error) = self.leave() {
            warn(&error.to_string());
        }
    }
}
