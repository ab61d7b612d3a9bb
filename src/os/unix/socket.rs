//! Non-blocking stream sockets: TCP, and local ones that can carry a segment's descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, ReturnFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use socket2::SockRef;

use super::fork::Private;
use super::kernel::{self, NO_INHERITANCE, NO_SIGNAL};
use super::local;
use super::machine::user_id;
use super::segment::{MOST_FILES, SegmentHandle};
use super::wait::Handle;
use crate::os::common::keepalive;

const BACKLOG: i32 = 4096;

/// A non-blocking stream. No call raises `SIGPIPE` or returns `Interrupted`.
#[derive(Debug)]
pub(crate) struct Socket {
    descriptor: Private,
    local: bool,
}

impl Socket {
    /// Two local sockets, connected to each other.
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        Ok(Private::open_many(kernel::socket_pair)?
            .map(|descriptor| Self {
                descriptor,
                local: true,
            })
            .into())
    }

    /// Starts to connect. Reads block until that ends, and return its error if it fails.
    pub(crate) fn connect_tcp(address: SocketAddr) -> io::Result<Self> {
        let descriptor = open(family_of(address))?;
        SockRef::from(&descriptor).set_tcp_nodelay(true)?;
        match net::connect(&descriptor, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(Self {
                descriptor,
                local: false,
            }),
            Err(error) => Err(error.into()),
        }
    }

    /// Connects to [`Listener::local`] at once, or fails. `WouldBlock` means that its queue is full.
    pub(crate) fn connect_local(name: u64) -> io::Result<Self> {
        let descriptor = open(AddressFamily::UNIX)?;
        local::connect(&descriptor, name)?;
        Ok(Self {
            descriptor,
            local: true,
        })
    }

    #[inline]
    pub(crate) fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| net::recv(&self.descriptor, &mut *buffer, RecvFlags::empty()))?.0)
    }

    #[inline]
    pub(crate) fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| {
            net::send(&self.descriptor, bytes, NO_SIGNAL)
        })?)
    }

    #[inline]
    pub(crate) fn write_vectored(&self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        let none = &mut SendAncillaryBuffer::default();
        Ok(retry_on_intr(|| {
            net::sendmsg(&self.descriptor, buffers, none, NO_SIGNAL)
        })?)
    }

    /// Writes on a local socket, with a segment handle that travels beside the first byte.
    pub(crate) fn write_with_segment(
        &self,
        bytes: &[u8],
        segment_handle: SegmentHandle,
    ) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let descriptors = Vec::from_iter(segment_handle.0.iter().map(AsFd::as_fd));
        let mut extra = SendAncillaryBuffer::new(&mut space);
        extra.push(SendAncillaryMessage::ScmRights(&descriptors));
        let bytes = [IoSlice::new(bytes)];
        Ok(retry_on_intr(|| {
            net::sendmsg(&self.descriptor, &bytes, &mut extra, NO_SIGNAL)
        })?)
    }

    /// Reads, and returns the segment handle that came beside the bytes, if one did.
    pub(crate) fn read_with_segment(
        &self,
        buffer: &mut [u8],
    ) -> io::Result<(usize, Option<SegmentHandle>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(buffer)];
        let got =
            retry_on_intr(|| net::recvmsg(&self.descriptor, buffers, &mut extra, NO_INHERITANCE))?;
        let mut files = Vec::new();
        for message in extra.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                files.extend(descriptors);
            }
        }
        files.iter().try_for_each(kernel::disinherit)?;
        // The kernel drops the descriptors for which this process has no room.
        if got.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        Ok((
            got.bytes,
            (!files.is_empty()).then_some(SegmentHandle(files)),
        ))
    }

    #[inline]
    pub(crate) fn handle(&self) -> Handle {
        Handle::of(&self.descriptor)
    }

    /// Whether the other end is on this host, and segments can be sent to it.
    pub(crate) fn is_local(&self) -> bool {
        self.local
    }

    /// Whether what has been written is sure to be readable at the other end, even if this end closes now.
    pub(crate) fn delivers_at_once(&self) -> bool {
        self.local
    }

    /// Whether this is a local socket whose other end belongs to our own user.
    pub(crate) fn is_same_user(&self) -> bool {
        self.local && kernel::peer_user(self.descriptor.as_fd().as_raw_fd()) == Some(user_id())
    }

    /// Has the kernel probe a TCP connection while it is idle. The far machine may be silent for `limit`.
    pub(crate) fn keep_alive(&self, limit: Duration) -> io::Result<()> {
        SockRef::from(&self.descriptor).set_tcp_keepalive(&keepalive(limit))
    }

    /// For how long the far machine has failed to acknowledge data or probes, if the system tells. A machine
    /// whose process is stopped still acknowledges them.
    pub(crate) fn unanswered_for(&self) -> Option<Duration> {
        kernel::unanswered_for(self.descriptor.as_fd().as_raw_fd())
    }

    /// This end's address, if it is a TCP socket.
    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        address_of(&self.descriptor)
    }

    /// The other end's address, if it is a TCP socket.
    pub(crate) fn peer_address(&self) -> io::Result<SocketAddr> {
        let address = SockRef::from(&self.descriptor).peer_addr()?;
        address.as_socket().ok_or(io::ErrorKind::Unsupported.into())
    }
}

/// A non-blocking listening socket.
#[derive(Debug)]
pub(crate) struct Listener {
    /// The name of a local listener.
    name: Option<local::Name>,
    descriptor: Private,
}

impl Listener {
    /// Listens at `address`. With `dual_stack`, the IPv6 wildcard takes IPv4 connections too.
    pub(crate) fn tcp(address: SocketAddr, dual_stack: bool) -> io::Result<Self> {
        let descriptor = open(family_of(address))?;
        let socket = SockRef::from(&descriptor);
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(!dual_stack)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(Self {
            name: None,
            descriptor,
        })
    }

    /// Listens under a name that only this host (on Linux, this network namespace) can reach.
    pub(crate) fn local(name: u64) -> io::Result<Self> {
        let descriptor = open(AddressFamily::UNIX)?;
        let name = Some(local::Name::bind(&descriptor, name)?);
        net::listen(&descriptor, BACKLOG)?;
        Ok(Self { name, descriptor })
    }

    pub(crate) fn accept(&self) -> io::Result<Socket> {
        let descriptor = Private::open(|| kernel::accept(&self.descriptor))?;
        let local = self.name.is_some();
        if !local {
            SockRef::from(&descriptor).set_tcp_nodelay(true)?;
        }
        Ok(Socket { descriptor, local })
    }

    /// Where it listens, if it is a TCP listener.
    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        address_of(&self.descriptor)
    }

    pub(crate) fn handle(&self) -> Handle {
        Handle::of(&self.descriptor)
    }
}

fn open(family: AddressFamily) -> io::Result<Private> {
    Private::open(|| kernel::socket(family))
}

fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    }
}

fn address_of(descriptor: &Private) -> io::Result<SocketAddr> {
    SockRef::from(descriptor)
        .local_addr()?
        .as_socket()
        .ok_or(io::ErrorKind::Unsupported.into())
}
