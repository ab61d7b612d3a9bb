//! The watchdog: finds out what a rank's GPU waits for, and ends the waits once the communicator has failed.
//!
//! It never calls CUDA, since another thread may hold the context's lock until the GPU drains. A kernel that
//! spins writes reports to pinned memory. A stream that waits at gates writes the id of its round there.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::control_block::ControlBlock;
use super::driver::api::lock;
use super::layout::{REPORT_MISMATCH, REPORT_STALL, REPORT_WORDS};
use super::resources::Resources;
use super::transport::gate::{EMPTY, FULL, Gate};
use super::transport::geometry::{Direction, Route};
use crate::control::{Stall, World, mismatch, warn};
use crate::os::{self, Interest, Waker};
use crate::transport::Header;
use crate::transport::backoff::Backoff;
use crate::types::call::Call;
use crate::types::error::{Error, Result};

/// How long healthy work may go on after an abort. Some libraries abort on an ordinary drop.
const GRACE: Duration = Duration::from_millis(500);
/// How long a peer that has failed gets to say why. It may first have to ask a third rank.
const CAUSE_LIMIT: Duration = Duration::from_millis(2500);
const TICK: Duration = Duration::from_millis(25);
/// Far more rounds than a driver queues. It bounds the notes while replays hide how far the stream is.
const MOST_NOTES: usize = 1 << 14;

/// What a captured call has in place of a number: as far as can be from those of the calls around it.
pub(crate) const CAPTURED_NUMBER: u64 = 1 << 31;

/// The call in which a rank waits.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub call: Call,
    /// Its number, if it is a collective that the world has counted.
    pub collective: Option<u64>,
}

/// What a stream waits for before one round.
#[derive(Clone)]
pub(crate) struct RoundNote {
    pub wait: Wait,
    pub gates: Vec<Gate>,
}

/// Names a round in the control block's round word, above three bits of state.
#[derive(Clone, Copy)]
pub(crate) struct RoundId(u32);

impl RoundId {
    const WAITING: u32 = 1;
    /// Set by the watchdog, so that it can tell a long wait from the same wait in a later replay.
    const SEEN: u32 = 2;
    const CAPTURED: u32 = 4;
    const SHIFT: u32 = 3;

    /// The word of a stream that has come to the round's gates.
    pub fn waiting(self) -> u32 {
        self.0 | Self::WAITING
    }

    /// The word of a stream that has passed them.
    pub fn passed(self) -> u32 {
        self.0
    }
}

#[derive(Default)]
struct RoundNotes {
    /// Those of the latest rounds, as far back as they may not have run.
    enqueued: VecDeque<RoundNote>,
    /// The id of the last of those.
    latest: u32,
    /// A graph can be replayed at any time, so these stay.
    captured: Vec<RoundNote>,
}

impl RoundNotes {
    /// How many rounds were enqueued after the one in `word`, unless that is a captured one.
    fn behind(&self, word: u32) -> Option<usize> {
        let distance = self
            .latest
            .wrapping_sub(word >> RoundId::SHIFT << RoundId::SHIFT);
        (word & RoundId::CAPTURED == 0).then_some((distance >> RoundId::SHIFT) as usize)
    }

    fn of(&self, word: u32) -> Option<&RoundNote> {
        match self.behind(word) {
            Some(behind) => self.enqueued.iter().nth_back(behind),
            None => self.captured.get((word >> RoundId::SHIFT) as usize),
        }
    }
}

/// What a kernel says of one queue end. `kernels/queue.cu` writes it.
#[derive(Clone, Copy)]
struct Report {
    route: Route,
    /// The index of the queue end.
    end: usize,
    /// The message that it is about.
    position: u32,
    number: u64,
    ours: Header,
    theirs: Header,
    /// The host's commands, as the kernel had read them before it polled.
    commands: u32,
}

/// A kernel's stall that the watchdog has seen before.
struct KnownStall {
    end: usize,
    position: u32,
    since: Instant,
    /// The request to poll again that was made when the peer was first known to have gone.
    poll_request: Option<u32>,
}

pub(crate) struct Watchdog {
    pub(super) world: Arc<World>,
    resources: Arc<Resources>,
    /// The control blocks of all ranks, if they use each other's buffers directly.
    partners: Vec<Arc<ControlBlock>>,
    notes: Mutex<RoundNotes>,
    waker: Arc<Waker>,
    proxies: Vec<Arc<Waker>>,
}

