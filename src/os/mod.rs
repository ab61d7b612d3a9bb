//! What the rest of the crate needs from the operating system: shared segments, sockets, and waiting.
//!
//! Everything that can be waited for has a [`Handle`], so one [`wait`] covers any mix of links. Each
//! system supplies the same names from a module of its own.

#[cfg(target_os = "linux")]
#[allow(unused_imports)]
mod linux;
#[cfg(target_os = "linux")]
#[allow(unused_imports)]
pub(crate) use linux::*;

#[cfg(not(target_os = "linux"))]
compile_error!("Ringfold runs on Linux only");

/// What to wait for on a [`Handle`]. A closed or broken connection satisfies both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// A read would not block.
    Read,
    /// A write would not block.
    Write,
}

/// One end of the raw material of a link.
#[derive(Debug)]
pub(crate) enum Wire {
    /// Memory that both ends have mapped. A byte written on `bell` wakes the other end.
    Shared { segment: Segment, bell: Socket },
    /// A TCP connection.
    Tcp(Socket),
}

#[cfg(test)]
impl Wire {
    /// Both ends of a shared wire.
    pub(crate) fn shared_pair(bytes: usize) -> std::io::Result<(Self, Self)> {
        let (ours, ticket) = Segment::create_with_ticket(bytes)?;
        let theirs = Segment::attach(ticket)?;
        let (near, far) = Socket::pair()?;
        Ok((Self::Shared { segment: ours, bell: near }, Self::Shared { segment: theirs, bell: far }))
    }

    /// Both ends of a TCP connection over loopback.
    pub(crate) fn tcp_pair() -> std::io::Result<(Self, Self)> {
        let listener = Listener::tcp((std::net::Ipv4Addr::LOCALHOST, 0).into(), false)?;
        let near = Socket::connect_tcp(listener.address()?)?;
        wait(&[(listener.handle(), Interest::Read)], std::time::Duration::from_secs(10));
        Ok((Self::Tcp(near), Self::Tcp(listener.accept()?)))
    }
}
