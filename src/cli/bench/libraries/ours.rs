//! Ringfold as a library to be timed.

use std::collections::BTreeSet;
use std::sync::Arc;

use ringfold::Collective::*;
use ringfold::plan::Proof;
use ringfold::raw::{Buffers, Reduction};
use ringfold::{Algorithm, Communicator, Config, Operation, Operator, UniqueId, View};

use super::c_entry::CEntry;
use super::interface::{Library, Offer};
use crate::cli::bench::calls::buffers::{Addresses, Arguments, RankBuffers};
use crate::cli::bench::calls::case::Case;
use crate::cli::failure::Result;
use crate::cli::links;

pub struct Ringfold {
    /// It is empty while the C handles hold the communicators.
    communicators: Vec<Communicator>,
    c_entry: Option<CEntry>,
    proof: Option<Arc<Proof>>,
}

impl Ringfold {
    pub fn join(
        id: UniqueId,
        ranks: &[RankBuffers],
        size: usize,
        config: &Config,
        proof: Option<Arc<Proof>>,
    ) -> Result<Self> {
        let mut joinings = Vec::new();
        for buffers in ranks {
            let mut config = config.clone();
            config.device = buffers.gpu().map(|gpu| gpu.ordinal());
            joinings.push(Communicator::begin_join(id, buffers.rank, size, &config)?);
        }
        let mut communicators = Vec::new();
        for (joining, buffers) in joinings.into_iter().zip(ranks) {
            let mut communicator = joining.wait()?;
            if let Some(gpu) = buffers.gpu() {
                gpu.attach(&mut communicator);
            }
            communicators.push(communicator);
        }
        Ok(Self {
            communicators,
            c_entry: None,
            proof,
        })
    }

    pub fn all_share_memory(&self) -> bool {
        let mut members = self.communicators[0].members().iter();
        members.all(|member| member.host == 0)
    }

    /// From now on, the calls that NCCL has go through Ringfold's C functions. C has no way to name plans.
    pub fn enter_through_c(&mut self, ranks: &[RankBuffers]) {
        if self.proof.is_none() {
            self.c_entry = CEntry::new(&mut self.communicators, ranks);
        }
    }

    fn take_from_c(&mut self) {
        if let Some(c_entry) = &self.c_entry {
            c_entry.take_out(&mut self.communicators);
        }
    }

    fn in_c(&mut self) -> Option<&mut CEntry> {
        self.c_entry
            .as_mut()
            .filter(|_| self.communicators.is_empty())
    }

    fn synchronize(&mut self) -> Result<()> {
        let mut communicators = self.communicators.iter_mut();
        Ok(communicators.try_for_each(Communicator::synchronize)?)
    }

    /// Asks each communicator what it would run.
    fn preview(&self, case: &Case, arguments: &[Arguments]) -> Result<Offer> {
        let mut algorithm = Algorithm::Direct;
        let mut links = BTreeSet::new();
        for (communicator, arguments) in self.communicators.iter().zip(arguments) {
            let rank = communicator.rank();
            let mut peers = vec![case.next(rank)];
            if case.pattern.collective != SendReceive {
                let proof = self.proof.as_deref();
                // SAFETY: the operations are only looked at, and the addresses are the arguments' own.
                let call = || unsafe { operation(case, arguments, arguments.calls[0], proof) };
                algorithm = communicator.algorithm_for(call())?;
                peers = communicator.peers_for(call())?;
            }
            let memory = match case.pattern.collective {
                Barrier => ringfold::Memory::Host,
                _ => arguments.memory,
            };
            let others = peers.into_iter().filter(|&peer| peer != rank);
            links.extend(others.map(|peer| links::name(communicator, peer, memory)));
        }
        Ok(Offer::Known { algorithm, links })
    }
}

