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

// `exec` encodes a rank's plans as a program, and launches the kernel of `kernels/run.cu` on it. The kernel
// sends and receives through the queues that `transport` sets up. Two kinds of thread run beside the kernel, and
// neither calls CUDA: proxies carry queues over sockets, and the watchdog ends the kernel's waits after a failure or
// a timeout.

mod control_block;
mod driver;
mod exec;
mod jit;
mod layout;
mod resources;
mod transport;
mod watchdog;

pub(crate) use driver::api::KeepContext;
pub use driver::device::device_count;
pub use driver::implicit::{implied_device, mapped_address};
pub use driver::query::{
    DeviceInfo, Installation, Location, allocate, current_device, describe, free, is_driver_loaded,
    locate,
};
pub use driver::stream::Stream;
pub(crate) use driver::stream::{Owner, UseGuard};
pub(crate) use exec::executor::Executor;
pub(crate) use exec::startup::{Startup, Unfinished};
pub(crate) use exec::submit::{Batch, submit};
pub use jit::programs::{KernelReport, precompile, precompile_where};
pub(crate) use jit::utilities::DeviceCopy;
pub(crate) use watchdog::Watchdog;
