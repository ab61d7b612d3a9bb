//! Forming communicators. This code runs on the caller's thread, and blocks until it is done.
//!
//! Each way begins by reserving a [mailbox](super::thread::Mailbox), and ends when every rank holds the
//! contacts of all ranks.

mod exchange;
mod grow;
mod join;
mod shrink;
mod subset;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::types::error::Error;
pub(crate) use subset::Subset;

/// The error with which `rank` gives up, if `cancel` is set.
fn cancelled(cancel: &AtomicBool, rank: usize) -> Option<Error> {
    cancel.load(Relaxed).then_some(Error::Aborted { rank })
}
