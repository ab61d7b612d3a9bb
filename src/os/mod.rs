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

use std::time::Duration;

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

/// How often an idle TCP connection is probed, if the far machine is given up after `limit` of silence.
/// The probes also keep firewalls from forgetting the connection.
fn keepalive(limit: Duration) -> socket2::TcpKeepalive {
    const MOST_PROBES: u64 = 127;
    let limit = limit.as_secs();
    let idle = (limit / 6).clamp(1, 5);
    let interval = idle.max(limit / 120).min(3600);
    // Linux tells how long a machine has been silent, so there the library decides when to give up.
    let probes = if cfg!(target_os = "linux") {
        MOST_PROBES
    } else {
        (limit / interval).clamp(2, MOST_PROBES)
    };
    socket2::TcpKeepalive::new()
        .with_time(Duration::from_secs(idle))
        .with_interval(Duration::from_secs(interval))
        .with_retries(probes as u32)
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
impl Socket {
    /// Both ends of a TCP connection over loopback.
    pub(crate) fn tcp_pair() -> std::io::Result<(Self, Self)> {
        let listener = Listener::tcp((std::net::Ipv4Addr::LOCALHOST, 0).into(), false)?;
        let near = Self::connect_tcp(listener.address()?)?;
        wait(
            &[(listener.handle(), Interest::Read)],
            Duration::from_secs(10),
        );
        Ok((near, listener.accept()?))
    }
}

/// A timeout for the calls that count in milliseconds. It is rounded up, so that a short wait is no spin.
#[cfg(not(target_os = "linux"))]
fn milliseconds(timeout: Duration) -> i32 {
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
