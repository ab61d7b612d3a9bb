//! Collectives, sends and receives: from NCCL's arguments to an [`Operation`].

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use ringfold::{Buffers, Format, Memory, Operation, Reduction, View};

use crate::abi::{self, CallConfig, RawStream};
use crate::handle::{Comm, Handle, Place};
use crate::status::{Failure, Outcome};
use crate::{gpu, group};

type Pointer = *const c_void;

/// A buffer and how many times the call's count it holds, if this rank uses it.
type Side = Option<(Pointer, usize)>;

/// A call that is being translated.
struct Call {
    handle: &'static Handle,
    place: Place,
    format: Format,
    stream: RawStream,
    /// Whether the driver has to be asked about its buffers.
    may_use_cuda: bool,
    /// Whether it may run only as a group: it is a send to this rank itself, or the receive of one.
    needs_group: bool,
}

impl Call {
    #[inline]
    fn rank(&self, name: &str, rank: c_int) -> Outcome<usize> {
        abi::rank_among(name, rank, self.place.size)
    }

    #[inline]
    fn peer(&mut self, peer: c_int) -> Outcome<usize> {
        let peer = self.rank("peer", peer)?;
        self.needs_group = peer == self.place.rank;
        Ok(peer)
    }

    #[inline]
    fn reduction(&self, op: c_int) -> Outcome<Reduction> {
        self.handle.operators.find(op, self.format)
    }

    /// A buffer of `count` elements.
    #[inline]
    fn one(&self, pointer: Pointer) -> Side {
        Some((pointer, 1))
    }

    /// A buffer of `count` elements for each rank.
    #[inline]
    fn each(&self, pointer: Pointer) -> Side {
        Some((pointer, self.place.size))
    }

    #[inline]
    fn at_root(&self, root: usize, side: Side) -> Side {
        side.filter(|_| root == self.place.rank)
    }

    #[inline]
    fn buffers(&self, count: usize, send: Side, receive: Side) -> Outcome<Buffers<'static>> {
        let view =
            |name, side: Side| side.map(|(at, parts)| self.view(name, at, count.saturating_mul(parts)));
        Ok(Buffers::new(view("sendbuff", send).transpose()?, view("recvbuff", receive).transpose()?))
    }

    #[inline]
    fn view(&self, name: &str, pointer: Pointer, len: usize) -> Outcome<View<'static>> {
        let (address, memory) = self.locate(name, pointer, len)?;
        // SAFETY: NCCL's contract: the buffer holds `len` elements, and the caller leaves it alone until the
        // call or its group has ended and the stream has passed it. The driver said what memory it is.
        Ok(unsafe { View::from_raw(address, len, self.format, memory) })
    }

    #[inline]
    fn locate(&self, name: &str, pointer: Pointer, len: usize) -> Outcome<(usize, Memory)> {
        let bytes = len.checked_mul(self.format.size()).filter(|&bytes| isize::try_from(bytes).is_ok());
        if bytes.and_then(|bytes| bytes.checked_add(pointer as usize)).is_none() {
            return Err(Failure::argument(format_args!(
                "the count is too large for {name} to fit in memory"
            )));
        }
        abi::given(name, (len == 0 || !pointer.is_null()).then_some(()))?;
        match (len, self.may_use_cuda) {
            // An empty buffer may be NULL, so the ranks go by what they all know.
            (0, _) if self.place.all_have_gpus => Ok((0, Memory::Device)),
            (0, _) | (_, false) => Ok((pointer as usize, Memory::Host)),
            _ => gpu::locate(self.handle.traits.device, pointer as usize, self.stream),
        }
    }
}

/// Builds an operation, and runs it or adds it to the open group.
#[inline]
fn submit(
    comm: Comm,
    datatype: c_int,
    stream: RawStream,
    build: impl FnOnce(&mut Call) -> Outcome<Operation<'static>>,
) -> Outcome {
    group::member(|| {
        let (handle, place) = Handle::usable(comm)?;
        handle.admit_operation()?;
        // Looking for a driver that was loaded after the joining costs more than a whole call. A program
        // that has done so shows it by a stream, or else in its first call.
        let is_first = !handle.has_been_called.load(Relaxed);
        let may_use_cuda = handle.traits.device.is_some() || !stream.is_null() || is_first;
        let format = abi::format(datatype)?;
        let mut call = Call { handle, place, format, stream, may_use_cuda, needs_group: false };
        let mut operation = build(&mut call)?;
        if may_use_cuda {
            handle.has_been_called.store(true, Relaxed);
            operation = operation.on(gpu::stream(stream));
        }
        if group::is_open() {
            group::queue(handle, operation)
        } else if call.needs_group {
            group::launch(vec![(handle, vec![operation])])
        } else {
            Ok(handle.lock()?.communicator()?.run(operation)?)
        }
    })
}

