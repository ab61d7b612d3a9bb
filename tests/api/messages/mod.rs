//! Sends and receives with tags, any source and unknown lengths.

mod borrowing;
mod cancelling;
mod departures;
mod lengths;
mod matching;
mod model;
mod waiting;

/// More elements than are sent before their receive has been posted.
const LONG: usize = 300_000;

fn message(seed: usize, len: usize) -> Vec<u32> {
    (0..len)
        .map(|at| (at * 31 + seed * 7 + len) as u32)
        .collect()
}
