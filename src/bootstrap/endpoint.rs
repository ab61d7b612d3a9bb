//! What a rank can connect to, and how a host name or a link-local address becomes something routable.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use super::filter::Family;
use super::interfaces;

/// The pause between two lookups of a name doubles from the first value to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Something to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// The local socket that is named after the listener's identity.
    Local,
    /// The local socket with this name.
    LocalName(u64),
    Tcp(SocketAddr),
    /// Whatever a host name resolves to, now or later.
    Host(HostName),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local | Self::LocalName(_) => f.write_str("a local socket"),
            Self::Tcp(address) => address.fmt(f),
            Self::Host(HostName { name, port, .. }) => write!(f, "{name}:{port}"),
        }
    }
}

/// Gives every link-local address that names no interface one endpoint for each interface that may lead
/// there. The number of an interface means nothing on another host, so peers do not send it.
pub(super) fn with_scopes(endpoints: impl IntoIterator<Item = Endpoint>) -> Vec<Endpoint> {
    let mut scoped = Vec::new();
    for endpoint in endpoints {
        let scopes = match endpoint {
            Endpoint::Tcp(SocketAddr::V6(address))
                if address.ip().is_unicast_link_local() && address.scope_id() == 0 =>
            {
                let with_scope = |scope| {
                    let mut address = address;
                    address.set_scope_id(scope);
                    Endpoint::Tcp(address.into())
                };
                Vec::from_iter(interfaces::link_scopes().into_iter().map(with_scope))
            }
            _ => Vec::new(),
        };
        scoped.extend(scopes.is_empty().then_some(endpoint));
        scoped.extend(scopes);
    }
    scoped
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostName {
    name: &'static str,
    port: u16,
    family: Option<Family>,
}

impl HostName {
    pub fn new(name: &str, port: u16, family: Option<Family>) -> Self {
        // A process meets at very few names. Keeping one copy of each for good lets an endpoint be `Copy`.
        static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        let known = names.get(name).copied();
        let name = known.unwrap_or_else(|| name.to_owned().leak());
        names.insert(name);
        Self { name, port, family }
    }

    /// Asks the system's resolver, which may block for many seconds.
    fn resolve(self) -> Result<Vec<SocketAddr>, String> {
        let found = (self.name, self.port).to_socket_addrs();
        let found = found.map_err(|error| format!("cannot find the host: {error}"))?;
        let usable = Vec::from_iter(found.filter(|it| Family::admits(self.family, it.ip())));
        if usable.is_empty() {
            return Err("it has no address in the family of RINGFOLD_SOCKET_FAMILY".into());
        }
        Ok(usable)
    }
}

/// Looks a name up again and again, on a thread. In a cluster a name may start to resolve, or move to
/// another address, after the ranks have started.
pub(super) struct Lookup {
    pub host: HostName,
    answer: Option<mpsc::Receiver<Result<Vec<SocketAddr>, String>>>,
    due: Instant,
    pause: Duration,
}

impl Lookup {
    pub fn new(host: HostName) -> Self {
        Self {
            host,
            answer: None,
            due: Instant::now(),
            pause: FIRST_PAUSE,
        }
    }

    /// A new answer, if one has come. It never blocks.
    pub fn poll(&mut self) -> Option<Result<Vec<SocketAddr>, String>> {
        if self.answer.is_none() && self.due <= Instant::now() {
            let (sender, receiver) = mpsc::channel();
            let host = self.host;
            // If no thread can be started, the sender is dropped, and that is reported below.
            _ = std::thread::Builder::new()
                .name("ringfold-lookup".into())
                .spawn(move || sender.send(host.resolve()));
            self.answer = Some(receiver);
        }
        let answer = match self.answer.as_ref()?.try_recv() {
            Ok(answer) => answer,
            Err(mpsc::TryRecvError::Empty) => return None,
            Err(mpsc::TryRecvError::Disconnected) => Err("no thread could look it up".into()),
        };
        self.answer = None;
        self.due = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        Some(answer)
    }
}