impl Watchdog {
    pub(super) fn new(
        world: &Arc<World>,
        resources: &Arc<Resources>,
        partners: Vec<Arc<ControlBlock>>,
        proxies: Vec<Arc<Waker>>,
    ) -> Result<Self> {
        Ok(Self {
            waker: world.new_waker()?,
            world: Arc::clone(world),
            resources: Arc::clone(resources),
            partners,
            notes: Mutex::default(),
            proxies,
        })
    }

    fn control(&self) -> &ControlBlock {
        &self.resources.control
    }

    pub(super) fn wake_proxies(&self) {
        self.proxies.iter().for_each(|waker| waker.wake());
    }

    /// Tells the rank's threads that the communicator is gone. Returns whether graphs of it still exist.
    pub(super) fn close(&self) -> bool {
        self.control().close();
        self.wake_proxies();
        self.waker.wake();
        self.control().has_graphs()
    }

    /// Takes note of a round whose stream will wait at gates.
    pub(super) fn note_round(&self, note: RoundNote, is_captured: bool) -> RoundId {
        let mut notes = lock(&self.notes);
        if is_captured {
            notes.captured.push(note);
            return RoundId(
                (notes.captured.len() as u32 - 1) << RoundId::SHIFT | RoundId::CAPTURED,
            );
        }
        let needed = notes
            .behind(self.control().round().load(Acquire))
            .map_or(MOST_NOTES, |behind| behind + 1);
        let outdated = notes.enqueued.len().saturating_sub(needed);
        notes.enqueued.drain(..outdated);
        notes.enqueued.push_back(note);
        notes.latest = notes.latest.wrapping_add(1 << RoundId::SHIFT);
        RoundId(notes.latest)
    }

    /// A rank whose kernel has given up and whose buffers this rank may have used. No header warns of that.
    fn failed_partner(&self) -> Option<usize> {
        self.partners
            .iter()
            .position(|control| control.has_failed())
    }

    /// The world's error, which is first made from what the GPU has found, if that is news.
    pub fn check(&self) -> Result<()> {
        // Read first: a kernel that was aborted gave up only after the world had failed.
        let has_failed = self.control().has_failed() || self.failed_partner().is_some();
        self.world.check()?;
        if has_failed {
            Err(self.explain())
        } else {
            Ok(())
        }
    }

    /// The kind of a queue end's report, or 0 if it has none.
    fn report_kind(&self, end: usize) -> usize {
        (self
            .resources
            .reports
            .long_word(end * 8 * REPORT_WORDS)
            .load(Acquire)
            >> 32) as usize
            & 3
    }

    /// The reports of one kind that are whole at this moment, with at most one for each route.
    fn reports(&self, kind: usize) -> impl Iterator<Item = Report> {
        let stripes = self.resources.links.geometry.stripes();
        let read = move |route: Route, end: usize| {
            Some(self.report_kind(end)).filter(|&found| found == kind)?;
            let (words, flag) = self
                .resources
                .reports
                .read_flagged::<REPORT_WORDS>(end * 8 * REPORT_WORDS)?;
            let [commands, position, low, high, headers @ ..] = words;
            let [ours, theirs] = bytemuck::cast(headers);
            let number = u64::from(high) << 32 | u64::from(low);
            (flag as usize & 3 == kind).then_some(Report {
                route,
                end,
                position,
                number,
                ours,
                theirs,
                commands,
            })
        };
        let first_of = move |(at, route): (usize, Route)| {
            (0..stripes).find_map(|stripe| read(route, at * stripes + stripe))
        };
        Route::all(self.world.size())
            .enumerate()
            .filter_map(first_of)
    }

    fn wait_in(&self, report: &Report) -> Option<Wait> {
        let collective = Some(report.number)
            .filter(|&number| report.route.channel == 0 && number != CAPTURED_NUMBER);
        // A signature may include the length of the chunk, so the world's record of the call is better.
        let call = collective
            .and_then(|number| self.world.recall(number))
            .or(Call::from_words(report.ours.signature))?;
        Some(Wait { call, collective })
    }

