//! The thread that runs a rendezvous.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::protocol::{Admission, Growth, Reply, Request, Role, WARN_AFTER};
use crate::bootstrap::config::{Config, LONGEST_WAIT};
use crate::bootstrap::connector::{Connector, Event};
use crate::bootstrap::graph;
use crate::bootstrap::listener::Listeners;
use crate::bootstrap::message::ControlStream;
use crate::bootstrap::peer_info::{Contact, check_rank, compare_settings, name_ranks};
use crate::bootstrap::purpose::Purpose;
use crate::bootstrap::secret::Secret;
use crate::log::warn;
use crate::os::{self, Waker};
use crate::types::error::{Error, Result};

/// How long a failed join is remembered, to tell latecomers why.
const LINGER: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_millis(100);
/// The poller's key for the waker that ends the thread. Clients have the keys above it.
const STOP_KEY: usize = 0;

#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    /// It ends after one join, or at this time if nobody has come.
    OneJoin(Instant),
    /// It serves any number of joins.
    Unlimited,
}

/// A running rendezvous. Dropping this ends it.
pub(crate) struct RendezvousServer {
    thread: Option<JoinHandle<()>>,
    stop: Arc<Waker>,
    process: u64,
}

impl RendezvousServer {
    /// A rendezvous for one join. If no rank ever comes, it ends after `timeout` or the default one,
    /// whichever is longer.
    pub fn start(listeners: Listeners, secret: Secret, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout.max(Config::default().timeout);
        Self::spawn(listeners, secret, Lifetime::OneJoin(deadline))
    }

    /// A rendezvous for any number of joins.
    pub fn start_reusable(listeners: Listeners, secret: Secret) -> Result<Self> {
        Self::spawn(listeners, secret, Lifetime::Unlimited)
    }

    fn spawn(listeners: Listeners, secret: Secret, lifetime: Lifetime) -> Result<Self> {
        let connector = Connector::new(listeners, secret)?;
        let watch = |waker: Waker| {
            connector.poller.watch(waker.handle(), STOP_KEY)?;
            Ok(Arc::new(waker))
        };
        let stop = Waker::new().and_then(watch);
        let stop = stop.map_err(Error::system("create a waker"))?;
        let server = Server {
            connector,
            _stop: Arc::clone(&stop),
            lifetime,
            clients: BTreeMap::new(),
            last_key: STOP_KEY,
            gathering: None,
            failed: None,
            rounds: 0,
            announced: (0, false),
            has_changed: false,
        };
        let thread = std::thread::Builder::new().name("ringfold-meet".into());
        let thread = thread.spawn(|| server.run());
        Ok(Self {
            thread: Some(thread.map_err(Error::system("start a thread"))?),
            stop,
            process: os::process_tag(),
        })
    }

    /// Lets it run until its lifetime ends.
    pub fn detach(mut self) {
        self.thread = None;
    }
}

impl Drop for RendezvousServer {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if os::is_this_process(self.process) => {
                self.stop.wake();
                _ = thread.join();
            }
            // A forked child has the handle, but no thread behind it.
            thread => std::mem::forget(thread),
        }
    }
}

struct Client {
    stream: ControlStream,
    state: ClientState,
}

enum ClientState {
    /// It has not said what it wants.
    Connected,
    Watching,
    Newcomer(Option<usize>, Contact),
    /// It holds this rank in the present gathering.
    Gathered(usize),
    /// It is forming a communicator with the other clients of this round.
    Admitted {
        round: u64,
        rank: usize,
    },
}

/// The ranks that have come for one communicator so far.
struct Gathering {
    /// The first rank to come, and the size that it gave.
    first: usize,
    size: usize,
    /// `None` if the ranks are founders.
    growth: Option<Growth>,
    /// The key and the contact of each rank.
    ranks: BTreeMap<usize, (usize, Contact)>,
    deadline: Instant,
    warn_at: Option<Instant>,
}

impl Gathering {
    fn vacant(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|rank| !self.ranks.contains_key(rank))
    }

    fn missing(&self) -> String {
        format!("{} of {}", name_ranks(self.vacant()), self.size)
    }

    fn check(&self, rank: usize, size: usize, contact: &Contact) -> Result<()> {
        check_rank(rank, size)?;
        let first = self.first;
        let expected = self.size;
        if size != expected {
            return Err(Error::Join(format!(
                "rank {first} was given a world size of {expected}, but rank {rank} a world size of {size}"
            )));
        }
        if let Some((_, earlier)) = self.ranks.get(&rank) {
            let one = earlier.info.host_name();
            let other = contact.info.host_name();
            return Err(Error::Join(format!(
                "rank {rank} joined twice, from {one} and from {other}"
            )));
        }
        self.check_settings(rank, contact)
    }

    fn check_settings(&self, rank: usize, contact: &Contact) -> Result<()> {
        let Some((&lowest, (_, theirs))) = self.ranks.first_key_value() else {
            return Ok(());
        };
        let mut pair = [(lowest, &*theirs.info), (rank, &*contact.info)];
        pair.sort_by_key(|(rank, _)| *rank);
        compare_settings(pair)
    }
}

