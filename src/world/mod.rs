//! The ranks of one communicator: how they meet, who is where, and whether all is well.
//!
//! Ranks hand their cards to a [rendezvous], and then connect each to each. One [control] thread
//! serves those connections: it makes the wires that links are built on, notices a rank that is lost, and
//! spreads the first failure. No payload passes through it.

mod config;
mod control;
mod dial;
mod door;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod health;
mod history;
mod id;
mod launch;
mod message;
mod regroup;
mod rendezvous;
mod roster;
mod shared;
mod stall;
mod switchboard;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

pub use config::{Config, Family, InterfaceFilter, Token};
pub(crate) use health::Stall;
pub use id::{Meeting, UniqueId};
pub use launch::Launch;
pub use roster::Member;
use roster::Occupancy;
#[cfg(any(feature = "cli", feature = "cuda"))]
pub(crate) use roster::name_ranks;
#[cfg(feature = "cli")]
pub(crate) use {door::own_addresses, roster::pass_a_segment};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::os::{self, Alarm, Wire};
use crate::trace::{Span, Timeline};
use control::Control;
use door::{Door, Scope};
use handshake::Secret;
use id::Venue;
use message::{Channel, Message};
use rendezvous::Host;
use roster::Card;
use shared::{Request, Shared, Slot};

/// The most ranks in one communicator. Each keeps a connection to every other.
pub const MAX_RANKS: usize = 1024;

/// The lanes that executors may ask for. The numbers above them are for further sockets of the same lanes.
const LANES: u8 = 4;

/// How long a wait lasts before it is worth a warning.
const WARN_AFTER: Duration = Duration::from_secs(60);
/// How often a rank that is joining looks whether it has been cancelled.
pub(crate) const CANCEL_TICK: Duration = Duration::from_millis(50);

/// One rank's membership of a world.
pub(crate) struct World {
    shared: Arc<Shared>,
    config: Config,
    members: Vec<Member>,
    /// For each rank, how full its machine is, and the connections of a TCP wire to it.
    occupancy: Vec<Occupancy>,
    sockets: Vec<u8>,
    alarm: Arc<Alarm>,
    access: Access,
    /// Tells the process that joined from a child forked since, which must touch nothing.
    process: u64,
    thread: Mutex<Option<JoinHandle<()>>>,
    shrinks: AtomicU32,
    splits: AtomicU32,
    timeline: Option<Arc<Timeline>>,
    /// Whether a caller has been given the failure.
    reported: AtomicBool,
}

/// Who can reach a world's ranks. Worlds formed from it inherit this.
#[derive(Clone, Copy)]
struct Access {
    scope: Scope,
    secret: Secret,
}

impl World {
    /// Joins as `rank` of `size`, and returns when all have. Setting `cancel` makes every rank give up.
    pub(crate) fn join(
        meeting: impl Into<Meeting>,
        rank: usize,
        size: usize,
        config: &Config,
        cancel: &AtomicBool,
    ) -> Result<Self> {
        crate::log::from_env()?;
        check_rank(rank, size)?;
        let venue = Venue::of(&meeting.into())?;
        if size == 1 {
            if matches!(venue, Venue::Maker { .. }) {
                // The maker's thread is waiting for us, and other ranks may have been given another size.
                let met =
                    rendezvous::attend(&venue, (rank, size), Card::new(config)?, config, cancel)?;
                met.channel
                    .send_last(&message::encode(&Message::Meshed { leader: 0 }));
            }
            return Self::solo(config);
        }
        // Room for a control connection and a few wires to each peer, even if all ranks are our threads.
        os::raise_descriptor_limit((512 + 4 * size * size) as u64);
        let (scope, secret) = (venue.scope(), venue.secret(config)?);
        let meeting_door = if rank == 0 { venue.open(config)? } else { None };
        let (card, door) = Card::with_door(scope, config)?;
        let same_user_only = matches!(venue, Venue::Job { .. });
        let start = |door| Host::start(door, secret, same_user_only, card.timeout);
        let _host = meeting_door.map(start).transpose()?;

        let met = rendezvous::attend(&venue, (rank, size), card, config, cancel)?;
        let access = Access {
            scope,
            secret: secret.salted(&met.salt),
        };
        let interrupt = |_| cancel.load(Relaxed).then_some(Error::Aborted { rank });
        Self::form(
            rank,
            met.cards,
            door,
            access,
            config,
            Some(met.channel),
            interrupt,
        )
    }

