//! A job in progress: a state machine that runs steps until one would have to wait.

use std::sync::Arc;

use super::Executor;
use super::links::Links;
use super::reduce::HostReducer;
use super::step::StepOnTile;
use super::thread_pool::ThreadPool;
use crate::control::World;
use crate::os::Interest;
use crate::plan::job::{Job, OrderingQueue, Tiling};
use crate::plan::{Cursor, Form, Place};
use crate::timeline::Span;
use crate::transport::Header;
use crate::types::element::Operator;
use crate::types::error::Result;

/// Buffers this large do not stay in the last cache, so their outputs are written past it. One core then waits
/// for memory so much that helpers gain more than they cost.
const STREAMING_BYTES: usize = 20 << 20;

/// The steps over which a waiter looks for a peer that needs its core.
const FORESIGHT: usize = 16;

/// The part of a tile that a helper takes at a time. Shorter ones lose more between cores than they gain.
const PART_BYTES: usize = 128 << 10;

pub(crate) struct Run {
    pub job: Job,
    pub(super) reducer: Option<HostReducer>,
    pub(super) streaming: bool,
    /// Who helps with the long tiles.
    pub(super) thread_pool: Option<Arc<ThreadPool>>,
    /// Whether tiles may be lent to ranks in this process, and borrowed from them.
    pub(super) lending: bool,
    /// Whether a step waits a moment for its messages. A peer in step with us sends one sooner than we could
    /// leave the step and come back, so that pays once, where each rank has a core.
    pub(super) lingers: bool,
    /// The distance between the workspace's tiles.
    pub(super) tile_bytes: usize,
    /// The bytes per element in each `Form`.
    widths: [usize; 3],
    words: [u64; 2],
    tiling: Tiling,
    cursor: Cursor,
    /// What the last poll stopped at.
    pub(super) obstacle: Obstacle,
    /// Its mark on the timeline, which ends when the run is dropped.
    pub span: Option<Box<Span>>,
}

/// A message that has not come (`Read`), or a queue that has no room (`Write`).
#[derive(Clone, Copy)]
pub(super) struct Obstacle {
    pub peer: usize,
    pub interest: Interest,
}

/// Why a step did not run.
pub(super) enum Stop {
    At(Obstacle),
    /// The world has failed, and holds the reason.
    Failed,
}

impl Run {
    /// # Safety
    /// As for [`start`](Self::start).
    pub unsafe fn new(executor: &mut Executor, job: Job) -> Result<Self> {
        let mut run = Self {
            job,
            ..Self::blank()
        };
        // SAFETY: the caller's promise.
        unsafe { run.start(executor) }.map(|()| run)
    }

    /// A run with nothing to do. Filling in its job and starting it where it lies is much quicker than
    /// moving one, which matters to a call that takes a hundred nanoseconds.
    #[inline(always)]
    pub fn blank() -> Self {
        Self {
            job: Job::blank(),
            reducer: None,
            streaming: false,
            thread_pool: None,
            lending: false,
            lingers: false,
            tile_bytes: 0,
            widths: [0; 3],
            words: [0; 2],
            tiling: Tiling {
                longest: 0,
                len: 0,
                tiles: 0,
            },
            cursor: Cursor::default(),
            obstacle: Obstacle {
                peer: 0,
                interest: Interest::Read,
            },
            span: None,
        }
    }

    /// Makes the job ready to poll.
    ///
    /// # Safety
    /// Until the run is dropped, the job's addresses are host memory that holds what its layout says, the
    /// output is writable and used by nothing else, and the two overlap only as the collective's form in
    /// place has it. The job's plan is one that the checker accepts.
    #[inline(always)]
    pub unsafe fn start(&mut self, executor: &mut Executor) -> Result<()> {
        let (job, ranks) = (&mut self.job, executor.world.size());
        if let Some(reduction) = &job.reduction {
            self.reducer = Some(HostReducer::new(job.call.format, reduction, ranks)?);
        }
        self.widths = [
            job.width(Form::Term),
            job.width(Form::Partial),
            job.width(Form::Complete),
        ];
        self.words = job.call.to_words();
        self.tiling = executor.tiles.cut(job);
        (self.tile_bytes, self.lingers) =
            (executor.tiles.slot_bytes, !executor.is_oversubscribed());
        if self.tiling.tiles > 1 {
            self.streaming = job.bytes(self.tiling, ranks) >= STREAMING_BYTES;
            // A custom reducer is the caller's code, which need not expect other threads.
            let is_builtin = job.call.operator != Some(Operator::Custom);
            let has_parts = self.tiling.len * job.width(Form::Partial) > PART_BYTES;
            if self.streaming && has_parts && is_builtin {
                self.thread_pool.clone_from(
                    executor
                        .thread_pool
                        .get_or_init(|| ThreadPool::hire().map(Arc::new)),
                );
            }
        }
        // Both ends of a link reach the same verdict, since it rests on nothing but their common call.
        self.lending = executor.has_siblings
            && job.ordering_queue == OrderingQueue::Collective
            && job.call.operator != Some(Operator::Custom);
        executor
            .workspace
            .reserve((1 + job.plan.scratch_tiles()) * executor.tiles.slot_bytes);
        job.sequence = executor.number(job);
        self.span = executor.world.trace(job);
        Ok(())
    }

