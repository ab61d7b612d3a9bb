//! One rank's view of who is in its communicator, as a state machine with no I/O and no clock.
//!
//! The control thread gives it messages, the ends of processes and the time, and carries out the
//! [`Action`]s that it returns. The tests run thousands of them in a simulated network.
//!
//! A rank talks mostly to its [neighbours](graph). News that every rank needs is *flooded*: each rank passes
//! it to its neighbours the first time that it hears it. Once something has gone wrong, a rank also keeps
//! the nearest remaining rank on either side as a neighbour, so the graph stays connected whoever dies.
//!
//! The machine assumes that messages between two live ranks arrive, and in order.

mod agreement;
#[cfg(test)]
mod simulation;
mod stall;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::{History, Record};
use crate::bootstrap::graph;
use crate::types::error::{Error, Result};
pub(crate) use agreement::{Decision, Vote, left_out};
pub(crate) use stall::{Activity, Trace, Wait};

/// The most calls that a status or a goodbye lists.
const RECORD_DEPTH: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// What the sender has called lately. The receiver compares that with its own calls.
    Status(stall::Status),
    /// The same, from a rank that wants the receiver's status in return.
    Inquiry(stall::Status),
    /// Why the sender is waiting. It goes to the ranks that wait for the sender.
    Trace(Trace),
    /// Flooded: the error that has ended the communicator.
    Failure(Error),
    /// The sender is no neighbour, but wants to be told when the receiver leaves.
    Watching,
    /// The sender has left.
    Goodbye(Goodbye),
    /// Flooded once for a rank that has left, and once for one that has ended. Later departures are known only
    /// to the ranks that they concern, or the end of a job would cost n² messages.
    FirstDeparture(usize, Departure),
    /// Flooded: the machines of these ranks do not answer.
    Unreachable(Vec<usize>),
    /// A step of the agreement with this number.
    Agreement(u32, agreement::Step),
}

/// What a rank says when it leaves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Goodbye {
    /// Its last calls. `None` if it left so long ago that its process has forgotten them.
    pub record: Option<Record>,
    /// The agreement that gave it a new communicator in place of this one.
    pub successor: Option<(u32, Decision)>,
}

/// How a rank came to be gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Departure {
    Left(Goodbye),
    /// Its process has ended. Only a neighbour knows for sure that it did not say goodbye first.
    Ended {
        is_abrupt: bool,
    },
    /// Its machine does not answer, so it may still be running.
    Unreachable,
}

impl Departure {
    pub fn record(&self) -> Option<&Record> {
        match self {
            Self::Left(goodbye) => goodbye.record.as_ref(),
            Self::Ended { .. } | Self::Unreachable => None,
        }
    }

    /// The error of `rank`, which needs something more of `peer`, which has departed in this way.
    pub fn explain(&self, rank: usize, history: &History, peer: usize) -> Error {
        let record = self.record();
        if let Some(mismatch) = record.and_then(|record| history.compare(rank, peer, record)) {
            return mismatch;
        }
        let cause = match self {
            Self::Left(_) => {
                let last = record.map_or(String::new(), |it| format!("; {}", it.describe_last()));
                format!("it left while rank {rank} still needed it{last}")
            }
            Self::Ended { is_abrupt: true } => {
                "its process ended without a goodbye; it crashed, exited or was killed".to_owned()
            }
            Self::Ended { is_abrupt: false } => {
                format!("it left, or its process ended, while rank {rank} still needed it")
            }
            Self::Unreachable => "its machine does not answer".to_owned(),
        };
        Error::Lost { rank: peer, cause }
    }
}

/// What the state machine wants done, or has found out.
#[derive(Debug)]
pub(crate) enum Action {
    Send(usize, Message),
    /// From now on, report if this rank's process ends or its machine falls silent.
    Watch(usize),
    /// The communicator has ended. The messages that tell the neighbours come before this action.
    Failed(Error),
    Departed(usize, Departure),
    /// A departure has become known to all ranks. The calls that are waiting may need the departed rank.
    FirstDeparture,
    /// A peer has answered. It has begun so many collectives.
    Heard(usize, u64),
    /// A chain of waiting ranks has been followed to its end.
    Traced(Trace),
    /// Some rank has entered the agreement with this number.
    Begun(u32),
    Decided(u32, Result<Decision>),
}

