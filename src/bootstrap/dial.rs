//! The dialling side of a connection: it tries a listener's addresses until one proves to be that listener.
//!
//! Attempts overlap, because an address that drops packets never reports an error. The first attempt that
//! brings the right greeting goes on, and the others are closed before they have sent anything.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::config::SHORTEST_TOKEN;
use super::endpoint::{Endpoint, Lookup, with_scopes};
use super::handshake::{
    self, GREETING_BYTES, REPLY_BYTES, Rejection, Requested, Session, field, least_protection,
};
use super::purpose::Purpose;
use super::secret::Secret;
use crate::os::{self, Poller, SegmentHandle, Socket};
use crate::transport::{Protection, Stream};

/// How long an address is tried alone before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(100);
/// The pause between two passes over the addresses doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// If no machine has accepted an attempt after this long, a persistent dial makes a new one.
const STALE: Duration = Duration::from_secs(5);

/// When an attempt without a greeting is first probed, and the limit on silence that gives a probe every 2 s.
const PROBE_AFTER: Duration = Duration::from_secs(1);
const PROBE_LIMIT: Duration = Duration::from_secs(12);

/// A listener, and the connection that we want to it.
#[derive(Clone, Debug)]
pub(crate) struct DialTarget {
    pub identity: u64,
    pub endpoints: Vec<Endpoint>,
    pub purpose: Purpose,
    /// Whether to keep trying while nothing listens there.
    pub persistent: bool,
    pub secret: Secret,
    /// Whether a connection that leaves the host is encrypted. If not, it carries a checksum.
    pub encrypt: bool,
}

/// A connection on which both ends have proved the secret.
pub(crate) struct Reached {
    pub endpoint: Endpoint,
    pub stream: Stream,
    pub segment_handle: Option<SegmentHandle>,
}

struct Attempt {
    endpoint: Endpoint,
    socket: Socket,
    started: Instant,
    is_probed: bool,
    received: Vec<u8>,
    segment_handle: Option<SegmentHandle>,
    /// Set once the greeting has come and our request has been sent.
    requested: Option<Requested>,
}

/// Why an attempt ended.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
enum Failure {
    /// The address leads to a machine, but the listener is not there, or not yet.
    Refused(String),
    /// Nothing is known of the listener.
    Unreachable(String),
    /// The listener is there, but the attempt must be repeated.
    Busy(String),
    /// This process has run out of descriptors or memory.
    Exhausted(String),
    /// No attempt can succeed.
    Final(String),
}

impl From<Rejection> for Failure {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Stranger | Rejection::WrongListener => Self::Refused(rejection.to_string()),
            _ => Self::Final(rejection.to_string()),
        }
    }
}

impl Failure {
    fn of(error: io::Error, is_greeted: bool) -> Self {
        use ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof, WouldBlock};
        let why = error.to_string();
        match error.kind() {
            _ if os::is_exhausted(&error) => Self::Exhausted(why),
            kind if is_greeted || kind == WouldBlock => Self::Busy(why),
            ConnectionRefused | ConnectionReset | NotFound | UnexpectedEof => Self::Refused(why),
            _ => Self::Unreachable(why),
        }
    }
}

pub(crate) struct Dial {
    pub target: DialTarget,
    /// The target's endpoints, with the addresses in place of a host name.
    endpoints: Vec<Endpoint>,
    lookup: Option<Lookup>,
    attempts: Vec<Attempt>,
    /// The next endpoint to try in this pass over them, and when.
    next: usize,
    due: Instant,
    pause: Duration,
    /// Whether another pass follows this one.
    again: bool,
    /// Why each endpoint failed when it was last tried.
    failures: Vec<(Endpoint, Failure)>,
}

impl Dial {
    pub fn new(target: DialTarget) -> Self {
        let now = Instant::now();
        let lookup = match target.endpoints[..] {
            [Endpoint::Host(host)] => Some(Lookup::new(host)),
            _ => None,
        };
        let fixed = target.endpoints.iter().filter(|_| lookup.is_none());
        Self {
            endpoints: with_scopes(fixed.copied()),
            attempts: Vec::new(),
            next: 0,
            due: now,
            pause: FIRST_PAUSE,
            again: target.persistent || lookup.is_some(),
            failures: Vec::new(),
            lookup,
            target,
        }
    }

    /// When `advance` must be called even if no socket is ready.
    pub fn due(&self) -> Option<Instant> {
        let has_more = self.next < self.endpoints.len() || self.again;
        (has_more && !self.is_greeted()).then_some(self.due)
    }

    /// Whether our request has been sent, so that the other end may already count the connection as made.
    pub fn is_greeted(&self) -> bool {
        self.attempts.iter().any(|it| it.requested.is_some())
    }

