//! The one thread on which the driver calls the program back: host functions and user objects' destructors.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex};

use crate::driver;
use crate::queues::{QueueId, WORK_ARRIVED};
use crate::races::Footprint;
use crate::work::HostFunction;

static CALLS: Mutex<VecDeque<(HostFunction, Option<QueueId>)>> = Mutex::new(VecDeque::new());
static CALL_ARRIVED: Condvar = Condvar::new();

thread_local! {
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Has the function called. If it is the first task of a queue, that task ends when it returns.
pub fn call(function: HostFunction, queue: Option<QueueId>) {
    CALLS.lock().unwrap().push_back((function, queue));
    CALL_ARRIVED.notify_one();
}

pub fn run() {
    IN_HOST_FUNCTION.set(true);
    loop {
        let calls = CALL_ARRIVED.wait_while(CALLS.lock().unwrap(), |calls| calls.is_empty());
        let (HostFunction { function, data }, queue) =
            calls.unwrap().pop_front().expect("a call has arrived");
        function(data as *mut _);
        if let Some(queue) = queue {
            let mut driver = driver::lock();
            driver.queues.in_host_function = None;
            driver.finish(queue, Footprint::default());
            WORK_ARRIVED.notify_one();
        }
    }
}
