//! The benchmark as a command. With no launcher, it starts itself once for each process.

use std::path::Path;

use ringfold::Launch;

use super::flags::Options;
use super::process::{self, Placement};
use super::report::{self, Report, live};
use super::setup::Setup;
use crate::cli::failure::{Failure, Result};
use crate::cli::launcher::{self, Invocation};

pub fn main(options: Options, invocation: &Invocation) -> Result<u8> {
    live::check_files(&options)?;
    if let Some(path) = &options.from {
        return show_again(path, &options);
    }
    let launch = Launch::from_env()?;
    let setup = Setup::new(options, launch.as_ref().map(|it| it.size), Vec::new())?;
    let Some(launch) = launch else {
        return launcher::launch(setup.processes(), Default::default(), &|process| {
            let mut command = invocation.again()?;
            command.envs(setup.nccl_variables(process));
            Ok(command)
        });
    };
    let is_unset = |name: &&&str| std::env::var_os(name).is_none();
    if let Some(name) = setup.nccl_link_switches().iter().find(is_unset) {
        return Err(Failure::usage(format!(
            "under a launcher, --link reaches NCCL only if you set {name}=1"
        )));
    }
    let process = launch.rank;
    let outcome = process::run(setup, Placement::from(launch))
        .map_err(|failure| Failure::new(format!("process {process}: {}", failure.message)))?;
    Ok(u8::from(outcome.wrong > 0))
}

/// `--from`.
fn show_again(path: &Path, options: &Options) -> Result<u8> {
    let reading = format!("read {}", path.display());
    let bytes = std::fs::read(path).map_err(Failure::doing(&reading))?;
    // PowerShell's `>` writes UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let report: Report = serde_json::from_str(&text).map_err(Failure::doing(&reading))?;
    report.validate().map_err(Failure::doing(&reading))?;
    if !options.json {
        crate::cli::output::print(&report::table::whole(&report))?;
    }
    live::write_files(&report, options)?;
    Ok(u8::from(report.wrong.is_some_and(|wrong| wrong > 0)))
}
