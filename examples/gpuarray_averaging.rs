//! libgpuarray's job, model averaging between GPUs: each worker keeps all its layers in one array, trains
//! on its own, and now and then averages the shared layers through views into that array.
//!
//!     cargo run --example gpuarray_averaging

mod common;

use std::ops::Range;

use common::memory::{self, Host, Memory};
use common::{Outcome, assert_close, noise};
use ringfold::{Communicator, Mean, Sum, UniqueId};

const PARAMETERS: usize = 1500;
/// The layers that all workers share, at odd offsets. What lies between them is each worker's own.
const SHARED: [Range<usize>; 2] = [3..1004, 1101..1498];
const ROUNDS: usize = 3;

/// A worker's training: it goes half way to the parameters that suit its own data.
fn train(worker: usize, parameters: &[f32]) -> Vec<f32> {
    parameters
        .iter()
        .enumerate()
        .map(|(at, parameter)| (parameter + noise(worker, at)) / 2.0)
        .collect()
}

/// All workers' parameters at the end, as one process finds them.
fn simulate(workers: usize) -> Vec<Vec<f32>> {
    let mut all = vec![vec![0.0; PARAMETERS]; workers];
    for _ in 0..ROUNDS {
        all = all
            .iter()
            .enumerate()
            .map(|(worker, parameters)| train(worker, parameters))
            .collect();
        for at in SHARED.into_iter().flatten() {
            let mean = all.iter().map(|parameters| parameters[at]).sum::<f32>() / workers as f32;
            all.iter_mut().for_each(|parameters| parameters[at] = mean);
        }
    }
    all
}

fn average<M: Memory>(comm: &mut Communicator, memory: &M) -> Outcome {
    let rank = comm.rank();
    let size = comm.size();
    let mut array = memory.store(&[0.0; PARAMETERS])?;
    for _ in 0..ROUNDS {
        array = memory.store(&train(rank, &memory.fetch(comm, &array)?))?;
        for layer in SHARED {
            comm.all_reduce(&mut M::window(&mut array, layer), Mean)?;
        }
    }
    let expected = simulate(size);
    assert_close(&memory.fetch(comm, &array)?, &expected[rank]);

    // A mistake is an error with a text. Nothing has been sent, so the communicator carries on.
    let error = comm.reduce(&array, Sum, size).unwrap_err();
    assert_eq!(
        error.to_string(),
        format!("reduce: there is no rank {size} among {size} ranks")
    );

    // The controller saves the mean of all parameters. No other worker needs an output.
    let mut saved = (rank == 0)
        .then(|| memory.store(&[0.0; PARAMETERS]))
        .transpose()?;
    comm.reduce((&array, saved.as_mut()), Mean, 0)?;
    if let Some(saved) = saved {
        let mean = |at: usize| {
            expected
                .iter()
                .map(|parameters| parameters[at])
                .sum::<f32>()
                / size as f32
        };
        assert_close(
            &memory.fetch(comm, &saved)?,
            &Vec::from_iter((0..PARAMETERS).map(mean)),
        );
        println!(
            "worker {rank} of {size}, on device {:?}, saved the averaged model",
            comm.device()
        );
    }
    Ok(comm.synchronize()?)
}

/// The controller makes an id, and gets its 128 bytes to the workers by any means that it has.
fn clique_id() -> Outcome<UniqueId> {
    let mut side_channel = Communicator::from_env()?;
    let is_local = side_channel
        .members()
        .iter()
        .all(|member| member.host_name == side_channel.host_name());
    let mut bytes = [0; 128];
    if side_channel.rank() == 0 {
        bytes = if is_local {
            UniqueId::local()?
        } else {
            UniqueId::new()?
        }
        .to_bytes();
    }
    side_channel.broadcast(&mut bytes, 0)?;
    Ok(UniqueId::from_bytes(bytes))
}

fn main() -> Outcome {
    common::launch(3, |launch| {
        let (config, gpu) = memory::choose(&launch)?;
        let mut comm = Communicator::join(clique_id()?, launch.rank, launch.size, &config)?;
        match gpu {
            Some(gpu) => average(&mut comm, &gpu),
            None => average(&mut comm, &Host),
        }
    })
}
