//! Proxy threads, which carry queues between hosts over the same [`TcpLink`] as host buffers. They never call CUDA.
//!
//! Each end of a link has the queues of both directions in pinned memory, and the proxies forward messages, credits
//! and gates from each copy to the other. While a proxy sends one slot, the GPU fills the next and the far GPU drains
//! the one before. A message is sent only when the far slot is free, so a proxy can always read its socket, and no
//! queue holds up another.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::gate::{Gate, MemoryGates};
use super::geometry::{CHANNELS, Direction, Geometry};
use super::link::{Links, ProxyQueues};
use crate::control::World;
use crate::cuda::control_block::ControlBlock;
use crate::cuda::layout::{FIRST_FLAG, HEADER_WORDS, MAILBOX_BYTES, MAILBOXES_OFFSET, SLOTS};
use crate::os::{self, Interest, Waker};
use crate::transport::backoff::Backoff;
use crate::transport::tcp::link::TcpLink;
use crate::transport::{Fault, Header, Stream as TcpStream};

/// A GPU cannot wake a proxy, so the proxy polls while a kernel may run, and for this long afterwards.
const EXTRA_POLLING: Duration = Duration::from_millis(2);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// The most proxy threads of a rank.
const MOST_THREADS: usize = 4;

/// What one proxy tells the other. It travels as a header with no payload.
#[derive(Clone, Copy)]
enum Notice {
    /// The next header on the TCP link starts a message of this queue, with a payload of `bytes`.
    Message { queue: usize, bytes: usize },
    /// The kernel has consumed this many messages of this queue.
    Credit { queue: usize, consumed: u32 },
    /// The rank has passed this gate, as its own proxy numbers them.
    Gate { number: usize },
    /// This many messages have arrived, in all queues together.
    Acknowledgement { messages: u32 },
}

impl Notice {
    fn to_header(self) -> Header {
        let (kind, index, value) = match self {
            Self::Message { queue, bytes } => (0, queue, bytes as u32),
            Self::Credit { queue, consumed } => (1, queue, consumed),
            Self::Gate { number } => (2, number, 0),
            Self::Acknowledgement { messages } => (3, 0, messages),
        };
        Header {
            sequence: kind,
            position: index as u32,
            signature: [value.into(), 0],
        }
    }

    fn from_header(header: Header) -> Option<Self> {
        let index = header.position as usize;
        let value = u32::try_from(header.signature[0]).ok()?;
        Some(match header.sequence {
            0 => Self::Message {
                queue: index,
                bytes: value as usize,
            },
            1 => Self::Credit {
                queue: index,
                consumed: value,
            },
            2 => Self::Gate { number: index },
            3 => Self::Acknowledgement { messages: value },
            _ => return None,
        })
    }
}

/// The counts of one stripe of one channel, in both directions.
#[derive(Clone, Copy, Default)]
struct Counts {
    sent: u32,
    received: u32,
    credit_sent: u32,
}

/// A proxy's side of one link.
struct ProxyLink<'a> {
    peer: usize,
    link: TcpLink,
    pinned: &'a ProxyQueues,
    gates: Option<&'a MemoryGates>,
    geometry: Geometry,
    /// By channel, and then by stripe.
    queues: Vec<Counts>,
    /// Each gate, and whether it is this rank's turn there.
    gate_turns: Vec<(Gate, bool)>,
    /// The queue and the length of the message that has been announced, and is being received.
    announced: Option<(usize, usize)>,
    messages_sent: u32,
    messages_acknowledged: u32,
    messages_received: u32,
    acknowledgement_sent: u32,
    can_write: bool,
    is_flushed: bool,
}

