//! The control connections: at most one to each peer process, shared by all communicators.
//!
//! There are no heartbeats. The kernel's keepalive probes tell whether a peer's *machine* answers, also while
//! its process is stopped. When a connection ends, it is dialled again. If the peer's port refuses, the peer is
//! lost, and its [sentinel](sentinels) tells whether its *process* has really ended.

mod dials;
mod loss;
mod outage;
mod sentinels;
pub(in crate::control) mod session;
mod upkeep;

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::envelope::Envelope;
use crate::bootstrap::connector::LISTENER_KEY;
use crate::bootstrap::dial::DialTarget;
use crate::bootstrap::listener::Endpoint;
use crate::bootstrap::message::ControlStream;
use crate::bootstrap::peer_info::PeerInfo;
use crate::os::Poller;
use crate::transport::Stream;
pub(super) use loss::Loss;
use outage::{LONGEST_PAUSE, Outage};
use sentinels::Sentinels;
use session::{Frame, Session};
pub(super) use upkeep::Silence;

pub(super) struct Sessions {
    own: Arc<PeerInfo>,
    sessions: HashMap<u64, Session>,
    /// The peer of each connection, by the poller's key.
    keys: HashMap<usize, u64>,
    last_key: usize,
    /// The sessions that need a connection and have none.
    outages: HashMap<u64, Outage>,
    sentinels: Sentinels,
    /// The sentinels that are to be dialled.
    sentinel_dials: Vec<DialTarget>,
    /// The sessions with something to write, and those whose sockets have not taken all that was written.
    unwritten: BTreeSet<u64>,
    blocked: BTreeSet<u64>,
    /// The shortest time for which any communicator has let a machine be silent.
    silence_limit: Duration,
    /// Set when the control thread is about to end. A connection that ends is then not replaced.
    is_closing: bool,
    /// Whether there is work that only the control thread can do.
    needs_thread: bool,
}

impl Sessions {
    /// The poller's keys start above `last_key`.
    pub fn new(own: Arc<PeerInfo>, last_key: usize) -> Self {
        Self {
            own,
            sessions: HashMap::new(),
            keys: HashMap::new(),
            last_key,
            outages: HashMap::new(),
            sentinels: Sentinels::default(),
            sentinel_dials: Vec::new(),
            unwritten: BTreeSet::new(),
            blocked: BTreeSet::new(),
            silence_limit: Duration::MAX,
            is_closing: false,
            needs_thread: false,
        }
    }

    /// Keeps a connection to the peer. If there is none, the peer has `delay` to make it before we do.
    pub fn watch(&mut self, info: &Arc<PeerInfo>, delay: Duration) {
        self.introduce(info).watchers += 1;
        self.connect_within(info.identity, delay);
    }

    /// Has the kernel probe often enough for a communicator that lets a machine be silent for `limit`.
    pub fn limit_silence(&mut self, limit: Duration) {
        if limit < self.silence_limit {
            self.silence_limit = limit;
            let connections = self
                .sessions
                .values()
                .filter_map(|it| it.connection.as_ref());
            connections.for_each(|it| _ = it.stream.socket().keep_alive(limit));
        }
    }

    /// Notes that the peer's local socket can be reached from here for as long as the peer lives.
    pub fn note_local(&mut self, identity: u64) {
        if let Some(session) = self.sessions.get_mut(&identity) {
            session.is_in_local_group = true;
        }
    }

    pub fn unwatch(&mut self, identity: u64) {
        if let Some(session) = self.sessions.get_mut(&identity) {
            session.watchers = session.watchers.saturating_sub(1);
        }
    }

    fn introduce(&mut self, info: &Arc<PeerInfo>) -> &mut Session {
        let session = self.sessions.entry(info.identity).or_default();
        session.info.get_or_insert_with(|| Arc::clone(info));
        session.is_abandoned = false;
        session
    }

    /// Queues a message, which the next [`Self::flush`] writes.
    pub fn send(&mut self, info: &Arc<PeerInfo>, envelope: Envelope) {
        self.introduce(info);
        self.reply(info.identity, envelope);
    }

    /// The same, to a peer from which a message has come.
    pub fn reply(&mut self, identity: u64, envelope: Envelope) {
        if let Some(session) = self.sessions.get_mut(&identity) {
            session.queue(envelope);
            self.unwritten.insert(identity);
            self.connect_within(identity, Duration::ZERO);
        }
    }

    fn connect_within(&mut self, identity: u64, delay: Duration) {
        let session = self.sessions.get(&identity);
        if !session.is_some_and(|it| it.connection.is_none() && it.info.is_some()) {
            return;
        }
        let due = Instant::now() + delay;
        let outage = self.outages.entry(identity).or_insert(Outage::new(due));
        outage.dial_by(due);
        self.needs_thread = true;
    }

    /// Writes the queued messages. Any thread may call it.
    pub fn flush(&mut self) {
        while let Some(identity) = self.unwritten.pop_first() {
            if let Some(session) = self.sessions.get_mut(&identity)
                && !session.write(None)
            {
                self.blocked.insert(identity);
                self.needs_thread = true;
            }
        }
    }

