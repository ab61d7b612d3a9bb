//! An authenticated connection to a peer, on which a link is built.

use super::tcp::stream::Stream;
use crate::os::{Segment, Socket};

/// One end of a connection.
#[derive(Debug)]
pub(crate) enum Connection {
    /// Memory that both ends have mapped. A byte written on `socket` wakes the other end.
    Shared { segment: Segment, socket: Socket },
    /// One TCP connection, or several.
    Tcp(Stream),
}

impl Connection {
    /// The connection that a handshake made. Between ranks on one host it comes with a `segment`.
    pub fn new(stream: Stream, segment: Option<Segment>) -> Self {
        match segment {
            Some(segment) => Self::Shared {
                segment,
                socket: stream.into_socket(),
            },
            None => Self::Tcp(stream),
        }
    }

    /// Makes one connection out of two to the same peer. Only TCP has a use for the second.
    pub fn join(mut self, other: Self) -> Self {
        if let (Self::Tcp(ours), Self::Tcp(theirs)) = (&mut self, other) {
            ours.join(theirs);
        }
        self
    }
}

#[cfg(test)]
impl Connection {
    /// Both ends of a connection through shared memory.
    pub fn shared_pair(bytes: usize) -> std::io::Result<(Self, Self)> {
        let (ours, segment_handle) = Segment::create_with_handle(bytes)?;
        let theirs = Segment::attach(segment_handle, bytes)?;
        let (near, far) = Socket::pair()?;
        Ok((
            Self::new(near.into(), Some(ours)),
            Self::new(far.into(), Some(theirs)),
        ))
    }

    /// Both ends of so many TCP connections over loopback. One is plain, and several are encrypted.
    pub fn tcp_pair(sockets: usize) -> std::io::Result<(Self, Self)> {
        use super::tcp::record::Protection;
        let protection = if sockets == 1 {
            Protection::None
        } else {
            Protection::Encryption
        };
        let [near, far] = super::tcp::tests::pair(sockets, protection);
        Ok((Self::Tcp(near), Self::Tcp(far)))
    }
}
