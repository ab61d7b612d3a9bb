//! A link over TCP: each message is its header and then its payload, with nothing between.
//!
//! The caller's thread makes the system calls. Payloads go from and to the caller's buffers where they
//! can; only what the kernel will not take yet is copied, into a backlog.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use crate::os::{Handle, Interest, StripedSockets};
use crate::plan::QUEUE_DEPTH;
use crate::transport::{Fault, Header};

// Payloads travel as they lie in memory, and so do headers.
const _: () = assert!(
    cfg!(target_endian = "little"),
    "the wire format is little-endian"
);

const HEADER_BYTES: usize = size_of::<Header>();

/// From this size on, a second read costs less than a copy out of the inbox.
const LANDING_BYTES: usize = 16 * 1024;

/// Up to this size, joining header and payload costs less than a call that takes them apart.
const JOINED_BYTES: usize = 2048;

/// Up to this size, a copy costs less than a packet.
const PACKET_BYTES: usize = 16 << 10;

pub(crate) struct TcpLink {
    socket: StripedSockets,
    /// The unsent ends of messages, and how much of the first has gone since.
    backlog: VecDeque<Vec<u8>>,
    flushed: usize,
    /// Where short messages are put together. They are younger than the backlog.
    outbox: Vec<u8>,
    /// The message being received, and how many bytes of it have come.
    inbox: Vec<u8>,
    received: usize,
    traffic: u64,
}

impl TcpLink {
    pub fn new(socket: StripedSockets) -> Self {
        Self {
            socket,
            backlog: VecDeque::new(),
            flushed: 0,
            outbox: Vec::new(),
            inbox: Vec::new(),
            received: 0,
            traffic: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.backlog.len() < QUEUE_DEPTH
    }

    /// A short message that `is_followed` at once by another waits for that, or for `flush`, to share its packet.
    pub fn send(&mut self, header: &Header, payload: &[u8], is_followed: bool) -> io::Result<()> {
        let header = bytemuck::bytes_of(header);
        let shares_packet = is_followed || !self.outbox.is_empty();
        if payload.len()
            <= if shares_packet {
                PACKET_BYTES
            } else {
                JOINED_BYTES
            }
        {
            self.outbox.extend_from_slice(header);
            self.outbox.extend_from_slice(payload);
            return if is_followed && self.backlog.is_empty() {
                Ok(())
            } else {
                self.flush().map(drop)
            };
        }
        let sent = if self.flush()? {
            moved(self.socket.write_both(header, payload))?
        } else {
            0
        };
        if sent < HEADER_BYTES + payload.len() {
            self.backlog.push_back(
                [
                    &header[sent.min(HEADER_BYTES)..],
                    &payload[sent.saturating_sub(HEADER_BYTES)..],
                ]
                .concat(),
            );
        }
        Ok(())
    }

    /// Hands all that is unsent to the kernel, and says whether it took it.
    pub fn flush(&mut self) -> io::Result<bool> {
        let is_clear = self.flush_backlog()?;
        if !self.outbox.is_empty() {
            let sent = if is_clear {
                moved(self.socket.write(&self.outbox))?
            } else {
                0
            };
            self.backlog
                .extend((sent < self.outbox.len()).then(|| self.outbox[sent..].to_vec()));
            self.outbox.clear();
        }
        Ok(self.backlog.is_empty())
    }

    fn flush_backlog(&mut self) -> io::Result<bool> {
        while let Some(rest) = self.backlog.front() {
            let sent = moved(self.socket.write(&rest[self.flushed..]))?;
            self.flushed += sent;
            self.traffic += sent as u64;
            if self.flushed < rest.len() {
                return Ok(false);
            }
            self.backlog.pop_front();
            self.flushed = 0;
        }
        Ok(true)
    }

    pub fn receive(
        &mut self,
        expected: &Header,
        bytes: usize,
        landing: Option<&mut [u8]>,
    ) -> Result<Option<*const u8>, Fault> {
        let mut landing = landing.filter(|_| bytes >= LANDING_BYTES);
        // Nothing lands in the caller's buffer before its header has been compared.
        let boxed = HEADER_BYTES + if landing.is_some() { 0 } else { bytes };
        self.inbox.resize(self.inbox.len().max(boxed), 0);
        while self.received < HEADER_BYTES + bytes {
            let read = moved(self.socket.read(match &mut landing {
                Some(payload) if self.received >= HEADER_BYTES => {
                    &mut payload[self.received - HEADER_BYTES..]
                }
                _ => &mut self.inbox[self.received..boxed],
            }))?;
            self.received += read;
            self.traffic += read as u64;
            let header = &self.inbox[..HEADER_BYTES];
            if self.received >= HEADER_BYTES && header != bytemuck::bytes_of(expected) {
                return Err(Fault::Unexpected(bytemuck::pod_read_unaligned(header)));
            }
            if read == 0 {
                return Ok(None);
            }
        }
        Ok(Some(
            landing.map_or(self.inbox[HEADER_BYTES..].as_ptr(), |payload| {
                payload.as_ptr()
            }),
        ))
    }

    pub fn peek(&mut self) -> io::Result<Option<Header>> {
        if self.received < HEADER_BYTES {
            self.inbox.resize(self.inbox.len().max(HEADER_BYTES), 0);
            let read = moved(
                self.socket
                    .read(&mut self.inbox[self.received..HEADER_BYTES]),
            )?;
            self.received += read;
            self.traffic += read as u64;
        }
        Ok((self.received >= HEADER_BYTES)
            .then(|| bytemuck::pod_read_unaligned(&self.inbox[..HEADER_BYTES])))
    }

    pub fn release(&mut self) {
        self.received = 0;
    }

    pub fn awaited(&self, interest: Interest) -> (Handle, Interest) {
        self.socket.awaited(interest)
    }

    pub fn traffic(&self) -> u64 {
        self.traffic
    }
}

/// The bytes that a non-blocking call moved: none if it would block, and an error at the stream's end.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}
