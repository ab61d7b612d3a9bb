//! Data-parallel training: four processes teach a small network, each on a quarter of the samples, and
//! reach the weights that one process reaches on all of them.
//!
//!     cargo run --example data_parallel

mod common;

use common::{Outcome, assert_close, noise};
use ringfold::{Communicator, Sum};

const INPUTS: usize = 6;
const HIDDEN: usize = 16;
const SAMPLES: usize = 256;
const STEPS: usize = 150;
const RATE: f32 = 0.15;

/// The first layer's weights and biases, then the second layer's.
type Tensors = [Vec<f32>; 4];

fn initial(seed: usize) -> Tensors {
    [HIDDEN * INPUTS, HIDDEN, HIDDEN, 1]
        .map(|len| (0..len).map(|at| 0.4 * noise(seed + len, at)).collect())
}

/// These samples' share of the mean squared error, and of its gradient.
fn backpropagate(
    [w1, b1, w2, b2]: &Tensors,
    samples: impl Iterator<Item = usize>,
) -> (f32, Tensors) {
    let mut loss = 0.0;
    let mut gradient = [w1, b1, w2, b2].map(|tensor| vec![0.0; tensor.len()]);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    for sample in samples {
        let x: [f32; INPUTS] = std::array::from_fn(|feature| noise(1000 + sample, feature));
        let target = (x[0] + x[1]).sin() - 0.5 * x[2];
        let hidden = Vec::from_iter(
            w1.chunks(INPUTS)
                .zip(b1)
                .map(|(row, bias)| (dot(row, &x) + bias).tanh()),
        );
        let error = dot(w2, &hidden) + b2[0] - target;
        loss += error * error / SAMPLES as f32;

        let slope = 2.0 * error / SAMPLES as f32;
        gradient[3][0] += slope;
        for (unit, activation) in hidden.iter().enumerate() {
            let inner = slope * w2[unit] * (1.0 - activation * activation);
            gradient[2][unit] += slope * activation;
            gradient[1][unit] += inner;
            gradient[0][unit * INPUTS..]
                .iter_mut()
                .zip(x)
                .for_each(|(entry, x)| *entry += inner * x);
        }
    }
    (loss, gradient)
}

fn descend(weights: &mut Tensors, gradient: &Tensors) {
    weights
        .iter_mut()
        .flatten()
        .zip(gradient.iter().flatten())
        .for_each(|(weight, slope)| *weight -= RATE * slope);
}

fn train(comm: &mut Communicator) -> Outcome<(Tensors, Vec<f32>)> {
    let mut weights = initial(comm.rank());
    weights
        .iter_mut()
        .try_for_each(|tensor| comm.broadcast(tensor, 0))?;
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let (loss, mut gradient) =
            backpropagate(&weights, (comm.rank()..SAMPLES).step_by(comm.size()));
        comm.all_reduce_list(&mut gradient, Sum)?;
        descend(&mut weights, &gradient);
        // Only the report needs the loss, so it is summed in the background while the next step computes.
        let mut loss = [loss];
        losses.push(comm.start(move |comm| comm.all_reduce(&mut loss, Sum).map(|()| loss[0])));
    }
    Ok((
        weights,
        losses
            .into_iter()
            .map(|loss| loss.wait())
            .collect::<Result<_, _>>()?,
    ))
}

fn main() -> Outcome {
    common::launch(4, |_| {
        let mut comm = Communicator::from_env()?;
        let (weights, losses) = train(&mut comm)?;

        let mut expected = initial(0);
        for _ in 0..STEPS {
            let (_, gradient) = backpropagate(&expected, 0..SAMPLES);
            descend(&mut expected, &gradient);
        }
        assert_close(&weights.concat(), &expected.concat());
        assert!(losses[STEPS - 1] < losses[0] / 10.0);
        assert!(
            comm.all_gather_values(&weights)?
                .iter()
                .all(|theirs| *theirs == weights)
        );
        if comm.rank() == 0 {
            let ranks = comm.size();
            let first = losses[0];
            let last = losses[STEPS - 1];
            println!(
                "{ranks} ranks took the loss from {first:.4} to {last:.4}, with the weights of one process"
            );
        }
        Ok(())
    })
}
