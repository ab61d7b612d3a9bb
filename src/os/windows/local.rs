//! What makes a TCP connection over loopback a local socket: a name, a known user, and a way to pass segments.
//!
//! All three come from tiny named sections that only their user can open, and that end with
//! their processes. A listener publishes its port in a section under its name. A dialler publishes a *mailbox*
//! under that name and its own port, and a connection without one is refused. The handle of a segment is
//! duplicated into the peer's process, and the mailbox tells the peer its number there.

use std::io::{self, ErrorKind};
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use windows_sys::Win32::Foundation::{
    DUPLICATE_CLOSE_SOURCE, DUPLICATE_SAME_ACCESS, DuplicateHandle, HANDLE,
};
use windows_sys::Win32::System::Memory::{FILE_MAP_ALL_ACCESS, OpenFileMappingW};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcess, PROCESS_DUP_HANDLE};

use super::api::{check, own, wide};
use super::segment::{Segment, SegmentHandle, create_section};
use super::user;

const EMPTY: u64 = 0;
/// In a slot whose owner will take nothing more.
const CLOSED: u64 = u64::MAX;

#[repr(C)]
struct Contents {
    /// The publisher's process id above its port, or `EMPTY`.
    publisher: AtomicU64,
    /// In a mailbox, the segment handle that waits for the dialler and the one that waits for the listener's end.
    handles: [AtomicU64; 2],
}

#[derive(Debug)]
struct NamedSection {
    view: Segment,
    /// The name lasts as long as a handle does.
    _section: OwnedHandle,
}

impl NamedSection {
    fn publish(name: &str, port: u16) -> io::Result<Self> {
        let named = Self::of(create_section(Some(name), size_of::<Contents>() as u64)?)?;
        let publisher = u64::from(std::process::id()) << 16 | u64::from(port);
        named
            .contents()
            .publisher
            .compare_exchange(EMPTY, publisher, SeqCst, SeqCst)
            .or(Err(ErrorKind::AddrInUse))?;
        Ok(named)
    }

    /// The section, its publisher's process, and the port.
    fn read(name: &str) -> io::Result<(Self, OwnedHandle, u16)> {
        // SAFETY: the name ends in a zero, and the handle is fresh.
        let named = Self::of(unsafe {
            own(OpenFileMappingW(
                FILE_MAP_ALL_ACCESS,
                0,
                wide(name).as_ptr(),
            ))
        }?)?;
        match named.contents().publisher.load(SeqCst) {
            EMPTY => Err(ErrorKind::ConnectionRefused.into()),
            publisher => {
                // SAFETY: the call takes no pointer, and the handle is fresh.
                let process =
                    unsafe { own(OpenProcess(PROCESS_DUP_HANDLE, 0, (publisher >> 16) as u32)) }?;
                Ok((named, process, publisher as u16))
            }
        }
    }

    fn of(section: OwnedHandle) -> io::Result<Self> {
        user::require_ours(&section)?;
        Ok(Self {
            view: Segment::map(&section, size_of::<Contents>())?,
            _section: section,
        })
    }

    fn contents(&self) -> &Contents {
        // SAFETY: `self` keeps that many bytes mapped, at the start of a page, and any bytes are valid atomics.
        unsafe { &*self.view.as_ptr().cast() }
    }
}

fn listener_section(name: u64) -> String {
    format!(r"Local\ringfold-{name:016x}")
}

fn mailbox_section(name: u64, port: u16) -> String {
    format!("{}-{port}", listener_section(name))
}

/// A listener's name, which is taken for as long as this lives.
#[derive(Debug)]
pub(super) struct Name {
    name: u64,
    named: NamedSection,
}

impl Name {
    pub(super) fn claim(name: u64, port: u16) -> io::Result<Self> {
        Ok(Self {
            name,
            named: NamedSection::publish(&listener_section(name), port)?,
        })
    }

    /// The mailbox of whoever has connected from `port`.
    pub(super) fn mailbox_of(&self, port: u16) -> io::Result<Mailbox> {
        let (named, peer, _) = NamedSection::read(&mailbox_section(self.name, port))?;
        Ok(Mailbox {
            named,
            peer,
            side: 1,
        })
    }
}

impl Drop for Name {
    /// A dialler may keep the section open for a moment more, and must not keep the name taken.
    fn drop(&mut self) {
        self.named.contents().publisher.store(EMPTY, SeqCst);
    }
}

/// How one end passes segment handles to the other.
#[derive(Debug)]
pub(super) struct Mailbox {
    named: NamedSection,
    peer: OwnedHandle,
    /// Which of the two slots is ours.
    side: usize,
}

impl Mailbox {
    /// A mailbox for a connection from `port` to the listener `name`, and that listener's port.
    pub(super) fn open(name: u64, port: u16) -> io::Result<(Self, u16)> {
        let (_, peer, listener_port) = NamedSection::read(&listener_section(name))?;
        // The far end of an earlier connection from this port may still hold its mailbox.
        let named =
            NamedSection::publish(&mailbox_section(name, port), port).map_err(
                |error| match error.kind() {
                    ErrorKind::AddrInUse => ErrorKind::WouldBlock.into(),
                    _ => error,
                },
            )?;
        Ok((
            Self {
                named,
                peer,
                side: 0,
            },
            listener_port,
        ))
    }

    /// Fails if the peer has closed its end, or has yet to take the last segment handle.
    pub(super) fn send(&self, segment_handle: SegmentHandle) -> io::Result<()> {
        let peer = self.peer.as_raw_handle();
        let ours = segment_handle.0.as_raw_handle();
        let mut theirs = null_mut();
        // SAFETY: both handles are open, and the result goes to a live pointer.
        check(unsafe {
            DuplicateHandle(
                GetCurrentProcess(),
                ours,
                peer,
                &mut theirs,
                0,
                0,
                DUPLICATE_SAME_ACCESS,
            )
        })?;
        let slot = &self.named.contents().handles[1 - self.side];
        if slot
            .compare_exchange(EMPTY, theirs as u64, SeqCst, SeqCst)
            .is_err()
        {
            // SAFETY: this closes the duplicate, which the peer was never told of.
            unsafe {
                DuplicateHandle(
                    peer,
                    theirs,
                    null_mut(),
                    null_mut(),
                    0,
                    0,
                    DUPLICATE_CLOSE_SOURCE,
                )
            };
            return Err(ErrorKind::BrokenPipe.into());
        }
        Ok(())
    }

    pub(super) fn receive(&self) -> Option<SegmentHandle> {
        self.exchange(EMPTY)
    }

    fn exchange(&self, word: u64) -> Option<SegmentHandle> {
        let found = self.named.contents().handles[self.side].swap(word, SeqCst);
        // SAFETY: only this user can write to the slot, and `send` puts there only a handle that it made
        // in this process for us. The swap takes it out once.
        (found != EMPTY).then(|| unsafe { own(found as HANDLE) }.ok().map(SegmentHandle))?
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.exchange(CLOSED);
    }
}
