//! A link over TCP: each message is its header and then its payload, with nothing between.
//!
//! The caller's thread makes the system calls. A long payload goes from and to the caller's buffer without
//! a copy, unless it must be encrypted or the OS cannot take it yet.

use std::io;

use super::stream::{Stream, UNBUFFERED_BYTES, moved};
use crate::os::{Handle, Interest};
use crate::plan::QUEUE_DEPTH;
use crate::transport::header::{Fault, Header};

// Payloads and headers travel as they lie in memory.
const _: () = assert!(
    cfg!(target_endian = "little"),
    "the wire format is little-endian"
);

const HEADER_BYTES: usize = size_of::<Header>();

/// Up to this size, copying the payload behind its header costs less than sending the two as separate parts.
const JOINED_BYTES: usize = 2048;

/// Up to this size, copying a payload so that it shares a packet with another message costs less than a packet of its
/// own.
const PACKET_BYTES: usize = 16 << 10;

pub(crate) struct TcpLink {
    stream: Stream,
    /// The message being received, and how many bytes of it have come.
    inbox: Vec<u8>,
    received: usize,
}

impl TcpLink {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            inbox: Vec::new(),
            received: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.stream.backlog() < QUEUE_DEPTH
    }

    /// Sends a message. If it is short and `is_followed` at once by another, the link holds it until that message or
    /// `flush`, so that the two share a packet.
    pub fn send(&mut self, header: &Header, payload: &[u8], is_followed: bool) -> io::Result<()> {
        let shares_packet = is_followed || self.stream.has_gathered();
        let longest_copy = if shares_packet {
            PACKET_BYTES
        } else {
            JOINED_BYTES
        };
        self.stream.gather(bytemuck::bytes_of(header));
        if payload.len() > longest_copy {
            return self.stream.send(payload);
        }
        self.stream.gather(payload);
        if is_followed && self.stream.backlog() == 0 {
            return Ok(());
        }
        self.flush().map(drop)
    }

    /// Hands all that is unsent to the OS, and says whether the OS took it.
    pub fn flush(&mut self) -> io::Result<bool> {
        self.stream.flush()
    }

    /// The payload of the next message, once all its `bytes` have come. A long one is put in `destination`,
    /// which must be the same in every call for one message.
    pub fn receive(
        &mut self,
        expected: &Header,
        bytes: usize,
        destination: Option<&mut [u8]>,
    ) -> Result<Option<*const u8>, Fault> {
        let mut destination = destination.filter(|_| bytes >= UNBUFFERED_BYTES);
        let inbox_bytes = HEADER_BYTES + if destination.is_some() { 0 } else { bytes };
        self.inbox.resize(self.inbox.len().max(inbox_bytes), 0);
        loop {
            // Nothing is written to the caller's buffer before its header has been compared.
            if let Some(header) = self.header().filter(|header| header != expected) {
                return Err(Fault::Unexpected(header));
            }
            if self.received >= HEADER_BYTES + bytes {
                break;
            }
            let target = match &mut destination {
                Some(payload) if self.received >= HEADER_BYTES => {
                    &mut payload[self.received - HEADER_BYTES..]
                }
                _ => &mut self.inbox[self.received..inbox_bytes],
            };
            let read = if self.received >= HEADER_BYTES {
                self.stream.read_unbuffered(target)
            } else {
                self.stream.read(target)
            };
            match moved(read)? {
                0 => return Ok(None),
                count => self.received += count,
            }
        }
        let payload = destination
            .as_deref()
            .unwrap_or(&self.inbox[HEADER_BYTES..]);
        Ok(Some(payload.as_ptr()))
    }

    /// The header of the next message, once that has come.
    pub fn peek(&mut self) -> io::Result<Option<Header>> {
        self.inbox.resize(self.inbox.len().max(HEADER_BYTES), 0);
        while self.received < HEADER_BYTES {
            let target = &mut self.inbox[self.received..HEADER_BYTES];
            match moved(self.stream.read(target))? {
                0 => break,
                count => self.received += count,
            }
        }
        Ok(self.header())
    }

    fn header(&self) -> Option<Header> {
        (self.received >= HEADER_BYTES)
            .then(|| bytemuck::pod_read_unaligned(&self.inbox[..HEADER_BYTES]))
    }

    pub fn release(&mut self) {
        self.received = 0;
    }

    /// What to wait on before sleeping. It fails if the path to the peer is dead.
    pub fn park(&self, interest: Interest) -> io::Result<(Handle, Interest)> {
        self.stream.check_silence()?;
        Ok(self.awaited(interest))
    }

    pub fn awaited(&self, interest: Interest) -> (Handle, Interest) {
        self.stream.awaited(interest)
    }

    pub fn traffic(&self) -> u64 {
        self.stream.traffic()
    }
}
