//! How ranks name the place where they meet.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::address::RendezvousAddress;
use super::config::Config;
use super::listener::{Listeners, Scope};
use super::rendezvous::server::RendezvousServer;
use super::secret::{Secret, digest};
use crate::os;
use crate::types::error::{Error, Result};

/// Where the ranks of a new communicator meet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Meeting {
    /// Wherever the id says.
    Id(UniqueId),
    /// At `host:port`, where rank 0 listens. Without [`Config::token`], the host must be loopback, and
    /// only processes of the same user can join.
    Address(String),
}

impl Meeting {
    pub(crate) fn address(&self) -> Result<RendezvousAddress> {
        match self {
            Self::Id(id) => RendezvousAddress::decode(&id.0).ok_or_else(|| {
                Error::Invalid(
                    "the id is damaged, or was not made by this release of Ringfold".into(),
                )
            }),
            Self::Address(text) => RendezvousAddress::parse(text),
        }
    }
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
        RendezvousAddress::parse(address)?
            .encode()
            .map(Self)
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
        .encode()
        .map(Self)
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

    /// An id for ranks on this host that have the token in `config`. Unless it is long, they must be of this user.
    pub(super) fn for_this_user(config: &Config) -> Result<Self> {
        Self::host(Scope::Host, Secret::random()?.same_user_only(), config)
    }

    /// Starts a rendezvous on a thread of this process, and returns its id.
    fn host(scope: Scope, secret: Secret, config: &Config) -> Result<Self> {
        let (id, listeners, secret) = Self::listen(scope, secret, config)?;
        RendezvousServer::start(listeners, secret, config.checked_timeout()?)?.detach();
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
            .find_map(|count| with_addresses(count).encode().map(Self))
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
