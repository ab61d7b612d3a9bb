//! Forming a new world from some ranks of an old one, whose control connections stand in for a rendezvous.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::shared::{Request, State};
use super::{CANCEL_TICK, Config, World, check_rank};
use crate::bootstrap::listener::Listeners;
use crate::bootstrap::message::{Topic, to_bytes};
use crate::bootstrap::peer_info::{self, PeerInfo};
use crate::types::error::{Error, Result};

/// What a rank says when it enters a subset: its peer info and the members that it expects, or why it cannot.
pub(crate) type Application = Result<(PeerInfo, Vec<usize>)>;

/// What a rank says when it enters a round of shrinking.
#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    /// `None` if it cannot take part.
    peer_info: Option<PeerInfo>,
    exclude: Vec<usize>,
}

/// How a round of shrinking ended.
#[derive(Clone, Serialize, Deserialize)]
enum Outcome {
    Formed,
    /// A member died meanwhile.
    Again,
    Failed(Error),
}

impl World {
    /// A nonce, from 1, for the subsets of a split that every rank takes part in.
    pub(crate) fn count_split(&self) -> u64 {
        u64::from(self.splits.fetch_add(1, Relaxed)) + 1
    }

    /// An independent world in which `ranks[i]` is rank `i`. The listed ranks call it, with the same list
    /// and the same `nonce`; subsets that are formed at the same time need different nonces.
    pub(crate) fn subset(
        &self,
        ranks: &[usize],
        nonce: u64,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        self.check()?;
        self.check_members(ranks)?;
        let rank = self.rank();
        if let Some(twice) = (1..ranks.len()).find(|&at| ranks[..at].contains(&ranks[at])) {
            return Err(Error::Invalid(format!(
                "rank {} is listed twice",
                ranks[twice]
            )));
        }
        match ranks {
            _ if !ranks.contains(&rank) => {
                return Err(Error::Invalid(format!("rank {rank} is not listed")));
            }
            [_] => return Self::solo(config),
            _ => {}
        }

        let topic = Topic::Subset(nonce);
        let opened = PeerInfo::with_listeners(self.access.scope, config);
        let ours = opened
            .as_ref()
            .map(|(peer_info, _)| (peer_info.clone(), ranks.to_vec()))
            .map_err(Clone::clone);
        self.post(ranks, topic, &ours);
        let cancelled = || cancel.load(Relaxed).then_some(Error::Aborted { rank });
        let mut letters = Vec::new();
        for &peer in ranks {
            let letter = self.collect(peer, topic, || cancelled().or(self.check().err()));
            letters.push(letter.inspect_err(|error| {
                opened.iter().for_each(|(peer_info, _)| {
                    self.post(ranks, Topic::GaveUp(peer_info.identity), error)
                });
            })?);
        }
        let peer_info_of = |(&peer, letter): (&usize, Option<Application>)| {
            let (peer_info, theirs) = letter.ok_or_else(|| self.why_gone(peer))??;
            let detail = format!("one forms a group of {ranks:?} and the other of {theirs:?}");
            if theirs == ranks {
                Ok(peer_info)
            } else {
                Err(Error::Disagreement { rank, peer, detail })
            }
        };
        let peer_infos = ranks
            .iter()
            .zip(letters)
            .map(peer_info_of)
            .collect::<Result<Vec<_>>>()?;
        self.form_among(ranks, peer_infos, opened?.1, config, cancelled)
    }

