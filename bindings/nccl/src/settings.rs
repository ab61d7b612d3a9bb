//! NCCL's variables, from the environment and from its configuration files.

use std::collections::HashMap;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::LazyLock;

use ringfold::{Algorithm, Collective, Config, Error, Result};

/// 2.28.9: new enough for every classic feature that clients test for, and too old for them to expect windows.
const VERSION: c_int = 22809;

/// The variables that mean the same, in the same syntax, as their `RINGFOLD_` twins.
const TWINS: [&str; 5] = [
    "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SHM_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_HOSTID",
];

/// The settings in the user's file, and beneath them those in the system's.
static FILES: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let named = std::env::var_os("NCCL_CONF_FILE")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from);
    let own = named.or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
    let texts = [Some("/etc/nccl.conf".into()), own]
        .into_iter()
        .flatten()
        .flat_map(std::fs::read);
    texts
        .flat_map(|text| assignments(&String::from_utf8_lossy(&text)))
        .collect()
});

fn assignments(text: &str) -> Vec<(String, String)> {
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(|line| !line.trim().starts_with('#'));
    let pairs = lines.filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name.trim().to_uppercase(), value.to_owned()))
        .collect()
}

/// A variable's value, trimmed; `None` if it is unset or blank.
pub fn variable(name: &str) -> Result<Option<String>> {
    let value = std::env::var_os(name)
        .map(|value| value.into_string())
        .transpose();
    let value = value.map_err(|_| Error::Invalid(format!("{name} is not valid UTF-8")))?;
    let value = value
        .as_ref()
        .or_else(|| FILES.get(name))
        .map(|value| value.trim());
    Ok(value.filter(|value| !value.is_empty()).map(String::from))
}

/// The settings for a new communicator. A `RINGFOLD_` variable outranks its `NCCL_` twin.
pub fn config() -> Result<Config> {
    crate::log::start();
    let mut config = Config::default();
    for name in TWINS {
        config.set(name, &variable(name)?.unwrap_or_default())?;
    }
    config.read_env()?;
    if let (Some(text), None) = (variable("NCCL_ALGO")?, config.algorithm) {
        config.algorithm_for =
            algorithms(&text).map_err(|problem| Error::Invalid(format!("NCCL_ALGO: {problem}")))?;
    }
    Ok(config)
}

/// Whether a communicator blocks, given what the program asked for.
pub fn blocking(asked: bool) -> Result<bool> {
    match variable("NCCL_COMM_BLOCKING")?.as_deref() {
        None => Ok(asked),
        Some(value @ ("0" | "1")) => Ok(value == "1"),
        Some(value) => Err(Error::Invalid(format!(
            "NCCL_COMM_BLOCKING: {value:?} is not 0 or 1"
        ))),
    }
}

/// The version of NCCL to report.
pub fn version() -> Result<c_int> {
    let Some(text) = variable("RINGFOLD_NCCL_VERSION")? else {
        return Ok(VERSION);
    };
    let numbers: Option<Vec<u16>> = text
        .split('.')
        .map(|number| number.trim().parse().ok())
        .collect();
    match numbers.as_deref() {
        Some(&[code @ 20900..=u16::MAX]) => Ok(code.into()),
        Some(&[major @ 2..10, minor @ 0..100, patch @ 0..100]) => {
            Ok(c_int::from(major) * 10000 + c_int::from(minor * 100 + patch))
        }
        _ => Err(Error::Invalid(format!(
            "RINGFOLD_NCCL_VERSION: {text:?} is not like 2.28.9 or 22809"
        ))),
    }
}

/// The collectives whose algorithm NCCL lets users choose.
const COLLECTIVES: [(&str, Collective); 5] = [
    ("broadcast", Collective::Broadcast),
    ("reduce", Collective::Reduce),
    ("allgather", Collective::AllGather),
    ("reducescatter", Collective::ReduceScatter),
    ("allreduce", Collective::AllReduce),
];

/// NCCL's algorithms. Only the first two exist here.
const ALGORITHMS: [&str; 7] = [
    "ring",
    "tree",
    "pat",
    "nvls",
    "nvlstree",
    "collnetchain",
    "collnetdirect",
];

/// Reads a value such as `ring;allreduce:^ring`. A list that leaves one of ring and tree forces that one,
/// and a list that leaves both forces nothing.
fn algorithms(text: &str) -> Result<Vec<(Collective, Algorithm)>, String> {
    let text = text.to_lowercase();
    let mut allowed = [[true; 2]; COLLECTIVES.len()];
    for clause in text
        .split(';')
        .map(str::trim)
        .filter(|clause| !clause.is_empty())
    {
        let (targets, list) = match clause.split_once(':') {
            Some((name, list)) => {
                let at = position(name, &COLLECTIVES.map(|(name, _)| name))?;
                (&mut allowed[at..=at], list.trim())
            }
            None => (&mut allowed[..], clause),
        };
        let (excludes, list) = list
            .strip_prefix('^')
            .map_or((false, list), |list| (true, list));
        let named = list.split(',').filter(|name| !name.trim().is_empty());
        let named = named
            .map(|name| position(name, &ALGORITHMS))
            .collect::<Result<Vec<_>, _>>()?;
        targets.fill([0, 1].map(|algorithm| named.contains(&algorithm) != excludes));
    }
    let force = |(&(name, collective), allowed): (&(&str, Collective), [bool; 2])| match allowed {
        [true, true] => None,
        [true, false] => Some(Ok((collective, Algorithm::Ring))),
        [false, true] => Some(Ok((collective, Algorithm::Tree))),
        [false, false] => Some(Err(format!(
            "{text:?} leaves {name} neither ring nor tree, which Ringfold has"
        ))),
    };
    COLLECTIVES.iter().zip(allowed).filter_map(force).collect()
}

fn position(word: &str, words: &[&str]) -> Result<usize, String> {
    let found = words.iter().position(|known| *known == word.trim());
    found.ok_or_else(|| format!("{:?} is not one of {}", word.trim(), words.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn algorithm_lists_follow_nccl() {
        let forced = |text| {
            let forced = algorithms(text).unwrap();
            let of = |collective| {
                forced
                    .iter()
                    .find(|pair| pair.0 == collective)
                    .map(|pair| pair.1.name())
            };
            [Collective::Broadcast, Collective::AllReduce]
                .map(|collective| of(collective).unwrap_or("auto"))
        };
        assert_eq!(forced("Ring"), ["ring", "ring"]);
        assert_eq!(forced("Tree , NVLS"), ["tree", "tree"]);
        assert_eq!(forced("ring,tree"), ["auto", "auto"]);
        assert_eq!(forced("^NVLS,NVLSTree"), ["auto", "auto"]);
        assert_eq!(forced("ring; AllReduce: tree;"), ["ring", "tree"]);
        assert_eq!(forced("allreduce:^tree"), ["auto", "ring"]);
        for (text, complaint) in [
            ("rign", "\"rign\" is not"),
            ("scan:ring", "\"scan\" is not"),
            ("nvls", "neither"),
            ("^ring,tree", "neither"),
        ] {
            assert!(algorithms(text).unwrap_err().contains(complaint), "{text}");
        }
    }

    #[test]
    fn configuration_files_are_read_as_people_write_them() {
        let read = assignments(
            "\u{feff}# NCCL_DEBUG=INFO\r\n\r\n nccl_socket_ifname = ^=lo\r\nnonsense\n",
        );
        assert_eq!(
            read,
            [("NCCL_SOCKET_IFNAME".to_owned(), " ^=lo".to_owned())]
        );
    }
}
