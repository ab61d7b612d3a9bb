//! One rank's handle on its communicator's control plane.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::history::History;
use super::shared::{ConnectionState, Roster, Shared};
use super::thread::envelope::ConnectionRequest;
use super::thread::{Mailbox, Participant, warn_of_mismatch};
use crate::bootstrap::address::RendezvousAddress;
use crate::bootstrap::config::{Config, LONGEST_WAIT};
use crate::bootstrap::listener::Scope;
use crate::bootstrap::peer_info::{self, Contact, Member, Occupancy, PeerInfo};
use crate::bootstrap::rendezvous::NewcomerWatch;
use crate::bootstrap::secret::random;
use crate::os::{self, Waker};
use crate::plan::job::Job;
use crate::timeline::{Span, Timeline};
use crate::transport::{Connection, Protection};
use crate::types::call::{Call, CallNumber};
use crate::types::error::{Error, Result};

/// The channels that executors may ask for. The numbers above them are for further sockets of the same channels.
const CHANNELS: u8 = 4;

/// Where a job's ranks met. Communicators that are formed from one another inherit this.
pub(super) type Origin = Option<Arc<RendezvousAddress>>;

/// One rank's membership of a communicator.
pub(crate) struct World {
    pub(super) shared: Arc<Shared>,
    history: Arc<History>,
    /// `None` for a rank on its own, which needs no socket and no thread.
    pub(super) mailbox: Option<Mailbox>,
    pub(super) roster: Arc<Roster>,
    pub(super) origin: Origin,
    config: Config,
    members: Vec<Member>,
    /// For each rank, how full its machine is, and the number of sockets in a TCP link to it.
    occupancy: Vec<Occupancy>,
    sockets: Vec<u8>,
    waker: Arc<Waker>,
    /// Tells the process that joined from a child forked since, which must touch nothing.
    process: u64,
    /// How many agreements and splits this rank has entered.
    pub(super) agreements: AtomicU32,
    pub(super) splits: AtomicU32,
    pub(super) newcomer_watch: Mutex<Option<NewcomerWatch>>,
    timeline: Option<Arc<Timeline>>,
}

impl World {
    /// A communicator of one rank.
    pub(crate) fn solo(config: &Config) -> Result<Self> {
        crate::log::from_env()?;
        Self::alone(None, config)
    }

    pub(super) fn alone(origin: Origin, config: &Config) -> Result<Self> {
        let roster = Roster::from([(0, contact_without_listeners(config)?)]);
        Self::new(0, roster, None, origin, config)
    }

    /// A rank that holds the contacts of all ranks.
    pub(super) fn new(
        rank: usize,
        roster: Roster,
        mailbox: Option<Mailbox>,
        origin: Origin,
        config: &Config,
    ) -> Result<Self> {
        let mut world = Self::open(rank, roster.len(), roster, mailbox, origin, config)?;
        world.describe_members()?;
        Ok(world)
    }

    /// A rank that can talk to the ranks in `roster`. If some are missing, [`Self::complete`] must follow.
    pub(super) fn open(
        rank: usize,
        size: usize,
        roster: Roster,
        mailbox: Option<Mailbox>,
        origin: Origin,
        config: &Config,
    ) -> Result<Self> {
        let shared = Shared::new(rank, size, config)?;
        let roster = Arc::new(roster);
        let waker = Arc::new(Waker::lazy());
        shared.lock().wakers.push(Arc::downgrade(&waker));
        if let Some(mailbox) = &mailbox {
            let shared = Arc::clone(&shared);
            let roster = Arc::clone(&roster);
            let mut participant = Participant::new(mailbox.number(), shared, roster);
            participant.is_joining = !participant.roster.contains_key(&rank);
            mailbox.open(participant);
        }
        Ok(Self {
            history: Arc::clone(&shared.history),
            shared,
            mailbox,
            roster,
            origin,
            config: config.clone(),
            members: Vec::new(),
            occupancy: Vec::new(),
            sockets: Vec::new(),
            waker,
            process: os::process_tag(),
            agreements: AtomicU32::new(0),
            splits: AtomicU32::new(0),
            newcomer_watch: Mutex::new(None),
            timeline: None,
        })
    }

    /// Ends a join, once this rank holds the contacts of all ranks.
    pub(super) fn complete(&mut self, roster: Roster) -> Result<()> {
        self.roster = Arc::new(roster);
        self.with(|participant| {
            participant.roster = Arc::clone(&self.roster);
            participant.is_joining = false;
        });
        self.describe_members()
    }

