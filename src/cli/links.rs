//! Short names for the kinds of link.

use ringfold::config::Protection;
use ringfold::{Communicator, Memory};

/// What carries buffers in this memory between this rank and `peer`.
pub fn name(communicator: &Communicator, peer: usize, memory: Memory) -> String {
    let members = communicator.members();
    let shares_memory = members[peer].host == members[communicator.rank()].host;
    let kind = match memory {
        #[cfg(feature = "cuda")]
        Memory::Device => communicator.device_link(peer).unwrap_or("none"),
        _ if shares_memory => "shm",
        _ => "tcp",
    };
    match communicator.protection(peer) {
        Protection::Encryption => format!("{kind}-encrypted"),
        Protection::Checksum => format!("{kind}-checksum"),
        _ => kind.into(),
    }
}