    /// A world of the ranks that are neither gone nor excluded by any caller, with their ranks in this one.
    /// They all call it, whether or not this world has failed, and all get the same list.
    ///
    /// Each round they agree on a list, connect, and agree on whether that worked. A death spoils one
    /// round at most, so the rounds end.
    pub(crate) fn shrink(
        &self,
        exclude: &[usize],
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<(Self, Vec<usize>)> {
        self.check_process()?;
        self.check_members(exclude)?;
        let cancelled = || {
            cancel
                .load(Relaxed)
                .then_some(Error::Aborted { rank: self.rank() })
        };
        let nth = self.shrinks.fetch_add(1, Relaxed);
        for round in 0..self.size() as u32 {
            let topic = |step| Topic::Shrink { nth, round, step };
            let (survivors, listeners) =
                self.choose_survivors(exclude, topic(0), topic(1), config, cancelled)?;
            let (ranks, peer_infos): (Vec<_>, Vec<_>) = survivors.into_iter().unzip();
            let formed = self.form_among(&ranks, peer_infos, listeners, config, cancelled);
            cancelled().map_or(Ok(()), Err)?;

            self.post(&ranks, topic(2), &formed.as_ref().err());
            let reports = ranks
                .iter()
                .map(|&peer| self.collect::<Option<Error>>(peer, topic(2), cancelled));
            let reports: Option<Vec<_>> =
                reports.collect::<Result<Vec<_>>>()?.into_iter().collect();
            let outcome = match reports.map(|errors| errors.into_iter().flatten().next()) {
                Some(None) => Outcome::Formed,
                Some(Some(error))
                    if ranks.iter().all(|&peer| !self.shared.lock().is_gone(peer)) =>
                {
                    Outcome::Failed(error)
                }
                _ => Outcome::Again,
            };
            match self.agree(&ranks, topic(3), outcome, cancelled)? {
                Outcome::Formed => return Ok((formed?, ranks)),
                Outcome::Failed(error) => return Err(error),
                Outcome::Again => {}
            }
        }
        Err(Error::Join(
            "ranks kept dying while the communicator was shrinking".into(),
        ))
    }

    /// Trades offers with everyone, and agrees on the survivors' peer infos.
    fn choose_survivors(
        &self,
        exclude: &[usize],
        offers: Topic,
        lists: Topic,
        config: &Config,
        cancelled: impl Fn() -> Option<Error>,
    ) -> Result<(BTreeMap<usize, PeerInfo>, Listeners)> {
        let (rank, everyone) = (self.rank(), Vec::from_iter(0..self.size()));
        let left_out = || {
            Error::Invalid(format!(
                "rank {rank} is excluded from the shrunken communicator"
            ))
        };
        let opened = match self.check() {
            _ if exclude.contains(&rank) => Err(left_out()),
            // The others have given this rank up. It must not carry on as a world of its own.
            Err(error @ Error::Lost { rank: lost, .. }) if lost == rank => Err(error),
            _ => PeerInfo::with_listeners(self.access.scope, config),
        };
        let peer_info = opened.as_ref().ok().map(|(peer_info, _)| peer_info.clone());
        self.post(
            &everyone,
            offers,
            &Offer {
                peer_info,
                exclude: exclude.to_vec(),
            },
        );
        let (_, listeners) = opened?;

        let mut heard = BTreeMap::new();
        let roll = self.await_mail(&cancelled, |state| {
            heard.extend(
                everyone
                    .iter()
                    .filter_map(|&peer| Some((peer, take(state, peer, offers)?))),
            );
            call_roll(
                &heard,
                everyone
                    .iter()
                    .map(|&peer| peer != rank && state.is_gone(peer)),
            )
        });
        let roll = roll.and_then(|roll| {
            if roll.contains_key(&rank) {
                Ok(roll)
            } else {
                Err(left_out())
            }
        });
        // Others may be waiting for our turn to speak.
        let roll = roll.inspect_err(|_| self.post(&everyone, lists, &None::<()>))?;
        let survivors = self.agree(
            &Vec::from_iter(roll.keys().copied()),
            lists,
            roll,
            cancelled,
        )?;
        if survivors.contains_key(&rank) {
            Ok((survivors, listeners))
        } else {
            Err(left_out())
        }
    }

    /// Consensus among `ranks` that outlives the death of any of them (hierarchical consensus).
    ///
    /// They speak in turn, each repeating the last value spoken before it, or its own if none was. The
    /// lowest rank that stays alive is heard by all who follow, so they all repeat its value.
    fn agree<T: Serialize + DeserializeOwned>(
        &self,
        ranks: &[usize],
        topic: Topic,
        mut value: T,
        cancelled: impl Fn() -> Option<Error>,
    ) -> Result<T> {
        for &peer in ranks.iter().filter(|&&peer| peer < self.rank()) {
            value = self
                .collect::<Option<T>>(peer, topic, &cancelled)?
                .flatten()
                .unwrap_or(value);
        }
        self.post(
            &Vec::from_iter(self.rank() + 1..self.size()),
            topic,
            &Some(&value),
        );
        Ok(value)
    }

    /// Connects `ranks`, which include this one and hold `peer_infos`.
    fn form_among(
        &self,
        ranks: &[usize],
        peer_infos: Vec<PeerInfo>,
        listeners: Listeners,
        config: &Config,
        cancelled: impl Fn() -> Option<Error>,
    ) -> Result<Self> {
        peer_info::compare_settings(&peer_infos)?;
        let rank = ranks
            .iter()
            .take_while(|&&peer| peer != self.rank())
            .count();
        let farewells: Vec<_> = peer_infos
            .iter()
            .map(|peer_info| Topic::GaveUp(peer_info.identity))
            .collect();
        // Until a peer has connected, only this world can tell us that it never will.
        let dropout = |(&peer, &farewell): (&usize, &Topic)| {
            let mut state = self.shared.lock();
            let (reason, is_gone) = (take(&mut state, peer, farewell), state.is_gone(peer));
            drop(state);
            reason.or_else(|| is_gone.then(|| self.why_gone(peer)))
        };
        let interrupt = |is_meshed: bool| {
            cancelled().or_else(|| {
                if is_meshed {
                    None
                } else {
                    ranks.iter().zip(&farewells).find_map(dropout)
                }
            })
        };
        Self::form(
            rank,
            peer_infos,
            listeners,
            self.access,
            config,
            None,
            interrupt,
        )
        .inspect_err(|error| self.post(ranks, farewells[rank], error))
    }

    fn check_members(&self, ranks: &[usize]) -> Result<()> {
        ranks
            .iter()
            .try_for_each(|&rank| check_rank(rank, self.size()))
    }

    fn why_gone(&self, peer: usize) -> Error {
        self.check()
            .err()
            .unwrap_or_else(|| self.explain_absence(peer))
    }

    /// Sends a letter to each rank in `to`, which may include this one.
    fn post(&self, to: &[usize], topic: Topic, letter: &impl Serialize) {
        let body = to_bytes(letter);
        if to.contains(&self.rank()) {
            self.shared
                .lock()
                .mail
                .entry((self.rank(), topic))
                .or_default()
                .push_back(body.clone());
        }
        self.shared.request(Request::Post {
            to: to.to_vec(),
            topic,
            body,
        });
    }

    /// Waits for a letter from `peer`; `None` if it is gone without having sent one.
    fn collect<T: DeserializeOwned>(
        &self,
        peer: usize,
        topic: Topic,
        interrupt: impl Fn() -> Option<Error>,
    ) -> Result<Option<T>> {
        self.await_mail(interrupt, |state| match take(state, peer, topic) {
            None if !state.is_gone(peer) => Err(peer),
            letter => Ok(letter),
        })
    }

    /// Waits until `look` gives an answer in place of the rank that it is still waiting for.
    fn await_mail<T>(
        &self,
        interrupt: impl Fn() -> Option<Error>,
        mut look: impl FnMut(&mut State) -> Result<T, usize>,
    ) -> Result<T> {
        // A silent rank is given up within this time, and is then no longer waited for.
        let timeouts = self.shared.timeouts;
        let (started, limit) = (
            Instant::now(),
            timeouts.timeout.max(timeouts.silence) + timeouts.lapse(),
        );
        let mut rank = 0;
        loop {
            if let Some(found) = self.shared.watch(CANCEL_TICK, |state| {
                look(state).map_err(|it| rank = it).ok()
            }) {
                return Ok(found);
            }
            if let Some(error) = interrupt() {
                return Err(error);
            }
            if started.max(self.shared.lock().awake_since).elapsed() > limit {
                let detail =
                    "it is alive, but has not joined in forming the new communicator".to_owned();
                return Err(Error::Timeout { rank, detail });
            }
        }
    }
}

/// Takes the next letter from `peer` on `topic`.
fn take<T: DeserializeOwned>(state: &mut State, peer: usize, topic: Topic) -> Option<T> {
    let mut letters = state.mail.remove(&(peer, topic))?;
    let body = letters.pop_front()?;
    if !letters.is_empty() {
        state.mail.insert((peer, topic), letters);
    }
    postcard::from_bytes(&body).ok()
}

/// The peer infos of the ranks that offered one and are neither gone nor excluded; or a rank yet to answer.
fn call_roll(
    offers: &BTreeMap<usize, Offer>,
    gone: impl Iterator<Item = bool>,
) -> Result<BTreeMap<usize, PeerInfo>, usize> {
    let is_excluded = |rank: &usize| offers.values().any(|offer| offer.exclude.contains(rank));
    let mut roll = BTreeMap::new();
    for (rank, _) in gone
        .enumerate()
        .filter(|(rank, is_gone)| !is_gone && !is_excluded(rank))
    {
        roll.extend(
            offers
                .get(&rank)
                .ok_or(rank)?
                .peer_info
                .clone()
                .map(|peer_info| (rank, peer_info)),
        );
    }
    Ok(roll)
}
