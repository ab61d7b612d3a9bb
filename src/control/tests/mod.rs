//! Worlds whose ranks are threads, connected over local sockets and loopback.

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::form::Subset;
use super::*;
use crate::bootstrap::address::RendezvousAddress;
use crate::bootstrap::listener::Scope;
use crate::bootstrap::peer_info::PeerInfo;
use crate::bootstrap::secret::Secret;
use crate::os;
use crate::os::Interest;
use crate::transport::Connection;
use crate::types::call::Call;
use crate::types::call::{Algorithm, Collective, Extent, Memory};
use crate::types::element::{ElementType, Format};
use crate::types::error::Error;

static NEVER: AtomicBool = AtomicBool::new(false);
const SECOND: Duration = Duration::from_secs(1);

fn config(shared_memory: bool) -> Config {
    Config {
        shared_memory,
        timeout: 20 * SECOND,
        ..Config::default()
    }
}

fn impatient() -> Config {
    Config {
        timeout: SECOND,
        ..Config::default()
    }
}

fn each<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count)
            .map(|index| scope.spawn(move || work(index)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn worlds_with(size: usize, config: impl Fn(usize) -> Config + Sync) -> Vec<World> {
    let id = UniqueId::local().unwrap();
    each(size, |rank| {
        World::join(id, rank, size, &config(rank), &NEVER).unwrap()
    })
}

fn worlds(size: usize, config: &Config) -> Vec<World> {
    worlds_with(size, |_| config.clone())
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
}

fn call(count: u64) -> Call {
    Call {
        within: None,
        collective: Collective::AllGather,
        extent: Extent::Count(count),
        format: Format {
            kind: ElementType::F32,
            size: 4,
        },
        operator: None,
        root: 0,
        algorithm: Algorithm::Ring,
        memory: Memory::Host,
    }
}

/// Sleeps on the world's waker until `look` finds something. Only the waker wakes it in time.
fn until<T>(world: &World, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + 10 * SECOND;
    loop {
        world.waker().clear();
        if let Some(found) = look() {
            return found;
        }
        os::wait(&[(world.waker().handle(), Interest::Read)], 10 * SECOND);
        assert!(
            Instant::now() < deadline,
            "rank {} waited in vain",
            world.rank()
        );
    }
}

fn connection(world: &World, peer: usize, channel: u8) -> Connection {
    until(world, || world.connection(peer, channel, 4096).unwrap())
}

fn write_byte(connection: &mut Connection, byte: u8) {
    match connection {
        Connection::Shared { socket, .. } => assert_eq!(socket.write(&[byte]).unwrap(), 1),
        Connection::Tcp(stream) => stream.send(&[byte]).unwrap(),
    }
}

fn read_byte(connection: &mut Connection) -> u8 {
    let mut byte = [0];
    let read = match connection {
        Connection::Shared { socket, .. } => {
            os::wait(&[(socket.handle(), Interest::Read)], 10 * SECOND);
            socket.read(&mut byte)
        }
        Connection::Tcp(stream) => {
            os::wait(&[stream.awaited(Interest::Read)], 10 * SECOND);
            stream.read(&mut byte)
        }
    };
    assert_eq!(read.unwrap(), 1);
    byte[0]
}

fn failure(world: &World) -> Error {
    until(world, || world.check().err())
}

/// Waits for `peer` as an executor would, until the world fails.
fn wait_in_vain(world: &World, peer: usize, collective: Option<u64>, call: Call) -> Error {
    let stall = Stall {
        peer,
        collective,
        call,
        since: Instant::now(),
    };
    loop {
        if let Err(error) = world.stalled(&stall) {
            return error;
        }
        assert!(stall.since.elapsed() < 10 * SECOND);
        thread::sleep(SECOND / 50);
    }
}

/// Every rank sends its number to every other, on connections of the kind that their hosts call for.
fn greet_all(world: &World) {
    let peers = || (0..world.size()).filter(|&peer| peer != world.rank());
    let mut connections: Vec<_> = peers().map(|peer| connection(world, peer, 0)).collect();
    connections
        .iter_mut()
        .for_each(|connection| write_byte(connection, world.rank() as u8));
    for (peer, connection) in peers().zip(&mut connections) {
        let same_host = world.members()[peer].host == world.members()[world.rank()].host;
        assert_eq!(
            (
                read_byte(connection),
                matches!(connection, Connection::Shared { .. })
            ),
            (peer as u8, same_host)
        );
    }
}

mod failing;
mod joining;
mod regrouping;
