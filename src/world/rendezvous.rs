//! The rendezvous: each rank hands in its card, and gets everyone's back.
//!
//! It stays until every rank is connected to every other, because until then it alone can tell them that
//! one has died. After that nothing depends on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::config::{Config, LONGEST_WAIT};
use super::dial::Target;
use super::door::Door;
use super::handshake::{self, Nonce, Purpose, Secret};
use super::id::Venue;
use super::message::{Channel, Message, encode};
use super::roster::{self, Card, name_ranks};
use super::switchboard::{Event, Switchboard};
use super::{CANCEL_TICK, WARN_AFTER, check_rank, warn};
use crate::error::{Error, Result};
use crate::os::Socket;

/// How long a failed rendezvous stays to tell latecomers why.
const LINGER: Duration = Duration::from_millis(600);
/// How long a rank tries to reach a rendezvous that should be listening already.
const REACH_LIMIT: Duration = Duration::from_secs(20);
/// How long past its timeout a rank waits for the rendezvous to say who is missing.
const GRACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(100);

/// The thread that runs a rendezvous. Dropping this ends it.
pub(super) struct Host {
    thread: Option<JoinHandle<()>>,
    dismissed: Arc<AtomicBool>,
}

impl Host {
    /// Runs a rendezvous behind `door`. If no rank ever comes, it ends after `patience` or the default
    /// timeout, whichever is longer.
    pub fn start(
        door: Door,
        secret: Secret,
        same_user_only: bool,
        patience: Duration,
    ) -> Result<Self> {
        let dismissed = Arc::new(AtomicBool::new(false));
        let rendezvous = Rendezvous {
            board: Switchboard::new(door, secret)?,
            same_user_only,
            dismissed: Arc::clone(&dismissed),
            guests: HashMap::new(),
            last_key: 0,
            lobby: Lobby::default(),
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

impl Drop for Host {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.dismissed.store(true, Relaxed);
            let _ = thread.join();
        }
    }
}

/// Who has come so far.
#[derive(Default)]
struct Lobby {
    /// The first rank to come, and the size that it gave.
    first: Option<(usize, usize)>,
    cards: BTreeMap<usize, Card>,
    /// Counts refused ranks too.
    arrivals: usize,
    largest_size: usize,
}

impl Lobby {
    /// Takes a card, and returns the roster if it was the last.
    fn admit(&mut self, rank: usize, size: usize, card: Card) -> Result<Option<Vec<Card>>> {
        self.arrivals += 1;
        check_rank(rank, size)?;
        self.largest_size = self.largest_size.max(size);
        let (first, expected) = *self.first.get_or_insert((rank, size));
        if size != expected {
            return Err(Error::Join(format!(
                "rank {first} was given a world size of {expected}, but rank {rank} a world size of {size}"
            )));
        }
        if let Some(earlier) = self.cards.get(&rank) {
            let (one, other) = (earlier.host_name(), card.host_name());
            return Err(Error::Join(format!(
                "rank {rank} joined twice, from {one} and from {other}"
            )));
        }
        self.cards.insert(rank, card);
        if self.cards.len() < size {
            return Ok(None);
        }
        let cards: Vec<_> = self.cards.values().cloned().collect();
        roster::compare_settings(&cards).map(|()| Some(cards))
    }

    fn is_expecting(&self) -> bool {
        self.arrivals < self.largest_size
    }

    fn missing(&self) -> String {
        let missing = (0..self.largest_size).filter(|rank| !self.cards.contains_key(rank));
        format!("{} of {}", name_ranks(missing), self.largest_size)
    }
}

enum Stage {
    Gathering,
    /// The roster is out, and the ranks are connecting to each other.
    Meshing,
    Failed(Error),
}

struct Guest {
    channel: Channel,
    rank: Option<usize>,
}

struct Rendezvous {
    board: Switchboard,
    same_user_only: bool,
    dismissed: Arc<AtomicBool>,
    guests: HashMap<usize, Guest>,
    last_key: usize,
    lobby: Lobby,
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
        let all_told = self.guests.is_empty() && !self.lobby.is_expecting();
        !matches!(self.stage, Stage::Gathering) && (all_told || Instant::now() >= self.deadline)
    }

