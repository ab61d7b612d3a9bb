//! What one rank keeps on its GPU from call to call.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::thread::JoinHandle;

use super::direct_access::{DirectAccess, DirectCall};
use super::fused_plan::FusedPlan;
use super::launch::{Launcher, Piece};
use super::pass::spare_tiles;
use crate::control::World;
use crate::cuda::driver::api::{OutsideCapture, call};
use crate::cuda::driver::device::{Device, Event, Function};
use crate::cuda::driver::memory::DeviceMemory;
use crate::cuda::driver::stream::Stream;
use crate::cuda::jit::programs::Program;
use crate::cuda::transport::connect::{Connected, connect};
use crate::cuda::transport::queue::{CHANNELS, Slot};
use crate::cuda::transport::signal::Signals;
use crate::cuda::watchdog::{Watchdog, wait_until};
use crate::os::Waker;
use crate::plan::QUEUE_DEPTH;
use crate::plan::job::{Job, OrderingQueue, Tiling};
use crate::transport::backoff::Backoff;
use crate::types::call::{Algorithm, Collective};
use crate::types::element::ElementType;
use crate::types::error::{Error, Result};

pub(crate) struct Executor {
    pub(crate) watchdog: Arc<Watchdog>,
    pub(crate) launcher: Launcher,
    pub(crate) signals: Signals,
    pub(crate) slot_bytes: usize,
    pub(crate) has_stream_waits: bool,
    /// Whether all ranks are in this process.
    pub(crate) is_one_process: bool,
    /// Whether two of this process's ranks use one GPU, and so perhaps one hardware queue.
    pub(crate) shares_a_context: bool,
    /// Carries order from stream to stream, where [`Watchdog::last`] cannot.
    pub(crate) ordering_event: Event,
    /// The capture of the latest captured call, and the end of that call within it.
    pub(crate) captured: (Option<u64>, Event),
    pub(crate) proxy: Option<Arc<Waker>>,
    /// For each peer, direction and channel.
    queues: Box<[[[Queue; CHANNELS]; 2]]>,
    /// For each ordering queue, how many sends or receives have been enqueued.
    numbers: Box<[u64]>,
    /// For each ordering queue, how many captured calls have run.
    replays: DeviceMemory,
    /// The last is in use. Graphs and queued work may still refer to the smaller ones before it.
    scratch: Vec<(usize, DeviceMemory)>,
    bucket: Option<DeviceMemory>,
    folds: HashMap<Program, Function>,
    tables: BTreeMap<OrderingQueue, Arc<DirectAccess>>,
    send_route: Arc<FusedPlan>,
    /// By collective, algorithm and root.
    routes: HashMap<(Collective, Algorithm, u16), Option<Arc<FusedPlan>>>,
    threads: Vec<(Arc<Waker>, JoinHandle<()>)>,
    pub(crate) jobs: u64,
    /// Whether steps that write flags have been enqueued since the last [`flush_stream`](Self::flush_stream).
    pub(crate) has_promised: bool,
    pub(crate) device: Arc<Device>,
}

/// This rank's end of a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Queue {
    /// The job that used it last, and the slot that this job would use next.
    pub job: u64,
    pub next: u8,
    /// For each slot, the ticket of the last enqueued step that used it.
    pub tickets: [u64; QUEUE_DEPTH],
}

impl Executor {
    /// Checks that there is such a GPU.
    pub fn check_ordinal(ordinal: usize) -> Result<()> {
        crate::cuda::driver::device::handle_of(ordinal).map(drop)
    }

