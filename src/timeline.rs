//! The timeline that `RINGFOLD_TRACE` asks for: a file for each rank, in the Trace Event Format.
//!
//! Each event is one line, written at once. So nothing gathers in memory, and a rank that hangs or is
//! killed leaves a whole file, whose last call has no end. The format lets the array stay open.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use crate::plan::job::{Job, OrderingQueue};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

/// The calls that one file holds, in about 300 MB.
const MOST_CALLS: u64 = 1_000_000;

/// How the name of a rank's file ends.
pub(crate) const SUFFIX: &str = ".trace.json";

/// The category of the collectives that no rank can finish before all have begun.
pub(crate) const MEETING: &str = "meeting";

/// One rank's timeline. Its communicator is a process there, and it is a thread of that.
pub(crate) struct Timeline {
    file: File,
    rank: usize,
    /// The fields that place an event on this rank's track.
    track: String,
    /// One moment on the steady clock and on the wall clock, which is what ranks have in common.
    origin: (Instant, Duration),
    calls: AtomicU64,
    most_calls: u64,
}

impl Timeline {
    /// `communicator` is a number that all its ranks share, and no other communicator has.
    pub fn create(
        directory: &Path,
        communicator: u64,
        rank: usize,
        size: usize,
        host: &str,
    ) -> Result<Self> {
        let path = directory.join(format!("{communicator:016x}-rank-{rank}{SUFFIX}"));
        let (pid, tid) = (communicator % (1 << 20) + (1 << 20), rank + 1);
        let track = format!(r#""pid":{pid},"tid":{tid}"#);
        let host = host.replace(|c: char| c.is_control() || c == '"' || c == '\\', "?");
        let head = [
            format!(
                r#"[{{"ph":"M","name":"thread_name",{track},"args":{{"name":"rank {rank} on {host}","host":"{host}"}}}}"#
            ),
            format!(
                r#",{{"ph":"M","name":"process_name",{track},"args":{{"name":"communicator of {size} ranks"}}}}"#
            ),
        ];
        let open = || -> io::Result<File> {
            std::fs::create_dir_all(directory)?;
            let mut file = File::options().append(true).create_new(true).open(&path)?;
            writeln!(file, "{}", head.join("\n")).map(|()| file)
        };
        let file = open().map_err(Error::system(&format!(
            "write {} for RINGFOLD_TRACE",
            path.display()
        )))?;
        let origin = (
            Instant::now(),
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        );
        Ok(Self {
            file,
            rank,
            track,
            origin,
            calls: AtomicU64::new(0),
            most_calls: MOST_CALLS,
        })
    }

    /// Records the start of a job that has its sequence number.
    #[cold]
    pub fn begin(self: &Arc<Self>, job: &Job) -> Option<Box<Span>> {
        let number = self.calls.fetch_add(1, Relaxed);
        if number >= self.most_calls {
            if number == self.most_calls {
                self.write(r#""ph":"i","name":"the timeline is full""#);
            }
            return None;
        }
        let Job { call, sequence, .. } = job;
        let (rank, on_host) = (self.rank, call.memory == Memory::Host);
        let verb = if on_host { "" } else { "enqueue " };
        let details = format!(r#""args":{{"sequence":{sequence},"call":"{call:#}"}}"#);
        let transfer = match job.ordering_queue {
            OrderingQueue::Collective => None,
            OrderingQueue::Send(peer) => Some(format!("send to {peer}")),
            OrderingQueue::Receive(peer) => Some(format!("receive from {peer}")),
            OrderingQueue::Local => Some("send to itself".to_owned()),
        };
        // Sends and receives overlap freely, so they are the format's asynchronous events.
        let end = if let Some(what) = transfer {
            let id = (rank as u64) << 32 | number;
            let label =
                format!(r#""cat":"transfer","name":"rank {rank}: {verb}{what}","id":"{id:#x}""#);
            self.write(&format!(r#""ph":"b",{label},{details}"#));
            format!(r#""ph":"e",{label}"#)
        } else {
            let collective = call.collective;
            let needs_all = collective.needs_every_rank();
            let meets = needs_all && on_host && !job.plan.steps().is_empty();
            let category = if meets { MEETING } else { "collective" };
            self.write(&format!(
                r#""ph":"B","cat":"{category}","name":"{verb}{collective}",{details}"#
            ));
            r#""ph":"E""#.to_owned()
        };
        Some(Box::new(Span {
            timeline: Arc::clone(self),
            end,
        }))
    }

    /// A disk that is full ends the timeline, and not the job.
    fn write(&self, fields: &str) {
        let now = self.origin.1 + self.origin.0.elapsed();
        let (micros, nanos, track) = (now.as_micros(), now.subsec_nanos() % 1000, &self.track);
        let line = format!(",{{\"ts\":{micros}.{nanos:03},{track},{fields}}}\n");
        if let Err(error) = (&self.file).write_all(line.as_bytes()) {
            self.calls.store(self.most_calls + 1, Relaxed);
            tracing::warn!(rank = self.rank, "the timeline ends here: {error}");
        }
    }
}

/// A call in progress. Dropping it records the end.
pub(crate) struct Span {
    timeline: Arc<Timeline>,
    end: String,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.timeline.write(&self.end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_timeline_says_so_and_stops_growing() {
        let directory =
            std::env::temp_dir().join(format!("ringfold-timeline-{}", std::process::id()));
        let timeline = Timeline::create(&directory, 7, 0, 1, "a \"host\"\n").unwrap();
        let timeline = Arc::new(Timeline {
            most_calls: 3,
            ..timeline
        });
        (0..10).for_each(|_| drop(timeline.begin(&Job::blank())));
        let text =
            std::fs::read_to_string(directory.join("0000000000000007-rank-0.trace.json")).unwrap();
        drop(timeline);
        std::fs::remove_dir_all(directory).unwrap();
        assert_eq!(text.lines().count(), 2 + 2 * 3 + 1, "{text}");
        assert!(
            text.contains("rank 0 on a ?host??") && text.ends_with("\"the timeline is full\"}\n")
        );
    }
}
