//! Where the ranks of a world that is all in one process meet, to skip the slots.
//!
//! Each rank posts its call and its buffers. If all posts agree, the workers of the call's [`Route`] wait
//! for everyone's stream and launch straight on everyone's buffers, and everyone's stream waits for the
//! workers. Only events carry that order, and each is awaited after its record has been enqueued.
//!
//! Otherwise all ranks, who see the same posts, run their plans through the slots. That is also how
//! calls that differ are reported.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use smallvec::SmallVec;

use super::device::{Device, Event, Function};
use super::driver::lock;
use super::launch::{Arguments, FAN, LAUNCH_BYTES, Launcher, Operand, Sink};
use super::memory::Pinned;
use super::pace::Pace;
use super::route::{Move, Route};
use super::stream::Stream;
use crate::call::Collective;
use crate::element::Operator;
use crate::error::Result;
use crate::job::{Job, Tile};

/// What one rank shows the others.
pub(super) struct Seat {
    device: Arc<Device>,
    /// The rank's [`Watch`](super::Watch) keeps its failure here.
    pub board: Arc<Pinned>,
    /// Those of odd and of even meetings. No rank can get two meetings ahead of another.
    posts: [RwLock<Post>; 2],
    /// The last meeting that it has posted for, and the last whose moves it has enqueued.
    posted: AtomicU64,
    worked: AtomicU64,
    /// Marks where its stream lends the buffers, and where its moves end.
    ready: Event,
    done: Event,
    /// A rank that has taken its buffers back. A worker holds this lock while it enqueues.
    deserter: Mutex<Option<usize>>,
}

#[derive(Default)]
struct Post {
    /// The call's number and signature, if its buffers can be lent.
    call: Option<(u64, [u64; 2])>,
    /// The chunk of each move.
    chunks: Vec<Tile>,
}

impl Seat {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let (board, ready, done) = (Pinned::private(device, 4096)?, Event::new(device)?, Event::new(device)?);
        let (posts, posted, worked, deserter) = Default::default();
        Ok(Self {
            device: Arc::clone(device),
            board: board.into(),
            posts,
            posted,
            worked,
            ready,
            done,
            deserter,
        })
    }
}

/// One rank's view of all seats. There are at most [`FAN`], and their GPUs have peer access to each other.
pub(super) struct Table {
    pub rank: usize,
    pub seats: Vec<Arc<Seat>>,
}

impl Table {
    pub fn gpus(&self) -> Vec<usize> {
        self.seats.iter().map(|seat| seat.device.ordinal).collect()
    }

    fn own(&self) -> &Seat {
        &self.seats[self.rank]
    }

    /// Whether any rank's kernel may use a job's buffers, in any order of the moves. In place, an
    /// all-to-all overwrites one chunk with another.
    fn can_lend(&self, job: &Job) -> bool {
        let device = &self.own().device;
        let is_one_gpu = self.seats.iter().all(|seat| seat.device.ordinal == device.ordinal);
        let is_reached = |address| address == 0 || device.shows_to_peers(address);
        (job.call.collective != Collective::AllToAll || job.input != job.output)
            && (is_one_gpu || is_reached(job.input) && (job.output == job.input || is_reached(job.output)))
    }
}

/// One rank's part in one meeting.
pub(super) struct Visit {
    table: Arc<Table>,
    route: Arc<Route>,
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
pub(super) enum Progress {
    Advanced,
    /// This rank has yet to do its part.
    Absent(usize),
    /// The call is enqueued.
    Done,
    /// The call must go through the slots.
    Declined,
}

type Posts<'t> = SmallVec<[RwLockReadGuard<'t, Post>; FAN]>;

impl Visit {
    pub fn new(table: Arc<Table>, route: Arc<Route>) -> Self {
        Self { table, route, stage: Stage::Coming, meeting: 0, lender: None }
    }

    /// A rank that keeps it from its next stage.
    pub fn absentee(&self) -> Option<usize> {
        let (seats, lags) = (&self.table.seats, |count: &AtomicU64| count.load(Acquire) < self.meeting);
        match self.stage {
            Stage::Coming => None,
            Stage::Posted => seats.iter().position(|seat| lags(&seat.posted)),
            Stage::Agreed => self.other_workers().find(|&worker| lags(&seats[worker].worked)),
        }
    }

    fn other_workers(&self) -> impl Iterator<Item = usize> {
        self.route.workers.iter().copied().filter(|&worker| worker != self.table.rank)
    }

