//! This host's network interfaces, and which of their addresses a rank gives to its peers.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::config::Config;
use super::filter::Family;
use crate::types::error::{Error, Result};

/// The most addresses that one rank advertises.
const MOST_ADDRESSES: usize = 8;
/// The most interfaces on which a peer's link-local address is tried.
const MOST_SCOPES: usize = 8;

/// How the names of interfaces begin that lead to containers and virtual machines, not to other hosts.
const VIRTUAL: [&str; 8] = [
    "docker", "virbr", "br-", "cni", "lxc", "veth", "cali", "vnet",
];

/// One address of one interface.
#[derive(Clone, Debug)]
pub(super) struct Interface {
    name: String,
    index: u32,
    pub ip: IpAddr,
    is_up: bool,
}

impl Interface {
    /// The address to listen on. A link-local one must name its interface.
    pub fn address(&self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V6(ip) if self.is_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.index).into()
            }
            ip => (ip, port).into(),
        }
    }

    fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// A key that sorts first the addresses that peers are most likely to reach.
    fn preference(&self) -> impl Ord + use<> {
        let is_virtual = VIRTUAL.iter().any(|start| self.name.starts_with(start));
        let is_infiniband = self.name.starts_with("ib");
        (
            !self.is_up,
            is_virtual,
            self.is_link_local(),
            !is_infiniband,
            self.ip.is_ipv6(),
        )
    }
}

fn list() -> Result<Vec<Interface>> {
    let all = if_addrs::get_if_addrs().map_err(Error::system("list the network interfaces"))?;
    let all = all.into_iter().map(|it| Interface {
        ip: it.ip(),
        is_up: it.is_oper_up(),
        index: it.index.unwrap_or(0),
        name: it.name,
    });
    Ok(all.collect())
}

/// The interfaces whose addresses this host advertises, the best first.
pub(super) fn chosen(config: &Config) -> Result<Vec<Interface>> {
    choose(&list()?, config)
}

/// The addresses that this host advertises, the best first.
pub(crate) fn own_addresses(config: &Config) -> Result<Vec<IpAddr>> {
    Ok(chosen(config)?.iter().map(|it| it.ip).collect())
}

/// All interfaces but those that the settings exclude with `^`, or `None` if they exclude none.
pub(super) fn not_excluded(config: &Config) -> Result<Option<Vec<Interface>>> {
    let Some(filter) = &config.interfaces else {
        return Ok(None);
    };
    let mut all = list()?;
    all.retain(|it| Family::admits(config.family, it.ip));
    let count = all.len();
    // No other host can reach loopback, and this host's own name often resolves to it.
    all.retain(|it| it.ip.is_loopback() || !filter.excludes(&it.name));
    Ok((all.len() < count).then_some(all))
}

/// The index of the interface with this name.
pub(super) fn index_of(name: &str) -> Option<u32> {
    let all = list().ok()?;
    let interface = all.iter().find(|it| it.name.eq_ignore_ascii_case(name))?;
    Some(interface.index)
}

/// The indices of the interfaces that may lead to a link-local address, the best first.
pub(super) fn link_scopes() -> Vec<u32> {
    let all = list().unwrap_or_default();
    let mut links = Vec::from_iter(all.iter().filter(|it| it.is_link_local()));
    links.sort_by_key(|it| (it.preference(), has_routable(&all, it), it.index));
    links.dedup_by_key(|it| it.index);
    links.iter().take(MOST_SCOPES).map(|it| it.index).collect()
}

/// Whether `interface` also has an address among `all` that is not link-local.
fn has_routable(all: &[Interface], interface: &Interface) -> bool {
    all.iter()
        .any(|it| it.name == interface.name && !it.is_link_local())
}

/// A wrong choice costs little, because peers try all addresses and know the listener by its identity.
fn choose(all: &[Interface], config: &Config) -> Result<Vec<Interface>> {
    let filter = config.interfaces.as_ref();
    let is_allowed = |it: &&Interface| {
        Family::admits(config.family, it.ip) && filter.is_none_or(|filter| filter.admits(&it.name))
    };
    let allowed = Vec::from_iter(all.iter().filter(is_allowed).cloned());
    let mut chosen = allowed.clone();
    chosen.retain(|it| !(it.is_link_local() && has_routable(&allowed, it)));
    if chosen.iter().any(|it| !it.ip.is_loopback()) {
        chosen.retain(|it| !it.ip.is_loopback());
    }
    if chosen.is_empty() {
        return Err(nothing_matches(all, config));
    }
    chosen.sort_by_key(Interface::preference);
    chosen.truncate(MOST_ADDRESSES);
    Ok(chosen)
}

fn nothing_matches(all: &[Interface], config: &Config) -> Error {
    let filter = match &config.interfaces {
        Some(filter) => format!(" matches \"{filter}\" and"),
        None => String::new(),
    };
    let family = match config.family {
        Some(Family::V4) => "IPv4",
        Some(Family::V6) => "IPv6",
        None => "IP",
    };
    let mut seen = Vec::from_iter(all.iter().map(|it| format!("{} ({})", it.name, it.ip)));
    if seen.is_empty() {
        seen.push("none".to_owned());
    }
    Error::Invalid(format!(
        "no network interface{filter} has an {family} address; this host has: {}",
        seen.join(", ")
    ))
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
            ("cable0", "fe80::7"),
            ("ib0", "10.1.0.2"),
        ];
        let all = all.map(|(name, ip)| Interface {
            name: name.into(),
            index: 1,
            ip: ip.parse().unwrap(),
            is_up: true,
        });
        let mut config = Config::default();
        config.set(name, value)?;
        let ips = Vec::from_iter(choose(&all, &config)?.iter().map(|it| it.ip));
        Ok(format!("{ips:?}"))
    }

    #[test]
    fn real_interfaces_come_before_bridges_and_loopback_only_alone() {
        for (name, value, expected) in [
            (
                "SOCKET_IFNAME",
                "",
                "[10.1.0.2, 10.0.0.2, fd00::2, fe80::7, 172.17.0.1]",
            ),
            ("SOCKET_IFNAME", "lo", "[127.0.0.1]"),
            ("SOCKET_IFNAME", "^lo,^docker0,^eth,^ib", "[fe80::7]"),
            ("SOCKET_FAMILY", "AF_INET6", "[fd00::2, fe80::7]"),
        ] {
            assert_eq!(chosen(name, value).unwrap(), expected);
        }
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
