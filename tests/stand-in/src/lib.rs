//! A strict stand-in for the CUDA driver, for tests. See `docs/stand-in.md`.
//!
//! An entry point in `api` checks its arguments against the `driver`'s state and puts `work` on a
//! `stream`, which feeds one of the `queues`. The `scheduler` runs it later, on a thread of its own;
//! kernels go to the `ptx` interpreter.
#![cfg(target_os = "linux")]

mod api;
mod capture;
mod counters;
mod driver;
mod exit;
mod handles;
mod hook;
mod host_functions;
mod memory;
mod ptx;
mod queues;
mod races;
mod scheduler;
mod settings;
mod status;
mod stream;
mod work;
