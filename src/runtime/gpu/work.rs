//! A call's streams, and its device jobs on their way to the executor.

use smallvec::SmallVec;

use crate::cuda::{self, Batch, Stream, UseGuard};
use crate::plan::job::Job;
use crate::runtime::operation::Operation;
use crate::types::error::{Error, Result};

/// The streams that a call uses, of which the first does the work, and its claims on cudarc's buffers.
#[derive(Default)]
pub(crate) struct DeviceScope {
    pub(super) streams: SmallVec<[Stream; 2]>,
    pub(super) holds: SmallVec<[UseGuard; 2]>,
}

impl DeviceScope {
    pub(super) fn add(&mut self, stream: Stream) {
        if self
            .streams
            .iter()
            .all(|known| known.as_raw() != stream.as_raw())
        {
            self.streams.push(stream);
        }
    }

    /// Makes `operation` a part of the call.
    pub fn include<'a>(&self, operation: Operation<'a>) -> Operation<'a> {
        Operation {
            stream: self.streams.first().cloned(),
            ..operation
        }
    }
}

/// One communicator's device jobs in a group, of which there may be none.
pub(crate) struct DeviceWork<'g> {
    pub(super) batch: Option<Batch<'g>>,
    pub(super) _scope: DeviceScope,
}

impl DeviceWork<'_> {
    /// Whether the jobs are being recorded in a graph.
    pub fn is_captured(&self) -> bool {
        self.batch.as_ref().is_some_and(Batch::is_captured)
    }

    /// Adds one of the device jobs that it was prepared for.
    ///
    /// # Safety
    /// The planner made the job, from buffers that stay valid until the stream has passed it.
    pub unsafe fn push(&mut self, job: Job) -> Result<()> {
        // SAFETY: the caller's promise; the planner checks lengths and overlap, and gives only proved plans.
        self.batch
            .as_mut()
            .map_or(Ok(()), |batch| unsafe { batch.push(job) })
    }

    /// Enqueues the work. During a long wait for a peer it calls `while_waiting` periodically.
    pub fn submit(all: &mut [&mut Self], mut while_waiting: impl FnMut()) -> Result<()> {
        Self::enqueue(all, |is_long| {
            is_long.then(&mut while_waiting);
            Ok(())
        })
    }

    fn enqueue(all: &mut [&mut Self], while_waiting: impl FnMut(bool) -> Result<()>) -> Result<()> {
        let batches = all.iter_mut().filter_map(|work| work.batch.as_mut());
        cuda::submit(&mut SmallVec::<[_; 1]>::from_iter(batches), while_waiting)
    }

    /// Enqueues the work, and runs `host`, the groups' other jobs. Should a peer hold the enqueuing up,
    /// `host` moves to a thread of its own, since that peer may be waiting for it.
    pub fn submit_beside(
        all: &mut [&mut Self],
        host: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        if all.iter().all(|work| work.batch.is_none()) {
            return host();
        }
        let mut host = Some(host);
        let outcome = std::thread::scope(|scope| {
            let mut thread = None;
            let enqueued = Self::enqueue(all, |_| {
                if let Some(host) = host.take() {
                    let spawned = std::thread::Builder::new().spawn_scoped(scope, host);
                    thread = Some(spawned.map_err(Error::system("start a thread"))?);
                }
                Ok(())
            });
            let ran = thread.map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            enqueued.and(ran.unwrap_or(Ok(())))
        });
        outcome.and(host.map_or(Ok(()), |host| host()))
    }
}
