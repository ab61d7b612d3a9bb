//! Ending communicators.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use ringfold::Communicator;

use crate::nccl::group;
use crate::nccl::handle::{self, Comm, Handle};
use crate::nccl::status::{Failure, Outcome, Progress};

/// Runs `work` at the end of the open group, if there is one. For a non-blocking communicator another thread
/// runs it. A failure then ends the communicator, which is where the program looks for it.
fn wait_for(
    handle: &'static Handle,
    work: fn(&mut Communicator) -> ringfold::Result<()>,
) -> Outcome<Progress> {
    group::finish(move |_| {
        let turn = handle.in_turn();
        if handle.attributes.blocking {
            turn.run(work).map_err(|error| handle.report(error))?;
            return Ok(Progress::Done);
        }
        handle::spawn(move || turn.run(work))?;
        Ok(Progress::Pending)
    })
}

api!(
    fn ncclCommFinalize(comm: Comm) {
        if comm.is_none() {
            return Ok(Progress::Done);
        }
        let (handle, _) = Handle::usable(comm)?;
        if handle.revoked.load(Acquire) {
            return Err(Failure::argument(
                "a revoked communicator cannot be finalized",
            ));
        }
        if handle.finalized.swap(true, AcqRel) {
            return Err(Failure::argument(
                "the communicator has been finalized already",
            ));
        }
        wait_for(handle, handle::finish)
    }

    fn ncclCommRevoke(comm: Comm, flags: c_int) {
        if comm.is_none() {
            return Ok(Progress::Done);
        }
        let (handle, _) = Handle::usable(comm)?;
        if flags != 0 {
            return Err(Failure::argument(format_args!(
                "revokeFlags is {flags}, not 0"
            )));
        }
        if handle.finalized.load(Acquire) || handle.revoked.swap(true, AcqRel) {
            return Err(Failure::argument(
                "the communicator has been finalized or revoked already",
            ));
        }
        handle.interrupt();
        wait_for(handle, |communicator| {
            // This returns the abort, once the interrupted work has ended.
            _ = communicator.synchronize();
            Ok(())
        })
    }

    fn ncclCommDestroy(comm: Comm) {
        if comm.is_none() {
            return Ok(Progress::Done);
        }
        let handle = Handle::open(comm)?;
        group::finish(|_| handle.destroy().map(Progress::from))
    }

    /// It waits for no other rank, so a group need not put it off.
    fn ncclCommAbort(comm: Comm) {
        comm.map_or(Ok(()), Handle::abort)
    }
);
