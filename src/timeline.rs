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

use serde::Serialize;
use serde_json::value::RawValue;

use crate::log::LimitedFile;
use crate::plan::job::{Job, OrderingQueue};
use crate::types::call::Memory;
use crate::types::error::{Error, Result};

/// The calls that one file holds, in about 300 MB.
const MOST_CALLS: u64 = 1_000_000;

/// How the name of a rank's file ends. It starts with the communicator's number, `-rank-` and the rank.
pub const FILE_SUFFIX: &str = ".trace.json";

/// The category of the collectives that no rank can finish before all have begun.
pub const ALL_RANKS_NEEDED: &str = "meeting";

/// An event, without its time and track.
#[derive(Clone, Default, Serialize)]
struct Event {
    #[serde(rename = "ph")]
    phase: char,
    #[serde(rename = "cat", skip_serializing_if = "Option::is_none")]
    category: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// It pairs the two ends of an asynchronous event.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Details>,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
enum Details {
    Communicator { name: String },
    Rank { name: String, host: String },
    Call { sequence: u64, call: String },
}

/// The format's process stands for a communicator, and its thread for a rank.
#[derive(Clone, Copy, Serialize)]
struct Track {
    pid: u64,
    tid: usize,
}

#[derive(Serialize)]
struct Line<'a> {
    /// Microseconds since 1970, with three decimals. That is more digits than an `f64` holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    ts: Option<Box<RawValue>>,
    #[serde(flatten)]
    track: Track,
    #[serde(flatten)]
    event: &'a Event,
}

impl Line<'_> {
    /// Writes `separator` and the event in one system call.
    fn append_to(&self, mut file: &LimitedFile, separator: u8) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(256);
        bytes.push(separator);
        serde_json::to_writer(&mut bytes, self)?;
        bytes.push(b'\n');
        file.write_all(&bytes)
    }
}

/// One rank's timeline.
pub(crate) struct Timeline {
    file: LimitedFile,
    rank: usize,
    track: Track,
    /// When it was created, on the steady clock and on the wall clock. Ranks have only the latter in common.
    created: Instant,
    created_since_1970: Duration,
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
        let path = directory.join(format!("{communicator:016x}-rank-{rank}{FILE_SUFFIX}"));
        let track = Track {
            pid: communicator % (1 << 20) + (1 << 20),
            tid: rank + 1,
        };
        let name_track = |file: &LimitedFile, separator, what: &str, details| {
            let event = &Event {
                phase: 'M',
                name: Some(what.into()),
                args: Some(details),
                ..Event::default()
            };
            Line {
                ts: None,
                track,
                event,
            }
            .append_to(file, separator)
        };
        let open = || -> io::Result<LimitedFile> {
            std::fs::create_dir_all(directory)?;
            let file = File::options().append(true).create_new(true).open(&path)?;
            let file = LimitedFile::new(file);
            let name = format!("rank {rank} on {host}");
            let host = host.into();
            name_track(&file, b'[', "thread_name", Details::Rank { name, host })?;
            let name = format!("communicator of {size} ranks");
            name_track(&file, b',', "process_name", Details::Communicator { name })?;
            Ok(file)
        };
        let doing = format!("write {} for RINGFOLD_TRACE", path.display());
        Ok(Self {
            file: open().map_err(Error::system(&doing))?,
            rank,
            track,
            created: Instant::now(),
            created_since_1970: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            calls: AtomicU64::new(0),
            most_calls: MOST_CALLS,
        })
    }

    /// Records the start of a job that has its sequence number.
    #[cold]
    pub fn begin(self: &Arc<Self>, job: &Job) -> Option<Box<Span>> {
        let number = self.calls.fetch_add(1, Relaxed);
        if number == self.most_calls {
            self.write(&Event {
                phase: 'i',
                name: Some("the timeline is full".into()),
                ..Event::default()
            });
        }
        if number >= self.most_calls {
            return None;
        }
        let on_host = job.call.memory == Memory::Host;
        let verb = if on_host { "" } else { "enqueue " };
        let transfer = match job.ordering_queue {
            OrderingQueue::Collective => None,
            OrderingQueue::Send(peer) => Some(format!("send to {peer}")),
            OrderingQueue::Receive(peer) => Some(format!("receive from {peer}")),
            OrderingQueue::Local => Some("send to itself".to_owned()),
        };
        let mut end = Event::default();
        let mut begin = Event::default();
        if let Some(transfer) = transfer {
            // Sends and receives overlap freely, so they are the format's asynchronous events.
            end.phase = 'e';
            end.category = Some("transfer");
            end.name = Some(format!("rank {}: {verb}{transfer}", self.rank));
            end.id = Some(format!("{:#x}", (self.rank as u64) << 32 | number));
            begin.clone_from(&end);
            begin.phase = 'b';
        } else {
            let collective = job.call.collective;
            let waits_for_all =
                collective.needs_every_rank() && on_host && !job.plan.steps().is_empty();
            begin.phase = 'B';
            begin.category = Some(if waits_for_all {
                ALL_RANKS_NEEDED
            } else {
                "collective"
            });
            begin.name = Some(format!("{verb}{collective}"));
            end.phase = 'E';
        }
        begin.args = Some(Details::Call {
            sequence: job.number.sequence,
            call: format!("{:#}", job.call),
        });
        self.write(&begin);
        let timeline = Arc::clone(self);
        Some(Box::new(Span { timeline, end }))
    }

    /// A full disk, or the limit on a file's size, ends the timeline, and not the job.
    fn write(&self, event: &Event) {
        let now = self.created_since_1970 + self.created.elapsed();
        let micros = format!("{}.{:03}", now.as_micros(), now.subsec_nanos() % 1000);
        let line = Line {
            ts: RawValue::from_string(micros).ok(),
            track: self.track,
            event,
        };
        if let Err(error) = line.append_to(&self.file, b',') {
            self.calls.store(self.most_calls + 1, Relaxed);
            tracing::warn!(rank = self.rank, "the timeline ends here: {error}");
        }
    }
}

/// A call in progress. Dropping it records the end.
pub(crate) struct Span {
    timeline: Arc<Timeline>,
    end: Event,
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
        let host = "a \"host\"\n";
        let timeline = Timeline::create(&directory, 7, 0, 1, host).unwrap();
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
        let events: Vec<serde_json::Value> = serde_json::from_str(&(text + "]")).unwrap();
        assert_eq!(events[0]["args"]["host"], host);
        assert_eq!(events[8]["name"], "the timeline is full");
    }
}
