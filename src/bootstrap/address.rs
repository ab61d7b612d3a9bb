//! The address of a rendezvous: where it listens, how ranks reach it, and which secret it needs.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use serde::{Deserialize, Serialize};

use super::config::{Config, SHORTEST_TOKEN};
use super::endpoint::{Endpoint, HostName};
use super::filter::Family;
use super::interfaces::{self, Interface};
use super::listener::{self, Listeners, Scope};
use super::secret::{Secret, digest};
use crate::os::Listener;
use crate::types::error::{Error, Result};

/// The start of every id. Its last byte changes with the layout of the rest.
const MAGIC: &[u8; 4] = b"RFI2";

/// What an id or a `host:port` stands for.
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
    /// The address in a `host:port`.
    pub fn parse(text: &str) -> Result<Self> {
        let (host, port) = split_address(text)?;
        Ok(Self::Address { host, port })
    }

    /// The bytes of an id, unless there are more than `N`.
    pub fn encode<const N: usize>(&self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let (magic, rest) = bytes.split_at_mut(MAGIC.len());
        magic.copy_from_slice(MAGIC);
        postcard::to_slice(self, rest).ok()?;
        Some(bytes)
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
            Self::Maker { secret, .. } => Ok(secret.with_token(token, config.has_long_token())),
            Self::Address { .. } if config.has_long_token() => Ok(Secret::from_token(token)),
            Self::Address { host, .. } if !is_loopback(host) => Err(Error::Invalid(format!(
                "meeting at {host}, beyond loopback, needs a secret of at least {SHORTEST_TOKEN} characters; \
                 make one with `openssl rand -hex 16` and set RINGFOLD_TOKEN to it on every rank"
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
                ((!config.has_long_token()).then_some(local), addresses)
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
        Err(error) if !config.has_long_token() => return Err(error),
        // With a token, the local socket serves only to tell a rank without one why it is refused.
        Err(_) => {}
    }
    Ok(listeners)
}

/// Listens on the `allowed` interfaces, and at whichever addresses of `host` belong to this host.
fn listen_on_some(allowed: &[Interface], host: &str, port: u16) -> io::Result<Vec<Listener>> {
    let own = BTreeSet::from_iter(allowed.iter().map(|it| it.address(port)));
    // The lookup may be slow, so it comes last: if the port is in use, it is not needed.
    let looked_up = std::iter::once_with(|| (host, port).to_socket_addrs());
    let mut seen = own.clone();
    let named = looked_up.flatten().flatten().filter(|&it| seen.insert(it));
    let addresses = own.into_iter().chain(named);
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
