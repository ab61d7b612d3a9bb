//! Writing to the terminal and to files.

use std::io::Write;

use super::failure::{Failure, Result};

/// Prints a line on standard error in one write, so that the lines of several ranks do not mix.
pub fn complain(message: &str) {
    _ = std::io::stderr().write_all(format!("ringfold: {message}\n").as_bytes());
}

pub fn save(path: &std::path::Path, text: &str) -> Result<()> {
    std::fs::write(path, text).map_err(Failure::doing(&format!("write {}", path.display())))
}

/// Prints to standard output. Returns false if that is a pipe whose reader has gone.
pub fn print(text: &str) -> Result<bool> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        written => written
            .map(|()| true)
            .map_err(Failure::doing("print the results")),
    }
}

/// Text from another process or from a file, with control characters escaped so that a terminal shows them.
pub fn printable(text: &str) -> String {
    let show = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(show).collect()
}
