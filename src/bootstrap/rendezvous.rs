//! The rendezvous: each rank hands in its peer info, and gets everyone's back.
//!
//! It stays until every rank is connected to every other, because until then it alone can tell them that
//! one has died. After that nothing depends on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::config::{Config, LONGEST_WAIT};
use super::connector::{Connector, Event};
use super::dial::DialTarget;
use super::id::RendezvousAddress;
use super::listener::Listeners;
use super::message::{ControlStream, Message, encode};
use super::peer_info::{self, PeerInfo, name_ranks};
use super::purpose::Purpose;
use super::secret::{Nonce, Secret, random};
use crate::control::{CANCEL_TICK, WARN_AFTER, check_rank, warn};
use crate::transport::Stream;
use crate::types::error::{Error, Result};

/// How long a failed rendezvous stays to tell latecomers why.
const LINGER: Duration = Duration::from_millis(600);
/// How long a rank tries to reach a rendezvous that should be listening already.
const REACH_LIMIT: Duration = Duration::from_secs(20);
/// How long past its timeout a rank waits for the rendezvous to say who is missing.
const GRACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(100);

/// The thread that runs a rendezvous. Dropping this ends it.
pub(crate) struct RendezvousServer {
    thread: Option<JoinHandle<()>>,
    dismissed: Arc<AtomicBool>,
}

impl RendezvousServer {
    /// Runs a rendezvous behind `listeners`. If no rank ever comes, it ends after `patience` or the default
    /// timeout, whichever is longer.
    pub fn start(listeners: Listeners, secret: Secret, patience: Duration) -> Result<Self> {
        let dismissed = Arc::new(AtomicBool::new(false));
        let rendezvous = Rendezvous {
            connector: Connector::new(listeners, secret)?,
            dismissed: Arc::clone(&dismissed),
            clients: HashMap::new(),
            last_key: 0,
            state: RendezvousState::default(),
            stage: Stage::Gathering,
            deadline: Instant::now() + patience.max(Config::default().timeout),
            warn_at: None,
        };
        let thread = std::thread::Builder::new()
            .name("ringfold-meet".into())
            .spawn(|| rendezvous.run());
        Ok(Self {
            thread: Some(thread.map_err(Error::system("start a thread"))?),
            dismissed,
        })
    }

    /// Lets it run until it is done.
    pub fn detach(mut self) {
        self.thread = None;
    }
}

impl Drop for RendezvousServer {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.dismissed.store(true, Relaxed);
            let _ = thread.join();
        }
    }
}

/// Who has come so far.
#[derive(Default)]
struct RendezvousState {
    /// The first rank to come, and the size that it gave.
    first: Option<(usize, usize)>,
    peer_infos: BTreeMap<usize, PeerInfo>,
    /// Counts refused ranks too.
    arrivals: usize,
    largest_size: usize,
}

impl RendezvousState {
    /// Takes a peer info, and returns the roster if it was the last.
    fn admit(
        &mut self,
        rank: usize,
        size: usize,
        peer_info: PeerInfo,
    ) -> Result<Option<Vec<PeerInfo>>> {
        self.arrivals += 1;
        check_rank(rank, size)?;
        self.largest_size = self.largest_size.max(size);
        let (first, expected) = *self.first.get_or_insert((rank, size));
        if size != expected {
            return Err(Error::Join(format!(
                "rank {first} was given a world size of {expected}, but rank {rank} a world size of {size}"
            )));
        }
        if let Some(earlier) = self.peer_infos.get(&rank) {
            let (one, other) = (earlier.host_name(), peer_info.host_name());
            return Err(Error::Join(format!(
                "rank {rank} joined twice, from {one} and from {other}"
            )));
        }
        self.peer_infos.insert(rank, peer_info);
        if self.peer_infos.len() < size {
            return Ok(None);
        }
        let peer_infos: Vec<_> = self.peer_infos.values().cloned().collect();
        peer_info::compare_settings(&peer_infos).map(|()| Some(peer_infos))
    }

    fn is_expecting(&self) -> bool {
        self.arrivals < self.largest_size
    }

    fn missing(&self) -> String {
        let missing = (0..self.largest_size).filter(|rank| !self.peer_infos.contains_key(rank));
        format!("{} of {}", name_ranks(missing), self.largest_size)
    }
}

enum Stage {
    Gathering,
    /// The roster is out, and the ranks are connecting to each other.
    Meshing,
    Failed(Error),
}

struct RendezvousClient {
    channel: ControlStream,
    rank: Option<usize>,
}

struct Rendezvous {
    connector: Connector,
    dismissed: Arc<AtomicBool>,
    clients: HashMap<usize, RendezvousClient>,
    last_key: usize,
    state: RendezvousState,
    stage: Stage,
    /// When the present stage ends at the latest.
    deadline: Instant,
    warn_at: Option<Instant>,
}