/// Deals the sockets out to as many threads as there are cores to spare.
pub(crate) fn deal(
    sockets: Vec<(usize, TcpStream)>,
    world: &World,
) -> Vec<Vec<(usize, TcpStream)>> {
    let host = world.members()[world.rank()].host;
    let ranks_here = world
        .members()
        .iter()
        .filter(|member| member.host == host)
        .count();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = (cores / ranks_here)
        .clamp(1, MOST_THREADS)
        .min(sockets.len());
    let mut shares = Vec::from_iter((0..threads).map(|_| Vec::new()));
    for (at, socket) in sockets.into_iter().enumerate() {
        shares[at % threads].push(socket);
    }
    shares
}

/// The body of a proxy thread. `waker` wakes it after each launch, when a delivery is requested, and when the communicator closes.
pub(crate) fn serve(
    world: &World,
    links: &Links,
    control: &ControlBlock,
    sockets: Vec<(usize, TcpStream)>,
    waker: &Waker,
) {
    let mut proxy_links = Vec::from_iter(
        sockets
            .into_iter()
            .filter_map(|(peer, socket)| ProxyLink::new(links, peer, socket)),
    );
    let mut backoff = Backoff::polling();
    let mut was_running = false;
    let mut checks_liveness = false;
    while !control.is_closed() && !control.is_aborted() {
        let is_running = control.is_running() || control.has_graphs();
        let mut has_moved = std::mem::replace(&mut was_running, is_running) != is_running;
        for proxy_link in &mut proxy_links {
            match proxy_link.poll(checks_liveness) {
                Ok(moved) => has_moved |= moved,
                Err(error) => {
                    proxy_link.pinned.has_ended.store(true, Release);
                    world.broken(proxy_link.peer, error);
                }
            }
        }
        checks_liveness = false;
        if has_moved {
            backoff = Backoff::polling();
        } else if is_running || backoff.since().elapsed() < EXTRA_POLLING {
            checks_liveness = backoff.pause();
        } else {
            let sockets = proxy_links.iter().flat_map(ProxyLink::awaited);
            os::wait(
                &Vec::from_iter(sockets.chain([(waker.handle(), Interest::Read)])),
                LONGEST_SLEEP,
            );
            waker.clear();
        }
    }
    // The sockets stay open, so that peers report the original error and not a closed connection.
    while !control.is_closed() {
        os::wait(&[(waker.handle(), Interest::Read)], LONGEST_SLEEP);
        waker.clear();
    }
}

fn invalid() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidData,
        "it sent a frame that fits no GPU queue",
    )
}

/// Whether an error only means that the peer has closed its socket.
fn is_closure(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(
        error.kind(),
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe
    )
}

impl<'a> ProxyLink<'a> {
    fn new(links: &'a Links, peer: usize, socket: TcpStream) -> Option<Self> {
        let link = links.to(peer);
        let gates = link.memory_gates.as_ref();
        let turn = |gate: Gate| (gate, gate.route.direction == Direction::Out);
        Some(Self {
            peer,
            link: TcpLink::new(socket),
            pinned: link.proxy_queues()?,
            gates,
            geometry: links.geometry,
            queues: vec![Counts::default(); CHANNELS * links.geometry.stripes()],
            gate_turns: Gate::all(peer)
                .filter(|_| gates.is_some())
                .map(turn)
                .collect(),
            announced: None,
            messages_sent: 0,
            messages_acknowledged: 0,
            messages_received: 0,
            acknowledgement_sent: 0,
            can_write: true,
            is_flushed: true,
        })
    }

    fn awaited(&self) -> impl Iterator<Item = (os::Handle, Interest)> {
        let is_open = !self.pinned.has_ended.load(Acquire);
        let reads = is_open.then(|| self.link.awaited(Interest::Read));
        let writes = (is_open && self.can_write && !self.is_flushed)
            .then(|| self.link.awaited(Interest::Write));
        reads.into_iter().chain(writes)
    }

