//! What a rank waits for, and chains of waiting ranks. [`stall`](super::stall) finds the chains.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::control::history::Record;
use crate::types::call::Call;

/// The most waits that a trace spells out.
const LONGEST_CHAIN: usize = 8;

/// One thing that a rank is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub peer: usize,
    /// The collective's sequence number; `None` for a send or a receive.
    pub collective: Option<u64>,
    pub call: Call,
}

impl Wait {
    fn is_in_the_same_call(&self, other: &Self) -> bool {
        self.collective == other.collective && self.call == other.call
    }
}

impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} in ", self.peer)?;
        match self.collective {
            Some(sequence) => write!(f, "collective #{sequence}, {}", self.call),
            None => self.call.fmt(f),
        }
    }
}

/// What this rank's callers are doing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Activity {
    /// Traces follow the first of these.
    pub waits: Vec<Wait>,
    /// How long ago a call last moved data.
    pub idle: Duration,
    /// The error of its last call, if that call was refused for its arguments.
    pub refusal: Option<String>,
}

/// What a rank says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(super) record: Record,
    pub(super) wait: Option<Wait>,
    /// How long ago it last began a collective or moved data.
    pub(super) idle: Duration,
    pub(super) refusal: Option<String>,
}

/// A chain of waiting ranks, as seen from its first rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Trace {
    /// The first wait, the last, and those at which the call changes.
    pub(super) chain: Vec<Wait>,
    pub(super) length: usize,
    pub(super) end: ChainEnd,
    /// How long no rank on the chain has made progress.
    pub(super) all_idle: Duration,
    /// If the last rank has not begun the call: how long it, and the rank that waits for it, have been idle.
    /// Progress elsewhere on the chain cannot help then.
    pub(super) end_absent: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ChainEnd {
    /// None has been found yet. This rank started the trace.
    Open(usize),
    /// The chain leads back to this rank.
    Cycle(usize),
    /// The last rank waits for nobody. `state` says what it does.
    Rank { state: String, was_refused: bool },
}

impl Trace {
    /// The wait that the chain starts with.
    pub fn first(&self) -> Option<Wait> {
        self.chain.first().copied()
    }

    /// How long the chain had been stuck when the trace was made. Slow progress on it gives a short time.
    pub fn stuck_for(&self) -> Duration {
        self.all_idle.max(self.end_absent)
    }

    /// Whether the chain shows a mistake in the program, and not just a slow rank.
    pub fn shows_a_mistake(&self) -> bool {
        match self.end {
            ChainEnd::Open(_) => false,
            ChainEnd::Cycle(_) => true,
            ChainEnd::Rank { was_refused, .. } => was_refused,
        }
    }

    /// The rank that holds the chain up.
    pub fn straggler(&self) -> Option<usize> {
        let wait = match self.end {
            ChainEnd::Rank { .. } => self.chain.last(),
            ChainEnd::Open(_) | ChainEnd::Cycle(_) => self.chain.first(),
        };
        wait.map(|wait| wait.peer)
    }

    pub(super) fn prepend(&mut self, wait: Wait) {
        let is_repeated = self.chain.len() > 1 && self.chain[0].is_in_the_same_call(&wait);
        if is_repeated || self.chain.len() >= LONGEST_CHAIN {
            self.chain.remove(0);
        }
        self.chain.insert(0, wait);
        self.length = self.length.saturating_add(1);
    }
}

impl std::fmt::Display for Trace {
    /// Continues a sentence that begins "rank 0 waits for".
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut previous: Option<&Wait> = None;
        for wait in &self.chain {
            match previous.replace(wait) {
                None => write!(f, "{wait}")?,
                Some(previous) if previous.is_in_the_same_call(wait) => {
                    write!(f, ", and through it for rank {}", wait.peer)?;
                }
                Some(_) => write!(f, ", which waits for {wait}")?,
            }
        }
        match (&self.end, previous) {
            (ChainEnd::Rank { state, .. }, Some(last)) => write!(f, "; rank {} {state}", last.peer),
            (ChainEnd::Cycle(_), _) => {
                f.write_str("; they wait for each other, so their calls are in different orders")
            }
            _ => Ok(()),
        }
    }
}
