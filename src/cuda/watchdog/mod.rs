//! The watchdog: finds out what a rank's GPU waits for, and ends the waits once the communicator has failed.
//!
//! It never calls CUDA, since another thread may hold the context's lock until the GPU drains. A kernel that
//! spins writes `reports` to pinned memory. A stream that waits at gates writes the id of one of the `round_notes`.

mod health;
mod reports;
mod round_notes;
mod thread;

pub(crate) use health::Watchdog;
pub(crate) use reports::CAPTURED_NUMBER;
pub(crate) use round_notes::{RoundNote, Wait};
