//! What any thread can ask about a rank's GPU work: whether it has failed and why, and whether it has been delivered.

use std::io;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::reports::{CAPTURED_NUMBER, Report, reports};
use super::round_notes::{RoundId, RoundNote, RoundNotes, Wait};
use crate::control::{Stall, World, mismatch};
use crate::cuda::control_block::{ControlBlock, wait_until};
use crate::cuda::driver::api::lock;
use crate::cuda::layout::REPORT_MISMATCH;
use crate::cuda::resources::Resources;
use crate::cuda::transport::geometry::{Direction, Route};
use crate::os::Waker;
use crate::types::call::Call;
use crate::types::error::{Error, Result};

/// How long healthy work may go on after an abort. Some libraries abort on an ordinary drop.
pub(super) const GRACE: Duration = Duration::from_millis(500);
/// How long a peer that has failed gets to say why. It may first have to ask a third rank.
const CAUSE_LIMIT: Duration = Duration::from_millis(2500);

pub(crate) struct Watchdog {
    pub(in crate::cuda) world: Arc<World>,
    pub(super) resources: Arc<Resources>,
    /// The control blocks of all ranks, if they use each other's buffers directly.
    partners: Vec<Arc<ControlBlock>>,
    pub(super) notes: Mutex<RoundNotes>,
    pub(super) waker: Arc<Waker>,
    proxies: Vec<Arc<Waker>>,
    /// The error of a graph that was launched after the communicator was dropped.
    pub(super) late_replay: OnceLock<Error>,
}

impl Watchdog {
    pub(in crate::cuda) fn new(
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
            late_replay: OnceLock::new(),
        })
    }

    pub(super) fn control(&self) -> &ControlBlock {
        &self.resources.control
    }

    pub(in crate::cuda) fn wake_proxies(&self) {
        self.proxies.iter().for_each(|waker| waker.wake());
    }

    /// Tells the rank's threads that the communicator is gone. Returns whether graphs of it still exist.
    pub(in crate::cuda) fn close(&self) -> bool {
        self.control().close();
        self.wake_proxies();
        self.waker.wake();
        self.control().has_graphs()
    }

    /// Takes note of a round whose stream will wait at gates.
    pub(in crate::cuda) fn note_round(&self, note: RoundNote, is_captured: bool) -> RoundId {
        let mut notes = lock(&self.notes);
        match is_captured {
            true => notes.add_captured(note),
            false => notes.add(note, self.control().round().load(Acquire)),
        }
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
        let cause = |error| self.late_replay.get().cloned().unwrap_or(error);
        self.world.check().map_err(cause)?;
        if has_failed {
            Err(self.explain())
        } else {
            Ok(())
        }
    }

    pub(super) fn wait_in(&self, report: &Report) -> Option<Wait> {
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
        let mismatch = || reports(&self.resources, REPORT_MISMATCH).next();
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
    pub(in crate::cuda) fn stalled(
        &self,
        wait: Wait,
        route: Route,
        since: Instant,
        is_blocked: impl FnOnce() -> bool,
    ) -> Result<()> {
        let stall = Stall {
            peer: route.peer,
            collective: wait.collective,
            call: wait.call,
            since,
        };
        self.world
            .stalled_because(&stall, self.resources.device.held_up())?;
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
    pub(in crate::cuda) fn await_delivery(&self, limit: Duration) -> bool {
        let links = &self.resources.links;
        links.request_delivery();
        self.wake_proxies();
        let is_delivered = || links.undelivered().all(|peer| self.world.has_left(peer));
        wait_until(limit, || is_delivered() || self.control().is_aborted()) && is_delivered()
    }
}
