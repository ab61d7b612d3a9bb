//! Settings, and how they are read from text.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU8;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use super::filter::{Family, InterfaceFilter};
use crate::types::call::{Algorithm, Collective};
use crate::types::error::{Error, Result};
use crate::types::names::position;

/// A communicator's settings. Each field names the variable that [`Config::from_env`] reads for it.
///
/// ```
/// let mut config = ringfold::Config::default();
/// config.timeout = std::time::Duration::from_secs(90);
/// config.set("RINGFOLD_SOCKET_IFNAME", "^docker")?;
/// # Ok::<(), ringfold::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// `RINGFOLD_ALGO`: the algorithm for every collective that has it; `None` selects for each call.
    /// It must be equal on all ranks.
    pub algorithm: Option<Algorithm>,
    /// Algorithms for single collectives, which outrank `algorithm`. They must be equal on all ranks.
    pub algorithm_for: Vec<(Collective, Algorithm)>,
    /// `RINGFOLD_TIMEOUT`: how long joining, or a call that makes no progress, may wait.
    pub timeout: Duration,
    /// `RINGFOLD_SILENCE`: how long a rank's machine may fail to answer before the rank is lost. A shorter
    /// `timeout` holds in its place.
    pub silence: Duration,
    /// `RINGFOLD_SOCKET_IFNAME`: the network interfaces to listen on.
    pub interfaces: Option<InterfaceFilter>,
    /// `RINGFOLD_SOCKET_FAMILY`: the one version of IP to use.
    pub family: Option<Family>,
    /// `RINGFOLD_SOCKETS`: the TCP connections that share each link's data, up to 16. `None` takes up to four
    /// between machines that have cores to spare. Of two ranks' values, the lower holds.
    pub sockets: Option<NonZeroU8>,
    /// `RINGFOLD_PORTS`: the TCP ports to listen on; `None` lets the system choose.
    pub ports: Option<RangeInclusive<u16>>,
    /// `RINGFOLD_ADVERTISE`: the address at which peers reach this rank, if no interface shows it.
    pub advertise: Option<IpAddr>,
    /// Whether ranks on one host share memory. `RINGFOLD_SHM_DISABLE=1` turns it off.
    pub shared_memory: bool,
    /// `RINGFOLD_HOSTID`: ranks whose values differ are treated as being on different hosts.
    pub host_id: Option<String>,
    /// `RINGFOLD_TOKEN`: the secret of a job that meets at a `host:port`, of 16 characters or more. An id that
    /// is made with a token admits only ranks that have the token too.
    pub token: Option<Token>,
    /// `RINGFOLD_ENCRYPTION`: whether data between hosts are encrypted. If not, they carry a checksum. It
    /// must be equal on all ranks.
    pub encryption: bool,
    /// The ordinal of this rank's CUDA device.
    pub device: Option<usize>,
    /// Whether GPUs reach each other's memory directly. `RINGFOLD_P2P_DISABLE=1` turns it off.
    pub peer_access: bool,
    /// `RINGFOLD_GPU_WAIT`: what waits for peers on the GPU.
    pub gpu_wait: GpuWait,
    /// `RINGFOLD_GPU_BUFFER`: the most bytes of GPU slots for the messages from one peer. The lowest of all
    /// ranks' values holds.
    pub gpu_buffer: usize,
    /// `RINGFOLD_PACK_BYTES`: the size up to which buffers are packed into one message. It must be equal
    /// on all ranks.
    pub pack_threshold: usize,
    /// `RINGFOLD_MESSAGE_LIMIT`: the largest length, in bytes, that a peer may announce.
    pub message_limit: usize,
    /// `RINGFOLD_TRACE`: a directory to write a timeline of this rank's calls in.
    pub trace: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            algorithm: None,
            algorithm_for: Vec::new(),
            timeout: Duration::from_secs(30 * 60),
            silence: Duration::from_secs(60),
            interfaces: None,
            family: None,
            sockets: None,
            ports: None,
            advertise: None,
            shared_memory: true,
            host_id: None,
            token: None,
            encryption: true,
            device: None,
            peer_access: true,
            gpu_wait: GpuWait::Auto,
            gpu_buffer: 64 << 20,
            pack_threshold: 32 << 10,
            message_limit: 1 << 30,
            trace: None,
        }
    }
}

