//! The settings that choose among a host's interfaces and addresses.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::types::error::{Error, Result};
use crate::types::names::position;

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// Whether `address` may be used where the setting is `family`.
    pub(crate) fn admits(family: Option<Self>, address: IpAddr) -> bool {
        family.is_none_or(|family| (family == Self::V4) == address.is_ipv4())
    }
}

impl FromStr for Family {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let at = position(
            text,
            "an address family",
            &["AF_INET", "AF_INET6", "IPv4", "IPv6", "4", "6"],
        )?;
        Ok([Self::V4, Self::V6][at % 2])
    }
}

/// A choice of network interfaces in NCCL's syntax: prefixes of names, separated by commas. A leading `^`
/// excludes them, `=` makes them whole names, and `^=` does both. A later name may have marks of its own,
/// as in `^lo,^docker0` or `eth,^eth1`; they hold from there on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceFilter(Vec<InterfacePattern>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct InterfacePattern {
    excludes: bool,
    is_exact: bool,
    name: String,
}

impl InterfacePattern {
    fn matches(&self, interface: &str) -> bool {
        interface == self.name || !self.is_exact && interface.starts_with(&self.name)
    }
}

impl InterfaceFilter {
    pub(crate) fn admits(&self, interface: &str) -> bool {
        let inclusions = || self.0.iter().filter(|it| !it.excludes);
        let is_included = inclusions().count() == 0 || inclusions().any(|it| it.matches(interface));
        is_included && !self.excludes(interface)
    }

    /// Whether a `^` rules it out.
    pub(crate) fn excludes(&self, interface: &str) -> bool {
        self.0.iter().any(|it| it.excludes && it.matches(interface))
    }
}

impl FromStr for InterfaceFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Error::Invalid(format!(
                "{text:?} is not a list of interfaces, such as eth,ib or ^docker"
            ))
        };
        let mut patterns = Vec::new();
        let mut excludes = false;
        let mut is_exact = false;
        // Quotes remain where no shell has read the value, as in a container's list of variables.
        for item in text.trim().trim_matches(['"', '\'']).split(',') {
            let name = item.trim_start_matches(['^', '=', ' ']).trim();
            let marks = &item[..item.len() - item.trim_start_matches(['^', '=', ' ']).len()];
            excludes |= marks.contains('^');
            is_exact |= marks.contains('=');
            // No name has these characters. Windows has names with spaces.
            if name.contains(['^', '=', '*', ';', '"', '\'']) || cfg!(unix) && name.contains(' ') {
                return Err(invalid());
            }
            if !name.is_empty() {
                patterns.push(InterfacePattern {
                    excludes,
                    is_exact,
                    name: name.to_owned(),
                });
            }
        }
        if patterns.is_empty() {
            return Err(invalid());
        }
        Ok(Self(patterns))
    }
}

impl fmt::Display for InterfaceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.0.iter().map(|pattern| {
            let excludes = if pattern.excludes { "^" } else { "" };
            let is_exact = if pattern.is_exact { "=" } else { "" };
            format!("{excludes}{is_exact}{}", pattern.name)
        });
        f.write_str(&Vec::from_iter(items).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interface_filters_follow_nccl() {
        let admitted = |filter: &str| {
            let filter: InterfaceFilter = filter.parse().unwrap();
            ["eth1", "eth10", "ib0"].map(|name| filter.admits(name))
        };
        assert_eq!(admitted("eth1, ib"), [true, true, true]);
        assert_eq!(admitted("=eth1"), [true, false, false]);
        assert_eq!(admitted("^eth1"), [false, false, true]);
        assert_eq!(admitted("^=eth1"), [false, true, true]);
        assert_eq!(admitted("^ib, ^eth10"), [true, false, false]);
        assert_eq!(admitted("\"^ib,eth10\""), [true, false, false]);
        assert_eq!(admitted("=eth1,=ib0"), [true, false, true]);
        assert_eq!(admitted("eth,^=eth1"), [false, true, false]);
    }
}
