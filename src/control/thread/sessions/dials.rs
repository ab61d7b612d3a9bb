//! Which control connections and sentinels to dial, and when.

use std::time::Instant;

use super::Sessions;
use super::outage::Outage;
use crate::bootstrap::dial::DialTarget;
use crate::bootstrap::purpose::Purpose;
use crate::transport::Stream;

impl Sessions {
    /// Whether a dial for a control connection or a sentinel is still of use.
    pub fn needs(&self, target: &DialTarget) -> bool {
        match target.purpose {
            Purpose::Sentinel { .. } => self.sentinels.is_dialling(target.identity),
            _ => self.outages.contains_key(&target.identity),
        }
    }

    pub fn next_dial(&self) -> Option<Instant> {
        self.outages.values().filter_map(Outage::next_event).min()
    }

    /// The dials that are due.
    pub fn start_dials(&mut self, now: Instant) -> Vec<DialTarget> {
        let mut targets = std::mem::take(&mut self.sentinel_dials);
        let from = self.own.identity;
        self.outages.retain(|identity, outage| {
            let Some(session) = self.sessions.get(identity).filter(|it| it.is_needed()) else {
                return false;
            };
            if outage.take_dial(now) {
                targets.extend(session.dial_target(&self.own, Purpose::Control { from }));
            }
            true
        });
        targets
    }

    /// Has a sentinel of the peer dialled, if one is needed. Returns whether it does.
    pub(super) fn dial_sentinel(&mut self, identity: u64) -> bool {
        let from = self.own.identity;
        let session = self.sessions.get(&identity);
        let session = session.filter(|it| it.needs_sentinel() && !self.is_closing);
        let target = session.and_then(|it| it.dial_target(&self.own, Purpose::Sentinel { from }));
        let Some(target) = target.filter(|_| self.sentinels.begin_dial(identity)) else {
            return false;
        };
        self.sentinel_dials.push(target);
        true
    }

    /// Takes a new sentinel, whichever process dialled it.
    pub fn add_sentinel(&mut self, identity: u64, stream: Stream) {
        self.sentinels.insert(identity, stream.into_socket());
        if !self.sessions.contains_key(&identity) {
            self.sentinels.release(identity);
        }
    }

    /// The dial for a sentinel has succeeded or failed. After a failure, the next [`Self::check`] dials again.
    pub fn end_sentinel_dial(&mut self, identity: u64) {
        self.sentinels.end_dial(identity);
        if let Some(session) = self.sessions.get_mut(&identity) {
            session.stop_holding();
            self.unwritten.insert(identity);
        }
    }
}
