//! Where the ranks of a world that is all in one process meet, to skip the slots.
//!
//! Each ordering queue has a table: all ranks sit at that of collectives, and two at that of a send. Each posts its
//! [`Loan`]. If all posts agree, the workers of the call's [`FusedPlan`] wait for everyone's stream and work
//! straight on everyone's buffers, and everyone's stream waits for the workers. Only events carry that
//! order, and each is awaited after its record has been enqueued.
//!
//! Otherwise all ranks, who see the same posts, run their plans through the slots. That is also how
//! calls that differ are reported.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use super::direct_buffers::{Loan, Worker};
use super::executor::Executor;
use super::fused_plan::{FusedPlan, Move};
use super::launch::FAN;
use crate::cuda::driver::api::lock;
use crate::cuda::driver::device::{Device, Event, Function, Reach};
use crate::cuda::driver::stream::Stream;
use crate::plan::job::Job;
use crate::transport::backoff::Backoff;
use crate::types::error::Result;

/// What one rank shows the others at one table.
pub(crate) struct RankState {
    /// Its rank in the world.
    rank: usize,
    device: Arc<Device>,
    /// Those of odd and of even meetings. No rank can get two meetings ahead of another.
    posts: [RwLock<Loan>; 2],
    /// The last meeting that it has posted for, and the last whose moves it has enqueued.
    posted: AtomicU64,
    worked: AtomicU64,
    /// Marks where its stream lends the buffers, and where its moves end.
    ready: Event,
    done: Event,
    /// A rank that has taken its buffers back. A worker holds this lock while it enqueues.
    departed_rank: Mutex<Option<usize>>,
}

impl RankState {
    pub fn new(rank: usize, device: &Arc<Device>) -> Result<Self> {
        let (ready, done) = (Event::new(device)?, Event::new(device)?);
        let (posts, posted, worked, departed_rank) = Default::default();
        Ok(Self {
            rank,
            device: Arc::clone(device),
            posts,
            posted,
            worked,
            ready,
            done,
            departed_rank,
        })
    }
}

/// One rank's view of the seats, whose GPUs have peer access to each other.
pub(crate) struct DirectAccess {
    seats: Vec<Arc<RankState>>,
    /// The place of this rank among them.
    own: usize,
    is_one_gpu: bool,
}

impl DirectAccess {
    pub fn new(rank: usize, seats: Vec<Arc<RankState>>) -> Self {
        let own = seats
            .iter()
            .position(|seat| seat.rank == rank)
            .expect("a rank sits at its tables");
        let is_one_gpu = seats
            .iter()
            .all(|seat| seat.device.ordinal == seats[0].device.ordinal);
        Self {
            seats,
            own,
            is_one_gpu,
        }
    }

    pub fn gpus(&self) -> Vec<usize> {
        self.seats.iter().map(|seat| seat.device.ordinal).collect()
    }

    /// The tiles of scratch memory into which a reduction may have to copy its operands.
    pub fn staging_tiles(&self) -> usize {
        if self.is_one_gpu { 0 } else { self.seats.len() }
    }

    fn own(&self) -> &RankState {
        &self.seats[self.own]
    }
}

/// One rank's part in one meeting.
pub(crate) struct DirectCall {
    table: Arc<DirectAccess>,
    route: Arc<FusedPlan>,
    stage: Stage,
    meeting: u64,
    /// The stream that lends the buffers, for as long as a worker may take them.
    lender: Option<Stream>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Coming,
    Posted,
    Agreed,
}

/// The outcome of a try at a visit's next stage.
pub(crate) enum Progress {
    Advanced,
    /// This rank has yet to do its part.
    Absent(usize),
    /// The call is enqueued.
    Done,
    /// The call must go through the slots.
    Declined,
}

type Posts<'t> = SmallVec<[RwLockReadGuard<'t, Loan>; FAN]>;

impl DirectCall {
    pub fn new(table: Arc<DirectAccess>, route: Arc<FusedPlan>) -> Self {
        Self {
            table,
            route,
            stage: Stage::Coming,
            meeting: 0,
            lender: None,
        }
    }

    /// Until this rank has posted: whether another waits for it to.
    pub fn is_expected(&self) -> Option<bool> {
        let (seats, own) = (&self.table.seats, self.table.own().posted.load(Relaxed));
        (self.stage == Stage::Coming)
            .then(|| seats.iter().any(|seat| seat.posted.load(Acquire) > own))
    }

    /// A rank that keeps it from its next stage.
    pub fn absentee(&self) -> Option<usize> {
        let lags = |count: &AtomicU64| count.load(Acquire) < self.meeting;
        let seat = match self.stage {
            Stage::Coming => None,
            Stage::Posted => self.table.seats.iter().find(|seat| lags(&seat.posted)),
            Stage::Agreed => self.other_workers().find(|seat| lags(&seat.worked)),
        };
        seat.map(|seat| seat.rank)
    }

    fn other_workers(&self) -> impl Iterator<Item = &Arc<RankState>> {
        self.route
            .workers
            .iter()
            .filter(|&&at| at != self.table.own)
            .map(|&at| &self.table.seats[at])
    }

