//! How ranks name the place where they meet.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::config::{Config, Family};
use super::endpoint::{Endpoint, HostName};
use super::interfaces::{self, Interface};
use super::listener::{self, Listeners, Scope};
use super::rendezvous::RendezvousServer;
use super::secret::{Secret, digest};
use crate::os::{self, Listener};
use crate::types::error::{Error, Result};

/// The start of every id. Its last byte changes with the layout of the rest.
const MAGIC: &[u8; 4] = b"RFI2";

/// Where the ranks of a new communicator meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Meeting {
    /// Wherever the id says.
    Id(UniqueId),
    /// At `host:port`, where rank 0 listens. Without [`Config::token`], the host must be loopback, and
    /// only processes of the same user can join.
    Address(String),
}

impl From<UniqueId> for Meeting {
    fn from(id: UniqueId) -> Self {
        Self::Id(id)
    }
}

impl From<&UniqueId> for Meeting {
    fn from(id: &UniqueId) -> Self {
        Self::Id(*id)
    }
}

impl From<&str> for Meeting {
    fn from(address: &str) -> Self {
        Self::Address(address.to_owned())
    }
}

impl From<String> for Meeting {
    fn from(address: String) -> Self {
        Self::Address(address)
    }
}

impl From<SocketAddr> for Meeting {
    fn from(address: SocketAddr) -> Self {
        Self::Address(address.to_string())
    }
}

/// 128 bytes that let ranks find and trust each other. One process makes an id and passes it to all ranks.
///
/// The maker need not be a rank, but must live until all have joined: a thread of its own introduces them,
/// once. The bytes and the `Display` form hold the job's secret; `Debug` does not show it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    /// The length of an id.
    pub const BYTES: usize = 128;

    /// An id for ranks on any hosts, made with the settings in the environment.
    pub fn new() -> Result<Self> {
        Self::with_config(&Config::from_env()?)
    }

    /// An id for ranks on any hosts. If `config` has a token, they need that too.
    pub fn with_config(config: &Config) -> Result<Self> {
        Self::host(Scope::Network, Secret::random()?, config)
    }

    /// An id for ranks that are all on this host. Nothing listens beyond loopback.
    pub fn local() -> Result<Self> {
        Self::host(Scope::Host, Secret::random()?, &Config::default())
    }

    /// Like [`local`](Self::local), but the id serves any number of communicators, one after another, for as
    /// long as this process lives. A launcher gives such an id to its ranks.
    pub fn local_reusable() -> Result<Self> {
        let (id, listeners, secret) =
            Self::listen(Scope::Host, Secret::random()?, &Config::default())?;
        RendezvousServer::start_reusable(listeners, secret)?.detach();
        Ok(id)
    }

    /// The id that stands for [`Meeting::Address`]. Every process derives it alike, and it holds no secret.
    pub fn from_address(address: &str) -> Result<Self> {
        let (host, port) = split_address(address)?;
        RendezvousAddress::Address { host, port }
            .to_id()
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "the host name in {address:?} is too long for an id; use its IP address"
                ))
            })
    }

    /// The id that this user's processes on this host derive from the name of their job.
    pub(crate) fn for_job(name: &str) -> Self {
        let user = os::user_id().to_string();
        let name = digest(&[b"job", user.as_bytes(), name.as_bytes()]);
        RendezvousAddress::Job {
            identity: u64::from_le_bytes(name),
        }
        .to_id()
        .expect("a number fits")
    }

    /// The id with these bytes. They are checked when it is used.
    pub const fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    /// The bytes to pass to the other ranks.
    pub const fn to_bytes(self) -> [u8; Self::BYTES] {
        self.0
    }

    /// An id for ranks on this host that have the token in `config` or, if it has none, are of this user.
    pub(super) fn for_this_user(config: &Config) -> Result<Self> {
        Self::host(Scope::Host, Secret::random()?.same_user_only(), config)
    }

    /// Starts a rendezvous on a thread of this process, and returns its id.
    fn host(scope: Scope, secret: Secret, config: &Config) -> Result<Self> {
        let (id, listeners, secret) = Self::listen(scope, secret, config)?;
        RendezvousServer::start(listeners, secret, config.patience()?)?.detach();
        Ok(id)
    }

    /// Opens the listeners of a rendezvous. Returns its id, and the secret that it must ask for.
    fn listen(scope: Scope, secret: Secret, config: &Config) -> Result<(Self, Listeners, Secret)> {
        let mut listeners = Listeners::new()?;
        listeners
            .listen_locally()
            .map_err(Error::system("listen for ranks"))?;
        if scope == Scope::Network {
            listeners.listen(scope, config)?;
        }
        let with_addresses = |count: usize| RendezvousAddress::Maker {
            identity: listeners.identity,
            secret,
            needs_token: !config.token_text().is_empty(),
            scope,
            addresses: listeners.addresses[..count].to_vec(),
        };
        let id = (0..=listeners.addresses.len())
            .rev()
            .find_map(|count| with_addresses(count).to_id())
            .expect("an id without addresses fits");
        let secret = with_addresses(0).secret(config)?;
        Ok((id, listeners, secret))
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// It travels as the text that `Display` gives, which holds the job's secret.
impl Serialize for UniqueId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for UniqueId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UniqueId(hidden)")
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The text is a secret, so errors do not quote it.
        let digits: Option<Vec<_>> = text
            .trim()
            .chars()
            .map(|digit| digit.to_digit(16))
            .collect();
        let wrong = |what| {
            Error::Invalid(format!(
                "an id is {} hexadecimal digits, but {what}",
                2 * Self::BYTES
            ))
        };
        match digits.ok_or_else(|| wrong("this has other characters".to_owned()))? {
            digits if digits.len() != 2 * Self::BYTES => {
                Err(wrong(format!("this has {}", digits.len())))
            }
            digits => Ok(Self(std::array::from_fn(|at| {
                (digits[2 * at] << 4 | digits[2 * at + 1]) as u8
            }))),
        }
    }
}

