//! What one rank knows of the others, and how it spreads news to them.
//!
//! A rank talks mostly to its [neighbours](graph). News that every rank needs is *flooded*: each rank passes
//! it to its neighbours the first time that it hears it. Once something has gone wrong, a rank also keeps
//! the nearest remaining rank on either side as a neighbour, so the graph stays connected whoever dies.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::message::{Action, Departure, Message};
use crate::bootstrap::graph;
use crate::control::history::{History, Record};
use crate::types::error::Error;

pub(super) struct View {
    pub rank: usize,
    pub size: usize,
    pub history: Arc<History>,
    /// The graph's neighbours, and the ranks that have been adopted in place of departed ones.
    pub neighbours: Vec<usize>,
    /// The ranks whose departure this rank learns of at first hand, and those that want to learn of its own.
    pub watched: BTreeSet<usize>,
    pub watchers: BTreeSet<usize>,
    /// How far away the nearest remaining rank is, downwards and upwards, while the ring is being repaired.
    ring_distances: Option<[usize; 2]>,
    pub departed: BTreeMap<usize, Departure>,
    /// The first rank known to have left and the first known to have ended, each with the number of
    /// collectives that this rank had begun by then.
    pub first_departures: [Option<(usize, u64)>; 2],
    pub failure: Option<Error>,
    /// Whether the others have found this rank unreachable. They go on without it.
    pub is_given_up: bool,
    pub actions: VecDeque<Action>,
}

impl View {
    pub fn new(rank: usize, size: usize, history: Arc<History>) -> Self {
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
        }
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

    pub fn is_peer(&self, rank: usize) -> bool {
        rank < self.size && rank != self.rank
    }

    pub fn send(&mut self, to: usize, message: Message) {
        self.actions.push_back(Action::Send(to, message));
    }

    /// Sends `message` to every remaining neighbour but the one that it came from.
    pub fn flood(&mut self, message: &Message, from: Option<usize>) {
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

    pub fn spread_failure(&mut self, error: Error, from: Option<usize>) {
        if self.failure.is_some() {
            return;
        }
        let error = error.into_fatal(self.rank);
        self.flood(&Message::Failure(error.clone()), from);
        self.failure = Some(error.clone());
        self.actions.push_back(Action::Failed(error));
        self.begin_repairs();
    }

    pub fn spread_unreachable(&mut self, mut ranks: Vec<usize>, from: Option<usize>) {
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
            self.tell_given_up(rank);
            self.departed.insert(rank, Departure::Unreachable);
            self.actions
                .push_back(Action::Departed(rank, Departure::Unreachable));
        }
        self.flood(&Message::Unreachable(ranks), from);
    }

    /// If the network heals before `peer` has noticed anything, it must not wait for this rank.
    pub fn tell_given_up(&mut self, peer: usize) {
        if self.watchers.contains(&peer) {
            self.send(peer, Message::Unreachable(vec![peer]));
        }
    }

    /// The error of a rank that the others have found unreachable.
    pub fn given_up(&self) -> Error {
        Error::Lost {
            rank: self.rank,
            cause: "it was cut off, and the other ranks have given it up".into(),
        }
    }

    pub fn spread_first_departure(&mut self, rank: usize, from: Option<usize>) {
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
    pub fn compare(&mut self, peer: usize, record: &Record) {
        if let Some(mismatch) = self.history.compare(self.rank, peer, record) {
            self.spread_failure(mismatch, None);
        }
    }

    pub fn compare_with_departed(&mut self) {
        let mut departed = self.departed.iter();
        let differs = |(&peer, departure): (_, &Departure)| {
            self.history.compare(self.rank, peer, departure.record()?)
        };
        if let Some(mismatch) = departed.find_map(differs) {
            self.spread_failure(mismatch, None);
        }
    }

    pub fn begin_repairs(&mut self) {
        self.ring_distances.get_or_insert([0, 0]);
    }

    /// Makes the nearest remaining rank on each side a neighbour. `news` is as for [`Self::adopt`].
    pub fn repair_ring(&mut self, news: impl Fn() -> Vec<Message>) {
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
                self.adopt(rank_at(*distance), news());
            }
        }
        self.ring_distances = Some(distances);
    }

    /// Makes `peer` a neighbour, and tells it everything that has been flooded so far. `agreement_news`
    /// is the agreements' part of that.
    pub fn adopt(&mut self, peer: usize, agreement_news: Vec<Message>) {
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
        news.extend(agreement_news);
        for message in news {
            self.send(peer, message);
        }
    }
}
