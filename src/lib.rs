//! Collective communication in pure Rust: all-reduce and its family, over shared memory, TCP and CUDA.
//!
//! Several *ranks*, which are threads or processes on one machine or many, each hold a [`Communicator`]
//! and make the same calls in the same order.
//!
//! ```
//! use ringfold::{Communicator, Config, Sum, UniqueId};
//!
//! let id = UniqueId::local()?;
//! let ranks = [0, 1, 2, 3].map(|rank| {
//!     let id = id.clone();
//!     std::thread::spawn(move || {
//!         let mut comm = Communicator::join(id, rank, 4, &Config::default())?;
//!         let mut gradients = vec![rank as f32; 1 << 20];
//!         comm.all_reduce(&mut gradients, Sum)?;
//!         Ok::<_, ringfold::Error>(gradients)
//!     })
//! });
//! for rank in ranks {
//!     assert!(rank.join().unwrap()?.iter().all(|&sum| sum == 0.0 + 1.0 + 2.0 + 3.0));
//! }
//! # Ok::<(), ringfold::Error>(())
//! ```
//!
//! Processes call [`Communicator::from_env`] instead, and are started by `ringfold run -n 4 -- program`,
//! torchrun, mpirun or srun. For GPUs, set [`Config::device`] and pass cudarc's slices to the same calls.
//!
//! Every rank gets the same bits, and they do not depend on the size of the message, the link or the
//! processor. Ranks that disagree on a call, and ranks that die, end in an [`Error`] that names them.
//!
//! Each algorithm is a pure function that yields a plan, which a checker proves: see [`plan`].

// The command, and the code that unit tests share with integration tests, name the crate as outsiders do.
#[cfg(any(test, feature = "cli"))]
extern crate self as ringfold;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// Declares a function of [`nccl`] without exporting its name, which could clash with NCCL's own.
#[cfg(all(feature = "cli", feature = "cuda"))]
macro_rules! c_function {
    ($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        $(#[$doc])*
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result $body
    };
}

mod algo;
mod bootstrap;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod comm;
mod control;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod host;
pub mod log;
#[cfg(all(feature = "cli", feature = "cuda"))]
#[doc(hidden)]
pub mod nccl;
mod os;
pub mod plan;
mod runtime;
pub mod study;
mod timeline;
mod transport;
mod types;

pub use algo::{Scenario, Selection};
pub use bootstrap::config::Config;
pub use bootstrap::exchange;
pub use bootstrap::id::{Meeting, UniqueId};
pub use bootstrap::launch::Launch;
pub use bootstrap::peer_info::Member;
pub use comm::{
    Any, Buffer, BufferMut, Communicator, Container, IntoBuffers, Joining, Messenger, Monitor,
    Operation, Pending, Resizable, Scope, Separate, Status, Value, View, raw, wait_any,
    wait_any_within,
};
pub use types::call::{Algorithm, Collective, Memory};
pub use types::element::{
    BitAnd, BitOr, BitXor, Custom, Element, F8E4M3, F8E5M2, Indexed, Max, Mean, Min, Operator,
    Plain, PreMulSum, Product, Reducer, Sum,
};
pub use types::error::{Error, Result};
pub use {bytemuck, half};
#[cfg(feature = "cuda")]
pub use {cuda::Stream, cudarc};

#[cfg(feature = "cli")]
pub mod bench {
    //! Times plans of your own with the code of `ringfold bench`.
    pub use crate::cli::bench::{Record, Report, time_plans};
}

pub mod config {
    //! The types of the fields of a [`Config`](crate::Config), and the library's limits.
    pub use crate::bootstrap::config::{GpuWait, Token};
    pub use crate::bootstrap::filter::{Family, InterfaceFilter};
    pub use crate::control::MAX_RANKS;
    pub use crate::transport::Protection;
}

pub mod element {
    //! num-complex's complex numbers, and the classes of element types for generic code.
    pub use crate::types::element::{Bitwise, Complex, IndexedBy, Number, Scalar};
}

pub mod traits {
    //! Bounds of the calls' arguments, for generic code that passes them on.
    pub use crate::comm::{Filter, Waitable, WithOutput};
}

pub mod error {
    //! The details that an [`Error`](crate::Error) carries.
    pub use crate::types::call::{Call, Composite, Extent};
    pub use crate::types::cause::{CudaError, CudaErrorKind, SystemError};
}