/// A join that has failed before all its ranks came.
struct FailedJoin {
    error: Error,
    /// How many ranks have yet to be told.
    latecomers: usize,
    until: Instant,
}

struct Server {
    connector: Connector,
    _stop: Arc<Waker>,
    lifetime: Lifetime,
    clients: BTreeMap<usize, Client>,
    last_key: usize,
    gathering: Option<Gathering>,
    failed: Option<FailedJoin>,
    /// How many gatherings have ended, well or badly.
    rounds: u64,
    /// What the clients were last told: the number of newcomers, and whether a job is present.
    announced: (usize, bool),
    has_changed: bool,
}

impl Server {
    fn run(mut self) {
        while !self.is_done() {
            let events = self.connector.poll(TICK).unwrap_or_else(|error| {
                self.fail_gathering(error);
                vec![Event::Ready(STOP_KEY)]
            });
            for event in events {
                match event {
                    Event::Ready(STOP_KEY) => return self.stop(),
                    Event::Ready(key) => self.hear(key),
                    Event::Accepted { connection, .. }
                        if connection.purpose == Purpose::Rendezvous =>
                    {
                        self.welcome(connection.stream);
                    }
                    _ => {}
                }
            }
            self.check_clocks();
            self.check_descriptors();
            if std::mem::take(&mut self.has_changed) {
                self.admit_if_complete();
                self.announce();
            }
        }
    }

    /// The process that runs the rendezvous no longer needs it.
    fn stop(mut self) {
        if self.lifetime != Lifetime::Unlimited {
            self.fail_gathering(Error::Join("rank 0 gave up".into()));
        }
        let until = self.failed.as_ref().map(|failed| failed.until);
        while self.failed.is_some() && until.is_some_and(|until| Instant::now() < until) {
            for event in self.connector.poll(TICK).unwrap_or_default() {
                match event {
                    Event::Ready(key) => self.hear(key),
                    Event::Accepted { connection, .. } => self.welcome(connection.stream),
                    _ => {}
                }
            }
        }
    }

    fn is_done(&self) -> bool {
        let Lifetime::OneJoin(deadline) = self.lifetime else {
            return false;
        };
        let is_busy = |client: &Client| matches!(client.state, ClientState::Admitted { .. });
        let is_idle = self.gathering.is_none() && self.failed.is_none();
        is_idle
            && (self.rounds > 0 || Instant::now() >= deadline)
            && !self.clients.values().any(is_busy)
    }

    fn check_clocks(&mut self) {
        let now = Instant::now();
        self.failed.take_if(|failed| now >= failed.until);
        let Some(gathering) = &mut self.gathering else {
            return;
        };
        if gathering.warn_at.take_if(|at| *at <= now).is_some() {
            let missing = gathering.missing();
            warn(&format!(
                "after a minute, still waiting for {missing} to join"
            ));
        }
        if now >= gathering.deadline {
            let error = format!("{} did not come before the timeout", gathering.missing());
            self.fail_gathering(Error::Join(error));
        }
    }

    fn welcome(&mut self, stream: crate::transport::Stream) {
        self.last_key += 1;
        if let Ok(stream) = ControlStream::new(stream, &self.connector.poller, self.last_key) {
            let state = ClientState::Connected;
            self.clients.insert(self.last_key, Client { stream, state });
        }
    }

    /// Ends a gathering whose missing ranks cannot be accepted.
    fn check_descriptors(&mut self) {
        let size = self.gathering.as_ref().map_or(0, |it| it.size);
        if let Some(error) = self.connector.exhaustion()
            && self.clients.len() < size
        {
            let message = format!("the rendezvous needs a descriptor for each rank, and {error}");
            self.fail_gathering(Error::Join(message));
        }
    }

    fn hear(&mut self, key: usize) {
        while let Some(client) = self.clients.get_mut(&key) {
            let is_new = matches!(client.state, ClientState::Connected);
            match client.stream.receive(&self.connector.poller) {
                Ok(None) => return,
                Ok(Some(Request::Arrival {
                    role,
                    timeout,
                    contact,
                })) if is_new => self.arrive(key, role, timeout, contact),
                Ok(Some(Request::Watch)) if is_new => {
                    client.state = ClientState::Watching;
                    self.tell(key, &Reply::Newcomers(self.newcomers().count()));
                }
                Ok(Some(Request::Done)) => _ = self.clients.remove(&key),
                Ok(Some(Request::Failure(error))) => self.lose(key, Some(error)),
                Ok(Some(_)) | Err(_) => self.lose(key, None),
            }
            self.has_changed = true;
        }
    }

