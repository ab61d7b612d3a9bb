//! Why a call is not moving: comparing calls, and following the chain of waiting ranks to its end.
//!
//! A rank that has waited for a while sends an inquiry to the peer that it waits for, at every tick. If that
//! peer waits for nobody or does not answer, it is the end of a chain. The rank then starts a [`Trace`],
//! which travels back along the chain: each rank adds its own wait, and passes it to the ranks that wait for
//! it. So a rank sends a few messages in each tick, however long the chain is.
//!
//! Ranks that wait in a cycle have no end. They start open traces, and of those only the one with the highest
//! priority is passed on. When it comes back to its origin, the cycle has been found.

use std::collections::BTreeMap;
use std::time::Duration;

use super::message::{Action, Message};
use super::trace::{Activity, ChainEnd, Status, Trace, Wait};
use super::view::View;
use crate::control::history::{RECORD_DEPTH, Record, needs_every_rank};
use crate::types::call::{Call, Collective, Extent};

/// How long an inquiry or a trace counts as recent. Ticks are at most a second apart.
const RECENT: Duration = Duration::from_millis(2500);
/// A peer that leaves an inquiry unanswered for this long is described as stopped.
const ANSWER_LIMIT: Duration = Duration::from_millis(700);

/// A peer that this rank has sent an inquiry to.
#[derive(Default)]
struct Inquiry {
    /// When the inquiry that it has not answered was sent.
    unanswered_since: Option<Duration>,
    /// Its last answer, and when that came.
    answer: Option<(Status, Duration)>,
}

pub(super) struct Stalls {
    activity: Activity,
    /// When this rank last began a collective or moved data.
    progressed: Duration,
    /// How many collectives it had begun at the last tick.
    begun: u64,
    inquiries: BTreeMap<usize, Inquiry>,
    /// The ranks that wait for this one, with their waits and the times of their last inquiries.
    waiters: BTreeMap<usize, (Wait, Duration)>,
    /// When this rank last passed on another rank's trace. It starts no open trace while those keep coming.
    passed_on: Option<Duration>,
}

impl Stalls {
    pub fn new(now: Duration) -> Self {
        Self {
            activity: Activity::default(),
            progressed: now,
            begun: 0,
            inquiries: BTreeMap::new(),
            waiters: BTreeMap::new(),
            passed_on: None,
        }
    }

    /// Compares calls with the neighbours, and follows the waits in `activity`.
    pub fn tick(&mut self, view: &mut View, activity: Activity, now: Duration) {
        let begun = view.history.begun();
        let fresh = begun - std::mem::replace(&mut self.begun, begun);
        let idle = if fresh > 0 {
            Duration::ZERO
        } else {
            activity.idle
        };
        self.progressed = self.progressed.max(now.saturating_sub(idle));
        self.activity = activity;
        self.waiters.retain(|_, (_, at)| now < *at + RECENT);

        // Calls that needed nothing of each other are compared only here.
        if fresh > 0 {
            let status = self.status(
                view,
                RECORD_DEPTH.min(fresh as usize),
                self.first_wait(),
                now,
            );
            view.flood(&Message::Status(status), None);
        }
        self.check_departures(view);
        for wait in self.activity.waits.clone() {
            self.follow(view, wait, now);
        }
        // A receive from any rank must learn when all the others have departed.
        if view.remaining_neighbours().next().is_none() {
            view.begin_repairs();
        }
    }

    /// Asks `peer` for its status, unless it has yet to answer the last inquiry.
    pub fn inquire(&mut self, view: &mut View, peer: usize, now: Duration) {
        if !view.is_peer(peer) || view.has_departed(peer) {
            return;
        }
        let inquiry = self.inquiries.entry(peer).or_default();
        if inquiry.unanswered_since.is_none() {
            inquiry.unanswered_since = Some(now);
            let status = self.status(view, RECORD_DEPTH, self.wait_for(peer), now);
            view.send(peer, Message::Inquiry(status));
        }
    }

    fn status(&self, view: &View, depth: usize, wait: Option<Wait>, now: Duration) -> Status {
        let record = view.history.record(depth);
        let has_begun_more = record.begun != self.begun;
        Status {
            record,
            wait,
            idle: match has_begun_more {
                true => Duration::ZERO,
                false => self.idle(now),
            },
            refusal: self.activity.refusal.clone(),
        }
    }

