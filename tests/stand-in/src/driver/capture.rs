//! Stream capture, and the replay of the graphs that it makes.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::{self};

use super::state::Driver;
use crate::capture::{Capture, GLOBAL, Graph, Node, Position, RELAXED, THREAD_MODE, Vertex};
use crate::handles::Handle;
use crate::queues::Mark;
use crate::status::{Result, Status, require};
use crate::stream::{Record, Role};
use crate::work::Work;

impl Driver {
    pub fn begin_capture(&mut self, origin: Handle, mode: u32) -> Result {
        let stream = self.streams.find(origin)?;
        require!(
            stream.role != Role::Legacy,
            CaptureUnsupported,
            "the legacy stream cannot be captured"
        );
        require!(
            stream.capture.is_none(),
            IllegalState,
            "the stream is capturing already"
        );
        let thread = thread::current().id();
        let invalidated = Cell::new(false);
        let capture = self.captures.add(Capture {
            graph: Graph::default(),
            origin,
            thread,
            mode,
            invalidated,
        });
        stream.capture = Some(Position {
            capture,
            after: BTreeSet::new(),
        });
        Ok(())
    }

    /// Adds a node at the position of a capturing stream.
    pub fn capture(&mut self, handle: Handle, node: Node) -> Result {
        let stream = self.streams.find(handle)?;
        let position = stream.capture.as_mut().ok_or(Status::IllegalState)?;
        let capture = self.captures.find(position.capture)?;
        require!(
            !capture.invalidated.get(),
            CaptureInvalidated,
            "an earlier error invalidated the capture"
        );
        let after = std::mem::replace(&mut position.after, [capture.graph.vertices.len()].into());
        capture.graph.vertices.push(Vertex {
            node,
            device: stream.device,
            stream: handle,
            after,
        });
        Ok(())
    }

    /// A wait for a captured event, which draws the stream into that capture.
    pub fn join_capture(&mut self, stream: Handle, event: Position) -> Result {
        require!(
            self.captures.contains_key(&event.capture),
            InvalidValue,
            "the event's capture has ended"
        );
        let stream = self.streams.find(stream)?;
        if stream.role == Role::Legacy {
            return Err(self.invalidate(
                event.capture,
                Status::CaptureImplicit,
                "the legacy stream cannot join",
            ));
        }
        let position = stream.capture.get_or_insert_with(|| event.clone());
        if position.capture != event.capture {
            return Err(self.invalidate(
                event.capture,
                Status::CaptureMerge,
                "the event is of another capture",
            ));
        }
        position.after.extend(event.after);
        Ok(())
    }

    /// The graph takes over the handle of its capture.
    pub fn end_capture(&mut self, origin: Handle) -> Result<Handle> {
        let Some(end) = self.streams[&origin].capture.clone() else {
            return Err(Status::IllegalState.because("the stream is not capturing"));
        };
        let capture = self.captures.find(end.capture)?;
        require!(
            capture.origin == origin,
            CaptureUnmatched,
            "the capture began on another stream"
        );
        let own = capture.mode == RELAXED || capture.thread == thread::current().id();
        require!(
            own,
            CaptureWrongThread,
            "the capture began on another thread"
        );

        let Capture {
            graph, invalidated, ..
        } = self.captures.take(end.capture)?;
        for stream in self.streams.values_mut() {
            stream
                .capture
                .take_if(|position| position.capture == end.capture);
        }
        require!(
            !invalidated.get(),
            CaptureInvalidated,
            "an earlier error invalidated the capture"
        );
        let followed: BTreeSet<_> = graph
            .vertices
            .iter()
            .flat_map(|vertex| &vertex.after)
            .chain(&end.after)
            .collect();
        require!(
            followed.len() == graph.vertices.len(),
            CaptureUnjoined,
            "a forked stream has not rejoined"
        );
        self.graphs.insert(end.capture, Arc::new(graph));
        Ok(end.capture)
    }

    /// Invalidates a capture and returns the error to report.
    pub fn invalidate(&self, capture: Handle, status: Status, reason: &str) -> Status {
        if let Some(capture) = self.captures.get(&capture) {
            capture.invalidated.set(true);
        }
        status.because(reason)
    }

    /// Refuses a call that cuda.h terms "potentially unsafe" if some capture's mode forbids it.
    pub fn forbid_during_capture(&self) -> Result {
        let forbids = |capture: &Capture| match THREAD_MODE.get() {
            RELAXED => false,
            _ if capture.thread == thread::current().id() => capture.mode != RELAXED,
            mode => mode == GLOBAL && capture.mode == GLOBAL,
        };
        let reason = "this thread may not allocate, free, query or synchronise during the capture";
        match self.captures.iter().find(|(_, capture)| forbids(capture)) {
            Some((capture, _)) => {
                Err(self.invalidate(*capture, Status::CaptureUnsupported, reason))
            }
            None => Ok(()),
        }
    }

    /// Queues a graph's nodes. Its branches run in any order, but its launches run one at a time.
    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Result {
        let (graph, previous) = self
            .executables
            .find(executable)
            .map(|(g, end)| (Arc::clone(g), end.clone()))?;
        let start = self.append(stream, Vec::from_iter(previous), Work::Nothing)?;
        let mut ends: Vec<Mark> = Vec::new();
        for vertex in &graph.vertices {
            let mut after: Vec<_> = vertex
                .after
                .iter()
                .map(|&i| ends[i].clone())
                .chain([start.clone()])
                .collect();
            if let Node::Wait(event) = vertex.node
                && let Record::Queued(mark) = &self.events.find(event)?.record
            {
                after.push(mark.clone());
            }
            let work = if let Node::Work(work) = &vertex.node {
                work.clone()
            } else {
                Work::Nothing
            };
            let branch = executable << 32 | vertex.stream;
            let end = self.enqueue(vertex.device, branch, after, work);
            if let Node::Record(event) = vertex.node {
                self.events.find(event)?.record = Record::Queued(end.clone());
            }
            ends.push(end);
        }
        let end = self.append(
            stream,
            ends,
            Work::Retain {
                _objects: graph.objects.clone(),
            },
        )?;
        self.executables.find(executable)?.1 = Some(end);
        Ok(())
    }
}
