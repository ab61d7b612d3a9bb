//! The queues on a rank's own GPU, which must outlive other processes' mappings of them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cuda::control_block::free_when_idle;
use crate::cuda::driver::memory::DeviceMemory;
use crate::os::{self, Interest};
use crate::transport::Stream as TcpStream;

#[derive(Default)]
pub(crate) struct Pool {
    pub memory: Option<Arc<DeviceMemory>>,
    /// A socket to each process that has mapped it. A byte, or the socket's end, says that the mapping is gone.
    pub importers: Vec<TcpStream>,
}

impl Drop for Pool {
    /// Frees the memory once no other process has it mapped: now, or else later on a thread of its own.
    /// This rank has dropped its own mappings, and tells its peers so.
    fn drop(&mut self) {
        let memory = self.memory.take();
        let mut importers = std::mem::take(&mut self.importers);
        for socket in &mut importers {
            let _ = socket.send(&[1]);
        }
        if !await_importers(&mut importers, Duration::from_millis(20)) {
            let free_later = move || {
                while !await_importers(&mut importers, Duration::from_secs(3600)) {}
                free_when_idle(memory);
            };
            let _ = std::thread::Builder::new()
                .name("ringfold-pool".into())
                .spawn(free_later);
        }
    }
}

/// Says whether all have let go within `limit`, and removes those that have.
fn await_importers(importers: &mut Vec<TcpStream>, limit: Duration) -> bool {
    let start = Instant::now();
    loop {
        let is_silent = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        importers.retain_mut(|socket| socket.read(&mut [0]).is_err_and(is_silent));
        match (importers.first(), limit.checked_sub(start.elapsed())) {
            (Some(socket), Some(left)) => os::wait(&[socket.awaited(Interest::Read)], left),
            (remaining, _) => return remaining.is_none(),
        }
    }
}
