//! The `ringfold` command. It is part of the library so that a Python wheel can install it too.

pub mod bench;
mod doctor;
mod explain;
mod failure;
mod launcher;
mod links;
mod output;
mod parse;
mod run;
mod trace;

use std::ffi::OsString;

use clap::Parser;

use launcher::Invocation;
use output::complain;

/// All-reduce and its family over shared memory, TCP and CUDA.
#[derive(Parser)]
#[command(name = "ringfold", bin_name = "ringfold", version)]
enum Subcommand {
    /// Start a program as several ranks on this machine
    Run(run::Options),
    /// Check and time collectives
    Bench(Box<bench::Options>),
    /// Show the plan that a collective runs, why that one, and what it costs
    Explain(Box<explain::Options>),
    /// Check this host and, under a launcher, the links between all ranks
    Doctor,
    /// Merge the timelines that RINGFOLD_TRACE wrote, and find late ranks
    Trace(trace::Options),
}

/// Runs the command and returns its exit status.
///
/// `arguments` begin with the command's name. `myself` is the program and the arguments that start this
/// command again, such as `python -m ringfold`; `None` means the running executable.
pub fn main(arguments: impl IntoIterator<Item = OsString>, myself: Option<&[OsString]>) -> u8 {
    let arguments = Vec::from_iter(arguments);
    let outcome = match Subcommand::try_parse_from(&arguments) {
        Ok(Subcommand::Run(options)) => run::main(&options),
        Ok(Subcommand::Bench(options)) => bench::main(
            *options,
            &Invocation {
                myself,
                arguments: &arguments[1..],
            },
        ),
        Ok(Subcommand::Explain(options)) => explain::main(&options),
        Ok(Subcommand::Doctor) => doctor::main(),
        Ok(Subcommand::Trace(options)) => trace::main(&options),
        Err(error) => {
            _ = error.print();
            Ok(error.exit_code() as u8)
        }
    };
    outcome.unwrap_or_else(|failure| {
        complain(&failure.message);
        failure.status
    })
}
