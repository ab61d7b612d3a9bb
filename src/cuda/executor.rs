//! What one rank keeps on its GPU from call to call.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::thread::JoinHandle;

use super::connect::{Connected, connect};
use super::device::{Device, Event, Function};
use super::driver::{OutsideCapture, call};
use super::kernels::Program;
use super::launch::{Launcher, Piece};
use super::link::{LANES, Slot};
use super::memory::DeviceMemory;
use super::pace::Pace;
use super::pass::spare_tiles;
use super::route::Route;
use super::signal::Signals;
use super::stream::Stream;
use super::table::{Table, Visit};
use super::watch::{Watch, wait_until};
use crate::call::{Algorithm, Collective};
use crate::element::ElementType;
use crate::error::{Error, Result};
use crate::job::{Job, Strand, Tiling};
use crate::os::Alarm;
use crate::plan::{NOTHING, QUEUE_DEPTH};
use crate::world::World;

pub(crate) struct Executor {
    pub(super) watch: Arc<Watch>,
    pub(super) launcher: Launcher,
    pub(super) signals: Signals,
    pub(super) slot_bytes: usize,
    pub(super) has_stream_waits: bool,
    /// Whether all ranks are in this process.
    pub(super) is_one_process: bool,
    /// Whether two of this process's ranks use one GPU, and so perhaps one hardware queue.
    pub(super) shares_a_context: bool,
    /// Carries order from stream to stream, where [`Watch::last`] cannot.
    pub(super) baton: Event,
    /// The capture of the latest captured call, and the end of that call within it.
    pub(super) captured: (Option<u64>, Event),
    pub(super) relay: Option<Arc<Alarm>>,
    /// For each peer, direction and lane.
    queues: Box<[[[Queue; LANES]; 2]]>,
    /// For each strand, how many sends or receives have been enqueued.
    numbers: Box<[u64]>,
    /// For each strand, how many captured calls have run.
    replays: DeviceMemory,
    /// The last is in use. Graphs and queued work may still refer to the smaller ones before it.
    scratch: Vec<(usize, DeviceMemory)>,
    bucket: Option<DeviceMemory>,
    folds: HashMap<Program, Function>,
    tables: BTreeMap<Strand, Arc<Table>>,
    send_route: Arc<Route>,
    /// By collective, algorithm and root.
    routes: HashMap<(Collective, Algorithm, u16), Option<Arc<Route>>>,
    threads: Vec<(Arc<Alarm>, JoinHandle<()>)>,
    pub(super) jobs: u64,
    /// Whether steps that write flags have been enqueued since the last [`prod`](Self::prod).
    pub(super) has_promised: bool,
    pub(super) device: Arc<Device>,
}

/// This rank's end of a queue.
#[derive(Clone, Copy, Default)]
pub(super) struct Queue {
    /// The job that used it last, and the slot that this job would use next.
    pub job: u64,
    pub next: u8,
    /// For each slot, the ticket of the last enqueued step that used it.
    pub tickets: [u64; QUEUE_DEPTH],
}

impl Executor {
    /// Checks that there is such a GPU.
    pub fn check_ordinal(ordinal: usize) -> Result<()> {
        super::device::handle_of(ordinal).map(drop)
    }