    fn describe_members(&mut self) -> Result<()> {
        let rank = self.rank();
        let peer_infos = Vec::from_iter(self.roster.values().map(|contact| &*contact.info));
        self.members = peer_info::members(self.roster.values());
        self.occupancy = peer_info::occupancy(&peer_infos);
        self.sockets = peer_info::sockets(rank, &peer_infos, &self.members);
        peer_info::log_links(rank, &peer_infos, &self.members);
        if let Some(directory) = &self.config.trace {
            let host = peer_infos[rank].host_name();
            let timeline = Timeline::create(directory, self.name(), rank, self.size(), host)?;
            self.timeline = Some(Arc::new(timeline));
        }
        Ok(())
    }

    /// A number that all ranks share, and that no other communicator has.
    pub(super) fn name(&self) -> u64 {
        let mailboxes = self.roster.values().map(|contact| contact.mailbox);
        mailboxes.fold(0, u64::wrapping_add)
    }

    pub(super) fn scope(&self) -> Scope {
        self.origin.as_ref().map_or(Scope::Host, |it| it.scope())
    }

    /// Runs `change` on this rank's side of the control thread, unless the rank is on its own or has left.
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut Participant) -> T) -> Option<T> {
        self.mailbox.as_ref()?.with(change)
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.shared.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.shared.size
    }

    #[inline]
    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// How long a call may make no progress. At first this is the configured timeout.
    pub(crate) fn timeout(&self) -> Duration {
        self.shared.timeouts().timeout
    }

    /// Gives later collectives a timeout of their own, or the communicator's again. Returns the one it replaces.
    pub(crate) fn replace_own_timeout(&self, own: Option<Duration>) -> Option<Duration> {
        let next = self.shared.history.begun();
        self.shared.lock().replace_own_timeout(next, own)
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        let before = self.shared.timeouts().tick;
        (self.shared).set_timeout(timeout.clamp(Duration::from_millis(1), LONGEST_WAIT));
        let tick = self.shared.timeouts().tick;
        if let Some(mailbox) = self.mailbox.as_ref().filter(|_| tick < before)
            && !self.is_inherited()
        {
            mailbox.tick_within(tick);
        }
    }

    pub(crate) fn members(&self) -> &[Member] {
        &self.members
    }

    /// How the data to and from `peer` are protected.
    pub(crate) fn protection(&self, peer: usize) -> Protection {
        let host = self.members[self.rank()].host;
        let is_same_host = self.members.get(peer).is_none_or(|it| it.host == host);
        let is_local = is_same_host || self.scope() == Scope::Host;
        Protection::between_ranks(is_local, self.config.encryption)
    }

    /// The occupancy of this rank's machine.
    pub(crate) fn occupancy(&self) -> Occupancy {
        self.occupancy[self.rank()]
    }

    /// Whether any machine is oversubscribed. All ranks get the same answer.
    pub(crate) fn any_oversubscribed(&self) -> bool {
        self.occupancy
            .iter()
            .any(|machine| machine.ranks_per_core() > 1)
    }

    /// Rings when a connection is ready, a peer leaves, or the communicator fails. It serves one waiting thread.
    pub(crate) fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }

    /// A waker like [`World::waker`], for another thread.
    pub(crate) fn new_waker(&self) -> Result<Arc<Waker>> {
        self.check_process()?;
        let waker = Arc::new(Waker::lazy());
        self.shared.lock().wakers.push(Arc::downgrade(&waker));
        Ok(waker)
    }

    /// This end of the connection to `peer` on `channel`, once; `None` while it is being made.
    ///
    /// The first call by either end has the control threads make it. Both ends must give the same
    /// `segment_bytes`. If the peer has left without making it, the communicator fails.
    pub(crate) fn connection(
        &self,
        peer: usize,
        channel: u8,
        segment_bytes: usize,
    ) -> Result<Option<Connection>> {
        self.check()?;
        let rank = self.rank();
        if peer == rank || peer >= self.size() {
            return Err(Error::Invalid(format!(
                "rank {rank} of {} has no connection to rank {peer}",
                self.size()
            )));
        }
        // This is read first, because a peer's connections are all in before it counts as gone.
        let has_left = self.has_left(peer);
        let channels = (0..self.sockets[peer]).map(|socket| channel + socket * CHANNELS);
        let mut state = self.shared.lock();
        let mut new = Vec::new();
        let mut is_whole = true;
        for channel in channels.clone() {
            let connection = state.connections.entry((peer, channel));
            let connection = connection.or_insert_with(|| {
                new.push(channel);
                ConnectionState::Asked
            });
            is_whole &= !matches!(connection, ConnectionState::Asked);
        }
        if !is_whole {
            drop(state);
            if has_left {
                return Err(self.fail(self.explain_absence(peer)));
            }
            for channel in new {
                let request = ConnectionRequest {
                    channel,
                    bytes: segment_bytes as u64,
                    shares_memory: self.members[peer].host == self.members[rank].host,
                };
                self.with(|participant| participant.connect(peer, request));
            }
            return Ok(None);
        }
        let take =
            |channel| match (state.connections).insert((peer, channel), ConnectionState::Taken) {
                Some(ConnectionState::Ready(connection)) => {
                    self.shared.untaken.fetch_sub(1, Relaxed);
                    Some(*connection)
                }
                _ => None,
            };
        let connection = channels.filter_map(take).reduce(Connection::join);
        drop(state);
        match connection {
            Some(Connection::Shared { segment, .. }) if segment.len() != segment_bytes => {
                let detail = format!(
                    "channel {channel} has {segment_bytes} bytes here and {} there",
                    segment.len()
                );
                Err(self.fail(Error::Disagreement { rank, peer, detail }))
            }
            Some(connection) => Ok(Some(connection)),
            None => Err(Error::Invalid(format!(
                "channel {channel} to rank {peer} was taken already"
            ))),
        }
    }

    /// The peers that have opened a connection to this rank on `channel` which [`World::connection`] has not
    /// handed out yet. The waker is woken when one is added. While there is none, this takes no lock.
    pub(crate) fn offered(&self, channel: u8) -> Vec<usize> {
        if self.shared.untaken.load(Acquire) == 0 {
            return Vec::new();
        }
        let state = self.shared.lock();
        let ready = state.connections.iter().filter(|((_, of), connection)| {
            *of == channel && matches!(connection, ConnectionState::Ready(_))
        });
        ready.map(|(&(peer, _), _)| peer).collect()
    }

    /// Waits up to `limit` for the connections on `channel` that this rank is dialling. The peer has its end of such
    /// a connection first, and may have sent on it.
    pub(crate) fn finish_dials(&self, channel: u8, limit: Duration) {
        let start = std::time::Instant::now();
        while self.with(|it| it.is_dialling(channel)) == Some(true) && start.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Records the start of a collective, and returns its sequence number and a digest of the collectives
    /// before it. One thread at a time may call it.
    #[inline]
    pub(crate) fn begin(&self, call: Call) -> CallNumber {
        self.begin_with_signature(call.to_words())
    }

    /// The same, given the call's words.
    #[inline]
    pub(crate) fn begin_with_signature(&self, signature: [u64; 2]) -> CallNumber {
        self.history.begin(signature)
    }

    /// Shows a job on the timeline, if one is kept, until the result is dropped.
    #[inline]
    pub(crate) fn trace(&self, job: &Job) -> Option<Box<Span>> {
        self.timeline.as_ref()?.begin(job)
    }

    /// The collective with this sequence number, if it is still remembered.
    pub(crate) fn recall(&self, sequence: u64) -> Option<Call> {
        self.history.recall(sequence)
    }

    /// Whether `peer` is known to have left or ended. What it sent can still be read.
    ///
    /// That is known at once of a neighbour, and soon of a peer that this rank waits for.
    #[inline]
    pub(crate) fn has_left(&self, peer: usize) -> bool {
        self.shared.left[peer].load(Acquire)
    }

    /// Whether this is a forked child's copy. Such a copy can only be dropped.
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

    /// Says goodbye, within half a second. Connections that were taken stay open.
    pub(crate) fn leave(&self) {
        if self.is_inherited() {
            return;
        }
        let watch = self.newcomer_watch.lock();
        drop(watch.unwrap_or_else(PoisonError::into_inner).take());
        let rank = self.rank();
        if std::thread::panicking() {
            let cause = "it panicked".into();
            self.fail(Error::Lost { rank, cause });
        }
        if !self.mailbox.as_ref().is_some_and(Mailbox::close) {
            return;
        }
        // Calls that returned success may have given wrong results, and the program may never have looked at the
        // error. So a mismatch is always printed, unless it ended the join.
        let has_joined = !self.members.is_empty();
        if let Some(failure) = self.shared.failure.get()
            && failure.is_mismatch()
            && has_joined
        {
            warn_of_mismatch(rank, failure);
        }
        // Nothing watches the peers any more, so no call may wait for them.
        self.shared.publish_failure(self.has_left_error());
        self.shared.lock().connections.clear();
    }

    pub(super) fn has_left_error(&self) -> Error {
        Error::Invalid(format!("rank {} has left the communicator", self.rank()))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.leave();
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

pub(super) fn random_mailbox() -> Result<u64> {
    random().map(u64::from_le_bytes)
}

/// The contact of a rank on its own.
pub(super) fn contact_without_listeners(config: &Config) -> Result<Contact> {
    Ok(Contact {
        info: Arc::new(PeerInfo::new(config)?),
        mailbox: random_mailbox()?,
        local_group: 0,
    })
}

pub(super) fn inherited() -> Error {
    Error::Invalid("a communicator cannot be used in a process forked after it was made".into())
}
