//! The `ringfold` command, run as people run it.

// These load `libnccl.so`, and build a library of their own, with the names that Linux gives them.
#[cfg(target_os = "linux")]
mod against;
mod bench;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod cuda;
mod doctor;
mod explain;
// These need a shell and signals. `tests/host/processes.rs` tests the launcher on every system.
#[cfg(unix)]
mod run;
mod trace;

use std::process::{Command, Stdio};

use serde_json::Value;

const RINGFOLD: &str = env!("CARGO_BIN_EXE_ringfold");

/// The command with these arguments, which hold no spaces.
fn ringfold(arguments: &str) -> Command {
    let mut command = Command::new(RINGFOLD);
    command
        .args(arguments.split_whitespace())
        .env("RINGFOLD_TIMEOUT", "60")
        .stdin(Stdio::null());
    command
}

#[derive(Debug)]
struct Outcome {
    status: Option<i32>,
    out: String,
    err: String,
}

fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome {
        status: output.status.code(),
        out,
        err,
    }
}

/// What a command prints that must succeed without a word on standard error.
fn printed(command: &mut Command) -> String {
    let outcome = outcome(command);
    assert!(
        outcome.status == Some(0) && outcome.err.is_empty(),
        "{command:?}: {:?}\n{}",
        outcome.status,
        outcome.err
    );
    outcome.out
}

/// The JSON of a benchmark in which every result must be right, and its records.
fn figures(command: &mut Command) -> (Value, Vec<Value>) {
    let document: Value = serde_json::from_str(&printed(command.arg("--json"))).unwrap();
    let results = document["results"].as_array().unwrap().clone();
    assert_eq!(document["wrong"], 0);
    assert!(
        results
            .iter()
            .all(|record| record["wrong"] == 0 || record["collective"] == "barrier")
    );
    (document, results)
}

/// The different values of a field, in order of appearance.
fn distinct(records: &[Value], field: &str) -> Vec<String> {
    let mut values = Vec::new();
    for value in records
        .iter()
        .map(|record| record[field].to_string().replace('"', ""))
    {
        if !values.contains(&value) {
            values.push(value);
        }
    }
    values
}

/// A path for this run's own use.
fn scratch(name: &str) -> std::path::PathBuf {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cli-{name}"));
    _ = std::fs::remove_file(&path);
    path
}
