//! The driver's `state`, and what it does with each kind of object that the state holds.

mod capture;
mod memory;
mod queues;
mod state;
mod stream;
mod work;

pub use state::{CONTEXT_STACK, Context, Driver, Function, Locked, Module, current_context, lock};
