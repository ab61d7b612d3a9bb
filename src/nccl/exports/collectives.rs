//! The exported collectives with equal parts, and sends and receives.

use std::ffi::c_int;

use ringfold::Operation;

use crate::nccl::abi::{CallConfig, RawStream};
use crate::nccl::call::{Call, Pointer, submit};
use crate::nccl::group::{self, Direction};
use crate::nccl::handle::Comm;
use crate::nccl::status::Outcome;

/// Declares each collective twice: plain, and with a config as its last argument.
macro_rules! collectives {
    ($($plain:ident, $configured:ident($send:ident, $receive:ident, $count:ident; $($number:ident),*) = $build:expr;)*) => {$(
        api!(
            fn $plain(
                $send: Pointer, $receive: Pointer, $count: usize, datatype: c_int, $($number: c_int,)*
                comm: Comm, stream: RawStream,
            ) {
                submit(comm, datatype, stream, $build)
            }

            fn $configured(
                $send: Pointer, $receive: Pointer, $count: usize, datatype: c_int, $($number: c_int,)*
                comm: Comm, stream: RawStream, config: CallConfig,
            ) {
                group::member(|| config.check())?;
                submit(comm, datatype, stream, $build)
            }
        );
    )*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig(send, receive, count; op) = |call| {
        let op = call.operator(op)?;
        let regions = call.regions(count, call.one(send), call.one(receive))?;
        call.run(|| Operation::all_reduce(regions.buffers(), op.reduction()))
    };

    ncclReduce, ncclReduceConfig(send, receive, count; op, root) = |call| {
        let root = call.root(root)?;
        let op = call.operator(op)?;
        let regions = call.regions(count, call.one(send), call.at_root(root, call.one(receive)))?;
        call.run(|| Operation::reduce(regions.buffers(), op.reduction(), root))
    };

    ncclBroadcast, ncclBroadcastConfig(send, receive, count; root) = |call| {
        broadcast(call, send, receive, count, root)
    };

    ncclReduceScatter, ncclReduceScatterConfig(send, receive, count; op) = |call| {
        let op = call.operator(op)?;
        let regions = call.regions(count, call.each(send), call.one(receive))?;
        call.run(|| Operation::reduce_scatter(regions.buffers(), op.reduction()))
    };

    ncclAllGather, ncclAllGatherConfig(send, receive, count;) = |call| {
        let regions = call.regions(count, call.one(send), call.each(receive))?;
        call.run(|| Operation::all_gather(regions.buffers()))
    };

    ncclAlltoAll, ncclAlltoAllConfig(send, receive, count;) = |call| {
        let regions = call.regions(count, call.each(send), call.each(receive))?;
        call.run(|| Operation::all_to_all(regions.buffers()))
    };

    ncclGather, ncclGatherConfig(send, receive, count; root) = |call| {
        let root = call.root(root)?;
        let regions = call.regions(count, call.one(send), call.at_root(root, call.each(receive)))?;
        call.run(|| Operation::gather(regions.buffers(), root))
    };

    ncclScatter, ncclScatterConfig(send, receive, count; root) = |call| {
        let root = call.root(root)?;
        let regions = call.regions(count, call.at_root(root, call.each(send)), call.one(receive))?;
        call.run(|| Operation::scatter(regions.buffers(), root))
    };
}

#[inline(always)]
fn broadcast(call: &Call, send: Pointer, receive: Pointer, count: usize, root: c_int) -> Outcome {
    let root = call.root(root)?;
    let regions = call.regions(count, call.at_root(root, call.one(send)), call.one(receive))?;
    call.run(|| Operation::broadcast(regions.buffers(), root))
}

api!(
    fn ncclBcast(
        buffer: Pointer,
        count: usize,
        datatype: c_int,
        root: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            broadcast(call, buffer, buffer, count, root)
        })
    }

    fn ncclSend(
        send: Pointer,
        count: usize,
        datatype: c_int,
        peer: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let regions = call.regions(count, call.one(send), None)?;
            let peer = call.peer(peer, Direction::Send)?;
            call.run(|| Operation::send(regions.buffers(), peer))
        })
    }

    fn ncclRecv(
        receive: Pointer,
        count: usize,
        datatype: c_int,
        peer: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            let regions = call.regions(count, None, call.one(receive))?;
            let peer = call.peer(peer, Direction::Receive)?;
            call.run(|| Operation::receive(regions.buffers(), peer))
        })
    }

    fn ringfoldBarrier(comm: Comm) {
        // A barrier has no elements, so any type will do.
        submit(comm, 0, std::ptr::null_mut(), |call| {
            call.run(Operation::barrier)
        })
    }
);
