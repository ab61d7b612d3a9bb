//! The job of XGBoost's device adapter: workers join their sketches, which differ in length, to agree on
//! bins, and then sum a histogram over those bins.
//!
//!     cargo run --example xgboost_device_sketch

mod common;

use common::memory::{self, Host, Memory};
use common::{Outcome, noise};
use ringfold::{Communicator, Config, Sum, UniqueId};

const BINS: usize = 8;
/// A sketch keeps one value in this many.
const STRIDE: usize = 20;

/// A worker's values of one feature. Workers have different numbers of them, over different ranges.
fn column(worker: usize) -> Vec<f32> {
    (0..2000 + 700 * worker)
        .map(|row| noise(worker, row) * (1 + worker) as f32)
        .collect()
}

fn sketch(mut values: Vec<f32>) -> Vec<f32> {
    values.sort_by(f32::total_cmp);
    values
        .into_iter()
        .skip(STRIDE / 2)
        .step_by(STRIDE)
        .collect()
}

fn histogram(values: impl IntoIterator<Item = f32>, cuts: &[f32]) -> [u64; BINS] {
    let mut counts = [0; BINS];
    values
        .into_iter()
        .for_each(|value| counts[cuts.partition_point(|&cut| cut <= value)] += 1);
    counts
}

fn bin(comm: &mut Communicator, memory: &impl Memory) -> Outcome {
    let rank = comm.rank();
    let workers = 0..comm.size();
    let mut joined = memory.store(&[0.0])?;
    let segments = comm.all_concatenate(&memory.store(&sketch(column(rank)))?, &mut joined)?;
    let mut entries = memory.fetch(comm, &joined)?;
    let sketches = Vec::from_iter(workers.clone().map(column).map(sketch));
    assert!(segments.iter().copied().eq(sketches.iter().map(Vec::len)));
    assert_eq!(entries, sketches.concat());

    entries.sort_by(f32::total_cmp);
    let cuts = Vec::from_iter((1..BINS).map(|bin| entries[bin * entries.len() / BINS]));
    let mut counts = memory.store(&histogram(column(rank), &cuts))?;
    comm.all_reduce(&mut counts, Sum)?;
    let counts = memory.fetch(comm, &counts)?;
    assert_eq!(counts, histogram(workers.clone().flat_map(column), &cuts));
    let even = counts.iter().sum::<u64>() / BINS as u64;
    assert!(
        counts
            .iter()
            .all(|count| count.abs_diff(even) as usize <= STRIDE * (workers.len() + 1))
    );
    if rank == 0 {
        println!("sketches of {segments:?} entries gave bins of {counts:?} rows");
    }
    Ok(())
}

/// The error for a GPU that is not there.
fn bad_ordinal() -> Outcome<ringfold::Error> {
    let mut config = Config::default();
    config.device = Some(999);
    Ok(
        Communicator::join(UniqueId::local()?, 0, 1, &config)
            .expect_err("no host has so many GPUs"),
    )
}

fn main() -> Outcome {
    common::launch(3, |launch| {
        let (config, gpu) = memory::choose(&launch)?;
        if launch.rank == 0 {
            let error = bad_ordinal()?.to_string();
            assert!(
                error.contains(if gpu.is_some() { "999" } else { "CUDA" }),
                "{error}"
            );
            println!("asking for device 999 says: {error}");
        }
        let mut comm = Communicator::from_launcher(&config)?;
        match gpu {
            Some(gpu) => bin(&mut comm, &gpu),
            None => bin(&mut comm, &Host),
        }
    })
}