/// What an id says.
#[derive(Serialize, Deserialize)]
pub(crate) enum RendezvousAddress {
    /// The id's maker is listening already.
    Maker {
        identity: u64,
        secret: Secret,
        /// Whether ranks need the maker's token as well.
        needs_token: bool,
        scope: Scope,
        addresses: Vec<SocketAddr>,
    },
    /// Rank 0 will listen on this port.
    Address { host: String, port: u16 },
    /// Rank 0 will listen on a local socket. The name can be guessed, so only its own user may come.
    Job { identity: u64 },
}

impl RendezvousAddress {
    pub fn of(meeting: &Meeting) -> Result<Self> {
        match meeting {
            Meeting::Id(id) => Self::decode(&id.0).ok_or_else(|| {
                Error::Invalid(
                    "the id is damaged, or was not made by this release of Ringfold".into(),
                )
            }),
            Meeting::Address(address) => {
                split_address(address).map(|(host, port)| Self::Address { host, port })
            }
        }
    }

    fn to_id(&self) -> Option<UniqueId> {
        let mut bytes = [0; UniqueId::BYTES];
        let (magic, rest) = bytes.split_at_mut(MAGIC.len());
        magic.copy_from_slice(MAGIC);
        postcard::to_slice(self, rest).ok()?;
        Some(UniqueId(bytes))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()
    }

    pub fn scope(&self) -> Scope {
        match self {
            Self::Maker { scope, .. } => *scope,
            // A name that resolves to loopback here may be a real address to the other ranks.
            Self::Address { host, .. } if !is_loopback(host) => Scope::Network,
            Self::Address { .. } | Self::Job { .. } => Scope::Host,
        }
    }

    pub fn identity(&self) -> u64 {
        match self {
            Self::Maker { identity, .. } | Self::Job { identity } => *identity,
            Self::Address { .. } => 0,
        }
    }

    pub fn secret(&self, config: &Config) -> Result<Secret> {
        let token = config.token_text();
        match self {
            Self::Maker {
                secret,
                needs_token: false,
                ..
            } => Ok(*secret),
            Self::Maker { .. } if token.is_empty() => Err(Error::Invalid(
                "the id was made with a token, so every rank needs the same RINGFOLD_TOKEN".into(),
            )),
            Self::Maker { secret, .. } => Ok(secret.with_token(token)),
            Self::Address { .. } if !token.is_empty() => Ok(Secret::from_token(token)),
            Self::Address { host, .. } if !is_loopback(host) => Err(Error::Invalid(format!(
                "meeting at {host}, beyond loopback, needs a secret; make one with `openssl rand -hex 16` \
                 and set RINGFOLD_TOKEN to it on every rank"
            ))),
            Self::Address { .. } | Self::Job { .. } => {
                Ok(Secret::from_token(token).same_user_only())
            }
        }
    }

    /// Where the rendezvous may be reached.
    pub fn endpoints(&self, config: &Config) -> Result<Vec<Endpoint>> {
        let (local, addresses) = match self {
            Self::Maker { addresses, .. } => (Some(Endpoint::Local), addresses.clone()),
            Self::Job { .. } => (Some(Endpoint::Local), Vec::new()),
            Self::Address { host, port } => {
                let Some(addresses) = fixed_addresses(host, *port, config.family)? else {
                    let name = HostName::new(host, *port, config.family);
                    return Ok(vec![Endpoint::Host(name)]);
                };
                // Only a local socket tells who is at its other end. The port is tried too, so that an
                // error can say what else listens there.
                let local = Endpoint::LocalName(local_name(host, *port));
                (config.token_text().is_empty().then_some(local), addresses)
            }
        };
        let tcp = addresses.into_iter().map(Endpoint::Tcp);
        Ok(local.into_iter().chain(tcp).collect())
    }

