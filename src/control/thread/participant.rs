//! One rank of one communicator, as the control thread sees it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use super::envelope::{Body, ConnectionRequest, Envelope};
use super::sessions::{Sessions, Silence};
use crate::bootstrap::dial::{Dial, DialTarget};
use crate::bootstrap::listener::Endpoint;
use crate::bootstrap::peer_info::{Contact, PeerInfo};
use crate::bootstrap::purpose::{DataPurpose, Purpose, RankAddress};
use crate::control::membership::{Action, Departure, Goodbye, Membership};
use crate::control::shared::{ConnectionState, Roster, Shared, Topic};
use crate::transport::Connection;
use crate::types::error::Error;

/// The channel of sends and receives. Its peers are told when this rank leaves, so that they do not write to
/// a closed socket: that would discard what this rank has sent and they have not read.
const MESSAGE_CHANNEL: u8 = 1;
/// The least time that making a data connection is given, however short the timeout.
const LEAST_CONNECT_TIME: Duration = Duration::from_secs(5);
/// The pause before a failed data connection is dialled again.
const REDIAL_PAUSE: Duration = Duration::from_millis(50);

/// The ways out of this process, which all its ranks share.
pub(super) struct Outbox {
    pub own: Arc<PeerInfo>,
    pub sessions: Sessions,
    /// Messages between ranks of this process.
    pub local: std::collections::VecDeque<Envelope>,
    /// Data connections for the control thread to dial, each with the time at which it should.
    pub dials: Vec<(Instant, DialTarget)>,
}

impl Outbox {
    pub fn send(&mut self, to: &Arc<PeerInfo>, envelope: Envelope) {
        if to.identity == self.own.identity {
            self.local.push_back(envelope);
        } else {
            self.sessions.send(to, envelope);
        }
    }
}

pub(in crate::control) struct Participant {
    pub membership: Membership,
    pub shared: Arc<Shared>,
    /// While a join is under way, it holds only the neighbours.
    pub roster: Arc<Roster>,
    pub is_joining: bool,
    address: RankAddress,
    /// The zero of the state machine's time.
    origin: Instant,
    /// The identities of the processes that it watches, once for each watched rank.
    watched: Vec<u64>,
    /// The data connections that it has dialled, by peer and channel. One that is still being made has the
    /// time of the first attempt.
    dialled: HashMap<(usize, u8), Option<Instant>>,
    /// The peers that it has a TCP connection to on the message channel.
    correspondents: Vec<usize>,
    /// Departures that callers are not told of until the last connections from those peers are in.
    held: Vec<(usize, Departure)>,
    /// Messages that do not come from the state machine, and connections that are wanted.
    outgoing: Vec<(usize, Body)>,
    wanted: Vec<(usize, ConnectionRequest)>,
    next_tick: Instant,
}

impl Participant {
    pub fn new(mailbox: u64, shared: Arc<Shared>, roster: Arc<Roster>) -> Self {
        let Shared { rank, size, .. } = *shared;
        let origin = Instant::now();
        Self {
            membership: Membership::new(rank, size, Arc::clone(&shared.history), Duration::ZERO),
            is_joining: false,
            address: RankAddress { mailbox, rank },
            origin,
            watched: Vec::new(),
            dialled: HashMap::new(),
            correspondents: Vec::new(),
            held: Vec::new(),
            outgoing: Vec::new(),
            wanted: Vec::new(),
            next_tick: origin,
            shared,
            roster,
        }
    }

    pub fn inquire(&mut self, peer: usize) {
        self.membership.inquire(peer, self.origin.elapsed());
    }

    /// Sends mail to the caller of `peer`.
    pub fn post(&mut self, peer: usize, topic: Topic, body: Vec<u8>) {
        self.outgoing.push((peer, Body::Mail(topic, body)));
    }

