//! What the examples share: a tiny launcher, and made-up data.

#![allow(dead_code, reason = "each example uses only a part")]

#[cfg(feature = "cuda")]
pub mod memory;

use std::process::{Child, Command};

use ringfold::{Communicator, Config, Launch, UniqueId};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Runs `rank` if a launcher started this process. Otherwise it is the launcher, of `size` copies.
pub fn launch(size: usize, rank: impl FnOnce(Launch) -> Outcome) -> Outcome {
    if let Some(launch) = Launch::from_env()? {
        return rank(launch);
    }
    let program = std::env::current_exe()?;
    let id = UniqueId::local()?;
    let start = |rank: usize| {
        let mut command = Command::new(&program);
        command
            .args(std::env::args_os().skip(1))
            .env("RINGFOLD_ID", id.to_string())
            .env("RINGFOLD_SIZE", size.to_string());
        command
            .env("RINGFOLD_RANK", rank.to_string())
            .env("RINGFOLD_LOCAL_RANK", rank.to_string())
            .spawn()
    };
    let ranks: Vec<Child> = (0..size).map(start).collect::<Result<_, _>>()?;
    let statuses = ranks
        .into_iter()
        .map(|mut rank| rank.wait())
        .collect::<Result<Vec<_>, _>>()?;
    match statuses.iter().position(|status| !status.success()) {
        Some(rank) => Err(format!("rank {rank} failed: {}", statuses[rank]).into()),
        None => Ok(()),
    }
}

/// A communicator of this process alone, as `Communicator::from_env` gives when there is no launcher.
pub fn alone() -> Outcome<Communicator> {
    Ok(Communicator::join(
        UniqueId::local()?,
        0,
        1,
        &Config::default(),
    )?)
}

/// A number in [-1, 1) that looks random, and depends only on its arguments.
pub fn noise(row: usize, column: usize) -> f32 {
    let mix = |bits: u64| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = mix(mix(mix(row as u64 + 1) ^ column as u64));
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// Fails unless the two agree within rounding.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let tolerance = 1e-5 * expected.abs().max(1.0);
        assert!(
            (actual - expected).abs() <= tolerance,
            "element {at} is {actual}, not {expected}"
        );
    }
}
