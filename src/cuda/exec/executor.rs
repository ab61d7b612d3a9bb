//! What one rank keeps for its GPU from call to call.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::direct::{DirectAccess, SharedRank};
use super::launch::Launcher;
use super::steps::Steps;
use super::task::{Task, ordering_queue_count, ordering_queue_index};
use crate::control::World;
use crate::cuda::control_block::ControlBlock;
use crate::cuda::driver::api::OutsideCapture;
use crate::cuda::driver::device::{Device, Event, handle_of};
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::utilities::{DeviceCopy, Utilities};
use crate::cuda::resources::{GrowingBuffer, Resources};
use crate::cuda::transport::connect::{Opened, Waiting, connect};
use crate::cuda::transport::link::Path;
use crate::cuda::transport::proxy;
use crate::cuda::watchdog::Watchdog;
use crate::os::Waker;
use crate::plan::Plan;
use crate::plan::job::{Job, OrderingQueue};
use crate::transport::backoff::Backoff;
use crate::types::element::{ElementType, Operator};
use crate::types::error::{Error, Result};

/// A plan and its steps for the kernel. The cache keeps the plan alive, because the plan's address is in the key.
type CachedSteps = (Arc<Plan>, Arc<Steps>);

/// The events that keep a communicator's calls in order, whatever their streams.
pub(super) struct Events {
    /// [`ControlBlock::last`].
    pub last: Arc<Event>,
    /// Makes the stream that does a group's work wait for the group's other streams.
    pub joining: Event,
    /// The latest capture, and the end of the latest call within it.
    pub capture: Option<u64>,
    pub last_captured: Event,
    /// Recorded after the latest round whose gates the calling thread must write.
    pub round: Event,
}

pub(crate) struct Executor {
    pub(super) watchdog: Arc<Watchdog>,
    pub(super) launcher: Launcher,
    pub(super) waiting: Waiting,
    pub(super) events: Events,
    /// `None` unless all ranks are in this process and may use each other's buffers.
    pub(super) direct: Option<DirectAccess>,
    /// Holds the inputs of sends that their own group overwrites.
    pub(super) saved_inputs: GrowingBuffer,
    bucket: GrowingBuffer,
    /// By the plan's address and the operator.
    steps: HashMap<(usize, Option<Operator>), CachedSteps>,
    /// For each ordering queue, how many sends or receives have been enqueued.
    numbers: Box<[u64]>,
    proxies: Vec<JoinHandle<()>>,
    watchdog_thread: Option<JoinHandle<()>>,
    pub(super) device: Arc<Device>,
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.into())
        .spawn(body)
        .map_err(Error::system("start a thread"))
}

impl Executor {
    /// Checks that there is such a GPU.
    pub fn check_ordinal(ordinal: usize) -> Result<()> {
        handle_of(ordinal).map(drop)
    }

    /// Every rank of the world must call it. It runs work on the GPU, and waits for that.
    pub(super) fn new(world: &Arc<World>, device: Arc<Device>, opened: Opened) -> Result<Self> {
        let utilities = Utilities::load(&device)?;
        let control = ControlBlock::new(&device)?;
        let shared = SharedRank::new(world, &device, &control)?;
        let connected = connect(world, opened, &device, &utilities, Arc::new(shared))?;
        // Behind event gates, no work is enqueued that still waits for a call.
        control.set_enqueues_waits(
            connected
                .links
                .iter()
                .any(|(_, link)| link.event_gates.is_none()),
        );
        let resources = Arc::new(Resources::new(
            &device,
            control,
            connected.links,
            connected.pool,
        )?);
        let mut launcher = Launcher::new(Arc::clone(&resources), utilities)?;
        if world.size() > 1 {
            launcher.preload()?;
        }

        let shares = proxy::deal(connected.sockets, world);
        let proxy_wakers = shares
            .iter()
            .map(|_| world.new_waker())
            .collect::<Result<Vec<Arc<Waker>>>>()?;
        let partners = connected
            .shared
            .iter()
            .map(|rank| Arc::clone(&rank.control))
            .collect();
        let watchdog = Arc::new(Watchdog::new(
            world,
            &resources,
            partners,
            proxy_wakers.clone(),
        )?);
        let mut executor = Self {
            launcher,
            waiting: connected.waiting,
            events: Events {
                last: Arc::clone(&resources.control.last),
                joining: Event::new(&device)?,
                capture: None,
                last_captured: Event::new(&device)?,
                round: Event::new(&device)?,
            },
            direct: DirectAccess::new(world.rank(), connected.shared),
            saved_inputs: GrowingBuffer::default(),
            bucket: GrowingBuffer::default(),
            steps: HashMap::new(),
            numbers: vec![0; ordering_queue_count(world.size())].into(),
            proxies: Vec::new(),
            watchdog_thread: None,
            watchdog: Arc::clone(&watchdog),
            device,
        };
        for (sockets, waker) in shares.into_iter().zip(proxy_wakers) {
            let world = Arc::clone(world);
            let resources = Arc::clone(&resources);
            let serve = move || {
                proxy::serve(
                    &world,
                    &resources.links,
                    &resources.control,
                    sockets,
                    &waker,
                )
            };
            executor.proxies.push(spawn("ringfold-proxy", serve)?);
        }
        if world.size() > 1 {
            executor.watchdog_thread = Some(spawn("ringfold-watchdog", move || watchdog.run())?);
        }
        Ok(executor)
    }

