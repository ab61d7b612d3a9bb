//! How a world fails: what executors report, and the error that they get back.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::shared::Presence;
use super::stall::{Wait, find_mismatch, find_straggler};
use super::thread::{damage, describe_break};
use super::{WARN_AFTER, World, inherited, warn};
use crate::types::call::Call;
use crate::types::error::{Error, Result};

/// How long a caller waits for the control thread to send its failure to the peers.
const ANNOUNCE_LIMIT: Duration = Duration::from_millis(200);
/// How long a broken wire waits for the control plane to explain it.
const EXPLAIN_LIMIT: Duration = Duration::from_millis(500);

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
    /// The failure that ended this world, if one has. A forked child is refused here too.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.shared.has_failed() || self.is_inherited() {
            self.failure()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn failure(&self) -> Result<()> {
        self.check_process()?;
        self.reported.store(true, Relaxed);
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the world on every rank. Returns the first failure, which need not be `error`.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        if self.is_inherited() {
            return inherited();
        }
        self.reported.store(true, Relaxed);
        let shared = &self.shared;
        let first = shared
            .failure
            .get_or_init(|| error.into_fatal(self.rank()))
            .clone();
        shared.waker.ring();
        let limit = if self.size() > 1 {
            ANNOUNCE_LIMIT
        } else {
            Duration::ZERO
        };
        if shared
            .watch(limit, |_| shared.has_failed().then_some(()))
            .is_none()
        {
            shared.publish_failure();
        }
        first
    }

    /// Ends the world on every rank, from any thread.
    pub(crate) fn abort(&self) {
        self.fail(Error::Aborted { rank: self.rank() });
    }

    /// Ends the world because a wire to `peer` broke. That is often a mere effect, so the control plane is
    /// given a moment to bring the cause.
    #[cold]
    pub(crate) fn broken(&self, peer: usize, error: io::Error) -> Error {
        if self.is_inherited() {
            return inherited();
        }
        if let Some(damage) = damage(self.rank(), peer, &error) {
            return self.fail(damage);
        }
        self.shared.watch(EXPLAIN_LIMIT, |state| {
            (self.shared.has_failed() || state.is_gone(peer)).then_some(())
        });
        self.fail(match self.has_left(peer) {
            true => self.explain_absence(peer),
            false => Error::Lost {
                rank: peer,
                cause: describe_break(&error),
            },
        })
    }

    /// Why `peer`, which has left, did not do its part.
    pub(crate) fn explain_absence(&self, peer: usize) -> Error {
        let record = self.shared.lock().peers[peer].status.record.clone();
        find_mismatch(
            (self.rank(), |sequence| self.recall(sequence)),
            (peer, record.calls()),
        )
        .unwrap_or_else(|| {
            let cause = format!(
                "it left while rank {} still needed it; {}",
                self.rank(),
                record.describe_last()
            );
            Error::Lost { rank: peer, cause }
        })
    }

    /// To be called before each sleep, and at least every 100 ms, for each peer that a call waits for.
    /// An error means that the wait is hopeless, and that the world has failed.
    pub(crate) fn stalled(&self, stall: &Stall) -> Result<()> {
        self.check()?;
        let wait = Wait {
            peer: stall.peer,
            collective: stall.collective,
            call: stall.call,
        };
        if let Some(departed_rank) = self.departed_rank(wait) {
            return Err(self.fail(self.explain_absence(departed_rank)));
        }

        let (timeouts, now) = (&self.shared.timeouts, Instant::now());
        let mut state = self.shared.lock();
        let age = state.note_wait(wait, now);
        state.progressed = state.progressed.max(stall.since);
        if self.size() > 1 && now - state.pulse > timeouts.lapse() {
            return Ok(()); // This process has just been resumed, and its knowledge is stale.
        }
        if age < timeouts.lapse().min(timeouts.timeout / 2) {
            return Ok(()); // An old call has only now come to need this peer, whose heartbeat is older.
        }
        let waited = now - stall.since.max(state.awake_since);
        let is_late = waited >= timeouts.timeout;
        if !is_late
            && (waited < WARN_AFTER || state.warned.is_some_and(|warned| warned > stall.since))
        {
            return Ok(());
        }
        let limit = if is_late {
            timeouts.timeout
        } else {
            WARN_AFTER
        };
        let Some((rank, why)) =
            find_straggler(self.rank(), wait, &state.views(timeouts, now), limit)
        else {
            return Ok(());
        };
        state.warned = Some(now);
        drop(state);
        let detail = format!("no progress for {waited:.1?}: {why}");
        if is_late {
            return Err(self.fail(Error::Timeout { rank, detail }));
        }
        warn(&detail);
        Ok(())
    }

    /// A rank that left without beginning the awaited collective, or having begun another in its place.
    fn departed_rank(&self, wait: Wait) -> Option<usize> {
        let sequence = wait.collective?;
        self.shared
            .lock()
            .peers
            .iter()
            .position(|peer| match &peer.presence {
                Presence::Left(record) => {
                    record.begun <= sequence
                        || record
                            .calls()
                            .any(|(n, call)| n == sequence && call != wait.call)
                }
                Presence::Here | Presence::Lost => false,
            })
    }
}
