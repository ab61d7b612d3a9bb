//! Non-blocking stream sockets: TCP, and local ones, which are TCP over loopback with a mailbox.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::windows::io::AsRawSocket;
use std::ptr::null_mut;
use std::time::Duration;

use socket2::{Domain, Type};
use windows_sys::Win32::Networking::WinSock::{
    SIO_TCP_INITIAL_RTO, SOCKET, TCP_INITIAL_RTO_NO_SYN_RETRANSMISSIONS,
    TCP_INITIAL_RTO_PARAMETERS, WSAIoctl,
};

use super::local::{Mailbox, Name};
use super::segment::SegmentHandle;
use super::wait::{Handle, Watchable, wait};
use crate::os::common::{Interest, keepalive};

/// `SOMAXCONN` of Winsock 2, which asks for the longest queue. The constant of that name in `windows-sys`
/// is Winsock 1's, which is 5.
const BACKLOG: i32 = i32::MAX;

/// A non-blocking stream.
#[derive(Debug)]
pub(crate) struct Socket {
    stream: Watchable,
    mailbox: Option<Mailbox>,
}

impl Socket {
    /// Two local sockets, connected to each other.
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        let name = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let listener = Listener::local(name)?;
        let near = Self::connect_local(name)?;
        loop {
            wait(
                &[(listener.handle(), Interest::Read)],
                Duration::from_secs(10),
            );
            match listener.accept() {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {} // A stranger came first.
                far => return Ok((near, far?)),
            }
        }
    }

    /// Starts to connect. Reads block until that ends, and return its error if it fails.
    pub(crate) fn connect_tcp(address: SocketAddr) -> io::Result<Self> {
        let stream = open(address)?;
        if address.ip().is_loopback() {
            fail_fast_if_refused(&stream);
        }
        let socket = Self::new(stream, None)?;
        match socket.stream.connect(&address.into()) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(socket),
        }
    }

    /// Connects to [`Listener::local`] at once, or fails. `WouldBlock` means that its queue is full.
    pub(crate) fn connect_local(name: u64) -> io::Result<Self> {
        let stream = open(loopback(0))?;
        stream.bind(&loopback(0).into())?;
        let (mailbox, port) = Mailbox::open(name, address_of(&stream)?.port())?;
        fail_fast_if_refused(&stream);
        match stream.connect(&loopback(port).into()) {
            // A full queue refuses. If the listener has just closed instead, the next try finds no name.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                Err(ErrorKind::WouldBlock.into())
            }
            outcome => outcome.and_then(|()| Self::new(stream, Some(mailbox))),
        }
    }

    fn new(stream: socket2::Socket, mailbox: Option<Mailbox>) -> io::Result<Self> {
        stream.set_tcp_nodelay(true)?;
        Ok(Self {
            stream: Watchable::new(stream)?,
            mailbox,
        })
    }

    #[inline]
    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.explain((&*self.stream).read(buffer))
    }

    /// A read says "not connected" while connecting, and that or "the end" after connecting has failed.
    #[inline]
    fn explain(&self, read: io::Result<usize>) -> io::Result<usize> {
        match read {
            Ok(0) => self.stream.take_error()?.map_or(Ok(0), Err),
            Err(error) if error.kind() == ErrorKind::NotConnected => Err(self
                .stream
                .take_error()?
                .unwrap_or(ErrorKind::WouldBlock.into())),
            _ => read,
        }
    }

    #[inline]
    pub(crate) fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.send(bytes)
    }

    #[inline]
    pub(crate) fn write_vectored(&self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.stream.send_vectored(buffers)
    }

    /// Writes on a local socket, with a segment handle that arrives no later than the first byte.
    pub(crate) fn write_with_segment(
        &self,
        bytes: &[u8],
        segment_handle: SegmentHandle,
    ) -> io::Result<usize> {
        self.mailbox
            .as_ref()
            .ok_or(ErrorKind::Unsupported)?
            .send(segment_handle)?;
        self.write(bytes)
    }

    /// Reads, and returns the segment handle that came beside the bytes, if one did.
    pub(crate) fn read_with_segment(
        &self,
        buffer: &mut [u8],
    ) -> io::Result<(usize, Option<SegmentHandle>)> {
        Ok((
            self.read(buffer)?,
            self.mailbox.as_ref().and_then(Mailbox::receive),
        ))
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        self.stream.handle()
    }

    /// Whether the other end is on this host, and segments can be sent to it.
    pub(crate) fn is_local(&self) -> bool {
        self.mailbox.is_some()
    }

    /// Never: closing with unread bytes resets the connection, and the other end then loses what it had
    /// yet to read.
    pub(crate) fn delivers_at_once(&self) -> bool {
        false
    }

    /// Whether this is a local socket whose other end belongs to our own user, as that of every one does.
    pub(crate) fn is_same_user(&self) -> bool {
        self.is_local()
    }

    /// Has the system probe a TCP connection while it is idle, and end it after `limit` of silence.
    pub(crate) fn keep_alive(&self, limit: Duration) -> io::Result<()> {
        self.stream.set_tcp_keepalive(&keepalive(limit))
    }

    /// Windows does not tell for how long the far machine has been silent.
    pub(crate) fn unanswered_for(&self) -> Option<Duration> {
        None
    }

    /// This end's address, if it is a TCP socket.
    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        if self.is_local() {
            Err(ErrorKind::Unsupported.into())
        } else {
            address_of(&self.stream)
        }
    }

    /// The other end's address, if it is a TCP socket.
    pub(crate) fn peer_address(&self) -> io::Result<SocketAddr> {
        let address = self.stream.peer_addr()?.as_socket();
        address
            .filter(|_| !self.is_local())
            .ok_or(ErrorKind::Unsupported.into())
    }
}

