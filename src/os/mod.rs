//! What the rest of the crate needs from the operating system: shared segments, sockets, and waiting.
//!
//! Everything that can be waited for has a [`Handle`], so one [`wait`] covers any mix of links. Each
//! system supplies the same names from a module of its own.

#[cfg(test)]
mod tests;
#[cfg(unix)]
mod unix;
#[cfg(any(not(target_os = "linux"), ringfold_posix))]
mod waker;
#[cfg(windows)]
mod windows;

pub(crate) use crate::transport::tcp::striped::StripedSockets;
#[cfg(unix)]
pub(crate) use unix::*;
#[cfg(windows)]
pub(crate) use windows::*;

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
compile_error!("Ringfold runs on Linux, macOS and Windows");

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
pub(crate) enum Connection {
    /// Memory that both ends have mapped. A byte written on `bell` wakes the other end.
    Shared { segment: Segment, bell: Socket },
    /// One TCP connection, or several.
    Tcp(StripedSockets),
}

impl Connection {
    /// One wire out of two to the same peer. Only TCP gains by that.
    pub(crate) fn join(mut self, other: Self) -> Self {
        if let (Self::Tcp(ours), Self::Tcp(theirs)) = (&mut self, other) {
            ours.join(theirs);
        }
        self
    }
}

impl Drop for Socket {
    /// Closing a TCP connection with unread bytes resets it, which discards what was written and is still
    /// unsent. So those bytes are read first, but only so many: the peer may go on sending.
    fn drop(&mut self) {
        if !self.delivers_at_once() {
            let mut buffer = [0; 16 << 10];
            _ = (0..1024).all(|_| matches!(self.read(&mut buffer), Ok(1..)));
        }
    }
}

#[cfg(test)]
impl Connection {
    /// Both ends of a shared wire.
    pub(crate) fn shared_pair(bytes: usize) -> std::io::Result<(Self, Self)> {
        let (ours, segment_handle) = Segment::create_with_handle(bytes)?;
        let theirs = Segment::attach(segment_handle, bytes)?;
        let (near, far) = Socket::pair()?;
        Ok((
            Self::Shared {
                segment: ours,
                bell: near,
            },
            Self::Shared {
                segment: theirs,
                bell: far,
            },
        ))
    }

    /// Both ends of so many TCP connections over loopback.
    pub(crate) fn tcp_pair(sockets: usize) -> std::io::Result<(Self, Self)> {
        let (near, far) = Socket::tcp_pair()?;
        let (mut near, mut far) = (StripedSockets::from(near), StripedSockets::from(far));
        for _ in 1..sockets {
            let more = Socket::tcp_pair()?;
            near.join(more.0.into());
            far.join(more.1.into());
        }
        Ok((Self::Tcp(near), Self::Tcp(far)))
    }
}

#[cfg(test)]
impl Socket {
    fn tcp_pair() -> std::io::Result<(Self, Self)> {
        let listener = Listener::tcp((std::net::Ipv4Addr::LOCALHOST, 0).into(), false)?;
        let near = Self::connect_tcp(listener.address()?)?;
        wait(
            &[(listener.handle(), Interest::Read)],
            std::time::Duration::from_secs(10),
        );
        Ok((near, listener.accept()?))
    }
}

/// A timeout for the calls that count in milliseconds. It is rounded up, so that a short wait is no spin.
#[cfg(not(target_os = "linux"))]
fn milliseconds(timeout: std::time::Duration) -> i32 {
    timeout
        .as_nanos()
        .div_ceil(1_000_000)
        .try_into()
        .unwrap_or(i32::MAX)
}

#[cfg(not(target_os = "linux"))]
fn all_cpus() -> Vec<u16> {
    (0..std::thread::available_parallelism().map_or(1, usize::from) as u16).collect()
}
