//! A job in progress: how it is cut into tiles, and how far it has got.

use std::sync::Arc;

use super::executor::Executor;
use super::reduce::HostReducer;
use crate::os::Interest;
use crate::plan::job::{Job, Tiling};
use crate::plan::{Cursor, Form, Place, Step};
use crate::timeline::Span;
use crate::transport::thread_pool::ThreadPool;
use crate::types::element::Operator;
use crate::types::error::Result;

/// Buffers of this size do not stay in the last-level cache, so the executor writes their outputs with non-temporal
/// (streaming) stores. A single core then spends most of its time waiting for memory, so the thread pool helps too.
const STREAMING_BYTES: usize = 20 << 20;

/// Buffers below this size stay in the caches, so a reduction waits mostly for the payloads of its messages, and
/// prefetches them. With longer buffers, that prefetch only delays the loads from the buffers.
const PREFETCHING_BYTES: usize = 4 << 20;

/// With messages of this size or more, two ranks lose less by taking turns on one core than by passing data between
/// cores.
const LONG_MESSAGE_BYTES: usize = 64 << 10;

/// A waiting rank looks this many steps ahead for a peer that runs on its core.
const LOOKAHEAD: usize = 16;

/// The bytes of a tile that a helper thread takes at a time. Shorter portions cost more in traffic between cores than
/// the helper saves.
const PORTION_BYTES: usize = 128 << 10;

pub(crate) struct Run {
    pub job: Job,
    pub(super) reducer: Option<HostReducer>,
    pub(super) streaming: bool,
    pub(super) prefetches_messages: bool,
    /// The threads that help with long tiles.
    pub(super) thread_pool: Option<Arc<ThreadPool>>,
    /// Whether a step spins briefly for its messages before it stops. If the peer is at the same point of its plan,
    /// the message comes in less time than a return to `drive` and a second try would take. A step spins only on its
    /// first try, and only where each rank has a core.
    pub(super) spins_for_messages: bool,
    /// The size of the staging tile, with which the workspace starts, and of each scratch tile after it.
    staging_bytes: usize,
    scratch_tile_bytes: usize,
    /// What this rank's input is multiplied by, in a pre-multiplied sum.
    pub(super) factor: Option<u64>,
    /// Whether a term travels unscaled, followed by its factor. Scaled narrow floats would need an `f32` each.
    sends_factors: bool,
    /// The bytes per element in each `Form`.
    widths: [usize; 3],
    /// The call's signature, as messages carry it.
    pub(super) signature: [u64; 2],
    pub(super) tiling: Tiling,
    pub(super) cursor: Cursor,
    /// What the last poll stopped at.
    pub(super) obstacle: Obstacle,
    /// The run's span on the timeline, which ends when the run is dropped.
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
    /// The world has failed, and stores the error.
    Failed,
}

impl Stop {
    #[inline(always)]
    pub fn for_message(peer: usize) -> Self {
        Self::At(Obstacle {
            peer,
            interest: Interest::Read,
        })
    }

    #[inline(always)]
    pub fn for_room(peer: usize) -> Self {
        Self::At(Obstacle {
            peer,
            interest: Interest::Write,
        })
    }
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

