//! Heartbeats, and what follows when they stop.

use std::time::Instant;

use super::{Control, RECORD_DEPTH};
use crate::bootstrap::message::{Message, encode};
use crate::control::shared::Presence;
use crate::control::stall::{Status, find_mismatch};
use crate::types::call::Call;
use crate::types::error::Error;

impl Control {
    /// Tells every peer that this rank is alive, and what it is doing.
    pub(super) fn beat(&mut self, now: Instant) {
        // Calls that needed nothing of each other are compared only here.
        let fresh = self.shared.history.begun() - self.begun_at_last_beat;
        let record = self
            .shared
            .history
            .record(fresh.clamp(1, RECORD_DEPTH as u64) as usize);
        let mut state = self.shared.lock();
        if std::mem::replace(&mut self.begun_at_last_beat, record.begun) != record.begun {
            state.progressed = now;
        }
        let status = Status {
            record,
            waits: state.waits(now),
            idle: now - state.progressed,
        };
        drop(state);
        let frame = encode(&Message::Heartbeat(status));
        let channels = self
            .lines
            .iter_mut()
            .filter_map(|line| line.channel.as_mut());
        channels
            .filter(|channel| channel.is_flushed())
            .for_each(|it| it.send(&self.connector.poller, &frame));
    }

    /// The first of `peer`'s numbered calls that differs from ours.
    pub(super) fn compare(
        &self,
        peer: usize,
        calls: impl Iterator<Item = (u64, Call)>,
    ) -> Option<Error> {
        find_mismatch(
            (self.rank, |sequence| self.shared.history.recall(sequence)),
            (peer, calls),
        )
    }

    /// Compares our calls with the last ones of the ranks that have left, which send no more heartbeats.
    pub(super) fn audit(&mut self) {
        let state = self.shared.lock();
        let mismatch =
            state
                .peers
                .iter()
                .enumerate()
                .find_map(|(peer, known)| match &known.presence {
                    Presence::Left(record) => self.compare(peer, record.calls()),
                    Presence::Here | Presence::Lost => None,
                });
        drop(state);
        if let Some(mismatch) = mismatch {
            self.fail(mismatch);
        }
    }

    /// Gives up on peers that have been silent too long, and on dials that get nowhere.
    pub(super) fn check_liveness(&mut self, now: Instant) {
        let (state, limit) = (self.shared.lock(), self.shared.timeouts.silence);
        let age = |instant: Instant| now - instant.max(state.awake_since);
        let is_quiet_for = |peer: usize, time| {
            self.lines[peer].channel.is_some() && age(state.peers[peer].heard) > time
        };
        let silent: Vec<_> = self
            .peers()
            .filter(|&peer| is_quiet_for(peer, limit))
            .collect();
        // Heartbeats are not in step, so peers that fell silent together reach the limit one by one.
        let hears_nobody = self.peers().all(|peer| is_quiet_for(peer, limit / 2));
        let stuck = self
            .connector
            .dials()
            .find(|dial| age(dial.started) > self.connect_limit());
        let stuck = stuck.map(|dial| (dial.target.peer, dial.report()));
        drop(state);

        let rank = self.rank;
        if !silent.is_empty() && hears_nobody && self.lines.len() > 2 {
            self.fail(Error::Lost {
                rank,
                cause: format!("it is cut off: it heard no other rank for {limit:.1?}"),
            });
        }
        for peer in silent {
            self.lose(
                peer,
                format!(
                    "rank {rank} heard nothing from it for {limit:.1?}; it is stopped or cut off"
                ),
            );
        }
        if let Some((peer, report)) = stuck {
            self.connector.retain_dials(|dial| dial.target.peer != peer);
            self.fail(self.unreachable(peer, &report));
        }
    }
}
