//! `NCCL_DEBUG` and `NCCL_DEBUG_FILE`.

use std::fs::File;
use std::io::Write;
use std::sync::Once;

use ringfold::log::{self, LevelFilter};

use crate::settings;

/// Starts the log, once. Its settings never make a call fail, so their faults go to standard error.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if let Err(problem) = subscribe() {
            let _ = std::io::stderr().write_all(format!("ringfold: {problem}\n").as_bytes());
        }
    });
}

fn subscribe() -> Result<(), String> {
    // `RINGFOLD_LOG` goes first, and so wins. If its value is bad, joining says so.
    let _ = log::from_env();
    let variable = |name| settings::variable(name).map_err(|error| error.to_string());
    let level = match variable("NCCL_DEBUG")?
        .map(|level| level.to_uppercase())
        .as_deref()
    {
        None | Some("NONE") => return Ok(()),
        Some("VERSION") => LevelFilter::OFF,
        Some("WARN") => LevelFilter::WARN,
        Some("INFO" | "ABORT") => LevelFilter::INFO,
        Some("TRACE") => LevelFilter::TRACE,
        Some(other) => {
            return Err(format!(
                "NCCL_DEBUG: {other:?} is not VERSION, WARN, INFO or TRACE"
            ));
        }
    };
    let mut writer: Box<dyn Write + Send> = match variable("NCCL_DEBUG_FILE")? {
        None => Box::new(std::io::stdout()),
        Some(pattern) => {
            let host = ringfold::raw::host::host_name();
            let path = pattern
                .replace("%h", &host)
                .replace("%p", &std::process::id().to_string());
            let file =
                File::create(&path).map_err(|error| format!("NCCL_DEBUG_FILE: {path}: {error}"))?;
            Box::new(file)
        }
    };
    let version = settings::version().map_err(|error| error.to_string())?;
    let (major, minor, patch) = (version / 10000, version / 100 % 100, version % 100);
    let banner = format!(
        "NCCL version {major}.{minor}.{patch}+ringfold{}\n",
        env!("CARGO_PKG_VERSION")
    );
    let _ = writer.write_all(banner.as_bytes());
    // This library has its own copy of `tracing`, so the program's subscriber is not disturbed.
    log::start(level, writer);
    Ok(())
}
