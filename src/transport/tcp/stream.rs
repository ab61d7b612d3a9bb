//! A non-blocking stream of bytes to one peer: encrypted, checksummed or plain, as its handshake agreed.
//!
//! Links and control connections both run on it. Sending always succeeds at once, because what the OS
//! does not take yet goes into a backlog. Reading returns only bytes that have been verified.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use super::record::{Codec, Damaged, Key, Layout, Protection, RECORD_HEADER_BYTES};
use super::socket_set::SocketSet;
use crate::os::{Handle, Interest, Socket};

/// From this size on, a second read costs less than a copy out of a buffer.
pub(super) const UNBUFFERED_BYTES: usize = 16 << 10;

/// The bounds on a read whose record has an unknown length. The upper one holds any record that is too
/// short to be read in place.
const LEAST_READ_AHEAD: usize = 2 << 10;
const MOST_READ_AHEAD: usize = UNBUFFERED_BYTES + 256;

const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// The keys of a connection's two directions, as one end sees them.
pub(crate) struct Keys {
    pub sending: Key,
    pub receiving: Key,
}

pub(crate) struct Stream {
    sockets: SocketSet,
    protection: Protection,
    silence_limit: Duration,
    sender: Box<Sender>,
    /// `None` if the stream is plain.
    receiver: Option<Box<Receiver>>,
}

impl From<Socket> for Stream {
    /// A plain stream.
    fn from(socket: Socket) -> Self {
        Self {
            sockets: socket.into(),
            protection: Protection::None,
            silence_limit: DEFAULT_SILENCE_LIMIT,
            sender: Box::default(),
            receiver: None,
        }
    }
}

impl Stream {
    pub fn new(socket: Socket, protection: Protection, keys: &Keys) -> Self {
        let mut stream = Self::from(socket);
        stream.protection = protection;
        stream.sender.codec = Codec::new(protection, &keys.sending);
        stream.receiver = Codec::new(protection, &keys.receiving)
            .map(Receiver::new)
            .map(Box::new);
        stream.set_silence_limit(DEFAULT_SILENCE_LIMIT);
        stream
    }

    /// Adds the sockets of another stream to the same peer. Neither stream has been used, and the peer
    /// joins its ends in the same order.
    pub fn join(&mut self, other: Self) {
        self.sockets.join(other.sockets);
    }

    /// The first of its sockets.
    pub fn socket(&self) -> &Socket {
        self.sockets.first()
    }

    /// The socket of a stream that has not been used. What is then sent on it has no protection.
    pub fn into_socket(self) -> Socket {
        self.sockets.into_first()
    }

    /// Buffers a few bytes for the next `send` or `flush`, so that they share its packet.
    pub fn gather(&mut self, bytes: &[u8]) {
        self.sender.gathered.extend_from_slice(bytes);
    }

    pub fn has_gathered(&self) -> bool {
        !self.sender.gathered.is_empty()
    }

