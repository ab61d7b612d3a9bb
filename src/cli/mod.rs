//! The `ringfold` command. It is part of the library so that a Python wheel can install it too.

mod bench;
mod doctor;
mod explain;
mod launcher;
mod run;
mod svg;
mod trace;

use std::ffi::OsString;
use std::io::Write;
use std::process::Command;

use clap::Parser;

use crate::types::names::bytes;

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

/// How this process was started.
struct Invocation<'a> {
    myself: Option<&'a [OsString]>,
    arguments: &'a [OsString],
}

impl Invocation<'_> {
    /// A command that does the same again.
    fn again(&self) -> Result<Command> {
        let (program, leading) = match self.myself.and_then(<[_]>::split_first) {
            Some((program, leading)) => (program.into(), leading),
            None => (
                std::env::current_exe().map_err(Failure::doing("find this program"))?,
                &[][..],
            ),
        };
        let mut command = Command::new(program);
        command.args(leading).args(self.arguments);
        Ok(command)
    }
}

type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why the command stops, and with what status.
#[derive(Debug)]
struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    fn new(message: impl Into<String>) -> Self {
        Self {
            status: 1,
            message: message.into(),
        }
    }

    /// The arguments make no sense together.
    fn usage(message: impl Into<String>) -> Self {
        Self {
            status: 2,
            message: message.into(),
        }
    }

    /// For `map_err`: an error, with what we were trying to do.
    fn doing<E: std::fmt::Display>(doing: &str) -> impl FnOnce(E) -> Self {
        move |error| Self::new(format!("could not {doing}: {error}"))
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::new(error.to_string())
    }
}

/// Prints a line on standard error in one write, so that the lines of several ranks do not mix.
fn complain(message: &str) {
    _ = std::io::stderr().write_all(format!("ringfold: {message}\n").as_bytes());
}

fn save(path: &std::path::Path, text: &str) -> Result<()> {
    std::fs::write(path, text).map_err(Failure::doing(&format!("write {}", path.display())))
}

/// Returns whether anyone reads it.
fn print(text: &str) -> Result<bool> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => written
            .map(|()| true)
            .map_err(Failure::doing("print the results")),
    }
}

/// A number of bytes, for people.
fn size(bytes: usize) -> String {
    let power = bytes.max(1).ilog(1024).min(5);
    let count = format!("{:.2}", bytes as f64 / 1024_f64.powi(power as i32));
    format!(
        "{} {}",
        count.trim_end_matches('0').trim_end_matches('.'),
        ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power as usize]
    )
}

/// A number of seconds, for people, to three digits.
fn duration(seconds: f64) -> String {
    let mut units = [(1.0, "s"), (1e-3, "ms")].into_iter();
    let (scale, unit) = units
        .find(|&(scale, _)| seconds >= scale)
        .unwrap_or((1e-6, "µs"));
    let count = seconds / scale;
    format!(
        "{count:.*} {unit}",
        usize::from(count < 100.0) + usize::from(count < 10.0)
    )
}

/// Parses a whole number from `MIN` to `MAX`.
fn number<const MIN: usize, const MAX: usize>(text: &str) -> Result<usize, String> {
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| (MIN..=MAX).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {MIN} to {MAX}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, size) in [
            ("0", 0),
            ("8B", 8),
            (" 64k\r\n", 65536),
            ("1.5 MiB", 3 << 19),
            ("1_000", 1000),
            ("2GB", 2 << 30),
        ] {
            assert_eq!(bytes(text), Ok(size), "{text}");
        }
        for text in ["", "M", "-1", "1e3", "1,5M", "4 pages", "2T"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
