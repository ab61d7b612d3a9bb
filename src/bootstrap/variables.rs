//! Finding misspelt `RINGFOLD_` variables in the environment.

use std::sync::Once;

use crate::log::warn;
use crate::types::error::{Error, Result};

const PREFIX: &str = "RINGFOLD_";

/// The variables that are no field of a `Config`, without their prefix.
const OTHERS: [&str; 9] = [
    "ADDRESS",
    "ID",
    "LOCAL_RANK",
    "LOG",
    "NCCL_VERSION",
    "RANK",
    "REPLACE",
    "RESTARTS",
    "SIZE",
];

/// The settings that keep strangers out. A job that was meant to have one must not start without it.
const PROTECTIVE: [&str; 2] = ["TOKEN", "SOCKET_IFNAME"];

/// Fails if the environment has a misspelling of a protective setting. Other unknown variables may be the user's
/// own, so they get one warning in each process. `settings` names the fields of a `Config`.
pub(super) fn check(settings: &[&str]) -> Result<()> {
    static WARNED: Once = Once::new();
    let is_set = |name: &str| {
        std::env::var_os(name).is_some_and(|value| !value.to_string_lossy().trim().is_empty())
    };
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = Vec::from_iter(names.filter(|name| is_set(name)));
    let unknown = find_unknown(&names, settings, is_set)?;
    if !unknown.is_empty() {
        WARNED.call_once(|| warn(&format!("unknown, and ignored: {}", unknown.join(", "))));
    }
    Ok(())
}

/// Describes the `names` that seem to be meant for Ringfold and that it does not read.
fn find_unknown(
    names: &[String],
    settings: &[&str],
    is_set: impl Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let mut unknown = Vec::new();
    for name in names {
        let upper = name.to_uppercase();
        match nearest(&upper, settings) {
            // Windows ignores the case of a name.
            Some((_, known)) if known == upper && is_set(&known) => {}
            Some((bare, known)) if PROTECTIVE.contains(&bare) && !is_set(&known) => {
                return Err(Error::Invalid(format!(
                    "{name} is not a variable of Ringfold's; rename it to {known}, or unset it"
                )));
            }
            Some((_, known)) => unknown.push(format!("{name} (did you mean {known}?)")),
            None if upper.starts_with(PREFIX) => unknown.push(name.clone()),
            None => {}
        }
    }
    Ok(unknown)
}

/// The variable that `name` is, or is a typing slip from, without and with its prefix. Long names may have two slips.
fn nearest<'s>(name: &str, settings: &[&'s str]) -> Option<(&'s str, String)> {
    let with_distance = |&bare: &&'s str| {
        let known = format!("{PREFIX}{bare}");
        let allowed = 1 + bare.len() / 8;
        if name.len().abs_diff(known.len()) > allowed {
            return None;
        }
        let distance = strsim::osa_distance(name, &known);
        (distance <= allowed).then_some((distance, bare, known))
    };
    let all = settings.iter().chain(&OTHERS);
    let (_, bare, known) = all.filter_map(with_distance).min()?;
    Some((bare, known))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unknown_among(names: &str) -> Result<Vec<String>> {
        let names = Vec::from_iter(names.split(' ').map(String::from));
        find_unknown(&names, crate::Config::NAMES, |name| {
            names.iter().any(|it| it == name)
        })
    }

    #[test]
    fn a_misspelt_token_or_filter_is_an_error() {
        for (name, meant) in [
            ("RINGFOLD_TOKN", "RINGFOLD_TOKEN"),
            ("RINGFLOD_TOKEN", "RINGFOLD_TOKEN"),
            ("ringfold_token", "RINGFOLD_TOKEN"),
            ("RINGFOLD_SOCKET_IF_NAMES", "RINGFOLD_SOCKET_IFNAME"),
        ] {
            let message = unknown_among(name).unwrap_err().to_string();
            assert!(message.contains(name) && message.contains(meant), "{name}");
            assert!(unknown_among(&format!("{name} {meant}")).is_ok(), "{name}");
        }
    }

    #[test]
    fn other_unknown_variables_are_listed() {
        let names = "PATH NCCL_ALGO RINGFOLD_SOCKETS RINGFOLD_RANK RINGFOLD_TIMOUT RINGFOLD_HOME";
        let expected = [
            "RINGFOLD_TIMOUT (did you mean RINGFOLD_TIMEOUT?)",
            "RINGFOLD_HOME",
        ];
        assert_eq!(unknown_among(names).unwrap(), expected);
    }
}
