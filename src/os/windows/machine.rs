//! Facts about this machine and this process.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::LazyLock;

use windows_sys::Wdk::System::Threading::{NtQueryInformationProcess, ProcessBasicInformation};
use windows_sys::Win32::Foundation::{
    ERROR_COMMITMENT_LIMIT, ERROR_NO_SYSTEM_RESOURCES, ERROR_NOT_ENOUGH_MEMORY,
};
use windows_sys::Win32::Networking::WinSock::{WSAEMFILE, WSAENOBUFS};
use windows_sys::Win32::System::SystemInformation::{
    ComputerNamePhysicalDnsHostname, GetComputerNameExW,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, PROCESS_BASIC_INFORMATION};

/// A random number that names this process.
pub(crate) fn process_tag() -> u64 {
    static TAG: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
    *TAG
}

/// Whether `tag`, which [`process_tag`] once gave, still names this process. Nothing forks here.
#[inline]
pub(crate) fn is_this_process(_tag: u64) -> bool {
    true
}

/// The host's name, for messages. Equal names do not mean that ranks can share memory.
pub(crate) fn host_name() -> String {
    let mut name = [0; 256];
    let mut length = name.len() as u32;
    // SAFETY: the call writes at most `length` characters, which `name` has.
    let found = unsafe {
        GetComputerNameExW(
            ComputerNamePhysicalDnsHostname,
            name.as_mut_ptr(),
            &mut length,
        )
    };
    if found == 0 {
        "unnamed".to_owned()
    } else {
        String::from_utf16_lossy(&name[..length as usize])
    }
}

/// Equal for processes that compete for the same CPUs.
pub(crate) fn machine_id() -> String {
    host_name()
}

/// All the CPUs. Affinity masks are not read.
pub(crate) fn allowed_cpus() -> Vec<u16> {
    crate::os::common::all_cpus()
}

/// Windows has no limit on the size of a process's files.
pub(crate) fn file_size_limit() -> u64 {
    u64::MAX
}

/// Unknown: Windows does not show the environment with which a process started.
pub(crate) fn was_set_at_launch(_name: &str, _marker: &str) -> Option<bool> {
    None
}

/// The process that started this job: our parent.
pub(crate) fn launcher_pid(_channel: Option<i32>) -> u32 {
    let mut facts = PROCESS_BASIC_INFORMATION::default();
    let place = (&raw mut facts).cast();
    let bytes = size_of_val(&facts) as u32;
    // SAFETY: the call writes at most `bytes`, which `facts` has, and the length returned is optional.
    unsafe {
        NtQueryInformationProcess(
            GetCurrentProcess(),
            ProcessBasicInformation,
            place,
            bytes,
            std::ptr::null_mut(),
        )
    };
    facts.InheritedFromUniqueProcessId as u32
}

/// Windows has no such limit to raise.
pub(crate) fn raise_descriptor_limit(_wanted: u64) {}

/// Whether the error says that sockets or memory ran out.
pub(crate) fn is_exhausted(error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(|code| {
        matches!(code, WSAEMFILE | WSAENOBUFS)
            || matches!(
                code as u32,
                ERROR_NOT_ENOUGH_MEMORY | ERROR_NO_SYSTEM_RESOURCES | ERROR_COMMITMENT_LIMIT
            )
    })
}

/// Unknown. Threads are not bound to CPUs here, so the answer would soon be wrong.
pub(crate) fn current_core() -> Option<u32> {
    None
}

/// Would move this thread to another CPU. On Windows that is left to the scheduler.
pub(crate) fn leave_core() -> bool {
    false
}
