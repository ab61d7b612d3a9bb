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
// that never call CUDA stand by: `relay` serves sockets, and `watch` ends waits that are hopeless.
// Ranks that are all in one process first try to meet at a `table`, and do without the queues.

mod cache;
mod connect;
mod device;
mod driver;
mod executor;
mod implicit;
mod kernels;
mod launch;
mod link;
mod loan;
mod memory;
mod nvrtc;
mod pace;
mod pass;
mod query;
mod relay;
mod route;
mod run;
mod signal;
mod stream;
mod submit;
mod table;
mod watch;

pub(crate) use driver::KeepContext;
#[cfg(feature = "cli")]
pub(crate) use driver::means_no_gpu;
pub(crate) use executor::Executor;
pub use implicit::{implied_device, mapped_address};
pub use kernels::{KernelReport, precompile};
pub(crate) use launch::Piece;
pub use query::{
    DeviceInfo, Installation, Location, allocate, current_device, describe, device_count, free,
    is_driver_loaded, locate,
};
pub use stream::Stream;
pub(crate) use stream::{Hold, Owner};
pub(crate) use submit::{Batch, submit};
pub(crate) use watch::Watch;