    /// The listeners of the rendezvous, if rank 0 must open it.
    pub fn open(&self, config: &Config) -> Result<Option<Listeners>> {
        let (place, opened) = match self {
            Self::Maker { .. } => return Ok(None),
            Self::Job { identity } => (
                "this job's local socket".to_owned(),
                Listener::local(*identity).map(|listener| vec![listener]),
            ),
            Self::Address { host, port } if is_loopback(host) => {
                let addresses = fixed_addresses(host, *port, config.family)?.unwrap_or_default();
                let name = local_name(host, *port);
                (
                    format!("port {port}"),
                    listen_on_loopback(&addresses, name, config),
                )
            }
            Self::Address { host, port } => {
                let opened = match interfaces::not_excluded(config)? {
                    Some(allowed) => listen_on_some(&allowed, host, *port),
                    None => listener::listen_everywhere(config.family, *port).map(|it| vec![it]),
                };
                (format!("port {port}"), opened)
            }
        };
        let listeners = opened.map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::Join(format!(
                "{place} is in use: by another program, another job, or a second rank 0"
            )),
            _ => Error::Join(format!("rank 0 cannot listen on {place}: {error}")),
        })?;
        Ok(Some(Listeners {
            identity: self.identity(),
            listeners,
            addresses: Vec::new(),
        }))
    }
}

/// Listens on a loopback port, and on the local socket where ranks without a token come.
fn listen_on_loopback(
    addresses: &[SocketAddr],
    name: u64,
    config: &Config,
) -> io::Result<Vec<Listener>> {
    let mut listeners = vec![listener::first_that_binds(addresses, false)?];
    match Listener::local(name) {
        Ok(local) => listeners.push(local),
        Err(error) if config.token_text().is_empty() => return Err(error),
        // With a token, the local socket serves only to tell a rank without one why it is refused.
        Err(_) => {}
    }
    Ok(listeners)
}

/// Listens on the `allowed` interfaces, and at whichever addresses of `host` belong to this host.
fn listen_on_some(allowed: &[Interface], host: &str, port: u16) -> io::Result<Vec<Listener>> {
    let mut addresses = BTreeSet::from_iter(allowed.iter().map(|it| it.address(port)));
    addresses.extend((host, port).to_socket_addrs().into_iter().flatten());
    let mut listeners = Vec::new();
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match Listener::tcp(address, false) {
            Ok(listener) => listeners.push(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => failure = error,
        }
    }
    if listeners.is_empty() {
        return Err(failure);
    }
    Ok(listeners)
}

/// The name of the local socket that belongs to a loopback port. All spellings of `localhost` share one.
fn local_name(host: &str, port: u16) -> u64 {
    let ip = match host.parse().map(|ip: IpAddr| ip.to_canonical()) {
        Ok(IpAddr::V4(ip)) => ip,
        _ => Ipv4Addr::LOCALHOST,
    };
    u64::from_le_bytes(digest(&[b"port", &ip.octets(), &port.to_le_bytes()]))
}

fn is_localhost(host: &str) -> bool {
    ["localhost", "localhost.localdomain", "ip6-localhost"].contains(&host.trim_end_matches('.'))
}

fn is_loopback(host: &str) -> bool {
    is_localhost(host)
        || host
            .parse()
            .is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// The addresses of `host`, unless it is a name that must be looked up.
fn fixed_addresses(
    host: &str,
    port: u16,
    family: Option<Family>,
) -> Result<Option<Vec<SocketAddr>>> {
    if is_localhost(host) {
        return Ok(Some(listener::loopback(family, port)));
    }
    let (ip, interface) = host.split_once('%').unwrap_or((host, ""));
    let Ok(ip) = ip.parse::<IpAddr>() else {
        return Ok(None);
    };
    let mut address = SocketAddr::new(ip.to_canonical(), port);
    if !Family::admits(family, address.ip()) {
        return Err(Error::Join(format!(
            "{host} is not in the family of RINGFOLD_SOCKET_FAMILY"
        )));
    }
    // All ranks may be given the same text. Where it names no interface of this host, each is tried.
    if let SocketAddr::V6(address) = &mut address
        && !interface.is_empty()
    {
        let index = interface.parse().ok().or(interfaces::index_of(interface));
        address.set_scope_id(index.unwrap_or(0));
    }
    Ok(Some(vec![address]))
}

fn split_address(address: &str) -> Result<(String, u16)> {
    let text = address.trim().to_lowercase();
    let parts = text
        .strip_prefix("tcp://")
        .unwrap_or(&text)
        .rsplit_once(':')
        .and_then(|(host, port)| {
            let bracketed = host
                .strip_prefix('[')
                .and_then(|host| host.strip_suffix(']'));
            let host = bracketed.or((!host.contains(':')).then_some(host))?.trim();
            let port = port.trim().parse().ok().filter(|&port| port != 0)?;
            (!host.is_empty()).then(|| (host.to_owned(), port))
        });
    parts.ok_or_else(|| {
        // An id or a token in the wrong place must not end up in a log.
        let may_be_secret = text.len() >= 16 && !text.contains([':', '.']);
        let shown = if may_be_secret {
            "the address".to_owned()
        } else {
            format!("{address:?}")
        };
        Error::Invalid(format!(
            "{shown} is not host:port or [IPv6]:port with a port from 1 to 65535"
        ))
    })
}
