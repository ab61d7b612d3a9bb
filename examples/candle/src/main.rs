//! Tensor parallelism from candle, in f16 and bf16. Each rank holds some columns of a perceptron's first
//! layer and the matching rows of its second, and one all-reduce adds up their outputs.
//!
//!     cargo run                    # two ranks, on the CPU
//!     cargo run --features cuda    # on two GPUs, or both on one

use std::cell::RefCell;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Device, Error, InplaceOp1, Layout, Result, Tensor, bail};
use ringfold::{Communicator, Config, Sum};

const RANKS: usize = 2;
const TOKENS: usize = 8;
const WIDTH: usize = 64;
const HIDDEN: usize = 256;

/// Sums a tensor over all ranks, in place. On a GPU the call is ordered on candle's own stream.
struct AllReduce(RefCell<Communicator>);

fn elements(layout: &Layout) -> Result<std::ops::Range<usize>> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        bail!("the tensor must be contiguous")
    };
    Ok(start..end)
}

impl InplaceOp1 for AllReduce {
    fn name(&self) -> &'static str {
        "all-reduce"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let mut comm = self.0.borrow_mut();
        let range = elements(layout)?;
        match storage {
            CpuStorage::F16(values) => comm.all_reduce(&mut values[range], Sum),
            CpuStorage::BF16(values) => comm.all_reduce(&mut values[range], Sum),
            other => bail!("this example has no all-reduce of {:?}", other.dtype()),
        }
        .map_err(Error::wrap)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        use candle_core::cuda::CudaStorageSlice;
        let mut comm = self.0.borrow_mut();
        let range = elements(layout)?;
        let dtype = storage.dtype();
        match &mut storage.slice {
            CudaStorageSlice::F16(values) => comm.all_reduce(&mut values.slice_mut(range), Sum),
            CudaStorageSlice::BF16(values) => comm.all_reduce(&mut values.slice_mut(range), Sum),
            _ => bail!("this example has no all-reduce of {dtype:?}"),
        }
        .map_err(Error::wrap)
    }
}

/// The same numbers on every rank, between -1/4 and 1/4.
fn matrix(rows: usize, columns: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let values = (0..rows * columns).map(|at| ((at * at + rows) as f32).sin() / 4.0);
    Tensor::from_iter(values, device)?
        .reshape((rows, columns))?
        .to_dtype(dtype)
}

/// candle cannot multiply bf16 matrices on the CPU, so there it is done in f32.
fn multiply(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let dtype = if a.device().is_cpu() {
        DType::F32
    } else {
        a.dtype()
    };
    a.to_dtype(dtype)?
        .matmul(&b.to_dtype(dtype)?.contiguous()?)?
        .to_dtype(a.dtype())
}

fn run(comm: Communicator) -> Result<()> {
    let rank = comm.rank();
    let share = HIDDEN / comm.size();
    let device = comm.device().map_or(Ok(Device::Cpu), Device::new_cuda)?;
    let all_reduce = AllReduce(RefCell::new(comm));
    for (dtype, tolerance) in [(DType::F16, 0.004), (DType::BF16, 0.03)] {
        let input = matrix(TOKENS, WIDTH, dtype, &device)?;
        let up = matrix(WIDTH, HIDDEN, dtype, &device)?;
        let down = matrix(HIDDEN, WIDTH, dtype, &device)?;
        let forward = |up: &Tensor, down: &Tensor| multiply(&multiply(&input, up)?.relu()?, down);

        let output = forward(
            &up.narrow(1, rank * share, share)?,
            &down.narrow(0, rank * share, share)?,
        )?;
        output.inplace_op1(&all_reduce)?;
        all_reduce
            .0
            .borrow_mut()
            .synchronize()
            .map_err(Error::wrap)?;

        let largest = |tensor: Tensor| {
            tensor
                .to_dtype(DType::F32)?
                .abs()?
                .max_all()?
                .to_scalar::<f32>()
        };
        let whole = forward(&up, &down)?;
        let error = largest((output - &whole)?)? / largest(whole)?;
        assert!(
            error < tolerance,
            "in {dtype:?} the sum is {error} away from the whole layer's output"
        );
        println!("rank {rank}, {dtype:?}: within {error:.1e} of the whole layer's output");
    }
    Ok(())
}

fn main() -> Result<()> {
    #[allow(unused_mut)]
    let mut configs = vec![Config::default(); RANKS];
    #[cfg(feature = "cuda")]
    for (rank, config) in configs.iter_mut().enumerate() {
        config.device = Some(rank % ringfold::cuda::device_count().map_err(Error::wrap)?);
    }
    let comms = Communicator::join_all(&configs).map_err(Error::wrap)?;
    let threads = Vec::from_iter(
        comms
            .into_iter()
            .map(|comm| std::thread::spawn(|| run(comm))),
    );
    threads
        .into_iter()
        .try_for_each(|thread| thread.join().expect("a rank panicked"))
}
