//! When a wait has lasted too long.
//!
//! The timeout counts from the last progress of the transfers that are waited for. Other traffic does not reset it.

use std::time::{Duration, Instant};

use super::state::State;
use super::transfer::{Envelope, Transfer, TransferId};
use crate::control::Stall;
use crate::host::LONGEST_SLEEP;
use crate::types::error::{Error, Result};

/// A message from any source may be due from a rank that has crashed. The wait fails after this long without one.
const WAIT_AFTER_CRASH: Duration = Duration::from_secs(5);

/// Measuring a wait's progress visits all its transfers, so it is done at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(10);

/// Gives a figure that changes whenever the transfers of a wait make progress.
pub(super) type Progress<'p> = &'p dyn Fn(&mut State) -> u64;

/// The progress of a wait for a message that has not begun to arrive.
pub(super) const NO_PROGRESS: Progress = &|_| 0;

/// What a caller is still waiting for after one turn.
pub(super) struct Blocked {
    /// The rank without which the wait cannot end, if there is one such rank.
    pub peer: Option<usize>,
    /// Whether it waits for a message from any source.
    pub accepts_any: bool,
    pub envelope: Envelope,
    /// Whether any byte moved during the turn, for this wait or not.
    pub has_moved: bool,
}

/// The times of one wait. A short wait reads no clock.
#[derive(Default)]
pub(super) struct Clock {
    last: Option<Measurement>,
    /// When the caller was last asked whether to give up.
    asked: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Measurement {
    at: Instant,
    progress: u64,
    /// When that figure was first seen.
    since: Instant,
}

impl Clock {
    /// Ends the communicator if the wait has made no progress for too long. Says whether it may go on.
    #[cold]
    pub fn check(&mut self, state: &mut State, blocked: &Blocked, progress: Progress) -> bool {
        let now = Instant::now();
        let recent = self.last.filter(|last| now - last.at < PROGRESS_INTERVAL);
        let measurement = recent.unwrap_or_else(|| {
            let progress = progress(state);
            let unchanged = self.last.filter(|last| last.progress == progress);
            Measurement {
                at: now,
                progress,
                since: unchanged.map_or(now, |last| last.since),
            }
        });
        self.last = Some(measurement);
        state.check_timeout(blocked, measurement.since)
    }

    /// Whether it is time to ask the caller again whether to give up.
    pub fn is_poll_due(&mut self) -> bool {
        let asked = self.asked.get_or_insert_with(Instant::now);
        let is_due = asked.elapsed() >= LONGEST_SLEEP;
        if is_due {
            *asked = Instant::now();
        }
        is_due
    }
}

impl State {
    /// A figure that changes when one of these transfers finishes, or when bytes move on the link of one that is
    /// under way. Those bytes may belong to a payload that is ahead of it, but each brings its turn closer.
    pub fn progress_of(&mut self, ids: &[TransferId]) -> u64 {
        let mut progress_of_one = |id| {
            let Some(entry) = self.get(id).filter(|entry| entry.outcome.is_none()) else {
                return 1;
            };
            let moving_link = match entry.transfer {
                Transfer::Send(send) => Some(send.to).filter(|_| !entry.is_announced),
                Transfer::Receive(_) => entry.matched.map(|(message, _)| message.source),
            };
            moving_link.map_or(0, |peer| self.peers[peer].traffic())
        };
        let figures = ids.iter().map(|&id| progress_of_one(id));
        figures.fold(0, u64::wrapping_add)
    }

    /// Ends the communicator if a wait that has made no progress `since` is hopeless. Says whether it may go on.
    pub fn check_timeout(&mut self, blocked: &Blocked, since: Instant) -> bool {
        let outcome = match blocked.peer.filter(|&peer| peer != self.world.rank()) {
            Some(peer) => self.world.stalled(&Stall {
                peer,
                collective: None,
                call: blocked.envelope.call(),
                since,
            }),
            None => self.check_wait_without_peer(blocked, since),
        };
        outcome.inspect_err(|error| self.end_all(error)).is_ok()
    }

    /// The timeout of a wait for any rank, or for another thread of this one.
    fn check_wait_without_peer(&self, blocked: &Blocked, since: Instant) -> Result<()> {
        let world = &self.world;
        let waited = world.awake_for(since);
        if blocked.accepts_any
            && waited >= WAIT_AFTER_CRASH.min(world.timeout())
            && let Some(crashed) = world.first_crash()
        {
            return Err(world.fail(world.explain_absence(crashed)));
        }
        if waited < world.timeout() {
            return Ok(());
        }
        let rank = world.rank();
        let mut present =
            (0..world.size()).filter(|&other| other != rank && !world.has_left(other));
        let source = blocked.peer.map_or("any rank", |_| "itself");
        let call = blocked.envelope.call();
        Err(world.fail(Error::Timeout {
            rank: blocked.peer.or_else(|| present.next()).unwrap_or(rank),
            detail: format!(
                "no progress for {waited:.1?}: rank {rank} waits for {source} in {call}, and no matching message \
                 has come"
            ),
        }))
    }
}