    /// A client has given up with `error`, or has gone away.
    fn lose(&mut self, key: usize, error: Option<Error>) {
        let error_of = |rank| {
            let cause = "it went away while joining".into();
            error.unwrap_or(Error::Lost { rank, cause })
        };
        match self.clients.remove(&key).map(|client| client.state) {
            Some(ClientState::Gathered(rank)) => self.fail_gathering(error_of(rank)),
            Some(ClientState::Admitted { round, rank }) => {
                let is_in_round = |state: &ClientState| match state {
                    ClientState::Admitted { round: theirs, .. } => *theirs == round,
                    _ => false,
                };
                self.refuse_all(is_in_round, &error_of(rank));
            }
            _ => {}
        }
    }

    fn arrive(&mut self, key: usize, role: Role, timeout: Duration, contact: Contact) {
        let ongoing = self.gathering.as_ref().map(|gathering| gathering.growth);
        let (rank, size, growth) = match (role, ongoing) {
            (Role::Newcomer { rank }, _) => return self.add_newcomer(key, rank, contact),
            // A process that starts while its job grows is the replacement of a lost rank.
            (Role::Founder { rank, .. }, Some(Some(_))) => {
                return self.add_newcomer(key, Some(rank), contact);
            }
            (Role::Founder { rank, size }, _) => (rank, size, None),
            (Role::Member { rank, size, growth }, _) => (rank, size, Some(growth)),
        };
        if let Err(error) = self.make_way_for(growth) {
            return self.refuse(key, error);
        }
        let now = Instant::now();
        let gathering = self.gathering.get_or_insert_with(|| {
            os::raise_descriptor_limit(1024 + size as u64);
            Gathering {
                first: rank,
                size,
                growth,
                ranks: BTreeMap::new(),
                deadline: now + LONGEST_WAIT,
                warn_at: Some(now + WARN_AFTER),
            }
        });
        gathering.deadline = gathering.deadline.min(now + timeout.min(LONGEST_WAIT));
        if let Err(error) = gathering.check(rank, size, &contact) {
            // The ranks may disagree on the size, and this one has come too.
            gathering.size = gathering.size.max(size) - 1;
            self.fail_gathering(error.clone());
            return self.refuse(key, error);
        }
        gathering.ranks.insert(rank, (key, contact));
        self.set_state(key, ClientState::Gathered(rank));
        // The next arrival may be for the next communicator.
        if self
            .gathering
            .as_ref()
            .is_some_and(|it| it.ranks.len() == size)
        {
            self.admit_if_complete();
        }
    }

    /// Ends a gathering that a rank which comes for `growth`, or as a founder, cannot be part of.
    fn make_way_for(&mut self, growth: Option<Growth>) -> Result<()> {
        let Some(growth) = growth else {
            let Some(failed) = &mut self.failed else {
                return Ok(());
            };
            let error = failed.error.clone();
            failed.latecomers -= 1;
            self.failed.take_if(|failed| failed.latecomers == 0);
            return Err(error);
        };
        match self.gathering.as_ref().map(|gathering| gathering.growth) {
            None => {}
            Some(None) => {
                for (rank, (key, contact)) in
                    self.gathering.take().into_iter().flat_map(|it| it.ranks)
                {
                    self.add_newcomer(key, Some(rank), contact);
                }
            }
            Some(Some(other)) if other.communicator != growth.communicator => {
                let message = "another communicator is growing at the same rendezvous";
                return Err(Error::Join(message.into()));
            }
            Some(Some(other)) => {
                let stale = Error::Join("the members have given this attempt up".into());
                if other.attempt > growth.attempt {
                    return Err(stale);
                }
                if other.attempt < growth.attempt {
                    self.fail_gathering(stale);
                }
            }
        }
        Ok(())
    }

    fn add_newcomer(&mut self, key: usize, rank: Option<usize>, contact: Contact) {
        self.set_state(key, ClientState::Newcomer(rank, contact));
        self.tell(key, &Reply::JobIsPresent(self.announced.1));
    }

    /// The key, the wanted rank and the contact of each newcomer, in the order in which they came.
    fn newcomers(&self) -> impl Iterator<Item = (usize, Option<usize>, &Contact)> {
        self.clients
            .iter()
            .filter_map(|(&key, client)| match &client.state {
                ClientState::Newcomer(rank, contact) => Some((key, *rank, contact)),
                _ => None,
            })
    }

