//! The `STAND_IN_*` environment variables.

use std::str::FromStr;

use crate::status::{Result, Status};

#[derive(Clone, Copy, Default, PartialEq)]
enum Peers {
    #[default]
    All,
    None,
    Pairs,
}

#[derive(Default)]
pub struct Settings {
    pub devices: usize,
    pub seed: u64,
    /// Hardware queues per device, or 0 to give each stream its own.
    pub queues: usize,
    /// How many operations a queue holds before it blocks the caller.
    pub depth: usize,
    pub no_ipc: bool,
    pub no_stream_waits: bool,
    pub strict: bool,
    /// Whether work waits until the host asks about any.
    pub lazy: bool,
    /// An entry point, and which call of it fails, counting from 1.
    pub fail: Option<(String, u64)>,
    pub stall_ms: u64,
    peers: Peers,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            devices: read("DEVICES", "0 to 64", |text| {
                number(text).filter(|&n| n <= 64)
            })?
            .unwrap_or(4),
            seed: read("SEED", "a number", number)?.unwrap_or(0),
            queues: read("QUEUES", "a number", number)?.unwrap_or(0),
            depth: read("QUEUE_DEPTH", "a number", number)?.unwrap_or(usize::MAX),
            no_ipc: switch("NO_IPC")?,
            no_stream_waits: switch("NO_STREAM_WAITS")?,
            strict: switch("STRICT")?,
            lazy: switch("LAZY")?,
            fail: read("FAIL", "cuName:nth", |text| {
                let (name, nth) = text.split_once(':')?;
                Some((
                    name.trim().to_owned(),
                    number(nth.trim()).filter(|&n| n > 0)?,
                ))
            })?,
            stall_ms: read("STALL_MS", "a number", number)?.unwrap_or(5000),
            peers: read("PEERS", "all, none or pairs", |text| match text {
                "all" => Some(Peers::All),
                "none" => Some(Peers::None),
                "pairs" => Some(Peers::Pairs),
                _ => None,
            })?
            .unwrap_or_default(),
        })
    }

    pub fn can_access_peer(&self, device: usize, peer: usize) -> bool {
        let linked =
            self.peers == Peers::All || self.peers == Peers::Pairs && device / 2 == peer / 2;
        linked && device != peer
    }
}

fn read<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let text = std::env::var_os(format!("STAND_IN_{name}")).unwrap_or_default();
    let text = text.to_string_lossy().trim().to_lowercase();
    let refuse = || {
        Status::InvalidValue.because(format!("STAND_IN_{name} is {text:?}; expected {expected}"))
    };
    if text.is_empty() {
        Ok(None)
    } else {
        parse(&text).map(Some).ok_or_else(refuse)
    }
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn switch(name: &str) -> Result<bool> {
    let value = read(name, "0 or 1", |text| match text {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    })?;
    Ok(value.unwrap_or(false))
}
