//! The connections to a rendezvous, and what each client is waiting for.

use std::collections::BTreeMap;
use std::io;

use super::protocol::{Reply, Request};
use crate::bootstrap::connector::Connector;
use crate::bootstrap::message::ControlStream;
use crate::bootstrap::peer_info::Contact;
use crate::transport::Stream;
use crate::types::error::Error;

struct Client {
    stream: ControlStream,
    state: ClientState,
}

pub(super) enum ClientState {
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

pub(super) struct Newcomer<'c> {
    pub key: usize,
    /// The rank that it wants, if it wants a particular one.
    pub rank: Option<usize>,
    pub contact: &'c Contact,
}

/// The clients, by the poller's key.
pub(super) struct Clients {
    pub connector: Connector,
    clients: BTreeMap<usize, Client>,
    last_key: usize,
    /// What the clients were last told: the number of newcomers, and whether a job is present.
    announced: (usize, bool),
}

impl Clients {
    /// The poller's keys start above `last_key`.
    pub fn new(connector: Connector, last_key: usize) -> Self {
        Self {
            connector,
            clients: BTreeMap::new(),
            last_key,
            announced: (0, false),
        }
    }

    pub fn states(&self) -> impl ExactSizeIterator<Item = &ClientState> {
        self.clients.values().map(|client| &client.state)
    }

    /// Whether the client has yet to say what it wants.
    pub fn is_new(&self, key: usize) -> bool {
        let client = self.clients.get(&key);
        client.is_some_and(|it| matches!(it.state, ClientState::Connected))
    }

    /// The client's next request, if it is still connected and one has come.
    pub fn receive(&mut self, key: usize) -> io::Result<Option<Request>> {
        match self.clients.get_mut(&key) {
            Some(client) => client.stream.receive(&self.connector.poller),
            None => Ok(None),
        }
    }

    pub fn remove(&mut self, key: usize) -> Option<ClientState> {
        self.clients.remove(&key).map(|client| client.state)
    }

    pub fn welcome(&mut self, stream: Stream) {
        self.last_key += 1;
        if let Ok(stream) = ControlStream::new(stream, &self.connector.poller, self.last_key) {
            let state = ClientState::Connected;
            self.clients.insert(self.last_key, Client { stream, state });
        }
    }

    pub fn add_newcomer(&mut self, key: usize, rank: Option<usize>, contact: Contact) {
        self.set_state(key, ClientState::Newcomer(rank, contact));
        self.tell(key, &Reply::JobIsPresent(self.announced.1));
    }

    pub fn add_watcher(&mut self, key: usize) {
        self.set_state(key, ClientState::Watching);
        self.tell(key, &Reply::Newcomers(self.newcomers().count()));
    }

    /// In the order in which they came.
    pub fn newcomers(&self) -> impl Iterator<Item = Newcomer<'_>> {
        self.clients
            .iter()
            .filter_map(|(&key, client)| match client.state {
                ClientState::Newcomer(rank, ref contact) => Some(Newcomer { key, rank, contact }),
                _ => None,
            })
    }

    /// Tells watching members how many newcomers wait, and newcomers whether a job is present.
    pub fn announce(&mut self, is_gathering: bool) {
        let is_watching = |client: &Client| matches!(client.state, ClientState::Watching);
        let is_present = is_gathering || self.clients.values().any(is_watching);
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

    pub fn set_state(&mut self, key: usize, state: ClientState) {
        if let Some(client) = self.clients.get_mut(&key) {
            client.state = state;
        }
    }

    pub fn tell(&mut self, key: usize, reply: &Reply) {
        if let Some(client) = self.clients.get_mut(&key) {
            client.stream.send(&self.connector.poller, reply);
        }
    }

    pub fn refuse(&mut self, key: usize, error: Error) {
        self.tell(key, &Reply::Failure(error));
        self.clients.remove(&key);
    }

    pub fn refuse_all(&mut self, is_refused: impl Fn(&ClientState) -> bool, error: &Error) {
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
