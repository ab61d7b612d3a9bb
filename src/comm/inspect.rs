//! Questions that diagnostic tools ask: what a call would run, and what this host offers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::communicator::Communicator;
use crate::runtime::operation::Operation;
use crate::types::call::Algorithm;
use crate::types::error::Result;
use crate::{Config, control, host, os};

impl Communicator {
    /// The algorithm that [`run`](Self::run) would use for this operation. Nothing is sent.
    pub fn algorithm_for<'a>(&'a self, operation: Operation<'a>) -> Result<Algorithm> {
        Ok(self.runtime.planner.job(&operation)?.call.algorithm)
    }

    /// The ranks that this rank would send to or receive from in this collective. Nothing is sent.
    pub fn peers_for<'a>(&'a self, operation: Operation<'a>) -> Result<Vec<usize>> {
        let job = self.runtime.planner.job(&operation)?;
        let peers = job.plan.steps().iter().flat_map(|step| step.peers());
        Ok(Vec::from_iter(BTreeSet::from_iter(peers)))
    }

    /// How the data to and from `peer` are protected. See [`Config::encryption`]. A number that is no
    /// rank has no data, and so no protection.
    pub fn protection(&self, peer: usize) -> crate::config::Protection {
        self.runtime.world.protection(peer)
    }
}

/// This host's name, as other ranks see it in [`Member`](crate::Member).
pub fn host_name() -> String {
    os::host_name()
}

/// How many CPUs this process may be scheduled on. A CPU quota can allow it less time than they offer.
pub fn allowed_cpus() -> usize {
    os::allowed_cpus().len()
}

/// The instruction sets that reductions can use on this processor, starting with the one that they do use.
pub fn instruction_sets() -> Vec<&'static str> {
    host::reduce::instruction_sets().collect()
}

/// The addresses that a rank with these settings gives to its peers, the best first.
pub fn advertised_addresses(config: &Config) -> Result<Vec<IpAddr>> {
    control::own_addresses(config)
}

/// Makes a shared segment, passes it over a local socket and attaches it, as two ranks of one host do.
pub fn try_shared_memory() -> std::io::Result<()> {
    control::pass_a_segment()
}