    /// Moves what it can in both directions, and says whether that was anything. A closed socket is no failure
    /// by itself: the watchdog makes it one if a kernel waits for more.
    fn poll(&mut self, checks_liveness: bool) -> io::Result<bool> {
        if self.pinned.has_ended.load(Acquire) {
            return Ok(false);
        }
        if checks_liveness {
            // This does not block. It fails if the path has been silent for too long.
            self.link.park(Interest::Read)?;
        }
        let traffic = self.link.traffic();
        match self.receive_all() {
            Err(error) if is_closure(&error) => self.pinned.has_ended.store(true, Release),
            outcome => outcome?,
        }
        if self.can_write {
            match self.send_all() {
                // What the peer sent before it closed can still be read.
                Err(error) if is_closure(&error) => self.can_write = false,
                outcome => outcome?,
            }
        }
        Ok(self.link.traffic() != traffic)
    }

    /// The offset in `pinned.memory` of a queue's head.
    fn head(&self, direction: Direction, queue: usize) -> usize {
        direction as usize * self.geometry.region_bytes() + self.geometry.head_offset(0, queue)
    }

    fn mailbox(&self, direction: Direction, queue: usize, message: u32) -> usize {
        self.head(direction, queue) + MAILBOXES_OFFSET + message as usize % SLOTS * MAILBOX_BYTES
    }

    /// The first `bytes` of the slot of the message with this number.
    fn slot(&self, direction: Direction, queue: usize, message: u32, bytes: usize) -> *mut [u8] {
        let slots = direction as usize * self.geometry.region_bytes()
            + self.geometry.slots_offset(0, queue);
        let offset = slots + message as usize % SLOTS * self.geometry.slot_bytes();
        std::ptr::slice_from_raw_parts_mut(self.pinned.memory.at(offset, bytes), bytes)
    }

    /// How many messages of a queue have been consumed. It lies in the head of the opposite queue.
    fn credit(&self, direction: Direction, queue: usize) -> &AtomicU32 {
        let opposite = match direction {
            Direction::In => Direction::Out,
            Direction::Out => Direction::In,
        };
        self.pinned.memory.word(self.head(opposite, queue))
    }

    fn notify(&mut self, notice: Notice) -> io::Result<()> {
        self.link.send(&notice.to_header(), &[], true)
    }

    /// What is unsent is bounded by the queues themselves, so this never waits for room in the link.
    fn send_all(&mut self) -> io::Result<()> {
        let request = self.pinned.deliveries_requested.load(Acquire);
        // A gate is read first and sent last, so that it follows the messages and credits of its round.
        let has_passed = |&(gate, is_our_turn): &(Gate, bool)| {
            is_our_turn
                && self
                    .gates
                    .is_some_and(|gates| gates.word(gate).load(Acquire) == gate.after())
        };
        let passed = Vec::from_iter(
            (0..self.gate_turns.len()).filter(|&at| has_passed(&self.gate_turns[at])),
        );
        for queue in 0..self.queues.len() {
            let consumed = self.credit(Direction::In, queue).load(Acquire);
            if std::mem::replace(&mut self.queues[queue].credit_sent, consumed) != consumed {
                self.notify(Notice::Credit { queue, consumed })?;
            }
            while self.send_message(queue)? {}
        }
        for number in passed {
            self.gate_turns[number].1 = false;
            self.notify(Notice::Gate { number })?;
        }
        let messages = self.messages_received;
        if std::mem::replace(&mut self.acknowledgement_sent, messages) != messages {
            self.notify(Notice::Acknowledgement { messages })?;
        }
        self.is_flushed = self.link.flush()?;
        if self.messages_sent == self.messages_acknowledged {
            self.pinned.deliveries_confirmed.store(request, Release);
        }
        Ok(())
    }

