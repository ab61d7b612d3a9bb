//! The ranks of one communicator: how they meet, who is where, and whether all is well.
//!
//! Ranks hand their peer infos to a [rendezvous], and then connect each to each. One [control] thread
//! serves those connections: it makes the wires that links are built on, notices a rank that is lost, and
//! spreads the first failure. No payload passes through it.

#[cfg(fuzzing)]
pub mod fuzzing;
mod health;
pub(crate) mod history;
pub(crate) mod mismatch;
mod regroup;
mod shared;
pub(crate) mod stall;
#[cfg(test)]
mod tests;
mod thread;

use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

pub use crate::bootstrap::config::Config;
pub use crate::bootstrap::id::{Meeting, UniqueId};
pub use crate::bootstrap::launch::Launch;
pub(crate) use crate::bootstrap::listener::own_addresses;
pub use crate::bootstrap::peer_info::Member;
use crate::bootstrap::peer_info::Occupancy;
#[cfg(any(feature = "cli", feature = "cuda"))]
pub(crate) use crate::bootstrap::peer_info::name_ranks;
pub(crate) use crate::bootstrap::peer_info::pass_a_segment;
pub(crate) use health::Stall;

use crate::bootstrap::id::RendezvousAddress;
use crate::bootstrap::listener::{Listeners, Scope};
use crate::bootstrap::message::{ControlStream, Message};
use crate::bootstrap::peer_info::PeerInfo;
use crate::bootstrap::rendezvous::{self, RendezvousServer};
use crate::bootstrap::secret::{Secret, random};
use crate::bootstrap::{message, peer_info};
use crate::os::{self, Waker};
use crate::plan::job::Job;
use crate::timeline::{Span, Timeline};
use crate::transport::{Connection, Protection};
use crate::types::call::Call;
use crate::types::error::{Error, Result};
use shared::{ConnectionState, Request, Shared};
use thread::Control;

/// The most ranks in one communicator. Each keeps a connection to every other.
pub const MAX_RANKS: usize = 1024;

/// The channels that executors may ask for. The numbers above them are for further sockets of the same channels.
const CHANNELS: u8 = 4;

