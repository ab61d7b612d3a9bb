//! Segments and local names from portable calls alone.
//!
//! A socket needs a file here, in a directory that only its user can enter. Beside it is a second file,
//! which the listener keeps locked. The lock ends with the process, so it tells a live listener whose
//! queue is full from a dead one, whose files the next listener removes.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags, flock, ftruncate};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, SocketAddrUnix};
use rustix::shm;

use super::fork::{Private, process_tag};
use super::machine::user_id;

const OWNER_ONLY: Mode = Mode::RUSR.union(Mode::WUSR);

/// Zeroed memory with a descriptor and no name. It has a random one for as long as it takes to open it.
pub(super) fn anonymous_file(bytes: u64) -> io::Result<OwnedFd> {
    // macOS allows 31 bytes.
    let name = format!(
        "/ringfold-{:016x}",
        getrandom::u64().map_err(|it| io::Error::other(it.to_string()))?
    );
    let file = shm::open(
        &name,
        shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR,
        OWNER_ONLY,
    )?;
    shm::unlink(&name)?;
    // macOS sets the length only once, so neither end can make the other's accesses fault.
    ftruncate(&file, bytes)?;
    Ok(file)
}

/// A listener's name, which is taken for as long as this lives.
#[derive(Debug)]
pub(super) struct Name {
    path: PathBuf,
    /// A forked child must leave the files alone.
    process: u64,
    _lock: Private,
}

impl Name {
    pub(super) fn bind(socket: &Private, name: u64) -> io::Result<Self> {
        let directory = directory()?;
        let _directory_lock = lock_directory(&directory)?;
        for entry in fs::read_dir(&directory)? {
            let path = entry?.path();
            if path.extension().is_some() && !is_held(&path) {
                remove(&path);
            }
        }
        let path = socket_path(&directory, name);
        let lock = open(&lock_path(&path), OFlags::CREATE)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|error| {
            if error == Errno::WOULDBLOCK {
                Errno::ADDRINUSE
            } else {
                error
            }
        })?;
        let name = Self {
            path,
            process: process_tag(),
            _lock: lock,
        };
        net::bind(socket, &SocketAddrUnix::new(&name.path)?)?;
        Ok(name)
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        if self.process == process_tag() {
            remove(&self.path);
        }
    }
}

pub(super) fn connect(socket: &Private, name: u64) -> io::Result<()> {
    let directory = directory()?;
    let path = socket_path(&directory, name);
    match net::connect(socket, &SocketAddrUnix::new(&path)?) {
        // macOS refuses when the queue is full, too.
        Err(Errno::CONNREFUSED) => {
            let _directory_lock = lock_directory(&directory)?;
            Err(if is_held(&path) {
                Errno::WOULDBLOCK
            } else {
                Errno::CONNREFUSED
            }
            .into())
        }
        outcome => Ok(outcome?),
    }
}

/// Not `TMPDIR`, which may differ between ranks, and be too long for a socket's address.
fn directory() -> io::Result<PathBuf> {
    let path = PathBuf::from(format!("/tmp/ringfold-{}", user_id()));
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)?;
    let found = fs::symlink_metadata(&path)?;
    if !found.is_dir() || found.uid() != user_id() || found.mode() & 0o077 != 0 {
        let cause = format!("{} is not a private directory of this user", path.display());
        return Err(io::Error::new(ErrorKind::PermissionDenied, cause));
    }
    Ok(path)
}

fn socket_path(directory: &Path, name: u64) -> PathBuf {
    directory.join(format!("{name:016x}"))
}

fn lock_path(path: &Path) -> PathBuf {
    path.with_extension("lock")
}

fn open(path: &Path, flags: OFlags) -> io::Result<Private> {
    Private::open(|| {
        Ok(rustix::fs::open(
            path,
            flags | OFlags::RDONLY | OFlags::CLOEXEC,
            OWNER_ONLY,
        )?)
    })
}

/// Testing a lock takes it for a moment, so only one process at a time may test or take them.
fn lock_directory(directory: &Path) -> io::Result<Private> {
    let lock = open(directory, OFlags::DIRECTORY)?;
    retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
    Ok(lock)
}

/// Whether a live listener may have this name.
fn is_held(path: &Path) -> bool {
    match open(&lock_path(path), OFlags::empty()) {
        Ok(lock) => flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err(),
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path.with_extension(""));
    let _ = fs::remove_file(lock_path(path));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::{Listener, Socket};

    #[test]
    fn the_files_of_a_killed_listener_mislead_nobody_and_are_removed_by_the_next() {
        let name = getrandom::u64().unwrap();
        let directory = directory().unwrap();
        let path = socket_path(&directory, name);
        let lock = lock_directory(&directory).unwrap();
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        fs::write(lock_path(&path), "").unwrap();
        drop(lock);
        assert_ne!(
            Socket::connect_local(name).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );

        let next = socket_path(&directory, !name);
        let listener = Listener::local(!name).unwrap();
        assert!(next.exists() && !path.exists() && !lock_path(&path).exists());
        drop(listener);
        assert!(!next.exists() && !lock_path(&next).exists());
    }
}