    /// Makes a finished run the next call, on the buffers that its job has now.
    ///
    /// # Safety
    /// As for [`start`](Self::start), which was given this same executor.
    #[inline(always)]
    pub unsafe fn restart(&mut self, executor: &mut Executor) {
        (self.cursor, self.lingers) = (Cursor::default(), !executor.is_oversubscribed());
        (self.job.sequence, self.job.history_hash) = match self.job.ordering_queue {
            OrderingQueue::Collective => executor.world.begin_signed(self.words),
            _ => (executor.number(&self.job), 0),
        };
    }

    /// Whether it waits for a rank that needs this `core` to go on. Where that is not known, it takes
    /// it to be so if the machine is oversubscribed.
    pub(super) fn awaits_neighbour(&mut self, executor: &mut Executor, core: u32) -> bool {
        let oversubscribed = executor.is_oversubscribed();
        let links = &mut executor.channels[super::channel(self.job.ordering_queue)];
        let mut is_neighbour = |peer, interest| {
            links
                .get(peer)
                .and_then(|link| link.needs_core(core, interest))
                .unwrap_or(oversubscribed)
        };
        match self.obstacle {
            // What the next steps wait for counts too: a neighbour can do its part while we wait for others.
            Obstacle {
                interest: Interest::Read,
                ..
            } => {
                let steps = self.cursor.ahead(&self.job.plan).iter().take(FORESIGHT);
                let peers = steps
                    .flat_map(|step| &step.sources)
                    .filter_map(|source| source.place.peer());
                peers.fold(false, |found, peer| {
                    found | is_neighbour(peer, Interest::Read)
                })
            }
            Obstacle { peer, interest } => is_neighbour(peer, interest),
        }
    }

    /// Whether the step after the current one waits for no message, and sends to `peer`.
    pub(super) fn sends_next_to(&self, peer: usize) -> bool {
        self.cursor
            .ahead(&self.job.plan)
            .get(1)
            .is_some_and(|step| {
                step.writes(Place::Peer(peer))
                    && step
                        .sources
                        .iter()
                        .all(|source| source.place.peer().is_none())
            })
    }

    #[inline]
    pub fn ordering_queue(&self) -> OrderingQueue {
        self.job.ordering_queue
    }

    #[inline(always)]
    pub(super) fn width(&self, form: Form) -> usize {
        self.widths[form as usize]
    }

    /// The elements in a helper's part of a tile.
    pub(super) fn part_len(&self) -> usize {
        PART_BYTES.div_ceil(self.width(Form::Partial))
    }

    /// Runs as many steps as it can, and sets `progressed` if any ran. Succeeds once the job is done.
    pub(super) fn poll(
        &mut self,
        executor: &mut Executor,
        progressed: &mut bool,
    ) -> Result<(), Stop> {
        let Executor {
            world,
            channels,
            workspace,
            crowd,
            ..
        } = executor;
        let links = &mut channels[super::channel(self.job.ordering_queue)];
        while let Some((step, index)) = self.cursor.current(&self.job.plan, self.tiling.tiles) {
            if let Some(tile) = self.job.tile(self.tiling, step.chunk, index) {
                let header = Header::new(
                    (self.job.sequence, self.job.history_hash),
                    step.chunk,
                    index,
                    self.job.signature(self.words, tile),
                );
                match (StepOnTile {
                    run: self,
                    world,
                    step,
                    index,
                    tile,
                    header,
                })
                .take(links, workspace)
                {
                    Ok(()) => (*progressed, self.lingers) = (true, *crowd <= 1),
                    Err(Stop::At(Obstacle { peer, .. }))
                        if links.get(peer).is_none() && self.open(peer, world, links)? =>
                    {
                        continue;
                    }
                    Err(Stop::At(obstacle)) => {
                        (self.obstacle, self.lingers) = (obstacle, false);
                        return Err(Stop::At(obstacle));
                    }
                    Err(Stop::Failed) => return Err(Stop::Failed),
                }
            }
            self.cursor.advance();
        }
        if self.lending
            && let Some(peer) = links.borrower()
        {
            self.obstacle = Obstacle {
                peer,
                interest: Interest::Write,
            };
            return Err(Stop::At(self.obstacle));
        }
        Ok(())
    }

    /// Asks for all the plan's links at once, so that they are made side by side. Says whether the one to
    /// `wanted` is there now.
    #[cold]
    fn open(&self, wanted: usize, world: &World, links: &mut Links) -> Result<bool, Stop> {
        for step in self.job.plan.steps() {
            for peer in step
                .sources
                .iter()
                .map(|source| &source.place)
                .chain(&step.sinks)
                .filter_map(Place::peer)
            {
                if let Err(error) = links.open(world, peer) {
                    world.fail(error);
                    return Err(Stop::Failed);
                }
            }
        }
        Ok(links.get(wanted).is_some())
    }
}
