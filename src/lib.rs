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

// Unit tests share code with the integration tests, which know the crate by this name.
#[cfg(test)]
extern crate self as ringfold;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod algo;
mod call;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod comm;
#[cfg(feature = "cuda")]
pub mod cuda;
mod element;
mod error;
mod host;
mod job;
mod link;
pub mod log;
mod mismatch;
mod names;
mod os;
pub mod plan;
mod trace;
mod world;

pub use algo::{Scenario, Selection};
pub use call::{Algorithm, Call, Collective, Composite, Extent, Memory};
pub use comm::{
    Buffer, BufferMut, Buffers, Communicator, IntoBuffers, JoinMonitor, Joining, Monitor,
    Operation, Pending, Resizable, Untyped, Value, View,
};
pub use element::{
    BitAnd, BitOr, BitXor, Bitwise, Custom, CustomReduction, Element, ElementType, F8E4M3, F8E5M2,
    Factor, FactorValue, Form, Format, HostFunction, Max, Mean, Min, Number, Operator, Plain,
    PreMulSum, Product, Reducer, Reduction, Scalar, Sum,
};
pub use error::{Error, Result};
#[cfg(fuzzing)]
pub use world::fuzzing;
pub use world::{
    Config, Family, InterfaceFilter, Launch, MAX_RANKS, Meeting, Member, Token, UniqueId,
};
#[cfg(feature = "cuda")]
pub use {cuda::Stream, cudarc};
