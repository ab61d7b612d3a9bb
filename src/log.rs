//! A log for programs that have no `tracing` subscriber of their own, such as those in C and Python.
//!
//! Joining calls [`from_env`], so setting `RINGFOLD_LOG=info` is all that it takes. A process has one
//! subscriber: whoever comes first provides it, and the functions here then do nothing.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::os;
use crate::types::error::{Error, Result};
use crate::types::names::position;

const LEVELS: [(&str, LevelFilter); 6] = [
    ("off", LevelFilter::OFF),
    ("error", LevelFilter::ERROR),
    ("warn", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
    ("trace", LevelFilter::TRACE),
];

/// Tells the user of trouble that no call can return, whether or not the program collects logs.
pub(crate) fn warn(message: &str) {
    tracing::warn!("{message}");
    _ = std::io::stderr().write_all(format!("ringfold: {message}\n").as_bytes());
}

/// Starts a log on standard error if `RINGFOLD_LOG` names a level. Any other value is an error.
pub fn from_env() -> Result<()> {
    let value = std::env::var_os("RINGFOLD_LOG").unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim().is_empty() {
        return Ok(());
    }
    let level =
        parse_level(&value).map_err(|error| Error::Invalid(format!("RINGFOLD_LOG: {error}")))?;
    start(level, std::io::stderr());
    Ok(())
}

/// The level that a value of `RINGFOLD_LOG` names.
pub fn parse_level(text: &str) -> Result<LevelFilter> {
    let index = position(text, "a level", &LEVELS.map(|(name, _)| name))?;
    Ok(LEVELS[index].1)
}

/// Writes the events of Ringfold and its bindings, from `level` up, to `writer`, a line at a time.
pub fn start(level: LevelFilter, writer: impl Write + Send + 'static) {
    if level == LevelFilter::OFF {
        return;
    }
    let lines = tracing_subscriber::fmt()
        .with_max_level(level)
        .log_internal_errors(false)
        .with_writer(Mutex::new(writer))
        .finish();
    let ours = Targets::new()
        .with_target("ringfold", level)
        .with_target("nccl", level);
    _ = tracing::subscriber::set_global_default(lines.with(ours));
}

/// A new file that refuses to grow beyond the process's limit (`ulimit -f`). A plain write beyond that limit
/// would kill the process.
#[derive(Debug)]
pub struct LimitedFile {
    file: File,
    room: AtomicU64,
}

impl LimitedFile {
    /// `file` is empty.
    pub fn new(file: File) -> Self {
        let room = os::file_size_limit().into();
        Self { file, room }
    }
}

impl Write for &LimitedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let take = |room: u64| room.checked_sub(bytes.len() as u64);
        match self.room.fetch_update(Relaxed, Relaxed, take) {
            Ok(_) => (&self.file).write(bytes),
            Err(_) => Err(io::ErrorKind::FileTooLarge.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for LimitedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
