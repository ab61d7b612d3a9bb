//! The link to one peer, and what is under way on it in each direction.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::frame::Frame;
use super::transfer::TransferId;
use crate::plan::QUEUE_DEPTH;
use crate::transport::{Fault, Header, Link};

/// In shared memory a longer payload is cut into several frames, so that both ranks copy at once.
const SHARED_WHOLE_BYTES: usize = 16 << 10;

/// On a socket a longer payload is read straight into its buffer, which then saves more than a further
/// packet costs.
const TCP_WHOLE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Peer {
    link: Option<Box<Link>>,
    /// The longest payload of any frame, and of a `Whole` frame.
    pub slot_bytes: usize,
    pub whole_bytes: usize,
    /// Whether the link holds bytes that the kernel has not taken yet.
    pub is_backlogged: bool,
    /// Set once nothing more can be sent to the peer.
    pub hang_up: Option<HangUp>,
    /// Whether nothing more can come from the peer either.
    pub is_gone: bool,
    /// If the peer has said farewell, how many of our envelopes it had read by then.
    pub farewell: Option<u64>,
    /// The frames of any kind that have gone out, and that have come in.
    frames_written: u64,
    pub frames_read: u64,

    /// Sends whose envelopes have not gone out, in order.
    pub queued: VecDeque<TransferId>,
    /// Sends that wait for an `Accept`, by their numbers.
    pub announced: BTreeMap<u64, TransferId>,
    /// Sends whose payloads are going out, in order.
    pub streaming: VecDeque<Stream>,
    /// The send that is complete once the backlog has gone.
    pub flushing: Option<TransferId>,
    /// The envelopes that have gone out.
    pub sent: u64,
    /// The credit that our messages have used, and how much of it the peer has returned. Both wrap.
    pub credit_used: u32,
    pub credit_regained: u32,
    /// While a `CreditQuery` is unanswered, the number of sends that were queued when it went out.
    pub querying_for: Option<usize>,
    /// How many queued sends have had that answer. Those that still lack credit are announced.
    pub answered: usize,

    /// The envelopes that have come in.
    pub received: u64,
    /// Receives that have a message from this peer but not all of its payload, by the message's number.
    pub filling: BTreeMap<u64, TransferId>,
    /// `Accept` and `Credit` frames that have not gone out.
    pub replies: VecDeque<Frame>,
    /// The credit that the peer's messages have used, and how much of it we have returned. Both wrap.
    pub credit_charged: u32,
    pub credit_returned: u32,
}

/// A payload on its way out.
pub(super) struct Stream {
    pub id: TransferId,
    pub number: u64,
    /// The bytes that have gone out.
    pub sent: usize,
}

/// When and how a link was found closed.
pub(super) struct HangUp {
    pub at: Instant,
    pub error: io::Error,
}

impl Peer {
    pub fn connect(&mut self, link: Link, slot_bytes: usize) {
        let whole_bytes = match link {
            Link::Shared(_) => SHARED_WHOLE_BYTES,
            Link::Tcp(_) => TCP_WHOLE_BYTES,
        };
        self.slot_bytes = slot_bytes;
        self.whole_bytes = whole_bytes.min(slot_bytes);
        self.link = Some(Box::new(link));
    }

    pub fn disconnect(&mut self) {
        self.link = None;
    }

    #[inline(always)]
    pub fn link(&mut self) -> Option<&mut Link> {
        self.link.as_deref_mut()
    }

    #[inline(always)]
    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    /// Whether everything that the peer has sent is visible at once, with nothing still in a network.
    pub fn shares_memory(&self) -> bool {
        matches!(self.link.as_deref(), Some(Link::Shared(_)))
    }

