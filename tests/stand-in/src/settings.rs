//! The `STAND_IN_*` environment variables, and the two of CUDA's own that the stand-in honours.

use std::str::FromStr;
use std::time::Duration;

use crate::ptx::Mutation;
use crate::status::{Result, Status};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Peers {
    #[default]
    All,
    None,
    Pairs,
    /// All claim access, but no byte crosses.
    Broken,
}

/// What one multiprocessor holds at once.
pub const THREADS_PER_MULTIPROCESSOR: u32 = 2048;
pub const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

#[derive(Default)]
pub struct Settings {
    pub devices: usize,
    pub seed: u64,
    pub multiprocessors: u32,
    /// How many blocks a device holds at once, if fewer than its multiprocessors allow.
    pub resident_blocks: usize,
    pub weak_memory: bool,
    pub mutation: Option<Mutation>,
    /// How long a kernel may run on a device that drives a display.
    pub watchdog: Option<Duration>,
    /// Whether a load or a free holds the context's lock until the device has drained.
    pub context_lock: bool,
    pub no_host_register: bool,
    /// Whether the driver shuts down before the program's own exit handlers run.
    pub exit_errors: bool,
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
    pub peers: Peers,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let cuda = |name| number::<usize>(std::env::var(name).ok()?.trim());
        let connections = cuda("CUDA_DEVICE_MAX_CONNECTIONS");
        let blocking = cuda("CUDA_LAUNCH_BLOCKING") == Some(1);
        Ok(Self {
            devices: read("DEVICES", "0 to 64", |text| {
                number(text).filter(|&n| n <= 64)
            })?
            .unwrap_or(4),
            seed: read("SEED", "a number", number)?.unwrap_or(0),
            multiprocessors: read("SMS", "1 to 1024", |text| {
                number(text).filter(|n| (1..=1024).contains(n))
            })?
            .unwrap_or(2),
            resident_blocks: read("RESIDENT_BLOCKS", "1 or more", |text| {
                number(text).filter(|&n| n > 0)
            })?
            .unwrap_or(usize::MAX),
            weak_memory: switch("WEAK")?,
            mutation: read("WEAKEN", "a number from 1, or text", Mutation::parse)?,
            watchdog: read("WATCHDOG_MS", "a number", number)?.map(Duration::from_millis),
            context_lock: switch("CONTEXT_LOCK")?,
            no_host_register: switch("NO_HOST_REGISTER")?,
            exit_errors: switch("EXIT_ERRORS")?,
            queues: read("QUEUES", "a number", number)?
                .or(connections)
                .unwrap_or(0),
            depth: read("QUEUE_DEPTH", "a number", number)?.unwrap_or(if blocking {
                0
            } else {
                usize::MAX
            }),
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
            peers: read("PEERS", "all, none, pairs or broken", |text| match text {
                "all" => Some(Peers::All),
                "none" => Some(Peers::None),
                "pairs" => Some(Peers::Pairs),
                "broken" => Some(Peers::Broken),
                _ => None,
            })?
            .unwrap_or_default(),
        })
    }

    pub fn can_access_peer(&self, device: usize, peer: usize) -> bool {
        let linked = match self.peers {
            Peers::All | Peers::Broken => true,
            Peers::Pairs => device / 2 == peer / 2,
            Peers::None => false,
        };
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
