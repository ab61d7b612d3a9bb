//! Swapping set-up data with every peer at join. It uses connections of its own, so joining takes no
//! collective and no call's number.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::Pod;

use crate::control::World;
use crate::os::{self, Handle, Interest, Segment, Waker};
use crate::transport::{Connection, Stream as TcpStream};
use crate::types::error::{Error, Result};

/// The world's channel for set-up, gates and the proxy's socket, and the one for queues in shared memory.
pub(super) const MAIN_CHANNEL: u8 = 2;
pub(super) const QUEUES_CHANNEL: u8 = 3;

/// How long to sleep before looking whether the world has failed.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// A peer may have to compile kernels first, so it gets this long even if the timeout is shorter.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection to a peer, with a shared segment if the peer is on this host.
pub(super) struct PeerConnection {
    pub peer: usize,
    pub segment: Option<Segment>,
    pub socket: TcpStream,
}

pub(super) struct Exchange {
    world: Arc<World>,
    /// The set-up may have a thread of its own, so it does not use the world's waker.
    waker: Arc<Waker>,
    start: Instant,
    /// A rank whose GPU had another communicator's work pending when it joined.
    pub busy_rank: Option<usize>,
}

impl Exchange {
    pub fn new(world: &Arc<World>) -> Result<Self> {
        Ok(Self {
            world: Arc::clone(world),
            waker: world.new_waker()?,
            start: Instant::now(),
            busy_rank: None,
        })
    }

    /// Connects to `peers` on one of the world's channels, with segments of `bytes`.
    pub fn open(&self, peers: &[usize], channel: u8, bytes: usize) -> Result<Vec<PeerConnection>> {
        let mut connections = Vec::from_iter(peers.iter().map(|_| None));
        while !peers.is_empty() {
            self.waker.clear();
            for (connection, &peer) in connections
                .iter_mut()
                .zip(peers)
                .filter(|(connection, _)| connection.is_none())
            {
                *connection = self
                    .world
                    .connection(peer, channel, bytes)?
                    .map(|connection| match connection {
                        Connection::Shared { segment, socket } => PeerConnection {
                            peer,
                            segment: Some(segment),
                            socket: socket.into(),
                        },
                        Connection::Tcp(socket) => PeerConnection {
                            peer,
                            segment: None,
                            socket,
                        },
                    });
            }
            match connections.iter().position(Option::is_none) {
                Some(missing) => self.pause(peers[missing], None)?,
                None => break,
            }
        }
        Ok(connections.into_iter().flatten().collect())
    }

    /// Sends `message(i)` over connection `i`, and returns what came over each.
    pub fn swap<T: Pod>(
        &self,
        connections: &mut [PeerConnection],
        message: impl Fn(usize) -> T,
    ) -> Result<Vec<T>> {
        for (at, PeerConnection { peer, socket, .. }) in connections.iter_mut().enumerate() {
            let broken = |error| self.world.broken(*peer, error);
            socket
                .send(bytemuck::bytes_of(&message(at)))
                .map_err(broken)?;
            while !socket.flush().map_err(broken)? {
                self.waker.clear();
                self.pause(*peer, Some(socket.awaited(Interest::Write)))?;
            }
        }
        connections
            .iter_mut()
            .map(|connection| self.receive(connection))
            .collect()
    }

    /// Swaps answers to a question, and returns for each connection whether both ends said yes.
    pub fn both(&self, connections: &mut [PeerConnection], ours: &[bool]) -> Result<Vec<bool>> {
        let theirs = self.swap(connections, |at| u8::from(ours[at]))?;
        Ok(ours
            .iter()
            .zip(theirs)
            .map(|(&ours, theirs)| ours && theirs != 0)
            .collect())
    }

    fn receive<T: Pod>(
        &self,
        PeerConnection { peer, socket, .. }: &mut PeerConnection,
    ) -> Result<T> {
        let mut message = T::zeroed();
        let mut rest = bytemuck::bytes_of_mut(&mut message);
        while !rest.is_empty() {
            self.waker.clear();
            match socket.read(rest) {
                Ok(0) => {
                    return Err(self
                        .world
                        .broken(*peer, io::ErrorKind::UnexpectedEof.into()));
                }
                Ok(read) => rest = &mut rest[read..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.pause(*peer, Some(socket.awaited(Interest::Read)))?
                }
                Err(error) => return Err(self.world.broken(*peer, error)),
            }
        }
        Ok(message)
    }

    fn pause(&self, peer: usize, interest: Option<(Handle, Interest)>) -> Result<()> {
        self.world.check()?;
        let waited = self.start.elapsed();
        if waited > self.world.config().timeout.max(SHORTEST_TIMEOUT) {
            let mut detail = format!("it joined {waited:.1?} ago, but has not set up its GPU");
            if let Some(rank) = self.busy_rank {
                detail += &format!(
                    "; rank {rank} joined while another communicator's work waited on its GPU, and the set-up \
                     cannot overtake that work if they share a hardware queue"
                );
            }
            return Err(Error::Timeout { rank: peer, detail });
        }
        let waker = (self.waker.handle(), Interest::Read);
        os::wait(
            &Vec::from_iter(interest.into_iter().chain([waker])),
            LONGEST_SLEEP,
        );
        Ok(())
    }
}
