//! Subprocesses: copies of this program that run the functions that a test sends them.
//!
//! Both ends run one executable, so a function travels as its distance from a known one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::{net::UnixStream, process::CommandExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command};
use std::time::Duration;

use serde::{Serialize, de::DeserializeOwned};

use super::{Rank, now};

/// No answer takes this long unless something hangs.
const HANG: Duration = Duration::from_secs(200);

pub trait Data: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Data for T {}

/// The process is killed on drop, with all that it has forked.
pub struct Subprocess {
    child: Child,
    socket: UnixStream,
    log: File,
}

/// An answer that is still to come. A process answers in the order in which it was told.
pub struct Promise<'p, R>(&'p Subprocess, PhantomData<R>);

impl Subprocess {
    /// Starts one behind the words of `wrapper`, with these variables and no others of Ringfold's.
    pub fn start(wrapper: &[&str], variables: &[(&str, &str)]) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(HANG)).unwrap();
        let log = rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC)
            .map(File::from)
            .unwrap();
        rustix::fs::fcntl_setfl(&log, rustix::fs::OFlags::APPEND).unwrap();
        let mut command = Self::command(wrapper, "subprocess");
        command.envs(variables.iter().copied()).process_group(0);
        command
            .stdin(OwnedFd::from(theirs))
            .stderr(log.try_clone().unwrap());
        Self {
            child: command
                .spawn()
                .unwrap_or_else(|error| panic!("{wrapper:?}: {error}")),
            socket,
            log,
        }
    }

    /// The command that runs this program in `role` behind the words of `wrapper`.
    pub fn command(wrapper: &[&str], role: &str) -> Command {
        let program = std::env::current_exe().unwrap();
        let mut words = wrapper.iter().copied().chain(program.to_str());
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .env("TEST_ROLE", role)
            .env("RUST_BACKTRACE", "0");
        for name in ringfold::Config::NAMES
            .iter()
            .chain(&["ID", "ADDRESS", "RANK", "SIZE"])
        {
            command.env_remove(format!("RINGFOLD_{name}"));
        }
        command
    }

    /// Has it run `action`, and does not wait.
    pub fn tell<A: Data, R: Data>(
        &self,
        argument: A,
        action: fn(&mut Rank, A) -> R,
    ) -> Promise<'_, R> {
        let places = [perform::<A, R> as Performer as usize, action as usize];
        let order = (
            places.map(|at| at.wrapping_sub(origin())),
            postcard::to_stdvec(&argument).unwrap(),
        );
        send(&self.socket, &order).expect("the process has died");
        Promise(self, PhantomData)
    }

    /// Has it run `action`, and waits for the result.
    #[track_caller]
    pub fn ask<A: Data, R: Data>(&self, argument: A, action: fn(&mut Rank, A) -> R) -> R {
        self.tell(argument, action).get()
    }

    /// The answer to an order whose promise was dropped.
    pub fn next_answer<R: Data>(&self) -> Promise<'_, R> {
        Promise(self, PhantomData)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal, and returns when that was.
    pub fn signal(&self, signal: i32) -> Duration {
        let sent = now();
        // SAFETY: the child has not been reaped, so the number is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
        sent
    }

    /// What it has written to standard error.
    pub fn log(&self) -> String {
        let path = format!(
            "/proc/self/fd/{}",
            std::os::fd::AsRawFd::as_raw_fd(&self.log)
        );
        String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned()
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        // SAFETY: the child leads this group, and has not been reaped.
        unsafe { libc::killpg(self.pid() as i32, libc::SIGKILL) };
        self.child.wait().unwrap();
        if std::thread::panicking() {
            eprint!("{}", self.log());
        }
    }
}

impl<R: Data> Promise<'_, R> {
    #[track_caller]
    pub fn get(self) -> R {
        self.timed().0
    }

    /// The result, and when the process had it.
    #[track_caller]
    pub fn timed(self) -> (R, Duration) {
        match receive::<(Result<Vec<u8>, String>, Duration)>(&self.0.socket) {
            Ok((Ok(bytes), time)) => (postcard::from_bytes(&bytes).unwrap(), time),
            Ok((Err(message), _)) => panic!("the process panicked: {message}"),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => panic!("the process hangs"),
            Err(error) => panic!("the process has died: {error}"),
        }
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).unwrap();
    socket.write_all(&[&body.len().to_le_bytes()[..], &body].concat())
}

fn receive<T: Data>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = [0; _];
    socket.read_exact(&mut length)?;
    let mut body = vec![0; usize::from_le_bytes(length)];
    socket.read_exact(&mut body)?;
    Ok(postcard::from_bytes(&body).unwrap())
}

type Performer = unsafe fn(&mut Rank, usize, &[u8]) -> Vec<u8>;

/// # Safety
/// `action` is the address of a `fn(&mut Rank, A) -> R`.
unsafe fn perform<A: Data, R: Data>(rank: &mut Rank, action: usize, argument: &[u8]) -> Vec<u8> {
    // SAFETY: the caller vouches for the address.
    let action = unsafe { std::mem::transmute::<usize, fn(&mut Rank, A) -> R>(action) };
    postcard::to_stdvec(&action(rank, postcard::from_bytes(argument).unwrap())).unwrap()
}

fn origin() -> usize {
    BEFORE_MAIN as usize
}

/// A copy with a role never reaches `main`. So it has one thread and the default `SIGPIPE`, like a C program.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = take_role;

extern "C" fn take_role() {
    match std::env::var("TEST_ROLE").as_deref() {
        Ok("subprocess") => serve(),
        Ok(_) => crate::launchers::launched(),
        Err(_) => return,
    }
    std::process::exit(0);
}

fn serve() {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
    // SAFETY: `Subprocess::start` made standard input a socket, and nothing else here uses it.
    let socket = unsafe { UnixStream::from_raw_fd(0) };
    let mut rank = Rank::default();
    while let Ok((places, argument)) = receive::<([usize; 2], Vec<u8>)>(&socket) {
        let [performer, action] = places.map(|distance| distance.wrapping_add(origin()));
        // SAFETY: `tell` took both distances in this same executable, from functions of matching types.
        let run = || unsafe {
            std::mem::transmute::<usize, Performer>(performer)(&mut rank, action, &argument)
        };
        let outcome = catch_unwind(AssertUnwindSafe(run))
            .map_err(|panic| panic.downcast_ref::<String>().cloned().unwrap_or_default());
        send(&socket, &(outcome, now())).unwrap();
    }
}
