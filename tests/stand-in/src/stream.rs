//! Streams and events.

use std::thread::ThreadId;

use crate::capture::Position;
use crate::handles::{Device, Handle};
use crate::queues::Mark;

pub const LEGACY: Handle = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The NULL stream. It and the blocking streams of its context wait for each other.
    Legacy,
    PerThread(ThreadId),
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub device: Device,
    pub role: Role,
    pub last: Option<Mark>,
    pub capture: Option<Position>,
}

pub struct Event {
    pub device: Device,
    pub timed: bool,
    pub record: Record,
}

#[derive(Clone)]
pub enum Record {
    Never,
    Queued(Mark),
    Captured(Position),
}

impl Stream {
    pub fn new(device: Device, role: Role) -> Self {
        Self {
            device,
            role,
            last: None,
            capture: None,
        }
    }

    pub fn implicitly_follows(&self, other: &Stream) -> bool {
        let roles = [self.role, other.role];
        self.device == other.device
            && roles.contains(&Role::Legacy)
            && !roles.contains(&Role::NonBlocking)
    }
}
