//! How a communicator fails: what executors report, and the error that they get back.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use super::membership::{Departure, Wait};
use super::shared::State;
use super::world::{World, inherited};
use crate::bootstrap::rendezvous::WARN_AFTER;
use crate::log::warn;
use crate::transport::is_damage;
use crate::types::call::Call;
use crate::types::error::{Error, Result};

/// How long a broken link waits for the control plane to explain it, and how long for the peer to answer.
const EXPLAIN_LIMIT: Duration = Duration::from_millis(500);
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// How long a wait lasts before it is worth a warning, if it shows a mistake in the program.
const MISTAKE_AFTER: Duration = Duration::from_secs(3);

/// An executor's report that it cannot go on until a peer does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stall {
    pub peer: usize,
    /// The collective's sequence number; `None` for a send or a receive.
    pub collective: Option<u64>,
    pub call: Call,
    /// When it last made progress.
    pub since: Instant,
}

impl World {
    /// The failure that ended this communicator, if one has. A forked child is refused here too.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.shared.has_failed() || self.is_inherited() {
            self.failure()
        } else {
            Ok(())
        }
    }

    /// Whether the communicator has ended.
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.has_failed()
    }

    #[cold]
    fn failure(&self) -> Result<()> {
        self.check_process()?;
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the communicator on every rank. Returns the first failure, which need not be `error`.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        if self.is_inherited() {
            return inherited();
        }
        let error = error.into_fatal(self.rank());
        self.with(|participant| participant.membership.fail(error.clone()));
        self.shared.publish_failure(error.clone());
        self.failure().err().unwrap_or(error)
    }

    /// Ends the communicator on every rank, from any thread.
    pub(crate) fn abort(&self) {
        self.fail(Error::Aborted { rank: self.rank() });
    }

    /// Notes that a call was refused with `error`, so that ranks that wait for the call are told why.
    #[cold]
    pub(crate) fn refused(&self, error: Error) -> Error {
        if !error.is_fatal() && !self.is_inherited() {
            self.shared.lock().refusal = Some((error.to_string(), self.shared.history.begun()));
        }
        error
    }

    /// Ends the communicator because a link to `peer` broke. That is often a mere effect, so the peer is asked
    /// first, and the control plane is given a moment to bring the cause.
    #[cold]
    pub(crate) fn broken(&self, peer: usize, error: io::Error) -> Error {
        if self.is_inherited() {
            return inherited();
        }
        let rank = self.rank();
        if is_damage(&error) {
            let detail = error.to_string();
            return self.fail(Error::Damaged { rank, peer, detail });
        }
        let asked = Instant::now();
        self.with(|participant| participant.inquire(peer));
        let is_explained =
            |state: &State| self.shared.has_failed() || state.departures.contains_key(&peer);
        let has_answered = |state: &State| state.heard.get(&peer).is_some_and(|it| it.1 > asked);
        self.shared.watch(ANSWER_LIMIT, |state| {
            (is_explained(state) || has_answered(state)).then_some(())
        });
        // A peer that is leaving may close its links a moment before it says goodbye.
        self.shared
            .watch(EXPLAIN_LIMIT, |state| is_explained(state).then_some(()));
        let state = self.shared.lock();
        let is_explained = is_explained(&state);
        let has_answered = has_answered(&state);
        drop(state);
        if is_explained {
            return self.fail(self.explain_absence(peer));
        }
        let what = match error.kind() {
            ErrorKind::TimedOut => "the path between them no longer carries it".to_owned(),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                "something on the path between them reset it".to_owned()
            }
            _ => error.to_string(),
        };
        let detail = match has_answered {
            true => format!("{what}, though both ranks are alive"),
            false => format!("{what}, and rank {peer} does not answer"),
        };
        self.fail(Error::Disconnected { rank, peer, detail })
    }

    /// Whether `peer` is known to have left with a goodbye.
    pub(crate) fn has_said_goodbye(&self, peer: usize) -> bool {
        let state = self.shared.lock();
        matches!(state.departures.get(&peer), Some(Departure::Left(_)))
    }

    /// How long this process has been running since `start`.
    pub(crate) fn awake_for(&self, start: Instant) -> Duration {
        match self.mailbox {
            Some(_) => self.shared.awake_for(start),
            None => start.elapsed(), // No control thread notes when a rank on its own is stopped.
        }
    }

    /// A rank that has ended without a goodbye, if any has. Every rank learns of at least one.
    pub(crate) fn first_crash(&self) -> Option<usize> {
        if !self.shared.has_departures.load(Acquire) {
            return None;
        }
        let state = self.shared.lock();
        let mut departures = state.departures.iter();
        let crashed = departures.find(|(_, it)| it.is_abrupt());
        crashed.map(|(&rank, _)| rank)
    }

    /// Why `peer`, which has departed, did not do its part.
    pub(crate) fn explain_absence(&self, peer: usize) -> Error {
        // A peer that is no neighbour may have exited on an error that has not reached this rank yet.
        self.shared.watch(2 * EXPLAIN_LIMIT, |state| {
            let departure = state.departures.get(&peer);
            let is_unexplained = departure.is_some_and(Departure::is_unexplained);
            (self.shared.has_failed() || !is_unexplained).then_some(())
        });
        let departure = self.shared.lock().departures.get(&peer).cloned();
        let departure = departure.unwrap_or(Departure::Ended {
            is_abrupt: false,
            is_confirmed: false,
        });
        departure.explain(self.rank(), &self.shared.history, peer)
    }

    /// To be called before each sleep, and at least every 100 ms, for each peer that a call waits for.
    /// An error means that the wait is hopeless, and that the communicator has failed.
    pub(crate) fn stalled(&self, stall: &Stall) -> Result<()> {
        self.stalled_because(stall, None)
    }

    /// The same, with a likely cause on this rank for the warning and the timeout to name.
    pub(crate) fn stalled_because(&self, stall: &Stall, cause: Option<&str>) -> Result<()> {
        self.check()?;
        let wait = Wait {
            peer: stall.peer,
            collective: stall.collective,
            call: stall.call,
        };
        let now = Instant::now();
        let mut state = self.shared.lock();
        let age = state.note_wait(wait, now);
        state.progressed = state.progressed.max(stall.since);
        if age.is_zero() && wait.collective.is_some() && self.shared.has_departures.load(Acquire) {
            // The call may need the departed rank, and should not wait for a tick to learn that.
            drop(state);
            self.with(|participant| participant.tick(now, Duration::ZERO));
            return self.check();
        }

        let timeouts = self.shared.timeouts();
        if self.size() > 1 && now - state.pulse > timeouts.lapse() {
            return Ok(()); // This process has just been resumed, and what it knows is stale.
        }
        let since = stall.since.max(state.awake_since);
        let waited = now - since;
        let may_warn = state.warned.is_none_or(|warned| warned <= stall.since);
        let own_timeout = wait.collective.and_then(|it| state.own_timeout(it));
        let timeout = own_timeout.unwrap_or(timeouts.timeout);
        if waited < timeout && (waited < MISTAKE_AFTER || !may_warn) {
            return Ok(());
        }
        let trace = state.trace_of(wait, since);
        let stuck_for = match trace {
            Some((trace, at)) => trace.stuck_for().saturating_add(now - *at),
            // A trace comes within a few ticks, unless the chain keeps changing.
            None => age.saturating_sub(4 * timeouts.lapse()),
        };
        let stuck_for = stuck_for.min(waited);
        let trace = trace.map(|(trace, _)| trace);
        let warn_after = match trace.is_some_and(|trace| trace.shows_a_mistake()) {
            true => MISTAKE_AFTER,
            false => WARN_AFTER,
        };
        let is_late = stuck_for >= timeout;
        if !is_late && (stuck_for < warn_after || !may_warn) {
            if own_timeout.is_some() && trace.is_none() {
                // The ticks suit the communicator's timeout, which may be far longer.
                drop(state);
                self.with(|participant| participant.tick(now, Duration::ZERO));
            }
            return Ok(());
        }
        let chain = trace.map_or(wait.to_string(), |trace| trace.to_string());
        let rank = trace.and_then(|it| it.straggler()).unwrap_or(wait.peer);
        state.warned = Some(now);
        drop(state);
        let cause = cause.map_or(String::new(), |cause| format!("; {cause}"));
        let detail = format!(
            "no progress for {waited:.1?}: rank {} waits for {chain}{cause}",
            self.rank()
        );
        if is_late {
            return Err(self.fail(Error::Timeout { rank, detail }));
        }
        warn(&detail);
        Ok(())
    }

    /// Waits until every neighbour has begun as many collectives as this rank, and has compared them with its
    /// own. If any two ranks differ on a call, two neighbours do.
    pub(crate) fn finish(&self, interrupt: &mut dyn FnMut()) -> Result<()> {
        let begun = self.shared.history.begun();
        self.check()?;
        let neighbours = crate::bootstrap::graph::neighbours(self.rank(), self.size());
        let mut behind = if begun > 0 { neighbours } else { Vec::new() };
        let started = Instant::now();
        let mut warn_at = Some(started + WARN_AFTER);
        let mut pause = Duration::from_millis(1);
        while let Some(&first) = behind.first() {
            self.with(|it| behind.iter().for_each(|&peer| it.inquire(peer)));
            let mut left_early = None;
            self.shared.watch(pause, |state| {
                behind.retain(|peer| match state.departures.get(peer) {
                    None => state.heard.get(peer).is_none_or(|it| it.0 < begun),
                    Some(departure) => {
                        let is_short = departure.record().is_some_and(|it| it.begun < begun);
                        left_early = left_early.or(is_short.then_some(*peer));
                        false
                    }
                });
                (behind.is_empty() || self.shared.has_failed()).then_some(())
            });
            if let Some(peer) = left_early {
                return Err(self.fail(self.explain_absence(peer)));
            }
            pause = Duration::from_millis(100).min(2 * pause);
            interrupt();
            self.check()?;

            let rank = self.rank();
            let waited = self.shared.awake_for(started);
            let detail = || {
                format!(
                    "rank {rank} is closing after {begun} collectives, and has waited {waited:.1?} for rank \
                     {first} to begin the last of them"
                )
            };
            if waited > self.timeout() {
                let detail = detail();
                return Err(self.fail(Error::Timeout {
                    rank: first,
                    detail,
                }));
            }
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                warn(&detail());
            }
        }
        // A neighbour may have left before this rank made its last calls.
        self.with(|participant| participant.tick(Instant::now(), Duration::MAX));
        self.check()
    }
}
