//! Growing: the members of a running job and its newcomers form a new communicator at a rendezvous.
//!
//! The members agree on who of them is still there, go to the rendezvous, and agree again on whether that
//! worked for all. If somebody died meanwhile, they all drop what they have formed and try again. Newcomers
//! return only when a member tells them that the attempt holds, so none is left with a communicator of its own.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::exchange::cancelled;
use super::join::Attempt;
use crate::bootstrap::address::RendezvousAddress;
use crate::bootstrap::config::Config;
use crate::bootstrap::id::Meeting;
use crate::bootstrap::message::to_bytes;
use crate::bootstrap::peer_info::{MAX_RANKS, check_rank};
use crate::bootstrap::rendezvous::{Growth, Joiner, NewcomerWatch, Role};
use crate::control::membership::{Decision, Vote};
use crate::control::shared::Topic;
use crate::control::world::World;
use crate::types::error::{Error, Result};

/// What a member votes after an attempt. The least vote holds.
const GIVE_UP: u64 = 0;
const TRY_AGAIN: u64 = 1;
const FORMED: u64 = 2;

/// How many attempts may fail for another reason than a death.
const MOST_FAULTS: usize = 8;

/// What a member tells the others, unless it simply keeps its rank and meets where the job began.
#[derive(Serialize, Deserialize)]
struct Note {
    rank: usize,
    address: Option<RendezvousAddress>,
}

/// One member's call of `grow`.
struct Growing<'a> {
    old: &'a World,
    /// This member's new rank, and the new size.
    rank: usize,
    size: usize,
    config: &'a Config,
    cancel: &'a AtomicBool,
    deadline: Instant,
}

/// The communicator of one attempt, and the old rank of each member by its new rank.
struct Grown {
    world: World,
    members: BTreeMap<usize, usize>,
}

impl World {
    /// A communicator of `size` ranks, in which this one is `rank`, and newcomers have the ranks that no member
    /// takes. All members that are still there call it, whether or not this communicator has failed.
    pub(crate) fn grow(
        &self,
        meeting: Option<&Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        self.check_present()?;
        check_rank(rank, size)?;
        let address = meeting.map(Meeting::address).transpose()?;
        let has_note = rank != self.rank() || address.is_some();
        let growing = Growing {
            old: self,
            rank,
            size,
            config,
            cancel,
            deadline: Instant::now() + config.checked_timeout()?,
        };
        growing.run(has_note.then(|| to_bytes(&Note { rank, address })))
    }

    /// Joins the running job that meets at `meeting` when its members next grow, at `rank` or at any.
    pub(crate) fn join_running(
        meeting: &Meeting,
        rank: Option<usize>,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        crate::log::from_env()?;
        rank.map_or(Ok(()), |rank| check_rank(rank, MAX_RANKS))?;
        let address = Arc::new(meeting.address()?);
        let interrupt = || cancelled(cancel, rank.unwrap_or(0));
        let mut joiner = Joiner::new(&address, config, &interrupt)?;
        joiner.reopen_rendezvous_if_needed();
        let role = Role::Newcomer { rank };
        let mut faults = 0;
        loop {
            let error = match Self::attempt(&mut joiner, role, &address, config, &interrupt)? {
                Attempt::Formed { world, sponsor } => {
                    match (*world).await_admission(sponsor, &interrupt) {
                        Ok(world) => return Ok(world),
                        Err(error) => error,
                    }
                }
                Attempt::RendezvousLost => continue,
                Attempt::Spoilt(error) => error,
            };
            interrupt().map_or(Ok(()), Err)?;
            faults += usize::from(!is_a_death(&error));
            if faults > MOST_FAULTS || joiner.is_overdue() {
                return Err(error);
            }
        }
    }

    /// How many newcomers wait at the job's rendezvous. The first call starts a thread that keeps count.
    pub(crate) fn count_newcomers(&self) -> Result<usize> {
        self.check()?;
        let watch = self.newcomer_watch.lock();
        let mut watch = watch.unwrap_or_else(PoisonError::into_inner);
        if let (None, Some(address)) = (&*watch, self.origin.clone()) {
            let started = NewcomerWatch::start(address, self.config().clone());
            *watch = Some(started.map_err(|error| self.refused(error))?);
        }
        Ok(watch.as_ref().map_or(0, NewcomerWatch::newcomers))
    }
}

/// Whether an attempt failed because some process went away or gave the attempt up.
fn is_a_death(error: &Error) -> bool {
    matches!(error, Error::Lost { .. } | Error::Aborted { .. })
}

