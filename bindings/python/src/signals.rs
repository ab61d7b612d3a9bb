//! Lets Ctrl-C interrupt a call that is blocked without the GIL.
//!
//! Only Python's default handler of SIGINT is served during a call. Any other handler runs once the call
//! has returned, as with Gloo and MPI, and may then make calls of its own.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, intern};
use ringfold::{Error, Result};

use crate::errors::exception;

/// How often a waiting thread looks for signals.
pub const TICK: Duration = Duration::from_millis(100);

/// The C module behind `signal`. Its functions run no Python code, which would run the pending handlers.
static SIGNAL: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

thread_local! {
    /// The exception that ends this thread's present call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

pub fn initialise(py: Python) -> PyResult<()> {
    SIGNAL.get_or_try_init(py, || py.import("_signal").map(Bound::unbind))?;
    Ok(())
}

/// Whether Ctrl-C has been pressed during this thread's present call.
pub fn is_interrupted() -> bool {
    let check = |py: Python| match takes_ctrl_c(py) {
        Ok(is_pressed) => is_pressed.then(|| PyKeyboardInterrupt::new_err(())),
        Err(error) => Some(error),
    };
    let raised = RAISED
        .take()
        .or_else(|| Python::try_attach(check).flatten());
    let is_raised = raised.is_some();
    RAISED.set(raised);
    is_raised
}

/// Takes a pending SIGINT, unless the program has its own handler for it.
fn takes_ctrl_c(py: Python) -> PyResult<bool> {
    let Some(signal) = SIGNAL.get(py).map(|module| module.bind(py)) else {
        return Ok(false);
    };
    let number = signal.getattr(intern!(py, "SIGINT"))?;
    let handler = signal.call_method1(intern!(py, "getsignal"), (number,))?;
    let is_default = handler.is(signal.getattr(intern!(py, "default_int_handler"))?);
    // SAFETY: this thread is attached to the interpreter.
    Ok(is_default && unsafe { ffi::PyOS_InterruptOccurred() } != 0)
}

/// Runs `work` without the GIL. An interruption is raised in place of the error that it caused.
#[inline]
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(work);
    match RAISED.take() {
        Some(raised) => Err(raised),
        None => outcome.map_err(exception),
    }
}

/// Runs `work`, which cannot look for signals itself, on another thread. This thread sets the flag that
/// `work` is given once Ctrl-C is pressed, or `should_cancel` returns true.
pub fn cancellable<T: Send>(
    mut should_cancel: impl FnMut() -> bool,
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send,
) -> Result<T> {
    let cancel = &AtomicBool::new(false);
    let (report, outcome) = channel();
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, move || _ = report.send(work(cancel)))
            .map_err(|error| Error::System(format!("could not start a thread: {error}").into()))?;
        loop {
            match outcome.recv_timeout(TICK) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::System("a thread panicked".into()));
                }
                Err(_) if should_cancel() || is_interrupted() => cancel.store(true, Relaxed),
                Err(_) => {}
            }
        }
    })
}