/// How long a wait lasts before it is worth a warning.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(60);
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
    waker: Arc<Waker>,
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
        let rendezvous_address = RendezvousAddress::of(&meeting.into())?;
        if size == 1 {
            if matches!(rendezvous_address, RendezvousAddress::Maker { .. }) {
                // The maker's thread is waiting for us, and other ranks may have been given another size.
                let met = rendezvous::attend(
                    &rendezvous_address,
                    (rank, size),
                    PeerInfo::new(config)?,
                    config,
                    cancel,
                )?;
                met.channel
                    .send_last(&message::encode(&Message::Meshed { leader: 0 }));
            }
            return Self::solo(config);
        }
        // Room for a control connection and a few wires to each peer, even if all ranks are our threads.
        os::raise_descriptor_limit((512 + 4 * size * size) as u64);
        let (scope, secret) = (
            rendezvous_address.scope(),
            rendezvous_address.secret(config)?,
        );
        let meeting_listeners = if rank == 0 {
            rendezvous_address.open(config)?
        } else {
            None
        };
        let (peer_info, listeners) = PeerInfo::with_listeners(scope, config)?;
        let start = |listeners| RendezvousServer::start(listeners, secret, peer_info.timeout);
        let _host = meeting_listeners.map(start).transpose()?;

        let met = rendezvous::attend(&rendezvous_address, (rank, size), peer_info, config, cancel)?;
        let access = Access {
            scope,
            secret: secret.salted(&met.salt),
        };
        let interrupt = |_| cancel.load(Relaxed).then_some(Error::Aborted { rank });
        Self::form(
            rank,
            met.peer_infos,
            listeners,
            access,
            config,
            Some(met.channel),
            interrupt,
        )
    }

    /// A world of one rank. It has no socket and no thread.
    pub(crate) fn solo(config: &Config) -> Result<Self> {
        crate::log::from_env()?;
        let peer_infos = [PeerInfo::new(config)?];
        let access = Access {
            scope: Scope::Host,
            secret: Secret::random()?,
        };
        Self::new(
            Shared::new(0, &peer_infos)?,
            &peer_infos,
            &[0],
            access,
            config,
        )
    }

    /// Connects ranks that hold each other's peer infos, and starts the control thread.
    fn form(
        rank: usize,
        peer_infos: Vec<PeerInfo>,
        listeners: Listeners,
        access: Access,
        config: &Config,
        rendezvous: Option<ControlStream>,
        interrupt: impl Fn(bool) -> Option<Error>,
    ) -> Result<Self> {
        if peer_infos.len() == 1 {
            return Self::solo(config);
        }
        let shared = Shared::new(rank, &peer_infos)?;
        let mut control = Control::new(
            Arc::clone(&shared),
            peer_infos.clone(),
            listeners,
            access.secret,
            config.encryption,
        )?;
        let leaders = control.form(rendezvous, interrupt)?;
        let mut world = Self::new(shared, &peer_infos, &leaders, access, config)?;
        let thread = std::thread::Builder::new()
            .name("ringfold".into())
            .spawn(|| control.run());
        world.thread = Mutex::new(Some(thread.map_err(Error::system("start a thread"))?));
        Ok(world)
    }

    fn new(
        shared: Arc<Shared>,
        peer_infos: &[PeerInfo],
        leaders: &[usize],
        access: Access,
        config: &Config,
    ) -> Result<Self> {
        let (rank, members) = (shared.rank, peer_info::members(peer_infos, leaders));
        peer_info::log_links(rank, peer_infos, &members);
        let open_timeline = |directory| {
            // A rank on its own has no listeners whose identity could name the world.
            let name = if peer_infos.len() > 1 {
                peer_infos[0].identity
            } else {
                u64::from_le_bytes(random()?)
            };
            Timeline::create(
                directory,
                name,
                rank,
                peer_infos.len(),
                peer_infos[rank].host_name(),
            )
            .map(Arc::new)
        };
        Ok(Self {
            timeline: config.trace.as_deref().map(open_timeline).transpose()?,
            waker: subscribe(&shared)?,
            shared,
            config: config.clone(),
            occupancy: peer_info::occupancy(peer_infos),
            sockets: peer_info::sockets(rank, peer_infos, &members),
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

    /// How the data to and from `peer` are protected.
    pub(crate) fn protection(&self, peer: usize) -> Protection {
        let host = self.members[self.rank()].host;
        let is_same_host = self.members.get(peer).is_none_or(|it| it.host == host);
        Protection::between_ranks(
            is_same_host || self.access.scope == Scope::Host,
            self.config.encryption,
        )
    }

    /// That of this rank's machine.
    pub(crate) fn occupancy(&self) -> Occupancy {
        self.occupancy[self.rank()]
    }

    /// Whether any machine is oversubscribed. All ranks get the same answer.
    pub(crate) fn any_oversubscribed(&self) -> bool {
        self.occupancy.iter().any(|machine| machine.crowd() > 1)
    }

    /// Rings when a wire is ready, a peer leaves, or the world fails. It serves one waiting thread.
    pub(crate) fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }

    /// A waker like [`World::waker`], for another thread.
    pub(crate) fn new_waker(&self) -> Result<Arc<Waker>> {
        self.check_process()?;
        subscribe(&self.shared)
    }

    /// This end of the wire to `peer` on `channel`, once; `None` while it is being made. It never blocks.
    ///
    /// The first call by either end has the control threads make it. Both ends must give the same
    /// `segment_bytes`. If the peer left without making it, the world fails.
    pub(crate) fn wire(
        &self,
        peer: usize,
        channel: u8,
        segment_bytes: usize,
    ) -> Result<Option<Connection>> {
        self.check()?;
        let rank = self.rank();
        if peer == rank || peer >= self.size() {
            return Err(Error::Invalid(format!(
                "rank {rank} of {} has no wire to rank {peer}",
                self.size()
            )));
        }
        let has_left = self.has_left(peer); // Read first: a peer's wires are all in before it counts as gone.
        let channels = || (0..self.sockets[peer]).map(|socket| channel + socket * CHANNELS);
        let mut state = self.shared.lock();
        if channels().any(|channel| {
            matches!(
                state.wires.get(&(peer, channel)),
                None | Some(ConnectionState::Asked)
            )
        }) {
            let new = Vec::from_iter(
                channels().filter(|&channel| !state.wires.contains_key(&(peer, channel))),
            );
            state.wires.extend(
                new.iter()
                    .map(|&channel| ((peer, channel), ConnectionState::Asked)),
            );
            drop(state);
            if has_left {
                return Err(self.fail(self.explain_absence(peer)));
            }
            new.iter().for_each(|&channel| {
                self.shared.request(Request::Connection {
                    peer,
                    channel,
                    bytes: segment_bytes as u64,
                })
            });
            return Ok(None);
        }
        let take = |channel| match state.wires.insert((peer, channel), ConnectionState::Taken) {
            Some(ConnectionState::Ready(wire)) => {
                self.shared.untaken.fetch_sub(1, Relaxed);
                Some(wire)
            }
            _ => None,
        };
        let wire = channels().filter_map(take).reduce(Connection::join);
        drop(state);
        match wire {
            Some(Connection::Shared { segment, .. }) if segment.len() != segment_bytes => {
                let detail = format!(
                    "channel {channel} has {segment_bytes} bytes here and {} there",
                    segment.len()
                );
                Err(self.fail(Error::Disagreement { rank, peer, detail }))
            }
            Some(wire) => Ok(Some(wire)),
            None => Err(Error::Invalid(format!(
                "channel {channel} to rank {peer} was taken already"
            ))),
        }
    }

    /// The peers that have opened a connection to this rank on `channel` which [`World::wire`] has not
    /// handed out yet. The waker rings when one is added. While there is none, this takes no lock.
    pub(crate) fn offered(&self, channel: u8) -> Vec<usize> {
        if self.shared.untaken.load(Acquire) == 0 {
            return Vec::new();
        }
        let state = self.shared.lock();
        let ready = state.wires.iter().filter(|((_, of), connection)| {
            *of == channel && matches!(connection, ConnectionState::Ready(_))
        });
        ready.map(|(&(peer, _), _)| peer).collect()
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

fn subscribe(shared: &Shared) -> Result<Arc<Waker>> {
    let waker = Arc::new(Waker::new().map_err(Error::system("create an waker"))?);
    shared.lock().wakers.push(Arc::downgrade(&waker));
    Ok(waker)
}

fn inherited() -> Error {
    Error::Invalid("a communicator cannot be used in a process forked after it was made".into())
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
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
pub(crate) fn warn(message: &str) {
    tracing::warn!("{message}");
    let _ = std::io::stderr().write_all(format!("ringfold: {message}\n").as_bytes());
}