    /// Every rank of the world must call it, each with a device.
    pub fn new(world: &Arc<World>, ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let (launcher, ordering_queues) = (Launcher::new(&device)?, 1 + 2 * world.size());
        let replays = DeviceMemory::new(&device, 4 * ordering_queues)?;
        let Connected {
            links,
            pool,
            board,
            lenders,
            tables,
            sockets,
            slot_bytes,
            has_stream_waits,
        } = connect(world, &device)?;
        let watchdog = Arc::new(Watchdog::new(
            Arc::clone(world),
            &device,
            links,
            pool,
            board,
            lenders,
        )?);
        device.within(|| {
            Stream::temporary(|stream| {
                // SAFETY: the counters were just allocated, and live until `last` has been reached.
                unsafe {
                    call!(cuMemsetD32Async(
                        replays.address,
                        0,
                        ordering_queues,
                        stream.raw()
                    ))
                }?;
                watchdog.last.record(stream, 0)
            })
        })?;

        let ours = world.members()[world.rank()].process;
        let siblings = Vec::from_iter(
            world
                .members()
                .iter()
                .filter(|member| member.process == ours),
        );
        let mut executor = Self {
            launcher,
            signals: Signals::default(),
            slot_bytes,
            has_stream_waits,
            is_one_process: siblings.len() == world.size(),
            shares_a_context: HashSet::<_>::from_iter(siblings.iter().map(|member| member.device))
                .len()
                < siblings.len(),
            ordering_event: Event::new(&device)?,
            captured: (None, Event::new(&device)?),
            proxy: None,
            queues: vec![Default::default(); world.size()].into(),
            numbers: vec![0; ordering_queues].into(),
            replays,
            scratch: Vec::new(),
            bucket: None,
            folds: HashMap::new(),
            tables,
            send_route: Arc::new(FusedPlan::send()),
            routes: HashMap::new(),
            threads: Vec::new(),
            jobs: 0,
            has_promised: false,
            watchdog,
            device,
        };
        if world.size() > 1 {
            executor.spawn("ringfold-watchdog", Watchdog::guard)?;
        }
        if !sockets.is_empty() {
            let serve = |watchdog: &Watchdog, waker: &Waker| {
                crate::cuda::transport::proxy::serve(watchdog, sockets, waker)
            };
            executor.proxy = Some(executor.spawn("ringfold-proxy", serve)?);
        }
        Ok(executor)
    }

