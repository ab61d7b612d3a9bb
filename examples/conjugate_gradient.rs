//! Solves Poisson's equation on a square grid by conjugate gradients, with the rows divided among the ranks.
//!
//! Each iteration needs one row from each neighbour, the *halo*. It travels while the rank works on the rows that
//! do not need it. `conjugate_gradient [SIDE] [blocking]` sets the grid's side, and turns the overlap off.

mod common;

use std::time::Instant;

use common::{Outcome, launch, noise};
use ringfold::{Communicator, Max, Operation, Result, Sum};

/// One rank's rows. A vector *with halos* has one more row before them and one after, which are zero at the
/// edges of the grid.
struct Slab {
    side: usize,
    rows: usize,
    above: Option<usize>,
    below: Option<usize>,
    overlaps: bool,
}

impl Slab {
    /// Sets `product` to the five-point Laplacian of `vector`, after filling in the vector's halos.
    fn multiply(
        &self,
        comm: &mut Communicator,
        vector: &mut [f64],
        product: &mut [f64],
    ) -> Result<()> {
        let side = self.side;
        let rows = self.rows;
        let (top_halo, rest) = vector.split_at_mut(side);
        let (own, bottom_halo) = rest.split_at_mut(rows * side);
        let own = &*own;
        let exchange = [
            self.above.map(|rank| Operation::receive(top_halo, rank)),
            self.below.map(|rank| Operation::receive(bottom_halo, rank)),
            self.above.map(|rank| Operation::send(&own[..side], rank)),
            self.below
                .map(|rank| Operation::send(&own[(rows - 1) * side..], rank)),
        ];
        let exchange = exchange.into_iter().flatten();
        let interior = &mut product[side..(rows - 1) * side];
        if self.overlaps {
            comm.scope(|scope| {
                _ = scope.start_group(exchange);
                laplacian(own, interior, side);
                Ok(())
            })?;
        } else {
            comm.group(exchange)?;
            laplacian(own, interior, side);
        }
        for row in [0, rows - 1] {
            laplacian(
                &vector[row * side..],
                &mut product[row * side..][..side],
                side,
            );
        }
        Ok(())
    }

    /// Returns this rank's rows of the `x` with `A x = b`, and the number of iterations.
    fn solve(&self, comm: &mut Communicator, b: &[f64]) -> Result<(Vec<f64>, u32)> {
        let own = self.side..self.side + b.len();
        let mut x = vec![0.0; b.len()];
        let mut residual = b.to_vec();
        let mut direction = self.with_halos(b);
        let mut product = vec![0.0; b.len()];
        let mut norm = dot(comm, &residual, &residual)?;
        let goal = norm * 1e-20;
        let mut iterations = 0;
        while norm > goal {
            self.multiply(comm, &mut direction, &mut product)?;
            let direction = &mut direction[own.clone()];
            let step = norm / dot(comm, direction, &product)?;
            x.iter_mut()
                .zip(&*direction)
                .for_each(|(x, d)| *x += step * d);
            residual
                .iter_mut()
                .zip(&product)
                .for_each(|(r, p)| *r -= step * p);
            let next_norm = dot(comm, &residual, &residual)?;
            let ratio = next_norm / norm;
            direction
                .iter_mut()
                .zip(&residual)
                .for_each(|(d, r)| *d = r + ratio * *d);
            norm = next_norm;
            iterations += 1;
        }
        Ok((x, iterations))
    }

    fn with_halos(&self, own: &[f64]) -> Vec<f64> {
        let halo = vec![0.0; self.side];
        [&halo, own, &halo].concat()
    }
}

/// Applies the stencil. Row `r` of `output` belongs to row `r + 1` of `input`.
fn laplacian(input: &[f64], output: &mut [f64], side: usize) {
    for (row, output) in output.chunks_exact_mut(side).enumerate() {
        let [up, middle, down] = [0, 1, 2].map(|offset| &input[(row + offset) * side..][..side]);
        for column in 0..side {
            output[column] = 4.0 * middle[column] - up[column] - down[column];
        }
        output[1..]
            .iter_mut()
            .zip(middle)
            .for_each(|(to, left)| *to -= left);
        output
            .iter_mut()
            .zip(&middle[1..])
            .for_each(|(to, right)| *to -= right);
    }
}

fn dot(comm: &mut Communicator, a: &[f64], b: &[f64]) -> Result<f64> {
    let mut sum: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
    comm.all_reduce(&mut sum, Sum)?;
    Ok(sum)
}

fn main() -> Outcome {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let side: usize = arguments.first().map_or(Ok(48), |side| side.parse())?;
    launch(3, |_| {
        let mut comm = Communicator::from_env()?;
        let rank = comm.rank();
        let size = comm.size();
        if side < 2 * size {
            return Err("each rank needs at least two rows".into());
        }
        let rows = side * rank / size..side * (rank + 1) / size;
        let slab = Slab {
            side,
            rows: rows.len(),
            above: rank.checked_sub(1),
            below: Some(rank + 1).filter(|&below| below < size),
            overlaps: arguments.get(1).is_none_or(|word| word != "blocking"),
        };

        // The right-hand side comes from a known solution. It is computed with no communication, so a wrong
        // halo could not cancel out.
        let known_row = |row: usize| {
            (0..side).map(move |column| match row.checked_sub(1) {
                Some(row) if row < side => f64::from(noise(row, column)),
                _ => 0.0,
            })
        };
        let known = Vec::from_iter((rows.start..rows.end + 2).flat_map(known_row));
        let mut b = vec![0.0; rows.len() * side];
        laplacian(&known, &mut b, side);

        let mut times = Vec::new();
        let mut solution = (Vec::new(), 0);
        for _ in 0..if arguments.is_empty() { 1 } else { 9 } {
            let start = Instant::now();
            solution = slab.solve(&mut comm, &b)?;
            times.push(start.elapsed() / solution.1);
        }
        times.sort();

        let (x, iterations) = solution;
        let errors = x
            .iter()
            .zip(&known[side..])
            .map(|(x, known)| (x - known).abs());
        let mut error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
        assert!(error < 1e-6, "the solution is off by {error}");
        comm.all_reduce(&mut error, Max)?;
        if rank == 0 {
            let micros = times[times.len() / 2].as_secs_f64() * 1e6;
            println!(
                "{iterations} iterations, largest error {error:.1e}, µs an iteration: {micros:.2}"
            );
        }
        Ok(())
    })
}
