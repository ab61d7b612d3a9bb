//! The ranks that a process holds, and the delivery of messages and connections to them.
//!
//! Each rank has a *mailbox*, whose number it reserves before any peer can learn it. So a message for an
//! unknown mailbox is for a rank that has left, and is answered with a goodbye.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::envelope::{Body, Envelope};
use super::participant::{Outbox, Participant};
use super::sessions::{Loss, Sessions};
use crate::bootstrap::connector::{Authenticated, Connector, Event};
use crate::bootstrap::dial::Dial;
use crate::bootstrap::peer_info::PeerInfo;
use crate::bootstrap::purpose::{DataPurpose, Purpose};
use crate::control::history::History;
use crate::control::membership::{Goodbye, Message};
use crate::log::warn;
use crate::os;
use crate::transport::Connection;
use crate::types::error::Error;

/// The poller's key for the control thread's waker. Control connections have the keys above it.
pub(super) const WAKER_KEY: usize = 0;
/// The longest time between two ticks.
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// How long a rank that has left is remembered, unless it has moved on to a new communicator.
const MEMORY: Duration = Duration::from_secs(10);
/// How long a silent process that no communicator needs is still dialled.
const ABANDON_AFTER: Duration = Duration::from_secs(10);

/// Something that came for a rank before it had finished forming its communicator.
enum EarlyArrival {
    Message(u64, Envelope),
    Connection(DataPurpose, Connection),
}

/// A rank that has left.
struct DepartedRank {
    goodbye: Goodbye,
    /// Its calls, unless it left with an error. A peer that leaves at the same moment may yet show a mismatch.
    history: Option<Arc<History>>,
    forget_at: Instant,
}

pub(super) struct Router {
    outbox: Outbox,
    reserved: HashMap<u64, Vec<EarlyArrival>>,
    participants: HashMap<u64, Participant>,
    departed: HashMap<u64, DepartedRank>,
    /// The participants that may have something to do, and those that hold back departures.
    touched: BTreeSet<u64>,
    holding: BTreeSet<u64>,
    /// The sum of the participants' sizes, and the limit on descriptors that has been asked for.
    peers: u64,
    descriptor_limit: u64,
    last_tick: Instant,
    next_tick: Instant,
    /// Whether a machine was silent at the last tick.
    suspects: bool,
    /// Whether there is work that only the control thread can do.
    needs_thread: bool,
    pub should_stop: bool,
}

impl Router {
    pub fn new(own: Arc<PeerInfo>) -> Self {
        let now = Instant::now();
        Self {
            outbox: Outbox {
                sessions: Sessions::new(Arc::clone(&own), WAKER_KEY),
                own,
                local: Default::default(),
                dials: Vec::new(),
            },
            reserved: HashMap::new(),
            participants: HashMap::new(),
            departed: HashMap::new(),
            touched: BTreeSet::new(),
            holding: BTreeSet::new(),
            peers: 0,
            descriptor_limit: 0,
            last_tick: now,
            next_tick: now + LONGEST_TICK,
            suspects: false,
            needs_thread: false,
            should_stop: false,
        }
    }

    pub fn reserve(&mut self, mailbox: u64) {
        self.reserved.entry(mailbox).or_default();
    }

    /// Gives a reserved mailbox its rank.
    pub fn open(&mut self, mailbox: u64, participant: Participant) {
        // Links are made only when they are used, but any of them may be.
        self.peers += participant.shared.size as u64;
        let wanted = (1024 + 16 * self.peers).next_power_of_two();
        if wanted > self.descriptor_limit {
            self.descriptor_limit = wanted;
            os::raise_descriptor_limit(wanted);
        }
        (self.outbox.sessions).limit_silence(participant.shared.timeouts().silence);
        self.tick_within(participant.shared.timeouts().tick);
        self.participants.insert(mailbox, participant);
        self.touched.insert(mailbox);
        self.deliver_early(mailbox);
    }

    /// Has the rank of a mailbox leave, if it has one, and frees the mailbox.
    pub fn close(&mut self, mailbox: u64) {
        self.deliver_early(mailbox);
        let Some(mut participant) = self.participants.remove(&mailbox) else {
            return;
        };
        self.peers -= participant.shared.size as u64;
        let goodbye = participant.leave(&mut self.outbox);
        let shared = &participant.shared;
        let memory = match goodbye.successor {
            Some(_) => MEMORY.max(shared.timeouts().timeout.min(Duration::from_secs(3600))),
            None => MEMORY,
        };
        let former = DepartedRank {
            goodbye,
            history: (!shared.has_failed()).then(|| Arc::clone(&shared.history)),
            forget_at: Instant::now() + memory,
        };
        self.departed.insert(mailbox, former);
    }

