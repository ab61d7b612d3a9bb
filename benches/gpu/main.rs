//! What `scripts/gpu-check` needs beside `ringfold bench`: the machine's own speeds, the time to a
//! first result, and a way to time NCCL on one GPU. Each line of output is a name, a colon and a value.
//!
//!     cargo bench --bench gpu [-- describe | copies BYTES | first | two-copies LIBRARY COPY BYTES...]

mod two_copies;

#[path = "../timing/mod.rs"]
mod timing;

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use ringfold::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};
use ringfold::{Communicator, Config, Sum, UniqueId, cuda};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> std::process::ExitCode {
    let arguments = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|argument| argument != "--bench"),
    );
    let outcome = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] if cuda::device_count().is_err() => describe(),
        [] => describe()
            .and_then(|()| first())
            .and_then(|()| copies(256 << 20)),
        ["describe"] => describe(),
        ["copies", bytes] => bytes.parse().map_err(Into::into).and_then(copies),
        ["first"] => first(),
        ["two-copies", library, copy, ref sizes @ ..] => two_copies::run([library, copy], sizes),
        _ => Err(
            "expected describe, copies BYTES, first, or two-copies LIBRARY COPY BYTES...".into(),
        ),
    };
    u8::from(outcome.inspect_err(|error| eprintln!("{error}")).is_err()).into()
}

fn describe() -> Result {
    let found = cuda::describe();
    match found.driver {
        Ok((major, minor)) => println!("driver: CUDA {major}.{minor}"),
        Err(error) => println!("no driver: {error}"),
    }
    match found.nvrtc {
        Ok(((major, minor), path)) => println!("nvrtc: {major}.{minor}\nnvrtc file: {path}"),
        Err(error) => println!("no nvrtc: {error}"),
    }
    if let Some(device) = found.devices.first() {
        println!("gpus: {}\ngpu: {}", found.devices.len(), device.name);
    }
    Ok(())
}

/// Plain copies of `bytes` bytes: within the GPU, and to and from pinned memory at once.
fn copies(bytes: usize) -> Result {
    cuda::device_count()?;
    let context = CudaContext::new(0)?;
    let streams = [context.new_stream()?, context.new_stream()?];
    let buffers = [
        streams[0].alloc_zeros::<u8>(bytes)?,
        streams[1].alloc_zeros::<u8>(bytes)?,
    ];
    let [from, to] = [0, 1].map(|at| buffers[at].device_ptr(&streams[at]).0);
    let [first, second] = [0, 1].map(|at| streams[at].cu_stream());
    context.synchronize()?;

    // SAFETY: both buffers have `bytes` bytes, and outlive the copies.
    let within = || Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, first) }?);
    println!(
        "device copy seconds: {:e}",
        median_seconds(&streams, within)?
    );

    // SAFETY: the pinned block is zeroed before it becomes a slice, the host leaves it alone while the copies
    // run, and it is freed after them. The two streams use different halves and different buffers.
    unsafe {
        let block = result::malloc_host(2 * bytes, 0)?;
        block.cast::<u8>().write_bytes(0, 2 * bytes);
        let (down, up) =
            std::slice::from_raw_parts_mut(block.cast::<u8>(), 2 * bytes).split_at_mut(bytes);
        let both_ways = || {
            result::memcpy_dtoh_async(down, from, first)?;
            Ok(result::memcpy_htod_async(to, up, second)?)
        };
        println!(
            "pinned copies seconds: {:e}",
            median_seconds(&streams, both_ways)?
        );
        Ok(result::free_host(block)?)
    }
}

fn median_seconds(streams: &[Arc<CudaStream>], mut enqueue: impl FnMut() -> Result) -> Result<f64> {
    const BATCH: u32 = 10;
    let [seconds] = timing::median_seconds(7, |_, _| -> Result {
        (0..BATCH).try_for_each(|_| enqueue())?;
        Ok(streams.iter().try_for_each(|stream| stream.synchronize())?)
    })?;
    Ok(seconds / f64::from(BATCH))
}

/// From before two threads join until both hold their first sum. The context exists already, as it does
/// in a program that has tensors to reduce. The kernel cache is as the caller left it.
fn first() -> Result {
    cuda::device_count()?;
    let context = CudaContext::new(0)?;
    let input = |rank: usize| Vec::from_iter((0..256).map(|at| (at * (rank + 1)) as f32));
    let mut buffers = [
        context.new_stream()?.clone_htod(&input(0))?,
        context.new_stream()?.clone_htod(&input(1))?,
    ];
    context.synchronize()?;

    let start = Instant::now();
    let id = UniqueId::local()?;
    let rank = |rank, buffer: &mut CudaSlice<f32>| -> Result<_> {
        let mut config = Config::from_env()?;
        config.device = Some(0);
        let mut comm = Communicator::join(id, rank, 2, &config)?;
        comm.all_reduce(buffer, Sum)?;
        comm.synchronize()?;
        Ok((start.elapsed(), comm))
    };
    let [ours, theirs] = &mut buffers;
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| rank(1, theirs));
        (rank(0, ours), theirs.join().expect("rank 1 panicked"))
    });
    let elapsed = ours?.0.max(theirs?.0);
    for buffer in &buffers {
        if buffer.stream().clone_dtoh(buffer)? != input(2) {
            return Err("the first sum is wrong".into());
        }
    }
    println!("first collective seconds: {:e}", elapsed.as_secs_f64());
    Ok(())
}
