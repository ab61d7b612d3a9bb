//! MegRay's job, the collective operators of a training framework: one step of a linear model whose batch
//! and optimiser are both sharded. It uses each of MegRay's calls.
//!
//!     cargo run --example megray_sharded_step

mod common;

use std::net::TcpListener;

use common::memory::{self, Host, Memory};
use common::{Outcome, assert_close, noise};
use ringfold::{Communicator, Config, Max, Operation, Sum};

/// The samples that each rank holds, and the weights that each updates.
const SHARE: usize = 8;
const RATE: f32 = 0.01;

/// Each sample's prediction, whose target is zero, and the gradient of half the squared error.
fn backpropagate(weights: &[f32], samples: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let rows = || samples.chunks(weights.len());
    let predictions =
        Vec::from_iter(rows().map(|x| x.iter().zip(weights).map(|(x, w)| x * w).sum::<f32>()));
    let slope = |feature: usize| {
        rows()
            .zip(&predictions)
            .map(|(x, error)| x[feature] * error)
            .sum()
    };
    let gradient = (0..weights.len()).map(slope).collect();
    (predictions, gradient)
}

fn descend(weights: &[f32], gradient: &[f32]) -> Vec<f32> {
    weights
        .iter()
        .zip(gradient)
        .map(|(weight, slope)| weight - RATE * slope)
        .collect()
}

fn step(comm: &mut Communicator, memory: &impl Memory) -> Outcome {
    let rank = comm.rank();
    let size = comm.size();
    let n = SHARE * size;
    let share = |rank: usize| rank * SHARE..(rank + 1) * SHARE;
    let zeros = |len| memory.store(&vec![0.0_f32; len]);
    let on_master = |values: &[f32]| (rank == 0).then(|| memory.store(values)).transpose();

    // What one process would find. Only the master puts any of it into a call.
    let all_samples = Vec::from_iter((0..n * n).map(|at| noise(at / n, at % n)));
    let first_weights = Vec::from_iter((0..n).map(|at| noise(n, at)));
    let (all_predictions, all_gradient) = backpropagate(&first_weights, &all_samples);
    let loss = |predictions: &[f32]| {
        predictions
            .iter()
            .map(|error| error * error / 2.0)
            .sum::<f32>()
    };
    let largest = |values: &[f32]| {
        values
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest))
    };

    // The master hands out the model and the batch, and every rank computes on its samples.
    let mut weights = zeros(n)?;
    let mut samples = zeros(SHARE * n)?;
    comm.broadcast((on_master(&first_weights)?.as_ref(), &mut weights), 0)?;
    comm.scatter((on_master(&all_samples)?.as_ref(), &mut samples), 0)?;
    let old_weights = memory.fetch(comm, &weights)?;
    let own_samples = memory.fetch(comm, &samples)?;
    let (predictions, gradient) = backpropagate(&old_weights, &own_samples);

    // Each rank updates its share of the weights. All learn the steepest slope, as clipping needs.
    let mut slopes = zeros(SHARE)?;
    comm.reduce_scatter((&memory.store(&gradient)?, &mut slopes), Sum)?;
    let slopes = memory.fetch(comm, &slopes)?;
    let mut steepest = memory.store(&[largest(&slopes)])?;
    comm.all_reduce(&mut steepest, Max)?;
    comm.all_gather((
        &memory.store(&descend(&old_weights[share(rank)], &slopes))?,
        &mut weights,
    ))?;
    assert_close(&memory.fetch(comm, &steepest)?, &[largest(&all_gradient)]);
    assert_close(
        &memory.fetch(comm, &weights)?,
        &descend(&first_weights, &all_gradient),
    );

    // The master collects the metrics.
    let mut total = on_master(&[0.0])?;
    let mut collected = on_master(&vec![0.0; n])?;
    let predictions_here = memory.store(&predictions)?;
    comm.reduce(
        (&memory.store(&[loss(&predictions)])?, total.as_mut()),
        Sum,
        0,
    )?;
    comm.gather((&predictions_here, collected.as_mut()), 0)?;
    if let Some((total, collected)) = total.zip(collected) {
        assert_close(&memory.fetch(comm, &total)?, &[loss(&all_predictions)]);
        assert_close(&memory.fetch(comm, &collected)?, &all_predictions);
    }

    // For a model-parallel layer, the batch goes from being split by sample to being split by feature.
    let columns = |samples: &[f32], rank| {
        Vec::from_iter(samples.chunks(n).flat_map(|x| x[share(rank)].to_vec()))
    };
    let mut resharded = memory.store(&Vec::from_iter(
        (0..size).flat_map(|to| columns(&own_samples, to)),
    ))?;
    comm.all_to_all(&mut resharded)?;
    assert_eq!(memory.fetch(comm, &resharded)?, columns(&all_samples, rank));

    // In a pipeline, each stage passes its activations to the next.
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;
    let mut incoming = zeros(SHARE)?;
    comm.group([
        Operation::send(&predictions_here, next),
        Operation::receive(&mut incoming, previous),
    ])?;
    assert_close(
        &memory.fetch(comm, &incoming)?,
        &all_predictions[share(previous)],
    );
    if rank == 0 {
        println!(
            "{size} ranks took the step of one process, at a loss of {:.3}",
            loss(&all_predictions)
        );
    }
    Ok(())
}

/// A real job has the master's address and port among its arguments. Here rank 0 picks them.
fn master_address() -> Outcome<String> {
    let mut comm = Communicator::from_launcher(&Config::from_env()?)?;
    let is_local = comm
        .members()
        .iter()
        .all(|member| member.host_name == comm.host_name());
    let host = if is_local {
        "127.0.0.1"
    } else {
        comm.host_name()
    };
    let mut address = format!(
        "{host}:{}",
        TcpListener::bind((host, 0))?.local_addr()?.port()
    );
    comm.broadcast_value(&mut address, 0)?;
    Ok(address)
}

fn main() -> Outcome {
    common::launch(4, |launch| {
        let (config, gpu) = memory::choose(&launch)?;
        let mut comm = Communicator::join(
            master_address()?.as_str(),
            launch.rank,
            launch.size,
            &config,
        )?;
        match gpu {
            Some(gpu) => step(&mut comm, &gpu),
            None => step(&mut comm, &Host),
        }
    })
}