/// Exports each collective twice: plain, and with a config as its last argument.
macro_rules! collectives {
    ($($plain:ident, $configured:ident($($argument:ident),* ; $($number:ident),*) = $build:expr;)*) => {$(
        api!(
            fn $plain(
                send: Pointer, receive: Pointer, count: usize, datatype: c_int, $($number: c_int,)*
                comm: Comm, stream: RawStream,
            ) {
                let ($($argument),*) = (send, receive, count);
                submit(comm, datatype, stream, $build)
            }

            fn $configured(
                send: Pointer, receive: Pointer, count: usize, datatype: c_int, $($number: c_int,)*
                comm: Comm, stream: RawStream, config: CallConfig,
            ) {
                let ($($argument),*) = (send, receive, count);
                group::member(|| config.check())?;
                submit(comm, datatype, stream, $build)
            }
        );
    )*};
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig(send, receive, count; op) = |call| {
        let buffers = call.buffers(count, call.one(send), call.one(receive))?;
        Ok(Operation::all_reduce(buffers, call.reduction(op)?))
    };

    ncclReduce, ncclReduceConfig(send, receive, count; op, root) = |call| {
        let root = call.rank("root", root)?;
        let buffers = call.buffers(count, call.one(send), call.at_root(root, call.one(receive)))?;
        Ok(Operation::reduce(buffers, call.reduction(op)?, root))
    };

    ncclBroadcast, ncclBroadcastConfig(send, receive, count; root) = |call| {
        broadcast(call, send, receive, count, root)
    };

    ncclReduceScatter, ncclReduceScatterConfig(send, receive, count; op) = |call| {
        let buffers = call.buffers(count, call.each(send), call.one(receive))?;
        Ok(Operation::reduce_scatter(buffers, call.reduction(op)?))
    };

    ncclAllGather, ncclAllGatherConfig(send, receive, count;) = |call| {
        Ok(Operation::all_gather(call.buffers(count, call.one(send), call.each(receive))?))
    };

    ncclAlltoAll, ncclAlltoAllConfig(send, receive, count;) = |call| {
        Ok(Operation::all_to_all(call.buffers(count, call.each(send), call.each(receive))?))
    };

    ncclGather, ncclGatherConfig(send, receive, count; root) = |call| {
        let root = call.rank("root", root)?;
        Ok(Operation::gather(call.buffers(count, call.one(send), call.at_root(root, call.each(receive)))?, root))
    };

    ncclScatter, ncclScatterConfig(send, receive, count; root) = |call| {
        let root = call.rank("root", root)?;
        Ok(Operation::scatter(call.buffers(count, call.at_root(root, call.each(send)), call.one(receive))?, root))
    };
}

#[inline]
fn broadcast(
    call: &Call,
    send: Pointer,
    receive: Pointer,
    count: usize,
    root: c_int,
) -> Outcome<Operation<'static>> {
    let root = call.rank("root", root)?;
    Ok(Operation::broadcast(
        call.buffers(count, call.at_root(root, call.one(send)), call.one(receive))?,
        root,
    ))
}

api!(
    fn ncclBcast(buffer: Pointer, count: usize, datatype: c_int, root: c_int, comm: Comm, stream: RawStream) {
        submit(comm, datatype, stream, |call| broadcast(call, buffer, buffer, count, root))
    }

    fn ncclSend(send: Pointer, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: RawStream) {
        submit(comm, datatype, stream, |call| {
            Ok(Operation::send(call.buffers(count, call.one(send), None)?, call.peer(peer)?))
        })
    }

    fn ncclRecv(receive: Pointer, count: usize, datatype: c_int, peer: c_int, comm: Comm, stream: RawStream) {
        submit(comm, datatype, stream, |call| {
            Ok(Operation::receive(call.buffers(count, None, call.one(receive))?, call.peer(peer)?))
        })
    }

    fn ringfoldBarrier(comm: Comm) {
        // A barrier has no elements, so any type will do.
        submit(comm, 0, std::ptr::null_mut(), |_| Ok(Operation::barrier()))
    }

    fn ringfoldAllGatherv(
        send: Pointer,
        receive: Pointer,
        counts: *const usize,
        datatype: c_int,
        comm: Comm,
        stream: RawStream,
    ) {
        submit(comm, datatype, stream, |call| {
            // SAFETY: the header asks for a count for each rank, kept until the call or its group has ended.
            let counts = unsafe { abi::array("counts", counts, call.place.size) }?;
            let total = counts.iter().fold(0_usize, |total, &count| total.saturating_add(count));
            let output = call.view("recvbuff", receive, total)?;
            // An empty input has no memory of its own, so it takes the output's.
            let input = match counts[call.place.rank] {
                0 => return Ok(Operation::all_gather_uneven(Buffers::in_place(output), counts)),
                own => call.view("sendbuff", send, own)?,
            };
            Ok(Operation::all_gather_uneven(Buffers::new(Some(input), Some(output)), counts))
        })
    }
);
