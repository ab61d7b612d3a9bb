//! `ringfold bench`: checks and times collectives with nccl-tests' flags, columns and formulas.
//!
//! | Module | Its job |
//! |---|---|
//! | `flags`, `setup` | what to measure |
//! | `calls` | each call's arguments and buffers, and the result that it must give |
//! | `libraries` | Ringfold and any other library, behind one interface |
//! | `process`, `worker`, `timing` | the threads, their joining, and the one timing loop |
//! | `report` | the figures as JSON, as a table and as a plot |
//! | `command`, `own_plans` | the two ways to start: from the command line, and from a program |

mod calls;
mod command;
mod flags;
mod libraries;
mod own_plans;
mod process;
mod report;
mod setup;
mod timing;
mod worker;

pub use command::main;
pub use flags::Options;
pub use own_plans::time_plans;
pub use report::{Record, Report};
