//! CNTK's job, the distributed learner: it aggregates a minibatch's gradients and counters as one list,
//! evaluates on a sub-group, and gathers a checkpoint.
//!
//!     cargo run --example cntk_aggregation

mod common;

use std::collections::BTreeMap;

use common::memory::{self, Host, Memory};
use common::{Outcome, assert_close, noise};
use ringfold::{Communicator, IntoBuffers, Operator, Sum};

/// The lengths of the model's tensors. All but the first are small enough to be packed together.
const TENSORS: [usize; 4] = [3000, 30, 300, 10];

/// Workers get minibatches of different sizes.
fn samples(worker: usize) -> usize {
    5 + 2 * worker
}

/// The gradient of one tensor, summed over the samples of some workers.
fn gradient(workers: impl Iterator<Item = usize> + Clone, len: usize) -> Vec<f32> {
    let samples = || {
        workers
            .clone()
            .flat_map(|worker| (0..samples(worker)).map(move |at| 100 * worker + at))
    };
    (0..len)
        .map(|at| samples().map(|sample| noise(sample, len + at)).sum())
        .collect()
}

fn predictions(worker: usize) -> Vec<f32> {
    (0..samples(worker))
        .map(|sample| noise(worker, sample))
        .collect()
}

/// Gradients in place and where the model is; counters of other types, on the host, not in place.
fn aggregate(comm: &mut Communicator, memory: &impl Memory) -> Outcome {
    let rank = comm.rank();
    let size = comm.size();
    let store = |&len| memory.store(&gradient(rank..rank + 1, len));
    let mut gradients = TENSORS.iter().map(store).collect::<Outcome<Vec<_>>>()?;
    let count = [samples(rank) as u64];
    let mut total_count = [0];
    let mut loss = [0.25 * samples(rank) as f64];

    let counters = [
        (&count, &mut total_count).into_buffers(),
        (&mut loss).into_buffers(),
    ];
    comm.all_reduce_list(
        gradients
            .iter_mut()
            .map(IntoBuffers::into_buffers)
            .chain(counters),
        Operator::Sum,
    )?;
    for (sum, len) in gradients.iter().zip(TENSORS) {
        assert_close(&memory.fetch(comm, sum)?, &gradient(0..size, len));
    }
    assert_eq!(
        total_count[0] as usize,
        (0..size).map(samples).sum::<usize>()
    );
    assert_eq!(loss[0] / total_count[0] as f64, 0.25);
    Ok(())
}

/// Every other worker evaluates, and only the first of them gets the results.
fn evaluate(comm: &mut Communicator, memory: &impl Memory) -> Outcome {
    let worker = comm.rank();
    let evaluators = Vec::from_iter((0..comm.size()).step_by(2));
    if evaluators.contains(&worker) {
        let mut group = comm.subgroup(&evaluators)?;
        let mut all = memory.store(&[0.0])?;
        let mut errors = [[worker as u32 + 1]];
        let lengths = group.concatenate(&memory.store(&predictions(worker))?, &mut all, &[0])?;
        group.reduce_list(&mut errors, Sum, &[0])?;
        let all = memory.fetch(&mut group, &all)?;
        assert!(
            lengths
                .into_iter()
                .eq(evaluators.iter().copied().map(samples))
        );
        if group.rank() == 0 {
            assert_eq!(
                all,
                Vec::from_iter(evaluators.iter().copied().flat_map(predictions))
            );
            assert_eq!(errors[0][0] as usize, evaluators.len().pow(2));
        }
    }
    Ok(comm.barrier()?)
}

/// Each worker's own state, such as its reader's position, goes into the main worker's checkpoint.
fn checkpoint(comm: &mut Communicator) -> Outcome {
    let state = |worker| BTreeMap::from([("samples seen".to_owned(), samples(worker))]);
    if let Some(states) = comm.gather_values(&state(comm.rank()), &[0])? {
        assert_eq!(states, Vec::from_iter((0..comm.size()).map(state)));
        for (worker, state) in comm.members().iter().zip(states) {
            println!("worker {} on {}: {state:?}", worker.rank, worker.host_name);
        }
    }
    Ok(())
}

fn learn(comm: &mut Communicator, memory: &impl Memory) -> Outcome {
    aggregate(comm, memory)?;
    evaluate(comm, memory)?;
    checkpoint(comm)
}

fn main() -> Outcome {
    common::launch(4, |launch| {
        let (mut config, gpu) = memory::choose(&launch)?;
        config.pack_threshold = 4 << 10;
        let mut comm = Communicator::from_launcher(&config)?;
        match gpu {
            Some(gpu) => learn(&mut comm, &gpu),
            None => learn(&mut comm, &Host),
        }
    })
}
