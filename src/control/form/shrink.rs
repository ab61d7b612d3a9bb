//! Agreeing on the survivors, and a new communicator of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use serde::de::DeserializeOwned;

use super::exchange::cancelled;
use super::subset::checked_roster;
use crate::bootstrap::config::Config;
use crate::bootstrap::message::to_bytes;
use crate::bootstrap::peer_info::check_rank;
use crate::bootstrap::rendezvous::{CANCEL_TICK, WARN_AFTER};
use crate::control::membership::{Decision, Vote, left_out};
use crate::control::thread::Mailbox;
use crate::control::world::World;
use crate::log::warn;
use crate::types::error::{Error, Result};

impl Decision {
    /// The ranks that are in, in ascending order.
    pub(super) fn survivors(&self, size: usize) -> Vec<usize> {
        Vec::from_iter((0..size).filter(|rank| !self.absent.contains(rank)))
    }

    pub(super) fn note_of<T: DeserializeOwned>(&self, rank: usize) -> Option<T> {
        postcard::from_bytes(self.notes.get(&rank)?).ok()
    }
}

impl World {
    /// A communicator of the ranks that are neither gone nor excluded by any caller, with their ranks in this
    /// one. They all call it, whether or not this communicator has failed, and all get the same list.
    pub(crate) fn shrink(
        &self,
        exclude: &[usize],
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<(Self, Vec<usize>)> {
        self.check_present()?;
        for &rank in exclude {
            check_rank(rank, self.size())?;
        }
        let rank = self.rank();
        let number = self.next_agreement();
        // Every rank can work out the others' new mailboxes, so the decision need not list them.
        let mailbox_of = |rank: usize| next_mailbox(self.roster[&rank].mailbox, number);
        let reserve = || Mailbox::reserve(mailbox_of(rank), self.scope(), config);
        let mailbox = (self.size() > 1).then(reserve).transpose();

        let mut vote = Vote {
            call: "shrink".into(),
            exclude: exclude.to_vec(),
            ..Vote::default()
        };
        match &mailbox {
            Ok(Some(mailbox)) => {
                vote.note = self.changed_info(mailbox, config).map(|it| to_bytes(&it));
            }
            Ok(None) => {}
            Err(_) => vote.exclude.push(rank),
        }
        let decision = self.agree(number, vote, cancel);
        let mailbox = mailbox?;
        let decision = decision?;

        let survivors = decision.survivors(self.size());
        let origin = self.origin.clone();
        let world = if survivors.len() == 1 {
            Self::alone(origin, config)?
        } else {
            let contact = |old| self.new_contact(old, mailbox_of(old), decision.note_of(old));
            let roster = checked_roster(survivors.iter().copied().map(contact))?;
            let new_rank = survivors.partition_point(|&other| other < rank);
            Self::new(new_rank, roster, mailbox, origin, config)?
        };
        self.with(|participant| participant.membership.set_successor(number, decision));
        Ok((world, survivors))
    }

    /// The least of the values that the surviving ranks give. They all call it, and all get the same answer.
    pub(crate) fn agree_on_least(&self, value: u64, cancel: &AtomicBool) -> Result<u64> {
        self.check_present()?;
        let vote = Vote {
            call: "agree_on_step".into(),
            value,
            ..Vote::default()
        };
        Ok(self.agree(self.next_agreement(), vote, cancel)?.value)
    }

    pub(super) fn next_agreement(&self) -> u32 {
        self.agreements.fetch_add(1, Relaxed)
    }

    /// Enters an agreement, and waits for its decision. That is an error unless this rank is in.
    pub(super) fn agree(&self, number: u32, vote: Vote, cancel: &AtomicBool) -> Result<Decision> {
        let rank = self.rank();
        let decision = match self.mailbox {
            Some(_) => self.await_decision(number, vote, cancel)?,
            None => Decision {
                absent: vote.exclude.into_iter().collect(),
                value: vote.value,
                notes: vote.note.into_iter().map(|note| (rank, note)).collect(),
            },
        };
        if decision.absent.contains(&rank) {
            return Err(left_out(rank));
        }
        Ok(decision)
    }

    fn await_decision(&self, number: u32, vote: Vote, cancel: &AtomicBool) -> Result<Decision> {
        let rank = self.rank();
        let detail = format!("it is alive, but has not called {}", vote.call);
        self.with(|participant| participant.membership.vote(number, vote));
        let started = Instant::now();
        let mut warn_at = Some(started + WARN_AFTER);
        loop {
            let decided = self.shared.watch(CANCEL_TICK, |state| {
                let decided = state.decided.as_ref();
                decided.filter(|(of, _)| *of >= number).cloned()
            });
            match decided {
                Some((of, outcome)) if of == number => return outcome,
                Some(_) => return Err(left_out(rank)),
                None => cancelled(cancel, rank).map_or(Ok(()), Err)?,
            }
            let child = self.with(|participant| participant.membership.awaited_child(number));
            let child = child.ok_or_else(|| self.has_left_error())?;
            if let Some(child) = child
                && warn_at.take_if(|at| *at <= Instant::now()).is_some()
            {
                warn(&format!(
                    "after a minute, rank {rank} is still waiting for rank {child}: {detail}"
                ));
            }
            // A near child has no children, and is itself the one that is late. So it is named first.
            let lapses = match child {
                Some(child) if child < rank + 4 => 1,
                Some(_) => 2,
                None => 3,
            };
            let timeouts = self.shared.timeouts();
            let limit = timeouts.timeout.max(timeouts.silence) + lapses * timeouts.lapse();
            if self.shared.awake_for(started) > limit {
                self.with(|participant| {
                    let membership = &mut participant.membership;
                    let rank = child.or(membership.leader(number)).unwrap_or(rank);
                    let detail = detail.clone();
                    membership.abandon(number, Error::Timeout { rank, detail });
                });
            }
        }
    }
}

/// A rank's mailbox in the communicator that an agreement forms. It is as hard to guess as the old one.
fn next_mailbox(old: u64, agreement: u32) -> u64 {
    let mixed = (old ^ u64::from(agreement).rotate_left(32)).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb)
}
