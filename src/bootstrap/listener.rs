//! Where a rank listens, and the addresses that it gives to its peers.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::config::{Config, Family};
use super::secret::random;
use crate::os::Listener;
use crate::types::error::{Error, Result};

/// The most addresses that one rank advertises.
const MOST_ADDRESSES: usize = 8;

/// How far a job reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Scope {
    /// All ranks are known to be on this host, so nothing listens beyond loopback.
    Host,
    /// Ranks may be anywhere.
    Network,
}

/// Something to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// The local socket of the listeners that is being dialled.
    Local,
    Tcp(SocketAddr),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.write_str("a local socket"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

/// The listeners of one rank, or of one rendezvous.
#[derive(Debug, Default)]
pub(crate) struct Listeners {
    /// Tells this listeners from another at the same address, and names its local socket. It is no secret.
    pub identity: u64,
    pub listeners: Vec<Listener>,
    /// Where the TCP listeners may be reached, the likeliest first.
    pub addresses: Vec<SocketAddr>,
}

impl Listeners {
    /// A listeners with a fresh identity and no listener yet.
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
            let address = self.bind(config, |port| {
                first_that_binds(&loopback(config.family, port), false)
            })?;
            self.addresses = vec![address];
            return Ok(());
        }
        if let Some(interfaces) = config
            .interfaces
            .as_ref()
            .map(|_| own_addresses(config))
            .transpose()?
        {
            // An address may refuse, as IPv6 does while it checks for duplicates. One is enough.
            let bind =
                |&ip: &IpAddr| self.bind(config, |port| Listener::tcp((ip, port).into(), false));
            let bound: Vec<_> = interfaces.iter().map(bind).collect();
            self.addresses = bound.iter().flatten().copied().collect();
            if self.addresses.is_empty() {
                bound.into_iter().collect::<Result<Vec<_>>>()?;
            }
        } else {
            let port = self
                .bind(config, |port| listen_everywhere(config.family, port))?
                .port();
            let ips = config
                .advertise
                .map_or_else(|| own_addresses(config), |ip| Ok(vec![ip]))?;
            self.addresses = ips.into_iter().map(|ip| (ip, port).into()).collect();
        }
        if let Some(ip) = config.advertise {
            self.addresses
                .iter_mut()
                .for_each(|address| address.set_ip(ip));
        }
        Ok(())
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

/// Passes over addresses of a kind that this host lacks, but not over one that is in use.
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

#[derive(Clone, Debug)]
struct Interface {
    name: String,
    ip: IpAddr,
    up: bool,
}

/// The addresses that this host advertises, the likeliest first.
pub(crate) fn own_addresses(config: &Config) -> Result<Vec<IpAddr>> {
    let all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    let all = all.into_iter().map(|it| Interface {
        ip: it.ip(),
        up: it.is_oper_up(),
        name: it.name,
    });
    choose(&all.collect::<Vec<_>>(), config)
}

/// The addresses to advertise, the likeliest first. A wrong guess costs little: peers try them all, and
/// know the listeners by its identity.
fn choose(all: &[Interface], config: &Config) -> Result<Vec<IpAddr>> {
    let usable = |interface: &&Interface| {
        !matches!(interface.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
            && Family::admits(config.family, interface.ip)
            && config
                .interfaces
                .as_ref()
                .is_none_or(|filter| filter.admits(&interface.name))
    };
    let mut chosen: Vec<_> = all.iter().filter(usable).collect();
    if chosen.iter().any(|interface| !interface.ip.is_loopback()) {
        chosen.retain(|interface| !interface.ip.is_loopback());
    }
    chosen.sort_by_key(|Interface { name, ip, up }| {
        let is_bridge = ["docker", "virbr", "br-", "cni", "lxc"]
            .iter()
            .any(|bridge| name.starts_with(bridge));
        (!up, is_bridge, !name.starts_with("ib"), ip.is_ipv6())
    });
    if chosen.is_empty() {
        let filter = config
            .interfaces
            .as_ref()
            .map(|filter| format!(" matches \"{filter}\" and"));
        let family = config.family.map_or(
            "IP",
            |family| if family == Family::V4 { "IPv4" } else { "IPv6" },
        );
        let seen: Vec<_> = all
            .iter()
            .map(|interface| format!("{} ({})", interface.name, interface.ip))
            .collect();
        return Err(Error::Invalid(format!(
            "no network interface{} has an {family} address; this host has: {}",
            filter.unwrap_or_default(),
            if seen.is_empty() {
                "none".to_owned()
            } else {
                seen.join(", ")
            },
        )));
    }
    Ok(chosen
        .iter()
        .take(MOST_ADDRESSES)
        .map(|interface| interface.ip)
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(name: &str, value: &str) -> Result<String> {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth0", "fe80::1"),
            ("eth0", "fd00::2"),
            ("eth0", "10.0.0.2"),
            ("ib0", "10.1.0.2"),
        ];
        let all = all.map(|(name, ip)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            up: true,
        });
        let mut config = Config::default();
        config.set(name, value)?;
        Ok(format!("{:?}", choose(&all, &config)?))
    }

    #[test]
    fn real_interfaces_come_before_bridges_and_loopback_only_alone() {
        assert_eq!(
            chosen("SOCKET_IFNAME", "").unwrap(),
            "[10.1.0.2, 10.0.0.2, fd00::2, 172.17.0.1]"
        );
        assert_eq!(chosen("SOCKET_IFNAME", "lo").unwrap(), "[127.0.0.1]");
        assert_eq!(chosen("SOCKET_FAMILY", "AF_INET6").unwrap(), "[fd00::2]");
    }

    #[test]
    fn a_filter_that_matches_nothing_lists_the_interfaces() {
        let message = chosen("SOCKET_IFNAME", "=eth").unwrap_err().to_string();
        assert!(
            message.contains("\"=eth\"") && message.contains("ib0 (10.1.0.2)"),
            "{message}"
        );
    }
}
