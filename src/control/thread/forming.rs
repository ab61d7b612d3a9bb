//! The control plane's first task: connecting every rank to every other.

use std::time::Instant;

use super::{Control, ControlConnection, FAREWELL, RENDEZVOUS};
use crate::bootstrap::dial::{Dial, DialTarget};
use crate::bootstrap::message::{ControlStream, Message};
use crate::bootstrap::peer_info::name_ranks;
use crate::bootstrap::purpose::Purpose;
use crate::control::CANCEL_TICK;
use crate::types::error::{Error, Result};

impl Control {
    /// Connects to every rank, on the caller's thread, and waits until they have all done the same.
    /// Returns for each rank the lowest with which it shares memory.
    ///
    /// `interrupt` gives a reason to stop. It is told whether we are connected to all, because from then
    /// on a peer may have finished, and have done anything since.
    pub fn form(
        &mut self,
        rendezvous: Option<ControlStream>,
        interrupt: impl Fn(bool) -> Option<Error>,
    ) -> Result<Vec<usize>> {
        self.rendezvous = rendezvous
            .map(|old| old.move_to(&self.connector.poller, RENDEZVOUS))
            .transpose()?;
        self.hear_rendezvous();
        for peer in 0..self.rank {
            let (identity, endpoints) = (
                self.peer_infos[peer].identity,
                self.peer_infos[self.rank].ways_to(&self.peer_infos[peer]),
            );
            let purpose = Purpose::Control {
                rank: self.rank as u16,
            };
            self.connector.dial(DialTarget {
                peer,
                identity,
                endpoints,
                purpose,
                persistent: false,
                secret: self.secret,
                encrypt: true,
            });
        }
        loop {
            if !self.is_meshed() && self.peers().all(|peer| self.lines[peer].opened) {
                let leader = (0..self.rank)
                    .find(|&peer| self.lines[peer].is_local)
                    .unwrap_or(self.rank);
                self.lines[self.rank].leader = Some(leader);
                self.broadcast(&Message::Meshed { leader });
                self.rendezvous = None;
            }
            if let Some(leaders) = self.lines.iter().map(|line| line.leader).collect() {
                return Ok(leaders);
            }
            if let Some(error) = interrupt(self.is_meshed()).or_else(|| self.overdue()) {
                self.fail(error.clone());
                self.finish_handshakes();
                return Err(self.shared.failure.get().cloned().unwrap_or(error));
            }
            // A failure of the finished world does not stop us from finishing too, if we still can.
            let dropped_out = |line: &ControlConnection| {
                line.opened && line.channel.is_none() && line.leader.is_none()
            };
            match self.shared.failure.get() {
                Some(error) if !self.is_meshed() || self.lines.iter().any(dropped_out) => {
                    let error = error.clone();
                    self.finish_handshakes();
                    return Err(error);
                }
                _ => self.turn(CANCEL_TICK),
            }
        }
    }

    /// A peer that has answered our dial counts the connection as made. It must be told why we fail, and
    /// that takes the keys from its answer.
    fn finish_handshakes(&mut self) {
        let deadline = Instant::now() + FAREWELL;
        self.connector.retain_dials(Dial::is_greeted);
        while self.connector.dials().any(Dial::is_greeted) && Instant::now() < deadline {
            self.turn(CANCEL_TICK);
        }
    }

    /// Gives up on forming the world, a little after the rank whose dial is stuck has said so.
    fn overdue(&self) -> Option<Error> {
        let limit = self.connect_limit() + self.shared.timeouts.lapse();
        (self.shared.lock().awake_since.elapsed() > limit).then(|| {
            let is_late = |line: &ControlConnection| {
                if self.is_meshed() {
                    line.leader.is_none()
                } else {
                    !line.opened
                }
            };
            let late = name_ranks(self.peers().filter(|&peer| is_late(&self.lines[peer])));
            Error::Join(format!(
                "{late} came to the rendezvous, but did not connect within {limit:.0?}"
            ))
        })
    }
}
