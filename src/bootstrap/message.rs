//! What the control connections carry once they are open, and how it is framed.

use std::io::{self, ErrorKind};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::peer_info::PeerInfo;
use super::secret::Nonce;
use crate::control::history::Record;
use crate::control::stall::Status;
use crate::os::Poller;
use crate::transport::Stream;
use crate::types::error::Error;

/// The longest frame. A roster of the largest world fits.
const FRAME_LIMIT: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// To the rendezvous: a rank is here, and will wait for the others for `patience`.
    Arrival {
        rank: usize,
        size: usize,
        patience: Duration,
        peer_info: PeerInfo,
    },
    /// From the rendezvous: every rank is here.
    Roster {
        salt: Nonce,
        peer_infos: Vec<PeerInfo>,
    },
    /// The sender is connected to every rank; `leader` is the lowest with which it shares memory.
    Meshed { leader: usize },
    /// A sign of life.
    Heartbeat(Status),
    /// Asks the higher rank of a pair, which is the one that dials, for a wire.
    WantWire { channel: u8, bytes: u64 },
    /// Part of forming another world from this one.
    Group { topic: Topic, body: Vec<u8> },
    /// The first failure that the sender knows of.
    Failure(Error),
    /// The sender leaves in good order.
    Goodbye(Record),
}

/// Which conversation a letter belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Topic {
    /// The peer infos for the subset with this nonce.
    Subset(u64),
    /// The sender could not connect its listeners of this identity to the others.
    GaveUp(u64),
    /// One step of one round of a world's nth shrink.
    Shrink { nth: u32, round: u32, step: u8 },
}

pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("control messages hold nothing that postcard refuses")
}

/// A message with its length in front.
pub(crate) fn encode(message: &Message) -> Vec<u8> {
    let body = to_bytes(message);
    [&(body.len() as u32).to_le_bytes(), body.as_slice()].concat()
}

/// The first message in `bytes` and the bytes that it takes up, if all of it is there.
pub(crate) fn decode(bytes: &[u8]) -> io::Result<Option<(Message, usize)>> {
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
    Ok(Some((
        postcard::from_bytes(body).map_err(|_| malformed())?,
        4 + length,
    )))
}

/// An open control connection, watched by a poller. Sending never blocks: the rest waits for `receive`.
#[derive(Debug)]
pub(crate) struct ControlStream {
    stream: Stream,
    key: usize,
    incoming: Vec<u8>,
    watching_writes: bool,
}

impl ControlStream {
    pub fn new(stream: Stream, poller: &Poller, key: usize) -> crate::Result<Self> {
        poller
            .watch(stream.socket().handle(), key)
            .map_err(Error::system("watch a connection"))?;
        Ok(Self {
            stream,
            key,
            incoming: Vec::new(),
            watching_writes: false,
        })
    }

    /// Has another poller watch it. Messages that were read already are not reported there.
    pub fn move_to(self, poller: &Poller, key: usize) -> crate::Result<Self> {
        Ok(Self {
            incoming: self.incoming,
            ..Self::new(self.stream, poller, key)?
        })
    }

    /// Whether everything sent has been handed to the system.
    pub fn is_flushed(&self) -> bool {
        self.stream.is_flushed()
    }

    /// Whether everything sent is sure to reach the peer, even if this end closes now.
    pub fn is_delivered(&self) -> bool {
        self.is_flushed() && self.stream.socket().delivers_at_once()
    }

    pub fn send(&mut self, poller: &Poller, frame: &[u8]) {
        _ = self.stream.send(frame);
        self.flush(poller);
    }

    /// Sends a short frame and hangs up.
    pub fn send_last(mut self, frame: &[u8]) {
        _ = self.stream.send(frame);
    }

    fn flush(&mut self, poller: &Poller) {
        // Reading reports a break, after whatever the peer said before it.
        let blocked = self.stream.flush().is_ok_and(|is_flushed| !is_flushed);
        if blocked != self.watching_writes
            && poller
                .watch_writes(self.stream.socket().handle(), self.key, blocked)
                .is_ok()
        {
            self.watching_writes = blocked;
        }
    }

    /// The next message. When the poller reports this channel, call it until it gives `None` or an error.
    pub fn receive(&mut self, poller: &Poller) -> io::Result<Option<Message>> {
        self.flush(poller);
        loop {
            if let Some((message, length)) = decode(&self.incoming)? {
                self.incoming.drain(..length);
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
        let message = Message::Failure(Error::Lost {
            rank: 3,
            cause: "it melted".into(),
        });
        let frame = encode(&message);
        assert!((0..frame.len()).all(|length| decode(&frame[..length]).unwrap().is_none()));
        assert_eq!(
            decode(&frame.repeat(2)).unwrap(),
            Some((message, frame.len()))
        );
    }

    #[test]
    fn a_huge_length_is_refused_at_once() {
        assert!(decode(&[0xff; 4]).is_err());
        let roster_of_billions = [
            &[22, 0, 0, 0, 1][..],
            &[0; 16],
            &[0xff, 0xff, 0xff, 0xff, 0x0f],
        ]
        .concat();
        assert!(decode(&roster_of_billions).is_err());
    }
}