    /// A world of one rank. It has no socket and no thread.
    pub(crate) fn solo(config: &Config) -> Result<Self> {
        crate::log::from_env()?;
        let cards = [Card::new(config)?];
        let access = Access {
            scope: Scope::Host,
            secret: Secret::random()?,
        };
        Self::new(Shared::new(0, &cards)?, &cards, &[0], access, config)
    }

    /// Connects ranks that hold each other's cards, and starts the control thread.
    fn form(
        rank: usize,
        cards: Vec<Card>,
        door: Door,
        access: Access,
        config: &Config,
        rendezvous: Option<Channel>,
        interrupt: impl Fn(bool) -> Option<Error>,
    ) -> Result<Self> {
        if cards.len() == 1 {
            return Self::solo(config);
        }
        let shared = Shared::new(rank, &cards)?;
        let mut control = Control::new(Arc::clone(&shared), cards.clone(), door, access.secret)?;
        let leaders = control.form(rendezvous, interrupt)?;
        let mut world = Self::new(shared, &cards, &leaders, access, config)?;
        let thread = std::thread::Builder::new()
            .name("ringfold".into())
            .spawn(|| control.run());
        world.thread = Mutex::new(Some(thread.map_err(Error::system("start a thread"))?));
        Ok(world)
    }

    fn new(
        shared: Arc<Shared>,
        cards: &[Card],
        leaders: &[usize],
        access: Access,
        config: &Config,
    ) -> Result<Self> {
        let (rank, members) = (shared.rank, roster::members(cards, leaders));
        roster::log_links(rank, cards, &members);
        let open_timeline = |directory| {
            // A rank on its own has no door whose identity could name the world.
            let name = if cards.len() > 1 {
                cards[0].identity
            } else {
                u64::from_le_bytes(handshake::random()?)
            };
            Timeline::create(directory, name, rank, cards.len(), cards[rank].host_name())
                .map(Arc::new)
        };
        Ok(Self {
            timeline: config.trace.as_deref().map(open_timeline).transpose()?,
            alarm: subscribe(&shared)?,
            shared,
            config: config.clone(),
            occupancy: roster::occupancy(cards),
            sockets: roster::sockets(rank, cards, &members),
            members,
            access,
            process: os::process_tag(),
            thread: Mutex::new(None),
            shrinks: AtomicU32::new(0),
            splits: AtomicU32::new(0),
            reported: AtomicBool::new(false),
        })
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.shared.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn members(&self) -> &[Member] {
        &self.members
    }

    /// That of this rank's machine.
    pub(crate) fn occupancy(&self) -> Occupancy {
        self.occupancy[self.rank()]
    }

    /// Whether any machine is crowded. All ranks get the same answer.
    pub(crate) fn any_crowded(&self) -> bool {
        self.occupancy.iter().any(|machine| machine.crowd() > 1)
    }

    /// Rings when a wire is ready, a peer leaves, or the world fails. It serves one waiting thread.
    pub(crate) fn alarm(&self) -> &Arc<Alarm> {
        &self.alarm
    }

    /// An alarm like [`World::alarm`], for another thread.
    pub(crate) fn new_alarm(&self) -> Result<Arc<Alarm>> {
        self.check_process()?;
        subscribe(&self.shared)
    }

    /// This end of the wire to `peer` on `lane`, once; `None` while it is being made. It never blocks.
    ///
    /// The first call by either end has the control threads make it. Both ends must give the same
    /// `segment_bytes`. If the peer left without making it, the world fails.
    pub(crate) fn wire(&self, peer: usize, lane: u8, segment_bytes: usize) -> Result<Option<Wire>> {
        self.check()?;
        let rank = self.rank();
        if peer == rank || peer >= self.size() {
            return Err(Error::Invalid(format!(
                "rank {rank} of {} has no wire to rank {peer}",
                self.size()
            )));
        }
        let has_left = self.has_left(peer); // Read first: a peer's wires are all in before it counts as gone.
        let lanes = || (0..self.sockets[peer]).map(|socket| lane + socket * LANES);
        let mut state = self.shared.lock();
        if lanes().any(|lane| matches!(state.wires.get(&(peer, lane)), None | Some(Slot::Asked))) {
            let new =
                Vec::from_iter(lanes().filter(|&lane| !state.wires.contains_key(&(peer, lane))));
            state
                .wires
                .extend(new.iter().map(|&lane| ((peer, lane), Slot::Asked)));
            drop(state);
            if has_left {
                return Err(self.fail(self.explain_absence(peer)));
            }
            new.iter().for_each(|&lane| {
                self.shared.request(Request::Wire {
                    peer,
                    lane,
                    bytes: segment_bytes as u64,
                })
            });
            return Ok(None);
        }
        let take = |lane| match state.wires.insert((peer, lane), Slot::Taken) {
            Some(Slot::Ready(wire)) => Some(wire),
            _ => None,
        };
        let wire = lanes().filter_map(take).reduce(Wire::join);
        drop(state);
        match wire {
            Some(Wire::Shared { segment, .. }) if segment.len() != segment_bytes => {
                let detail = format!(
                    "lane {lane} has {segment_bytes} bytes here and {} there",
                    segment.len()
                );
                Err(self.fail(Error::Disagreement { rank, peer, detail }))
            }
            Some(wire) => Ok(Some(wire)),
            None => Err(Error::Invalid(format!(
                "lane {lane} to rank {peer} was taken already"
            ))),
        }
    }

    /// Records the start of a collective, and returns its sequence number and a digest of the collectives
    /// before it. One thread at a time may call it.
    #[inline]
    pub(crate) fn begin(&self, call: Call) -> (u64, u32) {
        self.begin_signed(call.to_words())
    }

    /// The same, given the call's words.
    #[inline]
    pub(crate) fn begin_signed(&self, signature: [u64; 2]) -> (u64, u32) {
        self.shared.history.begin(signature)
    }

    /// Shows a job on the timeline, if one is kept, until the result is dropped.
    #[inline]
    pub(crate) fn trace(&self, job: &Job) -> Option<Box<Span>> {
        self.timeline.as_ref()?.begin(job)
    }

    /// The collective with this sequence number, if it is still remembered.
    pub(crate) fn recall(&self, sequence: u64) -> Option<Call> {
        self.shared.history.recall(sequence)
    }

    /// Whether `peer` has said goodbye. What it sent can still be read.
    #[inline]
    pub(crate) fn has_left(&self, peer: usize) -> bool {
        self.shared.left[peer].load(Acquire)
    }

    /// Whether this is a forked child's copy of the world. Such a copy can only be dropped.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        !os::is_this_process(self.process)
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_inherited() {
            Err(inherited())
        } else {
            Ok(())
        }
    }

