//! The dialling side of a connection: trying a listeners's addresses until one proves to be it.
//!
//! Attempts overlap, because an address that swallows packets never says so. The first to bring the
//! right greeting goes on, and the rest are dropped before they have said anything.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::handshake::{
    self, GREETING_BYTES, Greeting, Purpose, REPLY_BYTES, Rejection, Request, Secret, field,
};
use super::listener::Endpoint;
use crate::os::{self, Poller, SegmentHandle, Socket};

/// How long an address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// After this long without a greeting, an attempt that may be repeated starts afresh.
const STALE: Duration = Duration::from_secs(5);

/// A listeners, and what we want of it.
#[derive(Clone, Debug)]
pub(crate) struct DialTarget {
    pub peer: usize,
    pub identity: u64,
    pub endpoints: Vec<Endpoint>,
    pub purpose: Purpose,
    /// Whether to keep trying while nothing listens there.
    pub persistent: bool,
}

/// A connection on which both ends have proved the secret.
pub(crate) struct Reached {
    pub endpoint: Endpoint,
    pub socket: Socket,
    pub segment_handle: Option<SegmentHandle>,
}

struct Attempt {
    /// An index into the target's endpoints.
    way: usize,
    socket: Socket,
    started: Instant,
    received: Vec<u8>,
    segment_handle: Option<SegmentHandle>,
    /// Set once the greeting is in and our request is out.
    exchange: Option<(Greeting, Request)>,
}

/// Why an attempt ended.
enum Setback {
    /// The listeners is not at this address, or not yet.
    Absent(String),
    /// The listeners is there, but was too busy.
    Busy(String),
    /// No attempt can succeed.
    Final(String),
}

impl From<Rejection> for Setback {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Stranger | Rejection::WrongDoor => Self::Absent(rejection.to_string()),
            Rejection::Version(_) | Rejection::Secret => Self::Final(rejection.to_string()),
        }
    }
}

impl Setback {
    fn of(error: io::Error, greeted: bool) -> Self {
        match error.kind() {
            _ if os::is_exhausted(&error) => Self::Final(error.to_string()),
            kind if greeted || kind == ErrorKind::WouldBlock => Self::Busy(error.to_string()),
            _ => Self::Absent(error.to_string()),
        }
    }
}

pub(crate) struct Dial {
    pub target: DialTarget,
    pub started: Instant,
    attempts: Vec<Attempt>,
    /// The next endpoint to try in this pass over them, and when.
    next: usize,
    due: Instant,
    pause: Duration,
    /// Whether another pass follows this one.
    again: bool,
    /// What came of each endpoint last time.
    outcomes: Vec<Option<String>>,
}

impl Dial {
    pub fn new(target: DialTarget) -> Self {
        let (now, outcomes) = (Instant::now(), vec![None; target.endpoints.len()]);
        let again = target.persistent;
        Self {
            target,
            started: now,
            attempts: Vec::new(),
            next: 0,
            due: now,
            pause: FIRST_PAUSE,
            again,
            outcomes,
        }
    }

    /// When `advance` must be called even if no socket has news.
    pub fn due(&self) -> Option<Instant> {
        (!self.is_greeted() && (self.next < self.target.endpoints.len() || self.again))
            .then_some(self.due)
    }

    /// Whether our request is out, so that the other end may already count the connection as made.
    pub fn is_greeted(&self) -> bool {
        self.attempts
            .iter()
            .any(|attempt| attempt.exchange.is_some())
    }

    /// Writes a short frame behind our request, if that is out.
    pub fn send_early(&self, frame: &[u8]) {
        let greeted = self
            .attempts
            .iter()
            .filter(|attempt| attempt.exchange.is_some());
        greeted.for_each(|attempt| _ = attempt.socket.write(frame));
    }

