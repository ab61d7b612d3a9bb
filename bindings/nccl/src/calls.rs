//! Collectives, sends and receives: from NCCL's arguments to an [`Operation`].

use std::ffi::{c_int, c_void};

use ringfold::raw::{Buffers, Format};
use ringfold::{Memory, Operation, View};

use crate::abi::{self, CallConfig, RawStream};
use crate::handle::{Comm, Handle, Place};
use crate::operators::Found;
use crate::status::{Failure, Outcome};
use crate::{gpu, group, loader};

type Pointer = *const c_void;

/// A buffer and how many times the call's count it holds, if this rank uses it.
type Side = Option<(Pointer, usize)>;

/// A buffer that has passed the checks. Unlike a [`View`] it is plain numbers, which stay in registers
/// until the operation is made: moving views and operations about would cost more than the call itself.
#[derive(Clone, Copy)]
struct Span {
    address: usize,
    len: usize,
    format: Format,
    memory: Memory,
}

/// A call's input and output.
#[derive(Clone, Copy)]
struct Spans(Option<Span>, Option<Span>);

impl Span {
    #[inline(always)]
    fn view(self) -> View<'static> {
        // SAFETY: NCCL's contract: the buffer holds `len` elements, and the caller leaves it alone until the
        // call or its group has ended and the stream has passed it. The driver said what memory it is.
        unsafe { View::from_raw(self.address, self.len, self.format, self.memory) }
    }
}

