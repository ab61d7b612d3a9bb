//! Questions about the library and a communicator, and the hints that need no action.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::nccl::abi::{self, Out, Versioned, put};
use crate::nccl::handle::{Comm, Handle};
use crate::nccl::settings::variables;
use crate::nccl::status::{self, Code, Failure};

/// `ncclTeam_t`.
#[derive(Default)]
#[repr(C)]
pub struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

/// What each `ncclResult_t` means.
const MEANINGS: [&CStr; 9] = [
    c"no error",
    c"unhandled cuda error (ncclGetLastError has the cause)",
    c"unhandled system error (ncclGetLastError has the cause)",
    c"internal error (a bug in Ringfold; ncclGetLastError has the details)",
    c"invalid argument (ncclGetLastError has the cause)",
    c"invalid usage (ncclGetLastError has the cause)",
    c"a rank was lost, aborted or timed out (ncclGetLastError names it)",
    c"operation in progress",
    c"timeout",
];

fn device(handle: &Handle) -> c_int {
    handle
        .attributes
        .device
        .map_or(-1, |device| device as c_int)
}

api!(
    fn ncclGetVersion(out: Out<c_int>) {
        put("version", out, variables::version()?)
    }

    fn ncclCommCount(comm: Comm, out: Out<c_int>) {
        put("count", out, Handle::usable(comm)?.1.size as c_int)
    }

    fn ncclCommUserRank(comm: Comm, out: Out<c_int>) {
        put("rank", out, Handle::usable(comm)?.1.rank as c_int)
    }

    fn ncclCommCuDevice(comm: Comm, out: Out<c_int>) {
        put("device", out, device(Handle::usable(comm)?.0))
    }

    fn ncclCommGetAsyncError(comm: Comm, out: Out<Code>) {
        let handle = Handle::open(comm)?;
        put(
            "asyncError",
            out,
            status::answer("ncclCommGetAsyncError", || handle.poll()),
        )
    }

    /// Fills in rank, size and device. Every capability is false.
    fn ncclCommQueryProperties(comm: Comm, properties: *mut Versioned) {
        let (handle, membership) = Handle::usable(comm)?;
        abi::given("props", (!properties.is_null()).then_some(()))?;
        // SAFETY: NCCL's contract: it points to an `ncclCommProperties_t`.
        let size = unsafe { Versioned::size(properties, "NCCL_COMM_PROPERTIES_INITIALIZER") }?;
        let known = [
            membership.rank as c_int,
            membership.size as c_int,
            device(handle),
            -1,
        ];
        let rest = size - size_of::<Versioned>();
        if rest < size_of_val(&known) {
            return Err(Failure::argument(format_args!(
                "no ncclCommProperties_t has only {size} bytes"
            )));
        }
        // SAFETY: the struct has `rest` bytes after its header, and they start with these four integers.
        unsafe {
            properties.add(1).cast::<u8>().write_bytes(0, rest);
            properties.add(1).cast::<[c_int; 4]>().write(known);
        }
        Ok(())
    }

    /// Data passes through the library's own slots, so there is nothing to register.
    fn ncclCommRegister(comm: Comm, _buffer: *mut c_void, _size: usize, out: Out<*mut c_void>) {
        Handle::usable(comm).and_then(|_| put("handle", out, null_mut()))
    }

    fn ncclCommDeregister(comm: Comm, _registration: *mut c_void) {
        Handle::open(comm).map(drop)
    }

    /// A null window is how NCCL, too, says that it has none to offer.
    fn ncclCommWindowRegister(
        comm: Comm,
        _buffer: *mut c_void,
        _size: usize,
        out: Out<*mut c_void>,
        _flags: c_int,
    ) {
        Handle::usable(comm).and_then(|_| put("win", out, null_mut()))
    }

    fn ncclCommWindowDeregister(comm: Comm, _window: *mut c_void) {
        Handle::open(comm).map(drop)
    }
);

c_function!(
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        let meaning = MEANINGS.get(code as usize);
        meaning.unwrap_or(&c"unknown result code").as_ptr()
    }
);

c_function!(
    fn ncclGetLastError(_comm: *const c_void) -> *const c_char {
        status::last_error()
    }
);

c_function!(
    fn ncclTeamWorld(comm: Comm) -> Team {
        let mut team = Team::default();
        status::answer("ncclTeamWorld", || {
            let (_, membership) = Handle::usable(comm)?;
            team = Team {
                size: membership.size as c_int,
                rank: membership.rank as c_int,
                stride: 1,
            };
            Ok(())
        });
        team
    }
);

c_function!(
    fn ncclTeamRankToWorld(comm: Comm, team: Team, rank: c_int) -> c_int {
        let mut in_world = -1;
        status::answer("ncclTeamRankToWorld", || {
            let own = Handle::usable(comm)?.1.rank as c_int;
            in_world = own.wrapping_add(rank.wrapping_sub(team.rank).wrapping_mul(team.stride));
            Ok(())
        });
        in_world
    }
);
