//! What each piece of work on a stream must come after.

use std::thread::{self};

use super::state::Driver;
use crate::capture::Node;
use crate::handles::Handle;
use crate::queues::Mark;
use crate::status::{Result, Status, require};
use crate::stream::{LEGACY, Record, Role, Stream};
use crate::work::Work;

const PER_THREAD: Handle = 2;

impl Driver {
    /// The stream that the caller means by `handle`. The special handles depend on the calling thread.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let role = match handle {
            0 | LEGACY => Role::Legacy,
            PER_THREAD => Role::PerThread(thread::current().id()),
            _ => {
                let device = self.streams.find(handle)?.device;
                return self.healthy(device).map(|_| handle);
            }
        };
        let device = self.current()?;
        let existing = self
            .streams
            .iter()
            .find(|(_, stream)| (stream.device, stream.role) == (device, role));
        Ok(existing
            .map(|(handle, _)| *handle)
            .unwrap_or_else(|| self.streams.add(Stream::new(device, role))))
    }

    /// What the next work on a stream that is not capturing must come after.
    pub fn predecessors(&mut self, handle: Handle) -> Result<Vec<Mark>> {
        let stream = &self.streams[&handle];
        if let Some(position) = &stream.capture {
            let reason =
                "a capturing stream cannot synchronise, be queried, allocate or launch a graph";
            return Err(self.invalidate(position.capture, Status::CaptureUnsupported, reason));
        }
        let earlier = || {
            self.streams
                .values()
                .filter(|other| stream.implicitly_follows(other))
                .chain([stream])
        };
        if let Some(capture) = earlier().find_map(|other| Some(other.capture.as_ref()?.capture)) {
            let reason = "the legacy stream was used while a blocking stream is capturing";
            return Err(self.invalidate(capture, Status::CaptureImplicit, reason));
        }
        Ok(earlier().filter_map(|other| other.last.clone()).collect())
    }

    /// Queues `work` on a stream that is not capturing, to run after the stream's own work and `also`.
    pub fn append(&mut self, stream: Handle, also: Vec<Mark>, work: Work) -> Result<Mark> {
        let after = [self.predecessors(stream)?, also].concat();
        let end = self.enqueue(self.streams[&stream].device, stream, after, work);
        self.streams.find(stream)?.last = Some(end.clone());
        Ok(end)
    }

    /// Queues `work`, or adds it to the graph that the stream is capturing.
    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        if self.is_capturing(stream) {
            self.capture(stream, Node::Work(work))
        } else {
            self.append(stream, Vec::new(), work).map(drop)
        }
    }

    pub fn is_capturing(&self, stream: Handle) -> bool {
        self.streams[&stream].capture.is_some()
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Result {
        let Stream {
            device, capture, ..
        } = &self.streams[&stream];
        let home = self.events.find(event)?.device;
        require!(
            home == *device,
            InvalidHandle,
            "an event of device {home} on a stream of device {device}"
        );
        self.events.find(event)?.record = match capture {
            Some(position) => Record::Captured(position.clone()),
            None => Record::Queued(self.append(stream, Vec::new(), Work::Nothing)?),
        };
        Ok(())
    }

    /// Makes the stream wait for the event's present record, whatever is recorded later.
    pub fn wait_event(&mut self, stream: Handle, event: Handle) -> Result {
        match (
            self.events.find(event)?.record.clone(),
            &self.streams[&stream].capture,
        ) {
            (Record::Never, _) => Ok(()),
            (Record::Captured(position), _) => self.join_capture(stream, position),
            (Record::Queued(mark), None) => {
                self.append(stream, vec![mark], Work::Nothing).map(drop)
            }
            (Record::Queued(_), Some(position)) => {
                let reason = "a capturing stream waits for an event recorded outside the capture";
                Err(self.invalidate(position.capture, Status::CaptureIsolation, reason))
            }
        }
    }
}