    #[cold]
    fn explain(&self) -> Error {
        let rank = self.world.rank();
        let mismatch = || self.reports(REPORT_MISMATCH).next();
        let lost = |rank| Error::Lost {
            rank,
            cause: "its work on the GPU failed".into(),
        };
        wait_until(CAUSE_LIMIT, || {
            mismatch().is_some() || self.world.check().is_err()
        });
        let Some((report, wait)) =
            mismatch().and_then(|report| Some((report, self.wait_in(&report)?)))
        else {
            return self.world.fail(lost(self.failed_partner().unwrap_or(rank)));
        };
        let Report {
            number,
            ours,
            theirs,
            route,
            ..
        } = report;
        let peer = route.peer;
        let apart = (theirs.sequence.wrapping_sub(ours.sequence) as i32).unsigned_abs();
        if (number == CAPTURED_NUMBER || u64::from(apart) > CAPTURED_NUMBER / 2)
            && let Some(their_call) = Call::from_words(theirs.signature)
        {
            let detail = format!(
                "in or beside a CUDA graph, rank {rank} ran {:#} where rank {peer} ran {their_call:#}; every rank \
                 must replay the same calls at the same point, and make the same calls directly",
                wait.call
            );
            return self.world.fail(Error::Disagreement { rank, peer, detail });
        }
        mismatch::explain(
            &self.world,
            peer,
            wait.call,
            number,
            route.channel == 0,
            ours,
            theirs,
        )
    }

    /// Whether nothing more can come from the peer on this route.
    fn is_gone(&self, route: Route) -> bool {
        let has_left = self.world.has_left(route.peer);
        match self.resources.links.to(route.peer).proxy_queues() {
            // What the peer sent before it left may still be on its way.
            Some(queues) => {
                queues.has_ended.load(Acquire) || has_left && route.direction == Direction::Out
            }
            None => has_left,
        }
    }