    /// Whether a machine has accepted a connection. If no greeting follows, the process there is stopped.
    pub fn is_connected(&self) -> bool {
        self.attempts.iter().any(Attempt::is_connected)
    }

    /// Has the kernel probe the attempts that have waited long for a greeting. Nothing else is sent on them, so
    /// a connection that the other machine has forgotten would otherwise look like a stopped process for ever.
    pub fn probe_slow_attempts(&mut self, now: Instant) {
        for attempt in &mut self.attempts {
            let is_slow = now > attempt.started + PROBE_AFTER && attempt.requested.is_none();
            if is_slow && !std::mem::replace(&mut attempt.is_probed, true) {
                _ = attempt.socket.keep_alive(PROBE_LIMIT);
            }
        }
    }

    /// Whether the listener's machine has said that it is not there, and no attempt is still open. Only the
    /// likeliest address counts: the others, such as a bridge's, may lead to some other machine.
    pub fn is_refused(&self) -> bool {
        let is_tcp = |endpoint: &&Endpoint| matches!(endpoint, Endpoint::Tcp(_));
        let likeliest = self
            .endpoints
            .iter()
            .find(is_tcp)
            .or(self.endpoints.first());
        let is_refusal = |(endpoint, failure): &(_, Failure)| {
            Some(endpoint) == likeliest && matches!(failure, Failure::Refused(_))
        };
        self.attempts.is_empty() && self.failures.iter().any(is_refusal)
    }

    /// Whether the dial failed because this process ran out of descriptors or memory.
    pub fn is_exhausted(&self) -> bool {
        let is_exhaustion = |(_, failure): &(_, Failure)| matches!(failure, Failure::Exhausted(_));
        self.failures.iter().any(is_exhaustion)
    }

    /// Goes as far as it can without blocking. An error lists what was tried.
    pub fn advance(&mut self, poller: &Poller, key: usize) -> Result<Option<Reached>, String> {
        for mut attempt in std::mem::take(&mut self.attempts) {
            match attempt.advance(&self.target) {
                Ok(Some(Session { protection, keys })) => {
                    return Ok(Some(Reached {
                        endpoint: attempt.endpoint,
                        stream: Stream::new(attempt.socket, protection, &keys),
                        segment_handle: attempt.segment_handle,
                    }));
                }
                Ok(None) if attempt.requested.is_some() => {
                    self.attempts = vec![attempt];
                    return Ok(None);
                }
                Ok(None) => self.attempts.push(attempt),
                Err(failure) => self.note(attempt.endpoint, failure)?,
            }
        }
        while self.due().is_some_and(|due| due <= Instant::now()) {
            self.try_next(poller, key)?;
        }
        if self.attempts.is_empty() && self.due().is_none() {
            Err(self.report())
        } else {
            Ok(None)
        }
    }

    fn try_next(&mut self, poller: &Poller, key: usize) -> Result<(), String> {
        let Some(&endpoint) = self.endpoints.get(self.next) else {
            return self.begin_pass();
        };
        self.next += 1;
        if self.attempts.iter().any(|it| it.endpoint == endpoint) {
            return Ok(());
        }
        let socket = self.connect(endpoint, poller, key);
        let is_local = !matches!(endpoint, Endpoint::Tcp(_));
        if is_local && matches!(socket, Ok(_) | Err(Failure::Busy(_))) {
            // The listener is on this host. If TCP overtook this attempt, the ranks would disagree on that.
            self.next = self.endpoints.len();
        }
        match socket {
            Ok(socket) => {
                let now = Instant::now();
                self.attempts.push(Attempt {
                    endpoint,
                    socket,
                    started: now,
                    is_probed: false,
                    received: Vec::new(),
                    segment_handle: None,
                    requested: None,
                });
                self.due = now + HEAD_START;
                Ok(())
            }
            Err(failure) => self.note(endpoint, failure),
        }
    }

    fn begin_pass(&mut self) -> Result<(), String> {
        let now = Instant::now();
        if self.target.persistent {
            self.attempts
                .retain(|it| now - it.started < STALE || it.is_connected());
        }
        if let Some(lookup) = &mut self.lookup {
            let host = Endpoint::Host(lookup.host);
            match lookup.poll() {
                Some(Ok(addresses)) => {
                    self.endpoints = with_scopes(addresses.into_iter().map(Endpoint::Tcp));
                }
                Some(Err(why)) => self.note(host, Failure::Unreachable(why))?,
                None => {}
            }
        }
        self.next = 0;
        self.due = now + self.pause;
        self.again = self.target.persistent || self.lookup.is_some();
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Ok(())
    }

