//! A test's function that is called at a chosen instruction, typically to abort a collective there.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::host_functions::HostFunction;

/// How long kernels stand still for the function. One that waits for them to end must not wait for ever.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Hook {
    /// How many more warp instructions run before the call.
    pub instructions: u64,
    pub call: HostFunction,
}

impl Hook {
    /// Calls the function on a thread of its own, where it may use the driver.
    pub fn fire(self) {
        let (done, returned) = mpsc::channel();
        thread::spawn(move || {
            (self.call.function)(self.call.data as *mut _);
            _ = done.send(());
        });
        _ = returned.recv_timeout(PAUSE);
    }
}