impl Rendezvous {
    fn run(mut self) {
        while !self.is_done() {
            if let Err(error) = self.turn() {
                self.fail(error);
            }
        }
    }

    fn is_done(&self) -> bool {
        let all_told = self.clients.is_empty() && !self.state.is_expecting();
        !matches!(self.stage, Stage::Gathering) && (all_told || Instant::now() >= self.deadline)
    }

    fn turn(&mut self) -> Result<()> {
        for event in self.connector.poll(TICK)? {
            let outcome = match event {
                Event::Answered(connection) => self.welcome(connection.purpose, connection.stream),
                Event::Ready(key) => self.hear(key),
                Event::Starved(error) | Event::Fault(error) => Err(error),
                Event::Reached { .. } | Event::Unreachable { .. } => Ok(()),
            };
            outcome.unwrap_or_else(|error| self.fail(error));
        }
        let now = Instant::now();
        if self.dismissed.load(Relaxed) {
            return Err(Error::Join("rank 0 gave up".into()));
        }
        if matches!(self.stage, Stage::Gathering) {
            if now >= self.deadline {
                return Err(Error::Join(format!(
                    "{} did not come before the timeout",
                    self.state.missing()
                )));
            }
            if self.warn_at.take_if(|at| *at <= now).is_some() {
                warn(&format!(
                    "after a minute, still waiting for {} to join",
                    self.state.missing()
                ));
            }
        }
        Ok(())
    }

    fn welcome(&mut self, purpose: Purpose, stream: Stream) -> Result<()> {
        if purpose == Purpose::Rendezvous {
            self.last_key += 1;
            let channel = ControlStream::new(stream, &self.connector.poller, self.last_key)?;
            self.clients.insert(
                self.last_key,
                RendezvousClient {
                    channel,
                    rank: None,
                },
            );
        }
        Ok(())
    }

    fn hear(&mut self, key: usize) -> Result<()> {
        while let Some(client) = self.clients.get_mut(&key) {
            match client.channel.receive(&self.connector.poller) {
                Ok(None) => break,
                Ok(Some(Message::Arrival {
                    rank,
                    size,
                    patience,
                    peer_info,
                })) => {
                    client.rank = Some(rank);
                    self.arrive(key, rank, size, patience, peer_info)
                        .unwrap_or_else(|error| self.fail(error));
                }
                last_word => {
                    return match (
                        last_word,
                        self.clients.remove(&key).and_then(|client| client.rank),
                    ) {
                        (Ok(Some(Message::Meshed { .. })), _) | (_, None) => Ok(()),
                        (Ok(Some(Message::Failure(error))), _) => Err(error),
                        (_, Some(rank)) => Err(Error::Lost {
                            rank,
                            cause: "it went away while joining".into(),
                        }),
                    };
                }
            }
        }
        Ok(())
    }

    fn arrive(
        &mut self,
        key: usize,
        rank: usize,
        size: usize,
        patience: Duration,
        peer_info: PeerInfo,
    ) -> Result<()> {
        let (now, is_first) = (Instant::now(), self.state.arrivals == 0);
        let admitted = self.state.admit(rank, size, peer_info);
        if !self.state.is_expecting() {
            // Before any rank can return, so that it may meet here again at once.
            self.connector.close_listeners();
        }
        match &self.stage {
            Stage::Gathering => {}
            Stage::Meshing => {
                return self.tell(key, Error::Join(format!("rank {rank} has joined already")));
            }
            Stage::Failed(error) => return self.tell(key, error.clone()),
        }
        let deadline = now + patience.min(LONGEST_WAIT);
        if is_first {
            (self.deadline, self.warn_at) = (deadline, Some(now + WARN_AFTER));
        }
        self.deadline = self.deadline.min(deadline);
        if let Some(peer_infos) = admitted? {
            self.tell_arrived(&Message::Roster {
                salt: random()?,
                peer_infos,
            });
            (self.stage, self.deadline) = (Stage::Meshing, now + 2 * WARN_AFTER);
        }
        Ok(())
    }

    /// Refuses one client, which is no failure of the rendezvous.
    fn tell(&mut self, key: usize, error: Error) -> Result<()> {
        if let Some(mut client) = self.clients.remove(&key) {
            client
                .channel
                .send(&self.connector.poller, &encode(&Message::Failure(error)));
        }
        Ok(())
    }

    fn tell_arrived(&mut self, message: &Message) {
        let frame = encode(message);
        for client in self
            .clients
            .values_mut()
            .filter(|client| client.rank.is_some())
        {
            client.channel.send(&self.connector.poller, &frame);
        }
    }

    fn fail(&mut self, error: Error) {
        if !matches!(self.stage, Stage::Failed(_)) {
            self.tell_arrived(&Message::Failure(error.clone()));
            (self.stage, self.deadline) = (Stage::Failed(error), Instant::now() + LINGER);
        }
    }
}

