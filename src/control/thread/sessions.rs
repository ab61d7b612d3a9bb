//! The control connections: at most one to each peer process, shared by all communicators.
//!
//! A *session* with a peer outlives its connections. Messages are numbered and kept until the peer
//! acknowledges them, so they arrive once and in order even if a connection is reset, or closed for being idle.
//!
//! There are no heartbeats. The kernel's keepalive probes tell whether a peer's *machine* answers, also while
//! its process is stopped. When a connection ends, dialling again tells whether the *process* has: nothing
//! listens at its address then.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::envelope::Envelope;
use crate::bootstrap::connector::LISTENER_KEY;
use crate::bootstrap::dial::{Dial, DialTarget};
use crate::bootstrap::listener::Endpoint;
use crate::bootstrap::message::{ControlStream, encode};
use crate::bootstrap::peer_info::PeerInfo;
use crate::bootstrap::purpose::Purpose;
use crate::os::Poller;
use crate::transport::Stream;

/// A connection that neither end has needed for this long is closed.
const IDLE_LIMIT: Duration = Duration::from_secs(3);
/// The pause between two dials doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A dial that meets a listener just as its process ends can go unanswered: Linux may drop the request, or complete
/// it and then forget the connection. So after a connection has ended, a second dial follows after this time.
const SECOND_DIAL_AFTER: Duration = Duration::from_millis(100);
/// How long a peer that has closed its connection, and that we cannot dial, has to connect again.
const RETURN_LIMIT: Duration = Duration::from_millis(500);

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

struct Connection {
    stream: ControlStream,
    /// Whether the process with the lower identity dialled it. If both dial at once, that connection stays.
    is_preferred: bool,
    /// How many of the unacknowledged messages have been written to it.
    written: usize,
    has_said_idle: bool,
}

/// The state of a session that has no connection.
struct Outage {
    /// When to dial; `None` while a dial is running.
    dial_at: Option<Instant>,
    has_dialled: bool,
    needs_second_dial: bool,
    pause: Duration,
    /// When the peer's machine was last known to answer.
    answered: Instant,
    /// When the peer closed the last connection in good order, if it did.
    closed: Option<Instant>,
    /// Why the last dial failed.
    report: String,
}

#[derive(Default)]
struct Session {
    /// `None` if the peer has connected to us, and no communicator has named it yet.
    info: Option<Arc<PeerInfo>>,
    /// The address at which a control connection last reached it.
    endpoint: Option<Endpoint>,
    /// The address from which it last connected to us.
    source: Option<IpAddr>,
    connection: Option<Connection>,
    unacknowledged: VecDeque<Envelope>,
    /// How many messages the peer has acknowledged, how many we have received, and how many of those it knows of.
    acknowledged: u64,
    received: u64,
    reported: u64,
    /// How many ranks here watch a rank there.
    watchers: usize,
    /// Set when its machine is silent and no communicator waits for it any more.
    is_abandoned: bool,
    last_used: Option<Instant>,
}

impl Session {
    fn is_needed(&self) -> bool {
        !self.is_abandoned && (self.watchers > 0 || !self.unacknowledged.is_empty())
    }

    /// Where to dial the peer. A refusal shows that it has ended only if no address is left in doubt, so an
    /// address that is known to be good is tried alone.
    fn endpoints(&self, own: &PeerInfo, info: &PeerInfo) -> Vec<Endpoint> {
        let known = self.endpoint;
        let known = known.or_else(|| info.endpoint_at(self.source?));
        known.map_or_else(|| own.endpoints_of(info), |endpoint| vec![endpoint])
    }

