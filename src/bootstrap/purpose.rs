//! What a connection is for. The dialler says so in its handshake.

use serde::{Deserialize, Serialize};

/// It must fit [`PURPOSE_BYTES`](super::handshake::PURPOSE_BYTES) in postcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Rendezvous,
    /// The control connection between two processes. `from` is the identity of the dialler's listeners.
    Control {
        from: u64,
    },
    /// A connection that one link of one communicator is built on.
    Data(DataPurpose),
    /// A connection that carries nothing. How it closes shows whether the process at its other end has ended.
    Sentinel {
        from: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DataPurpose {
    pub from: RankAddress,
    pub to: RankAddress,
    pub channel: u8,
    /// The length of the segment, if the two ranks share memory.
    pub bytes: u64,
}

/// One rank of one communicator, among those that a process holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RankAddress {
    /// A random number, which only the members of the communicator learn.
    pub mailbox: u64,
    pub rank: usize,
}
