//! What ranks tell each other in an [agreement](super::agreement), and the rule of the quorum.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::bootstrap::peer_info::name_ranks;
use crate::types::error::{Error, Result};

/// What one caller brings to an agreement.
#[derive(Clone, Debug, Default)]
pub(crate) struct Vote {
    /// The call that it makes, for the error if another rank makes a different one.
    pub call: String,
    /// Ranks to leave out, even if they are alive.
    pub exclude: Vec<usize>,
    /// The decision holds the least of these.
    pub value: u64,
    /// Anything else that all ranks must learn of this one.
    pub note: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// The ranks that are out.
    pub absent: BTreeSet<usize>,
    pub value: u64,
    pub notes: BTreeMap<usize, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Flooded: some caller has entered the agreement, and these ranks are excluded.
    Begin(Vec<usize>),
    /// Flooded: the ports of these ranks have refused some rank. They may be alive, and other ranks may still
    /// reach them. All must leave them out, or they would not agree on who reports to whom.
    Refusing(Vec<usize>),
    /// Flooded: this rank leads.
    Prepare(usize),
    /// Flooded: this leader proposes this decision.
    Propose(usize, Decision),
    /// To the sender's parent: what the sender's subtree says in this round.
    Report(Round, Box<Tally>),
    /// Flooded: the outcome.
    Conclude(Result<Decision>),
}

/// One round of reports. Later rounds compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Round {
    pub(super) leader: usize,
    pub(super) has_proposal: bool,
}

/// Why a rank does not take part. Of two reasons, the greater holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Absence {
    /// Its port refuses connections, and no rank has evidence that it has ended. It may be going on without us.
    Refusing,
    /// It has left, or is known to have ended.
    Gone,
    /// Its machine does not answer, or it has left for a communicator without us.
    Unreachable,
    Excluded,
}

/// The merged reports of a subtree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(super) absent: BTreeMap<usize, Absence>,
    /// The call that these ranks make. Only the first round has it, and the fields below.
    pub(super) call: String,
    pub(super) value: u64,
    pub(super) notes: BTreeMap<usize, Vec<u8>>,
    /// The proposal of the highest leader that any of them has accepted.
    pub(super) accepted: Option<(usize, Decision)>,
}

impl Tally {
    pub(super) fn note_absence(&mut self, rank: usize, absence: Absence) {
        let known = self.absent.entry(rank).or_insert(absence);
        *known = absence.max(*known);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (&rank, &absence) in &other.absent {
            self.note_absence(rank, absence);
        }
        self.value = self.value.min(other.value);
        self.notes.extend(other.notes.clone());
        let leader_of = |tally: &Self| tally.accepted.as_ref().map(|(leader, _)| *leader);
        if leader_of(other) > leader_of(self) {
            self.accepted.clone_from(&other.accepted);
        }
    }

    /// The ranks that took part must outnumber those that may be going on elsewhere. In a tie, the side that has
    /// the lowest rank wins. Ranks that are gone or excluded count for neither side.
    pub(super) fn check_quorum(&self, leader: usize, size: usize) -> Result<()> {
        let unreachable = self.absent.iter();
        let unreachable = unreachable
            .filter(|(_, absence)| matches!(absence, Absence::Refusing | Absence::Unreachable));
        let unreachable = Vec::from_iter(unreachable.map(|(&rank, _)| rank));
        let present = size.saturating_sub(self.absent.len());
        let Some(&lowest) = unreachable.first() else {
            return Ok(());
        };
        if present > unreachable.len() || present == unreachable.len() && leader < lowest {
            return Ok(());
        }
        Err(Error::Join(format!(
            "{} may be going on without this side of the job, which has only {present} of the {size} ranks; \
             if they are known to be down, exclude them by name in `shrink`",
            name_ranks(unreachable)
        )))
    }
}

/// The error of a caller that the other ranks go on without.
pub(crate) fn left_out(rank: usize) -> Error {
    Error::Invalid(format!(
        "rank {rank} is excluded, and the other ranks go on without it"
    ))
}