    /// Writes what is due, followed by `extra`. Returns whether the kernel took it all.
    fn write(&mut self, extra: Option<Frame<&Envelope>>) -> bool {
        let Some(connection) = &mut self.connection else {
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
    fn receive(&mut self, frame: Frame<Envelope>) -> Option<Envelope> {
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

/// A peer whose machine has not answered for some time.
pub(super) struct Silence {
    pub identity: u64,
    pub duration: Duration,
    /// What came of dialling it, if it has no connection.
    pub report: Option<String>,
}

pub(super) struct Sessions {
    own: Arc<PeerInfo>,
    sessions: HashMap<u64, Session>,
    /// The peer of each connection, by the poller's key.
    keys: HashMap<usize, u64>,
    last_key: usize,
    /// The sessions that need a connection and have none.
    outages: HashMap<u64, Outage>,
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
            session.unacknowledged.push_back(envelope);
            session.last_used = Some(Instant::now());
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
        let outage = self.outages.entry(identity).or_insert(Outage {
            dial_at: Some(due),
            has_dialled: false,
            needs_second_dial: false,
            pause: FIRST_PAUSE,
            answered: due,
            closed: None,
            report: String::new(),
        });
        if !outage.has_dialled {
            outage.dial_at = outage.dial_at.map(|at| at.min(due));
            outage.answered = outage.answered.min(due);
        }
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

    pub fn needs_connection(&self, identity: u64) -> bool {
        self.outages.contains_key(&identity)
    }

    pub fn next_dial(&self) -> Option<Instant> {
        let outages = self.outages.values();
        let returns = outages.filter_map(|it| Some(it.closed? + RETURN_LIMIT));
        let dials = self.outages.values().filter_map(|outage| outage.dial_at);
        dials.chain(returns).min()
    }

    /// The dials that are due.
    pub fn start_dials(&mut self, now: Instant) -> Vec<DialTarget> {
        let mut targets = Vec::new();
        self.outages.retain(|identity, outage| {
            let session = self.sessions.get(identity).filter(|it| it.is_needed());
            let Some((session, info)) = session.and_then(|it| Some((it, it.info.as_ref()?))) else {
                return false;
            };
            if outage.dial_at.take_if(|at| *at <= now).is_some() {
                outage.has_dialled = true;
                if std::mem::take(&mut outage.needs_second_dial) {
                    outage.dial_at = Some(now + SECOND_DIAL_AFTER);
                }
                targets.push(DialTarget {
                    identity: *identity,
                    endpoints: session.endpoints(&self.own, info),
                    purpose: Purpose::Control {
                        from: self.own.identity,
                    },
                    persistent: false,
                    secret: info.secret,
                    encrypt: true,
                });
            }
            true
        });
        targets
    }

    /// Notes a failed dial. Returns whether it shows that the peer's process has ended.
    pub fn dial_failed(&mut self, dial: &Dial, report: &str) -> bool {
        let identity = dial.target.identity;
        let Some(outage) = self.outages.get_mut(&identity) else {
            return false; // The peer has connected to us meanwhile.
        };
        outage.dial_at = Some(Instant::now() + outage.pause);
        outage.pause = LONGEST_PAUSE.min(outage.pause * 2);
        report.clone_into(&mut outage.report);
        if dial.is_refused() || self.is_closing {
            self.forget(identity);
        }
        dial.is_refused()
    }

    /// The peers that have closed their connections and not come back, and that we have never been able to
    /// dial, as behind a firewall that lets connections out but not in. Their processes have ended.
    pub fn take_closed(&mut self, now: Instant, is_answering: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut ended = Vec::new();
        for (&identity, outage) in &mut self.outages {
            let is_over = |closed: &mut Instant| now >= *closed + RETURN_LIMIT;
            if outage.closed.take_if(is_over).is_some() && !is_answering(identity) {
                ended.push(identity);
            }
        }
        ended.iter().for_each(|&identity| self.forget(identity));
        ended
    }

    fn forget(&mut self, identity: u64) {
        self.outages.remove(&identity);
        self.sessions.remove(&identity);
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
        let session = self.sessions.entry(identity).or_default();
        let is_dialler = endpoint.is_some();
        match endpoint {
            Some(endpoint) => session.endpoint = Some(endpoint),
            None => session.source = stream.socket().peer_address().ok().map(|it| it.ip()),
        }
        session.last_used = Some(Instant::now());
        let mut kept = Connection {
            stream,
            is_preferred: is_dialler == (self.own.identity < identity),
            written: 0,
            has_said_idle: false,
        };
        let mut dropped = session.connection.take();
        if let Some(old) = dropped
            .as_mut()
            .filter(|old| old.is_preferred && !kept.is_preferred)
        {
            std::mem::swap(old, &mut kept);
        }
        let key = kept.stream.key();
        self.keys.insert(key, identity);
        session.connection = Some(kept);

        let mut messages = Vec::new();
        if let Some(mut dropped) = dropped {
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
        messages.extend(self.read(key, poller));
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
            outage.closed = may_have_ended.then(Instant::now);
            outage.needs_second_dial = true;
        }
    }

    /// To be called about once a second: sends the acknowledgements that are due, offers to close idle
    /// connections, and returns the peers whose machines do not answer. `is_answering` says whether a
    /// running dial has reached the peer's machine.
    pub fn check(&mut self, now: Instant, is_answering: impl Fn(u64) -> bool) -> Vec<Silence> {
        let mut silences = Vec::new();
        for (&identity, outage) in &mut self.outages {
            if is_answering(identity) {
                outage.answered = now;
            }
            if outage.answered < now {
                silences.push(Silence {
                    identity,
                    duration: now - outage.answered,
                    report: Some(outage.report.clone()).filter(|it| !it.is_empty()),
                });
            }
        }
        for (&identity, session) in &mut self.sessions {
            let is_needed = session.is_needed();
            let is_unused = session.last_used.is_none_or(|at| now > at + IDLE_LIMIT);
            let Some(connection) = &mut session.connection else {
                continue;
            };
            if is_needed && let Some(duration) = connection.stream.socket().unanswered_for() {
                let report = None;
                silences.push(Silence {
                    identity,
                    duration,
                    report,
                });
            }
            let is_idle = !is_needed && is_unused;
            let was_idle = std::mem::replace(&mut connection.has_said_idle, is_idle);
            if !session.write((is_idle && !was_idle).then_some(Frame::Idle)) {
                self.blocked.insert(identity);
            }
        }
        silences
    }

    /// This process has been stopped for a while. That time is held against no peer.
    pub fn resumed(&mut self, now: Instant) {
        for outage in self.outages.values_mut() {
            outage.answered = outage.answered.max(now);
        }
    }

    /// Asks every needed peer for an acknowledgement, which shows sooner than a probe who else is silent.
    pub fn ping_all(&mut self) {
        for (&identity, session) in self.sessions.iter_mut().filter(|(_, it)| it.is_needed()) {
            if !session.write(Some(Frame::Ping)) {
                self.blocked.insert(identity);
            }
        }
    }

    /// Stops trying to reach a silent peer. If it ever connects again, it still gets what was queued.
    pub fn abandon(&mut self, identity: u64) {
        self.outages.remove(&identity);
        if let Some(session) = self.sessions.get_mut(&identity) {
            session.is_abandoned = true;
            if let Some(connection) = session.connection.take() {
                self.keys.remove(&connection.stream.key());
            }
        }
    }

    pub fn begin_closing(&mut self) {
        self.is_closing = true;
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
