//! Finds conflicting uses of device memory that no stream, event or flag puts in order.
//!
//! Tasks are numbered in the order in which they end. Each carries a clock of the tasks that it is
//! sure to follow. The host is not watched, so it is taken to have seen all that had run when it queued a
//! task, or when it (or another process) released a wait.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::handles::Handle;

/// How many tasks are remembered.
const HISTORY: usize = 256;

#[derive(Clone, Default)]
pub struct Clock {
    /// Every task up to this one.
    floor: u64,
    /// And the tasks of each stream up to this one.
    streams: BTreeMap<Handle, u64>,
}

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.floor = self.floor.max(other.floor);
        for (&stream, &number) in &other.streams {
            self.streams
                .entry(stream)
                .and_modify(|known| *known = number.max(*known))
                .or_insert(number);
        }
        self.streams.retain(|_, number| *number > self.floor);
    }
}

/// The device addresses that a task reads, and those that it writes.
#[derive(Default)]
pub struct Footprint {
    /// The reads, and then the writes.
    ranges: [Vec<Range<u64>>; 2],
    /// Whether the task is a kernel with strong accesses. Two such kernels may order themselves by flags.
    pub uses_flags: bool,
}

impl Footprint {
    #[inline]
    pub fn add(&mut self, address: u64, len: u64, writes: bool) {
        let ranges = &mut self.ranges[usize::from(writes)];
        match ranges.last_mut() {
            Some(last) if last.end == address => last.end += len,
            _ => ranges.push(address..address + len),
        }
    }

    fn is_empty(&self) -> bool {
        self.ranges.iter().all(Vec::is_empty)
    }

    /// Leaves the ranges in order and apart.
    fn merge(&mut self) {
        for ranges in &mut self.ranges {
            ranges.sort_unstable_by_key(|range| range.start);
            ranges.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                kept.end = if touches {
                    kept.end.max(next.end)
                } else {
                    kept.end
                };
                touches
            });
        }
    }

    /// An address that both use and one writes.
    fn conflict(&self, other: &Self) -> Option<u64> {
        if self.uses_flags && other.uses_flags {
            return None;
        }
        let overlap = |ours: &[Range<u64>], theirs: &[Range<u64>]| {
            ours.iter().find_map(|range| {
                let next = theirs.get(theirs.partition_point(|other| other.end <= range.start))?;
                (next.start < range.end).then_some(next.start.max(range.start))
            })
        };
        [(1, 1), (1, 0), (0, 1)]
            .into_iter()
            .find_map(|(ours, theirs)| overlap(&self.ranges[ours], &other.ranges[theirs]))
    }
}

#[derive(Default)]
pub struct Races {
    /// The number of the last task that has run.
    latest: u64,
    /// Recent tasks that used device memory: number, stream and footprint.
    history: VecDeque<(u64, Handle, Footprint)>,
    /// What a stream last wrote to each flag, by its address, and that task's clock.
    pub flags: BTreeMap<u64, (u64, Clock)>,
}

impl Races {
    /// The clock that follows all that has run.
    pub fn now(&self) -> Clock {
        Clock {
            floor: self.latest,
            streams: BTreeMap::new(),
        }
    }

    /// Enters a task that has run, also in its own clock, and describes a race that it is in.
    pub fn enter(
        &mut self,
        stream: Handle,
        clock: &mut Clock,
        mut footprint: Footprint,
    ) -> Option<String> {
        footprint.merge();
        let recent = self
            .history
            .iter()
            .rev()
            .take_while(|(number, ..)| *number > clock.floor);
        let mut unordered =
            recent.filter(|(number, other, _)| clock.streams.get(other) < Some(number));
        let race = unordered.find_map(|(_, other, theirs)| {
            let address = footprint.conflict(theirs)?;
            Some(format!(
                "a race: nothing orders streams {other:#x} and {stream:#x} at {address:#x}"
            ))
        });
        self.latest += 1;
        clock.streams.insert(stream, self.latest);
        if !footprint.is_empty() {
            self.history.push_back((self.latest, stream, footprint));
            self.history
                .drain(..self.history.len().saturating_sub(HISTORY));
        }
        race
    }
}
