//! The timing loop of the benchmarks in this folder.

use std::time::Instant;

/// The median seconds of a batch of work, for each of `WAYS` ways to do it. The ways take turns, so that
/// a machine whose speed drifts treats them alike.
///
/// `batch` is given the number of the way, and the time from which its work counts. It sets that time anew
/// if it first has to wait for other ranks.
pub fn median_seconds<const WAYS: usize, E>(
    rounds: usize,
    mut batch: impl FnMut(usize, &mut Instant) -> Result<(), E>,
) -> Result<[f64; WAYS], E> {
    let mut times = [const { Vec::new() }; WAYS];
    for _ in 0..rounds {
        for (way, times) in times.iter_mut().enumerate() {
            let mut start = Instant::now();
            batch(way, &mut start)?;
            times.push(start.elapsed());
        }
    }
    Ok(times.map(|mut times| times.select_nth_unstable(rounds / 2).1.as_secs_f64()))
}
