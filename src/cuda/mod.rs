//! CUDA: streams, and what a program or a binding needs to know about the GPUs.
//!
//! Join with [`Config::device`](crate::Config::device) set, and pass cudarc's slices and views to the same
//! calls as host slices. A call returns once it is enqueued, and its result is good once
//! [`Communicator::synchronize`](crate::Communicator::synchronize) has succeeded.
//!
//! ```no_run
//! use ringfold::cudarc::driver::CudaContext;
//! use ringfold::{Communicator, Config, Sum};
//!
//! let mut config = Config::from_env()?;
//! config.device = Some(0);
//! let mut comm = Communicator::from_launcher(&config)?;
//! let stream = CudaContext::new(0)?.default_stream();
//! let mut gradients = stream.clone_htod(&[0.5_f32; 1024])?;
//! comm.all_reduce(&mut gradients, Sum)?;
//! comm.synchronize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Nothing here changes the thread's current context, and a missing driver is an error, not a panic.

// A step on a stream is: wait for flags, run one short kernel or copy, write flags. `run` turns a job
// into such steps over the queues of `link`, and `submit` decides when each may be enqueued. Two threads
// that never call CUDA stand by: `proxy` serves sockets, and `watchdog` ends waits that are hopeless.
// Ranks that are all in one process first try to meet at a `table`, and do without the queues.

mod driver;
mod exec;
mod jit;
mod transport;
mod watchdog;

pub(crate) use driver::api::KeepContext;
pub use driver::implicit::{implied_device, mapped_address};
pub use driver::query::{
    DeviceInfo, Installation, Location, allocate, current_device, describe, device_count, free,
    is_driver_loaded, locate,
};
pub use driver::stream::Stream;
pub(crate) use driver::stream::{Hold, Owner};
pub(crate) use exec::executor::Executor;
pub(crate) use exec::launch::Piece;
pub(crate) use exec::submit::{Batch, submit};
pub use jit::programs::{KernelReport, precompile};
pub(crate) use watchdog::Watchdog;
