//! Forming communicators. This code runs on the caller's thread, and blocks until it is done.
//!
//! Each way begins by reserving a [mailbox](super::thread::Mailbox), and ends when every rank holds the
//! contacts of all ranks.

mod exchange;
mod grow;
mod join;
mod shrink;
mod subset;

pub(crate) use subset::Subset;