impl Config {
    /// The names that [`Config::set`] takes, without their prefix.
    pub const NAMES: &'static [&'static str] = &[
        "ALGO",
        "TIMEOUT",
        "SILENCE",
        "SOCKET_IFNAME",
        "SOCKET_FAMILY",
        "SOCKETS",
        "PORTS",
        "ADVERTISE",
        "SHM_DISABLE",
        "HOSTID",
        "TOKEN",
        "ENCRYPTION",
        "P2P_DISABLE",
        "GPU_WAIT",
        "GPU_BUFFER",
        "PACK_BYTES",
        "MESSAGE_LIMIT",
        "TRACE",
    ];

    /// The defaults, changed by the `RINGFOLD_*` variables that are set.
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default();
        config.read_env()?;
        Ok(config)
    }

    /// Applies the `RINGFOLD_*` variables that are set on top of these settings. An unknown one gets a warning,
    /// or an error if it is a misspelling of `RINGFOLD_TOKEN` or `RINGFOLD_SOCKET_IFNAME`.
    pub fn read_env(&mut self) -> Result<()> {
        check_variable_names()?;
        Self::NAMES
            .iter()
            .map(|name| format!("RINGFOLD_{name}"))
            .try_for_each(|name| {
                variable(&name)?.map_or(Ok(()), |value| self.set(&name, &value)) //
            })
    }

    /// Changes one setting. `name` is one of [`Config::NAMES`], bare or after `RINGFOLD_` or `NCCL_`, and
    /// an error quotes it as given. A blank `value` changes nothing.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let upper = name.trim().to_uppercase();
        let bare = ["RINGFOLD_", "NCCL_"]
            .iter()
            .find_map(|prefix| upper.strip_prefix(prefix));
        let bare = Self::NAMES[position(bare.unwrap_or(&upper), "a setting", Self::NAMES)?];
        self.apply(bare, value.trim())
            .map_err(|error| Error::Invalid(format!("{name}: {error}")))
    }

    fn apply(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            _ if value.is_empty() => {}
            "ALGO" => self.algorithm = algorithm(value)?,
            "TIMEOUT" => self.timeout = seconds(value)?,
            "SILENCE" => self.silence = seconds(value)?,
            "SOCKET_IFNAME" => self.interfaces = Some(value.parse()?),
            "SOCKET_FAMILY" => self.family = Some(value.parse()?),
            "SOCKETS" => self.sockets = sockets(value)?,
            "PORTS" => self.ports = Some(ports(value)?),
            "ADVERTISE" => self.advertise = Some(ip_address(value)?),
            "SHM_DISABLE" => self.shared_memory = !switch(value)?,
            "HOSTID" => self.host_id = Some(value.to_owned()),
            "TOKEN" => self.token = Some(value.into()),
            "ENCRYPTION" => self.encryption = switch(value)?,
            "P2P_DISABLE" => self.peer_access = !switch(value)?,
            "GPU_WAIT" => self.gpu_wait = value.parse()?,
            "GPU_BUFFER" => self.gpu_buffer = bytes(value)?,
            "PACK_BYTES" => self.pack_threshold = bytes(value)?,
            "MESSAGE_LIMIT" => self.message_limit = bytes(value)?,
            "TRACE" => self.trace = Some(value.into()),
            _ => return Err(expected(name, "a setting")),
        }
        Ok(())
    }

    /// The timeout, short enough to add to any instant.
    pub(crate) fn checked_timeout(&self) -> Result<Duration> {
        if self.timeout.is_zero() {
            return Err(Error::Invalid("the timeout must be above zero".into()));
        }
        Ok(self.timeout.min(LONGEST_WAIT))
    }

    /// The token, or nothing if none is set.
    pub(crate) fn token_text(&self) -> &str {
        self.token.as_ref().map_or("", |token| &token.0)
    }

    /// Whether the token is long enough to be a job's only secret.
    pub(crate) fn has_long_token(&self) -> bool {
        self.token_text().chars().count() >= SHORTEST_TOKEN
    }

    /// The algorithm that these settings force on a collective.
    pub(crate) fn forced(&self, collective: Collective) -> Option<Algorithm> {
        self.algorithm_for
            .iter()
            .find(|pair| pair.0 == collective)
            .map(|pair| pair.1)
            .or(self.algorithm)
    }

    /// The settings that all ranks must share.
    pub(crate) fn shared_settings(&self) -> Vec<String> {
        vec![
            format!("Ringfold {}", env!("CARGO_PKG_VERSION")),
            format!(
                "RINGFOLD_ALGO={}",
                self.algorithm.map_or("auto", Algorithm::name)
            ),
            format!(
                "algorithms for single collectives (NCCL_ALGO) {:?}",
                self.algorithm_for
            ),
            format!("RINGFOLD_PACK_BYTES={}", self.pack_threshold),
            format!("RINGFOLD_ENCRYPTION={}", u8::from(self.encryption)),
        ]
    }
}

