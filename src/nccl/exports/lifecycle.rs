//! Ending communicators.

use std::sync::atomic::Ordering::AcqRel;

use ringfold::Communicator;

use crate::nccl::group;
use crate::nccl::handle::{self, Comm, Handle};
use crate::nccl::status::{Failure, Progress};

api!(
    fn ncclCommFinalize(comm: Comm) {
        if comm.is_none() {
            return Ok(Progress::Done);
        }
        let (handle, _) = Handle::usable(comm)?;
        if handle.finalized.swap(true, AcqRel) {
            return Err(Failure::argument(
                "the communicator has been finalized already",
            ));
        }
        group::finish(move |_| {
            let turn = handle.in_turn();
            if handle.attributes.blocking {
                return Ok(turn.run(Communicator::synchronize)?.into());
            }
            // A failure ends the communicator, which is where the caller will look for it.
            handle::spawn(|| turn.run(Communicator::synchronize)).map(|_| Progress::Pending)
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
