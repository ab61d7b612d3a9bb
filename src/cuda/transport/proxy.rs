//! The thread that carries slots over sockets. It plays the peer at each end, and never calls CUDA.
//!
//! While it writes one slot, the GPU fills the next and the far GPU drains the one before.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::queue::{Direction, EMPTY, FULL, LENGTH_SHIFT, Link, Path, Slot};
use crate::cuda::watchdog::Watchdog;
use crate::os::{self, Handle, Interest, Waker};
use crate::plan::QUEUE_DEPTH;
use crate::transport::{Header, Stream};

/// A frame is the slot's index and the payload's length, then the header, then the payload.
const PREFIX: usize = 8;
const HEADER: usize = size_of::<Header>();

/// A GPU cannot wake us, so flags are polled: without a pause for this long, and then ever more rarely.
const EAGER: Duration = Duration::from_micros(100);
const LONGEST_WHILE_BUSY: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(100);

/// One socket, and the two queues that it serves.
struct Channel<'a> {
    watchdog: &'a Watchdog,
    link: &'a Link,
    peer: usize,
    channel: usize,
    socket: Stream,
    /// The slot whose frame the kernel has not taken whole.
    sending: Option<Slot>,
    /// The index and the sequence of the last message sent.
    sent: Option<(u8, u32)>,
    prefix: [u8; PREFIX],
    /// How much of the incoming frame has come.
    received: usize,
    has_ended: bool,
}

pub(crate) fn serve(watchdog: &Watchdog, sockets: Vec<(usize, usize, Stream)>, waker: &Waker) {
    let channel = |(peer, channel, socket): (usize, usize, Stream)| {
        let link = watchdog.links.0[peer].as_ref()?;
        let (sending, sent, prefix, received, has_ended) = Default::default();
        Some(Channel {
            watchdog,
            link,
            peer,
            channel,
            socket,
            sending,
            sent,
            prefix,
            received,
            has_ended,
        })
    };
    let mut channels = Vec::from_iter(sockets.into_iter().filter_map(channel));
    let (mut moved, mut interests) = (Instant::now(), Vec::new());
    while !watchdog.closing.load(Acquire) && !watchdog.is_tainted() {
        // Read before the flags are, so that the stream's last write is not missed.
        let mut is_busy = watchdog.is_busy();
        interests.clear();
        for channel in &mut channels {
            let received = channel.receive(&mut interests);
            match channel.send(&mut interests) {
                Ok(sent) if sent || received => moved = Instant::now(),
                Ok(_) => {}
                Err(error) => return drop(watchdog.world.broken(channel.peer, error)),
            }
        }
        let still = moved.elapsed();
        if still < EAGER {
            std::thread::yield_now();
            continue;
        }
        is_busy |= watchdog.is_busy();
        interests.push((waker.handle(), Interest::Read));
        os::wait(
            &interests,
            if is_busy {
                (still / 4).min(LONGEST_WHILE_BUSY)
            } else {
                LONGEST
            },
        );
        waker.clear();
        if !is_busy && watchdog.is_busy() {
            moved = Instant::now();
        }
    }
    // Peers must learn of a failure from its cause, and not from a socket that closes.
    while !watchdog.closing.load(Acquire) {
        os::wait(&[(waker.handle(), Interest::Read)], LONGEST);
        waker.clear();
    }
}

impl<'a> Channel<'a> {
    fn slot(&self, direction: Direction, index: u8) -> Slot {
        Slot {
            peer: self.peer as u16,
            direction,
            channel: self.channel as u8,
            index,
        }
    }

