//! A program that depends on Ringfold. `scripts/install-test` builds it outside the checkout.

use ringfold::{Communicator, Sum};

fn main() -> ringfold::Result<()> {
    let mut comm = Communicator::from_env()?;
    let rank = comm.rank();
    let size = comm.size();
    let mut values = Vec::from_iter((0..100_000).map(|index| (index * (rank + 1)) as u64));
    comm.all_reduce(&mut values, Sum)?;
    let factor = (size * (size + 1) / 2) as u64;
    assert!((0..).zip(&values).all(|(index, &sum)| sum == index * factor));
    println!("rank {rank} of {size} ends with {}", values[values.len() - 1]);
    Ok(())
}

/// Compiles only if the application's cudarc is the one that Ringfold uses.
#[cfg(feature = "gpu")]
pub fn on_gpu(comm: &mut Communicator, values: &mut cudarc::driver::CudaSlice<f32>) -> ringfold::Result<()> {
    comm.all_reduce(values, Sum)
}
