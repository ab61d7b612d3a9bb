//! What the calls that consist of several collectives have in common.

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::comm::communicator::Communicator;
use crate::runtime::operation::Operation;
use crate::types::call::{Composite, Extent};
use crate::types::element::Reduction;
use crate::types::error::{Error, Result};

/// What each part of a composite call adds to its signature, so that it matches no part of another.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub composite: Composite,
    digest: Option<u64>,
}

impl Label {
    pub fn of(composite: Composite) -> Self {
        Self {
            composite,
            digest: None,
        }
    }

    /// Adds all the arguments that the ranks must agree on. Their digest takes the place of the count, so
    /// they must determine the counts of the parts.
    pub fn agreeing_on(self, arguments: impl Serialize) -> Self {
        let bytes =
            postcard::to_stdvec(&arguments).expect("lengths, types and ranks can be serialised");
        Self {
            digest: Some(bytemuck::pod_read_unaligned::<u64>(&Sha256::digest(bytes)[..8]).to_le()),
            ..self
        }
    }
}

/// The ranks that get a call's result, in order.
#[derive(Serialize)]
pub(crate) struct RootSet(Vec<usize>);

impl RootSet {
    pub fn ranks(&self) -> &[usize] {
        &self.0
    }

    pub fn has(&self, rank: usize) -> bool {
        self.0.binary_search(&rank).is_ok()
    }
}

impl Communicator {
    /// Runs a later part of a composite call. Any error ends the communicator, since the other ranks would
    /// take this rank's next call for the rest of this one.
    pub(crate) fn continue_within(&mut self, label: Label, operation: Operation) -> Result<()> {
        self.run_within(label, operation)
            .map_err(|error| self.runtime.world.fail(error))
    }

    /// Runs the first part of a composite call.
    pub(crate) fn run_within(&mut self, label: Label, operation: Operation) -> Result<()> {
        self.runtime.run_adjusted(operation, |job| {
            job.call.within = Some(label.composite);
            let reducer = match &job.reduction {
                Some(Reduction::Custom(custom)) => custom.identity,
                _ => 0,
            };
            if let Some(digest) = label.digest {
                job.call.extent = Extent::Digest(digest ^ reducer);
            }
        })
    }

    pub(crate) fn everyone(&self) -> RootSet {
        RootSet((0..self.size()).collect())
    }

    pub(crate) fn root_set(&self, composite: Composite, roots: &[usize]) -> Result<RootSet> {
        let mut ranks = roots.to_vec();
        ranks.sort_unstable();
        let problem = match (
            ranks.last(),
            ranks.windows(2).find(|pair| pair[0] == pair[1]),
        ) {
            (None, _) => "the list of roots is empty".to_owned(),
            (Some(&last), _) if last >= self.size() => {
                format!("there is no rank {last} among {} ranks", self.size())
            }
            (_, Some(twice)) => format!("rank {} is listed twice", twice[0]),
            _ => return Ok(RootSet(ranks)),
        };
        Err(Error::Invalid(format!("{composite}: {problem}")))
    }
}
