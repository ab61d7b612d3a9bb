//! How messages are framed on a control connection or a connection to the rendezvous: a length of four bytes,
//! and then the message in postcard.

use std::io::{self, ErrorKind};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::{Poller, Socket};
use crate::transport::Stream;
use crate::types::error::{Error, Result};

/// The longest frame. The list of the members of the largest communicator fits.
const FRAME_LIMIT: usize = 64 << 20;

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("control messages hold nothing that postcard refuses")
}

/// A message with its length in front.
pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = to_bytes(message);
    [&(body.len() as u32).to_le_bytes(), body.as_slice()].concat()
}

/// The first message in `bytes` and the number of bytes that it takes up, if all of it is there.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<Option<(T, usize)>> {
    let Some((length, rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let length = u32::from_le_bytes(*length) as usize;
    let malformed = || {
        io::Error::new(
            ErrorKind::InvalidData,
            "it sent a malformed control message",
        )
    };
    if length > FRAME_LIMIT {
        return Err(malformed());
    }
    let Some(body) = rest.get(..length) else {
        return Ok(None);
    };
    let message = postcard::from_bytes(body).map_err(|_| malformed())?;
    Ok(Some((message, 4 + length)))
}

/// An open connection that carries framed messages, and is watched by a poller. Sending never blocks.
#[derive(Debug)]
pub(crate) struct ControlStream {
    stream: Stream,
    key: usize,
    incoming: Vec<u8>,
    /// Whether the kernel has refused bytes that are still to be sent.
    is_blocked: bool,
    is_watching_writes: bool,
}

impl ControlStream {
    pub fn new(stream: Stream, poller: &Poller, key: usize) -> Result<Self> {
        poller
            .watch(stream.socket().handle(), key)
            .map_err(Error::system("watch a connection"))?;
        Ok(Self {
            stream,
            key,
            incoming: Vec::new(),
            is_blocked: false,
            is_watching_writes: false,
        })
    }

    /// The key under which the poller reports it.
    pub fn key(&self) -> usize {
        self.key
    }

    pub fn socket(&self) -> &Socket {
        self.stream.socket()
    }

    /// Sends encoded frames. Returns whether the kernel took all of them; if not, [`Self::flush`] must follow.
    pub fn write(&mut self, frames: &[u8]) -> bool {
        // Reading reports a break, after whatever the peer sent before it.
        self.is_blocked = self.stream.send(frames).is_ok() && !self.stream.is_flushed();
        !self.is_blocked
    }

    pub fn send(&mut self, poller: &Poller, message: &impl Serialize) {
        self.write(&encode(message));
        self.flush(poller);
    }

    /// Sends what the kernel now takes, and has the poller report when it takes more.
    pub fn flush(&mut self, poller: &Poller) {
        if self.is_blocked {
            self.is_blocked = self.stream.flush().is_ok_and(|is_flushed| !is_flushed);
        }
        let handle = self.stream.socket().handle();
        if self.is_blocked != self.is_watching_writes
            && poller
                .watch_writes(handle, self.key, self.is_blocked)
                .is_ok()
        {
            self.is_watching_writes = self.is_blocked;
        }
    }

    /// The next message. When the poller reports this stream, call it until it gives `None` or an error.
    pub fn receive<T: DeserializeOwned>(&mut self, poller: &Poller) -> io::Result<Option<T>> {
        self.flush(poller);
        loop {
            if let Some((message, length)) = decode(&self.incoming)? {
                self.incoming.drain(..length);
                if self.incoming.is_empty() {
                    self.incoming.shrink_to(4096);
                }
                return Ok(Some(message));
            }
            let mut buffer = [0; 4096];
            match self.stream.read(&mut buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => self.incoming.extend_from_slice(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_decoded_only_when_whole() {
        let message = Error::Lost {
            rank: 3,
            cause: "it melted".into(),
        };
        let frame = encode(&message);
        for length in 0..frame.len() {
            assert_eq!(decode::<Error>(&frame[..length]).unwrap(), None);
        }
        assert_eq!(
            decode(&frame.repeat(2)).unwrap(),
            Some((message, frame.len()))
        );
    }

    #[test]
    fn a_huge_length_is_refused_at_once() {
        assert!(decode::<Error>(&[0xff; 4]).is_err());
        let list_of_billions = [5, 0, 0, 0, 0xff, 0xff, 0xff, 0xff, 0x0f];
        assert!(decode::<Vec<String>>(&list_of_billions).is_err());
    }
}
