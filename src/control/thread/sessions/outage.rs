//! When to dial a peer process that is needed and has no control connection, and when to give it up.

use std::time::{Duration, Instant};

/// The pause between two dials doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A dial that meets a listener just as its process ends can go unanswered: Linux may drop the request, or complete
/// it and then forget the connection. So after a connection has ended, a second dial follows after this time.
const SECOND_DIAL_AFTER: Duration = Duration::from_millis(100);
/// How long a peer that has closed its connection, and that we cannot dial, has to connect again.
const RETURN_LIMIT: Duration = Duration::from_millis(500);
/// How long a peer's port may refuse connections while there is no evidence yet that the peer has ended.
const EVIDENCE_LIMIT: Duration = Duration::from_secs(2);

pub(super) struct Outage {
    /// When to dial; `None` while a dial is running.
    dial_at: Option<Instant>,
    has_dialled: bool,
    needs_second_dial: bool,
    pause: Duration,
    /// When the peer's machine was last known to answer.
    answered: Instant,
    /// When the peer closed the last connection in good order, if it did and we have never dialled it.
    closed: Option<Instant>,
    /// When a dial was first refused.
    refused: Option<Instant>,
    /// Why the last dial failed.
    report: Option<String>,
}

impl Outage {
    /// An outage whose first dial is `due`.
    pub fn new(due: Instant) -> Self {
        Self {
            dial_at: Some(due),
            has_dialled: false,
            needs_second_dial: false,
            pause: FIRST_PAUSE,
            answered: due,
            closed: None,
            refused: None,
            report: None,
        }
    }

    /// Brings the first dial forward to `due`, unless it has started.
    pub fn dial_by(&mut self, due: Instant) {
        if !self.has_dialled {
            self.dial_at = self.dial_at.map(|at| at.min(due));
            self.answered = self.answered.min(due);
        }
    }

    /// The outage began with the end of a connection. If `awaits_return`, the peer must make the next one soon.
    pub fn note_disconnection(&mut self, awaits_return: bool) {
        self.closed = awaits_return.then(Instant::now);
        self.needs_second_dial = true;
    }

    /// When the next dial or deadline is due.
    pub fn next_event(&self) -> Option<Instant> {
        let deadline = self.closed.map(|closed| closed + RETURN_LIMIT);
        self.dial_at.into_iter().chain(deadline).min()
    }

    /// Returns whether a dial is due. The caller then starts it.
    pub fn take_dial(&mut self, now: Instant) -> bool {
        if self.dial_at.take_if(|at| *at <= now).is_none() {
            return false;
        }
        self.has_dialled = true;
        if std::mem::take(&mut self.needs_second_dial) {
            self.dial_at = Some(now + SECOND_DIAL_AFTER);
        }
        true
    }

    pub fn note_failed_dial(&mut self, report: &str) {
        self.dial_at = Some(Instant::now() + self.pause);
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        self.report = Some(report.to_owned());
    }

    /// Notes that a dial was refused. Returns whether evidence of the peer's end is still worth waiting for.
    pub fn note_refusal(&mut self) -> bool {
        self.refused.get_or_insert_with(Instant::now).elapsed() < EVIDENCE_LIMIT
    }

    /// Returns `true` once, when a peer that closed its connection has had its time to make another.
    pub fn take_missed_return(&mut self, now: Instant) -> bool {
        let is_over = |closed: &mut Instant| now >= *closed + RETURN_LIMIT;
        self.closed.take_if(is_over).is_some()
    }

    /// The time before `now` does not count as silence.
    pub fn note_answer(&mut self, now: Instant) {
        self.answered = self.answered.max(now);
    }

    /// For how long the peer's machine has not answered.
    pub fn silence(&self, now: Instant) -> Option<Duration> {
        (self.answered < now).then(|| now - self.answered)
    }

    pub fn report(&self) -> Option<String> {
        self.report.clone()
    }
}