    fn deliver_early(&mut self, mailbox: u64) {
        for early in self.reserved.remove(&mailbox).unwrap_or_default() {
            match early {
                EarlyArrival::Message(sender, envelope) => self.deliver(sender, envelope),
                EarlyArrival::Connection(data, connection) => self.accept(data, connection),
            }
        }
    }

    pub fn participant(&mut self, mailbox: u64) -> Option<&mut Participant> {
        self.touched.insert(mailbox);
        self.participants.get_mut(&mailbox)
    }

    /// Makes the next tick come within `period`.
    pub fn tick_within(&mut self, period: Duration) {
        let due = Instant::now() + period;
        if due < self.next_tick {
            self.next_tick = due;
            self.needs_thread = true;
        }
    }

    /// Does all that can be done without the poller. Returns whether the control thread has work.
    pub fn dispatch(&mut self) -> bool {
        loop {
            if let Some(mailbox) = self.touched.pop_first() {
                if let Some(participant) = self.participants.get_mut(&mailbox) {
                    participant.act(&mut self.outbox);
                    if participant.has_held_departures() {
                        self.needs_thread |= self.holding.insert(mailbox);
                    }
                }
            } else if let Some(envelope) = self.outbox.local.pop_front() {
                self.deliver(self.outbox.own.identity, envelope);
            } else {
                break;
            }
        }
        self.outbox.sessions.flush();
        self.outbox.sessions.take_need_for_thread()
            | std::mem::take(&mut self.needs_thread)
            | !self.outbox.dials.is_empty()
    }

    fn deliver(&mut self, sender: u64, envelope: Envelope) {
        let mailbox = envelope.to.mailbox;
        if let Some(participant) = self.participants.get_mut(&mailbox) {
            participant.receive(envelope);
            // Callers must learn of one message before the next: of a failure before the sender's goodbye.
            participant.act(&mut self.outbox);
            self.touched.insert(mailbox);
        } else if let Some(early) = self.reserved.get_mut(&mailbox) {
            early.push(EarlyArrival::Message(sender, envelope));
        } else {
            self.answer_for_former(sender, envelope);
        }
    }

    fn answer_for_former(&mut self, sender: u64, envelope: Envelope) {
        let Envelope { from, to, body } = envelope;
        let former = self.departed.get_mut(&to.mailbox);
        if let Body::Membership(Message::Goodbye(theirs)) = body {
            if let (Some(former), Some(record)) = (former, theirs.record)
                && let Some(history) = &former.history
                && let Some(mismatch) = history.compare(to.rank, from.rank, &record)
            {
                warn_of_mismatch(to.rank, &mismatch);
                former.history = None;
            }
            return;
        }
        let goodbye = former.map(|it| it.goodbye.clone()).unwrap_or_default();
        let reply = Envelope {
            from: to,
            to: from,
            body: Body::Membership(Message::Goodbye(goodbye)),
        };
        if sender == self.outbox.own.identity {
            self.outbox.local.push_back(reply);
        } else {
            self.outbox.sessions.reply(sender, reply);
        }
    }

    fn accept(&mut self, data: DataPurpose, connection: Connection) {
        if let Some(early) = self.reserved.get_mut(&data.to.mailbox) {
            early.push(EarlyArrival::Connection(data, connection));
        } else if let Some(participant) = self.participants.get_mut(&data.to.mailbox)
            && data.from.rank < participant.shared.size
        {
            participant.install(data.from.rank, data.channel, connection);
        }
    }

    /// One turn of the control thread, after its poller has reported `events`. Returns when the next is due.
    pub fn turn(&mut self, mut events: Vec<Event>, connector: &mut Connector) -> Instant {
        // A peer's last connections must be in before its goodbye is read.
        events.sort_by_key(|event| matches!(event, Event::Ready(_)));
        for event in events {
            self.handle(event, connector);
        }
        let now = Instant::now();
        if now >= self.next_tick {
            self.tick(now, connector);
        }
        let sessions = &mut self.outbox.sessions;
        for loss in sessions.take_closed(now, |it| is_answering(connector, it)) {
            self.process_lost(&loss);
        }
        self.dispatch();
        self.release_departures(connector);

        let now = Instant::now();
        for (_, target) in self.outbox.dials.extract_if(.., |(due, _)| *due <= now) {
            connector.dial(target);
        }
        for target in self.outbox.sessions.start_dials(now) {
            connector.dial(target);
        }
        self.outbox.sessions.watch_blocked(&connector.poller);
        let dials = self.outbox.dials.iter().map(|(due, _)| *due);
        (dials.chain(self.outbox.sessions.next_dial())).fold(self.next_tick, Instant::min)
    }

