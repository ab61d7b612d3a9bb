//! The layout of a link's segment: a pair of queues, the state of the multicast offers, and the slots.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicU32;

use super::queue::{INLINE_BYTES, Payload, QueuePair, SLOTS};
use crate::os::Segment;

/// What a segment starts with. The slots follow.
#[repr(C)]
struct SegmentHead {
    queues: QueuePair,
    /// For each end, how far the offer of its multicast buffer to the other end has got.
    offers: [AtomicU32; 2],
}

const FIRST_SLOT: usize = size_of::<SegmentHead>();

pub(crate) fn segment_bytes(slot_bytes: usize) -> usize {
    FIRST_SLOT + SLOTS * slot_bytes
}

/// A segment that is known to be large enough.
pub(super) struct Mapping {
    segment: Segment,
    slot_bytes: usize,
}

impl Mapping {
    pub fn new(segment: Segment, slot_bytes: usize) -> io::Result<Self> {
        if segment.len() < segment_bytes(slot_bytes) {
            return Err(damaged());
        }
        Ok(Self {
            segment,
            slot_bytes,
        })
    }

    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    #[inline(always)]
    pub fn queues(&self) -> &QueuePair {
        &self.head().queues
    }

    /// The state of the offer that the lower end makes, or else of the other end's.
    pub fn offer(&self, of_lower: bool) -> &AtomicU32 {
        &self.head().offers[usize::from(of_lower)]
    }

    #[inline(always)]
    fn head(&self) -> &SegmentHead {
        // SAFETY: `new` checked the segment's size, and a mapping is aligned to a page. It starts as zeros,
        // any bytes are a valid `SegmentHead`, and every field of it allows shared mutation.
        unsafe { &*self.segment.as_ptr().cast() }
    }

    /// The address of a payload, if `bytes` fit there.
    #[inline(always)]
    pub fn locate(&self, payload: Option<Payload>, bytes: usize) -> io::Result<*mut u8> {
        match payload {
            Some(Payload::Inline(address)) if bytes <= INLINE_BYTES => Ok(address),
            Some(Payload::Slot(slot)) if usize::from(slot) < SLOTS && bytes <= self.slot_bytes => {
                let offset = FIRST_SLOT + usize::from(slot) * self.slot_bytes;
                Ok(self.segment.as_ptr().wrapping_add(offset))
            }
            _ => Err(damaged()),
        }
    }
}

#[cold]
pub(super) fn damaged() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        "the memory shared with it is damaged",
    )
}
