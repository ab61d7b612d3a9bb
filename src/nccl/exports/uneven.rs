//! The exported collectives with a count for each rank.

use std::ffi::c_int;

use ringfold::Operation;

use crate::nccl::abi::{self, RawStream};
use crate::nccl::call::{Call, Pointer, Regions, submit};
use crate::nccl::gpu;
use crate::nccl::group;
use crate::nccl::handle::Comm;
use crate::nccl::status::Outcome;

/// A copy of the caller's list of counts, in the operation's elements.
fn read_counts(call: &Call, name: &str, counts: *const usize) -> Outcome<Vec<usize>> {
    // SAFETY: the header asks for a count for each rank. They are copied at once.
    let counts = unsafe { abi::array(name, counts, call.membership.size) }?;
    counts.iter().map(|&count| call.elements(count)).collect()
}

/// The counts of a rooted call. Away from the root the caller need not pass any, and the list is empty.
fn read_counts_at_root(call: &Call, root: usize, counts: *const usize) -> Outcome<Vec<usize>> {
    match root == call.membership.rank {
        true => read_counts(call, "counts", counts),
        false => Ok(Vec::new()),
    }
}

fn total(counts: &[usize]) -> usize {
    counts.iter().copied().fold(0, usize::saturating_add)
}

/// Runs an operation that borrows `counts`. If it is only added to the open group, the group keeps them alive.
fn run(call: &Call, counts: Vec<usize>, make: impl FnOnce(&[usize]) -> Operation<'_>) -> Outcome {
    // SAFETY: `make` can put the slice nowhere but in the operation. That has run before the vector is freed:
    // either in the next statement, or when the group ends. Moving a vector does not move its elements.
    let borrowed = unsafe { std::slice::from_raw_parts(counts.as_ptr(), counts.len()) };
    let outcome = call.run(|| make(borrowed));
    group::keep_until_end(counts);
    outcome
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
            let counts = read_counts(call, "counts", counts)?;
            let own = counts[call.membership.rank];
            let regions = regions(call, Some((send, own)), Some((receive, total(&counts))))?;
            run(call, counts, |counts| {
                Operation::all_gather_uneven(regions.buffers(), counts)
            })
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
            let counts = read_counts(call, "counts", counts)?;
            let own = counts[call.membership.rank];
            let regions = regions(call, Some((send, total(&counts))), Some((receive, own)))?;
            run(call, counts, |counts| {
                Operation::reduce_scatter_uneven(regions.buffers(), counts, op.reduction())
            })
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
            let counts = read_counts_at_root(call, root, counts)?;
            let whole = (root == call.membership.rank).then(|| (receive, total(&counts)));
            let regions = regions_of_own_parts(call, Some((send, count)), whole)?;
            run(call, counts, |counts| {
                Operation::gather_uneven(regions.buffers(), counts, root)
            })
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
            let counts = read_counts_at_root(call, root, counts)?;
            let whole = (root == call.membership.rank).then(|| (send, total(&counts)));
            let regions = regions_of_own_parts(call, whole, Some((receive, count)))?;
            run(call, counts, |counts| {
                Operation::scatter_uneven(regions.buffers(), counts, root)
            })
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
            let sent = read_counts(call, "sendCounts", send_counts)?;
            let received = read_counts(call, "recvCounts", receive_counts)?;
            let input = Some((send, total(&sent)));
            let regions = regions_of_own_parts(call, input, Some((receive, total(&received))))?;
            run(call, [sent, received].concat(), |both| {
                let (sent, received) = both.split_at(both.len() / 2);
                Operation::all_to_all_uneven(regions.buffers(), sent, received)
            })
        })
    }
);