    fn idle(&self, now: Duration) -> Duration {
        now.saturating_sub(self.progressed)
    }

    fn wait_for(&self, peer: usize) -> Option<Wait> {
        let waits = &self.activity.waits;
        waits.iter().copied().find(|wait| wait.peer == peer)
    }

    fn first_wait(&self) -> Option<Wait> {
        self.activity.waits.first().copied()
    }

    pub fn receive_inquiry(
        &mut self,
        view: &mut View,
        from: usize,
        status: &Status,
        now: Duration,
    ) {
        self.compare_status(view, from, status);
        if let Some(wait) = status.wait {
            self.waiters.insert(from, (wait, now));
            self.check_departures(view);
        }
        // A rank that has just adopted us, or is not a neighbour, may not have heard of the failure yet.
        if let Some(error) = view.failure.clone() {
            view.send(from, Message::Failure(error));
        }
        let ours = self.status(view, RECORD_DEPTH, self.first_wait(), now);
        view.send(from, Message::Status(ours));
    }

    pub fn receive_status(&mut self, view: &mut View, from: usize, status: Status, now: Duration) {
        self.compare_status(view, from, &status);
        let Some(inquiry) = self.inquiries.get_mut(&from) else {
            return;
        };
        if inquiry.unanswered_since.take().is_none() {
            return;
        }
        let is_waiting = status.wait.is_some();
        view.actions
            .push_back(Action::Heard(from, status.record.begun));
        let mut kept = status;
        kept.record.latest.truncate(1);
        inquiry.answer = Some((kept, now));
        match self.wait_for(from) {
            Some(wait) if is_waiting => self.start_open_trace(view, wait, now),
            Some(wait) => self.start_trace(view, wait, None, now),
            None => {}
        }
    }

    fn compare_status(&self, view: &mut View, peer: usize, status: &Status) {
        // A peer that only sends may be far ahead of the call in which another waits.
        let awaited = status.wait.and_then(|it| Some((it.collective?, it.call)));
        if let Some(mismatch) = view.history.find_mismatch(view.rank, peer, awaited) {
            view.spread_failure(mismatch, None);
        }
        view.compare(peer, &status.record);
    }

    /// Fails if a departed rank made a different call, or is missed by this rank's last collective or by one
    /// that somebody waits in.
    fn check_departures(&self, view: &mut View) {
        if view.departed.is_empty() || view.has_failed() {
            return;
        }
        view.compare_with_departed();
        let theirs = self.waiters.values().map(|(wait, _)| wait);
        let waits = self.activity.waits.iter().chain(theirs);
        let mut calls = Vec::from_iter(waits.filter_map(|it| Some((it.collective?, it.call))));
        calls.extend(view.history.record(1).calls());
        let is_needed_by_all = |call: &Call| {
            let is_root = matches!(call.collective, Collective::Broadcast | Collective::Scatter)
                && usize::from(call.root) == view.rank;
            needs_every_rank(call) || is_root && matches!(call.extent, Extent::Count(1..))
        };
        let is_missed = |peer: usize, record: Option<&Record>| {
            calls.iter().any(|&(sequence, call)| match record {
                Some(record) => record.begun <= sequence,
                // It cannot have finished a call that this rank had not begun when it departed.
                None => view
                    .first_departures
                    .iter()
                    .flatten()
                    .any(|&(first, begun)| {
                        first == peer && begun <= sequence && is_needed_by_all(&call)
                    }),
            })
        };
        let mut departed = view.departed.iter();
        if let Some((&peer, departure)) = departed.find(|(peer, it)| is_missed(**peer, it.record()))
        {
            view.spread_failure(departure.explain(view.rank, &view.history, peer), None);
        }
    }

    /// Asks the peer of `wait` what it is doing, or starts a trace if it cannot say.
    fn follow(&mut self, view: &mut View, wait: Wait, now: Duration) {
        if view.has_departed(wait.peer) {
            return self.start_trace(view, wait, Some("has left".to_owned()), now);
        }
        self.inquire(view, wait.peer, now);
        let silent = self.silent_for(wait.peer, now);
        if silent > ANSWER_LIMIT {
            let state = format!(
                "has not answered for {silent:.1?}, so it is stopped or cut off, as at a breakpoint"
            );
            self.start_trace(view, wait, Some(state), now);
        }
    }

