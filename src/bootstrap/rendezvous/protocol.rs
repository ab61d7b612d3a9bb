//! What the rendezvous and its clients say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bootstrap::peer_info::Contact;
use crate::types::error::Error;

/// How long a wait lasts before it is worth a warning.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(60);
/// How often a rank that is forming a communicator checks whether it has been cancelled.
pub(crate) const CANCEL_TICK: Duration = Duration::from_millis(50);

/// Who a process is in the communicator that is being formed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// A rank of a job that is starting.
    Founder { rank: usize, size: usize },
    /// A rank of a running job that grows to `size`.
    Member {
        rank: usize,
        size: usize,
        growth: Growth,
    },
    /// A process that wants to join a running job, at this rank or at any.
    Newcomer { rank: Option<usize> },
}

/// One attempt of one communicator to grow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Growth {
    /// A number that all its ranks share.
    pub communicator: u64,
    pub attempt: u32,
    /// How many of its ranks take part.
    pub members: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// A process is here, and will wait for the others for `timeout`.
    Arrival {
        role: Role,
        timeout: Duration,
        contact: Contact,
    },
    /// A member of a running job wants to know how many newcomers wait, now and whenever that changes.
    Watch,
    /// The sender has its communicator.
    Done,
    /// The sender gives up.
    Failure(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Admitted(Admission),
    Failure(Error),
    /// To a watching member: so many newcomers wait.
    Newcomers(usize),
    /// To a newcomer: whether any rank of a job is connected to the rendezvous.
    JobIsPresent(bool),
}

/// What a process learns when all have come.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub rank: usize,
    pub size: usize,
    pub neighbours: Vec<(usize, Contact)>,
    /// If a running job grows: its lowest rank, which tells the newcomers when the members have agreed.
    pub sponsor: Option<usize>,
}