/// What a rank takes away from the rendezvous.
pub(crate) struct Introduction {
    pub salt: Nonce,
    pub peer_infos: Vec<PeerInfo>,
    /// Still open, for news of ranks that die before they connect to us.
    pub channel: ControlStream,
}

/// Hands in `peer_info`, and waits for all the others.
pub(crate) fn attend(
    rendezvous_address: &RendezvousAddress,
    (rank, size): (usize, usize),
    mut peer_info: PeerInfo,
    config: &Config,
    cancel: &AtomicBool,
) -> Result<Introduction> {
    let deadline = Instant::now() + peer_info.timeout;
    let mut connector = Connector::new(Listeners::default(), rendezvous_address.secret(config)?)?;
    let stream = reach(&mut connector, rendezvous_address, rank, config, cancel)?;
    // The address that reaches the rendezvous is the likeliest to be reachable itself.
    let proven = stream.socket().address().ok().map(|address| address.ip());
    peer_info
        .addresses
        .sort_by_key(|address| Some(address.ip()) != proven);

    let mut channel = ControlStream::new(stream, &connector.poller, 0)?;
    let patience = deadline.saturating_duration_since(Instant::now());
    channel.send(
        &connector.poller,
        &encode(&Message::Arrival {
            rank,
            size,
            patience,
            peer_info,
        }),
    );
    let (name, host) = match rendezvous_address {
        RendezvousAddress::Maker { .. } => ("the process that made the id", None),
        _ => ("rank 0", Some(0)),
    };
    loop {
        connector.poll(CANCEL_TICK)?;
        match channel.receive(&connector.poller) {
            Ok(Some(Message::Roster { salt, peer_infos })) if peer_infos.len() == size => {
                return Ok(Introduction {
                    salt,
                    peer_infos,
                    channel,
                });
            }
            Ok(Some(Message::Failure(error))) => return Err(error),
            Ok(None) if cancel.load(Relaxed) => {
                channel.send(
                    &connector.poller,
                    &encode(&Message::Failure(Error::Aborted { rank })),
                );
                return Err(Error::Aborted { rank });
            }
            Ok(None) if Instant::now() < deadline + GRACE => {}
            Ok(None) => {
                return Err(Error::Join(format!(
                    "{name} stopped answering before all ranks came"
                )));
            }
            Ok(Some(_)) | Err(_) => {
                let lost = host.map(|rank| Error::Lost {
                    rank,
                    cause: "it went away while joining".into(),
                });
                return Err(lost.unwrap_or(Error::Join(format!(
                    "{name} went away before all ranks came"
                ))));
            }
        }
    }
}

fn reach(
    connector: &mut Connector,
    rendezvous_address: &RendezvousAddress,
    rank: usize,
    config: &Config,
    cancel: &AtomicBool,
) -> Result<Stream> {
    // An id's maker listens before anyone can know the id, but rank 0 may start last.
    let persistent = !matches!(rendezvous_address, RendezvousAddress::Maker { .. });
    let (identity, endpoints) = (
        rendezvous_address.identity(),
        rendezvous_address.endpoints(config)?,
    );
    connector.dial(DialTarget {
        peer: 0,
        identity,
        endpoints,
        purpose: Purpose::Rendezvous,
        persistent,
        secret: rendezvous_address.secret(config)?,
        encrypt: true,
    });

    let started = Instant::now();
    let limit = config.patience()?.min(if persistent {
        LONGEST_WAIT
    } else {
        REACH_LIMIT
    });
    let mut warn_at = Some(WARN_AFTER);
    let pending = |connector: &Connector| {
        connector
            .dials()
            .map(|dial| dial.report())
            .collect::<String>()
    };
    let report = loop {
        match connector.poll(CANCEL_TICK)?.pop() {
            Some(Event::Reached { connection, .. }) => return Ok(connection.stream),
            Some(Event::Unreachable { report, .. }) => break report,
            Some(Event::Fault(error)) => return Err(error),
            _ if cancel.load(Relaxed) => return Err(Error::Aborted { rank }),
            _ if started.elapsed() >= limit => {
                break format!("gave up after {limit:.1?}; {}", pending(connector));
            }
            _ => {}
        }
        if warn_at
            .take_if(|after| *after <= started.elapsed())
            .is_some()
        {
            warn(&format!(
                "after a minute, rank {rank} is still waiting for rank 0; {}",
                pending(connector)
            ));
        }
    };
    Err(Error::Join(if persistent {
        format!("rank {rank} could not reach rank 0: {report}")
    } else {
        format!(
            "rank {rank} could not reach the id's maker, which must be alive, and stops once a join has \
             succeeded or failed: {report}"
        )
    }))
}
