//! What a connection is for. The dialler says so in its handshake.

use serde::{Deserialize, Serialize};

/// It must fit [`PURPOSE_BYTES`](super::handshake::PURPOSE_BYTES) in postcard. `rank` is the dialler's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Rendezvous,
    Control { rank: u16 },
    Connection { rank: u16, channel: u8, bytes: u64 },
}
