//! The control plane: one connection to every other rank, and one thread that serves them all.
//!
//! Of each pair the higher rank dials. The connections carry heartbeats, requests for wires, the first
//! failure, and goodbyes; one that ends without a goodbye means that its rank is lost. They outlast a
//! failure, so that the survivors can shrink.

mod forming;
mod liveness;

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use super::history::Record;
use super::shared::{ConnectionState, Presence, Request, Shared};
use crate::bootstrap::connector::{Authenticated, Connector, Event};
use crate::bootstrap::dial::DialTarget;
use crate::bootstrap::listener::{Endpoint, Listeners};
use crate::bootstrap::message::{ControlStream, Message, encode};
use crate::bootstrap::peer_info::PeerInfo;
use crate::bootstrap::purpose::Purpose;
use crate::bootstrap::secret::Secret;
use crate::transport::{Connection, is_damage};
use crate::types::error::{Error, Result};

/// The poller's keys: each peer's rank, and these.
const WAKER: usize = super::MAX_RANKS;
const RENDEZVOUS: usize = WAKER + 1;

/// How long a rank that leaves waits for its peers to take its goodbye.
const FAREWELL: Duration = Duration::from_millis(400);
/// How long a rank that cannot reach a peer waits for the rendezvous to say why.
const VERDICT_LIMIT: Duration = Duration::from_millis(500);
/// The most calls that a heartbeat or a goodbye recounts.
const RECORD_DEPTH: usize = 64;
/// The least time that connecting to a peer is given, however short the timeout.
const LEAST_CONNECT_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
struct ControlConnection {
    channel: Option<ControlStream>,
    /// Whether there has ever been a channel.
    opened: bool,
    /// The way by which we reached this peer, if we are the one that dials.
    endpoint: Option<Endpoint>,
    is_local: bool,
    /// What its `Meshed` said.
    leader: Option<usize>,
}

pub(super) struct Control {
    shared: Arc<Shared>,
    rank: usize,
    peer_infos: Vec<PeerInfo>,
    connector: Connector,
    secret: Secret,
    /// Whether data connections are encrypted. Control connections always are.
    encrypts_data: bool,
    lines: Vec<ControlConnection>,
    rendezvous: Option<ControlStream>,
    /// The wires that we have dialled or been dialled for.
    wired: HashSet<(usize, u8)>,
    /// Goodbyes that are held back until the last wires from their senders are in.
    goodbyes: HashMap<usize, Record>,
    announced: bool,
    leaving: bool,
    next_beat: Instant,
    begun_at_last_beat: u64,
}

impl Control {
    pub fn new(
        shared: Arc<Shared>,
        peer_infos: Vec<PeerInfo>,
        listeners: Listeners,
        secret: Secret,
        encrypts_data: bool,
    ) -> Result<Self> {
        let connector = Connector::new(listeners, secret)?;
        connector
            .poller
            .watch(shared.waker.handle(), WAKER)
            .map_err(Error::system("watch an waker"))?;
        Ok(Self {
            rank: shared.rank,
            lines: peer_infos
                .iter()
                .map(|_| ControlConnection::default())
                .collect(),
            next_beat: Instant::now() + shared.timeouts.heartbeat,
            shared,
            peer_infos,
            connector,
            secret,
            encrypts_data,
            rendezvous: None,
            wired: HashSet::new(),
            goodbyes: HashMap::new(),
            announced: false,
            leaving: false,
            begun_at_last_beat: 0,
        })
    }

