//! What a host is like, for those who read its figures later.

use ringfold::raw::host;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub name: String,
    pub system: String,
    pub architecture: String,
    pub processor: Option<String>,
    /// Those that the process may use, after any quota.
    pub cpus: usize,
    /// The vector instructions that reductions use.
    pub instructions: String,
}

impl Machine {
    pub fn describe() -> Self {
        Self {
            name: host::host_name(),
            system: std::env::consts::OS.into(),
            architecture: std::env::consts::ARCH.into(),
            processor: processor().map(|name| name.trim().into()),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            instructions: host::instruction_sets()[0].into(),
        }
    }
}

impl std::fmt::Display for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}: {}, {} x {}, {}",
            self.name,
            self.system,
            self.cpus,
            self.processor.as_ref().unwrap_or(&self.architecture),
            self.instructions
        )
    }
}

/// The processor's product name, where the system tells it.
fn processor() -> Option<String> {
    if cfg!(windows) {
        std::env::var("PROCESSOR_IDENTIFIER").ok()
    } else if cfg!(target_os = "macos") {
        let mut sysctl = std::process::Command::new("/usr/sbin/sysctl");
        let output = sysctl.args(["-n", "machdep.cpu.brand_string"]).output();
        String::from_utf8(output.ok()?.stdout).ok()
    } else {
        let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
        let line = info.lines().find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.into())
    }
}
