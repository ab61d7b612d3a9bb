//! Makes and accepts connections, and hands over only those that have proved the secret.
//!
//! Until then a caller costs one descriptor and a few hundred bytes. Only so many callers are held at once.
//! One that stays silent is dropped to make room; if it was a real peer, it dials again.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::accept::{Incoming, Progress};
use super::dial::{Dial, DialTarget};
use super::listener::{Endpoint, Listeners};
use super::purpose::Purpose;
use super::secret::Secret;
use crate::os::{self, Poller, Segment, Socket};
use crate::transport::Stream;
use crate::types::error::{Error, Result};

/// The poller's key for the listeners. Keys below it belong to the connector's owner.
pub(crate) const LISTENER_KEY: usize = 1 << 30;
const MOST_CALLERS: usize = 128;
/// A caller has this long to prove the secret, and a shorter time if others are waiting for its place.
const CALLER_LIMIT: Duration = Duration::from_secs(10);
const CALLER_LIMIT_WHEN_FULL: Duration = Duration::from_millis(200);
/// How many connections are accepted from a listener in one turn, so that a flood cannot starve the owner.
const ACCEPT_BATCH: usize = 32;
/// How long to wait before accepting again when there is no room.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// A connection that has proved the secret. One for data between ranks on one host comes with its segment.
pub(crate) struct Authenticated {
    pub purpose: Purpose,
    pub stream: Stream,
    pub segment: Option<Segment>,
}

pub(crate) enum Event {
    /// One of the owner's own keys is ready.
    Ready(usize),
    /// A peer has connected to us. If that took this process's last descriptors, `shortage` says so.
    Accepted {
        connection: Authenticated,
        shortage: Option<Error>,
    },
    /// A dial has succeeded.
    Reached {
        identity: u64,
        endpoint: Endpoint,
        connection: Authenticated,
    },
    /// A dial has failed.
    Unreachable { dial: Box<Dial>, report: String },
    /// This process could not create or attach the segment of a data connection of the rank with this mailbox.
    Fault { mailbox: u64, error: Error },
}

pub(crate) struct Connector {
    pub poller: Poller,
    listeners: Listeners,
    secret: Secret,
    /// Connections that have yet to prove the secret, the oldest first, with the times at which they came.
    callers: BTreeMap<usize, (Incoming, Instant)>,
    dials: BTreeMap<usize, Dial>,
    last_key: usize,
    /// When to accept again without an event, because connections were left waiting.
    accept_due: Option<Instant>,
    /// Descriptors that are given up when the process has no others. It can then still accept a connection,
    /// and tell the peer what is wrong.
    reserve: Option<(Socket, Socket)>,
    /// Why no connection can be accepted, even with the reserve.
    exhaustion: Option<Error>,
}

impl Connector {
    pub fn new(listeners: Listeners, secret: Secret) -> Result<Self> {
        let open = || {
            let poller = Poller::new()?;
            for listener in &listeners.listeners {
                poller.watch(listener.handle(), LISTENER_KEY)?;
            }
            let is_listening = !listeners.listeners.is_empty();
            Ok((poller, is_listening.then(Socket::pair).transpose()?))
        };
        let (poller, reserve) = open().map_err(Error::system("watch for connections"))?;
        Ok(Self {
            poller,
            listeners,
            secret,
            callers: BTreeMap::new(),
            dials: BTreeMap::new(),
            last_key: LISTENER_KEY,
            accept_due: None,
            reserve,
            exhaustion: None,
        })
    }

    pub fn dial(&mut self, target: DialTarget) {
        self.last_key += 1;
        self.dials.insert(self.last_key, Dial::new(target));
    }

    pub fn dials(&self) -> impl Iterator<Item = &Dial> {
        self.dials.values()
    }

    pub fn retain_dials(&mut self, mut keep: impl FnMut(&Dial) -> bool) {
        self.dials.retain(|_, dial| keep(dial));
    }

    /// The system's error, while the process has no descriptor left to accept a connection with.
    pub fn exhaustion(&self) -> Option<&Error> {
        self.exhaustion.as_ref().filter(|_| self.callers.is_empty())
    }

    /// Stops listening, which frees the ports.
    pub fn close_listeners(&mut self) {
        self.listeners.listeners.clear();
        self.callers.clear();
    }

    /// Sleeps for at most `timeout`, and returns what happened, which may be nothing.
    pub fn poll(&mut self, timeout: Duration) -> Result<Vec<Event>> {
        let dues = self.dials.values().filter_map(Dial::due);
        let until_due = |due: Instant| due.saturating_duration_since(Instant::now());
        let timeout = (dues.chain(self.accept_due).map(until_due)).fold(timeout, Duration::min);
        let mut keys = self
            .poller
            .wait(timeout)
            .map_err(Error::system("wait for connections"))?;

        let now = Instant::now();
        for dial in self.dials.values_mut() {
            dial.probe_slow_attempts(now);
        }
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        let due_dials = self.dials.iter().filter(|(_, dial)| is_due(dial.due()));
        keys.extend(due_dials.map(|(key, _)| key));
        let should_accept = is_due(self.accept_due) || keys.contains(&LISTENER_KEY);
        let events = Vec::from_iter(keys.into_iter().filter_map(|key| match key {
            ..LISTENER_KEY => Some(Event::Ready(key)),
            _ if self.dials.contains_key(&key) => self.advance_dial(key),
            _ => self.advance_caller(key),
        }));
        self.callers
            .retain(|_, (_, arrived)| *arrived + CALLER_LIMIT > now);
        if should_accept {
            self.accept();
        }
        Ok(events)
    }