/// Fails if the environment has a misspelling of `RINGFOLD_TOKEN` or `RINGFOLD_SOCKET_IFNAME`, and warns of other
/// unknown `RINGFOLD_` variables. [`Config::from_env`] does this too.
pub fn check_variable_names() -> Result<()> {
    super::variables::check(Config::NAMES)
}

/// A token with fewer characters is too easy to guess.
pub(crate) const SHORTEST_TOKEN: usize = 16;

pub(crate) const MOST_SOCKETS: u8 = 16;

/// Ten years.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// An environment variable, trimmed; `None` if it is unset or blank.
pub(crate) fn variable(name: &str) -> Result<Option<String>> {
    let Some(value) = std::env::var_os(name) else {
        return Ok(None);
    };
    let value = value
        .to_str()
        .ok_or_else(|| Error::Invalid(format!("{name} is not valid UTF-8")))?
        .trim();
    Ok((!value.is_empty()).then(|| value.to_owned()))
}

fn expected(value: &str, what: &str) -> Error {
    Error::Invalid(format!("{value:?} is not {what}"))
}

fn algorithm(value: &str) -> Result<Option<Algorithm>> {
    let built_in = Algorithm::ALL
        .iter()
        .copied()
        .filter(|&algorithm| algorithm != Algorithm::Custom);
    let choices: Vec<_> = [None].into_iter().chain(built_in.map(Some)).collect();
    let names: Vec<_> = choices
        .iter()
        .map(|choice| choice.map_or("auto", Algorithm::name))
        .collect();
    Ok(choices[position(value, "an algorithm", &names)?])
}

fn seconds(value: &str) -> Result<Duration> {
    let number = value
        .trim_end_matches(['s', 'S'])
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|&number| number > 0.0);
    let number = number.ok_or_else(|| expected(value, "a number of seconds above zero"))?;
    Ok(Duration::try_from_secs_f64(number).unwrap_or(Duration::MAX))
}

fn switch(value: &str) -> Result<bool> {
    Ok(position(
        value,
        "a switch",
        &["0", "1", "false", "true", "no", "yes", "off", "on"],
    )? % 2
        == 1)
}

fn ip_address(value: &str) -> Result<IpAddr> {
    let address = value.trim_matches(['[', ']']);
    // The interface after a `%` means nothing to peers.
    let address = address
        .split('%')
        .next()
        .and_then(|ip| ip.parse::<IpAddr>().ok());
    address
        .filter(|ip| !ip.is_unspecified())
        .ok_or_else(|| expected(value, "the IP address of a host"))
}

