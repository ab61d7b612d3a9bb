//! Captures, and the graphs that they make.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::ThreadId;

use crate::handles::{Device, Handle};
use crate::host_functions::UserObject;
use crate::work::Work;

/// `CUstreamCaptureMode`: whose captures forbid a thread to allocate or synchronise.
pub const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

thread_local! {
    pub static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub enum Node {
    Work(Work),
    /// A record or wait with the "external" flag, which acts on the event itself at each launch.
    Record(Handle),
    Wait(Handle),
}

pub struct Vertex {
    pub node: Node,
    pub device: Device,
    pub stream: Handle,
    /// Indices of earlier vertices.
    pub after: BTreeSet<usize>,
}

#[derive(Default)]
pub struct Graph {
    pub vertices: Vec<Vertex>,
    /// Its references to user objects. An instance of the graph shares them, and so does each launch.
    pub objects: Vec<Arc<UserObject>>,
}

pub struct Capture {
    pub graph: Graph,
    pub origin: Handle,
    pub thread: ThreadId,
    pub mode: u32,
    pub invalidated: Cell<bool>,
}

/// A point in a capture: the vertices that whatever comes next depends on.
#[derive(Clone)]
pub struct Position {
    pub capture: Handle,
    pub after: BTreeSet<usize>,
}