    /// Has a data connection to `peer` made. Of each pair, the higher rank dials.
    pub fn connect(&mut self, peer: usize, request: ConnectionRequest) {
        if peer < self.address.rank {
            self.wanted.push((peer, request));
        } else {
            self.outgoing.push((peer, Body::WantConnection(request)));
        }
    }

    /// Whether a data connection that this rank dials on `channel` is still being made.
    pub fn is_dialling(&self, channel: u8) -> bool {
        let mut dialled = self.dialled.iter();
        dialled.any(|(&(_, of), since)| of == channel && since.is_some())
    }

    /// Tells the state machine what the callers are doing. It hears of waits that have lasted `least_wait`.
    pub fn tick(&mut self, now: Instant, least_wait: Duration) {
        let activity = self.shared.activity(now, least_wait);
        self.membership.tick(activity, now - self.origin);
    }

    pub(super) fn tick_if_due(&mut self, now: Instant) -> bool {
        let period = self.shared.timeouts().tick;
        let is_due = now >= self.next_tick;
        if is_due {
            self.next_tick = now + period / 2;
            self.shared.note_pulse(now);
            self.tick(now, period / 2);
        }
        is_due
    }

    pub(super) fn receive(&mut self, envelope: Envelope) {
        let peer = envelope.from.rank;
        match envelope.body {
            Body::Membership(message) => {
                self.membership
                    .receive(peer, message, self.origin.elapsed());
            }
            Body::WantConnection(request) => self.wanted.push((peer, request)),
            Body::Mail(topic, body) => self.shared.notify(|state| {
                state.mail.entry((peer, topic)).or_default().push_back(body);
            }),
        }
    }

    /// The ranks in the process with this identity that have not departed.
    pub(super) fn ranks_in(&self, identity: u64) -> Vec<usize> {
        let contacts = self.roster.iter();
        let theirs = contacts.filter(|(_, contact)| contact.info.identity == identity);
        let ranks = theirs.map(|(&rank, _)| rank);
        Vec::from_iter(ranks.filter(|&rank| !self.membership.has_departed(rank)))
    }

    /// Gives up on the ranks whose machines have been silent for too long.
    pub(super) fn judge(&mut self, silences: &[Silence]) {
        let limit = self.shared.timeouts().silence;
        let too_long = silences.iter().filter(|silence| silence.duration > limit);
        let with_ranks = too_long.map(|silence| (silence, self.ranks_in(silence.identity)));
        let mut lost = Vec::from_iter(with_ranks.filter(|(_, ranks)| !ranks.is_empty()));
        lost.sort_by_key(|(_, ranks)| ranks[0]);
        let Some((silence, peer)) = lost.first().map(|(silence, ranks)| (silence, ranks[0])) else {
            return;
        };
        let is_silent = |peer: usize| {
            let identity = self.roster.get(&peer).map(|it| it.info.identity);
            (silences.iter()).any(|it| Some(it.identity) == identity && it.duration > limit / 3)
        };
        let rank = self.address.rank;
        if self.is_joining && peer > rank && silence.duration < 2 * limit {
            return; // The higher rank is the one that dials, and can say which addresses it has tried.
        }
        let error = if self.is_joining {
            let report = silence.report.as_deref();
            self.cannot_connect(peer, report.unwrap_or("no answer"))
        } else if self.shared.size > 2 && self.membership.remaining_neighbours().all(is_silent) {
            let cause = format!("it is cut off: no other machine has answered it for {limit:.1?}");
            Error::Lost { rank, cause }
        } else {
            let report = silence.report.as_ref();
            let report = report.map_or(String::new(), |report| format!(" ({report})"));
            let cause = format!(
                "its machine has not answered rank {rank} for {limit:.1?}, so it is down or cut off{report}"
            );
            Error::Lost { rank: peer, cause }
        };
        let peers = lost.into_iter().flat_map(|(_, ranks)| ranks).collect();
        self.membership.machines_silent(peers, error);
    }