    /// Every rank of the world must call it, each with a device.
    pub fn new(world: &Arc<World>, ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let (launcher, strands) = (Launcher::new(&device)?, 1 + 2 * world.size());
        let replays = DeviceMemory::new(&device, 4 * strands)?;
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
        let watch = Arc::new(Watch::new(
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
                unsafe { call!(cuMemsetD32Async(replays.address, 0, strands, stream.raw())) }?;
                watch.last.record(stream, 0)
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
            baton: Event::new(&device)?,
            captured: (None, Event::new(&device)?),
            relay: None,
            queues: vec![Default::default(); world.size()].into(),
            numbers: vec![0; strands].into(),
            replays,
            scratch: Vec::new(),
            bucket: None,
            folds: HashMap::new(),
            tables,
            send_route: Arc::new(Route::send()),
            routes: HashMap::new(),
            threads: Vec::new(),
            jobs: 0,
            has_promised: false,
            watch,
            device,
        };
        if world.size() > 1 {
            executor.spawn("ringfold-watch", Watch::guard)?;
        }
        if !sockets.is_empty() {
            let serve = |watch: &Watch, alarm: &Alarm| super::relay::serve(watch, sockets, alarm);
            executor.relay = Some(executor.spawn("ringfold-relay", serve)?);
        }
        Ok(executor)
    }

    /// Starts a thread, and returns the alarm that wakes it.
    fn spawn(
        &mut self,
        name: &str,
        body: impl FnOnce(&Watch, &Alarm) + Send + 'static,
    ) -> Result<Arc<Alarm>> {
        let (watch, alarm) = (Arc::clone(&self.watch), self.watch.world.new_alarm()?);
        let theirs = Arc::clone(&alarm);
        let thread = std::thread::Builder::new()
            .name(name.into())
            .spawn(move || body(&watch, &theirs));
        self.threads.push((
            Arc::clone(&alarm),
            thread.map_err(Error::system("start a thread"))?,
        ));
        Ok(alarm)
    }

    pub fn watch(&self) -> &Arc<Watch> {
        &self.watch
    }

    /// Waits for all that has been enqueued, and says whether its results are good. During a long wait
    /// it calls `meanwhile` now and again. The driver's own wait would keep a core busy.
    pub fn synchronize(&self, mut meanwhile: impl FnMut()) -> Result<()> {
        let mut wait = Pace::start();
        while !self
            .watch
            .last
            .is_reached()
            .map_err(|error| self.fail(error))?
        {
            if wait.pause() {
                meanwhile();
            }
        }
        self.watch.check()
    }

    /// Ends the world because of an error on this rank.
    pub(super) fn fail(&self, error: Error) -> Error {
        Self::blame(&self.watch.world, error)
    }

    /// The same before there is an executor. Other ranks will read the error, so it says whose GPU it is about.
    pub fn blame(world: &World, error: Error) -> Error {
        let on_rank = |text: String| format!("on rank {}: {text}", world.rank());
        world.fail(match error {
            Error::Cuda(text) if world.size() > 1 => Error::Cuda(on_rank(text)),
            Error::Invalid(text) if world.size() > 1 => Error::Invalid(on_rank(text)),
            other => other,
        })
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
    /// comes before any of a group's steps are enqueued. Returns the job's fold, or else the copy.
    pub(super) fn provide(&mut self, job: &Job) -> Result<Function> {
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
        // At the table, any rank may have to fold the inputs of all.
        let tiles = job.plan.scratch_tiles()
            + match self
                .tables
                .get(&job.strand)
                .filter(|_| job.reduction.is_some())
            {
                Some(table) => spare_tiles(self.watch.world.size()) + table.staging_tiles(),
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
    pub(super) fn visit(&mut self, job: &Job, tiling: Tiling) -> Option<Visit> {
        let (table, call) = (self.tables.get(&job.strand)?, &job.call);
        let route = match job.strand {
            // A send that its queue holds need not wait for its receive.
            Strand::Send(_) if tiling.tiles <= QUEUE_DEPTH => return None,
            Strand::Collective if std::ptr::eq(job.plan, &NOTHING) || !Route::suits(call) => {
                return None;
            }
            Strand::Collective => {
                let route = self
                    .routes
                    .entry((call.collective, call.algorithm, call.root));
                route
                    .or_insert_with(|| Route::new(call, &table.gpus()).map(Arc::new))
                    .clone()?
            }
            _ => Arc::clone(&self.send_route),
        };
        Some(Visit::new(Arc::clone(table), route))
    }

    /// Enqueues the writes that the last step has left for the next one's batch.
    pub(super) fn flush(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the executor keeps its links and its board until its work is done.
        unsafe { self.signals.enqueue(stream) }
    }

    /// Makes sure that enqueued steps run. A driver may hold work back until it is asked about it, and it
    /// cannot see that a peer waits for their flags.
    pub(super) fn prod(&mut self, stream: &Stream) -> Result<()> {
        if std::mem::take(&mut self.has_promised) {
            let _unseen = OutsideCapture::new();
            stream.is_idle()?;
        }
        Ok(())
    }

    pub(super) fn scratch(&self, tile: usize) -> u64 {
        self.scratch.last().map_or(0, |scratch| scratch.1.address) + (tile * self.slot_bytes) as u64
    }

    pub(super) fn queue(&mut self, slot: Slot) -> &mut Queue {
        &mut self.queues[usize::from(slot.peer)][slot.direction as usize][usize::from(slot.lane)]
    }

    /// The number of a job that is being enqueued, as the host counts.
    pub(super) fn number(&mut self, job: &Job) -> u64 {
        let index = strand_index(job.strand);
        if index == 0 {
            return job.sequence;
        }
        self.numbers[index] += 1;
        self.numbers[index] - 1
    }

    /// The address of a strand's count of replays.
    pub(super) fn replays(&self, strand: Strand) -> u64 {
        self.replays.address + 4 * strand_index(strand) as u64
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

fn strand_index(strand: Strand) -> usize {
    match strand {
        Strand::Collective | Strand::Local => 0,
        Strand::Send(peer) => 1 + 2 * peer,
        Strand::Receive(peer) => 2 + 2 * peer,
    }
}

impl Drop for Executor {
    /// Delivers what was enqueued. The watchdog ends any wait for a peer's flags.
    fn drop(&mut self) {
        let (watch, world) = (&self.watch, &self.watch.world);
        if std::thread::panicking() {
            world.fail(Error::Lost {
                rank: world.rank(),
                cause: "it panicked".into(),
            });
        }
        let _ = self.synchronize(|| {});
        let is_sent =
            || watch.unsent().is_none_or(|peer| world.has_left(peer)) || world.check().is_err();
        wait_until(world.config().timeout, is_sent);
        watch.closing.store(true, Release);
        for (alarm, thread) in self.threads.drain(..) {
            alarm.ring();
            let _ = thread.join();
        }
    }
}