    /// Goes through the next stage, if it can. The executor's context is current.
    ///
    /// # Safety
    /// As for [`Run::new`](super::run::Run::new). The route is the job's, and `fold` is what the executor
    /// provided for it.
    pub unsafe fn poll(
        &mut self,
        executor: &Executor,
        (job, fold): (&Job, Function),
        stream: &Stream,
    ) -> Result<Progress> {
        if let Some(rank) = self.absentee() {
            return Ok(Progress::Absent(rank));
        }
        let (table, parity) = (&*self.table, self.meeting as usize % 2);
        match self.stage {
            Stage::Coming => self.post(job, stream)?,
            Stage::Posted => {
                let posts = table.seats.iter().map(|seat| seat.posts[parity].read());
                let posts = Posts::from_iter(
                    posts.map(|post| post.unwrap_or_else(PoisonError::into_inner)),
                );
                if !self.agree(&posts) {
                    self.lender = None;
                    return Ok(Progress::Declined);
                }
                if self.route.workers.contains(&table.own) {
                    let departed_rank = lock(&table.own().departed_rank);
                    if let Some(rank) = *departed_rank {
                        return Ok(Progress::Absent(rank));
                    }
                    let lenders = table
                        .seats
                        .iter()
                        .zip(&posts)
                        .map(|(seat, loan)| (&*seat.device, &**loan));
                    let lenders = &SmallVec::<[_; FAN]>::from_iter(lenders);
                    // SAFETY: the caller's promise, which each rank has made for the buffers in its post.
                    // None has taken them back, and one that does will wait for `done`.
                    let launched = unsafe {
                        self.work(Worker {
                            executor,
                            job,
                            fold,
                            stream,
                            lenders,
                        })
                    };
                    let marked = table
                        .own()
                        .done
                        .record(stream, 0)
                        .inspect_err(|_| _ = stream.wait());
                    launched.and(marked)?;
                    table.own().worked.store(self.meeting, Release);
                }
                self.stage = Stage::Agreed;
            }
            Stage::Agreed => {
                self.other_workers()
                    .try_for_each(|seat| seat.done.hold(stream, 0))?;
                self.lender = None;
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::Advanced)
    }

    fn post(&mut self, job: &Job, stream: &Stream) -> Result<()> {
        let (table, seat) = (&self.table, self.table.own());
        let meeting = seat.posted.load(Relaxed) + 1;
        let mut loan = seat.posts[meeting as usize % 2]
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        loan.offer(job, &self.route, |address| {
            match table.is_one_gpu || address == 0 {
                true => Reach::Kernels,
                false => seat
                    .device
                    .reach_of(address, table.seats.iter().map(|seat| &*seat.device)),
            }
        });
        if loan.call.is_some() && self.other_workers().next().is_some() {
            seat.ready.record(stream, 0)?;
        }
        drop(loan);
        (self.stage, self.meeting, self.lender) = (Stage::Posted, meeting, Some(stream.clone()));
        seat.posted.store(meeting, Release);
        Ok(())
    }

    /// Whether all ranks lend their buffers to the same call, and give each chunk the same length.
    fn agree(&self, posts: &Posts) -> bool {
        let has_one_length = |(at, it): (usize, &Move)| {
            let len = |&rank: &usize| posts[rank].chunks[at].count;
            it.sources
                .iter()
                .chain(&it.sinks)
                .all(|rank| len(rank) == len(&it.sources[0]))
        };
        posts
            .iter()
            .all(|post| post.call.is_some() && post.call == posts[0].call)
            && self.route.moves.iter().enumerate().all(has_one_length)
    }

    /// Enqueues this rank's moves.
    ///
    /// # Safety
    /// The posts agree, and their buffers are lent until the worker's stream has passed the moves.
    unsafe fn work(&self, worker: Worker) -> Result<()> {
        let DirectAccess { seats, own, .. } = &*self.table;
        let mut others = seats.iter().enumerate().filter(|(at, _)| at != own);
        others.try_for_each(|(_, seat)| seat.ready.hold(worker.stream, 0))?;
        let mut moves = self
            .route
            .moves
            .iter()
            .enumerate()
            .filter(|(_, it)| it.worker == *own);
        // SAFETY: the caller's promise.
        moves.try_for_each(|(at, it)| unsafe { worker.carry(at, it) })
    }
}

impl Drop for DirectCall {
    /// A rank that fails in a meeting may free its buffers next. So it bars further moves, and its stream
    /// waits for those that have been enqueued.
    fn drop(&mut self) {
        let Some(stream) = self.lender.take() else {
            return;
        };
        for seat in self.other_workers() {
            *lock(&seat.departed_rank) = Some(self.table.own().rank);
            if self
                .table
                .own()
                .device
                .within(|| seat.done.hold(&stream, 0))
                .is_err()
            {
                let mut wait = Backoff::polling();
                while seat.done.is_reached() == Ok(false) {
                    wait.pause();
                }
            }
        }
    }
}