impl Spans {
    #[inline(always)]
    fn buffers(self) -> Buffers<'static> {
        Buffers::new(self.0.map(Span::view), self.1.map(Span::view))
    }
}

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
    #[inline(always)]
    fn rank(&self, name: &str, rank: c_int) -> Outcome<usize> {
        abi::rank_among(name, rank, self.place.size)
    }

    #[inline(always)]
    fn peer(&mut self, peer: c_int) -> Outcome<usize> {
        let peer = self.rank("peer", peer)?;
        self.needs_group = peer == self.place.rank;
        Ok(peer)
    }

    #[inline(always)]
    fn reducer(&self, op: c_int) -> Outcome<Found> {
        self.handle.operators.find(op, self.format)
    }

    /// A buffer of `count` elements.
    #[inline(always)]
    fn one(&self, pointer: Pointer) -> Side {
        Some((pointer, 1))
    }

    /// A buffer of `count` elements for each rank.
    #[inline(always)]
    fn each(&self, pointer: Pointer) -> Side {
        Some((pointer, self.place.size))
    }

    #[inline(always)]
    fn at_root(&self, root: usize, side: Side) -> Side {
        side.filter(|_| root == self.place.rank)
    }

    #[inline(always)]
    fn spans(&self, count: usize, send: Side, receive: Side) -> Outcome<Spans> {
        Ok(Spans(
            self.side("sendbuff", count, send)?,
            self.side("recvbuff", count, receive)?,
        ))
    }

    #[inline(always)]
    fn side(&self, name: &str, count: usize, side: Side) -> Outcome<Option<Span>> {
        let Some((pointer, parts)) = side else {
            return Ok(None);
        };
        Ok(Some(self.span(
            name,
            pointer,
            count.saturating_mul(parts),
        )?))
    }

    #[inline(always)]
    fn span(&self, name: &str, pointer: Pointer, len: usize) -> Outcome<Span> {
        let (address, memory) = self.locate(name, pointer, len)?;
        Ok(Span {
            address,
            len,
            format: self.format,
            memory,
        })
    }

    /// Runs the operation, or adds it to the open group.
    #[inline(always)]
    fn run(&self, make: impl FnOnce() -> Operation<'static>) -> Outcome {
        if self.may_use_cuda || self.needs_group || group::is_open() {
            return run_in_full(
                self.handle,
                make().on(gpu::stream(self.stream)),
                self.needs_group,
            );
        }
        Ok(self.handle.lock()?.communicator()?.run(make())?)
    }

    #[inline(always)]
    fn locate(&self, name: &str, pointer: Pointer, len: usize) -> Outcome<(usize, Memory)> {
        let bytes = len
            .checked_mul(self.format.size())
            .filter(|&bytes| isize::try_from(bytes).is_ok());
        if bytes
            .and_then(|bytes| bytes.checked_add(pointer as usize))
            .is_none()
        {
            return Err(too_large(name));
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

#[cold]
fn too_large(name: &str) -> Failure {
    Failure::argument(format_args!(
        "the count is too large for {name} to fit in memory"
    ))
}

#[inline(never)]
fn run_in_full(
    handle: &'static Handle,
    operation: Operation<'static>,
    needs_group: bool,
) -> Outcome {
    if group::is_open() {
        group::queue(handle, operation)
    } else if needs_group {
        group::launch(vec![(handle, vec![operation])])
    } else {
        Ok(handle.lock()?.communicator()?.run(operation)?)
    }
}

/// Checks what all calls have in common, and leaves the rest to `finish`.
#[inline(always)]
fn submit(
    comm: Comm,
    datatype: c_int,
    stream: RawStream,
    finish: impl FnOnce(&mut Call) -> Outcome,
) -> Outcome {
    group::member(|| {
        let (handle, place) = Handle::usable(comm)?;
        handle.admit_operation()?;
        let may_use_cuda = handle.traits.device.is_some() || loader::has_driver();
        let format = abi::format(datatype)?;
        finish(&mut Call {
            handle,
            place,
            format,
            stream,
            may_use_cuda,
            needs_group: false,
        })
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
        let (spans, op) = (call.spans(count, call.one(send), call.one(receive))?, call.reducer(op)?);
        call.run(|| Operation::all_reduce(spans.buffers(), op.reduction()))
    };

    ncclReduce, ncclReduceConfig(send, receive, count; op, root) = |call| {
        let (root, op) = (call.rank("root", root)?, call.reducer(op)?);
        let spans = call.spans(count, call.one(send), call.at_root(root, call.one(receive)))?;
        call.run(|| Operation::reduce(spans.buffers(), op.reduction(), root))
    };

    ncclBroadcast, ncclBroadcastConfig(send, receive, count; root) = |call| {
        broadcast(call, send, receive, count, root)
    };

    ncclReduceScatter, ncclReduceScatterConfig(send, receive, count; op) = |call| {
        let (spans, op) = (call.spans(count, call.each(send), call.one(receive))?, call.reducer(op)?);
        call.run(|| Operation::reduce_scatter(spans.buffers(), op.reduction()))
    };

    ncclAllGather, ncclAllGatherConfig(send, receive, count;) = |call| {
        let spans = call.spans(count, call.one(send), call.each(receive))?;
        call.run(|| Operation::all_gather(spans.buffers()))
    };

    ncclAlltoAll, ncclAlltoAllConfig(send, receive, count;) = |call| {
        let spans = call.spans(count, call.each(send), call.each(receive))?;
        call.run(|| Operation::all_to_all(spans.buffers()))
    };

    ncclGather, ncclGatherConfig(send, receive, count; root) = |call| {
        let root = call.rank("root", root)?;
        let spans = call.spans(count, call.one(send), call.at_root(root, call.each(receive)))?;
        call.run(|| Operation::gather(spans.buffers(), root))
    };

    ncclScatter, ncclScatterConfig(send, receive, count; root) = |call| {
        let root = call.rank("root", root)?;
        let spans = call.spans(count, call.at_root(root, call.each(send)), call.one(receive))?;
        call.run(|| Operation::scatter(spans.buffers(), root))
    };
}

#[inline(always)]
fn broadcast(call: &Call, send: Pointer, receive: Pointer, count: usize, root: c_int) -> Outcome {
    let root = call.rank("root", root)?;
    let spans = call.spans(count, call.at_root(root, call.one(send)), call.one(receive))?;
    call.run(|| Operation::broadcast(spans.buffers(), root))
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
            let (spans, peer) = (call.spans(count, call.one(send), None)?, call.peer(peer)?);
            call.run(|| Operation::send(spans.buffers(), peer))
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
            let (spans, peer) = (
                call.spans(count, None, call.one(receive))?,
                call.peer(peer)?,
            );
            call.run(|| Operation::receive(spans.buffers(), peer))
        })
    }

    fn ringfoldBarrier(comm: Comm) {
        // A barrier has no elements, so any type will do.
        submit(comm, 0, std::ptr::null_mut(), |call| {
            call.run(Operation::barrier)
        })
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
            let total = counts
                .iter()
                .fold(0_usize, |total, &count| total.saturating_add(count));
            let output = call.span("recvbuff", receive, total)?;
            // An empty input has no memory of its own, so it takes the output's.
            let input = match counts[call.place.rank] {
                0 => Span { len: 0, ..output },
                own => call.span("sendbuff", send, own)?,
            };
            call.run(|| {
                Operation::all_gather_uneven(Spans(Some(input), Some(output)).buffers(), counts)
            })
        })
    }
);
