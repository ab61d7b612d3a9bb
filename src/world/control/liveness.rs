//! Heartbeats, and what follows when they stop.

use std::time::Instant;

use super::Control;
use crate::error::Error;
use crate::world::message::{Message, encode};
use crate::world::stall::Status;

impl Control {
    /// Tells every peer that this rank is alive, and what it is doing.
    pub(super) fn beat(&mut self, now: Instant) {
        let record = self.shared.history.record(1);
        let mut state = self.shared.lock();
        if std::mem::replace(&mut self.begun_at_last_beat, record.begun) != record.begun {
            state.progressed = now;
        }
        let status = Status { record, waits: state.waits(now), idle: now - state.progressed };
        drop(state);
        let frame = encode(&Message::Heartbeat(status));
        let channels = self.lines.iter_mut().filter_map(|line| line.channel.as_mut());
        channels.filter(|channel| channel.is_flushed()).for_each(|it| it.send(&self.board.poller, &frame));
    }

    /// Gives up on peers that have been silent too long, and on dials that get nowhere.
    pub(super) fn check_liveness(&mut self, now: Instant) {
        let (state, limit) = (self.shared.lock(), self.shared.pace.silence);
        let age = |instant: Instant| now - instant.max(state.awake_since);
        let is_quiet_for =
            |peer: usize, time| self.lines[peer].channel.is_some() && age(state.peers[peer].heard) > time;
        let silent: Vec<_> = self.peers().filter(|&peer| is_quiet_for(peer, limit)).collect();
        // Heartbeats are not in step, so peers that fell silent together reach the limit one by one.
        let hears_nobody = self.peers().all(|peer| is_quiet_for(peer, limit / 2));
        let stuck = self.board.dials().find(|dial| age(dial.started) > self.connect_limit());
        let stuck = stuck.map(|dial| (dial.target.peer, dial.report()));
        drop(state);

        let rank = self.rank;
        if !silent.is_empty() && hears_nobody && self.lines.len() > 2 {
            self.fail(Error::Lost {
                rank,
                cause: format!("it is cut off: it heard no other rank for {limit:.0?}"),
            });
        }
        for peer in silent {
            self.lose(
                peer,
                format!("rank {rank} heard nothing from it for {limit:.0?}; it is stopped or cut off"),
            );
        }
        if let Some((peer, report)) = stuck {
            self.board.retain_dials(|dial| dial.target.peer != peer);
            self.fail(self.unreachable(peer, &report));
        }
    }
}
