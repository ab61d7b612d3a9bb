//! What is done for every session once a second, and how long each peer's machine has been silent.

use std::time::{Duration, Instant};

use super::Sessions;
use super::sentinels::Evidence;
use super::session::Frame;

/// A connection that neither end has needed for this long is closed.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
/// How long messages wait for a new connection's sentinel.
const HOLD_LIMIT: Duration = Duration::from_millis(500);

/// A peer whose machine has not answered for some time.
pub(in crate::control::thread) struct Silence {
    pub identity: u64,
    pub duration: Duration,
    /// What came of dialling it, if it has no connection.
    pub report: Option<String>,
}

impl Sessions {
    /// To be called about once a second: sends the acknowledgements that are due, offers to close idle
    /// connections, replaces broken sentinels, and returns the peers whose machines do not answer.
    /// `is_answering` says whether a running dial has reached the peer's machine.
    pub fn check(&mut self, now: Instant, is_answering: impl Fn(u64) -> bool) -> Vec<Silence> {
        let mut silences = Vec::new();
        for (&identity, outage) in &mut self.outages {
            if is_answering(identity) {
                outage.note_answer(now);
            }
            if let Some(duration) = outage.silence(now) {
                silences.push(Silence {
                    identity,
                    duration,
                    report: outage.report(),
                });
            }
        }
        let mut without_sentinel = Vec::new();
        for (&identity, session) in &mut self.sessions {
            let needs_sentinel = session.needs_sentinel();
            let is_needed = session.is_needed();
            let is_unused = session.last_used.is_none_or(|at| now > at + IDLE_LIMIT);
            let Some(connection) = &mut session.connection else {
                if !is_needed {
                    self.sentinels.release(identity);
                }
                continue;
            };
            if self.sentinels.check(identity) != Evidence::Pending && needs_sentinel {
                without_sentinel.push(identity);
            }
            connection.held_since.take_if(|at| now > *at + HOLD_LIMIT);
            if is_needed && let Some(duration) = connection.stream.socket().unanswered_for() {
                let report = None;
                silences.push(Silence {
                    identity,
                    duration,
                    report,
                });
            }
            let is_idle = !is_needed && is_unused;
            let was_idle = std::mem::replace(&mut connection.has_said_idle, is_idle);
            if !session.write((is_idle && !was_idle).then_some(Frame::Idle)) {
                self.blocked.insert(identity);
            }
        }
        for identity in without_sentinel {
            self.dial_sentinel(identity);
        }
        silences
    }

    /// This process has been stopped for a while. That time is held against no peer.
    pub fn resumed(&mut self, now: Instant) {
        for outage in self.outages.values_mut() {
            outage.note_answer(now);
        }
    }

    /// Asks every needed peer for an acknowledgement, which shows sooner than a probe who else is silent.
    pub fn ping_all(&mut self) {
        for (&identity, session) in self.sessions.iter_mut().filter(|(_, it)| it.is_needed()) {
            if !session.write(Some(Frame::Ping)) {
                self.blocked.insert(identity);
            }
        }
    }
}
