//! A process's side of the rendezvous.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::protocol::{Admission, CANCEL_TICK, Reply, Request, Role, WARN_AFTER};
use super::server::RendezvousServer;
use crate::bootstrap::address::RendezvousAddress;
use crate::bootstrap::config::Config;
use crate::bootstrap::connector::{Connector, Event};
use crate::bootstrap::dial::DialTarget;
use crate::bootstrap::listener::Listeners;
use crate::bootstrap::message::ControlStream;
use crate::bootstrap::peer_info::Contact;
use crate::bootstrap::purpose::Purpose;
use crate::log::warn;
use crate::os::{self, Listener};
use crate::types::error::{Error, Result};

/// How long a rank tries to reach a rendezvous that should be listening already.
const REACH_LIMIT: Duration = Duration::from_secs(20);
/// How long a newcomer waits for a sign of a running job.
const ABSENCE_LIMIT: Duration = Duration::from_secs(30);
/// How long past its timeout a rank waits for the rendezvous to say who is missing.
const GRACE: Duration = Duration::from_secs(2);
/// A process that is dialling the rendezvous reaches it within this time of its opening.
const REDIAL_TIME: Duration = Duration::from_millis(150);

/// An open connection to the rendezvous.
pub(crate) struct RendezvousClient {
    connector: Connector,
    stream: ControlStream,
    is_open: bool,
}

impl RendezvousClient {
    fn send(&mut self, request: &Request) {
        self.stream.send(&self.connector.poller, request);
    }

    /// The next reply, if one comes within `timeout`. An error means that the rendezvous has gone away.
    fn receive(&mut self, timeout: Duration) -> std::io::Result<Option<Reply>> {
        if let Some(reply) = self.stream.receive(&self.connector.poller)? {
            return Ok(Some(reply));
        }
        self.connector
            .poll(timeout)
            .map_err(std::io::Error::other)?;
        self.stream.receive(&self.connector.poller)
    }

    /// After admission: the error of another rank that could not form the communicator, if one has come.
    pub fn failure(&mut self) -> Option<Error> {
        let reply = self.stream.receive(&self.connector.poller);
        self.is_open &= matches!(reply, Ok(None));
        match reply {
            Ok(Some(Reply::Failure(error))) => Some(error),
            _ => None,
        }
    }

    /// Whether the rendezvous may yet report a failure.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Says how forming the communicator has ended, and hangs up.
    pub fn report(mut self, error: Option<&Error>) {
        self.send(&error.cloned().map_or(Request::Done, Request::Failure));
    }
}

/// A process that wants to meet others at a rendezvous.
pub(crate) struct Joiner<'a> {
    address: &'a RendezvousAddress,
    config: &'a Config,
    deadline: Instant,
    /// Gives a reason to stop waiting.
    interrupt: &'a dyn Fn() -> Option<Error>,
    /// The rendezvous, if this process runs it.
    server: Option<RendezvousServer>,
    /// Whether this process opens the rendezvous of a running job if nobody else has.
    may_reopen: bool,
    /// For a newcomer: since when it has seen no sign of a job.
    job_absent_since: Option<Instant>,
}

impl<'a> Joiner<'a> {
    pub fn new(
        address: &'a RendezvousAddress,
        config: &'a Config,
        interrupt: &'a dyn Fn() -> Option<Error>,
    ) -> Result<Self> {
        address.secret(config)?;
        Ok(Self {
            address,
            config,
            deadline: Instant::now() + config.checked_timeout()?,
            interrupt,
            server: None,
            may_reopen: false,
            job_absent_since: None,
        })
    }

    /// For rank 0 of a job that is starting: opens the rendezvous, unless the maker of an id runs it.
    pub fn open_rendezvous(&mut self) -> Result<()> {
        if let Some(listeners) = self.address.open(self.config)? {
            let secret = self.address.secret(self.config)?;
            let timeout = self.config.checked_timeout()?;
            self.server = Some(RendezvousServer::start(listeners, secret, timeout)?);
        }
        Ok(())
    }

    /// For the members and newcomers of a running job, whose rendezvous may have ended or died: from now on
    /// this process opens it again whenever it can bind the address. Only the right host's is ever dialled.
    pub fn reopen_rendezvous_if_needed(&mut self) {
        self.may_reopen = true;
    }

    fn try_to_reopen(&mut self) -> Result<()> {
        if !self.may_reopen || self.server.is_some() {
            return Ok(());
        }
        let listeners = match self.address {
            RendezvousAddress::Maker {
                identity,
                addresses,
                ..
            } => listen_as_maker(*identity, addresses),
            address => address.open(self.config).ok().flatten(),
        };
        if let Some(listeners) = listeners {
            let secret = self.address.secret(self.config)?;
            self.server = Some(RendezvousServer::start_reusable(listeners, secret)?);
        }
        Ok(())
    }

