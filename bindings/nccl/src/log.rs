//! `NCCL_DEBUG` and `NCCL_DEBUG_FILE`.

use std::fs::File;
use std::sync::Once;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::settings;

/// Starts the log, once. Its settings never make a call fail, so their faults go to standard error.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if let Err(problem) = subscribe() {
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("ringfold: {problem}\n").as_bytes(),
            );
        }
    });
}

fn subscribe() -> Result<(), String> {
    let variable = |name| settings::variable(name).map_err(|error| error.to_string());
    let level = match variable("NCCL_DEBUG")?.map(|level| level.to_uppercase()).as_deref() {
        None | Some("NONE") => return Ok(()),
        Some("VERSION") => LevelFilter::OFF,
        Some("WARN") => LevelFilter::WARN,
        Some("INFO" | "ABORT") => LevelFilter::INFO,
        Some("TRACE") => LevelFilter::TRACE,
        Some(other) => return Err(format!("NCCL_DEBUG: {other:?} is not VERSION, WARN, INFO or TRACE")),
    };
    let writer = match variable("NCCL_DEBUG_FILE")? {
        None => BoxMakeWriter::new(std::io::stdout),
        Some(pattern) => {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            let path = pattern.replace("%h", host.trim()).replace("%p", &std::process::id().to_string());
            let file = File::create(&path).map_err(|error| format!("NCCL_DEBUG_FILE: {path}: {error}"))?;
            BoxMakeWriter::new(file)
        }
    };
    let version = settings::version().map_err(|error| error.to_string())?;
    let (major, minor, patch) = (version / 10000, version / 100 % 100, version % 100);
    let banner = format!("NCCL version {major}.{minor}.{patch}+ringfold{}\n", env!("CARGO_PKG_VERSION"));
    let _ = writer.make_writer().write_all(banner.as_bytes());
    // This library has its own copy of `tracing`, so the program's subscriber is not disturbed.
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(writer)
        .try_init()
        .map_err(|error| error.to_string())
}