/// A non-blocking listening socket.
#[derive(Debug)]
pub(crate) struct Listener {
    /// The name of a local listener.
    name: Option<Name>,
    socket: Watchable,
}

impl Listener {
    /// Listens at `address`. With `dual_stack`, the IPv6 wildcard takes IPv4 connections too.
    pub(crate) fn tcp(address: SocketAddr, dual_stack: bool) -> io::Result<Self> {
        // No `SO_REUSEADDR`, which here would share a port with a live listener.
        let socket = open(address)?;
        if address.is_ipv6() {
            socket.set_only_v6(!dual_stack)?;
        }
        socket
            .bind(&address.into())
            .map_err(|error| match error.kind() {
                // Another socket holds the port exclusively, or the system reserves it.
                ErrorKind::PermissionDenied => io::Error::new(ErrorKind::AddrInUse, error),
                _ => error,
            })?;
        socket.listen(BACKLOG)?;
        Ok(Self {
            name: None,
            socket: Watchable::new(socket)?,
        })
    }

    /// Listens under a name that only this user, in this logon session, can reach.
    pub(crate) fn local(name: u64) -> io::Result<Self> {
        let listener = Self::tcp(loopback(0), false)?;
        Ok(Self {
            name: Some(Name::claim(name, listener.address()?.port())?),
            ..listener
        })
    }

    pub(crate) fn accept(&self) -> io::Result<Socket> {
        let (stream, caller) = self.socket.accept()?;
        // A mailbox names only a port, so the address must be the one that diallers bind.
        let caller = caller
            .as_socket()
            .filter(|caller| caller.ip() == Ipv4Addr::LOCALHOST);
        let mailbox_at = |name: &Name| {
            caller
                .and_then(|caller| name.mailbox_of(caller.port()).ok())
                .ok_or(ErrorKind::ConnectionAborted)
        };
        Socket::new(stream, self.name.as_ref().map(mailbox_at).transpose()?)
    }

    /// Where it listens, if it is a TCP listener.
    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        address_of(&self.socket)
    }

    pub(crate) fn handle(&self) -> Handle {
        self.socket.handle()
    }
}

/// A blocking socket that no child process inherits.
fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn address_of(socket: &socket2::Socket) -> io::Result<SocketAddr> {
    socket
        .local_addr()?
        .as_socket()
        .ok_or(ErrorKind::Unsupported.into())
}

/// Makes a refused connection fail at once. Otherwise, or if this fails, Windows retries for two seconds.
fn fail_fast_if_refused(socket: &socket2::Socket) {
    let never = TCP_INITIAL_RTO_NO_SYN_RETRANSMISSIONS as u8;
    let setting = TCP_INITIAL_RTO_PARAMETERS {
        Rtt: 0,
        MaxSynRetransmissions: never,
    };
    let mut returned = 0;
    let socket = socket.as_raw_socket() as SOCKET;
    let bytes = size_of_val(&setting) as u32;
    // SAFETY: the input is as long as is stated, there is no output, and the call is not overlapped.
    unsafe {
        WSAIoctl(
            socket,
            SIO_TCP_INITIAL_RTO,
            (&raw const setting).cast(),
            bytes,
            null_mut(),
            0,
            &mut returned,
            null_mut(),
            None,
        )
    };
}