pub(crate) struct Membership {
    rank: usize,
    size: usize,
    history: Arc<History>,
    /// The graph's neighbours, and the ranks that have been adopted in place of departed ones.
    neighbours: Vec<usize>,
    /// The ranks whose departure this rank learns of at first hand, and those that want to learn of its own.
    watched: BTreeSet<usize>,
    watchers: BTreeSet<usize>,
    /// How far away the nearest remaining rank is, downwards and upwards, while the ring is being repaired.
    ring_distances: Option<[usize; 2]>,
    departed: BTreeMap<usize, Departure>,
    /// The first rank known to have left and the first known to have ended, each with the number of
    /// collectives that this rank had begun by then.
    first_departures: [Option<(usize, u64)>; 2],
    failure: Option<Error>,
    /// Whether the others have found this rank unreachable. They go on without it.
    is_given_up: bool,
    agreements: agreement::Agreements,
    stalls: stall::Stalls,
    actions: VecDeque<Action>,
}

impl Membership {
    pub fn new(rank: usize, size: usize, history: Arc<History>, now: Duration) -> Self {
        let neighbours = graph::neighbours(rank, size);
        Self {
            rank,
            size,
            history,
            actions: neighbours.iter().copied().map(Action::Watch).collect(),
            watched: neighbours.iter().copied().collect(),
            watchers: neighbours.iter().copied().collect(),
            neighbours,
            ring_distances: None,
            departed: BTreeMap::new(),
            first_departures: [None; 2],
            failure: None,
            is_given_up: false,
            agreements: agreement::Agreements::default(),
            stalls: stall::Stalls::new(now),
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn has_departed(&self, peer: usize) -> bool {
        self.departed.contains_key(&peer)
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// The neighbours that have not departed.
    pub fn remaining_neighbours(&self) -> impl Iterator<Item = usize> {
        let neighbours = self.neighbours.iter().copied();
        neighbours.filter(|&peer| !self.has_departed(peer))
    }

    pub fn receive(&mut self, from: usize, message: Message, now: Duration) {
        if !self.is_peer(from) {
            return;
        }
        // A rank that has been cut off would report the ranks on this side as unreachable in turn. So nothing
        // that it says counts any more, and it is only told that it is out.
        let is_cut_off = self.departed.get(&from) == Some(&Departure::Unreachable);
        if is_cut_off || self.is_given_up {
            if !matches!(message, Message::Unreachable(_) | Message::Goodbye(_)) {
                let out = if is_cut_off { from } else { self.rank };
                self.send(from, Message::Unreachable(vec![out]));
            }
            return;
        }
        match message {
            Message::Status(status) => self.receive_status(from, status, now),
            Message::Inquiry(status) => self.receive_inquiry(from, &status, now),
            Message::Trace(trace) => self.receive_trace(from, trace, now),
            Message::Failure(error) => self.spread_failure(error, Some(from)),
            Message::Watching => _ = self.watchers.insert(from),
            Message::Goodbye(goodbye) => self.depart(from, Departure::Left(goodbye)),
            Message::FirstDeparture(rank, departure) => {
                self.receive_first_departure(from, rank, departure);
            }
            Message::Unreachable(ranks) => self.spread_unreachable(ranks, Some(from)),
            Message::Agreement(number, step) => self.receive_step(from, number, step),
        }
        self.advance();
    }

    /// The process of `peer` has ended.
    pub fn process_ended(&mut self, peer: usize) {
        let is_abrupt = graph::neighbours(self.rank, self.size).contains(&peer);
        self.depart(peer, Departure::Ended { is_abrupt });
        self.advance();
    }

    /// The machines of `peers` do not answer. `error` says so, and ends the communicator.
    pub fn machines_silent(&mut self, peers: Vec<usize>, error: Error) {
        self.spread_failure(error, None);
        self.spread_unreachable(peers, None);
        self.advance();
    }

    /// Ends the communicator on every rank, unless it has ended already.
    pub fn fail(&mut self, error: Error) {
        self.spread_failure(error, None);
        self.advance();
    }

    /// Says goodbye to the neighbours and to `others`. The machine takes no more input afterwards.
    pub fn leave(&mut self, others: impl IntoIterator<Item = usize>) -> Goodbye {
        // Peers may have left before this rank made its last calls.
        self.compare_with_departed();
        let goodbye = Goodbye {
            record: Some(self.history.record(RECORD_DEPTH)),
            successor: self.agreements.successor.clone(),
        };
        let mut peers = BTreeSet::from_iter(others);
        peers.extend(&self.watchers);
        for peer in peers {
            if !self.has_departed(peer) {
                self.send(peer, Message::Goodbye(goodbye.clone()));
            }
        }
        goodbye
    }

    fn is_peer(&self, rank: usize) -> bool {
        rank < self.size && rank != self.rank
    }

    fn send(&mut self, to: usize, message: Message) {
        self.actions.push_back(Action::Send(to, message));
    }

    /// Sends `message` to every remaining neighbour but the one that it came from.
    fn flood(&mut self, message: &Message, from: Option<usize>) {
        for &peer in &self.neighbours {
            if Some(peer) != from && !self.departed.contains_key(&peer) {
                self.actions.push_back(Action::Send(peer, message.clone()));
            }
        }
    }

    /// Makes sure that this rank learns of `peer`'s departure, and only after `peer`'s last message.
    pub fn watch(&mut self, peer: usize) {
        if !self.has_departed(peer) && self.watched.insert(peer) {
            self.actions.push_back(Action::Watch(peer));
            self.send(peer, Message::Watching);
        }
    }

    fn spread_failure(&mut self, error: Error, from: Option<usize>) {
        if self.failure.is_some() {
            return;
        }
        let error = error.into_fatal(self.rank);
        self.flood(&Message::Failure(error.clone()), from);
        self.failure = Some(error.clone());
        self.actions.push_back(Action::Failed(error));
        self.begin_repairs();
    }

    fn spread_unreachable(&mut self, mut ranks: Vec<usize>, from: Option<usize>) {
        if ranks.contains(&self.rank) {
            self.is_given_up = true;
            self.spread_failure(self.given_up(), from);
            for watcher in self.watchers.clone() {
                self.send(watcher, Message::Unreachable(vec![self.rank]));
            }
            return;
        }
        ranks.retain(|&rank| self.is_peer(rank) && !self.has_departed(rank));
        if ranks.is_empty() {
            return;
        }
        for &rank in &ranks {
            if self.watchers.contains(&rank) {
                // If the network heals before it has noticed anything, it must not wait for this rank.
                self.send(rank, Message::Unreachable(vec![rank]));
            }
            self.departed.insert(rank, Departure::Unreachable);
            self.actions
                .push_back(Action::Departed(rank, Departure::Unreachable));
        }
        self.flood(&Message::Unreachable(ranks), from);
    }

    /// The error of a rank that the others have found unreachable.
    fn given_up(&self) -> Error {
        Error::Lost {
            rank: self.rank,
            cause: "it was cut off, and the other ranks have given it up".into(),
        }
    }

    /// Notes what this rank has itself learnt of `peer`.
    fn depart(&mut self, peer: usize, departure: Departure) {
        // A rank that merely exits on an error passes the error to its neighbours first. Other ranks may see
        // it end before the error reaches them, so they must not report it.
        let is_certain = departure != Departure::Ended { is_abrupt: false };
        if self.note_departure(peer, departure) && is_certain {
            self.spread_first_departure(peer, None);
        }
    }

    fn receive_first_departure(&mut self, from: usize, rank: usize, departure: Departure) {
        if !self.is_peer(rank) || departure == Departure::Unreachable {
            return;
        }
        // A neighbour's own last messages may still be on their way, and its departure must follow them.
        if !self.watched.contains(&rank) || self.has_departed(rank) {
            self.note_departure(rank, departure);
            self.spread_first_departure(rank, Some(from));
        }
    }

    /// Returns whether this is news.
    fn note_departure(&mut self, peer: usize, departure: Departure) -> bool {
        let is_news = match self.departed.get(&peer) {
            None => true,
            Some(Departure::Ended { is_abrupt: false }) => {
                departure != Departure::Ended { is_abrupt: false }
            }
            Some(_) => false,
        };
        if !is_news {
            return false;
        }
        self.departed.insert(peer, departure.clone());
        if let Departure::Left(goodbye) = &departure {
            if let Some(record) = &goodbye.record {
                self.compare(peer, record);
            }
            if let Some((number, decision)) = goodbye.successor.clone() {
                self.receive_step(peer, number, agreement::Step::Conclude(Ok(decision)));
            }
        }
        self.actions.push_back(Action::Departed(peer, departure));
        true
    }

    fn spread_first_departure(&mut self, rank: usize, from: Option<usize>) {
        let Some(departure) = self.departed.get(&rank).cloned() else {
            return;
        };
        let has_ended = matches!(departure, Departure::Ended { .. });
        let first = &mut self.first_departures[usize::from(has_ended)];
        if first.is_some() || self.failure.is_some() {
            return;
        }
        *first = Some((rank, self.history.begun()));
        self.flood(&Message::FirstDeparture(rank, departure), from);
        self.actions.push_back(Action::FirstDeparture);
    }

    /// Fails if `peer`'s calls differ from ours.
    fn compare(&mut self, peer: usize, record: &Record) {
        let mut mismatch = self.history.compare(self.rank, peer, record);
        if mismatch.is_none() && record.latest.len() == RECORD_DEPTH {
            mismatch = self.history.compare_digests(self.rank, peer, record);
        }
        if let Some(mismatch) = mismatch {
            self.spread_failure(mismatch, None);
        }
    }

    fn compare_with_departed(&mut self) {
        let mut departed = self.departed.iter();
        let differs = |(&peer, departure): (_, &Departure)| {
            self.history.compare(self.rank, peer, departure.record()?)
        };
        if let Some(mismatch) = departed.find_map(differs) {
            self.spread_failure(mismatch, None);
        }
    }

    /// Takes every step that the last input has made possible.
    fn advance(&mut self) {
        self.repair_ring();
        self.advance_agreements();
    }

    fn begin_repairs(&mut self) {
        self.ring_distances.get_or_insert([0, 0]);
    }

    /// Makes the nearest remaining rank on each side a neighbour.
    fn repair_ring(&mut self) {
        let Some(mut distances) = self.ring_distances else {
            return;
        };
        let Self { rank, size, .. } = *self;
        for (side, distance) in distances.iter_mut().enumerate() {
            let rank_at = |distance| [rank + size - distance, rank + distance][side] % size;
            let before = *distance;
            while *distance < size && (*distance == 0 || self.has_departed(rank_at(*distance))) {
                *distance += 1;
            }
            if *distance != before && *distance < size {
                self.adopt(rank_at(*distance));
            }
        }
        self.ring_distances = Some(distances);
    }

    /// Makes `peer` a neighbour, and tells it everything that has been flooded so far.
    fn adopt(&mut self, peer: usize) {
        if self.neighbours.contains(&peer) {
            return;
        }
        self.neighbours.push(peer);
        self.watch(peer);
        let unreachable = self.departed.iter();
        let unreachable = unreachable.filter(|(_, it)| **it == Departure::Unreachable);
        let unreachable = Vec::from_iter(unreachable.map(|(&rank, _)| rank));
        let mut news = Vec::from_iter(self.failure.clone().map(Message::Failure));
        if !unreachable.is_empty() {
            news.push(Message::Unreachable(unreachable));
        }
        news.extend(self.agreements.news());
        for message in news {
            self.send(peer, message);
        }
    }
}
