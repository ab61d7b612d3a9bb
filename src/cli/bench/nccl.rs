//! Another library with NCCL's C interface, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use super::case::Case;
use super::library::Library;
use super::seat::{Seat, Work};
use crate::Collective::*;
use crate::Operator;
use crate::cli::{Failure, Result};
use crate::raw::ElementType;

type Comm = *mut c_void;
/// A buffer or a stream.
type Pointer = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

/// Declares the entry points. Each becomes a method that turns a missing symbol or a status into an error.
macro_rules! api {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {
        pub struct Api {
            describe: unsafe extern "C" fn(c_int) -> *const c_char,
            last_error: Option<unsafe extern "C" fn(Comm) -> *const c_char>,
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        impl Api {
            /// # Safety
            ///
            /// The library's symbols have NCCL's signatures.
            unsafe fn resolve(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise; and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        describe: *library.get("ncclGetErrorString")?,
                        last_error: library.get("ncclGetLastError").ok().map(|symbol| *symbol),
                        $($name: library.get($symbol).ok().map(|symbol| *symbol),)*
                    })
                }
            }

            $(#[allow(clippy::too_many_arguments)]
            #[inline]
            unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                let function = self.$name.ok_or_else(|| Failure::new(concat!("the other library has no ", $symbol)))?;
                // SAFETY: the caller meets what nccl.h asks of the arguments.
                match unsafe { function($($argument),*) } {
                    0 => Ok(()),
                    status => Err(self.failure($symbol, status)),
                }
            })*
        }
    };
}

api! {
    get_version = "ncclGetVersion" (version: *mut c_int);
    get_id = "ncclGetUniqueId" (id: *mut Id);
    init = "ncclCommInitRank" (comm: *mut Comm, ranks: c_int, id: Id, rank: c_int);
    destroy = "ncclCommDestroy" (comm: Comm);
    group_start = "ncclGroupStart" ();
    group_end = "ncclGroupEnd" ();
    all_reduce = "ncclAllReduce" (from: Pointer, to: Pointer, count: usize, kind: c_int, op: c_int, comm: Comm, stream: Pointer);
    reduce_scatter = "ncclReduceScatter" (from: Pointer, to: Pointer, count: usize, kind: c_int, op: c_int, comm: Comm, stream: Pointer);
    reduce = "ncclReduce" (from: Pointer, to: Pointer, count: usize, kind: c_int, op: c_int, root: c_int, comm: Comm, stream: Pointer);
    broadcast = "ncclBroadcast" (from: Pointer, to: Pointer, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Pointer);
    gather = "ncclGather" (from: Pointer, to: Pointer, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Pointer);
    scatter = "ncclScatter" (from: Pointer, to: Pointer, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Pointer);
    all_gather = "ncclAllGather" (from: Pointer, to: Pointer, count: usize, kind: c_int, comm: Comm, stream: Pointer);
    all_to_all = "ncclAlltoAll" (from: Pointer, to: Pointer, count: usize, kind: c_int, comm: Comm, stream: Pointer);
    send = "ncclSend" (from: Pointer, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: Pointer);
    receive = "ncclRecv" (to: Pointer, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: Pointer);
}

impl Api {
    /// Loads the library for the rest of the process's life, since it keeps threads of its own.
    pub fn load(path: &Path) -> Result<&'static Self> {
        let failed = |error: libloading::Error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Failure::new(format!(
                "--against: could not load {} as NCCL: {cause}",
                path.display()
            ))
        };
        // A bare name is a file here if there is one, and is otherwise left to the system's search.
        let path = path.canonicalize().unwrap_or(path.into());
        // SAFETY: the user named this file as an NCCL, and so vouches for its initialisers and signatures.
        let api = unsafe {
            libloading::Library::new(path)
                .and_then(|library| Self::resolve(Box::leak(Box::new(library))))
        };
        Ok(Box::leak(Box::new(api.map_err(failed)?)))
    }

    /// Such as `2.30.4`.
    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is to an `int`.
        unsafe { self.get_version(&mut code) }?;
        let scale = if code < 10_000 { 1000 } else { 10_000 };
        Ok(format!(
            "{}.{}.{}",
            code / scale,
            code % scale / 100,
            code % 100
        ))
    }

    pub fn new_id(&self) -> Result<Id> {
        let mut id = Id([0; 128]);
        // SAFETY: the pointer is to an id.
        unsafe { self.get_id(&mut id) }.map(|()| id)
    }

    /// Runs `calls` as one group if `grouped`.
    #[inline]
    fn group(&self, grouped: bool, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        if !grouped {
            return calls();
        }
        // SAFETY: these take no arguments, and they pair up. What the calls lent outlives this function.
        unsafe {
            self.group_start()
                .and_then(|()| calls().and(self.group_end()))
        }
    }

    #[cold]
    fn failure(&self, symbol: &str, status: c_int) -> Failure {
        // SAFETY: both return null or a string that ends in a zero, and the second takes a null communicator.
        let texts = unsafe {
            let texts = [
                (self.describe)(status),
                self.last_error
                    .map_or(std::ptr::null(), |last| last(null_mut())),
            ];
            texts.map(|text| {
                if text.is_null() {
                    "".into()
                } else {
                    CStr::from_ptr(text).to_string_lossy()
                }
            })
        };
        Failure::new(
            format!(
                "the other library's {symbol} failed: {}. {}",
                texts[0],
                texts[1].trim()
            )
            .trim_end(),
        )
    }
}

