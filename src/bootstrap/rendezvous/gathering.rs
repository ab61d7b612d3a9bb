//! Who has come to a rendezvous for one communicator, and who may have the ranks that are left.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::clients::Newcomer;
use super::protocol::{Admission, Growth, WARN_AFTER};
use crate::bootstrap::config::LONGEST_WAIT;
use crate::bootstrap::graph;
use crate::bootstrap::peer_info::{Contact, check_rank, compare_settings, name_ranks};
use crate::types::error::{Error, Result};

/// The client's key and the contact of each rank.
type Ranks = BTreeMap<usize, (usize, Contact)>;

#[derive(Default)]
pub(super) struct Choice {
    pub chosen: Ranks,
    /// The keys of the newcomers whose settings differ from the members'.
    pub refused: Vec<(usize, Error)>,
}

/// The ranks that have come for one communicator so far.
pub(super) struct Gathering {
    /// The first rank to come, and the size that it gave.
    first: usize,
    pub size: usize,
    /// `None` if the ranks are founders.
    pub growth: Option<Growth>,
    pub ranks: Ranks,
    pub deadline: Instant,
    pub warn_at: Option<Instant>,
}

impl Gathering {
    /// A gathering for which rank `first` has come.
    pub fn new(first: usize, size: usize, growth: Option<Growth>) -> Self {
        let now = Instant::now();
        Self {
            first,
            size,
            growth,
            ranks: Ranks::new(),
            deadline: now + LONGEST_WAIT,
            warn_at: Some(now + WARN_AFTER),
        }
    }

    pub fn end_within(&mut self, timeout: Duration) {
        let deadline = Instant::now() + timeout.min(LONGEST_WAIT);
        self.deadline = self.deadline.min(deadline);
    }

    fn vacant(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|rank| !self.ranks.contains_key(rank))
    }

    pub fn missing(&self) -> String {
        format!("{} of {}", name_ranks(self.vacant()), self.size)
    }

    pub fn check(&self, rank: usize, size: usize, contact: &Contact) -> Result<()> {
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

    /// Newcomers for as many of the vacant ranks as possible, once all members have come.
    pub fn choose_newcomers<'c>(&self, newcomers: impl Iterator<Item = Newcomer<'c>>) -> Choice {
        let mut choice = Choice::default();
        if self.ranks.len() < self.growth.map_or(0, |growth| growth.members) {
            return choice;
        }
        // Only a running job takes a newcomer that wants no particular rank, and such newcomers choose last.
        let newcomers = newcomers.filter(|it| it.rank.is_some() || self.growth.is_some());
        let mut newcomers = Vec::from_iter(newcomers);
        newcomers.sort_by_key(|it| it.rank.is_none());
        let mut vacant = self.vacant();
        for Newcomer { key, rank, contact } in newcomers {
            let is_vacant = |rank: &usize| {
                *rank < self.size
                    && !self.ranks.contains_key(rank)
                    && !choice.chosen.contains_key(rank)
            };
            if let Some(rank) = rank.or_else(|| vacant.find(is_vacant)).filter(is_vacant) {
                match self.check_settings(rank, contact) {
                    Ok(()) => _ = choice.chosen.insert(rank, (key, contact.clone())),
                    Err(error) => choice.refused.push((key, error)),
                }
            }
        }
        choice
    }

    /// Fills the vacant ranks with `newcomers`. Yields each rank's key, and what it is to be told.
    pub fn admit(mut self, newcomers: Ranks) -> impl Iterator<Item = (usize, Admission)> {
        let sponsor = self.growth.and(self.ranks.keys().next().copied());
        self.ranks.extend(newcomers);
        let Self { size, ranks, .. } = self;
        (0..size).map(move |rank| {
            let contact_of = |peer: usize| (peer, ranks[&peer].1.clone());
            let neighbours = graph::neighbours(rank, size).into_iter().map(contact_of);
            let admission = Admission {
                rank,
                size,
                neighbours: neighbours.collect(),
                sponsor,
            };
            (ranks[&rank].0, admission)
        })
    }
}
