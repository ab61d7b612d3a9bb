//! What the one timing loop needs of a library, and Ringfold as such a library.

use super::case::Case;
use super::seat::{Seat, Work};
use crate::Collective::*;
use crate::cli::{Failure, Result};
use crate::raw::{Buffers, Reduction};
use crate::{Communicator, Config, Operation, Operator, UniqueId, View};

/// The communicators of the ranks that one thread drives.
pub trait Library {
    /// Whether it has this call.
    fn offers(&self, case: &Case, in_place: bool) -> bool;

    /// Whether it rounds a mean only once.
    fn is_exact(&self) -> bool;

    /// Starts one iteration: every call of every rank, as one group if there are several.
    ///
    /// # Safety
    ///
    /// `work` comes from the seats that it joined with, in order. They stay alive, and their memory is
    /// left alone, until this returns and their streams have passed the calls.
    unsafe fn launch(&mut self, case: &Case, work: &[Work]) -> Result<()>;

    /// Waits for what has been launched.
    fn finish(&mut self, seats: &[Seat]) -> Result<()>;

    /// Leaves, after a run in which nothing failed.
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

pub struct Ringfold(Vec<Communicator>);

impl Ringfold {
    pub fn join(id: UniqueId, seats: &[Seat], ranks: usize, config: &Config) -> Result<Self> {
        std::thread::scope(|scope| {
            let start = |seat: &Seat| {
                let (rank, mut config) = (seat.rank, config.clone());
                config.device = seat.gpu().map(|gpu| gpu.ordinal());
                scope.spawn(move || Communicator::join(id, rank, ranks, &config))
            };
            let mut comms = Vec::new();
            for joining in Vec::from_iter(seats.iter().map(start)) {
                comms.push(
                    joining
                        .join()
                        .map_err(|_| Failure::new("a thread panicked while joining"))??,
                );
            }
            for (comm, gpu) in comms.iter_mut().zip(seats.iter().filter_map(Seat::gpu)) {
                gpu.attach(comm);
            }
            Ok(Self(comms))
        })
    }

    /// How many hosts the ranks are on, as far as shared memory shows.
    pub fn hosts(&self) -> usize {
        self.0[0]
            .members()
            .iter()
            .map(|member| member.host + 1)
            .max()
            .unwrap_or(1)
    }
}

impl Library for Ringfold {
    fn offers(&self, _: &Case, _: bool) -> bool {
        true
    }

    fn is_exact(&self) -> bool {
        true
    }

    unsafe fn launch(&mut self, case: &Case, work: &[Work]) -> Result<()> {
        let exchanges = case.pattern.collective == SendReceive;
        if let ([comm], [work], false) = (&mut self.0[..], work, exchanges)
            && let [buffers] = work.buffers[..]
        {
            // SAFETY: the caller's promise.
            return Ok(comm.run(unsafe { operation(case, work, buffers) })?);
        }
        Ok(Communicator::together(self.0.iter_mut().zip(work).map(
            |(comm, work)| {
                let calls = work.buffers.iter().flat_map(move |&addresses| {
                    // SAFETY: the caller's promise; and each call has buffers of its own.
                    let (call, buffers) = unsafe {
                        (
                            operation(case, work, addresses),
                            buffers(case, work, addresses),
                        )
                    };
                    [
                        Some(call),
                        exchanges
                            .then(|| Operation::receive(buffers, case.previous(work.role.rank))),
                    ]
                });
                (comm, calls.flatten())
            },
        ))?)
    }

    fn finish(&mut self, _: &[Seat]) -> Result<()> {
        Ok(self.0.iter_mut().try_for_each(Communicator::synchronize)?)
    }
}

/// # Safety
///
/// As for [`Library::launch`], with addresses from `work`.
#[inline]
unsafe fn buffers<'a>(case: &Case, work: &Work, (input, output): (usize, usize)) -> Buffers<'a> {
    // SAFETY: a seat has room for its work's lengths at these addresses, and the caller keeps it alive.
    let view =
        |address, len| Some(unsafe { View::from_raw(address, len, case.format, work.memory) });
    Buffers::new(
        view(input, work.role.input_len),
        view(output, work.role.output_len),
    )
}

/// The call; of a send and a receive, the send.
///
/// # Safety
///
/// As for [`buffers`].
#[inline]
unsafe fn operation<'a>(case: &Case, work: &'a Work, addresses: (usize, usize)) -> Operation<'a> {
    // SAFETY: the caller's promise.
    let buffers = unsafe { buffers(case, work, addresses) };
    let reduction = work
        .reduction
        .as_ref()
        .unwrap_or(const { &Reduction::Builtin(Operator::Sum) });
    let (root, parts) = (case.root.unwrap_or(0), &work.role.parts[..]);
    match (case.pattern.collective, case.pattern.uneven) {
        (AllReduce, _) => Operation::all_reduce(buffers, reduction),
        (Scan, _) => Operation::scan(buffers, reduction),
        (ExclusiveScan, _) => Operation::exclusive_scan(buffers, reduction),
        (Reduce, _) => Operation::reduce(buffers, reduction, root),
        (Broadcast, _) => Operation::broadcast(buffers, root),
        (ReduceScatter, false) => Operation::reduce_scatter(buffers, reduction),
        (ReduceScatter, true) => Operation::reduce_scatter_uneven(buffers, parts, reduction),
        (AllGather, false) => Operation::all_gather(buffers),
        (AllGather, true) => Operation::all_gather_uneven(buffers, parts),
        (Gather, false) => Operation::gather(buffers, root),
        (Gather, true) => Operation::gather_uneven(buffers, parts, root),
        (Scatter, false) => Operation::scatter(buffers, root),
        (Scatter, true) => Operation::scatter_uneven(buffers, parts, root),
        (AllToAll, false) => Operation::all_to_all(buffers),
        (AllToAll, true) => Operation::all_to_all_uneven(buffers, parts, &work.role.received),
        (SendReceive, _) => Operation::send(buffers, case.next(work.role.rank)),
        (Barrier, _) => Operation::barrier(),
    }
}