    pub fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    pub fn is_overdue(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// Hands in `contact`, and waits until all ranks have come. Gives `None` if the rendezvous goes away first.
    pub fn register(
        &mut self,
        role: Role,
        contact: &mut Contact,
    ) -> Result<Option<(Admission, RendezvousClient)>> {
        if matches!(role, Role::Newcomer { .. }) {
            self.job_absent_since.get_or_insert_with(Instant::now);
        }
        let mut client = self.connect(Some(role))?;
        if let Ok(address) = client.stream.socket().address() {
            // The address that reaches the rendezvous is the likeliest to be reachable itself.
            Arc::make_mut(&mut contact.info).prefer(address.ip());
        }
        client.send(&Request::Arrival {
            role,
            timeout: self.deadline.saturating_duration_since(Instant::now()),
            contact: contact.clone(),
        });
        loop {
            match client.receive(CANCEL_TICK) {
                Ok(Some(Reply::Admitted(admission))) => {
                    self.job_absent_since = None;
                    return Ok(Some((admission, client)));
                }
                Ok(Some(Reply::Failure(error))) => return Err(error),
                Ok(Some(Reply::JobIsPresent(true))) => self.job_absent_since = None,
                Ok(Some(Reply::JobIsPresent(false))) => {
                    self.job_absent_since.get_or_insert_with(Instant::now);
                }
                Ok(None) => {}
                Ok(Some(Reply::Newcomers(_))) | Err(_) => return Ok(None),
            }
            if let Some(error) = self.reason_to_stop(role) {
                client.report(Some(&error));
                return Err(error);
            }
        }
    }

    fn reason_to_stop(&self, role: Role) -> Option<Error> {
        let message = match role {
            _ if self.is_job_absent() => return Some(self.no_job("")),
            Role::Newcomer { rank } if self.is_overdue() => format!(
                "the running job did not admit this process{} before the timeout; its members must call `grow`",
                rank.map_or(String::new(), |rank| format!(" as rank {rank}"))
            ),
            _ if Instant::now() >= self.deadline + GRACE => {
                "the rendezvous stopped answering before all ranks came".to_owned()
            }
            _ => return (self.interrupt)(),
        };
        Some(Error::Join(message))
    }

    fn is_job_absent(&self) -> bool {
        self.job_absent_since
            .is_some_and(|since| since.elapsed() >= ABSENCE_LIMIT || self.is_overdue())
    }

    fn no_job(&self, detail: &str) -> Error {
        let waited = self.job_absent_since.map(|since| since.elapsed());
        Error::Join(format!(
            "no running job came to admit this process in {:.1?}: the job has ended, or its members call \
             neither `grow` nor `newcomers`{detail}",
            waited.unwrap_or_default()
        ))
    }

    /// Connects to the rendezvous. A member that only watches for newcomers has no role.
    fn connect(&mut self, role: Option<Role>) -> Result<RendezvousClient> {
        let secret = self.address.secret(self.config)?;
        let mut connector = Connector::new(Listeners::default(), secret)?;
        let founder = match role {
            Some(Role::Founder { rank, .. }) => Some(rank),
            _ => None,
        };
        // An id's maker listens before anyone can know the id, but rank 0 may start last.
        let is_made = matches!(self.address, RendezvousAddress::Maker { .. });
        let persistent = founder.is_none() || !is_made;
        self.try_to_reopen()?;
        connector.dial(DialTarget {
            identity: self.address.identity(),
            endpoints: self.address.endpoints(self.config)?,
            purpose: Purpose::Rendezvous,
            persistent,
            secret,
            encrypt: true,
        });

        let started = Instant::now();
        let mut warn_at = founder.map(|_| started + WARN_AFTER);
        let report = loop {
            let event = connector.poll(CANCEL_TICK)?.pop();
            let tried = || String::from_iter(connector.dials().map(|dial| dial.report()));
            match event {
                Some(Event::Reached { connection, .. }) => {
                    let stream = ControlStream::new(connection.stream, &connector.poller, 0)?;
                    return Ok(RendezvousClient {
                        connector,
                        stream,
                        is_open: true,
                    });
                }
                Some(Event::Unreachable { report, .. }) => break report,
                _ => {}
            }
            if let Some(error) = (self.interrupt)() {
                return Err(error);
            }
            if self.is_job_absent() {
                return Err(self.no_job(&format!("; {}", tried())));
            }
            if self.is_overdue() || !persistent && started.elapsed() >= REACH_LIMIT {
                break format!("gave up after {:.1?}; {}", started.elapsed(), tried());
            }
            if let (Some(rank), Some(_)) = (founder, warn_at.take_if(|at| *at <= Instant::now())) {
                warn(&format!(
                    "after a minute, rank {rank} is still waiting for rank 0; {}",
                    tried()
                ));
            }
            self.try_to_reopen()?;
        };
        Err(Error::Join(match founder {
            Some(rank) if is_made => format!(
                "rank {rank} could not reach the id's maker, which must be alive, and stops once a join has \
                 succeeded or failed: {report}"
            ),
            Some(rank) => format!("rank {rank} could not reach rank 0: {report}"),
            None => format!("could not reach the job's rendezvous: {report}"),
        }))
    }

    /// The error of a founder whose rendezvous went away.
    pub fn rendezvous_lost(&self) -> Error {
        match self.address {
            RendezvousAddress::Maker { .. } => {
                Error::Join("the process that made the id went away before all ranks came".into())
            }
            _ => Error::Lost {
                rank: 0,
                cause: "it went away while joining".into(),
            },
        }
    }
}

/// Listens where the maker of an id did, if that is on this host and nobody else does.
fn listen_as_maker(identity: u64, addresses: &[SocketAddr]) -> Option<Listeners> {
    let bind = |&address: &SocketAddr| Listener::tcp(address, false).ok();
    // A later address may be a bridge's, which every host has.
    let mut listeners = match addresses.first() {
        Some(first) => vec![bind(first)?],
        None => Vec::new(),
    };
    listeners.push(Listener::local(identity).ok()?);
    listeners.extend(addresses.iter().skip(1).filter_map(bind));
    Some(Listeners {
        identity,
        listeners,
        addresses: Vec::new(),
    })
}

/// A thread that stays connected to a running job's rendezvous, and knows how many newcomers wait there.
pub(crate) struct NewcomerWatch {
    state: Arc<WatchState>,
    thread: Option<JoinHandle<()>>,
    process: u64,
}

#[derive(Default)]
struct WatchState {
    newcomers: AtomicUsize,
    has_answer: AtomicBool,
    should_stop: AtomicBool,
}

impl NewcomerWatch {
    /// Starts the thread, and gives it a moment to get its first answer.
    pub fn start(address: Arc<RendezvousAddress>, mut config: Config) -> Result<Self> {
        config.timeout = Duration::MAX;
        let state = Arc::new(WatchState::default());
        let theirs = Arc::clone(&state);
        let run = move || {
            while !theirs.should_stop.load(Relaxed) {
                if let Err(error) = theirs.watch(&address, &config) {
                    tracing::debug!("watching for newcomers: {error}");
                    std::thread::park_timeout(Duration::from_secs(1));
                }
            }
        };
        let thread = std::thread::Builder::new().name("ringfold-watch".into());
        let thread = thread.spawn(run).map_err(Error::system("start a thread"))?;
        let started = Instant::now();
        while !state.has_answer.load(Relaxed) && started.elapsed() < 3 * REDIAL_TIME {
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(Self {
            state,
            thread: Some(thread),
            process: os::process_tag(),
        })
    }

    pub fn newcomers(&self) -> usize {
        self.state.newcomers.load(Relaxed)
    }
}

impl Drop for NewcomerWatch {
    fn drop(&mut self) {
        self.state.should_stop.store(true, Relaxed);
        match self.thread.take() {
            Some(thread) if os::is_this_process(self.process) => {
                thread.thread().unpark();
                _ = thread.join();
            }
            // A forked child has the handle, but no thread behind it.
            thread => std::mem::forget(thread),
        }
    }
}

impl WatchState {
    /// Watches until the rendezvous goes away or the thread is told to stop.
    fn watch(&self, address: &RendezvousAddress, config: &Config) -> Result<()> {
        let stop = || {
            let should_stop = self.should_stop.load(Relaxed);
            should_stop.then(|| Error::Join("the watch has ended".into()))
        };
        let mut joiner = Joiner::new(address, config, &stop)?;
        joiner.reopen_rendezvous_if_needed();
        let mut client = joiner.connect(None)?;
        if joiner.server.is_some() {
            // Newcomers that have been dialling in vain should count in the first answer.
            std::thread::park_timeout(REDIAL_TIME);
        }
        client.send(&Request::Watch);
        while stop().is_none() {
            match client.receive(CANCEL_TICK) {
                Ok(Some(Reply::Newcomers(count))) => {
                    self.newcomers.store(count, Relaxed);
                    self.has_answer.store(true, Relaxed);
                }
                Ok(None) => {}
                Ok(Some(_)) | Err(_) => break,
            }
        }
        self.newcomers.store(0, Relaxed);
        Ok(())
    }
}
