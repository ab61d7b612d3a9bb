//! The public API.

mod buffer;
mod communicator;
mod composite;
#[cfg(feature = "cuda")]
mod device;
mod elastic;
mod filter;
mod inspect;
mod joining;
mod messenger;
mod monitor;
mod operation;
mod pending;
pub mod raw;
mod regroup;
mod run;
mod start;
mod value;

pub use crate::runtime::messages::Status;
pub use crate::runtime::operation::Operation;
pub use buffer::{Buffer, BufferMut, Container, IntoBuffers, Separate, View, WithOutput};
pub use communicator::Communicator;
pub use composite::announced::Resizable;
pub use filter::{Any, Filter};
pub use joining::Joining;
pub use messenger::Messenger;
pub use monitor::Monitor;
pub use pending::{Pending, Waitable, wait_any, wait_any_within};
pub use start::Scope;
pub use value::Value;
