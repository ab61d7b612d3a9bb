//! The numbers by which objects are named.

/// What the caller holds in place of a stream, event, module, function or graph. Never reused.
pub type Handle = usize;

/// A device's ordinal. There are only primary contexts, so it names a context too.
pub type Device = usize;

/// A device and one of its queues. Only the first task of a queue can run.
pub type QueueId = (Device, usize);
