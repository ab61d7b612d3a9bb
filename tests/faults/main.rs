//! Faults, put to real processes through the public API: no hang, no wrong answer, and no stranger let in.
//!
//! Each test directs [subprocesses](rig::Subprocess), which stay alive until it ends, since a survivor that exits
//! would release the others. The ignored tests are slow or need tools; `scripts/test-faults` runs them.

#![cfg(target_os = "linux")]

#[macro_use]
mod rig;

mod admission;
mod death;
mod elastic;
mod encryption;
mod ending;
mod environments;
mod groups;
mod hosts;
mod launchers;
mod mismatch;
mod paths;
mod process;
mod soak;
mod stalls;
mod starting;
mod strangers;