    fn handle(&mut self, event: Event, connector: &Connector) {
        let poller = &connector.poller;
        let sessions = &mut self.outbox.sessions;
        let mut messages = Vec::new();
        match event {
            Event::Ready(WAKER_KEY) => {}
            Event::Ready(key) => messages = sessions.read(key, poller),
            Event::Accepted {
                connection:
                    Authenticated {
                        purpose,
                        stream,
                        segment,
                    },
                shortage,
            } => match (purpose, shortage) {
                (Purpose::Rendezvous, _) => {}
                (Purpose::Control { from } | Purpose::Sentinel { from }, shortage) => {
                    match purpose {
                        Purpose::Sentinel { .. } => sessions.add_sentinel(from, stream),
                        _ => messages = sessions.connected(from, stream, None, poller),
                    }
                    if let Some(error) = shortage {
                        self.fail_those_with(from, |_, _| error.clone());
                    }
                }
                (Purpose::Data(data), Some(error)) => self.fail(data.to.mailbox, error),
                (Purpose::Data(data), None) => self.accept(data, Connection::new(stream, segment)),
            },
            Event::Reached {
                identity,
                endpoint,
                connection:
                    Authenticated {
                        purpose,
                        stream,
                        segment,
                    },
            } => match purpose {
                Purpose::Data(data) => {
                    if let Some(participant) = self.participant(data.from.mailbox) {
                        let connection = Connection::new(stream, segment);
                        participant.install(data.to.rank, data.channel, connection);
                    }
                }
                Purpose::Sentinel { .. } => {
                    sessions.add_sentinel(identity, stream);
                    sessions.end_sentinel_dial(identity);
                }
                _ => messages = sessions.connected(identity, stream, Some(endpoint), poller),
            },
            Event::Unreachable { dial, report } => match dial.target.purpose {
                Purpose::Data(data) => {
                    self.touched.insert(data.from.mailbox);
                    if let Some(participant) = self.participants.get_mut(&data.from.mailbox) {
                        participant.redial(&data, &dial, &report, &mut self.outbox);
                    }
                }
                Purpose::Sentinel { .. } => sessions.end_sentinel_dial(dial.target.identity),
                _ => self.control_dial_failed(&dial, &report),
            },
            Event::Fault { mailbox, error } => self.fail(mailbox, error),
        }
        for (sender, envelope) in messages {
            self.deliver(sender, envelope);
        }
    }

    fn fail(&mut self, mailbox: u64, error: Error) {
        if let Some(participant) = self.participant(mailbox) {
            participant.membership.fail(error);
        }
    }

    /// Ends the communicators that have a rank in the process with this identity.
    fn fail_those_with(&mut self, identity: u64, error: impl Fn(&Participant, usize) -> Error) {
        for (&mailbox, participant) in &mut self.participants {
            if let Some(&peer) = participant.ranks_in(identity).first() {
                participant.membership.fail(error(participant, peer));
                self.touched.insert(mailbox);
            }
        }
    }

    /// Ends every communicator of the process.
    pub fn fail_all(&mut self, error: &Error) {
        for (&mailbox, participant) in &mut self.participants {
            participant.membership.fail(error.clone());
            self.touched.insert(mailbox);
        }
    }

    fn control_dial_failed(&mut self, dial: &Dial, report: &str) {
        let identity = dial.target.identity;
        if dial.is_exhausted() {
            self.fail_those_with(identity, |it, peer| it.cannot_connect(peer, report));
        }
        // A rank must be able to dial the ranks below it, which is how its data connections are made too.
        for participant in self.participants.values().filter(|it| it.is_joining) {
            let ranks = participant.ranks_in(identity);
            if let Some(&peer) = ranks.first().filter(|&&it| it < participant.shared.rank) {
                let error = participant.cannot_connect(peer, report);
                (participant.shared).notify(|state| state.unreachable = Some(error));
            }
        }
        if let Some(loss) = self.outbox.sessions.dial_failed(dial, report) {
            self.process_lost(&loss);
        }
    }

