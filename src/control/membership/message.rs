//! What the state machines of two ranks send each other, and what a state machine asks of the control thread.

use serde::{Deserialize, Serialize};

use super::trace::{Status, Trace};
use super::vote::{Decision, Step};
use crate::control::history::{History, Record};
use crate::types::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// What the sender has called lately. The receiver compares that with its own calls.
    Status(Status),
    /// The same, from a rank that wants the receiver's status in return.
    Inquiry(Status),
    /// Why the sender is waiting. It goes to the ranks that wait for the sender.
    Trace(Trace),
    /// Flooded: the error that has ended the communicator.
    Failure(Error),
    /// The sender is no neighbour, but wants to be told when the receiver leaves.
    Watching,
    /// The sender has left.
    Goodbye(Goodbye),
    /// Flooded once for a rank that has left, and once for one that has ended. Later departures are known only
    /// to the ranks that they concern, or the end of a job would cost n² messages.
    FirstDeparture(usize, Departure),
    /// Flooded: the machines of these ranks do not answer.
    Unreachable(Vec<usize>),
    /// A step of the agreement with this number.
    Agreement(u32, Step),
}

/// What a rank says when it leaves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Goodbye {
    /// Its last calls. `None` if it left so long ago that its process has forgotten them.
    pub record: Option<Record>,
    /// The agreement that gave it a new communicator in place of this one.
    pub successor: Option<(u32, Decision)>,
}

/// How a rank came to be gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Departure {
    Left(Goodbye),
    /// Its connections have ended, and its port refuses new ones.
    Ended {
        /// Whether it said no goodbye first. Only a neighbour can know that.
        is_abrupt: bool,
        /// Whether its process is known to have ended. If not, a firewall may have cut it off.
        is_confirmed: bool,
    },
    /// Its machine does not answer, so it may still be running.
    Unreachable,
}

impl Departure {
    pub fn record(&self) -> Option<&Record> {
        match self {
            Self::Left(goodbye) => goodbye.record.as_ref(),
            Self::Ended { .. } | Self::Unreachable => None,
        }
    }

    /// Whether it has ended, and may have told its neighbours why.
    pub fn is_unexplained(&self) -> bool {
        matches!(self, Self::Ended { is_abrupt, .. } if !is_abrupt)
    }

    /// Whether it has ended without a goodbye.
    pub fn is_abrupt(&self) -> bool {
        matches!(self, Self::Ended { is_abrupt, .. } if *is_abrupt)
    }

    /// Whether it may still be running, beyond a firewall or a broken link.
    pub fn may_be_running(&self) -> bool {
        match self {
            Self::Left(_) => false,
            Self::Ended { is_confirmed, .. } => !is_confirmed,
            Self::Unreachable => true,
        }
    }

    /// The error of `rank`, which needs something more of `peer`, which has departed in this way.
    pub fn explain(&self, rank: usize, history: &History, peer: usize) -> Error {
        let record = self.record();
        if let Some(mismatch) = record.and_then(|record| history.compare(rank, peer, record)) {
            return mismatch;
        }
        let cause = match self {
            Self::Left(_) => {
                let last = record.map_or(String::new(), |it| format!("; {}", it.describe_last()));
                format!("it left while rank {rank} still needed it{last}")
            }
            Self::Ended { .. } if self.is_unexplained() => {
                format!("it left, or its process ended, while rank {rank} still needed it")
            }
            Self::Ended { .. } if self.may_be_running() => {
                "its port refuses connections; its process has ended, or a firewall has cut it off"
                    .to_owned()
            }
            Self::Ended { .. } => {
                "its process ended without a goodbye; it crashed, exited or was killed".to_owned()
            }
            Self::Unreachable => "its machine does not answer".to_owned(),
        };
        Error::Lost { rank: peer, cause }
    }
}

/// What the state machine wants done, or has found out.
#[derive(Debug)]
pub(crate) enum Action {
    Send(usize, Message),
    /// From now on, report if this rank's process ends or its machine falls silent.
    Watch(usize),
    /// The communicator has ended. The messages that tell the neighbours come before this action.
    Failed(Error),
    Departed(usize, Departure),
    /// A departure has become known to all ranks. The calls that are waiting may need the departed rank.
    FirstDeparture,
    /// A peer has answered. It has begun so many collectives.
    Heard(usize, u64),
    /// A chain of waiting ranks has been followed to its end.
    Traced(Trace),
    /// Some rank has entered the agreement with this number.
    Begun(u32),
    Decided(u32, Result<Decision>),
}
