//! Makes and takes connections, and hands over only those that have proved the secret.
//!
//! Until then a caller costs one descriptor and a few hundred bytes. There is room for only so many,
//! and the oldest makes way; a real peer that is turned out dials again.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use super::accept::{Caller, Progress};
use super::dial::{Dial, DialTarget};
use super::listener::{Endpoint, Listeners};
use super::purpose::Purpose;
use super::secret::Secret;
use crate::os::{self, Poller, Segment, Socket};
use crate::transport::Stream;
use crate::types::error::{Error, Result};

/// The poller's keys below this one are the owner's. This one is the listeners'.
const DOOR: usize = 1 << 30;
const MOST_CALLERS: usize = 128;
const CALLER_PATIENCE: Duration = Duration::from_secs(10);
/// Accepted from a listener in one turn, so that a flood cannot starve the owner.
const ACCEPT_BATCH: usize = 32;
const STARVED_PAUSE: Duration = Duration::from_millis(50);

/// A connection that has proved the secret. A wire between ranks on one host comes with its segment.
pub(crate) struct Authenticated {
    pub purpose: Purpose,
    pub stream: Stream,
    pub segment: Option<Segment>,
}

pub(crate) enum Event {
    /// One of the owner's own keys has news.
    Ready(usize),
    /// Somebody dialled us.
    Answered(Authenticated),
    /// A dial succeeded.
    Reached {
        peer: usize,
        endpoint: Endpoint,
        connection: Authenticated,
    },
    /// A dial failed; `report` lists what was tried.
    Unreachable { peer: usize, report: String },
    /// A caller, who may be a stranger, could not be accepted for want of descriptors.
    Starved(Error),
    /// This process could not do its part for a peer.
    Fault(Error),
}

pub(crate) struct Connector {
    pub poller: Poller,
    listeners: Listeners,
    secret: Secret,
    callers: BTreeMap<usize, (Caller, Instant)>,
    dials: BTreeMap<usize, Dial>,
    last_key: usize,
    /// When to accept again without being told, because connections were left waiting.
    accept_due: Option<Instant>,
}

impl Connector {
    pub fn new(listeners: Listeners, secret: Secret) -> Result<Self> {
        let watch = |poller: Poller| {
            listeners
                .listeners
                .iter()
                .try_for_each(|listener| poller.watch(listener.handle(), DOOR))
                .map(|()| poller)
        };
        let poller = Poller::new()
            .and_then(watch)
            .map_err(Error::system("watch for connections"))?;
        let (callers, dials) = Default::default();
        Ok(Self {
            poller,
            listeners,
            secret,
            callers,
            dials,
            last_key: DOOR,
            accept_due: None,
        })
    }

    pub fn dial(&mut self, target: DialTarget) {
        self.last_key += 1;
        self.dials.insert(self.last_key, Dial::new(target));
    }

    pub fn dials(&self) -> impl Iterator<Item = &Dial> {
        self.dials.values()
    }

    pub fn retain_dials(&mut self, keep: impl Fn(&Dial) -> bool) {
        self.dials.retain(|_, dial| keep(dial));
    }

    /// Stops listening, which frees the ports.
    pub fn close_listeners(&mut self) {
        self.listeners.listeners.clear();
        self.callers.clear();
    }

    /// Sleeps for at most `timeout`, and returns what happened, which may be nothing.
    pub fn poll(&mut self, timeout: Duration) -> Result<Vec<Event>> {
        let due = self
            .dials
            .values()
            .filter_map(Dial::due)
            .chain(self.accept_due)
            .min();
        let timeout = due.map_or(timeout, |due| {
            timeout.min(due.saturating_duration_since(Instant::now()))
        });
        let mut keys = self
            .poller
            .wait(timeout)
            .map_err(Error::system("wait for connections"))?;

        let now = Instant::now();
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        keys.extend(
            self.dials
                .iter()
                .filter(|(_, dial)| is_due(dial.due()))
                .map(|(key, _)| key),
        );
        keys.extend(is_due(self.accept_due).then_some(DOOR));
        let events = keys.into_iter().filter_map(|key| match key {
            ..DOOR => Some(Event::Ready(key)),
            DOOR => self.accept().err().map(Event::Starved),
            _ if self.dials.contains_key(&key) => self.advance_dial(key),
            _ => self.hear_caller(key),
        });
        let events = events.collect();
        self.callers
            .retain(|_, (_, arrived)| *arrived + CALLER_PATIENCE > now);
        Ok(events)
    }

    fn advance_dial(&mut self, key: usize) -> Option<Event> {
        let outcome = self
            .dials
            .get_mut(&key)?
            .advance(&self.poller, key)
            .transpose()?;
        let DialTarget { peer, purpose, .. } = self.dials.remove(&key)?.target;
        let reached = match outcome {
            Ok(reached) => reached,
            Err(report) => return Some(Event::Unreachable { peer, report }),
        };
        let segment = match (reached.segment_handle, purpose) {
            (Some(segment_handle), Purpose::Connection { bytes, .. }) => {
                Segment::attach(segment_handle, bytes as usize).map(Some)
            }
            _ => Ok(None),
        };
        Some(
            match segment.and_then(|segment| self.hand_over(purpose, reached.stream, segment)) {
                Ok(connection) => Event::Reached {
                    peer,
                    endpoint: reached.endpoint,
                    connection,
                },
                Err(error) => Event::Fault(Error::system("attach shared memory")(error)),
            },
        )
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

    fn accept(&mut self) -> Result<()> {
        self.accept_due = None;
        for listener in 0..self.listeners.listeners.len() {
            let mut drained = false;
            for _ in 0..ACCEPT_BATCH {
                match self.listeners.listeners[listener].accept() {
                    Ok(socket) => drop(self.greet(socket)),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        drained = true;
                        break;
                    }
                    Err(error)
                        if os::is_exhausted(&error) && self.callers.pop_first().is_none() =>
                    {
                        self.accept_due = Some(Instant::now() + STARVED_PAUSE);
                        return Err(Error::system("accept a connection")(error));
                    }
                    Err(_) => {} // That caller has gone already, or has just been made room for.
                }
            }
            if !drained {
                self.accept_due = Some(Instant::now());
            }
        }
        Ok(())
    }

    fn greet(&mut self, socket: Socket) -> io::Result<()> {
        let caller = Caller::greet(socket, self.listeners.identity)?;
        self.last_key += 1;
        self.poller.watch(caller.handle(), self.last_key)?;
        if self.callers.len() == MOST_CALLERS {
            self.callers.pop_first();
        }
        self.callers.insert(self.last_key, (caller, Instant::now()));
        Ok(())
    }

    fn hear_caller(&mut self, key: usize) -> Option<Event> {
        let (caller, arrived) = self.callers.remove(&key)?;
        let proved = match caller.advance(&[self.secret]) {
            Progress::Pending(caller) => {
                self.callers.insert(key, (caller, arrived));
                return None;
            }
            Progress::Refused => return None,
            Progress::Proved(proved) => proved,
        };
        let purpose = *proved.purpose();
        let (segment, segment_handle) = match purpose {
            Purpose::Connection { bytes, .. } if proved.is_local() => {
                match Segment::create_with_handle(bytes as usize) {
                    Ok(created) => Some(created).unzip(),
                    Err(error) => {
                        return Some(Event::Fault(Error::system("create shared memory")(error)));
                    }
                }
            }
            _ => (None, None),
        };
        let stream = proved.accept(segment_handle).ok()?;
        self.hand_over(purpose, stream, segment)
            .ok()
            .map(Event::Answered)
    }
}