    /// Says goodbye and ends the control thread, within half a second. Wires that were taken stay open.
    pub(crate) fn leave(&self) {
        if self.is_inherited() {
            return;
        }
        let rank = self.rank();
        if std::thread::panicking() {
            self.fail(Error::Lost {
                rank,
                cause: "it panicked".into(),
            });
        }
        let Some(thread) = self
            .thread
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        else {
            return;
        };
        self.shared.request(Request::Leave);
        let _ = thread.join();
        if let Some(mismatch @ Error::Mismatch { .. }) = self.shared.failure.get()
            && !self.reported.load(Relaxed)
        {
            warn(&format!(
                "rank {rank} leaves with an error that no call returned: {mismatch}"
            ));
        }
        // Nothing watches the peers any more, so no call may wait for them.
        let _ = self.shared.failure.set(Error::Invalid(format!(
            "rank {rank} has left the communicator"
        )));
        self.shared.publish_failure();
        self.shared.publish(|state| {
            state.wires.clear();
            state
                .peers
                .iter_mut()
                .for_each(|peer| peer.presence = shared::Presence::Lost);
        });
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.leave();
        // Only a forked child still has the handle, and no thread behind it.
        std::mem::forget(
            self.thread
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner)
                .take(),
        );
    }
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("World")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

fn subscribe(shared: &Shared) -> Result<Arc<Alarm>> {
    let alarm = Arc::new(Alarm::new().map_err(Error::system("create an alarm"))?);
    shared.lock().alarms.push(Arc::downgrade(&alarm));
    Ok(alarm)
}

fn inherited() -> Error {
    Error::Invalid("a communicator cannot be used in a process forked after it was made".into())
}

fn check_rank(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::Invalid(format!(
            "a world has from 1 to {MAX_RANKS} ranks, not {size}"
        )));
    }
    if rank >= size {
        return Err(Error::Invalid(format!(
            "there is no rank {rank} in a world of {size}; ranks count from 0"
        )));
    }
    Ok(())
}

/// Tells the user of trouble that no call can return, whether or not the program collects logs.
fn warn(message: &str) {
    tracing::warn!("{message}");
    let _ = std::io::stderr().write_all(format!("ringfold: {message}\n").as_bytes());
}
