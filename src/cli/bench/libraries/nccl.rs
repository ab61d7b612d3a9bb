//! A library with NCCL's C interface, to be timed.

use std::ffi::c_int;
use std::ptr::null_mut;

use ringfold::Collective::*;
use ringfold::Operator;
use ringfold::raw::ElementType;

use super::interface::{Library, Offer};
pub use super::nccl_api::{Api, Id};
use super::nccl_api::{Comm, Pointer};
use crate::cli::bench::calls::buffers::{Addresses, Arguments, RankBuffers};
use crate::cli::bench::calls::case::Case;
use crate::cli::failure::{Failure, Result};

pub struct Nccl {
    api: &'static Api,
    ranks: Vec<Rank>,
}

#[derive(Clone, Copy)]
struct Rank {
    comm: Comm,
    stream: Pointer,
}

impl Nccl {
    pub fn join(api: &'static Api, id: Id, ranks: &[RankBuffers], size: usize) -> Result<Self> {
        let mut handles = vec![null_mut(); ranks.len()];
        api.group(ranks.len() > 1, || {
            for (buffers, handle) in ranks.iter().zip(&mut handles) {
                buffers.gpu().map_or(Ok(()), |gpu| gpu.bind())?;
                // SAFETY: the variable for the handle outlives the group.
                unsafe { api.init(handle, size as c_int, id, buffers.rank as c_int) }?;
            }
            Ok(())
        })?;
        Ok(Self::of_handles(api, handles, ranks))
    }

    /// `handles` are open communicators of `api`, one for each of `ranks`.
    pub(super) fn of_handles(
        api: &'static Api,
        handles: impl IntoIterator<Item = Comm>,
        ranks: &[RankBuffers],
    ) -> Self {
        let rank = |(comm, buffers): (Comm, &RankBuffers)| Rank {
            comm,
            stream: buffers.gpu().map_or(0, |gpu| gpu.raw_stream()) as Pointer,
        };
        let ranks = handles.into_iter().zip(ranks).map(rank).collect();
        Self { api, ranks }
    }

    pub fn has_call(&self, case: &Case, in_place: bool) -> bool {
        let has_function = match case.pattern.collective {
            AllReduce | ReduceScatter | AllGather | Reduce | Broadcast | SendReceive => true,
            AllToAll => self.api.all_to_all.is_some() && !in_place,
            Gather => self.api.gather.is_some(),
            Scatter => self.api.scatter.is_some(),
            _ => false,
        };
        has_function && !case.pattern.uneven && codes(case).is_some()
    }

    /// # Safety
    ///
    /// As for [`Library::launch`], with the addresses of one of this rank's calls.
    #[inline]
    unsafe fn call(&self, case: &Case, on: Rank, rank: usize, addresses: Addresses) -> Result<()> {
        let refusal = || Failure::new(format!("NCCL has no {case}"));
        let (kind, op) = codes(case).ok_or_else(refusal)?;
        let Rank { comm, stream } = on;
        let api = self.api;
        let from = addresses.input as Pointer;
        let to = addresses.output as Pointer;
        let count = case.count;
        let root = case.root.unwrap_or(0) as c_int;
        // SAFETY: the communicator is open, and the caller keeps the buffers and the stream.
        unsafe {
            match case.pattern.collective {
                AllReduce => api.all_reduce(from, to, count, kind, op, comm, stream),
                ReduceScatter => api.reduce_scatter(from, to, count, kind, op, comm, stream),
                Reduce => api.reduce(from, to, count, kind, op, root, comm, stream),
                Broadcast => api.broadcast(from, to, count, kind, root, comm, stream),
                Gather => api.gather(from, to, count, kind, root, comm, stream),
                Scatter => api.scatter(from, to, count, kind, root, comm, stream),
                AllGather => api.all_gather(from, to, count, kind, comm, stream),
                AllToAll => api.all_to_all(from, to, count, kind, comm, stream),
                SendReceive => {
                    api.send(from, count, kind, case.next(rank) as c_int, comm, stream)?;
                    api.receive(to, count, kind, case.previous(rank) as c_int, comm, stream)
                }
                _ => Err(refusal()),
            }
        }
    }
}

impl Library for Nccl {
    fn prepare(&mut self, case: &Case, _: &[Arguments], in_place: bool) -> Result<Offer> {
        Ok(match self.has_call(case, in_place) {
            true => Offer::Opaque,
            false => Offer::None,
        })
    }

    fn rounds_means_once(&self) -> bool {
        false
    }

    #[inline(never)] // Both libraries of a comparison then run this very code.
    unsafe fn launch(&mut self, case: &Case, arguments: &[Arguments]) -> Result<()> {
        let calls = arguments.len() * arguments[0].calls.len();
        self.api
            .group(calls > 1 || case.pattern.collective == SendReceive, || {
                for (arguments, &on) in arguments.iter().zip(&self.ranks) {
                    for &addresses in &arguments.calls {
                        // SAFETY: the caller's promise.
                        unsafe { self.call(case, on, arguments.role.rank, addresses) }?;
                    }
                }
                Ok(())
            })
    }

    fn finish(&mut self, ranks: &[RankBuffers]) -> Result<()> {
        let mut gpus = ranks.iter().filter_map(RankBuffers::gpu);
        gpus.try_for_each(|gpu| gpu.wait())
    }

    fn close(self: Box<Self>) -> Result<()> {
        // As a group, because a library may wait in `ncclCommDestroy` for the other ranks of this thread.
        self.api.group(self.ranks.len() > 1, || {
            // SAFETY: each communicator is idle, and is not used again.
            let destroy = |rank: &Rank| unsafe { self.api.destroy(rank.comm) };
            self.ranks.iter().try_for_each(destroy)
        })
    }
}

/// The `ncclDataType_t` and `ncclRedOp_t`, if NCCL has both.
#[inline]
fn codes(case: &Case) -> Option<(c_int, c_int)> {
    use {ElementType::*, Operator::*};
    let kinds = [
        I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2,
    ];
    let kind = kinds.iter().position(|&kind| kind == case.format.kind())?;
    let operator = [Sum, Product, Max, Min, Mean]
        .iter()
        .position(|&op| op == case.operator.unwrap_or(Sum))?;
    Some((kind as c_int, operator as c_int))
}
