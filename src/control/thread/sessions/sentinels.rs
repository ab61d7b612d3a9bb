//! Evidence that a peer process has ended, of a kind that a firewall cannot give.
//!
//! A firewall that resets and rejects connections looks like a killed process on a control connection. That is
//! because the kernel resets a dead process's connection if it holds unread bytes. So two processes on different
//! hosts that watch each other keep a second connection, the *sentinel*, on which nothing is sent. The kernel closes
//! that one in good order, whereas a firewall can only reset it or drop its packets.
//!
//! A live process writes one byte before it closes a sentinel. Processes on one host need no sentinel, because
//! they can try each other's local sockets.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;

use crate::os::{self, Socket};

/// What is known of a process whose port refuses connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Evidence {
    /// It has ended.
    Ended,
    /// It is alive, or is still closing its sockets.
    Pending,
    /// No evidence can come. It has ended, or a firewall has cut it off.
    Missing,
}

impl Evidence {
    /// Tries the local socket of a process on this host.
    pub fn from_local_socket(identity: u64) -> Self {
        match Socket::connect_local(identity) {
            Ok(_) => Self::Pending,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Self::Pending,
            Err(error) if os::is_exhausted(&error) => Self::Pending,
            Err(_) => Self::Ended,
        }
    }
}

/// The sentinels of one process, by the identity of the peer.
#[derive(Default)]
pub(super) struct Sentinels {
    /// A peer has two if both processes dialled at once.
    open: HashMap<u64, Vec<Socket>>,
    dialling: HashSet<u64>,
    /// The peers whose kernels have closed a sentinel. A later communicator may still name one of them.
    ended: HashSet<u64>,
}

impl Sentinels {
    /// Notes that a sentinel is about to be dialled. Returns `false` if there is one, or a dial is running.
    pub fn begin_dial(&mut self, identity: u64) -> bool {
        !self.open.contains_key(&identity) && self.dialling.insert(identity)
    }

    pub fn is_dialling(&self, identity: u64) -> bool {
        self.dialling.contains(&identity)
    }

    pub fn end_dial(&mut self, identity: u64) {
        self.dialling.remove(&identity);
    }

    pub fn insert(&mut self, identity: u64, socket: Socket) {
        self.open.entry(identity).or_default().push(socket);
        self.note_alive(identity);
    }

    /// The peer has completed a handshake. If one of its sentinels was closed earlier, a proxy did that.
    pub fn note_alive(&mut self, identity: u64) {
        self.ended.remove(&identity);
    }

    /// Drops the peer's sentinels that have been closed or reset, and says what they show.
    pub fn check(&mut self, identity: u64) -> Evidence {
        if let Some(sockets) = self.open.get_mut(&identity) {
            sockets.retain(|socket| match socket.read(&mut [0]) {
                Ok(0) => {
                    self.ended.insert(identity);
                    false
                }
                Ok(_) => false,
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            });
            if sockets.is_empty() {
                self.open.remove(&identity);
            }
        }
        if self.ended.contains(&identity) {
            Evidence::Ended
        } else if self.open.contains_key(&identity) {
            Evidence::Pending
        } else {
            Evidence::Missing
        }
    }

    /// Closes the peer's sentinels, in the way that tells it that this process goes on.
    pub fn release(&mut self, identity: u64) {
        self.check(identity);
        self.end_dial(identity);
        for socket in self.open.remove(&identity).unwrap_or_default() {
            _ = socket.write(&[0]);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::os::{Interest, wait};

    /// What one end of a sentinel shows after `close` has had the other end.
    fn evidence_after(close: impl FnOnce(Sentinels)) -> (Evidence, Sentinels) {
        let (near, far) = Socket::tcp_pair().unwrap();
        let handle = near.handle();
        let mut ours = Sentinels::default();
        let mut theirs = Sentinels::default();
        ours.insert(2, near);
        theirs.insert(1, far);
        assert_eq!(ours.check(2), Evidence::Pending);
        close(theirs);
        wait(&[(handle, Interest::Read)], Duration::from_secs(10));
        (ours.check(2), ours)
    }

    #[test]
    fn only_a_sentinel_that_closes_unannounced_shows_that_its_process_has_ended() {
        let (evidence, _) = evidence_after(|mut theirs| theirs.release(1));
        assert_eq!(evidence, Evidence::Missing);

        let (evidence, mut ours) = evidence_after(drop);
        assert_eq!(evidence, Evidence::Ended);
        ours.release(2);
        assert_eq!(ours.check(2), Evidence::Ended);
        ours.note_alive(2);
        assert_eq!(ours.check(2), Evidence::Missing);
    }
}
