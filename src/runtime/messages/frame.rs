//! The frames of the message protocol, how each fits in a link's header, and the credit that they carry.
//!
//! | Word of the header | Holds |
//! |---|---|
//! | `sequence` | the credit that the frame's sender has returned so far, modulo 2^32 |
//! | `position` | the kind of frame (8 bits), the element type (8) and the element's size (16) |
//! | `signature[0]` | a tag, the number of a message, or a count of messages |
//! | `signature[1]` | a length in elements, or in bytes for `Data` |

use super::transfer::Envelope;
use crate::transport::Header;
use crate::types::element::{ElementType, Format};

/// The most that a rank buffers for one peer, and for all its peers together.
const PEER_BOUND: usize = 4 << 20;
const TOTAL_BOUND: usize = 256 << 20;

/// What a buffered message counts for besides its payload.
const ENVELOPE_BYTES: usize = 128;

/// The credit that each sender has with each receiver, among this many ranks.
pub(super) fn credit_bound(ranks: usize) -> u32 {
    (TOTAL_BOUND / ranks.next_power_of_two()).min(PEER_BOUND) as u32
}

/// The credit that a message uses while it is buffered.
#[inline(always)]
pub(super) fn credit_for(envelope: Envelope) -> u32 {
    u32::try_from(envelope.bytes() + ENVELOPE_BYTES).unwrap_or(u32::MAX)
}

/// Each of the first three begins a message. Both ends count those, which gives each message its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// A whole message: the payload is in this frame.
    Whole(Envelope),
    /// The payload follows in `Data` frames, without waiting for a receive.
    Eager(Envelope),
    /// The payload stays with the sender until it gets an `Accept`.
    Announce(Envelope),
    /// A receive has matched this announced message.
    Accept { number: u64 },
    /// The next bytes of this message.
    Data { number: u64, bytes: usize },
    /// The sender has run out of credit, and asks for a `Credit` frame.
    CreditQuery,
    /// The answer. Like every frame, it carries the credit that has been returned.
    Credit,
    /// The last frame of a rank that leaves. It has read the envelopes of this many messages from the link.
    Farewell { envelopes: u64 },
}

impl Frame {
    /// The length of the payload that follows the header.
    #[inline(always)]
    pub fn payload_bytes(self) -> usize {
        match self {
            Self::Whole(envelope) => envelope.bytes(),
            Self::Data { bytes, .. } => bytes,
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn encode(self, returned_credit: u32) -> Header {
        let begin = |kind: u32, Envelope { tag, format, len }| {
            let position = kind | (format.kind as u32) << 8 | u32::from(format.size) << 16;
            (position, [tag, len as u64])
        };
        let (position, signature) = match self {
            Self::Whole(envelope) => begin(0, envelope),
            Self::Eager(envelope) => begin(1, envelope),
            Self::Announce(envelope) => begin(2, envelope),
            Self::Accept { number } => (3, [number, 0]),
            Self::Data { number, bytes } => (4, [number, bytes as u64]),
            Self::CreditQuery => (5, [0, 0]),
            Self::Credit => (6, [0, 0]),
            Self::Farewell { envelopes } => (7, [envelopes, 0]),
        };
        Header {
            sequence: returned_credit,
            position,
            signature,
        }
    }

    /// `None` for a header that no frame gives, or whose message could not fit in memory.
    #[inline(always)]
    pub fn decode(header: &Header) -> Option<Self> {
        let [number, len] = header.signature;
        let len = usize::try_from(len).ok()?;
        let envelope = || {
            let format = Format {
                kind: ElementType::from_code((header.position >> 8) as u8)?,
                size: (header.position >> 16) as u16,
            };
            isize::try_from(len.checked_mul(format.size())?).ok()?;
            Some(Envelope {
                tag: header.signature[0],
                format,
                len,
            })
        };
        Some(match header.position as u8 {
            0 => Self::Whole(envelope()?),
            1 => Self::Eager(envelope()?),
            2 => Self::Announce(envelope()?),
            3 => Self::Accept { number },
            4 => Self::Data { number, bytes: len },
            5 => Self::CreditQuery,
            6 => Self::Credit,
            7 => Self::Farewell { envelopes: number },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(19), ..Default::default() })]

        #[test]
        fn any_header_is_refused_or_gives_a_frame_that_encodes_to_the_same(
            kind in 0_u32..9, element in 0_u32..20, size: u16, first: u64, len: u64, shift in 0..64,
        ) {
            let position = kind | element << 8 | u32::from(size) << 16;
            let header = Header { sequence: 7, position, signature: [first, len >> shift] };
            if let Some(frame) = Frame::decode(&header) {
                frame.payload_bytes(); // It would panic on an overflow.
                prop_assert_eq!(Frame::decode(&frame.encode(7)), Some(frame));
            }
        }
    }
}