    /// Gives the vacant ranks to newcomers, if there are enough of them, and lets all ranks go on.
    fn admit_if_complete(&mut self) {
        let Some(mut gathering) = self.gathering.take() else {
            return;
        };
        let members = gathering.growth.map_or(0, |growth| growth.members);
        let vacancies = gathering.size - gathering.ranks.len();
        let chosen = match gathering.ranks.len() >= members {
            true => self.choose_newcomers(&gathering),
            false => BTreeMap::new(),
        };
        if chosen.len() < vacancies {
            self.gathering = Some(gathering);
            return;
        }
        let sponsor = gathering.growth.and(gathering.ranks.keys().next().copied());
        gathering.ranks.extend(chosen);
        self.end_round();
        let size = gathering.size;
        let round = self.rounds;
        for (&rank, (key, _)) in &gathering.ranks {
            let contact_of = |peer: usize| (peer, gathering.ranks[&peer].1.clone());
            let neighbours = graph::neighbours(rank, size).into_iter().map(contact_of);
            let admission = Admission {
                rank,
                size,
                neighbours: neighbours.collect(),
                sponsor,
            };
            self.tell(*key, &Reply::Admitted(admission));
            self.set_state(*key, ClientState::Admitted { round, rank });
        }
    }

    /// Newcomers for as many of the vacant ranks as possible. Those with other settings are refused.
    fn choose_newcomers(&mut self, gathering: &Gathering) -> BTreeMap<usize, (usize, Contact)> {
        let mut newcomers = Vec::from_iter(self.newcomers());
        // Only a running job takes a newcomer that wants no particular rank, and such newcomers choose last.
        newcomers.retain(|(_, rank, _)| rank.is_some() || gathering.growth.is_some());
        newcomers.sort_by_key(|(_, rank, _)| rank.is_none());
        let mut chosen = BTreeMap::new();
        let mut refused = Vec::new();
        let mut vacant = gathering.vacant();
        for (key, wanted, contact) in newcomers {
            let rank = wanted.or_else(|| vacant.find(|rank| !chosen.contains_key(rank)));
            let is_vacant = |rank: &usize| {
                *rank < gathering.size
                    && !gathering.ranks.contains_key(rank)
                    && !chosen.contains_key(rank)
            };
            if let Some(rank) = rank.filter(is_vacant) {
                match gathering.check_settings(rank, contact) {
                    Ok(()) => _ = chosen.insert(rank, (key, contact.clone())),
                    Err(error) => refused.push((key, error)),
                }
            }
        }
        for (key, error) in refused {
            self.refuse(key, error);
            self.has_changed = true;
        }
        chosen
    }

    fn end_round(&mut self) {
        self.rounds += 1;
        if self.lifetime != Lifetime::Unlimited && self.failed.is_none() {
            // This comes before any rank can return, so that it may meet at the same address again at once.
            self.connector.close_listeners();
        }
    }

    fn fail_gathering(&mut self, error: Error) {
        let Some(gathering) = self.gathering.take() else {
            return;
        };
        let latecomers = gathering.size.saturating_sub(gathering.ranks.len());
        // The members of a running job tell each other.
        if gathering.growth.is_none() && latecomers > 0 {
            self.failed = Some(FailedJoin {
                error: error.clone(),
                latecomers,
                until: Instant::now() + LINGER,
            });
        }
        self.end_round();
        self.refuse_all(|state| matches!(state, ClientState::Gathered(_)), &error);
    }

    /// Tells watching members how many newcomers wait, and newcomers whether a job is present.
    fn announce(&mut self) {
        let is_watching = |client: &Client| matches!(client.state, ClientState::Watching);
        let is_present = self.gathering.is_some() || self.clients.values().any(is_watching);
        let waiting = self.newcomers().count();
        let (was_waiting, was_present) =
            std::mem::replace(&mut self.announced, (waiting, is_present));
        for client in self.clients.values_mut() {
            let reply = match client.state {
                ClientState::Watching if waiting != was_waiting => Reply::Newcomers(waiting),
                ClientState::Newcomer(..) if is_present != was_present => {
                    Reply::JobIsPresent(is_present)
                }
                _ => continue,
            };
            client.stream.send(&self.connector.poller, &reply);
        }
    }

    fn set_state(&mut self, key: usize, state: ClientState) {
        if let Some(client) = self.clients.get_mut(&key) {
            client.state = state;
        }
    }

    fn tell(&mut self, key: usize, reply: &Reply) {
        if let Some(client) = self.clients.get_mut(&key) {
            client.stream.send(&self.connector.poller, reply);
        }
    }

    fn refuse(&mut self, key: usize, error: Error) {
        self.tell(key, &Reply::Failure(error));
        self.clients.remove(&key);
    }

    fn refuse_all(&mut self, is_refused: impl Fn(&ClientState) -> bool, error: &Error) {
        let reply = Reply::Failure(error.clone());
        for (_, mut client) in std::mem::take(&mut self.clients) {
            if is_refused(&client.state) {
                client.stream.send(&self.connector.poller, &reply);
            } else {
                self.clients.insert(client.stream.key(), client);
            }
        }
    }
}