impl Library for Ringfold {
    fn prepare(&mut self, case: &Case, arguments: &[Arguments], in_place: bool) -> Result<Offer> {
        self.take_from_c();
        self.synchronize()?;
        if let Some(proof) = &self.proof
            && (in_place && !proof.works_in_place()
                || proof.needs_exact_operator() && case.rounds())
        {
            return Ok(Offer::None);
        }
        let offer = self.preview(case, arguments)?;
        if let Some(c_entry) = &self.c_entry
            && c_entry.library.has_call(case, in_place)
        {
            c_entry.put_back(&mut self.communicators);
        }
        Ok(offer)
    }

    fn rounds_means_once(&self) -> bool {
        true
    }

    unsafe fn launch(&mut self, case: &Case, arguments: &[Arguments]) -> Result<()> {
        if let Some(c_entry) = self.in_c() {
            // SAFETY: the caller's promise.
            return unsafe { c_entry.library.launch(case, arguments) };
        }
        let proof = self.proof.as_deref();
        let receives = case.pattern.collective == SendReceive;
        if let ([communicator], [arguments]) = (&mut self.communicators[..], arguments)
            && let [addresses] = arguments.calls[..]
            && !receives
        {
            // SAFETY: the caller's promise.
            let operation = unsafe { operation(case, arguments, addresses, proof) };
            return Ok(communicator.run(operation)?);
        }
        let groups = arguments.iter().map(|arguments| {
            arguments.calls.iter().flat_map(move |&addresses| {
                // SAFETY: the caller's promise, and each call has buffers of its own.
                let first = unsafe { operation(case, arguments, addresses, proof) };
                let receive = receives.then(|| {
                    // SAFETY: as above. The send uses only the input, and this only the output.
                    let buffers = unsafe { buffers(case, arguments, addresses) };
                    Operation::receive(buffers, case.previous(arguments.role.rank))
                });
                std::iter::once(first).chain(receive)
            })
        });
        Ok(Communicator::together(
            self.communicators.iter_mut().zip(groups),
        )?)
    }

    fn finish(&mut self, ranks: &[RankBuffers]) -> Result<()> {
        match self.in_c() {
            Some(c_entry) => c_entry.library.finish(ranks),
            None => self.synchronize(),
        }
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.take_from_c();
        self.synchronize()
    }
}

impl Drop for Ringfold {
    /// A C handle is never freed, so a communicator that stayed in one would never leave.
    fn drop(&mut self) {
        self.take_from_c();
    }
}

/// # Safety
///
/// As for [`Library::launch`], with addresses from `arguments`.
#[inline]
unsafe fn buffers<'a>(case: &Case, arguments: &Arguments, addresses: Addresses) -> Buffers<'a> {
    // SAFETY: the rank's buffers have room for these lengths at these addresses, and the caller keeps them.
    let view =
        |address, len| unsafe { View::from_raw(address, len, case.format, arguments.memory) };
    Buffers::new(
        Some(view(addresses.input, arguments.role.input_len)),
        Some(view(addresses.output, arguments.role.output_len)),
    )
}

/// The call. Of a send and a receive, it is the send.
///
/// # Safety
///
/// As for [`buffers`].
#[inline]
unsafe fn operation<'a>(
    case: &Case,
    arguments: &'a Arguments,
    addresses: Addresses,
    proof: Option<&'a Proof>,
) -> Operation<'a> {
    // SAFETY: the caller's promise.
    let buffers = unsafe { buffers(case, arguments, addresses) };
    let unused = const { &Reduction::Builtin(Operator::Sum) };
    let reduction = arguments.reduction.as_ref().unwrap_or(unused);
    let root = case.root.unwrap_or(0);
    let role = &arguments.role;
    let parts = &role.parts[..];
    let operation = match (case.pattern.collective, case.pattern.uneven) {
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
        (AllToAll, true) => Operation::all_to_all_uneven(buffers, parts, &role.received),
        (SendReceive, _) => Operation::send(buffers, case.next(role.rank)),
        // Only the barrier is left of `Pattern::COLLECTIVES`.
        _ => Operation::barrier(),
    };
    match proof {
        Some(proof) => operation.by(proof),
        None => operation,
    }
}