impl Growing<'_> {
    fn run(&self, note: Option<Vec<u8>>) -> Result<World> {
        let old = self.old;
        let gave_up = || Error::Join("another member could not grow, and has given up".into());
        let mut outcome: Result<Grown> = Err(gave_up());
        let mut value = TRY_AGAIN;
        let mut faults = 0;
        loop {
            let number = old.next_agreement();
            let vote = Vote {
                call: format!("grow({})", self.size),
                exclude: Vec::new(),
                value,
                note: note.clone(),
            };
            let decision = old.agree(number, vote, self.cancel)?;
            match decision.value {
                TRY_AGAIN => drop(outcome),
                FORMED => {
                    old.with(|participant| participant.membership.set_successor(number, decision));
                    return outcome.map(Grown::admit_newcomers);
                }
                _ => return Err(outcome.err().unwrap_or_else(gave_up)),
            }

            outcome = self.attempt(number, &decision);
            cancelled(self.cancel, old.rank()).map_or(Ok(()), Err)?;
            value = match &outcome {
                Ok(_) => FORMED,
                Err(_) if Instant::now() >= self.deadline => GIVE_UP,
                Err(error) if is_a_death(error) => TRY_AGAIN,
                Err(Error::Join(_)) if faults < MOST_FAULTS => {
                    faults += 1;
                    TRY_AGAIN
                }
                Err(_) => GIVE_UP,
            };
        }
    }

    /// Tries to form the grown communicator with the members that the agreement with this number has listed.
    fn attempt(&self, number: u32, decision: &Decision) -> Result<Grown> {
        let Self { old, config, .. } = *self;
        let survivors = decision.survivors(old.size());
        let members = self.new_ranks(&survivors, decision)?;
        let named = (survivors.iter()).find_map(|&rank| decision.note_of::<Note>(rank)?.address);
        let address = named.map(Arc::new).or(old.origin.clone()).ok_or_else(|| {
            Error::Invalid(
                "this communicator was not joined at an id or an address, so newcomers cannot find it; name \
                 a meeting in `grow_or_cancel`"
                    .into(),
            )
        })?;

        let rank = old.rank();
        let cancel = || cancelled(self.cancel, rank);
        // Until all have come, only the old communicator can tell that a member never will.
        let interrupt = || {
            let state = old.shared.lock();
            let mut departed = state.departures.keys();
            let is_spoilt = departed.any(|peer| !decision.absent.contains(peer))
                || state.latest_agreement > Some(number);
            cancel().or(is_spoilt.then_some(Error::Aborted { rank }))
        };
        let mut joiner = Joiner::new(&address, config, &interrupt)?;
        joiner.set_deadline(self.deadline);
        let mut hosts = HashSet::new();
        let is_first_of_host = |&&rank: &&usize| hosts.insert(old.members()[rank].host);
        if survivors
            .iter()
            .filter(is_first_of_host)
            .any(|&it| it == rank)
        {
            joiner.reopen_rendezvous_if_needed();
        }
        let role = Role::Member {
            rank: self.rank,
            size: self.size,
            growth: Growth {
                communicator: old.name(),
                attempt: number,
                members: members.len(),
            },
        };
        match World::attempt(&mut joiner, role, &address, config, &cancel)? {
            Attempt::Formed { world, .. } => Ok(Grown {
                world: *world,
                members,
            }),
            Attempt::RendezvousLost => Err(Error::Aborted { rank }),
            Attempt::Spoilt(error) => Err(error),
        }
    }

    /// The old rank of each member by its new rank.
    fn new_ranks(
        &self,
        survivors: &[usize],
        decision: &Decision,
    ) -> Result<BTreeMap<usize, usize>> {
        let mut members = BTreeMap::new();
        for &old in survivors {
            let new = decision.note_of(old).map_or(old, |note: Note| note.rank);
            if let Some(other) = members.insert(new, old) {
                return Err(Error::Invalid(format!(
                    "ranks {other} and {old} both want to be rank {new} of the grown communicator"
                )));
            }
        }
        Ok(members)
    }
}

impl Grown {
    /// The lowest member tells the newcomers that they are in.
    fn admit_newcomers(self) -> World {
        let Self { world, members } = self;
        if members.keys().next() == Some(&world.rank()) {
            world.with(|participant| {
                for newcomer in (0..world.size()).filter(|rank| !members.contains_key(rank)) {
                    participant.post(newcomer, Topic::Admitted, Vec::new());
                }
            });
        }
        world
    }
}
