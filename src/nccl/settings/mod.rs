//! A new communicator's settings: from NCCL's variables, Ringfold's own, and `ncclSetEncryption`.

mod algorithms;
mod file;
pub mod log;
pub mod variables;

use std::sync::{Mutex, PoisonError};

use ringfold::config::Token;
use ringfold::{Config, Result};

/// The variables that mean the same, in the same syntax, as their `RINGFOLD_` twins.
const TWINS: [&str; 5] = [
    "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_FAMILY",
    "NCCL_SHM_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_HOSTID",
];

/// What the program has asked of `ncclSetEncryption`.
#[derive(Clone)]
pub enum Encryption {
    Off,
    PreSharedKey(Token),
}

static ENCRYPTION: Mutex<Option<Encryption>> = Mutex::new(None);

/// It applies to the ids and communicators that are made from now on.
pub fn set_encryption(encryption: Encryption) {
    *ENCRYPTION.lock().unwrap_or_else(PoisonError::into_inner) = Some(encryption);
}

/// The environment outranks the files, and within each a `RINGFOLD_` variable outranks its `NCCL_` twin.
pub fn config() -> Result<Config> {
    log::start();
    ringfold::raw::check_variable_names()?;
    let asked = ENCRYPTION
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    let mut config = Config::default();
    // This comes first, so that `RINGFOLD_ENCRYPTION=1` overrules it.
    if let Some(Encryption::Off) = asked {
        config.encryption = false;
    }

    let ours = Config::NAMES.iter().map(|name| format!("RINGFOLD_{name}"));
    let mut set = Vec::new();
    for name in TWINS.map(String::from).into_iter().chain(ours) {
        set.extend(variables::find(&name)?);
    }
    set.sort_by_key(|variable| !variable.is_from_file());
    for variable in set {
        variable.apply_to(&mut config)?;
    }
    if let (Some(list), None) = (variables::find("NCCL_ALGO")?, config.algorithm) {
        config.algorithm_for =
            algorithms::parse(&list.value).map_err(|problem| list.error(problem))?;
    }

    // No variable overrules a program that turns encryption on.
    if let Some(Encryption::PreSharedKey(key)) = asked {
        config.encryption = true;
        config.token = Some(key);
    }
    Ok(config)
}

/// Whether a communicator blocks, given what the program asked for.
pub fn blocking(asked: bool) -> Result<bool> {
    let Some(variable) = variables::find("NCCL_COMM_BLOCKING")? else {
        return Ok(asked);
    };
    match variable.value.as_str() {
        "0" => Ok(false),
        "1" => Ok(true),
        other => Err(variable.error(format_args!("{other:?} is not 0 or 1"))),
    }
}
