//! The one thread on which the driver calls the program back: host functions and user objects' destructors.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Condvar, Mutex};

use crate::handles::QueueId;

#[derive(Clone, Copy)]
pub struct HostFunction {
    pub function: extern "C" fn(*mut c_void),
    pub data: usize,
}

/// The caller's destructor, which the thread for host functions calls when the last reference is dropped.
pub struct UserObject(pub HostFunction);

impl Drop for UserObject {
    fn drop(&mut self) {
        call(self.0, None);
    }
}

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

/// The thread's body. `end_task` ends the first task of a queue.
pub fn run(end_task: fn(QueueId)) {
    IN_HOST_FUNCTION.set(true);
    loop {
        let calls = CALL_ARRIVED.wait_while(CALLS.lock().unwrap(), |calls| calls.is_empty());
        let (HostFunction { function, data }, queue) =
            calls.unwrap().pop_front().expect("a call has arrived");
        function(data as *mut _);
        if let Some(queue) = queue {
            end_task(queue);
        }
    }
}
