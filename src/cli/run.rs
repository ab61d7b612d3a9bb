//! `ringfold run`: starts a program as several ranks on this machine.

use std::ffi::OsString;
use std::process::Command;

use ringfold::config::MAX_RANKS;

use super::failure::Result;
use super::launcher::{self, Recovery};
use super::parse::number;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = number::<1, MAX_RANKS>)]
    ranks: usize,

    #[command(flatten)]
    recovery: Recovery,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

pub fn main(options: &Options) -> Result<u8> {
    launcher::launch(options.ranks, options.recovery, &|_| {
        let mut command = Command::new(&options.program[0]);
        command.args(&options.program[1..]);
        Ok(command)
    })
}
