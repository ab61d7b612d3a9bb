//! Times all-reduce between two threads on one GPU, over the sockets of any library with NCCL's C API.
//!
//! NCCL before 2.30 refuses two ranks on one GPU of one host, and two processes would take turns on the GPU.
//! So each thread gets a copy of the library's file. NCCL reads `NCCL_HOSTID` once, so copies that are first
//! called under different values take each other for different hosts.

use std::ffi::c_void;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use libloading::Library;
use ringfold::cudarc::driver::sys::CUstream;
use ringfold::cudarc::driver::{CudaContext, CudaStream, DevicePtrMut};

use crate::Result;

const FLOAT: i32 = 7;
const SUM: i32 = 0;

type Comm = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

struct Nccl {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> i32,
    init_rank: unsafe extern "C" fn(*mut Comm, i32, UniqueId, i32) -> i32,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, i32, i32, Comm, CUstream) -> i32,
    destroy: unsafe extern "C" fn(Comm) -> i32,
}

fn check(name: &str, status: i32) -> Result {
    match status {
        0 => Ok(()),
        _ => Err(format!("{name} returned {status}").into()),
    }
}

impl Nccl {
    /// Loads a copy, and has it read its host id. No other thread may use the environment meanwhile.
    fn load(path: &str) -> Result<Self> {
        // SAFETY: the user names a library with NCCL's API, which has these functions. It is never unloaded.
        // This program's other threads have not started, and those of the libraries are idle.
        let nccl = unsafe {
            std::env::set_var("NCCL_HOSTID", path);
            let library = Box::leak(Box::new(Library::new(path)?));
            Self {
                get_unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                destroy: *library.get("ncclCommDestroy")?,
            }
        };
        nccl.leave(nccl.join(nccl.unique_id()?, 0, 1)?)?;
        Ok(nccl)
    }

    fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: `id` has the layout of `ncclUniqueId`.
        check("ncclGetUniqueId", unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id)
    }

    fn join(&self, id: UniqueId, rank: i32, size: i32) -> Result<Comm> {
        let mut comm = std::ptr::null_mut();
        // SAFETY: the id came from the library, and `comm` has room for the result.
        check("ncclCommInitRank", unsafe {
            (self.init_rank)(&mut comm, size, id, rank)
        })?;
        Ok(comm)
    }

    fn leave(&self, comm: Comm) -> Result {
        // SAFETY: `join` made the communicator, and it is not used again.
        check("ncclCommDestroy", unsafe { (self.destroy)(comm) })
    }
}

struct Rank<'a> {
    nccl: &'a Nccl,
    comm: Comm,
    rank: usize,
    stream: Arc<CudaStream>,
    barrier: &'a Barrier,
}

impl Rank<'_> {
    /// Checks one call in place, and returns the median seconds of a call in three batches.
    fn measure(&self, bytes: usize) -> Result<f64> {
        let input =
            |factor: usize| Vec::from_iter((0..bytes / 4).map(|at| (at % 16381 * factor) as f32));
        let mut buffer = self.stream.clone_htod(&input(self.rank + 1))?;
        let address = buffer.device_ptr_mut(&self.stream).0;
        let batch = |calls: usize| -> Result<f64> {
            self.stream.synchronize()?;
            self.barrier.wait();
            let start = Instant::now();
            for _ in 0..calls {
                // SAFETY: the buffer holds that many floats, and outlives the wait below.
                check("ncclAllReduce", unsafe {
                    (self.nccl.all_reduce)(
                        address,
                        address,
                        bytes / 4,
                        FLOAT,
                        SUM,
                        self.comm,
                        self.stream.cu_stream(),
                    )
                })?;
            }
            self.stream.synchronize()?;
            let seconds = start.elapsed().as_secs_f64() / calls as f64;
            // An allocation or a pageable copy by this thread could hold up a kernel of the other.
            self.barrier.wait();
            Ok(seconds)
        };
        batch(1)?;
        if self.stream.clone_dtoh(&buffer)? != input(3) {
            return Err(format!("the sum of {bytes} bytes is wrong").into());
        }
        let calls = ((16 << 20) / bytes).clamp(1, 50);
        let mut times = [batch(calls)?, batch(calls)?, batch(calls)?];
        times.sort_by(f64::total_cmp);
        Ok(times[1])
    }
}

/// Prints each size, a colon, and the slower rank's seconds for one call.
pub fn run(paths: [&str; 2], sizes: &[&str]) -> Result {
    let sizes = sizes
        .iter()
        .map(|size| Ok(size.parse::<usize>()?.max(4)))
        .collect::<Result<Vec<_>>>()?;
    let context = CudaContext::new(0)?;
    let copies = [Nccl::load(paths[0])?, Nccl::load(paths[1])?];
    let id = copies[0].unique_id()?;
    let barrier = Barrier::new(2);
    let measure_all = |rank: usize| -> Result<Vec<f64>> {
        let stream = context.new_stream()?;
        let nccl = &copies[rank];
        let comm = nccl.join(id, rank as i32, 2)?;
        let rank = Rank {
            nccl,
            comm,
            rank,
            stream,
            barrier: &barrier,
        };
        let times = sizes
            .iter()
            .map(|&bytes| rank.measure(bytes))
            .collect::<Result<_>>()?;
        nccl.leave(comm)?;
        Ok(times)
    };
    // After a failure the other thread would wait for ever, so the process ends.
    let run_rank = |rank| {
        measure_all(rank).unwrap_or_else(|error| {
            eprintln!("rank {rank}: {error}");
            std::process::exit(1)
        })
    };
    let (ours, theirs) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| run_rank(1));
        (run_rank(0), theirs.join().expect("rank 1 panicked"))
    });
    for (bytes, (ours, theirs)) in sizes.iter().zip(ours.into_iter().zip(theirs)) {
        println!("{bytes}: {:e}", ours.max(theirs));
    }
    Ok(())
}
