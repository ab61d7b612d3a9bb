//! The watchdog's thread: it reports stalls, and ends the waits once the communicator has failed.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

use super::health::{GRACE, Watchdog};
use super::reports::{Report, report_kind, reports};
use super::round_notes::RoundId;
use crate::control::warn;
use crate::cuda::control_block::wait_until;
use crate::cuda::driver::api::lock;
use crate::cuda::layout::REPORT_STALL;
use crate::cuda::transport::gate::{EMPTY, FULL, Gate};
use crate::cuda::transport::geometry::Route;
use crate::os::{self, Interest};
use crate::transport::backoff::Backoff;
use crate::types::error::{Error, Result};

const TICK: Duration = Duration::from_millis(25);

/// A kernel's stall that the watchdog has seen before.
struct KnownStall {
    end: usize,
    message: u32,
    since: Instant,
    /// The request to poll again that was made when the peer was first known to have gone.
    poll_request: Option<u32>,
}

impl Watchdog {
    /// The body of the watchdog's thread.
    pub(in crate::cuda) fn run(&self) {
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
        if self.control().is_closed() && !self.control().has_failed() {
            self.await_late_replay();
        }
        self.release_waits();
    }

    /// After the communicator was dropped, waits until its graphs are destroyed or a replay needs a peer. Such a
    /// replay is reported before its waits are ended, so nobody can see its outputs first.
    fn await_late_replay(&self) {
        let control = self.control();
        let needs_a_peer = || {
            control.has_failed()
                || control.round().load(Acquire) & RoundId::WAITING != 0
                || reports(&self.resources, REPORT_STALL).next().is_some()
        };
        while control.has_graphs() {
            if needs_a_peer() {
                let rank = self.world.rank();
                let why = format!(
                    "rank {rank} launched a CUDA graph after dropping its communicator, so the outputs of the \
                     graph's calls mean nothing; keep the communicator until the graph's last launch"
                );
                warn(&why);
                let _ = self.late_replay.set(Error::Invalid(why));
                return;
            }
            self.sleep(TICK);
        }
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

    /// Reports the stalls of kernels that have lasted since the last look.
    fn inspect_kernels(&self, known: &mut HashMap<Route, KnownStall>) -> Result<()> {
        let mut earlier = std::mem::take(known);
        for report in reports(&self.resources, REPORT_STALL) {
            let Report {
                route,
                end,
                message,
                commands,
                ..
            } = report;
            let same = earlier
                .remove(&route)
                .filter(|stall| (stall.end, stall.message) == (end, message));
            let Some((mut stall, wait)) = same.zip(self.wait_in(&report)) else {
                known.insert(
                    route,
                    KnownStall {
                        end,
                        message,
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
        let still_stands =
            |stall: &KnownStall| report_kind(&self.resources, stall.end) == REPORT_STALL;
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

    /// Whether one of the waits that `watch` last saw still stands, and has lasted for [`GRACE`].
    fn has_outlasted_grace(
        &self,
        stalls: &HashMap<Route, KnownStall>,
        round_since: Instant,
    ) -> bool {
        let is_old = |report: Report| {
            stalls.get(&report.route).is_some_and(|stall| {
                (stall.end, stall.message) == (report.end, report.message)
                    && stall.since.elapsed() >= GRACE
            })
        };
        let is_same_round = self.control().round().load(Acquire) & RoundId::SEEN != 0;
        is_same_round && round_since.elapsed() >= GRACE
            || reports(&self.resources, REPORT_STALL).any(is_old)
    }

    /// Ends every wait, for as long as a call or a graph could still begin one.
    fn release_waits(&self) {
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
            if std::mem::replace(&mut round, control.round().load(Acquire)) != round {
                backoff = Backoff::polling();
            }
            match round & RoundId::WAITING != 0 || round != 0 && backoff.since().elapsed() < TICK {
                true => _ = backoff.pause(),
                false => self.sleep(TICK),
            }
        }
    }

    /// Sleeps until another thread wakes it, at most for `time`.
    fn sleep(&self, time: Duration) {
        os::wait(&[(self.waker.handle(), Interest::Read)], time);
        self.waker.clear();
    }
}