    pub fn watchdog(&self) -> &Arc<Watchdog> {
        &self.watchdog
    }

    /// One word for what carries buffers to and from `peer`. See `Communicator::device_link`.
    pub fn link_name(&self, peer: usize) -> Option<&'static str> {
        Some(
            match self
                .launcher
                .resources
                .links
                .by_peer
                .get(peer)?
                .as_ref()?
                .path
            {
                Path::PeerMemory { .. } if self.direct.is_some() => "direct",
                Path::PeerMemory { .. } => "p2p",
                Path::Pinned { .. } => "pinned",
                Path::Proxy(_) => "tcp",
            },
        )
    }

    /// Waits for all that has been enqueued, and says whether its results are good. During a long wait
    /// it calls `while_waiting` periodically. The driver's own wait would keep a core busy.
    pub fn synchronize(&self, mut while_waiting: impl FnMut()) -> Result<()> {
        let mut backoff = Backoff::polling();
        while !self
            .events
            .last
            .is_reached()
            .map_err(|error| self.fail(error))?
        {
            if backoff.pause() {
                while_waiting();
            }
        }
        self.watchdog.check()
    }

    /// Fails the world because of an error on this rank.
    pub(super) fn fail(&self, error: Error) -> Error {
        self.watchdog.world.fail(error)
    }

    /// Refuses a stream or a buffer of cudarc's that belongs to another GPU.
    pub fn check_owner(&self, what: &str, stream: &Stream) -> Result<()> {
        match stream.cudarc.as_ref().map(|stream| stream.context()) {
            Some(context) if !self.device.has_context(context.cu_ctx()) => {
                Err(Error::Invalid(format!(
                    "the {what} belongs to a context on device {}, but the communicator uses the primary context of device {}",
                    context.ordinal(),
                    self.device.ordinal
                )))
            }
            _ => Ok(()),
        }
    }

    /// Checks a job, and makes the scratch memory that it needs.
    pub(super) fn reserve_for(&mut self, job: &Job) -> Result<()> {
        let format = job.call.format;
        job.check_fits(self.launcher.resources.links.geometry.slot_bytes())?;
        let task = self.task(job.clone());
        let addresses = task
            .steps
            .chunks
            .iter()
            .map(|&chunk| task.chunk(chunk))
            .fold(0, |all, it| all | it.input | it.output);
        if format.kind() != ElementType::Opaque && !addresses.is_multiple_of(format.size()) {
            return Err(Error::Invalid(format!(
                "{}: a device buffer of {format} must start at a multiple of {} bytes",
                job.call.collective,
                format.size()
            )));
        }
        self.launcher.reserve_scratch(task.scratch_bytes())
    }

    pub(super) fn task(&mut self, job: Job) -> Task {
        let key = (Arc::as_ptr(&job.plan) as usize, job.call.operator);
        let (_, steps) = self
            .steps
            .entry(key)
            .or_insert_with(|| (Arc::clone(&job.plan), Arc::new(Steps::of(&job))));
        Task::new(
            job,
            Arc::clone(steps),
            &self.launcher.resources.links,
            self.device.multiprocessors,
        )
    }

    /// The number of a job that is being enqueued. The world numbers only collectives.
    pub(super) fn number(&mut self, job: &Job) -> u64 {
        if job.ordering_queue == OrderingQueue::Collective {
            return job.number.sequence;
        }
        let next = &mut self.numbers[ordering_queue_index(job.ordering_queue)];
        std::mem::replace(next, *next + 1)
    }

    /// Makes sure that enqueued work runs. Some drivers submit work to the GPU only when the stream is queried, and a
    /// peer may be waiting for that work.
    pub(super) fn flush(&self, stream: &Stream) -> Result<()> {
        if self.waiting.holds_work_back {
            let _unseen = OutsideCapture::new();
            stream.is_idle()?;
        }
        self.watchdog.wake_proxies();
        Ok(())
    }

    /// The address of memory to pack small tensors in.
    pub fn bucket(&mut self, bytes: usize) -> Result<usize> {
        let address = self.bucket.reserve(&self.launcher.resources, bytes);
        address
            .map(|address| address as usize)
            .map_err(|error| self.fail(error))
    }

    /// Enqueues many copies between device buffers.
    ///
    /// # Safety
    /// When the stream gets there, the addresses of each copy are valid, and no target overlaps another range.
    pub unsafe fn copy_many(&self, stream: &Stream, copies: &[DeviceCopy]) -> Result<()> {
        // SAFETY: the caller's promise.
        let copy = || unsafe { self.launcher.utilities.copy_many(stream, copies) };
        self.device.within(copy).map_err(|error| self.fail(error))
    }
}

impl Drop for Executor {
    /// Waits until the enqueued work has run and its messages are delivered. After a failure or a timeout, the
    /// watchdog ends that work's waits.
    fn drop(&mut self) {
        let world = &self.watchdog.world;
        if std::thread::panicking() {
            world.fail(Error::Lost {
                rank: world.rank(),
                cause: "it panicked".into(),
            });
        }
        let _ = self.synchronize(|| {});
        self.watchdog.await_delivery(world.config().timeout);
        let has_graphs = self.watchdog.close();
        // While a graph exists, the watchdog stays to end the waits of its replays.
        let watchdog_thread = self.watchdog_thread.take().filter(|_| !has_graphs);
        for thread in self.proxies.drain(..).chain(watchdog_thread) {
            let _ = thread.join();
        }
    }
}
