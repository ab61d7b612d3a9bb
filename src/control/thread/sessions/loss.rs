//! Giving a peer process up, and whether it is known to have ended.

use std::time::Instant;

use super::Sessions;
use super::sentinels::Evidence;
use crate::bootstrap::dial::Dial;

/// A peer process that has no connection, and will make none.
pub(in crate::control::thread) struct Loss {
    pub identity: u64,
    /// Whether it is known to have ended. If not, a firewall may have cut it off.
    pub is_confirmed: bool,
}

impl Sessions {
    /// Notes a failed dial for a control connection. Returns the loss of the peer, if the dial shows that.
    pub fn dial_failed(&mut self, dial: &Dial, report: &str) -> Option<Loss> {
        let identity = dial.target.identity;
        // Without an outage, the peer has connected to us meanwhile.
        let outage = self.outages.get_mut(&identity)?;
        outage.note_failed_dial(report);
        let may_wait = dial.is_refused() && outage.note_refusal();
        if self.is_closing {
            self.forget(identity);
            return None;
        }
        if !dial.is_refused() {
            return None;
        }
        match self.evidence(identity) {
            Evidence::Pending if may_wait => None,
            evidence => Some(self.lose(identity, evidence)),
        }
    }

    /// The peers that have closed their connections and not come back, and that we have never been able to
    /// dial, as behind a firewall that lets connections out but not in.
    pub fn take_closed(&mut self, now: Instant, is_answering: impl Fn(u64) -> bool) -> Vec<Loss> {
        let mut closed = Vec::new();
        for (&identity, outage) in &mut self.outages {
            if outage.take_missed_return(now) && !is_answering(identity) {
                closed.push(identity);
            }
        }
        let lose = |identity| {
            let evidence = self.evidence(identity);
            self.lose(identity, evidence)
        };
        closed.into_iter().map(lose).collect()
    }

    fn evidence(&mut self, identity: u64) -> Evidence {
        match self.sessions.get(&identity) {
            Some(session) if session.is_on_this_host(&self.own) => {
                Evidence::from_local_socket(identity)
            }
            _ => self.sentinels.check(identity),
        }
    }

    fn lose(&mut self, identity: u64, evidence: Evidence) -> Loss {
        let is_confirmed = evidence == Evidence::Ended;
        if is_confirmed {
            self.forget(identity);
        } else {
            self.abandon(identity);
        }
        Loss {
            identity,
            is_confirmed,
        }
    }

    pub(super) fn forget(&mut self, identity: u64) {
        self.outages.remove(&identity);
        self.sessions.remove(&identity);
        self.sentinels.release(identity);
    }

    /// Stops trying to reach a peer that may be alive. If it ever connects again, it still gets what was queued.
    pub fn abandon(&mut self, identity: u64) {
        self.outages.remove(&identity);
        self.sentinels.release(identity);
        if let Some(session) = self.sessions.get_mut(&identity) {
            session.is_abandoned = true;
            if let Some(connection) = session.connection.take() {
                self.keys.remove(&connection.stream.key());
            }
        }
    }
}