    /// Sends a queue's next message if the kernel has published it, and says whether it did.
    fn send_message(&mut self, queue: usize) -> io::Result<bool> {
        let message = self.queues[queue].sent;
        let mailbox = self
            .pinned
            .memory
            .read_flagged::<HEADER_WORDS>(self.mailbox(Direction::Out, queue, message));
        let Some(([header @ .., bytes, _], _)) =
            mailbox.filter(|&(_, flag)| flag == flag_of(message))
        else {
            return Ok(false);
        };
        let bytes = bytes as usize;
        self.notify(Notice::Message { queue, bytes })?;
        // SAFETY: `slot` checks the bounds. The kernel released the payload before the header that was just
        // acquired, and reuses the slot only after a credit, which cannot precede this message.
        let payload = unsafe { &*self.slot(Direction::Out, queue, message, bytes) };
        self.link.send(&bytemuck::cast(header), payload, true)?;
        self.queues[queue].sent = message.wrapping_add(1);
        self.messages_sent = self.messages_sent.wrapping_add(1);
        Ok(true)
    }

    fn receive_all(&mut self) -> io::Result<()> {
        while let Some(header) = self.link.peek()? {
            match self.announced {
                Some((queue, bytes)) => {
                    if !self.receive_message(header, queue, bytes)? {
                        break;
                    }
                    self.announced = None;
                }
                None => self.apply(Notice::from_header(header).ok_or_else(invalid)?)?,
            }
            self.link.release();
        }
        Ok(())
    }

    fn apply(&mut self, notice: Notice) -> io::Result<()> {
        match notice {
            Notice::Message { queue, bytes } => {
                let received = self.queues.get(queue).ok_or_else(invalid)?.received;
                let has_room = (received
                    .wrapping_sub(self.credit(Direction::In, queue).load(Acquire))
                    as usize)
                    < SLOTS;
                if !has_room || bytes > self.geometry.slot_bytes() {
                    return Err(invalid());
                }
                self.announced = Some((queue, bytes));
            }
            Notice::Credit { queue, consumed } => {
                let sent = self.queues.get(queue).ok_or_else(invalid)?.sent;
                if sent.wrapping_sub(consumed) as usize > SLOTS {
                    return Err(invalid());
                }
                self.credit(Direction::Out, queue).store(consumed, Release);
            }
            Notice::Gate { number } => {
                let gates = self.gates.ok_or_else(invalid)?;
                // The peer's incoming gates are our outgoing ones.
                let count = self.gate_turns.len();
                let (gate, is_our_turn) =
                    &mut self.gate_turns[(number % count + count / 2) % count];
                gates.word(*gate).store(gate.before(), Release);
                *is_our_turn = true;
            }
            Notice::Acknowledgement { messages } => self.messages_acknowledged = messages,
        }
        Ok(())
    }

    /// Receives the announced message into its slot and publishes it. Says whether all of it has come.
    fn receive_message(&mut self, header: Header, queue: usize, bytes: usize) -> io::Result<bool> {
        let message = self.queues[queue].received;
        let slot = self.slot(Direction::In, queue, message, bytes);
        // SAFETY: `slot` checks the bounds. `apply` saw the kernel's credit for the slot, and the kernel does
        // not read it again until the header below is published.
        let payload = match self
            .link
            .receive(&header, bytes, Some(unsafe { &mut *slot }))
        {
            Ok(Some(payload)) => payload,
            Ok(None) => return Ok(false),
            Err(Fault::Broken(error)) => return Err(error),
            Err(_) => return Err(invalid()),
        };
        if payload != slot.cast_const().cast() {
            // SAFETY: the link kept the `bytes` of a short payload in its own memory.
            unsafe { std::ptr::copy_nonoverlapping(payload, slot.cast(), bytes) };
        }
        let mut words = [0; HEADER_WORDS];
        let [start @ .., length, _] = &mut words;
        *start = bytemuck::cast(header);
        *length = bytes as u32;
        self.pinned.memory.write_flagged(
            self.mailbox(Direction::In, queue, message),
            &words,
            flag_of(message),
        );
        self.queues[queue].received = message.wrapping_add(1);
        self.messages_received = self.messages_received.wrapping_add(1);
        Ok(true)
    }
}

fn flag_of(message: u32) -> u32 {
    message.wrapping_add(FIRST_FLAG as u32)
}