    /// Goes through the next stage, if it can. The rank's context is current.
    ///
    /// # Safety
    /// As for [`Run::new`](super::run::Run::new). The route is the job's, and so is `fold`.
    pub unsafe fn poll(
        &mut self,
        job: &Job,
        (launcher, fold): (&Launcher, Function),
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
                let posts = Posts::from_iter(posts.map(|post| post.unwrap_or_else(PoisonError::into_inner)));
                if !self.agree(&posts) {
                    self.lender = None;
                    return Ok(Progress::Declined);
                }
                if self.route.workers.contains(&table.rank) {
                    let deserter = lock(&table.own().deserter);
                    if let Some(rank) = *deserter {
                        return Ok(Progress::Absent(rank));
                    }
                    // SAFETY: the caller's promise, which each rank has made for the buffers in its post.
                    // None has taken them back, and one that does will wait for `done`.
                    let launched = unsafe { self.work(job, &posts, (launcher, fold), stream) };
                    let marked = table.own().done.record(stream, 0).inspect_err(|_| _ = stream.wait());
                    launched.and(marked)?;
                    table.own().worked.store(self.meeting, Release);
                }
                self.stage = Stage::Agreed;
            }
            Stage::Agreed => {
                self.other_workers().try_for_each(|worker| table.seats[worker].done.hold(stream, 0))?;
                self.lender = None;
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::Advanced)
    }

    fn post(&mut self, job: &Job, stream: &Stream) -> Result<()> {
        let (seat, can_lend) = (self.table.own(), self.table.can_lend(job));
        if can_lend && self.other_workers().next().is_some() {
            seat.ready.record(stream, 0)?;
        }
        (self.stage, self.meeting) = (Stage::Posted, seat.posted.load(Relaxed) + 1);
        self.lender = Some(stream.clone());
        let whole = job.tiling(usize::MAX);
        let mut post = seat.posts[self.meeting as usize % 2].write().unwrap_or_else(PoisonError::into_inner);
        post.call = can_lend.then(|| (job.sequence, job.call.to_words()));
        post.chunks.clear();
        post.chunks.extend(self.route.moves.iter().filter_map(|it| job.tile(whole, it.chunk, 0)));
        drop(post);
        seat.posted.store(self.meeting, Release);
        Ok(())
    }

    /// Whether all ranks lend their buffers to the same call, and give each chunk the same length.
    fn agree(&self, posts: &Posts) -> bool {
        let has_one_length = |(at, it): (usize, &Move)| {
            let len = |&rank: &usize| posts[rank].chunks[at].count;
            it.sources.iter().chain(&it.sinks).all(|rank| len(rank) == len(&it.sources[0]))
        };
        posts.iter().all(|post| post.call.is_some() && post.call == posts[0].call)
            && self.route.moves.iter().enumerate().all(has_one_length)
    }

    /// Enqueues this rank's moves.
    ///
    /// # Safety
    /// The posts agree, and their buffers are lent until this stream has passed the moves.
    unsafe fn work(
        &self,
        job: &Job,
        posts: &Posts,
        (launcher, fold): (&Launcher, Function),
        stream: &Stream,
    ) -> Result<()> {
        let (Table { rank, seats }, size) = (&*self.table, job.call.format.size());
        let mut others = seats.iter().enumerate().filter(|(other, _)| other != rank);
        others.try_for_each(|(_, seat)| seat.ready.hold(stream, 0))?;
        let divisor = if job.call.operator == Some(Operator::Mean) { seats.len() as u32 } else { 0 };
        for (at, it) in self.route.moves.iter().enumerate().filter(|(_, it)| it.worker == *rank) {
            let (is_copy, len) = (it.sources.len() == 1, posts[it.sources[0]].chunks[at].count);
            let (kernel, unit) = if is_copy { (launcher.copy, 1) } else { (fold, size) };
            for (offset, bytes) in pieces(len, size) {
                let operand = |&rank: &usize| Operand {
                    address: (posts[rank].chunks[at].input + offset) as u64,
                    ..Operand::default()
                };
                let operands = SmallVec::<[_; FAN]>::from_iter(it.sources.iter().map(operand));
                let sinks = SmallVec::<[_; FAN]>::from_iter(it.sinks.iter().map(|&rank| {
                    let address = (posts[rank].chunks[at].output + offset) as u64;
                    Sink { address, is_message: false, is_skipped: is_copy && address == operands[0].address }
                }));
                let arguments = Arguments { count: (bytes / unit) as u32, divisor, ..Arguments::default() };
                // SAFETY: each place holds this piece of the chunk, and no other move touches it. A sink
                // overlaps an operand only by being equal to it, and a thread reads before it writes.
                unsafe { launcher.step((kernel, stream), arguments, unit, &operands, &sinks) }?;
            }
        }
        Ok(())
    }
}

/// Cuts `len` elements of `size` bytes into launches: the offset and the length of each, in bytes.
fn pieces(len: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    let (total, longest) = (len * size, LAUNCH_BYTES / size * size);
    (0..total).step_by(longest).map(move |offset| (offset, longest.min(total - offset)))
}

impl Drop for Visit {
    /// A rank that fails in a meeting may free its buffers next. So it bars further moves, and its stream
    /// waits for those that have been enqueued.
    fn drop(&mut self) {
        let Some(stream) = self.lender.take() else { return };
        for seat in self.other_workers().map(|worker| &self.table.seats[worker]) {
            *lock(&seat.deserter) = Some(self.table.rank);
            if self.table.own().device.within(|| seat.done.hold(&stream, 0)).is_err() {
                let mut wait = Pace::start();
                while seat.done.is_reached() == Ok(false) {
                    wait.pause();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Layout;
    use crate::plan::Plan;

    const COUNT: usize = (1 << 32) + 1001;

    /// The ranges follow each other without a gap, and a kernel can count each one's bytes.
    fn assert_cover(ranges: impl Iterator<Item = (usize, usize)>, size: usize) {
        let end = ranges.fold(0, |end, (start, bytes)| {
            assert!(start == end && bytes <= LAUNCH_BYTES && bytes % size == 0, "{bytes} bytes at {start}");
            start + bytes
        });
        assert_eq!(end, COUNT * size);
    }

    #[test]
    fn counts_past_two_to_the_32_are_cut_into_launches_and_tiles() {
        [1, 2, 12].into_iter().for_each(|size| assert_cover(pieces(COUNT, size), size));
        let plan = Plan::new(3, []);
        let job = Job { plan: &plan, layout: Layout::Whole(COUNT), ..Job::blank() };
        for tiling in [4 << 20, LAUNCH_BYTES].map(|bytes| job.tiling(bytes)) {
            let tiles = (0..3).flat_map(|chunk| (0..tiling.tiles).map(move |tile| (chunk, tile)));
            let tiles = tiles.filter_map(|(chunk, tile)| job.tile(tiling, chunk, tile));
            assert_cover(tiles.map(|tile| (tile.output, tile.count)), 1);
        }
    }
}