    fn turn(&mut self) -> Result<()> {
        for event in self.board.poll(TICK)? {
            let outcome = match event {
                Event::Answered(connection) => self.welcome(connection.purpose, connection.socket),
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
                    self.lobby.missing()
                )));
            }
            if self.warn_at.take_if(|at| *at <= now).is_some() {
                warn(&format!(
                    "after a minute, still waiting for {} to join",
                    self.lobby.missing()
                ));
            }
        }
        Ok(())
    }

    fn welcome(&mut self, purpose: Purpose, socket: Socket) -> Result<()> {
        if purpose == Purpose::Rendezvous && (!self.same_user_only || socket.is_same_user()) {
            self.last_key += 1;
            let channel = Channel::new(socket, &self.board.poller, self.last_key)?;
            self.guests.insert(
                self.last_key,
                Guest {
                    channel,
                    rank: None,
                },
            );
        }
        Ok(())
    }

    fn hear(&mut self, key: usize) -> Result<()> {
        while let Some(guest) = self.guests.get_mut(&key) {
            match guest.channel.receive(&self.board.poller) {
                Ok(None) => break,
                Ok(Some(Message::Arrival {
                    rank,
                    size,
                    patience,
                    card,
                })) => {
                    guest.rank = Some(rank);
                    self.arrive(key, rank, size, patience, card)
                        .unwrap_or_else(|error| self.fail(error));
                }
                last_word => {
                    return match (
                        last_word,
                        self.guests.remove(&key).and_then(|guest| guest.rank),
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
        card: Card,
    ) -> Result<()> {
        let (now, is_first) = (Instant::now(), self.lobby.arrivals == 0);
        let admitted = self.lobby.admit(rank, size, card);
        if !self.lobby.is_expecting() {
            // Before any rank can return, so that it may meet here again at once.
            self.board.close_door();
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
        if let Some(cards) = admitted? {
            self.tell_arrived(&Message::Roster {
                salt: handshake::random()?,
                cards,
            });
            (self.stage, self.deadline) = (Stage::Meshing, now + 2 * WARN_AFTER);
        }
        Ok(())
    }

    /// Refuses one guest, which is no failure of the rendezvous.
    fn tell(&mut self, key: usize, error: Error) -> Result<()> {
        if let Some(mut guest) = self.guests.remove(&key) {
            guest
                .channel
                .send(&self.board.poller, &encode(&Message::Failure(error)));
        }
        Ok(())
    }

    fn tell_arrived(&mut self, message: &Message) {
        let frame = encode(message);
        for guest in self
            .guests
            .values_mut()
            .filter(|guest| guest.rank.is_some())
        {
            guest.channel.send(&self.board.poller, &frame);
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
pub(super) struct Introduction {
    pub salt: Nonce,
    pub cards: Vec<Card>,
    /// Still open, for news of ranks that die before they connect to us.
    pub channel: Channel,
}

/// Hands in `card`, and waits for all the others.
pub(super) fn attend(
    venue: &Venue,
    (rank, size): (usize, usize),
    mut card: Card,
    config: &Config,
    cancel: &AtomicBool,
) -> Result<Introduction> {
    let deadline = Instant::now() + card.timeout;
    let mut board = Switchboard::new(Door::default(), venue.secret(config)?)?;
    let socket = reach(&mut board, venue, rank, config, cancel)?;
    // The address that reaches the rendezvous is the likeliest to be reachable itself.
    let proven = socket.address().ok().map(|address| address.ip());
    card.addresses
        .sort_by_key(|address| Some(address.ip()) != proven);

    let mut channel = Channel::new(socket, &board.poller, 0)?;
    let patience = deadline.saturating_duration_since(Instant::now());
    channel.send(
        &board.poller,
        &encode(&Message::Arrival {
            rank,
            size,
            patience,
            card,
        }),
    );
    let (name, host) = match venue {
        Venue::Maker { .. } => ("the process that made the id", None),
        _ => ("rank 0", Some(0)),
    };
    loop {
        board.poll(CANCEL_TICK)?;
        match channel.receive(&board.poller) {
            Ok(Some(Message::Roster { salt, cards })) if cards.len() == size => {
                return Ok(Introduction {
                    salt,
                    cards,
                    channel,
                });
            }
            Ok(Some(Message::Failure(error))) => return Err(error),
            Ok(None) if cancel.load(Relaxed) => {
                channel.send(
                    &board.poller,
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
    board: &mut Switchboard,
    venue: &Venue,
    rank: usize,
    config: &Config,
    cancel: &AtomicBool,
) -> Result<Socket> {
    // An id's maker listens before anyone can know the id, but rank 0 may start last.
    let persistent = !matches!(venue, Venue::Maker { .. });
    let (identity, endpoints) = (venue.identity(), venue.endpoints(config)?);
    board.dial(Target {
        peer: 0,
        identity,
        endpoints,
        purpose: Purpose::Rendezvous,
        persistent,
    });

    let started = Instant::now();
    let limit = config.patience()?.min(if persistent {
        LONGEST_WAIT
    } else {
        REACH_LIMIT
    });
    let mut warn_at = Some(WARN_AFTER);
    let pending = |board: &Switchboard| board.dials().map(|dial| dial.report()).collect::<String>();
    let report = loop {
        match board.poll(CANCEL_TICK)?.pop() {
            Some(Event::Reached { connection, .. }) => {
                if matches!(venue, Venue::Job { .. }) && !connection.socket.is_same_user() {
                    break "another user holds this job's local socket".to_owned();
                }
                return Ok(connection.socket);
            }
            Some(Event::Unreachable { report, .. }) => break report,
            Some(Event::Fault(error)) => return Err(error),
            _ if cancel.load(Relaxed) => return Err(Error::Aborted { rank }),
            _ if started.elapsed() >= limit => {
                break format!("gave up after {limit:.1?}; {}", pending(board));
            }
            _ => {}
        }
        if warn_at
            .take_if(|after| *after <= started.elapsed())
            .is_some()
        {
            warn(&format!(
                "after a minute, rank {rank} is still waiting for rank 0; {}",
                pending(board)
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
