//! The messages to and from one peer process.
//!
//! A *session* with a peer outlives its connections. Messages are numbered and kept until the peer
//! acknowledges them, so they arrive once and in order even if a connection is reset, or closed for being idle.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::bootstrap::dial::DialTarget;
use crate::bootstrap::listener::Endpoint;
use crate::bootstrap::message::{ControlStream, encode};
use crate::bootstrap::peer_info::PeerInfo;
use crate::bootstrap::purpose::Purpose;
use crate::control::thread::envelope::Envelope;

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::control) enum Frame<E> {
    /// A message, with its number among those that the sender has sent in this session.
    Numbered(u64, E),
    /// The sender has received so many messages.
    Acknowledged(u64),
    /// Asks for an acknowledgement at once.
    Ping,
    /// The sender does not need this connection. The receiver closes it, unless it needs it itself.
    Idle,
}

pub(super) struct Connection {
    pub stream: ControlStream,
    /// Whether the process with the lower identity dialled it. If both dial at once, that connection stays.
    is_preferred: bool,
    /// How many of the unacknowledged messages have been written to it.
    written: usize,
    pub has_said_idle: bool,
    /// Set while nothing is written because the peer's sentinel is being dialled. So by the time that ranks have
    /// exchanged messages, each can tell when the other has ended.
    pub held_since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Session {
    /// `None` if the peer has connected to us, and no communicator has named it yet.
    pub info: Option<Arc<PeerInfo>>,
    /// The address at which a control connection last reached it.
    pub endpoint: Option<Endpoint>,
    /// The address from which it last connected to us.
    source: Option<IpAddr>,
    /// Whether the last connection was on a local socket or on loopback.
    is_local: bool,
    /// Whether the peer's local socket could be reached from here when a communicator formed.
    pub is_in_local_group: bool,
    pub connection: Option<Connection>,
    unacknowledged: VecDeque<Envelope>,
    /// How many messages the peer has acknowledged, how many we have received, and how many of those it knows of.
    acknowledged: u64,
    received: u64,
    reported: u64,
    /// How many ranks here watch a rank there.
    pub watchers: usize,
    /// Set when it cannot be reached and no communicator waits for it any more.
    pub is_abandoned: bool,
    pub last_used: Option<Instant>,
}

impl Session {
    pub fn is_needed(&self) -> bool {
        !self.is_abandoned && (self.watchers > 0 || !self.unacknowledged.is_empty())
    }

    /// Whether the peer is known to be on this host, so that its local socket shows whether it is alive.
    pub fn is_on_this_host(&self, own: &PeerInfo) -> bool {
        // Loopback may also be one end of a tunnel to another machine.
        let is_on_machine = self
            .info
            .as_ref()
            .is_some_and(|it| own.is_on_machine_of(it));
        self.is_in_local_group || self.is_local && is_on_machine
    }

    /// Whether this process should have a sentinel of the peer, and knows where to dial one.
    pub fn needs_sentinel(&self) -> bool {
        let is_remote = !self.is_local && !self.is_in_local_group;
        is_remote && self.watchers > 0 && self.connection.is_some() && self.endpoint.is_some()
    }

    /// Where to dial the peer. A refusal shows that its port is closed only if no address is left in doubt, so an
    /// address that is known to be good is tried alone.
    pub fn dial_target(&self, own: &PeerInfo, purpose: Purpose) -> Option<DialTarget> {
        let info = self.info.as_ref()?;
        let known = self.endpoint.or_else(|| info.endpoint_at(self.source?));
        Some(DialTarget {
            identity: info.identity,
            endpoints: known.map_or_else(|| own.endpoints_of(info), |endpoint| vec![endpoint]),
            purpose,
            persistent: false,
            secret: info.secret,
            encrypt: true,
        })
    }

    /// Takes a new connection, with its `endpoint` if we dialled it. If the session has one already, this returns
    /// the one of the two that is to be closed.
    pub fn attach(
        &mut self,
        stream: ControlStream,
        endpoint: Option<Endpoint>,
        is_preferred: bool,
    ) -> Option<Connection> {
        let socket = stream.socket();
        let peer_ip = socket.peer_address().ok().map(|address| address.ip());
        let is_loopback = peer_ip.is_some_and(|ip| ip.to_canonical().is_loopback());
        self.is_local = socket.is_local() || is_loopback;
        match endpoint {
            Some(endpoint) => self.endpoint = Some(endpoint),
            None => self.source = peer_ip,
        }
        self.last_used = Some(Instant::now());
        let new = Connection {
            stream,
            is_preferred,
            written: 0,
            has_said_idle: false,
            held_since: None,
        };
        match &self.connection {
            Some(old) if old.is_preferred && !is_preferred => Some(new),
            _ => self.connection.replace(new),
        }
    }

    /// Queues a message for the next [`Self::write`].
    pub fn queue(&mut self, envelope: Envelope) {
        self.unacknowledged.push_back(envelope);
        self.last_used = Some(Instant::now());
    }

    /// Lets a connection that waited for its sentinel be written to.
    pub fn stop_holding(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.held_since = None;
        }
    }

    /// Writes what is due, followed by `extra`. Returns whether the kernel took all that was written.
    pub fn write(&mut self, extra: Option<Frame<&Envelope>>) -> bool {
        let connection = self.connection.as_mut();
        let Some(connection) = connection.filter(|it| it.held_since.is_none()) else {
            return true;
        };
        let mut frames = Vec::new();
        if std::mem::replace(&mut self.reported, self.received) != self.received {
            frames = encode(&Frame::<()>::Acknowledged(self.received));
        }
        let numbered = (self.acknowledged..).zip(&self.unacknowledged);
        for (number, envelope) in numbered.skip(connection.written) {
            frames.extend(encode(&Frame::Numbered(number, envelope)));
        }
        connection.written = self.unacknowledged.len();
        frames.extend(extra.iter().flat_map(encode));
        frames.is_empty() || connection.stream.write(&frames)
    }

    /// Takes in one frame. Returns a message that has not come before.
    pub fn receive(&mut self, frame: Frame<Envelope>) -> Option<Envelope> {
        match frame {
            Frame::Numbered(number, envelope) if number >= self.received => {
                self.received = number.saturating_add(1);
                self.last_used = Some(Instant::now());
                return Some(envelope);
            }
            Frame::Numbered(..) => {}
            Frame::Acknowledged(count) => {
                let count = count.saturating_sub(self.acknowledged) as usize;
                let count = count.min(self.unacknowledged.len());
                self.unacknowledged.drain(..count);
                self.acknowledged += count as u64;
                if let Some(connection) = &mut self.connection {
                    connection.written = connection.written.saturating_sub(count);
                }
            }
            Frame::Ping => _ = self.write(Some(Frame::Acknowledged(self.received))),
            Frame::Idle if self.is_needed() => {}
            Frame::Idle => {
                self.write(None);
                self.connection = None;
            }
        }
        None
    }
}