    fn process_lost(&mut self, loss: &Loss) {
        for (&mailbox, participant) in &mut self.participants {
            for peer in participant.ranks_in(loss.identity) {
                participant
                    .membership
                    .process_ended(peer, loss.is_confirmed);
                self.touched.insert(mailbox);
            }
        }
    }

    fn release_departures(&mut self, connector: &mut Connector) {
        for mailbox in std::mem::take(&mut self.holding) {
            let Some(participant) = self.participants.get_mut(&mailbox) else {
                continue;
            };
            let peer_of = |purpose: Purpose| match purpose {
                Purpose::Data(data) if data.from.mailbox == mailbox => Some(data.to.rank),
                _ => None,
            };
            // A peer cannot have accepted a dial that has not sent its request.
            let is_in_vain = |purpose| {
                peer_of(purpose).is_some_and(|peer| participant.membership.has_departed(peer))
            };
            connector.retain_dials(|dial| dial.is_greeted() || !is_in_vain(dial.target.purpose));
            (self.outbox.dials).retain(|(_, target)| !is_in_vain(target.purpose));
            participant.release_departures(|peer| {
                (connector.dials()).any(|dial| peer_of(dial.target.purpose) == Some(peer))
            });
            if participant.has_held_departures() {
                self.holding.insert(mailbox);
            }
        }
    }

    fn tick(&mut self, now: Instant, connector: &mut Connector) {
        let sessions = &mut self.outbox.sessions;
        if now - std::mem::replace(&mut self.last_tick, now) > 2 * LONGEST_TICK {
            sessions.resumed(now);
        }
        let mut silences = sessions.check(now, |identity| is_answering(connector, identity));
        for silence in &mut silences {
            let mut dials = connector.dials();
            let running = dials.find(|dial| dial.target.identity == silence.identity);
            silence.report = silence.report.take().or(running.map(Dial::report));
        }
        let suspects = (silences.iter()).any(|it| it.duration > Duration::from_millis(400));
        if suspects && !self.suspects {
            sessions.ping_all();
        }
        self.suspects = suspects;

        let mut period = LONGEST_TICK;
        for (&mailbox, participant) in &mut self.participants {
            period = period.min(participant.shared.timeouts().tick);
            if participant.tick_if_due(now) {
                participant.judge(&silences);
                self.touched.insert(mailbox);
            }
        }
        self.next_tick = now + period;
        for silence in silences.iter().filter(|it| it.duration > ABANDON_AFTER) {
            let mut participants = self.participants.values();
            if participants.all(|it| it.ranks_in(silence.identity).is_empty()) {
                self.outbox.sessions.abandon(silence.identity);
            }
        }
        self.departed.retain(|_, former| now < former.forget_at);
        connector.retain_dials(|dial| self.is_worth_waiting_for(dial));
    }

    /// Whether to go on with a dial. One for data that gets no answer for too long ends its communicator.
    fn is_worth_waiting_for(&mut self, dial: &Dial) -> bool {
        let Purpose::Data(data) = dial.target.purpose else {
            return dial.is_greeted() || self.outbox.sessions.needs(&dial.target);
        };
        let Some(participant) = self.participant(data.from.mailbox) else {
            return false;
        };
        if dial.is_connected() || !participant.is_overdue(&data) {
            return true;
        }
        let error = participant.cannot_connect(data.to.rank, &dial.report());
        participant.membership.fail(error);
        false
    }

    /// The control thread is about to end.
    pub fn begin_closing(&mut self) {
        self.outbox.sessions.begin_closing();
    }

    pub fn is_delivered(&self) -> bool {
        self.outbox.sessions.is_delivered()
    }

    /// Closes every connection. A monitor may keep the router long after the control thread has ended.
    pub fn clear(&mut self) {
        *self = Self::new(Arc::clone(&self.outbox.own));
    }
}

/// Whether a dial for a control connection has reached the machine of this process, which may be stopped.
fn is_answering(connector: &Connector, identity: u64) -> bool {
    (connector.dials()).any(|dial| dial.target.identity == identity && dial.is_connected())
}

pub(in crate::control) fn warn_of_mismatch(rank: usize, error: &Error) {
    warn(&format!("rank {rank} leaves after a mismatch: {error}"));
}
