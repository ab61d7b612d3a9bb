//! Looks variables up: in the environment, then in the user's configuration file, then in the system's.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ringfold::{Config, Error, Result};

use super::file::{self, Assignment, BadLine};

/// 2.28.9: new enough for every classic feature that clients test for, and too old for them to expect windows.
const VERSION: c_int = 22809;

/// A variable that is set and not blank.
#[derive(Clone)]
pub struct Variable {
    name: String,
    pub value: String,
    /// The file and line, unless it comes from the environment.
    origin: Option<String>,
}

impl Variable {
    pub fn is_from_file(&self) -> bool {
        self.origin.is_some()
    }

    /// An error that names the variable, and the line that sets it.
    pub fn error(&self, problem: impl Display) -> Error {
        self.located(format_args!("{}: {problem}", self.name))
    }

    pub fn apply_to(&self, config: &mut Config) -> Result<()> {
        let outcome = config.set(&self.name, &self.value);
        outcome.map_err(|error| self.located(error))
    }

    fn located(&self, message: impl Display) -> Error {
        Error::Invalid(match &self.origin {
            Some(origin) => format!("{origin}: {message}"),
            None => message.to_string(),
        })
    }
}

type Variables = HashMap<String, Variable>;

static FILES: LazyLock<Result<Variables>> = LazyLock::new(|| {
    let mut variables = Variables::new();
    read_file(Path::new("/etc/nccl.conf"), false, &mut variables)?;
    let named = std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
    if let Some(path) = named.map(PathBuf::from) {
        read_file(&path, true, &mut variables)?;
    } else if let Some(home) = std::env::home_dir() {
        read_file(&home.join(".nccl.conf"), false, &mut variables)?;
    }
    Ok(variables)
});

/// Adds a file's variables, in place of any of the same name.
fn read_file(path: &Path, is_expected: bool, variables: &mut Variables) -> Result<()> {
    let bytes = std::fs::read(path).unwrap_or_else(|error| {
        if is_expected || error.kind() != ErrorKind::NotFound {
            warn(format_args!("{} is ignored: {error}", path.display()));
        }
        Vec::new()
    });
    let origin = |line| format!("{}, line {line}", path.display());
    for parsed in file::parse(&bytes) {
        match parsed {
            Ok(Assignment { line, name, value }) => {
                let variable = Variable {
                    name: name.clone(),
                    value: value.trim().into(),
                    origin: Some(origin(line)),
                };
                if name.strip_prefix("RINGFOLD_").is_some_and(is_unknown) {
                    return Err(variable.error("it is not a setting that a file can hold"));
                }
                variables.insert(name, variable);
            }
            Err(BadLine {
                line,
                problem,
                names_a_variable: true,
            }) => return Err(Error::Invalid(format!("{}: {problem}", origin(line)))),
            Err(bad) => warn(format_args!(
                "{} is ignored: {}",
                origin(bad.line),
                bad.problem
            )),
        }
    }
    Ok(())
}

fn is_unknown(setting: &str) -> bool {
    !Config::NAMES.contains(&setting) && !["LOG", "NCCL_VERSION"].contains(&setting)
}

/// Prints a problem with the settings that does not make a call fail.
pub fn warn(problem: impl Display) {
    _ = std::io::stderr().write_all(format!("ringfold: {problem}\n").as_bytes());
}

/// A variable of the environment, even a blank one, hides that of a file.
pub fn find(name: &str) -> Result<Option<Variable>> {
    let files = FILES.as_ref().map_err(Error::clone)?;
    let variable = match std::env::var_os(name).map(|value| value.into_string()) {
        None => files.get(name).cloned(),
        Some(Ok(value)) => Some(Variable {
            name: name.into(),
            value: value.trim().into(),
            origin: None,
        }),
        Some(Err(_)) => return Err(Error::Invalid(format!("{name} is not valid UTF-8"))),
    };
    Ok(variable.filter(|variable| !variable.value.is_empty()))
}

/// The version of NCCL to report.
pub fn version() -> Result<c_int> {
    let Some(variable) = find("RINGFOLD_NCCL_VERSION")? else {
        return Ok(VERSION);
    };
    let text = &variable.value;
    let numbers = text.split('.').map(|number| number.trim().parse().ok());
    match numbers.collect::<Option<Vec<u16>>>().as_deref() {
        Some(&[code @ 20900..=u16::MAX]) => Ok(code.into()),
        Some(&[major @ 2..10, minor @ 0..100, patch @ 0..100]) => {
            Ok(c_int::from(major) * 10000 + c_int::from(minor * 100 + patch))
        }
        _ => Err(variable.error(format_args!("{text:?} is not like 2.28.9 or 22809"))),
    }
}
