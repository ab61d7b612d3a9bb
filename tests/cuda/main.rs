//! Collectives on device memory. `scripts/test` runs them on the stand-in driver; on a machine with a GPU
//! and NVRTC they run unchanged with `cargo test --test cuda -- --skip stand_in`.

#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;

mod arguments;
mod collectives;
mod direct;
mod faults;
mod graphs;
mod groups;
mod kernels;
mod nvrtc_cache;
mod plans;
mod stand_in;
mod stand_in_costs;
mod stand_in_drivers;
mod stand_in_kernel;
mod streams;
mod support;