    fn advance_dial(&mut self, key: usize) -> Option<Event> {
        let dial = self.dials.get_mut(&key)?;
        let outcome = dial.advance(&self.poller, key).transpose()?;
        let dial = Box::new(self.dials.remove(&key)?);
        let reached = match outcome {
            Ok(reached) => reached,
            Err(report) => return Some(Event::Unreachable { dial, report }),
        };
        let purpose = dial.target.purpose;
        let segment = match (reached.segment_handle, purpose) {
            (Some(handle), Purpose::Data(data)) => {
                Segment::attach(handle, data.bytes as usize).map(Some)
            }
            _ => Ok(None),
        };
        let connection = segment.and_then(|it| self.hand_over(purpose, reached.stream, it));
        Some(match connection {
            Ok(connection) => Event::Reached {
                identity: dial.target.identity,
                endpoint: reached.endpoint,
                connection,
            },
            Err(error) => Event::Fault {
                mailbox: match purpose {
                    Purpose::Data(data) => data.from.mailbox,
                    _ => 0,
                },
                error: Error::system("attach shared memory")(error),
            },
        })
    }

    fn hand_over(
        &self,
        purpose: Purpose,
        stream: Stream,
        segment: Option<Segment>,
    ) -> io::Result<Authenticated> {
        self.poller.forget(stream.socket().handle())?;
        Ok(Authenticated {
            purpose,
            stream,
            segment,
        })
    }

    fn accept(&mut self) {
        self.accept_due = None;
        self.exhaustion = None;
        for listener in 0..self.listeners.listeners.len() {
            if let Some(pause) = self.accept_from(listener) {
                self.accept_due = Some(Instant::now() + pause);
            }
        }
    }

    /// Returns when to try again, if connections may still be waiting.
    fn accept_from(&mut self, listener: usize) -> Option<Duration> {
        for _ in 0..ACCEPT_BATCH {
            if self.callers.len() >= MOST_CALLERS && !self.drop_a_silent_caller() {
                return Some(ACCEPT_PAUSE);
            }
            match self.listeners.listeners[listener].accept() {
                Ok(socket) => _ = self.greet(socket),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if os::is_exhausted(&error) => {
                    if !self.drop_a_silent_caller() && self.reserve.take().is_none() {
                        self.exhaustion = Some(Error::system("accept a connection")(error));
                        return Some(ACCEPT_PAUSE);
                    }
                }
                Err(_) => {} // That caller has gone already.
            }
        }
        Some(Duration::ZERO)
    }

    fn drop_a_silent_caller(&mut self) -> bool {
        let oldest = self.callers.first_entry();
        let silent = oldest.filter(|entry| entry.get().1.elapsed() > CALLER_LIMIT_WHEN_FULL);
        silent.map(|entry| entry.remove()).is_some()
    }

    fn greet(&mut self, socket: Socket) -> io::Result<()> {
        let caller = Incoming::greet(socket, self.listeners.identity)?;
        self.last_key += 1;
        self.poller.watch(caller.handle(), self.last_key)?;
        self.callers.insert(self.last_key, (caller, Instant::now()));
        Ok(())
    }

    fn advance_caller(&mut self, key: usize) -> Option<Event> {
        let (caller, arrived) = self.callers.remove(&key)?;
        let proved = match caller.advance(&self.secret) {
            Progress::Pending(caller) => {
                self.callers.insert(key, (caller, arrived));
                return None;
            }
            Progress::Refused => return None,
            Progress::Proved(proved) => proved,
        };
        let purpose = *proved.purpose();
        let (segment, segment_handle) = match purpose {
            Purpose::Data(data) if proved.is_local() => {
                match Segment::create_with_handle(data.bytes as usize) {
                    Ok(created) => Some(created).unzip(),
                    Err(error) => {
                        let error = Error::system("create shared memory")(error);
                        let mailbox = data.to.mailbox;
                        return Some(Event::Fault { mailbox, error });
                    }
                }
            }
            _ => (None, None),
        };
        // If the reply cannot be sent, as when too many segment handles are in flight, the peer dials again.
        let stream = proved.accept(segment_handle).ok()?;
        Some(Event::Accepted {
            connection: self.hand_over(purpose, stream, segment).ok()?,
            shortage: self.refill_reserve().err(),
        })
    }

    fn refill_reserve(&mut self) -> Result<()> {
        if self.reserve.is_none() {
            self.reserve = Some(Socket::pair().map_err(Error::system("accept a connection"))?);
        }
        Ok(())
    }
}