    /// Sends what was gathered and then `bytes`. It adds at most one entry to the backlog.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sender.send(&mut self.sockets, bytes)
    }

    /// Hands all that is unsent to the OS, and says whether the OS took it.
    pub fn flush(&mut self) -> io::Result<bool> {
        if self.has_gathered() {
            self.send(&[])?;
            return Ok(self.is_flushed());
        }
        self.sender.flush_backlog(&mut self.sockets)
    }

    pub fn is_flushed(&self) -> bool {
        self.backlog() == 0 && !self.has_gathered()
    }

    /// The number of sends that the OS has not yet taken whole.
    pub fn backlog(&self) -> usize {
        self.sender.backlog.len()
    }

    /// Reads like a socket: `WouldBlock` if nothing has come, and 0 at the end. The stream reads ahead, so a
    /// caller may sleep only after `WouldBlock`.
    pub fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.receive(target, false)
    }

    /// Like `read`, but saves a copy by receiving a long record in `target` and verifying it there. After
    /// `WouldBlock`, the next call must pass the same `target`.
    pub fn read_unbuffered(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.receive(target, true)
    }

    fn receive(&mut self, target: &mut [u8], unbuffered: bool) -> io::Result<usize> {
        let Some(receiver) = &mut self.receiver else {
            return self.sockets.read(target);
        };
        let sockets = &mut self.sockets;
        match receiver.read(|buffer| sockets.read(buffer), target, unbuffered) {
            Ok(count) => Ok(count),
            Err(ReadError::Io(error)) => Err(error),
            Err(ReadError::Damaged) => Err(self.damage()),
        }
    }

    #[cold]
    fn damage(&self) -> io::Error {
        let [ours, theirs] = self.addresses();
        let check = match self.protection {
            Protection::Encryption => "authentication",
            _ => "checksum",
        };
        let damage = Damage(format!(
            "a record from {theirs} to {ours} failed its {check}"
        ));
        io::Error::new(ErrorKind::InvalidData, damage)
    }

    /// This end's IP address and the other end's, for messages.
    fn addresses(&self) -> [String; 2] {
        [self.socket().address(), self.socket().peer_address()].map(|address| match address {
            Ok(address) => address.ip().to_canonical().to_string(),
            Err(_) => "an unknown address".to_owned(),
        })
    }

    /// Sets for how long the far machine may be silent. Idle connections are probed to find that out.
    pub fn set_silence_limit(&mut self, limit: Duration) {
        self.silence_limit = limit;
        if self.protection != Protection::None {
            // Without probes the stream still works, and a dead path shows as a timeout of the call.
            for socket in self.sockets.all() {
                _ = socket.keep_alive(limit);
            }
        }
    }

    /// Fails with `TimedOut` if the far machine has not answered for the whole limit.
    pub fn check_silence(&self) -> io::Result<()> {
        if self.protection == Protection::None {
            return Ok(());
        }
        let silences = self.sockets.all().iter().filter_map(Socket::unanswered_for);
        match silences.max() {
            Some(silence) if silence >= self.silence_limit => {
                let [ours, theirs] = self.addresses();
                let message = format!("{theirs} has not answered {ours} for {silence:.0?}");
                Err(io::Error::new(ErrorKind::TimedOut, message))
            }
            _ => Ok(()),
        }
    }

    /// What to wait on until the next byte can be read or written.
    pub fn awaited(&self, interest: Interest) -> (Handle, Interest) {
        self.sockets.awaited(interest)
    }

    /// The bytes that have passed through the sockets, in both directions.
    pub fn traffic(&self) -> u64 {
        self.sockets.traffic()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("sockets", &self.sockets)
            .field("protection", &self.protection)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Damage(String);

/// Whether a stream returned `error` because bytes were changed on their way.
pub(crate) fn is_damage(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Damage>())
}

/// The bytes that a non-blocking call moved: none if it would block, and an error at the stream's end.
pub(super) fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

#[derive(Default)]
struct Sender {
    /// `None` if the stream is plain.
    codec: Option<Codec>,
    /// Bytes that wait for the next send. They are not yet in a record.
    gathered: Vec<u8>,
    /// Encoded bytes that the OS has not taken.
    backlog: VecDeque<Unsent>,
    /// An empty buffer, kept for its capacity.
    free_buffer: Vec<u8>,
}

struct Unsent {
    encoded: Vec<u8>,
    /// How much of it the OS has taken.
    sent: usize,
}

impl Sender {
    fn send(&mut self, sockets: &mut SocketSet, bytes: &[u8]) -> io::Result<()> {
        let is_clear = self.flush_backlog(sockets);
        // What travels is `encoded` and then `tail`, which is still in the caller's buffer.
        let mut encoded = std::mem::take(&mut self.free_buffer);
        let tail = match &mut self.codec {
            None => {
                encoded.extend_from_slice(&self.gathered);
                bytes
            }
            Some(codec) => {
                let rest = codec.seal(&self.gathered, &mut encoded);
                encoded.extend_from_slice(rest);
                codec.seal(bytes, &mut encoded)
            }
        };
        self.gathered.clear();

        let length = encoded.len() + tail.len();
        let written = match is_clear {
            Ok(true) if length > 0 => moved(sockets.write(&encoded, tail)),
            other => other.map(|_| 0),
        };
        // The backlog keeps the bytes even after an error, because the error may be temporary and the stream must
        // have no gap.
        let sent = *written.as_ref().unwrap_or(&0);
        if sent == length {
            self.recycle(encoded);
        } else {
            let sent_of_encoded = sent.min(encoded.len());
            encoded.extend_from_slice(&tail[sent - sent_of_encoded..]);
            self.backlog.push_back(Unsent {
                encoded,
                sent: sent_of_encoded,
            });
        }
        written.map(drop)
    }

    fn flush_backlog(&mut self, sockets: &mut SocketSet) -> io::Result<bool> {
        while let Some(first) = self.backlog.front_mut() {
            first.sent += moved(sockets.write(&first.encoded[first.sent..], &[]))?;
            if first.sent < first.encoded.len() {
                return Ok(false);
            }
            let encoded = std::mem::take(&mut first.encoded);
            self.backlog.pop_front();
            self.recycle(encoded);
        }
        Ok(true)
    }