    /// Whether anything waits to be sent.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        !(self.queued.is_empty() && self.streaming.is_empty() && self.replies.is_empty())
            || self.is_backlogged
            || self.flushing.is_some()
    }

    /// Whether the shared queue or the kernel has taken all that has been written.
    #[inline(always)]
    pub fn is_flushed(&self) -> bool {
        !self.is_backlogged && self.hang_up.is_none()
    }

    /// Whether any send to the peer is unfinished.
    pub fn has_sends(&self) -> bool {
        !(self.queued.is_empty() && self.announced.is_empty() && self.streaming.is_empty())
            || self.flushing.is_some()
    }

    /// The length of the `Data` frames of a payload. An eager payload still fits in the link's queue.
    pub fn data_bytes(&self, payload_bytes: usize) -> usize {
        if !self.shares_memory() {
            return self.slot_bytes;
        }
        // The `Eager` frame takes a cell of the queue, but no slot.
        let share = payload_bytes.div_ceil(QUEUE_DEPTH).next_multiple_of(4096);
        share.clamp(SHARED_WHOLE_BYTES / 2, self.slot_bytes)
    }

    /// Sends a frame if the link has room for it, and says whether it did. [`flush`](Self::flush) must follow.
    ///
    /// # Safety
    /// `payload` is readable for the frame's payload, which is at most `slot_bytes`.
    #[inline(always)]
    pub unsafe fn write(&mut self, frame: Frame, payload: usize) -> bool {
        let bytes = frame.payload_bytes();
        let header = frame.encode(self.credit_returned);
        let Some(link) = self.link.as_deref_mut() else {
            return false;
        };
        if self.is_backlogged || self.hang_up.is_some() || !link.has_room(bytes) {
            return false;
        }
        let sent = match link.claim(bytes, false) {
            // SAFETY: the link has room, and a slot that it gives holds `bytes`. The caller promises that the payload
            // is readable.
            Ok(slot) => unsafe {
                if let Some(slot) = slot {
                    copy(payload, slot as usize, bytes);
                }
                link.send(&header, payload as *const u8, bytes, || false)
            },
            Err(error) => Err(error),
        };
        self.frames_written += 1;
        sent.map_err(|error| self.note_hang_up(error)).is_ok()
    }

    /// Wakes the peer if it sleeps, and hands the kernel what it will take of the backlog.
    #[inline(always)]
    pub fn flush(&mut self) {
        let Some(link) = self.link.as_deref_mut().filter(|_| self.hang_up.is_none()) else {
            return;
        };
        fence(Ordering::SeqCst);
        match link.flush() {
            Ok(is_clear) => self.is_backlogged = !is_clear,
            Err(error) => self.note_hang_up(error),
        }
    }

    /// The header of the next frame, once that has come.
    #[inline(always)]
    pub fn peek(&mut self) -> io::Result<Option<Header>> {
        match self.link() {
            Some(link) => link.peek(),
            None => Ok(None),
        }
    }

    /// The address of the payload of the frame with this header, once all of it has come. It is valid
    /// until [`release`](Self::release), and may be `destination`.
    ///
    /// # Safety
    /// `destination` is writable for `bytes`. If the payload is not complete, the next call gives a
    /// destination with the same contents, or none if this one gave none.
    #[inline(always)]
    pub unsafe fn read(
        &mut self,
        header: &Header,
        bytes: usize,
        destination: Option<usize>,
    ) -> io::Result<Option<usize>> {
        if bytes > self.slot_bytes {
            return Err(malformed());
        }
        let link = self.link().ok_or(ErrorKind::NotConnected)?;
        // SAFETY: the caller's promise.
        match unsafe { link.receive(header, bytes, destination.map(|at| at as *mut u8)) } {
            Ok(payload) => Ok(payload.map(|at| at as usize)),
            Err(Fault::Broken(error)) => Err(error),
            Err(Fault::Unexpected(_)) => Err(malformed()),
        }
    }

    /// Lets go of the frame that has been read.
    #[inline(always)]
    pub fn release(&mut self, header: &Header) {
        self.credit_regained = header.sequence;
        self.frames_read += 1;
        let Some(link) = self.link.as_deref_mut() else {
            return;
        };
        link.release();
        // A sender sleeps for room only when `QUEUE_DEPTH` or more frames are in the queue. So it is enough to
        // wake it on one release in that many, and the other releases need no fence.
        if self.frames_read.is_multiple_of(QUEUE_DEPTH as u64)
            && let Some(link) = link.shared()
        {
            fence(Ordering::SeqCst);
            link.wake_peer();
        }
    }

    /// A figure that grows whenever a frame or a part of one moves, in either direction.
    #[inline(always)]
    pub fn traffic(&self) -> u64 {
        self.frames_written + self.frames_read + self.socket_traffic()
    }

    /// The part of that figure which also grows when no whole frame moves.
    #[inline(always)]
    pub fn socket_traffic(&self) -> u64 {
        match self.link.as_deref() {
            Some(link @ Link::Tcp(_)) => link.traffic(),
            _ => 0,
        }
    }

    #[cold]
    pub fn note_hang_up(&mut self, error: io::Error) {
        self.is_backlogged = false;
        self.hang_up.get_or_insert(HangUp {
            at: Instant::now(),
            error,
        });
    }
}

#[cold]
pub(super) fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it sent a malformed message")
}

/// Copies between addresses that may be equal, or null if there are no bytes.
///
/// # Safety
/// `from` is readable and `to` is writable for `bytes`.
#[inline(always)]
pub(super) unsafe fn copy(from: usize, to: usize, bytes: usize) {
    if bytes > 0 && from != to {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) }
    }
}

/// # Safety
/// `address` is readable for `bytes`.
pub(super) unsafe fn copy_of(address: usize, bytes: usize) -> Vec<u8> {
    let mut payload = vec![0; bytes];
    // SAFETY: the caller's promise, and `payload` is as long.
    unsafe { copy(address, payload.as_mut_ptr() as usize, bytes) };
    payload
}
