//! What the modules of all systems share.

use std::time::Duration;

/// What to wait for on a [`Handle`](super::Handle). A closed or broken connection satisfies both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// A read would not block.
    Read,
    /// A write would not block.
    Write,
}

/// How often an idle TCP connection is probed, if the far machine is given up after `limit` of silence.
/// The probes also keep firewalls from forgetting the connection.
pub(super) fn keepalive(limit: Duration) -> socket2::TcpKeepalive {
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

/// A timeout for the calls that count in milliseconds. It is rounded up, so that a short wait is no spin.
#[cfg(not(target_os = "linux"))]
pub(super) fn milliseconds(timeout: Duration) -> i32 {
    timeout
        .as_nanos()
        .div_ceil(1_000_000)
        .try_into()
        .unwrap_or(i32::MAX)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn all_cpus() -> Vec<u16> {
    (0..std::thread::available_parallelism().map_or(1, usize::from) as u16).collect()
}