    fn silent_for(&self, peer: usize, now: Duration) -> Duration {
        let since = self.inquiries.get(&peer);
        let since = since.and_then(|inquiry| inquiry.unanswered_since);
        now.saturating_sub(since.unwrap_or(now))
    }

    /// Starts a trace that ends at the peer of `wait`. Its last answer describes it, unless `state` does.
    fn start_trace(&mut self, view: &mut View, wait: Wait, state: Option<String>, now: Duration) {
        let inquiry = self.inquiries.get(&wait.peer);
        let answer = inquiry.and_then(|inquiry| inquiry.answer.as_ref());
        let status = answer.map(|(status, _)| status);
        let idle = match answer {
            _ if view.has_departed(wait.peer) => self.idle(now),
            Some((status, at)) => status.idle.saturating_add(now.saturating_sub(*at)),
            None => self.silent_for(wait.peer, now),
        };
        let begun = status.map_or(0, |status| status.record.begun);
        let has_begun = wait.collective.is_some_and(|sequence| begun > sequence);
        let refusal = status.and_then(|status| status.refusal.as_ref());
        let refusal = refusal.filter(|_| !has_begun && state.is_none());
        let mut state = state.unwrap_or_else(|| match refusal {
            Some(refusal) => {
                format!("has not made that call; its last call was refused: {refusal}")
            }
            None if has_begun => "began that call but is not driving it on".to_owned(),
            None => "has not made that call".to_owned(),
        });
        if let Some(status) = status {
            state += &format!("; {}", status.record.describe_last());
        }
        let was_refused = refusal.is_some();
        let trace = Trace {
            chain: Vec::new(),
            length: 0,
            end: ChainEnd::Rank { state, was_refused },
            all_idle: idle,
            end_absent: if has_begun { Duration::ZERO } else { idle },
        };
        self.extend_trace(view, wait, trace, now);
    }

    fn start_open_trace(&mut self, view: &mut View, wait: Wait, now: Duration) {
        if self.passed_on.is_none_or(|at| now > at + RECENT) {
            let trace = Trace {
                chain: Vec::new(),
                length: 0,
                end: ChainEnd::Open(view.rank),
                all_idle: Duration::MAX,
                end_absent: Duration::ZERO,
            };
            self.extend_trace(view, wait, trace, now);
        }
    }

    pub fn receive_trace(&mut self, view: &mut View, from: usize, mut trace: Trace, now: Duration) {
        // A trace that is longer than any chain is going round a cycle that has formed since it started.
        let Some(wait) = self.wait_for(from).filter(|_| trace.length < 2 * view.size) else {
            return;
        };
        let is_followed = self.first_wait() == Some(wait);
        match trace.end {
            ChainEnd::Open(origin) if origin == view.rank && is_followed => {
                // The chain begins after this rank's wait, and ends with that wait.
                trace.end = ChainEnd::Cycle(origin);
                trace.chain.pop();
            }
            ChainEnd::Open(origin) if priority(origin) <= priority(view.rank) => return,
            ChainEnd::Cycle(origin) if origin == view.rank => return,
            _ if is_followed => self.passed_on = Some(now),
            _ => {}
        }
        self.extend_trace(view, wait, trace, now);
    }

    /// Adds this rank's `wait` to a trace, shows it to this rank's callers, and passes it on.
    fn extend_trace(&mut self, view: &mut View, wait: Wait, mut trace: Trace, now: Duration) {
        trace.prepend(wait);
        if !matches!(trace.end, ChainEnd::Open(_)) {
            view.actions.push_back(Action::Traced(trace.clone()));
        }
        if self.first_wait() != Some(wait) {
            return;
        }
        trace.all_idle = trace.all_idle.min(self.idle(now));
        if trace.length == 1 {
            // Sends do not show in a rank's own status, but they do in that of the rank that receives them.
            trace.end_absent = trace.end_absent.min(self.idle(now));
        }
        for &waiter in self.waiters.keys() {
            let message = Message::Trace(trace.clone());
            view.actions.push_back(Action::Send(waiter, message));
        }
    }
}

/// An order of the ranks that looks random. In it, a rank passes on O(log n) of a cycle's open traces.
fn priority(rank: usize) -> u64 {
    let mixed = (rank as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}
