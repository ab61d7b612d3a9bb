//! What ranks send each other over the control connections.

use serde::{Deserialize, Serialize};

use crate::bootstrap::purpose::RankAddress;
use crate::control::membership::Message;
use crate::control::shared::Topic;

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::control) struct Envelope {
    pub from: RankAddress,
    pub to: RankAddress,
    pub body: Body,
}

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::control) enum Body {
    Membership(Message),
    /// Asks the higher rank of a pair, which is the one that dials, for a data connection.
    WantConnection(ConnectionRequest),
    /// For the receiver's caller, which is forming a communicator.
    Mail(Topic, Vec<u8>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::control) struct ConnectionRequest {
    pub channel: u8,
    /// The length of the segment, if the two ranks share memory.
    pub bytes: u64,
    pub shares_memory: bool,
}
