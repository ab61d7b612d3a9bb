//! A launcher's processes: started together, signalled together, and never left behind.

use std::io::{self, IsTerminal, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use libc::{
    SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, c_int,
};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{raise, signal_name};

/// The signals that ask a job to end.
const ENDING: [c_int; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
/// The others that are passed on.
const FORWARDED: [c_int; 4] = [SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];

/// A process group that ends with this value, or with this process.
///
/// Its leader is a guard that waits on a pipe and then kills the group. The pipe closes however the
/// launcher dies, and the group holds the ranks' own children too.
pub struct ProcessGroup {
    group: libc::pid_t,
    forwarding: signal_hook::iterator::Handle,
    _guard_pipe: PipeWriter,
}

impl ProcessGroup {
    /// An empty group, to which this process's signals are passed on. After one that asks the job to end,
    /// `interrupted` gets the status that a shell would report for it.
    pub fn new(interrupted: impl Fn(u8) + Send + 'static) -> io::Result<Self> {
        let (group, guard_pipe) = start_guard()?;
        // What `nohup` ignores stays ignored.
        let mut signals = Signals::new(
            ENDING
                .into_iter()
                .chain(FORWARDED)
                .filter(|&signal| !is_ignored(signal)),
        )?;
        let this = Self {
            group,
            forwarding: signals.handle(),
            _guard_pipe: guard_pipe,
        };
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(move || {
                for signal in &mut signals {
                    if ENDING.contains(&signal) {
                        interrupted(128 + signal as u8);
                    }
                    signal_group(group, signal);
                    if signal == SIGTSTP {
                        _ = raise(SIGSTOP);
                    }
                }
            })?;
        Ok(this)
    }

    /// Starts a member. The calling thread must outlive it.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        // The guard has the launcher's name, so a kill by name may end both. This covers that case.
        super::kernel::die_with_parent(command);
        command.process_group(self.group).spawn()
    }

    /// Asks all members to end.
    pub fn terminate(&self) {
        signal_group(self.group, SIGTERM);
    }

    /// Ends all members at once.
    pub fn kill(&self) {
        signal_group(self.group, SIGKILL);
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.forwarding.close();
        self.kill();
        // SAFETY: the guard is our child, which nothing else waits for, and a null status is allowed.
        unsafe { libc::waitpid(self.group, std::ptr::null_mut(), 0) };
    }
}

/// A shell's status for a process that has ended, and the same in words.
pub fn describe_exit(status: ExitStatus) -> (u8, String) {
    match status.signal() {
        Some(signal) => (
            128 + signal as u8,
            format!(
                "was killed by {}",
                signal_name(signal).unwrap_or("a signal")
            ),
        ),
        None => {
            let code = status.code().unwrap_or(1);
            (code as u8, format!("exited with status {code}"))
        }
    }
}

/// Whether standard input is a terminal that this process can read without being stopped for it.
pub fn owns_terminal() -> bool {
    // SAFETY: neither call takes a pointer.
    io::stdin().is_terminal() && unsafe { libc::tcgetpgrp(libc::STDIN_FILENO) == libc::getpgrp() }
}

fn start_guard() -> io::Result<(libc::pid_t, PipeWriter)> {
    let (watched, guard_pipe) = io::pipe()?;
    // SAFETY: the child makes only async-signal-safe calls, on its own stack and descriptors, and never
    // returns. It signals a group only by its own id, so never the launcher's.
    unsafe {
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                libc::close(guard_pipe.as_raw_fd());
                for signal in ENDING
                    .into_iter()
                    .chain(FORWARDED)
                    .chain([libc::SIGTTIN, libc::SIGTTOU])
                {
                    libc::signal(signal, libc::SIG_IGN);
                }
                let mut byte = 0_u8;
                while libc::read(watched.as_raw_fd(), (&raw mut byte).cast(), 1) != 0 {}
                libc::kill(-libc::getpid(), SIGKILL);
                libc::_exit(0)
            }
            guard if libc::setpgid(guard, guard) == 0 => Ok((guard, guard_pipe)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn signal_group(group: libc::pid_t, signal: c_int) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::killpg(group, signal) };
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
