//! Where a rank listens, and the addresses that it gives to its peers.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::config::Config;
pub(crate) use super::endpoint::Endpoint;
use super::filter::Family;
pub(crate) use super::interfaces::own_addresses;
use super::interfaces::{self, Interface};
use super::secret::random;
use crate::os::Listener;
use crate::types::error::{Error, Result};

/// How far a job reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Scope {
    /// All ranks are known to be on this host, so nothing listens beyond loopback.
    Host,
    /// Ranks may be anywhere.
    Network,
}

/// The listeners of one rank, or of one rendezvous.
#[derive(Debug, Default)]
pub(crate) struct Listeners {
    /// Tells these listeners from others at the same address, and names their local socket. It is no secret.
    pub identity: u64,
    pub listeners: Vec<Listener>,
    /// Where the TCP listeners may be reached, the best first.
    pub addresses: Vec<SocketAddr>,
}

impl Listeners {
    /// A fresh identity, with no listener yet.
    pub fn new() -> Result<Self> {
        Ok(Self {
            identity: u64::from_le_bytes(random()?),
            ..Self::default()
        })
    }

    pub fn listen_locally(&mut self) -> io::Result<()> {
        self.listeners.push(Listener::local(self.identity)?);
        Ok(())
    }

    /// Listens for TCP as `scope` and the settings ask.
    pub fn listen(&mut self, scope: Scope, config: &Config) -> Result<()> {
        if scope == Scope::Host {
            let on_loopback = |port| first_that_binds(&loopback(config.family, port), false);
            self.addresses = vec![self.bind(config, on_loopback)?];
            return Ok(());
        }
        self.addresses = match config.interfaces {
            Some(_) => self.listen_on_chosen(config)?,
            None => self.listen_on_all(config)?,
        };
        if let Some(ip) = config.advertise {
            self.addresses.iter_mut().for_each(|it| it.set_ip(ip));
        }
        Ok(())
    }

    fn listen_on_chosen(&mut self, config: &Config) -> Result<Vec<SocketAddr>> {
        let bind = |interface: &Interface| {
            let bound = self.bind(config, |port| Listener::tcp(interface.address(port), false))?;
            Ok(SocketAddr::new(interface.ip, bound.port()))
        };
        let outcomes = Vec::from_iter(interfaces::chosen(config)?.iter().map(bind));
        // An address may refuse, as IPv6 does while it checks for duplicates. One that works is enough.
        if outcomes.iter().all(Result::is_err) {
            return outcomes.into_iter().collect();
        }
        Ok(outcomes.into_iter().flatten().collect())
    }

    fn listen_on_all(&mut self, config: &Config) -> Result<Vec<SocketAddr>> {
        let bound = self.bind(config, |port| listen_everywhere(config.family, port))?;
        let ips = match config.advertise {
            Some(ip) => vec![ip],
            None => own_addresses(config)?,
        };
        Ok(ips
            .into_iter()
            .map(|ip| (ip, bound.port()).into())
            .collect())
    }

    /// Opens a listener on the first port that the settings allow and that is free.
    fn bind(
        &mut self,
        config: &Config,
        listen: impl Fn(u16) -> io::Result<Listener>,
    ) -> Result<SocketAddr> {
        let ports = config.ports.clone().unwrap_or(0..=0);
        let in_use = |result: &io::Result<_>| matches!(result, Err(error) if error.kind() == ErrorKind::AddrInUse);
        let listener = ports
            .clone()
            .map(listen)
            .find(|result| !in_use(result))
            .ok_or_else(|| {
                let (first, last) = ports.into_inner();
                Error::Join(format!(
                    "every port from {first} to {last} is in use; widen RINGFOLD_PORTS"
                ))
            })?;
        let listener = listener.map_err(Error::system("listen for peers"))?;
        let address = listener
            .address()
            .map_err(Error::system("listen for peers"))?;
        self.listeners.push(listener);
        Ok(address)
    }
}

/// The loopback addresses that `family` allows.
pub(crate) fn loopback(family: Option<Family>, port: u16) -> Vec<SocketAddr> {
    of_family(
        family,
        port,
        [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
    )
}

/// Listens on every interface, whatever this host's name resolves to.
pub(crate) fn listen_everywhere(family: Option<Family>, port: u16) -> io::Result<Listener> {
    let wildcards = of_family(
        family,
        port,
        [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    );
    first_that_binds(&wildcards, family.is_none())
}

fn of_family(family: Option<Family>, port: u16, ips: [IpAddr; 2]) -> Vec<SocketAddr> {
    ips.into_iter()
        .filter(|&ip| Family::admits(family, ip))
        .map(|ip| (ip, port).into())
        .collect()
}

/// Skips an address of a family that this host lacks. An address that is in use is an error.
pub(crate) fn first_that_binds(addresses: &[SocketAddr], dual_stack: bool) -> io::Result<Listener> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for &address in addresses {
        outcome = Listener::tcp(address, dual_stack);
        if !matches!(&outcome, Err(error) if error.kind() != ErrorKind::AddrInUse) {
            break;
        }
    }
    outcome
}
