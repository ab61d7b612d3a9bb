//! Device memory shared between processes.
//!
//! An allocation is an anonymous file, which an importer opens through `/proc`. The importer holds a
//! shared lock on it, so the exporter can tell whether anyone alive still has it open.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use super::{Out, put};
use crate::memory::{Kind, Region};
use crate::status::{Status, require};

const MAGIC: u64 = u64::from_le_bytes(*b"stand-in");
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`: 64 bytes with no alignment.
#[repr(C, packed)]
#[derive(Clone, Copy)]
struct MemoryHandle {
    magic: u64,
    process: u64,
    descriptor: u64,
    inode: u64,
    device: u64,
    unused: [u64; 3],
}

/// One address for each open of a handle that has not been closed.
static OPENS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

pub fn is_imported(region: &Region) -> bool {
    matches!(&region.kind, Kind::Plain(file) if file.try_lock().is_err())
}

fn inode(file: &File) -> u64 {
    file.metadata().map_or(0, |metadata| metadata.ino())
}

entry_points! {
    fn cuIpcGetMemHandle(driver, handle: Out<MemoryHandle>, address: u64) {
        if driver.settings.no_ipc {
            return Err(Status::NotSupported);
        }
        let region = driver.base(address, |_| true)?;
        let Kind::Plain(file) = &region.kind else {
            return Err(Status::InvalidValue.because("only memory from cuMemAlloc can be exported"));
        };
        put(handle, MemoryHandle {
            magic: MAGIC,
            process: std::process::id().into(),
            descriptor: file.as_raw_fd() as u64,
            inode: inode(file),
            device: region.owner as u64,
            unused: [0; 3],
        })
    }

    fn cuIpcOpenMemHandle_v2(driver, address: Out<u64>, handle: MemoryHandle, flags: u32) {
        if driver.settings.no_ipc {
            return Err(Status::NotSupported);
        }
        let device = driver.begin_allocation()?;
        let MemoryHandle { magic, process, descriptor, inode: exported, .. } = handle;
        let home = handle.device as usize;
        require!(magic == MAGIC, InvalidValue, "this is not an IPC handle");
        require!(flags == LAZY_ENABLE_PEER_ACCESS, InvalidValue, "the lazy-peer flag is required");
        require!(
            process != u64::from(std::process::id()),
            InvalidContext,
            "the exporter opened its own handle"
        );
        let reachable = home == device || driver.settings.can_access_peer(device, home);
        require!(reachable, PeerAccessUnsupported, "device {device} cannot open memory of device {home}");

        let file = File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"));
        let file = file.ok().filter(|file| inode(file) == exported && file.try_lock_shared().is_ok());
        let Some(file) = file else {
            return Err(Status::InvalidHandle.because(format!("process {process} no longer has this memory")));
        };
        let earlier = driver.memory.regions().find(|region| {
            region.owner == device
                && matches!(&region.kind, Kind::Imported { file, .. } if inode(file) == exported)
        });
        let base = match earlier {
            Some(region) => region.address,
            None => {
                let len = file.metadata().map_err(|_| Status::InvalidHandle)?.len() as usize;
                driver.memory.map(Kind::Imported { home, file }, device, len)?
            }
        };
        OPENS.lock().unwrap().push(base);
        put(address, base)
    }

    fn cuIpcCloseMemHandle(driver, address: u64) {
        let region = driver.base(address, |kind| matches!(kind, Kind::Imported { .. }))?;
        let mut opens = OPENS.lock().unwrap();
        let index = opens.iter().position(|&open| open == address).ok_or(Status::InvalidValue)?;
        opens.swap_remove(index);
        let still_open = opens.contains(&address);
        drop(opens);
        if still_open { Ok(()) } else { driver.free(&region) }
    }
}