    /// Goes as far as it can without blocking. An error lists what was tried.
    pub fn advance(
        &mut self,
        secret: &Secret,
        poller: &Poller,
        key: usize,
    ) -> Result<Option<Reached>, String> {
        let mut waiting = std::mem::take(&mut self.attempts).into_iter();
        while let Some(mut attempt) = waiting.next() {
            let outcome = attempt.advance(secret, &self.target);
            if attempt.exchange.is_some() {
                self.attempts.clear();
                waiting.by_ref().for_each(drop);
            }
            match outcome {
                Ok(true) => {
                    let endpoint = self.target.endpoints[attempt.way];
                    return Ok(Some(Reached {
                        endpoint,
                        socket: attempt.socket,
                        segment_handle: attempt.segment_handle,
                    }));
                }
                Ok(false) => self.attempts.push(attempt),
                Err(setback) => self.note(attempt.way, setback)?,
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
        let (way, now) = (self.next, Instant::now());
        let Some(&endpoint) = self.target.endpoints.get(way) else {
            self.attempts
                .retain(|attempt| !self.target.persistent || now - attempt.started < STALE);
            (self.next, self.due, self.again) = (0, now + self.pause, self.target.persistent);
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            return Ok(());
        };
        self.next += 1;
        if self.attempts.iter().any(|attempt| attempt.way == way) {
            return Ok(());
        }
        let socket = match endpoint {
            Endpoint::Local => Socket::connect_local(self.target.identity),
            Endpoint::Tcp(address) => Socket::connect_tcp(address),
        };
        let socket = socket.and_then(|socket| poller.watch(socket.handle(), key).map(|()| socket));
        let mut socket = socket.map_err(|error| Setback::of(error, false));
        // If the listeners may be on another host, anyone here could take its name and proxy our handshake to it.
        let may_be_remote = endpoint == Endpoint::Local && self.target.endpoints.len() > 1;
        if may_be_remote && socket.as_ref().is_ok_and(|socket| !socket.is_same_user()) {
            socket = Err(Setback::Absent("another user holds it".into()));
        }
        if endpoint == Endpoint::Local && !matches!(socket, Err(Setback::Absent(_))) {
            // The listeners is on this host. TCP must not overtake, or the ranks would disagree on that.
            self.next = self.target.endpoints.len();
        }
        match socket {
            Ok(socket) => {
                let received = Vec::new();
                self.attempts.push(Attempt {
                    way,
                    socket,
                    started: now,
                    received,
                    segment_handle: None,
                    exchange: None,
                });
                self.due = now + HEAD_START;
                Ok(())
            }
            Err(setback) => self.note(way, setback),
        }
    }

    fn note(&mut self, way: usize, setback: Setback) -> Result<(), String> {
        self.again |= matches!(setback, Setback::Busy(_));
        match setback {
            Setback::Absent(why) | Setback::Busy(why) => self.outcomes[way] = Some(why),
            Setback::Final(why) => {
                return Err(format!("tried {}: {why}", self.target.endpoints[way]));
            }
        }
        self.due = Instant::now();
        Ok(())
    }

    /// Every address, with what came of it.
    pub fn report(&self) -> String {
        let line = |(endpoint, outcome): (_, &Option<String>)| {
            format!("{endpoint}: {}", outcome.as_deref().unwrap_or("no answer"))
        };
        let lines: Vec<_> = self
            .target
            .endpoints
            .iter()
            .zip(&self.outcomes)
            .map(line)
            .collect();
        format!("tried {}", lines.join("; "))
    }
}

impl Attempt {
    /// Whether the handshake is complete. It reads no byte beyond that.
    fn advance(&mut self, secret: &Secret, target: &DialTarget) -> Result<bool, Setback> {
        let (greeting, request) = match self.exchange {
            Some(exchange) => exchange,
            None => {
                let whole = self.fill(GREETING_BYTES);
                handshake::check_preamble(&self.received)?;
                if !whole? {
                    return Ok(false);
                }
                let greeting = field(&std::mem::take(&mut self.received), 0);
                let nonce =
                    handshake::random().map_err(|error| Setback::Final(error.to_string()))?;
                let request =
                    handshake::request(secret, target.identity, &greeting, target.purpose, nonce)?;
                // An empty send buffer takes so few bytes whole.
                self.socket
                    .write(&request)
                    .map_err(|error| Setback::of(error, true))?;
                *self.exchange.insert((greeting, request))
            }
        };
        if !self.fill(REPLY_BYTES)? {
            return Ok(false);
        }
        handshake::confirm(secret, &greeting, &request, &field(&self.received, 0))?;
        Ok(true)
    }

    /// Whether `length` bytes have been received.
    fn fill(&mut self, length: usize) -> Result<bool, Setback> {
        let greeted = self.exchange.is_some();
        while self.received.len() < length {
            let buffer = &mut [0; GREETING_BYTES][..length - self.received.len()];
            match self.socket.read_with_segment(buffer) {
                Ok((0, _)) => return Err(Setback::of(io::Error::other("it hung up"), greeted)),
                Ok((count, segment_handle)) => {
                    self.received.extend_from_slice(&buffer[..count]);
                    self.segment_handle = self.segment_handle.take().or(segment_handle);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(Setback::of(error, greeted)),
            }
        }
        Ok(true)
    }
}
