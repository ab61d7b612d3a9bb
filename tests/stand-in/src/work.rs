//! The things that a stream can be asked to do.
//!
//! Work holds addresses and looks them up only when it runs, so memory freed too early is a fault.

use std::sync::Arc;

use crate::host_functions::{HostFunction, UserObject};
use crate::ptx;

#[derive(Clone)]
pub enum Work {
    /// Only holds a place in the order: an event's record, or a wait for one.
    Nothing,
    /// The end of a graph's launch, until which its user objects live.
    Retain {
        _objects: Vec<Arc<UserObject>>,
    },
    Kernel(Arc<ptx::Launch>),
    Copy {
        to: End,
        from: End,
        len: usize,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
    Wait(Flag, Test),
    Write(Flag),
    /// The place in a stream from which a pool's allocation may be used.
    Allocate(u64),
    Free(u64),
    Host(HostFunction),
}

/// One end of a copy.
#[derive(Clone)]
pub enum End {
    /// Device memory or pinned host memory.
    Known(u64),
    /// Pageable memory, whose owner is blocked until the copy is done.
    Pageable(u64),
    /// What pageable memory held when the copy was asked for.
    Staged(Arc<[u8]>),
}

/// A word of 4 or 8 bytes, and the value to test it against or to store in it.
#[derive(Clone, Copy)]
pub struct Flag {
    pub address: u64,
    pub size: usize,
    pub value: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Test {
    AtLeast,
    Equal,
    And,
    Nor,
}