fn sockets(value: &str) -> Result<Option<NonZeroU8>> {
    match value.parse::<NonZeroU8>() {
        Ok(count) if count.get() <= MOST_SOCKETS => Ok(Some(count)),
        _ if value.eq_ignore_ascii_case("auto") => Ok(None),
        _ => Err(expected(
            value,
            &format!("auto, or a number from 1 to {MOST_SOCKETS}"),
        )),
    }
}

fn ports(value: &str) -> Result<RangeInclusive<u16>> {
    let (first, last) = value.split_once(['-', ':']).unwrap_or((value, value));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err(expected(
            value,
            "a port or a range of ports, such as 50000-50100",
        )),
    }
}

fn bytes(value: &str) -> Result<usize> {
    crate::types::names::bytes(value)
        .map_err(|_| expected(value, "a number of bytes up to 1T, such as 65536 or 64K"))
}

/// What waits for peers on the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuWait {
    /// The kernel spins where that is safe, and the stream waits elsewhere.
    Auto,
    /// The kernel spins, even on a shared GPU and among the threads of one process. All ranks must ask for it.
    Kernel,
    /// The stream waits, and the kernel is launched once for each round.
    Stream,
}

impl FromStr for GpuWait {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let at = position(
            text,
            "a way to wait on the GPU",
            &["auto", "kernel", "stream"],
        )?;
        Ok([Self::Auto, Self::Kernel, Self::Stream][at])
    }
}

/// A job's shared secret. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(pub(crate) String);

impl From<&str> for Token {
    fn from(text: &str) -> Self {
        Self(text.trim().to_owned())
    }
}

impl From<String> for Token {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_people_type_them() {
        let mut config = Config::default();
        for (name, value) in [
            ("RINGFOLD_ALGO", " Halving_Doubling\r\n"),
            ("timeout", "2.5 s"),
            ("NCCL_SOCKET_FAMILY", "af_inet6"),
            ("RINGFOLD_PORTS", "5000 - 5010"),
            ("RINGFOLD_SOCKETS", "Auto"),
            ("RINGFOLD_SOCKETS", " 3"),
            ("RINGFOLD_ADVERTISE", "[fd00::1]"),
            ("NCCL_SHM_DISABLE", "True"),
            ("RINGFOLD_P2P_DISABLE", "0"),
            ("RINGFOLD_PACK_BYTES", "64 KiB"),
            ("RINGFOLD_MESSAGE_LIMIT", " "),
            ("RINGFOLD_TOKEN", "hunter2\n"),
        ] {
            config.set(name, value).unwrap();
        }
        let expected = Config {
            algorithm: Some(Algorithm::HalvingDoubling),
            timeout: Duration::from_millis(2500),
            family: Some(Family::V6),
            ports: Some(5000..=5010),
            sockets: NonZeroU8::new(3),
            advertise: "fd00::1".parse().ok(),
            shared_memory: false,
            pack_threshold: 65536,
            token: Some("hunter2".into()),
            ..Config::default()
        };
        assert_eq!(config, expected);
        assert!(!format!("{config:?}").contains("hunter2"));
    }

    #[test]
    fn a_bad_value_is_quoted_with_its_variable() {
        for (name, value) in [
            ("NCCL_ALGO", "custom"),
            ("RINGFOLD_TIMEOUT", "0"),
            ("RINGFOLD_TIMEOUT", "NaN"),
            ("RINGFOLD_PORTS", "9-3"),
            ("RINGFOLD_SOCKETS", "0"),
            ("RINGFOLD_SOCKETS", "17"),
            ("RINGFOLD_SOCKET_IFNAME", "^="),
            ("RINGFOLD_SOCKET_IFNAME", "^lo;docker0"),
            ("RINGFOLD_SOCKET_IFNAME", "^docker*"),
            ("RINGFOLD_ADVERTISE", "0.0.0.0"),
            ("RINGFOLD_SHM_DISABLE", "2"),
            ("RINGFOLD_PACK_BYTES", "99999999999999G"),
        ] {
            let message = Config::default().set(name, value).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("{name}: {value:?} is not")),
                "{message}"
            );
        }
    }
}