    fn is_meshed(&self) -> bool {
        self.lines[self.rank].leader.is_some()
    }

    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.lines.len()).filter(move |&peer| peer != rank)
    }

    fn connect_limit(&self) -> Duration {
        self.shared.timeouts.silence.max(LEAST_CONNECT_TIME)
    }

    /// The control thread.
    pub fn run(mut self) {
        while !self.leaving {
            self.turn(self.shared.timeouts.heartbeat);
        }
        self.connector.close_listeners();
        self.connector.retain_dials(|_| false);
        self.broadcast(&Message::Goodbye(self.shared.history.record(RECORD_DEPTH)));
        // Of two ranks that leave together, one at least now reads the other's last calls.
        self.turn(Duration::ZERO);
        self.audit();
        // Closing a TCP connection with unread bytes discards what is still unsent, so the peer closes first.
        let is_settled = |line: &ControlConnection| {
            line.channel
                .as_ref()
                .is_none_or(ControlStream::is_delivered)
        };
        let deadline = Instant::now() + FAREWELL;
        while !self.lines.iter().all(is_settled) && Instant::now() < deadline {
            self.turn(deadline - Instant::now());
        }
    }

    fn turn(&mut self, longest: Duration) {
        let events = self
            .connector
            .poll(longest.min(self.next_beat.saturating_duration_since(Instant::now())));
        let now = Instant::now();
        let mut state = self.shared.lock();
        if now - std::mem::replace(&mut state.pulse, now) > self.shared.timeouts.lapse() {
            state.awake_since = now;
        }
        drop(state);
        for event in events.unwrap_or_else(|error| vec![Event::Fault(error)]) {
            self.handle(event).unwrap_or_else(|error| self.fail(error));
        }
        if now >= self.next_beat {
            self.next_beat = now + self.shared.timeouts.heartbeat;
            self.beat(now);
            self.audit();
            self.check_liveness(now);
        }
        self.release_goodbyes();
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Ready(WAKER) => self.serve_callers(),
            Event::Ready(RENDEZVOUS) => self.hear_rendezvous(),
            Event::Ready(peer) => self.hear(peer),
            Event::Reached {
                peer,
                endpoint,
                connection,
            } => {
                self.lines[peer].endpoint = Some(endpoint);
                self.install(peer, connection)?;
            }
            Event::Answered(connection) => match connection.purpose {
                Purpose::Control { rank } | Purpose::Connection { rank, .. }
                    if (self.rank + 1..self.lines.len()).contains(&rank.into()) =>
                {
                    self.install(rank.into(), connection)?;
                }
                _ => {}
            },
            Event::Unreachable { peer, report } => {
                self.await_rendezvous();
                return Err(self.unreachable(peer, &report));
            }
            Event::Starved(error) if self.is_meshed() => tracing::warn!("{error}"),
            Event::Starved(error) | Event::Fault(error) => {
                return Err(error);
            }
        }
        Ok(())
    }

    fn unreachable(&self, peer: usize, report: &str) -> Error {
        let (rank, host) = (self.rank, self.peer_infos[peer].host_name());
        let message = format!("rank {rank} could not connect to rank {peer} on {host}: {report}");
        if self.is_meshed() {
            Error::System(message.into())
        } else {
            Error::Join(message)
        }
    }

    fn install(
        &mut self,
        peer: usize,
        Authenticated {
            purpose,
            stream,
            segment,
        }: Authenticated,
    ) -> Result<()> {
        if let Purpose::Connection { channel, .. } = purpose {
            let wire = Connection::new(stream, segment);
            self.wired.insert((peer, channel));
            self.shared.publish(|state| {
                if let slot @ ConnectionState::Asked = state
                    .wires
                    .entry((peer, channel))
                    .or_insert(ConnectionState::Asked)
                {
                    *slot = ConnectionState::Ready(wire);
                    self.shared.untaken.fetch_add(1, Release);
                }
            });
        } else if !self.lines[peer].opened {
            let line = &mut self.lines[peer];
            (line.opened, line.is_local) = (true, stream.socket().is_local());
            line.channel = Some(ControlStream::new(stream, &self.connector.poller, peer)?);
            self.shared.lock().peers[peer].heard = Instant::now();
            if let Some(error) = self.shared.failure.get().cloned() {
                self.send(peer, &encode(&Message::Failure(error)));
            }
        }
        Ok(())
    }

    fn serve_callers(&mut self) {
        self.shared.waker.clear();
        let requests = std::mem::take(&mut self.shared.lock().requests);
        self.announce_failure();
        for request in requests {
            match request {
                Request::Connection {
                    peer,
                    channel,
                    bytes,
                } if peer < self.rank => self.dial_wire(peer, channel, bytes),
                Request::Connection {
                    peer,
                    channel,
                    bytes,
                } => self.send(peer, &encode(&Message::WantWire { channel, bytes })),
                Request::Post { to, topic, body } => {
                    let frame = encode(&Message::Group { topic, body });
                    to.into_iter().for_each(|peer| self.send(peer, &frame));
                }
                Request::Leave => self.leaving = true,
                #[cfg(test)]
                Request::Vanish => self.lines.iter_mut().for_each(|line| line.channel = None),
            }
        }
    }

    fn dial_wire(&mut self, peer: usize, channel: u8, bytes: u64) {
        let ControlConnection {
            channel: Some(_),
            endpoint: Some(endpoint),
            ..
        } = self.lines[peer]
        else {
            return;
        };
        if !self.leaving && self.wired.insert((peer, channel)) {
            let purpose = Purpose::Connection {
                rank: self.rank as u16,
                channel,
                bytes,
            };
            // If the listeners has closed, the control connection will soon say why.
            let (identity, endpoints) = (self.peer_infos[peer].identity, vec![endpoint]);
            self.connector.dial(DialTarget {
                peer,
                identity,
                endpoints,
                purpose,
                persistent: true,
                secret: self.secret,
                encrypt: self.encrypts_data,
            });
        }
    }

    fn hear_rendezvous(&mut self) {
        let Some(channel) = &mut self.rendezvous else {
            return;
        };
        match channel.receive(&self.connector.poller) {
            Ok(None) => {}
            Ok(Some(Message::Failure(error))) => self.fail(error),
            Ok(Some(_)) | Err(_) => self.rendezvous = None,
        }
    }

    /// A listeners is often closed only because its rank has given up on another. The rendezvous knows which.
    fn await_rendezvous(&mut self) {
        let deadline = Instant::now() + VERDICT_LIMIT;
        while self.rendezvous.is_some()
            && self.shared.failure.get().is_none()
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
            self.hear_rendezvous();
        }
    }

    fn hear(&mut self, peer: usize) {
        while let Some(channel) = &mut self.lines[peer].channel {
            match channel.receive(&self.connector.poller) {
                Ok(Some(message)) => self.obey(peer, message),
                Ok(None) => break,
                Err(error) => {
                    if let Some(damage) = damage(self.rank, peer, &error) {
                        self.fail(damage);
                    }
                    self.lose(peer, describe_break(&error));
                }
            }
        }
    }

    fn obey(&mut self, peer: usize, message: Message) {
        match message {
            Message::Meshed { leader } => self.lines[peer].leader = Some(leader),
            Message::Heartbeat(status) => {
                if let Some(mismatch) = self.compare(peer, status.calls()) {
                    self.fail(mismatch);
                }
                let known = &mut self.shared.lock().peers[peer];
                (known.status, known.heard) = (status, Instant::now());
            }
            Message::WantWire { channel, bytes } => self.dial_wire(peer, channel, bytes),
            Message::Group { topic, body } => {
                self.shared
                    .publish(|state| state.mail.entry((peer, topic)).or_default().push_back(body));
            }
            Message::Failure(error) => self.fail(error),
            Message::Goodbye(record) => {
                if let Some(mismatch) = self.compare(peer, record.calls()) {
                    self.fail(mismatch);
                }
                self.lines[peer].channel = None;
                self.goodbyes.insert(peer, record);
            }
            Message::Arrival { .. } | Message::Roster { .. } => {
                self.lose(peer, "it sent a control message out of turn".into());
            }
        }
    }

    /// A peer may answer our dial, send on the wire and leave, all before we have read its answer.
    fn release_goodbyes(&mut self) {
        if self.goodbyes.is_empty() {
            return;
        }
        self.connector.retain_dials(|dial| {
            dial.is_greeted() || !self.goodbyes.contains_key(&dial.target.peer)
        });
        let is_settled = |peer: usize| self.connector.dials().all(|dial| dial.target.peer != peer);
        for (peer, record) in self.goodbyes.extract_if(|&peer, _| is_settled(peer)) {
            self.shared.publish(|state| {
                state.peers[peer].status.record = record.clone();
                state.peers[peer].presence = Presence::Left(record);
                self.shared.left[peer].store(true, Release);
            });
        }
    }

    fn lose(&mut self, peer: usize, cause: String) {
        if !self.leaving {
            // The peer is told too, so that it learns the cause if it was only stopped.
            self.fail(Error::Lost { rank: peer, cause });
        }
        self.lines[peer].channel = None;
        self.connector.retain_dials(|dial| dial.target.peer != peer);
        self.shared
            .publish(|state| state.peers[peer].presence = Presence::Lost);
    }

    fn fail(&mut self, error: Error) {
        let _ = self.shared.failure.set(error.into_fatal(self.rank));
        self.announce_failure();
    }

    /// Every rank passes the failure on before its callers see it. So whoever sees a connection end has
    /// read the true cause on it first, and does not blame a rank that merely exited on the error.
    fn announce_failure(&mut self) {
        if let Some(error) = self
            .shared
            .failure
            .get()
            .filter(|_| !self.announced)
            .cloned()
        {
            self.announced = true;
            let failure = Message::Failure(error);
            self.broadcast(&failure);
            self.shared.publish_failure();
        }
    }

    fn send(&mut self, peer: usize, frame: &[u8]) {
        if let Some(channel) = &mut self.lines[peer].channel {
            channel.send(&self.connector.poller, frame);
        }
    }

    fn broadcast(&mut self, message: &Message) {
        let frame = encode(message);
        let channels = self
            .lines
            .iter_mut()
            .filter_map(|line| line.channel.as_mut());
        self.rendezvous
            .iter_mut()
            .chain(channels)
            .for_each(|it| it.send(&self.connector.poller, &frame));
    }
}

/// The error to report if `rank` has received damaged bytes from `peer`.
pub(super) fn damage(rank: usize, peer: usize, error: &io::Error) -> Option<Error> {
    let detail = is_damage(error).then(|| error.to_string())?;
    Some(Error::Damaged { rank, peer, detail })
}

/// How a connection's end reads in [`Error::Lost`].
pub(super) fn describe_break(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "its connection closed without a goodbye; its process probably crashed, exited or was killed"
                .into()
        }
        _ => format!("its connection broke: {error}"),
    }
}
