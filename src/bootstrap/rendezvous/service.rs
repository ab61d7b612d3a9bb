//! What a rendezvous does with each request: it gathers ranks, and then admits or refuses them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clients::{ClientState, Clients};
use super::gathering::Gathering;
use super::protocol::{Growth, Reply, Request, Role};
use crate::bootstrap::connector::{Connector, Event};
use crate::bootstrap::peer_info::Contact;
use crate::bootstrap::purpose::Purpose;
use crate::log::warn;
use crate::os::{self, Waker};
use crate::types::error::{Error, Result};

/// How long a failed join is remembered, to tell latecomers why.
const LINGER: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_millis(100);
/// The poller's key for the waker that ends the thread. Clients have the keys above it.
pub(super) const STOP_KEY: usize = 0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lifetime {
    /// It ends after one join, or at this time if nobody has come.
    OneJoin(Instant),
    /// It serves any number of joins.
    Unlimited,
}

/// A join that has failed before all its ranks came.
struct FailedJoin {
    error: Error,
    /// How many ranks have yet to be told.
    latecomers: usize,
    until: Instant,
}

pub(super) struct Service {
    _stop: Arc<Waker>,
    lifetime: Lifetime,
    clients: Clients,
    gathering: Option<Gathering>,
    failed: Option<FailedJoin>,
    /// How many gatherings have ended, well or badly.
    rounds: u64,
    has_changed: bool,
}

impl Service {
    pub fn new(connector: Connector, stop: Arc<Waker>, lifetime: Lifetime) -> Self {
        Self {
            _stop: stop,
            lifetime,
            clients: Clients::new(connector, STOP_KEY),
            gathering: None,
            failed: None,
            rounds: 0,
            has_changed: false,
        }
    }

    pub fn run(mut self) {
        while !self.is_done() {
            let events = self.clients.connector.poll(TICK).unwrap_or_else(|error| {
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
                        self.clients.welcome(connection.stream);
                    }
                    _ => {}
                }
            }
            self.check_clocks();
            self.check_descriptors();
            if std::mem::take(&mut self.has_changed) {
                self.admit_if_complete();
                self.clients.announce(self.gathering.is_some());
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
            for event in self.clients.connector.poll(TICK).unwrap_or_default() {
                match event {
                    Event::Ready(key) => self.hear(key),
                    Event::Accepted { connection, .. } => self.clients.welcome(connection.stream),
                    _ => {}
                }
            }
        }
    }

    fn is_done(&self) -> bool {
        let Lifetime::OneJoin(deadline) = self.lifetime else {
            return false;
        };
        let is_busy = |state: &ClientState| matches!(state, ClientState::Admitted { .. });
        let is_idle = self.gathering.is_none() && self.failed.is_none();
        is_idle
            && (self.rounds > 0 || Instant::now() >= deadline)
            && !self.clients.states().any(is_busy)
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

    /// Ends a gathering whose missing ranks cannot be accepted.
    fn check_descriptors(&mut self) {
        let size = self.gathering.as_ref().map_or(0, |it| it.size);
        if let Some(error) = self.clients.connector.exhaustion()
            && self.clients.states().len() < size
        {
            let message = format!("the rendezvous needs a descriptor for each rank, and {error}");
            self.fail_gathering(Error::Join(message));
        }
    }

    fn hear(&mut self, key: usize) {
        loop {
            let is_new = self.clients.is_new(key);
            match self.clients.receive(key) {
                Ok(None) => return,
                Ok(Some(Request::Arrival {
                    role,
                    timeout,
                    contact,
                })) if is_new => self.arrive(key, role, timeout, contact),
                Ok(Some(Request::Watch)) if is_new => self.clients.add_watcher(key),
                Ok(Some(Request::Done)) => _ = self.clients.remove(key),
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
        match self.clients.remove(key) {
            Some(ClientState::Gathered(rank)) => self.fail_gathering(error_of(rank)),
            Some(ClientState::Admitted { round, rank }) => {
                let is_in_round = |state: &ClientState| match state {
                    ClientState::Admitted { round: theirs, .. } => *theirs == round,
                    _ => false,
                };
                self.clients.refuse_all(is_in_round, &error_of(rank));
            }
            _ => {}
        }
    }

    fn arrive(&mut self, key: usize, role: Role, timeout: Duration, contact: Contact) {
        let ongoing = self.gathering.as_ref().map(|gathering| gathering.growth);
        let (rank, size, growth) = match (role, ongoing) {
            (Role::Newcomer { rank }, _) => return self.clients.add_newcomer(key, rank, contact),
            // A process that starts while its job grows is the replacement of a lost rank.
            (Role::Founder { rank, .. }, Some(Some(_))) => {
                return self.clients.add_newcomer(key, Some(rank), contact);
            }
            (Role::Founder { rank, size }, _) => (rank, size, None),
            (Role::Member { rank, size, growth }, _) => (rank, size, Some(growth)),
        };
        if let Err(error) = self.make_way_for(growth) {
            return self.clients.refuse(key, error);
        }
        let gathering = self.gathering.get_or_insert_with(|| {
            os::raise_descriptor_limit(1024 + size as u64);
            Gathering::new(rank, size, growth)
        });
        gathering.end_within(timeout);
        if let Err(error) = gathering.check(rank, size, &contact) {
            // The ranks may disagree on the size, and this one has come too.
            gathering.size = gathering.size.max(size) - 1;
            self.fail_gathering(error.clone());
            return self.clients.refuse(key, error);
        }
        gathering.ranks.insert(rank, (key, contact));
        self.clients.set_state(key, ClientState::Gathered(rank));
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
                    self.clients.add_newcomer(key, Some(rank), contact);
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

    /// Gives the vacant ranks to newcomers, if there are enough of them, and lets all ranks go on.
    fn admit_if_complete(&mut self) {
        let Some(gathering) = self.gathering.take() else {
            return;
        };
        let choice = gathering.choose_newcomers(self.clients.newcomers());
        for (key, error) in choice.refused {
            self.clients.refuse(key, error);
            self.has_changed = true;
        }
        if gathering.ranks.len() + choice.chosen.len() < gathering.size {
            self.gathering = Some(gathering);
            return;
        }
        self.end_round();
        let round = self.rounds;
        for (key, admission) in gathering.admit(choice.chosen) {
            let rank = admission.rank;
            self.clients.tell(key, &Reply::Admitted(admission));
            self.clients
                .set_state(key, ClientState::Admitted { round, rank });
        }
    }

    fn end_round(&mut self) {
        self.rounds += 1;
        if self.lifetime != Lifetime::Unlimited && self.failed.is_none() {
            // This comes before any rank can return, so that it may meet at the same address again at once.
            self.clients.connector.close_listeners();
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
        self.clients
            .refuse_all(|state| matches!(state, ClientState::Gathered(_)), &error);
    }
}