    pub fn take_need_for_thread(&mut self) -> bool {
        std::mem::take(&mut self.needs_thread)
    }

    /// Has the poller report when blocked connections can be written to.
    pub fn watch_blocked(&mut self, poller: &Poller) {
        while let Some(identity) = self.blocked.pop_first() {
            let session = self.sessions.get_mut(&identity);
            if let Some(connection) = session.and_then(|it| it.connection.as_mut()) {
                connection.stream.flush(poller);
            }
        }
    }

    /// The TCP address at which the peer is known to be reachable.
    pub fn tcp_endpoint(&self, identity: u64) -> Option<Endpoint> {
        let endpoint = self.sessions.get(&identity)?.endpoint;
        endpoint.filter(|endpoint| matches!(endpoint, Endpoint::Tcp(_)))
    }

    /// Takes a new connection. `endpoint` is given if we dialled it.
    pub fn connected(
        &mut self,
        identity: u64,
        mut stream: Stream,
        endpoint: Option<Endpoint>,
        poller: &Poller,
    ) -> Vec<(u64, Envelope)> {
        if self.silence_limit != Duration::MAX {
            stream.set_silence_limit(self.silence_limit);
        }
        // Keys are used again only after a billion connections.
        self.last_key = self.last_key % (LISTENER_KEY - 1) + 1;
        let Ok(stream) = ControlStream::new(stream, poller, self.last_key) else {
            self.outages.remove(&identity);
            self.connect_within(identity, LONGEST_PAUSE);
            return Vec::new();
        };
        self.outages.remove(&identity);
        self.sentinels.note_alive(identity);
        let session = self.sessions.entry(identity).or_default();
        let is_preferred = endpoint.is_some() == (self.own.identity < identity);
        self.keys.insert(self.last_key, identity);
        let mut messages = Vec::new();
        if let Some(mut dropped) = session.attach(stream, endpoint, is_preferred) {
            self.keys.remove(&dropped.stream.key());
            // The peer sends these again, unless it ends first.
            while let Ok(Some(frame)) = dropped.stream.receive(poller) {
                if matches!(frame, Frame::Numbered(..)) {
                    messages.extend(session.receive(frame).map(|it| (identity, it)));
                }
            }
            // If the connection that stays was reset unnoticed, writing to it shows that.
            session.write(Some(Frame::Ping));
        }
        if self.is_closing {
            session.write(Some(Frame::Ping));
        }
        self.unwritten.insert(identity);
        self.blocked.insert(identity);
        let awaits_sentinel = endpoint.is_some() && self.dial_sentinel(identity);
        let session = self.sessions.get_mut(&identity);
        if let Some(connection) = session.and_then(|it| it.connection.as_mut()) {
            connection.held_since = awaits_sentinel.then(Instant::now);
            let key = connection.stream.key();
            messages.extend(self.read(key, poller));
        }
        messages
    }

    /// The messages that have come on the connection with this key, each with the identity of its sender.
    pub fn read(&mut self, key: usize, poller: &Poller) -> Vec<(u64, Envelope)> {
        let mut messages = Vec::new();
        let Some(&identity) = self.keys.get(&key) else {
            return messages;
        };
        while let Some(session) = self.sessions.get_mut(&identity)
            && let Some(connection) = &mut session.connection
        {
            match connection.stream.receive(poller) {
                Ok(None) => return messages,
                Ok(Some(frame)) => messages.extend(session.receive(frame).map(|it| (identity, it))),
                Err(error) => self.disconnected(identity, &error),
            }
        }
        self.keys.remove(&key);
        messages
    }

    fn disconnected(&mut self, identity: u64, error: &io::Error) {
        let Some(session) = self.sessions.get_mut(&identity) else {
            return;
        };
        let had_said_idle = session.connection.take().is_some_and(|it| it.has_said_idle);
        let is_closed = error.kind() == ErrorKind::UnexpectedEof;
        if !is_closed && error.kind() != ErrorKind::ConnectionReset {
            tracing::warn!("a control connection broke, and is made again: {error}");
        }
        if self.is_closing {
            return self.forget(identity);
        }
        if !session.is_needed() {
            return;
        }
        let may_have_ended = is_closed && !had_said_idle && session.endpoint.is_none();
        self.connect_within(identity, Duration::ZERO);
        if let Some(outage) = self.outages.get_mut(&identity) {
            outage.note_disconnection(may_have_ended);
        }
    }

    pub fn begin_closing(&mut self) {
        self.is_closing = true;
        self.sessions.values_mut().for_each(Session::stop_holding);
        self.ping_all();
    }

    /// Whether every peer has acknowledged all that was sent to it.
    pub fn is_delivered(&self) -> bool {
        let mut sessions = self.sessions.iter();
        sessions.all(|(identity, session)| {
            !session.is_needed()
                || session.connection.is_none() && !self.outages.contains_key(identity)
        })
    }
}