    fn connect(&self, endpoint: Endpoint, poller: &Poller, key: usize) -> Result<Socket, Failure> {
        let socket = match endpoint {
            Endpoint::Local => Socket::connect_local(self.target.identity),
            Endpoint::LocalName(name) => Socket::connect_local(name),
            Endpoint::Tcp(address) => Socket::connect_tcp(address),
            Endpoint::Host(_) => unreachable!("a host name is a target's only endpoint"),
        };
        let socket = socket
            .and_then(|socket| poller.watch(socket.handle(), key).map(|()| socket))
            .map_err(|error| Failure::of(error, false));
        let socket = match socket {
            // A local name is absent on every host but the listener's, so that says nothing.
            Err(Failure::Refused(why))
                if endpoint == Endpoint::Local && self.endpoints.len() > 1 =>
            {
                return Err(Failure::Unreachable(why));
            }
            other => other?,
        };
        if socket.is_local() && !self.target.secret.admits(&socket) {
            return Err(Failure::Final(format!(
                "another user listens there; ranks of different users need a RINGFOLD_TOKEN of at least {SHORTEST_TOKEN} characters"
            )));
        }
        // If the listener may be on another host, any user here could take its name and forward our handshake.
        if socket.is_local() && self.target.endpoints.len() > 1 && !socket.is_same_user() {
            return Err(Failure::Unreachable("another user holds it".into()));
        }
        Ok(socket)
    }

    fn note(&mut self, endpoint: Endpoint, failure: Failure) -> Result<(), String> {
        self.again |= matches!(failure, Failure::Busy(_));
        let is_final = matches!(failure, Failure::Exhausted(_) | Failure::Final(_));
        let report = format!("tried {endpoint}: {failure}");
        self.failures.retain(|(earlier, _)| *earlier != endpoint);
        self.failures.push((endpoint, failure));
        self.due = Instant::now();
        if is_final { Err(report) } else { Ok(()) }
    }

    /// Every address, and why it failed.
    pub fn report(&self) -> String {
        let line = |endpoint: &Endpoint| match self.failures.iter().find(|it| it.0 == *endpoint) {
            Some((_, failure)) => format!("{endpoint}: {failure}"),
            None => format!("{endpoint}: no answer"),
        };
        let is_resolved = !self.endpoints.is_empty();
        let endpoints = if is_resolved {
            &self.endpoints
        } else {
            &self.target.endpoints
        };
        let lines = Vec::from_iter(endpoints.iter().map(line));
        format!("tried {}", lines.join("; "))
    }
}

impl Attempt {
    fn is_connected(&self) -> bool {
        self.socket.is_local() || self.socket.peer_address().is_ok()
    }

    /// The session, once the handshake is complete. It reads no byte beyond the reply.
    fn advance(&mut self, target: &DialTarget) -> Result<Option<Session>, Failure> {
        if self.requested.is_none() {
            let is_whole = self.fill(GREETING_BYTES);
            handshake::check_preamble(&self.received)?;
            if !is_whole? {
                return Ok(None);
            }
            self.send_request(target)?;
        }
        if !self.fill(REPLY_BYTES)? {
            return Ok(None);
        }
        let reply = field(&self.received, 0);
        let session = self.requested.take().map(|it| it.confirm(&reply));
        Ok(session.transpose()?)
    }

    fn send_request(&mut self, target: &DialTarget) -> Result<(), Failure> {
        let greeting = field(&std::mem::take(&mut self.received), 0);
        handshake::check_greeting(&greeting, target.identity)?;
        if !target.secret.admits(&self.socket) {
            return Err(Failure::Unreachable(
                "without RINGFOLD_TOKEN only a process of the same user on this host may answer"
                    .into(),
            ));
        }
        // The port of a rendezvous is known before it opens. So even on loopback a stranger could answer
        // there first, and forward the handshake. Other listeners are open before anyone learns their port.
        let least = if target.purpose == Purpose::Rendezvous && !self.socket.is_local() {
            Protection::Encryption
        } else {
            least_protection(&self.socket, target.encrypt)
        };
        let (requested, request) =
            Requested::new(&target.secret, &greeting, &target.purpose, least)?;
        // An empty send buffer takes so few bytes whole.
        self.socket
            .write(&request)
            .map_err(|error| Failure::of(error, true))?;
        self.requested = Some(requested);
        Ok(())
    }

    /// Whether `length` bytes have been received.
    fn fill(&mut self, length: usize) -> Result<bool, Failure> {
        let is_greeted = self.requested.is_some();
        while self.received.len() < length {
            let mut buffer = vec![0; length - self.received.len()];
            match self.socket.read_with_segment(&mut buffer) {
                Ok((0, _)) => {
                    return Err(Failure::of(
                        io::Error::new(ErrorKind::UnexpectedEof, "it hung up"),
                        is_greeted,
                    ));
                }
                Ok((count, segment_handle)) => {
                    self.received.extend_from_slice(&buffer[..count]);
                    self.segment_handle = self.segment_handle.take().or(segment_handle);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(Failure::of(error, is_greeted)),
            }
        }
        Ok(true)
    }
}