    pub(super) fn cannot_connect(&self, peer: usize, report: &str) -> Error {
        let rank = self.address.rank;
        let host = self.roster.get(&peer).map_or("", |it| it.info.host_name());
        let message = format!("rank {rank} could not connect to rank {peer} on {host}: {report}");
        if self.is_joining {
            Error::Join(message)
        } else {
            Error::System(message.into())
        }
    }

    /// Hands a finished data connection to the callers.
    pub(super) fn install(&mut self, peer: usize, channel: u8, mut connection: Connection) {
        self.dialled.insert((peer, channel), None);
        if let Connection::Tcp(stream) = &mut connection {
            // If the whole machine is silent, the control connection should be the first to say so.
            let timeouts = self.shared.timeouts();
            stream.set_silence_limit(timeouts.silence + timeouts.lapse());
            self.correspondents
                .extend((channel == MESSAGE_CHANNEL).then_some(peer));
        }
        self.shared.publish(|state| {
            let slot = state.connections.entry((peer, channel));
            if let slot @ ConnectionState::Asked = slot.or_insert(ConnectionState::Asked) {
                *slot = ConnectionState::Ready(Box::new(connection));
                self.shared.untaken.fetch_add(1, Release);
            }
        });
    }

    /// A data connection could not be made. That is mostly because the peer has departed, which the inquiry
    /// will show.
    pub(super) fn redial(
        &mut self,
        data: &DataPurpose,
        dial: &Dial,
        report: &str,
        outbox: &mut Outbox,
    ) {
        let peer = data.to.rank;
        if self.membership.has_departed(peer) || self.membership.has_failed() {
            self.dialled.insert((peer, data.channel), None);
        } else if dial.is_exhausted() || self.is_overdue(data) {
            self.membership.fail(self.cannot_connect(peer, report));
        } else {
            self.inquire(peer);
            let due = Instant::now() + REDIAL_PAUSE;
            outbox.dials.push((due, dial.target.clone()));
        }
    }

    /// Whether a data connection has taken so long that the peer counts as unreachable.
    pub(super) fn is_overdue(&self, data: &DataPurpose) -> bool {
        let timeouts = self.shared.timeouts();
        let limit = timeouts.silence.max(LEAST_CONNECT_TIME) + timeouts.lapse();
        let started = self.dialled.get(&(data.to.rank, data.channel));
        let awake_since = self.shared.lock().awake_since;
        (started.copied().flatten()).is_some_and(|at| at.max(awake_since).elapsed() > limit)
    }

    pub(super) fn has_held_departures(&self) -> bool {
        !self.held.is_empty()
    }

    /// Tells the callers of the departures of peers that no dial is running to.
    pub(super) fn release_departures(&mut self, is_dialling: impl Fn(usize) -> bool) {
        for (peer, departure) in self.held.extract_if(.., |(peer, _)| !is_dialling(*peer)) {
            self.shared.publish_departure(peer, departure);
        }
    }

    /// Does what the state machine and the callers have asked for.
    pub(super) fn act(&mut self, outbox: &mut Outbox) {
        // Mail goes first, so that it precedes this rank's goodbye.
        for (peer, body) in std::mem::take(&mut self.outgoing) {
            self.send(peer, body, outbox);
        }
        for (peer, request) in std::mem::take(&mut self.wanted) {
            self.dial(peer, request, outbox);
        }
        while let Some(action) = self.membership.next_action() {
            match action {
                Action::Send(peer, message) => self.send(peer, Body::Membership(message), outbox),
                Action::Watch(peer) => self.watch(peer, outbox),
                Action::Failed(error) => {
                    // The neighbours are told before the callers. So whoever sees this process exit on the
                    // error has read the true cause first.
                    outbox.sessions.flush();
                    self.shared.publish_failure(error);
                }
                Action::Departed(peer, departure) => self.note_departure(peer, departure),
                Action::FirstDeparture => {
                    self.tick(Instant::now(), Duration::ZERO);
                }
                Action::Heard(peer, begun) => self.shared.notify(|state| {
                    state.heard.insert(peer, (begun, Instant::now()));
                }),
                Action::Traced(trace) => self.shared.lock().note_trace(trace),
                Action::Begun(number) => self.shared.notify(|state| {
                    state.latest_agreement = state.latest_agreement.max(Some(number));
                }),
                Action::Decided(number, outcome) => {
                    outbox.sessions.flush();
                    self.shared
                        .notify(|state| state.decided = Some((number, outcome)));
                }
            }
        }
    }

