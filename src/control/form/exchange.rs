//! An all-gather over the control connections, for ranks that have no links yet.
//!
//! The values go up a [tree](graph), and the whole list comes down it. So a rank talks to O(log n) others.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bootstrap::graph;
use crate::bootstrap::message::to_bytes;
use crate::bootstrap::rendezvous::{CANCEL_TICK, WARN_AFTER};
use crate::control::shared::{State, Topic};
use crate::control::world::World;
use crate::log::warn;
use crate::types::error::{Error, Result};

/// How often a rank that waits for mail asks whether the sender is still there.
const INQUIRY_PERIOD: Duration = Duration::from_secs(1);

/// The error with which `rank` gives up, if `cancel` is set.
pub(super) fn cancelled(cancel: &AtomicBool, rank: usize) -> Option<Error> {
    cancel.load(Relaxed).then_some(Error::Aborted { rank })
}

/// What a subtree sends up: the list of ranks that its root was given, and its values by rank.
type Subtree<T> = (Vec<usize>, Vec<(usize, T)>);

pub(super) struct Exchange<'a> {
    pub world: &'a World,
    pub topic: Topic,
    /// The ranks that take part, which all must list alike. `None` stands for all ranks.
    pub ranks: Option<&'a [usize]>,
    /// Gives a reason to stop waiting. It is told whether this rank has sent its values up, because from then
    /// on another rank may have finished, and may have done anything since.
    pub interrupt: &'a dyn Fn(bool) -> Option<Error>,
}

impl Exchange<'_> {
    /// Every rank's value, in ascending order of rank. If one rank has an error, all get that.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        own: Result<T>,
    ) -> Result<Vec<(usize, T)>> {
        let world = self.world;
        let rank = world.rank();
        let everyone = || Vec::from_iter(0..world.size());
        let mut sorted = self.ranks.map_or_else(everyone, Vec::from);
        sorted.sort_unstable();
        let position = sorted.partition_point(|&other| other < rank);
        let parent = graph::parent(position).map(|position| sorted[position]);
        let children = graph::children(position, sorted.len()).map(|position| sorted[position]);
        let children = Vec::from_iter(children);
        world.with(|participant| {
            for &peer in children.iter().chain(&parent) {
                participant.membership.watch(peer);
            }
        });

        let list = match (parent, self.gather(own, &children)) {
            (None, gathered) => gathered.flatten().map(|(_, mut values)| {
                values.sort_unstable_by_key(|(rank, _)| *rank);
                to_bytes(&Ok::<_, Error>(values))
            }),
            (Some(parent), Ok(subtree)) => {
                self.post(&[parent], &to_bytes(&subtree));
                self.receive(parent, true).flatten()
            }
            (Some(parent), Err(interruption)) => {
                self.post(&[parent], &to_bytes(&Err::<(), _>(&interruption)));
                Err(interruption)
            }
        };
        match &list {
            Ok(list) => self.post(&children, list),
            Err(error) => self.post(&children, &to_bytes(&Err::<(), _>(error))),
        }
        let values: Vec<(usize, T)> = self.decode(parent.unwrap_or(rank), &list?)?;
        if !values.iter().map(|(rank, _)| rank).eq(&sorted) {
            return Err(self.malformed(parent.unwrap_or(rank)));
        }
        Ok(values)
    }

    /// The values of this rank's subtree. It reads every child's mail even after an error, so that none is left
    /// over for the next exchange. The outer error is an interruption.
    fn gather<T: DeserializeOwned>(
        &self,
        own: Result<T>,
        children: &[usize],
    ) -> Result<Result<Subtree<T>>> {
        let rank = self.world.rank();
        let list = self.ranks.unwrap_or_default();
        let mut values = own.map(|own| vec![(rank, own)]);
        for &peer in children {
            let mail = self.receive(peer, false)?;
            let theirs = mail.and_then(|mail| self.decode::<Subtree<T>>(peer, &mail));
            values = values.and_then(|mut values| {
                let (their_list, theirs) = theirs?;
                if their_list != list {
                    let detail =
                        format!("one forms a group of {list:?} and the other of {their_list:?}");
                    return Err(Error::Disagreement { rank, peer, detail });
                }
                values.extend(theirs);
                Ok(values)
            });
        }
        Ok(values.map(|values| (list.to_vec(), values)))
    }

    fn decode<T: DeserializeOwned>(&self, peer: usize, mail: &[u8]) -> Result<T> {
        postcard::from_bytes::<Result<T>>(mail).unwrap_or_else(|_| Err(self.malformed(peer)))
    }

    fn malformed(&self, peer: usize) -> Error {
        let rank = self.world.rank();
        let detail = "they form different groups".to_owned();
        Error::Disagreement { rank, peer, detail }
    }

    fn post(&self, peers: &[usize], body: &[u8]) {
        if !peers.is_empty() {
            self.world.with(|participant| {
                for &peer in peers {
                    participant.post(peer, self.topic, body.to_vec());
                }
            });
        }
    }

    /// The next mail from `peer`, or the error of its departure. The outer error is an interruption.
    pub fn receive(&self, peer: usize, has_sent: bool) -> Result<Result<Vec<u8>>> {
        let mail = self.wait_for(peer, has_sent, |state| state.take_mail(peer, self.topic))?;
        Ok(mail.ok_or_else(|| self.why_gone(peer)))
    }

    pub fn why_gone(&self, peer: usize) -> Error {
        let absence = self.world.explain_absence(peer);
        self.world.check().err().unwrap_or(absence)
    }

    /// Waits until `look` finds what `peer` is to bring. Gives `None` if the peer departs first.
    pub fn wait_for<T>(
        &self,
        peer: usize,
        has_sent: bool,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let shared = &self.world.shared;
        let started = Instant::now();
        let mut inquire_at = started + INQUIRY_PERIOD;
        let mut warn_at = Some(started + WARN_AFTER);
        loop {
            let found = shared.watch(CANCEL_TICK, |state| match look(state) {
                None if !state.departures.contains_key(&peer) => None,
                found => Some(found),
            });
            if let Some(found) = found {
                return Ok(found);
            }
            if let Some(error) = (self.interrupt)(has_sent) {
                return Err(error);
            }
            if inquire_at <= Instant::now() {
                // A peer that gave up before it was admitted says so only in reply to a message.
                self.world.with(|participant| participant.inquire(peer));
                inquire_at = Instant::now() + INQUIRY_PERIOD;
            }
            let detail = "it is alive, but has not joined in forming the new communicator";
            // A rank that waits for its parent lets the ranks that wait for a child name the right one first.
            let timeouts = shared.timeouts();
            let limit = timeouts.timeout + timeouts.lapse() * (1 + u32::from(has_sent));
            if shared.awake_for(started) > limit {
                let detail = detail.to_owned();
                return Err(Error::Timeout { rank: peer, detail });
            }
            if !has_sent && warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                let rank = self.world.rank();
                warn(&format!(
                    "after a minute, rank {rank} is still waiting for rank {peer}: {detail}"
                ));
            }
        }
    }
}
