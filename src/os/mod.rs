//! What the rest of the crate needs from the operating system: shared segments, sockets, and waiting.
//!
//! Everything that can be waited for has a [`Handle`], so one [`wait`] covers any mix of links. Each
//! system supplies the same names from a module of its own.

mod common;
mod lazy_waker;
#[cfg(test)]
mod tests;
#[cfg(unix)]
mod unix;
#[cfg(any(not(target_os = "linux"), ringfold_posix))]
mod waker;
#[cfg(windows)]
mod windows;

pub(crate) use common::Interest;
pub(crate) use lazy_waker::Waker;
#[cfg(unix)]
pub(crate) use unix::*;
#[cfg(windows)]
pub(crate) use windows::*;

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
compile_error!("Ringfold runs on Linux, macOS and Windows");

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
            std::time::Duration::from_secs(10),
        );
        Ok((near, listener.accept()?))
    }
}
