//! `NCCL_DEBUG` and `NCCL_DEBUG_FILE`.

use std::fs::File;
use std::io::Write;
use std::sync::Once;

use ringfold::Result;
use ringfold::log::{self, LevelFilter};

use super::variables;

/// Starts the log, once. Its settings never make a call fail, so their faults go to standard error.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // The first of the two to set a subscriber wins.
        if let Err(error) = start_ringfolds().and_then(|()| start_nccls()) {
            variables::warn(error);
        }
    });
}

fn start_ringfolds() -> Result<()> {
    if let Some(variable) = variables::find("RINGFOLD_LOG")? {
        let level = log::parse_level(&variable.value).map_err(|error| variable.error(error))?;
        log::start(level, std::io::stderr());
    }
    Ok(())
}

fn start_nccls() -> Result<()> {
    let Some(variable) = variables::find("NCCL_DEBUG")? else {
        return Ok(());
    };
    let level = match variable.value.to_uppercase().as_str() {
        "NONE" => return Ok(()),
        "VERSION" => LevelFilter::OFF,
        "WARN" => LevelFilter::WARN,
        "INFO" | "ABORT" => LevelFilter::INFO,
        "TRACE" => LevelFilter::TRACE,
        other => {
            let problem = format!("{other:?} is not VERSION, WARN, INFO or TRACE");
            return Err(variable.error(problem));
        }
    };
    let mut writer = destination()?;
    let version = variables::version()?;
    let banner = format!(
        "NCCL version {}.{}.{}+ringfold{}\n",
        version / 10000,
        version / 100 % 100,
        version % 100,
        env!("CARGO_PKG_VERSION")
    );
    _ = writer.write_all(banner.as_bytes());
    // The shared library has its own copy of `tracing`, so the program's subscriber is not disturbed.
    log::start(level, writer);
    Ok(())
}

fn destination() -> Result<Box<dyn Write + Send>> {
    let Some(pattern) = variables::find("NCCL_DEBUG_FILE")? else {
        return Ok(Box::new(std::io::stdout()));
    };
    let path = pattern
        .value
        .replace("%h", &ringfold::raw::host::host_name());
    let path = path.replace("%p", &std::process::id().to_string());
    let file =
        File::create(&path).map_err(|error| pattern.error(format_args!("{path}: {error}")))?;
    Ok(Box::new(log::LimitedFile::new(file)))
}