    /// Says goodbye, and stops watching.
    pub(super) fn leave(&mut self, outbox: &mut Outbox) -> Goodbye {
        let goodbye = self.membership.leave(self.correspondents.drain(..));
        self.act(outbox);
        for identity in self.watched.drain(..) {
            outbox.sessions.unwatch(identity);
        }
        goodbye
    }

    fn note_departure(&mut self, peer: usize, departure: Departure) {
        // A peer may accept our dial, send on the connection and leave, all before we have read its reply.
        let mut dialled = self.dialled.iter();
        let is_dialling = dialled.any(|(&(to, _), since)| to == peer && since.is_some());
        if is_dialling && departure != Departure::Unreachable {
            self.held.push((peer, departure));
        } else {
            self.shared.publish_departure(peer, departure);
        }
    }

    fn address_of(peer: usize, contact: &Contact) -> RankAddress {
        RankAddress {
            mailbox: contact.mailbox,
            rank: peer,
        }
    }

    fn send(&self, peer: usize, body: Body, outbox: &mut Outbox) {
        if let Some(contact) = self.roster.get(&peer) {
            let from = self.address;
            let to = Self::address_of(peer, contact);
            outbox.send(&contact.info, Envelope { from, to, body });
            self.note_if_local(contact, outbox);
        }
    }

    /// Any rank can confirm the end of a process on its own host, even of one that it never connected to.
    fn note_if_local(&self, contact: &Contact, outbox: &mut Outbox) {
        let own = self.roster.get(&self.address.rank);
        if own.is_some_and(|own| own.is_in_local_group_of(contact)) {
            outbox.sessions.note_local(contact.info.identity);
        }
    }

    fn watch(&mut self, peer: usize, outbox: &mut Outbox) {
        let contact = self.roster.get(&peer);
        let Some(contact) = contact.filter(|it| it.info.identity != outbox.own.identity) else {
            return;
        };
        // The higher rank dials, as for data. The lower one does only if that takes very long.
        let delay = match peer < self.address.rank {
            true => Duration::ZERO,
            false => Duration::from_millis(200 + 20 * self.shared.size as u64),
        };
        outbox.sessions.watch(&contact.info, delay);
        self.note_if_local(contact, outbox);
        self.watched.push(contact.info.identity);
    }

    fn dial(&mut self, peer: usize, request: ConnectionRequest, outbox: &mut Outbox) {
        let ConnectionRequest {
            channel,
            bytes,
            shares_memory,
        } = request;
        let Some(contact) = self.roster.get(&peer) else {
            return;
        };
        if self.membership.has_departed(peer) || self.dialled.contains_key(&(peer, channel)) {
            return;
        }
        let now = Instant::now();
        self.dialled.insert((peer, channel), Some(now));
        let identity = contact.info.identity;
        let endpoints = match outbox.sessions.tcp_endpoint(identity) {
            _ if shares_memory => vec![Endpoint::Local],
            Some(endpoint) => vec![endpoint],
            None => contact.info.tcp_endpoints(),
        };
        let target = DialTarget {
            identity,
            endpoints,
            purpose: Purpose::Data(DataPurpose {
                from: self.address,
                to: Self::address_of(peer, contact),
                channel,
                bytes,
            }),
            persistent: false,
            secret: contact.info.secret,
            encrypt: self.shared.encrypts_data,
        };
        outbox.dials.push((now, target));
    }
}