    /// Lets the world judge a wait. If the peer has gone, `is_blocked` must look once more, since the peer may
    /// have done its part just before.
    pub(super) fn stalled(
        &self,
        wait: Wait,
        route: Route,
        since: Instant,
        is_blocked: impl FnOnce() -> bool,
    ) -> Result<()> {
        self.world.stalled(&Stall {
            peer: route.peer,
            collective: wait.collective,
            call: wait.call,
            since,
        })?;
        if self.is_gone(route) && is_blocked() {
            return Err(self
                .world
                .broken(route.peer, io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(())
    }

    /// Gives healthy work a moment to finish and to reach its peers. Returns whether it did. Replays of graphs
    /// cannot be seen from here.
    pub fn linger(&self) -> bool {
        let start = Instant::now();
        let has_failed = || {
            self.world.is_inherited() || self.world.check().is_err() || self.control().has_failed()
        };
        if !wait_until(GRACE, || has_failed() || !self.control().is_running()) || has_failed() {
            return false;
        }
        if !self.proxies.is_empty() {
            // No fence orders a block's last header before its note that it has finished.
            std::thread::sleep(Duration::from_millis(1));
        }
        self.await_delivery(GRACE.saturating_sub(start.elapsed()))
    }

    /// Waits until the peers on other hosts have what kernels have sent them. Returns whether they have.
    pub(super) fn await_delivery(&self, limit: Duration) -> bool {
        let links = &self.resources.links;
        links.request_delivery();
        self.wake_proxies();
        let is_delivered = || links.undelivered().all(|peer| self.world.has_left(peer));
        wait_until(limit, || is_delivered() || self.control().is_aborted()) && is_delivered()
    }

    /// Sleeps until another thread wakes it, at most for `time`.
    fn sleep(&self, time: Duration) {
        os::wait(&[(self.waker.handle(), Interest::Read)], time);
        self.waker.clear();
    }

    /// The body of the watchdog's thread.
    pub(super) fn run(&self) {
        let mut stalls = HashMap::new();
        let mut round_since = Instant::now();
        let failure = self.watch(&mut stalls, &mut round_since);
        // The rank that aborts has let its own work finish already, unless that was the replay of a graph.
        if let Err(Error::Aborted { rank }) = failure
            && (rank != self.world.rank() || self.control().has_graphs())
        {
            // A wait that began before the abort has had some of its grace. It still gets a moment, since the
            // aborting rank may have sent the awaited message just before.
            let aborted = Instant::now();
            let is_stuck =
                || aborted.elapsed() > 2 * TICK && self.has_outlasted_grace(&stalls, round_since);
            wait_until(GRACE, || {
                self.control().is_closed() || self.control().has_failed() || is_stuck()
            });
        }
        self.release_waits(failure.is_ok() && !self.control().has_failed());
    }

    /// Whether one of the waits that `watch` last saw still stands, and has lasted for [`GRACE`].
    fn has_outlasted_grace(
        &self,
        stalls: &HashMap<Route, KnownStall>,
        round_since: Instant,
    ) -> bool {
        let is_old = |report: Report| {
            stalls.get(&report.route).is_some_and(|stall| {
                (stall.end, stall.position) == (report.end, report.position)
                    && stall.since.elapsed() >= GRACE
            })
        };
        let is_same_round = self.control().round().load(Acquire) & RoundId::SEEN != 0;
        is_same_round && round_since.elapsed() >= GRACE || self.reports(REPORT_STALL).any(is_old)
    }

    /// Reports stalls until the world fails or the communicator closes.
    fn watch(
        &self,
        stalls: &mut HashMap<Route, KnownStall>,
        round_since: &mut Instant,
    ) -> Result<()> {
        while !self.control().is_closed() {
            self.check()?;
            self.inspect_kernels(stalls)?;
            self.inspect_stream(round_since)?;
            self.sleep(TICK);
        }
        Ok(())
    }

    /// Ends every wait, for as long as a call or a graph could still begin one.
    fn release_waits(&self, mut warns_of_replays: bool) {
        let control = self.control();
        let mut backoff = Backoff::polling();
        let mut round = 0;
        while !control.is_closed() || control.has_graphs() {
            control.abort();
            // A stream closes each gate that it passes, so the gates are opened again and again.
            for (peer, link) in self.resources.links.iter() {
                for (gates, gate) in link
                    .memory_gates
                    .iter()
                    .flat_map(|gates| Gate::all(peer).map(move |gate| (gates, gate)))
                {
                    gates.word(gate).store(FULL | EMPTY, Release);
                }
            }
            if control.has_failed() && std::mem::take(&mut warns_of_replays) {
                warn(
                    "a CUDA graph was launched after its communicator was dropped, so its calls left their outputs unwritten",
                );
            }
            if std::mem::replace(&mut round, control.round().load(Acquire)) != round {
                backoff = Backoff::polling();
            }
            match round & RoundId::WAITING != 0 || round != 0 && backoff.since().elapsed() < TICK {
                true => _ = backoff.pause(),
                false => self.sleep(TICK),
            }
        }
    }

    /// Reports the stalls of kernels that have lasted since the last look.
    fn inspect_kernels(&self, known: &mut HashMap<Route, KnownStall>) -> Result<()> {
        let mut earlier = std::mem::take(known);
        for report in self.reports(REPORT_STALL) {
            let Report {
                route,
                end,
                position,
                commands,
                ..
            } = report;
            let same = earlier
                .remove(&route)
                .filter(|stall| (stall.end, stall.position) == (end, position));
            let Some((mut stall, wait)) = same.zip(self.wait_in(&report)) else {
                known.insert(
                    route,
                    KnownStall {
                        end,
                        position,
                        since: Instant::now(),
                        poll_request: None,
                    },
                );
                continue;
            };
            let has_looked_again = || {
                commands
                    >= *stall
                        .poll_request
                        .get_or_insert_with(|| self.control().request_poll())
            };
            self.stalled(wait, route, stall.since, has_looked_again)?;
            known.insert(route, stall);
        }
        // A report that is being rewritten cannot be read, but its stall goes on.
        let still_stands = |stall: &KnownStall| self.report_kind(stall.end) == REPORT_STALL;
        known.extend(earlier.into_iter().filter(|(_, stall)| still_stands(stall)));
        Ok(())
    }

    /// Reports the closed gates of the stream's round, if the stream has not moved since the last look.
    fn inspect_stream(&self, since: &mut Instant) -> Result<()> {
        let round = self.control().round();
        let word = round.load(Acquire);
        if word & RoundId::WAITING == 0 {
            return Ok(());
        }
        if word & RoundId::SEEN == 0 {
            *since = Instant::now();
            let _ = round.compare_exchange(word, word | RoundId::SEEN, AcqRel, Acquire);
            return Ok(());
        }
        let Some(note) = lock(&self.notes).of(word).cloned() else {
            return Ok(());
        };
        let is_blocked = |gate: Gate| {
            let gates = self
                .resources
                .links
                .to(gate.route.peer)
                .memory_gates
                .as_ref();
            gates.is_some_and(|gates| !gates.is_open(gate)) && round.load(Acquire) == word
        };
        let mut closed = note.gates.iter().filter(|&&gate| is_blocked(gate));
        closed
            .try_for_each(|&gate| self.stalled(note.wait, gate.route, *since, || is_blocked(gate)))
    }
}

/// Says whether `is_over` became true within `limit`.
fn wait_until(limit: Duration, is_over: impl Fn() -> bool) -> bool {
    let mut backoff = Backoff::polling();
    while !is_over() {
        if backoff.since().elapsed() >= limit {
            return false;
        }
        backoff.pause();
    }
    true
}
