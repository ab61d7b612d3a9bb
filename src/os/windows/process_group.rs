//! A launcher's processes: started together, ended together, and never left behind.

use std::io::{self, IsTerminal};
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::process::{Child, Command, ExitStatus};
use std::ptr::null;
use std::sync::{Mutex, PoisonError};

use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject, TerminateJobObject,
};
use windows_sys::core::BOOL;

use super::api::{check, own};

/// What a Unix shell reports after Ctrl-C.
const INTERRUPTED: u8 = 130;

type Listener = Box<dyn Fn(u8) + Send>;

static LISTENER: Mutex<Option<Listener>> = Mutex::new(None);

/// A job object, whose processes and their children end when it closes, however the launcher dies.
pub struct ProcessGroup(OwnedHandle);

impl ProcessGroup {
    /// An empty group. The console sends Ctrl-C to its members itself; `interrupted` gets a status for it.
    pub fn new(interrupted: impl Fn(u8) + Send + 'static) -> io::Result<Self> {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
        let place = (&raw const limits).cast();
        let bytes = size_of_val(&limits) as u32;
        // SAFETY: both arguments are optional, and the handle is fresh.
        let group = Self(unsafe { own(CreateJobObjectW(null(), null())) }?);
        // SAFETY: the job is open, and `limits` is of the stated class and length.
        check(unsafe {
            SetInformationJobObject(
                group.0.as_raw_handle(),
                JobObjectExtendedLimitInformation,
                place,
                bytes,
            )
        })?;
        *LISTENER.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(interrupted));
        // SAFETY: the handler lives as long as the program.
        check(unsafe { SetConsoleCtrlHandler(Some(on_interrupt), 1) })?;
        Ok(group)
    }

    /// Starts a member.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let mut child = command.spawn()?;
        // SAFETY: both handles are open.
        match check(unsafe {
            AssignProcessToJobObject(self.0.as_raw_handle(), child.as_raw_handle())
        }) {
            // One that has ended already cannot join, and need not.
            Err(error) if child.try_wait()?.is_none() => child.kill().and(Err(error)),
            _ => Ok(child),
        }
    }

    /// Windows has no way to ask only the members to end, so this ends them.
    pub fn terminate(&self) {
        self.kill();
    }

    /// Ends all members at once.
    pub fn kill(&self) {
        // SAFETY: the job is open.
        unsafe { TerminateJobObject(self.0.as_raw_handle(), 1) };
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // SAFETY: removing a handler has no preconditions.
        unsafe { SetConsoleCtrlHandler(Some(on_interrupt), 0) };
    }
}

extern "system" fn on_interrupt(_event: u32) -> BOOL {
    let listener = LISTENER.lock().unwrap_or_else(PoisonError::into_inner);
    listener
        .as_ref()
        .map(|interrupted| interrupted(INTERRUPTED))
        .is_some()
        .into()
}

/// A status of one byte for a process that has ended, and the same in words.
pub fn describe_exit(status: ExitStatus) -> (u8, String) {
    let code = status.code().unwrap_or(1);
    match u8::try_from(code) {
        Ok(code) => (code, format!("exited with status {code}")),
        // A crash, such as 0xc0000005. Its low byte may be zero, which would pass for success.
        Err(_) => (1, format!("exited with status {code:#x}")),
    }
}

/// Whether standard input is a console.
pub fn owns_terminal() -> bool {
    io::stdin().is_terminal()
}