    /// A run with nothing to do. Filling in its job and starting it in place is much quicker than moving a `Run`,
    /// which matters to a call that takes a hundred nanoseconds.
    #[inline(always)]
    pub fn blank() -> Self {
        Self {
            job: Job::blank(),
            reducer: None,
            streaming: false,
            prefetches_messages: true,
            thread_pool: None,
            spins_for_messages: false,
            staging_bytes: 0,
            scratch_tile_bytes: 0,
            factor: None,
            sends_factors: false,
            widths: [0; 3],
            signature: [0; 2],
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
    /// output is writable and used by nothing else, and the two overlap only as they do in an in-place call of the
    /// collective. The job's plan is one that the checker accepts.
    #[inline(always)]
    pub unsafe fn start(&mut self, executor: &mut Executor) -> Result<()> {
        let job = &mut self.job;
        let ranks = executor.world.size();
        job.check_fits(executor.tile_sizes.slot_bytes)?;
        if let Some(reduction) = &job.reduction {
            self.reducer = Some(HostReducer::new(job.call.format, reduction, ranks)?);
        }
        let size = job.call.format.size();
        self.factor = self.reducer.as_ref().and_then(HostReducer::factor);
        self.sends_factors = job.width(Form::Term) > size;
        self.widths = [size, job.width(Form::Partial), size];
        self.signature = job.call.to_words();
        self.tiling = executor.tile_sizes.cut(job);
        self.spins_for_messages = !executor.is_oversubscribed();
        if self.tiling.tiles > 1 {
            let bytes = job.bytes(self.tiling, ranks);
            self.streaming = bytes >= STREAMING_BYTES;
            self.prefetches_messages = bytes < PREFETCHING_BYTES;
            // A custom reducer is the caller's code, which need not expect other threads.
            let is_builtin = job.call.operator != Some(Operator::Custom);
            let has_several_portions = self.tiling.len * job.width(Form::Partial) > PORTION_BYTES;
            if self.streaming && has_several_portions && is_builtin {
                self.thread_pool.clone_from(
                    executor
                        .thread_pool
                        .get_or_init(|| ThreadPool::for_spare_cores().map(Arc::new)),
                );
            }
        }
        self.staging_bytes = executor.tile_sizes.slot_bytes;
        self.scratch_tile_bytes = (self.tiling.len * job.width(Form::Partial)).next_multiple_of(64);
        let scratch_bytes = job.plan.scratch_tiles() * self.scratch_tile_bytes;
        executor
            .workspace
            .reserve(self.staging_bytes + scratch_bytes);
        self.span = executor.world.trace(job);
        Ok(())
    }

    /// Reuses a finished run for the next call, on the buffers that `job` now points to.
    ///
    /// # Safety
    /// As for [`start`](Self::start), which was given this same executor.
    #[inline(always)]
    pub unsafe fn restart(&mut self, executor: &mut Executor) {
        self.cursor = Cursor::default();
        self.spins_for_messages = !executor.is_oversubscribed();
        self.job.number = executor.world.begin_with_signature(self.signature);
    }

    /// Whether the run waits for a rank that needs this `core` to go on. A peer whose core is not known
    /// counts if the machine is oversubscribed.
    pub(super) fn peer_needs_core(&self, executor: &mut Executor, core: u32) -> bool {
        let oversubscribed = executor.is_oversubscribed();
        let links = &mut executor.links;
        let mut needs_core = |peer, interest| {
            links
                .get(peer)
                .and_then(|link| link.needs_core(core, interest))
                .unwrap_or(oversubscribed)
        };
        match self.obstacle {
            // The senders of the next steps count too, because a sender on this core can run while this rank waits
            // for another. The fold visits every sender, because `needs_core` also tells the sender this rank's core.
            Obstacle {
                interest: Interest::Read,
                ..
            } => {
                let steps = self.cursor.ahead(&self.job.plan).iter().take(LOOKAHEAD);
                let peers = steps.flat_map(Step::senders);
                peers.fold(false, |found, peer| {
                    found | needs_core(peer, Interest::Read)
                })
            }
            Obstacle { peer, interest } => needs_core(peer, interest),
        }
    }

    /// Whether the step after the current one waits for no message, and sends to `peer`.
    pub(super) fn sends_next_to(&self, peer: usize) -> bool {
        self.cursor
            .ahead(&self.job.plan)
            .get(1)
            .is_some_and(|step| step.writes(Place::Peer(peer)) && step.senders().next().is_none())
    }

    #[inline(always)]
    pub(super) fn width(&self, form: Form) -> usize {
        self.widths[form as usize]
    }

    #[inline]
    pub(super) fn has_long_messages(&self) -> bool {
        self.tiling.len * self.job.plan.chunks_per_message() * self.width(Form::Term)
            >= LONG_MESSAGE_BYTES
    }

    /// The size of what follows the elements in a message in `form`: a factor, or nothing.
    #[inline(always)]
    pub(super) fn trailer_bytes(&self, form: Form) -> usize {
        if self.sends_factors && form == Form::Term {
            size_of::<u64>()
        } else {
            0
        }
    }

    /// The offset in the workspace of the scratch tile for this tile of `chunk`.
    #[inline]
    pub(super) fn scratch_offset(&self, chunk: usize, tile: usize) -> usize {
        self.staging_bytes + self.job.plan.scratch_tile(chunk, tile) * self.scratch_tile_bytes
    }

    /// The elements in a helper's portion of a tile.
    pub(super) fn portion_len(&self) -> usize {
        PORTION_BYTES.div_ceil(self.width(Form::Partial))
    }
}
