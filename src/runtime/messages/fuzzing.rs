//! The fuzz target for the frames of sends and receives.

use super::frame::Frame;
use crate::transport::Header;

/// A series of headers. Each is refused, or gives a frame that fits in memory and is encoded without loss.
pub fn frames(input: &[u8]) {
    for bytes in input.chunks_exact(size_of::<Header>()) {
        let header: Header = bytemuck::pod_read_unaligned(bytes);
        let Some(frame) = Frame::decode(&header) else {
            continue;
        };
        if let Frame::Whole(envelope) | Frame::Eager(envelope) | Frame::Announce(envelope) = frame {
            assert!(isize::try_from(envelope.bytes()).is_ok(), "{frame:?}");
        }
        assert_eq!(Frame::decode(&frame.encode(header.sequence)), Some(frame));
    }
}
