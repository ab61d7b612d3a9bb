//! What every message starts with, and why a receiver may not get one.

use std::io;

use crate::types::call::CallNumber;

/// The call at which the number in a header first wraps. It is small, so that tests cover the wrap.
const FIRST_WRAP: u32 = 1000;

/// The start of every message. The receiver builds the header that it expects and compares the two. If they
/// are equal, it knows the payload's length, so the header does not state one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The low bits of the call's number, less `FIRST_WRAP`.
    pub sequence: u32,
    /// The message's chunk and tile, mixed with a digest of the earlier calls.
    pub position: u32,
    /// The call's signature.
    pub signature: [u64; 2],
}

impl Header {
    #[inline(always)]
    pub fn new(number: CallNumber, chunk: usize, tile: usize, signature: [u64; 2]) -> Self {
        Self {
            sequence: (number.sequence as u32).wrapping_sub(FIRST_WRAP),
            position: (tile as u32).wrapping_add((chunk as u32).rotate_left(16))
                ^ number.history_hash,
            signature,
        }
    }
}

/// Why a message cannot be received.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The next message is not the expected one. Its payload has not been touched.
    Unexpected(Header),
    /// The link has failed: the peer has gone, or its bytes are damaged.
    Broken(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}
