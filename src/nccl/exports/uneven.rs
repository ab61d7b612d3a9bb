//! The exported collectives with a count for each rank.

use std::ffi::c_int;

use ringfold::Operation;

use crate::nccl::abi::{self, RawStream};
use crate::nccl::call::{Call, Pointer, Regions, submit};
use crate::nccl::gpu;
use crate::nccl::group;
use crate::nccl::handle::Comm;
use crate::nccl::status::Outcome;

/// A copy of the caller's list of counts, in the operation's elements. If a group is open when it is dropped,
/// the group keeps the list alive, because a queued operation borrows it.
struct Counts(Vec<usize>);

impl Counts {
    fn read(call: &Call, name: &str, counts: *const usize) -> Outcome<Self> {
        // SAFETY: the header asks for a count for each rank. They are copied at once.
        let counts = unsafe { abi::array(name, counts, call.membership.size) }?;
        let elements = counts.iter().map(|&count| call.elements(count));
        Ok(Self(elements.collect::<Outcome<_>>()?))
    }

    /// Away from the root the caller need not pass counts, and the list is empty.
    fn read_at_root(call: &Call, root: usize, counts: *const usize) -> Outcome<Self> {
        if root == call.membership.rank {
            Self::read(call, "counts", counts)
        } else {
            Ok(Self(Vec::new()))
        }
    }

    fn total(&self) -> usize {
        self.0.iter().copied().fold(0, usize::saturating_add)
    }

    /// # Safety
    ///
    /// The list is used only by an operation that runs, or joins the open group, before `self` is dropped.
    unsafe fn for_operation(&self) -> &'static [usize] {
        // SAFETY: the vector's memory is freed only after that operation has run: see `drop`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl Drop for Counts {
    fn drop(&mut self) {
        group::keep_until_end(std::mem::take(&mut self.0));
    }
}

/// A buffer and its length in elements, if this rank uses it.
type Buffer = Option<(Pointer, usize)>;

fn regions(call: &Call, send: Buffer, receive: Buffer) -> Outcome<Regions> {
    let check = |name, buffer: Buffer| {
        let region = buffer.map(|(pointer, len)| call.region(name, pointer, len));
        region.transpose()
    };
    let regions = Regions {
        input: check("sendbuff", send)?,
        output: check("recvbuff", receive)?,
    };
    Ok(regions.with_empty_beside_other())
}

/// [`regions`] for a call in which one rank's buffers can all be empty while its peers move data. That rank must
/// use the same memory as they do, and only its pointers can tell which.
fn regions_of_own_parts(call: &Call, send: Buffer, receive: Buffer) -> Outcome<Regions> {
    let regions = regions(call, send, receive)?;
    let buffers = || send.into_iter().chain(receive);
    let is_on_host = call.membership.all_have_gpus
        && buffers().all(|(_, len)| len == 0)
        && buffers().any(|(pointer, _)| gpu::is_empty_buffer_pageable(pointer as usize));
    Ok(if is_on_host {
        regions.on_host()
    } else {
        regions
    })
}

api!(
    fn ringfoldAllGatherv(
        send: Pointer,
        receive: Pointer,
        counts: *const usize,
        datatype: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let counts = Counts::read(call, "counts", counts)?;
            let own = counts.0[call.membership.rank];
            let regions = regions(call, Some((send, own)), Some((receive, counts.total())))?;
            // SAFETY: the operation runs or is queued in the next statement.
            let list = unsafe { counts.for_operation() };
            call.run(|| Operation::all_gather_uneven(regions.buffers(), list))
        })
    }

    fn ringfoldReduceScatterv(
        send: Pointer,
        receive: Pointer,
        counts: *const usize,
        datatype: c_int,
        op: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let op = call.operator(op)?;
            let counts = Counts::read(call, "counts", counts)?;
            let own = counts.0[call.membership.rank];
            let regions = regions(call, Some((send, counts.total())), Some((receive, own)))?;
            // SAFETY: the operation runs or is queued in the next statement.
            let list = unsafe { counts.for_operation() };
            call.run(|| Operation::reduce_scatter_uneven(regions.buffers(), list, op.reduction()))
        })
    }

    fn ringfoldGatherv(
        send: Pointer,
        count: usize,
        receive: Pointer,
        counts: *const usize,
        datatype: c_int,
        root: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let root = call.root(root)?;
            let counts = Counts::read_at_root(call, root, counts)?;
            let whole = (root == call.membership.rank).then(|| (receive, counts.total()));
            let regions = regions_of_own_parts(call, Some((send, count)), whole)?;
            // SAFETY: the operation runs or is queued in the next statement.
            let list = unsafe { counts.for_operation() };
            call.run(|| Operation::gather_uneven(regions.buffers(), list, root))
        })
    }

    fn ringfoldScatterv(
        send: Pointer,
        counts: *const usize,
        receive: Pointer,
        count: usize,
        datatype: c_int,
        root: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let root = call.root(root)?;
            let counts = Counts::read_at_root(call, root, counts)?;
            let whole = (root == call.membership.rank).then(|| (send, counts.total()));
            let regions = regions_of_own_parts(call, whole, Some((receive, count)))?;
            // SAFETY: the operation runs or is queued in the next statement.
            let list = unsafe { counts.for_operation() };
            call.run(|| Operation::scatter_uneven(regions.buffers(), list, root))
        })
    }

    fn ringfoldAlltoAllv(
        send: Pointer,
        send_counts: *const usize,
        receive: Pointer,
        receive_counts: *const usize,
        datatype: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let sent = Counts::read(call, "sendCounts", send_counts)?;
            let received = Counts::read(call, "recvCounts", receive_counts)?;
            let input = Some((send, sent.total()));
            let regions = regions_of_own_parts(call, input, Some((receive, received.total())))?;
            // SAFETY: the operation runs or is queued in the next statement.
            let (sent, received) = unsafe { (sent.for_operation(), received.for_operation()) };
            call.run(|| Operation::all_to_all_uneven(regions.buffers(), sent, received))
        })
    }
);
