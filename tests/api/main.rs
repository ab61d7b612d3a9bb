//! Everything beyond the fixed-length collectives, through the public API.

#[path = "../common/mod.rs"]
mod common;

#[cfg(feature = "cuda")]
#[allow(dead_code, reason = "these tests use only a part")]
#[path = "../cuda/support.rs"]
mod support;

mod announced;
mod calls;
#[cfg(feature = "cuda")]
mod device;
#[cfg(feature = "cuda")]
mod examples;
mod lists;
mod messages;
mod regroup;
mod started;
mod values;

use common::ranks::{Links, Ranks};
use ringfold::{Communicator, Result};

/// Runs `body` in worlds of each of these sizes, over every kind of link.
fn everywhere(sizes: &[usize], body: impl Fn(Communicator) + Sync) {
    for (&size, links) in sizes
        .iter()
        .flat_map(|size| Links::ALL.map(|links| (size, links)))
    {
        Ranks::new(size, links).threads(&body);
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(
        message.contains(words),
        "{message:?} does not say {words:?}"
    );
}

/// Shows that the ranks are in step, and returns the sum of their `term`s.
#[track_caller]
fn sum(comm: &mut Communicator, term: usize) -> usize {
    let mut sum = [term as u64];
    comm.all_reduce(&mut sum, ringfold::Sum).unwrap();
    sum[0] as usize
}