    /// The frame of a slot whose payload has `bytes`.
    ///
    /// # Safety
    /// The slot's flag gives it to the proxy until the result is dropped, and `bytes` fit a slot.
    #[allow(clippy::mut_from_ref)]
    unsafe fn frame(&self, slot: Slot, bytes: usize) -> &'a mut [u8] {
        let Path::Socket { slots, .. } = &self.link.path else {
            unreachable!("only such links have channels")
        };
        let (start, len) = (
            self.link.pinned_offset(slot) - PREFIX - HEADER,
            PREFIX + HEADER + bytes,
        );
        // SAFETY: `at` checks the bounds, and the caller's promise keeps the GPU away.
        unsafe { std::slice::from_raw_parts_mut(slots.at(start, len), len) }
    }

    /// The length and the sequence of the message in an outgoing slot, if it holds one.
    fn message(&self, index: u8) -> Option<(Slot, usize, u32)> {
        let slot = self.slot(Direction::Out, index);
        let flag = Some(self.link.flag(slot).host.load(Acquire)).filter(|flag| flag & FULL != 0)?;
        // SAFETY: a full outgoing slot is the proxy's.
        let header: Header =
            bytemuck::pod_read_unaligned(unsafe { &self.frame(slot, 0)[PREFIX..] });
        Some((slot, (flag >> LENGTH_SHIFT) as usize, header.sequence))
    }

    /// The next message is in the next slot if the same call sent it, and in slot 0 if not. A call's
    /// messages are all there before the next call's first, so slot 0 is looked at first.
    fn next_message(&self) -> Option<(Slot, usize, u32)> {
        let first = self.message(0);
        let following = self.sent.and_then(|(index, sequence)| {
            self.message((index + 1) % QUEUE_DEPTH as u8)
                .filter(|message| message.2 == sequence)
        });
        following.or(first)
    }

    /// Writes what it can, and says whether that was anything.
    fn send(&mut self, interests: &mut Vec<(Handle, Interest)>) -> io::Result<bool> {
        if self.sending.is_none() {
            let Some((slot, bytes, sequence)) = self.next_message() else {
                return Ok(false);
            };
            let prefix = [u32::from(slot.index), bytes as u32].map(u32::to_le_bytes);
            // SAFETY: the slot is full, and the executor sends no more than fits.
            let frame = unsafe { self.frame(slot, bytes) };
            frame[..PREFIX].copy_from_slice(prefix.as_flattened());
            if self.watchdog.is_tainted() {
                return Ok(false);
            }
            self.socket.send(frame)?;
            self.sending = Some(slot);
            self.sent = Some((slot.index, sequence));
        }
        if !self.socket.flush()? {
            interests.push(self.socket.awaited(Interest::Write));
            return Ok(false);
        }
        if let Some(slot) = self.sending.take() {
            self.link.flag(slot).host.store(EMPTY, Release);
        }
        Ok(true)
    }

    /// Reads what it can, and says whether that was anything. The end of the socket is no failure by
    /// itself: the watchdog makes it one if a stream waits for more.
    fn receive(&mut self, interests: &mut Vec<(Handle, Interest)>) -> bool {
        if self.has_ended {
            return false;
        }
        match self.read() {
            Ok(progressed) => return progressed,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                interests.push(self.socket.awaited(Interest::Read));
            }
            Err(error) => {
                self.has_ended = true;
                if let Path::Socket { ended, .. } = &self.link.path {
                    ended[self.channel].store(true, Release);
                }
                if error.kind() != io::ErrorKind::UnexpectedEof {
                    self.watchdog.world.broken(self.peer, error);
                }
            }
        }
        false
    }

    fn read(&mut self) -> io::Result<bool> {
        let some = |read: usize| {
            if read == 0 {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof))
            } else {
                Ok(read)
            }
        };
        if self.received < PREFIX {
            self.received += some(self.socket.read(&mut self.prefix[self.received..])?)?;
            return Ok(true);
        }
        let [index, bytes] = bytemuck::cast::<_, [[u8; 4]; 2]>(self.prefix)
            .map(|word| u32::from_le_bytes(word) as usize);
        if index >= QUEUE_DEPTH || bytes > self.link.slot_bytes {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "it sent a message that fits no slot",
            ));
        }
        let slot = self.slot(Direction::In, index as u8);
        let flag = self.link.flag(slot).host;
        if flag.load(Acquire) != EMPTY {
            return Ok(false);
        }
        // SAFETY: an empty incoming slot is the proxy's, and the length was checked above.
        self.received += some(
            self.socket
                .read(unsafe { &mut self.frame(slot, bytes)[self.received..] })?,
        )?;
        if self.received == PREFIX + HEADER + bytes {
            self.received = 0;
            flag.store(FULL, Release);
        }
        Ok(true)
    }
}