    fn recycle(&mut self, mut encoded: Vec<u8>) {
        if encoded.capacity() > self.free_buffer.capacity() {
            encoded.clear();
            self.free_buffer = encoded;
        }
    }
}

pub(super) enum ReadError {
    Io(io::Error),
    Damaged,
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Damaged> for ReadError {
    fn from(_: Damaged) -> Self {
        Self::Damaged
    }
}

/// Turns records back into bytes.
pub(super) struct Receiver {
    codec: Codec,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been verified, and that the caller has not read.
    verified: Range<usize>,
    /// The part of `buffer` that has come from the socket, and that has not been verified.
    encoded: Range<usize>,
    /// How much of a body that is read in place lies in the caller's buffer.
    unbuffered_bytes: usize,
}

impl Receiver {
    pub fn new(codec: Codec) -> Self {
        Self {
            codec,
            buffer: Vec::new(),
            verified: 0..0,
            encoded: 0..0,
            unbuffered_bytes: 0,
        }
    }

    /// Reads verified bytes. `source` reads from the socket.
    pub fn read(
        &mut self,
        mut source: impl FnMut(&mut [u8]) -> io::Result<usize>,
        target: &mut [u8],
        unbuffered: bool,
    ) -> Result<usize, ReadError> {
        while self.verified.is_empty() {
            let layout = self.codec.layout(&self.buffer[self.encoded.clone()])?;
            let needed = match layout {
                None => RECORD_HEADER_BYTES,
                Some(layout) if self.encoded.len() < layout.prefix => layout.prefix,
                Some(layout) if self.encoded.len() >= layout.prefix + layout.body => {
                    self.open_in_buffer(layout)?;
                    break;
                }
                Some(layout)
                    if unbuffered && (UNBUFFERED_BYTES..=target.len()).contains(&layout.body) =>
                {
                    return self.read_unbuffered(source, layout, &mut target[..layout.body]);
                }
                Some(_) if self.unbuffered_bytes > 0 => {
                    return Err(io::Error::other("a read in place changed its target").into());
                }
                Some(layout) => layout.prefix + layout.body,
            };
            match source(self.room_for(needed))? {
                0 if self.encoded.is_empty() => return Ok(0),
                0 => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                count => self.encoded.end += count,
            }
        }
        let count = target.len().min(self.verified.len());
        target[..count].copy_from_slice(&self.buffer[self.verified.start..][..count]);
        self.verified.start += count;
        Ok(count)
    }

    /// Moves the encoded bytes to the front of the buffer, and returns the room behind them. Together they
    /// hold at least `needed` bytes.
    fn room_for(&mut self, needed: usize) -> &mut [u8] {
        let present = self.encoded.len();
        if self.encoded.start > 0 {
            self.buffer.copy_within(self.encoded.clone(), 0);
            self.encoded = 0..present;
        }
        let read_ahead = self.buffer.len().clamp(LEAST_READ_AHEAD, MOST_READ_AHEAD);
        let end = needed.max(read_ahead);
        if self.buffer.len() < end {
            // With room to spare, the next read takes a short record and this long one together.
            self.buffer.resize(end + 256, 0);
        }
        &mut self.buffer[present..end]
    }

    fn open_in_buffer(&mut self, layout: Layout) -> Result<(), Damaged> {
        let body = self.encoded.start + layout.prefix;
        let end = body + layout.body;
        let record = &mut self.buffer[self.encoded.start..end];
        let (prefix, bytes) = record.split_at_mut(layout.prefix);
        self.codec.open(prefix, bytes)?;
        self.verified = body..end;
        self.encoded.start = end;
        Ok(())
    }

    /// Receives the next record's body in `body`, and verifies it there.
    fn read_unbuffered(
        &mut self,
        mut source: impl FnMut(&mut [u8]) -> io::Result<usize>,
        layout: Layout,
        body: &mut [u8],
    ) -> Result<usize, ReadError> {
        let prefix = self.encoded.start..self.encoded.start + layout.prefix;
        let read_ahead = &self.buffer[prefix.end..self.encoded.end];
        body[..read_ahead.len()].copy_from_slice(read_ahead);
        self.unbuffered_bytes += read_ahead.len();
        self.encoded.end = prefix.end;
        while self.unbuffered_bytes < body.len() {
            match source(&mut body[self.unbuffered_bytes..])? {
                0 => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
                count => self.unbuffered_bytes += count,
            }
        }
        self.codec.open(&self.buffer[prefix], body)?;
        self.encoded = 0..0;
        self.unbuffered_bytes = 0;
        Ok(body.len())
    }
}