    /// Starts a thread, and returns the waker that wakes it.
    fn spawn(
        &mut self,
        name: &str,
        body: impl FnOnce(&Watchdog, &Waker) + Send + 'static,
    ) -> Result<Arc<Waker>> {
        let (watchdog, waker) = (Arc::clone(&self.watchdog), self.watchdog.world.new_waker()?);
        let theirs = Arc::clone(&waker);
        let thread = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || body(&watchdog, &theirs));
        self.threads.push((
            Arc::clone(&waker),
            thread.map_err(Error::system("start a thread"))?,
        ));
        Ok(waker)
    }

    pub fn watchdog(&self) -> &Arc<Watchdog> {
        &self.watchdog
    }

    /// Waits for all that has been enqueued, and says whether its results are good. During a long wait
    /// it calls `meanwhile` now and again. The driver's own wait would keep a core busy.
    pub fn synchronize(&self, mut meanwhile: impl FnMut()) -> Result<()> {
        let mut wait = Backoff::polling();
        while !self
            .watchdog
            .last
            .is_reached()
            .map_err(|error| self.fail(error))?
        {
            if wait.pause() {
                meanwhile();
            }
        }
        self.watchdog.check()
    }

    /// Ends the world because of an error on this rank.
    pub(crate) fn fail(&self, error: Error) -> Error {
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

    /// Checks a job, and makes whatever it needs that is not there yet. That may wait for the GPU, so it
    /// comes before any of a group's steps are enqueued. Returns the job's reduction, or else the copy.
    pub(crate) fn provide(&mut self, job: &Job) -> Result<Function> {
        let format = job.call.format;
        if format.kind() != ElementType::Opaque
            && !(job.input | job.output).is_multiple_of(format.size())
        {
            return Err(Error::Invalid(format!(
                "{}: a device buffer of {format} must start at a multiple of {} bytes",
                job.call.collective,
                format.size()
            )));
        }
        let operands = job
            .plan
            .steps()
            .iter()
            .map(|step| step.sources.len())
            .max()
            .unwrap_or(0);
        // At the table, any rank may have to reduce the inputs of all.
        let tiles = job.plan.scratch_tiles()
            + match self
                .tables
                .get(&job.ordering_queue)
                .filter(|_| job.reduction.is_some())
            {
                Some(table) => spare_tiles(self.watchdog.world.size()) + table.staging_tiles(),
                None => spare_tiles(operands),
            };
        if tiles > self.scratch.last().map_or(0, |scratch| scratch.0) {
            let tiles = tiles.next_power_of_two();
            self.scratch.push((
                tiles,
                DeviceMemory::new(&self.device, tiles * self.slot_bytes)?,
            ));
        }
        let Some(reduction) = &job.reduction else {
            return Ok(self.launcher.copy);
        };
        let program = Program::fold(format, reduction)?;
        if let Some(&function) = self.folds.get(&program) {
            return Ok(function);
        }
        let function = self.device.function(&program, c"fold")?;
        self.folds.insert(program, function);
        Ok(function)
    }

    /// This rank's visit to the job's table, if it has one to make.
    pub(crate) fn visit(&mut self, job: &Job, tiling: Tiling) -> Option<DirectCall> {
        let (table, call) = (self.tables.get(&job.ordering_queue)?, &job.call);
        let route = match job.ordering_queue {
            // A send that its queue holds need not wait for its receive.
            OrderingQueue::Send(_) if tiling.tiles <= QUEUE_DEPTH => return None,
            OrderingQueue::Collective if job.plan.steps().is_empty() || !FusedPlan::suits(call) => {
                return None;
            }
            OrderingQueue::Collective => {
                let route = self
                    .routes
                    .entry((call.collective, call.algorithm, call.root));
                route
                    .or_insert_with(|| FusedPlan::new(call, &table.gpus()).map(Arc::new))
                    .clone()?
            }
            _ => Arc::clone(&self.send_route),
        };
        Some(DirectCall::new(Arc::clone(table), route))
    }

    /// Enqueues the writes that the last step has left for the next one's batch.
    pub(crate) fn flush(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the executor keeps its links and its board until its work is done.
        unsafe { self.signals.enqueue(stream) }
    }

    /// Makes sure that enqueued steps run. A driver may hold work back until it is asked about it, and it
    /// cannot see that a peer waits for their flags.
    pub(crate) fn flush_stream(&mut self, stream: &Stream) -> Result<()> {
        if std::mem::take(&mut self.has_promised) {
            let _unseen = OutsideCapture::new();
            stream.is_idle()?;
        }
        Ok(())
    }

    pub(crate) fn scratch(&self, tile: usize) -> u64 {
        self.scratch.last().map_or(0, |scratch| scratch.1.address) + (tile * self.slot_bytes) as u64
    }

    pub(crate) fn queue(&mut self, slot: Slot) -> &mut Queue {
        &mut self.queues[usize::from(slot.peer)][slot.direction as usize][usize::from(slot.channel)]
    }

    /// The number of a job that is being enqueued, as the host counts.
    pub(crate) fn number(&mut self, job: &Job) -> u64 {
        let index = ordering_queue_index(job.ordering_queue);
        if index == 0 {
            return job.sequence;
        }
        self.numbers[index] += 1;
        self.numbers[index] - 1
    }

    /// The address of an ordering queue's count of replays.
    pub(crate) fn replays(&self, ordering_queue: OrderingQueue) -> u64 {
        self.replays.address + 4 * ordering_queue_index(ordering_queue) as u64
    }

    /// The address of memory to pack small tensors in. It keeps the size that it is first asked for.
    pub fn bucket(&mut self, bytes: usize) -> Result<usize> {
        let bucket = self
            .bucket
            .take()
            .map_or_else(|| DeviceMemory::new(&self.device, bytes), Ok);
        let bucket = bucket.map_err(|error| self.fail(error))?;
        Ok(self.bucket.insert(bucket).address as usize)
    }

    /// Enqueues many copies between device buffers, with one launch for every 128.
    ///
    /// # Safety
    /// When the stream gets there, each piece can be read and written, and no target overlaps another range.
    pub unsafe fn copy_pieces(&self, stream: &Stream, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device
            .within(|| unsafe { self.launcher.copy_pieces(stream, pieces) })
            .map_err(|error| self.fail(error))
    }
}

fn ordering_queue_index(ordering_queue: OrderingQueue) -> usize {
    match ordering_queue {
        OrderingQueue::Collective | OrderingQueue::Local => 0,
        OrderingQueue::Send(peer) => 1 + 2 * peer,
        OrderingQueue::Receive(peer) => 2 + 2 * peer,
    }
}

impl Drop for Executor {
    /// Delivers what was enqueued. The watchdog ends any wait for a peer's flags.
    fn drop(&mut self) {
        let (watchdog, world) = (&self.watchdog, &self.watchdog.world);
        if std::thread::panicking() {
            world.fail(Error::Lost {
                rank: world.rank(),
                cause: "it panicked".into(),
            });
        }
        let _ = self.synchronize(|| {});
        let is_sent =
            || watchdog.unsent().is_none_or(|peer| world.has_left(peer)) || world.check().is_err();
        wait_until(world.config().timeout, is_sent);
        watchdog.closing.store(true, Release);
        for (waker, thread) in self.threads.drain(..) {
            waker.ring();
            let _ = thread.join();
        }
    }
}
