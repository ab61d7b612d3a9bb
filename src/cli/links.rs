//! Short names for the kinds of link.

use ringfold::config::Protection;
use ringfold::{Communicator, Memory};

/// What carries buffers in this memory between this rank and `peer`.
pub fn name(communicator: &Communicator, peer: usize, memory: Memory) -> String {
    let members = communicator.members();
    let shares_memory = members[peer].host == members[communicator.rank()].host;
    let name = match (shares_memory, memory, communicator.protection(peer)) {
        (true, Memory::Host, _) => "shm",
        (true, ..) => "gpu",
        (false, _, Protection::Encryption) => "tcp-encrypted",
        (false, _, Protection::Checksum) => "tcp-checksum",
        (false, ..) => "tcp",
    };
    name.into()
}