pub struct Nccl {
    api: &'static Api,
    /// Each rank's communicator and stream.
    ranks: Vec<(Comm, Pointer)>,
}

impl Nccl {
    pub fn join(api: &'static Api, id: Id, seats: &[Seat], size: usize) -> Result<Self> {
        let stream = |seat: &Seat| seat.gpu().map_or(0, |gpu| gpu.raw_stream()) as Pointer;
        let mut ranks = Vec::from_iter(seats.iter().map(|seat| (null_mut(), stream(seat))));
        api.group(seats.len() > 1, || {
            seats
                .iter()
                .zip(&mut ranks)
                .try_for_each(|(seat, (comm, _))| {
                    seat.gpu().map_or(Ok(()), |gpu| gpu.bind())?;
                    // SAFETY: the handle's place outlives the group.
                    unsafe { api.init(comm, size as c_int, id, seat.rank as c_int) }
                })
        })?;
        Ok(Self { api, ranks })
    }
}

impl Library for Nccl {
    fn offers(&self, case: &Case, in_place: bool) -> bool {
        let has_call = match case.pattern.collective {
            Barrier => false,
            AllToAll => self.api.all_to_all.is_some() && !in_place,
            Gather => self.api.gather.is_some(),
            Scatter => self.api.scatter.is_some(),
            _ => true,
        };
        has_call && !case.pattern.uneven && codes(case).is_some()
    }

    fn is_exact(&self) -> bool {
        false
    }

    unsafe fn launch(&mut self, case: &Case, work: &[Work]) -> Result<()> {
        let refusal = || Failure::new(format!("NCCL has no {case}"));
        let (api, (kind, op)) = (self.api, codes(case).ok_or_else(refusal)?);
        let (count, root, collective) = (
            case.count,
            case.root.unwrap_or(0) as c_int,
            case.pattern.collective,
        );
        api.group(
            work.len() * work[0].buffers.len() > 1 || collective == SendReceive,
            || {
                for (work, &(comm, stream)) in work.iter().zip(&self.ranks) {
                    for &(from, to) in &work.buffers {
                        let (from, to, rank) = (from as Pointer, to as Pointer, work.role.rank);
                        // SAFETY: the communicator is open, and the caller keeps the buffers and the stream.
                        unsafe {
                            match collective {
                                AllReduce => {
                                    api.all_reduce(from, to, count, kind, op, comm, stream)
                                }
                                ReduceScatter => {
                                    api.reduce_scatter(from, to, count, kind, op, comm, stream)
                                }
                                Reduce => api.reduce(from, to, count, kind, op, root, comm, stream),
                                Broadcast => {
                                    api.broadcast(from, to, count, kind, root, comm, stream)
                                }
                                Gather => api.gather(from, to, count, kind, root, comm, stream),
                                Scatter => api.scatter(from, to, count, kind, root, comm, stream),
                                AllGather => api.all_gather(from, to, count, kind, comm, stream),
                                AllToAll => api.all_to_all(from, to, count, kind, comm, stream),
                                SendReceive => {
                                    api.send(
                                        from,
                                        count,
                                        kind,
                                        case.next(rank) as c_int,
                                        comm,
                                        stream,
                                    )?;
                                    api.receive(
                                        to,
                                        count,
                                        kind,
                                        case.previous(rank) as c_int,
                                        comm,
                                        stream,
                                    )
                                }
                                Barrier | Scan | ExclusiveScan => Err(refusal()),
                            }?;
                        }
                    }
                }
                Ok(())
            },
        )
    }

    fn finish(&mut self, seats: &[Seat]) -> Result<()> {
        seats
            .iter()
            .filter_map(Seat::gpu)
            .try_for_each(|gpu| gpu.wait())
    }

    fn close(self: Box<Self>) -> Result<()> {
        // SAFETY: each communicator is idle, and is not used again.
        self.ranks
            .iter()
            .try_for_each(|&(comm, _)| unsafe { self.api.destroy(comm) })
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
