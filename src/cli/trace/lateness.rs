//! Finds the ranks that the others waited for. Times are in microseconds, on the first rank's clock.

use std::collections::HashMap;

use super::read::RankFile;

/// A rank is late if it begins a collective this long after all the others have.
const LATE: f64 = 100.0;

pub struct Rank {
    pub file: RankFile,
    /// How far its host's clock is ahead of the first rank's.
    pub clock_offset: f64,
    pub delays: Vec<Delay>,
}

/// A time during which all other ranks were in a collective, and waited for this one.
pub struct Delay {
    pub sequence: u64,
    pub from: f64,
    pub until: f64,
}

impl Rank {
    pub fn seconds_late(&self) -> f64 {
        let lengths = self.delays.iter().map(|delay| delay.until - delay.from);
        lengths.fold(0.0, |sum, length| sum + length * 1e-6)
    }

    fn arrival(&self, sequence: u64) -> Option<f64> {
        Some(self.file.collectives.get(&sequence)?.begin - self.clock_offset)
    }
}

/// `files` are those of one communicator, and there is at least one.
pub fn analyse(mut files: Vec<RankFile>) -> Vec<Rank> {
    files.sort_by_key(|file| file.rank);
    let mut offsets = HashMap::new();
    for file in &files {
        let offset = || clock_offset(file, &files[0]);
        offsets.entry(file.host.clone()).or_insert_with(offset);
    }
    let mut ranks = Vec::from_iter(files.into_iter().map(|file| Rank {
        clock_offset: offsets[&file.host],
        delays: Vec::new(),
        file,
    }));
    for sequence in Vec::from_iter(ranks[0].file.collectives.keys().copied()) {
        if let Some((index, delay)) = delay_in(&ranks, sequence) {
            ranks[index].delays.push(delay);
        }
    }
    ranks
}

/// Ranks leave a collective at nearly the same moment, so the median difference is that of their clocks.
fn clock_offset(file: &RankFile, first: &RankFile) -> f64 {
    let leads = file
        .collectives
        .iter()
        .filter_map(|(sequence, collective)| {
            Some(collective.end? - first.collectives.get(sequence)?.end?)
        });
    let mut leads = Vec::from_iter(leads);
    leads.sort_by(f64::total_cmp);
    leads.get(leads.len() / 2).copied().unwrap_or(0.0)
}

/// The index of the rank that came late to this collective, if one did, and its delay.
fn delay_in(ranks: &[Rank], sequence: u64) -> Option<(usize, Delay)> {
    let arrivals = ranks.iter().map(|rank| rank.arrival(sequence));
    let arrivals: Vec<f64> = arrivals.collect::<Option<_>>()?;
    let mut order = Vec::from_iter(0..ranks.len());
    order.sort_by(|&a, &b| arrivals[a].total_cmp(&arrivals[b]));
    let [.., last_but_one, last] = order[..] else {
        return None;
    };
    // Time that the last rank spent in its previous collective is not held against it.
    let late = &ranks[last];
    let previous_end = late.file.collectives[&sequence].previous_end - late.clock_offset;
    let from = arrivals[last_but_one].max(previous_end);
    let until = arrivals[last];
    (until - from >= LATE).then_some((
        last,
        Delay {
            sequence,
            from,
            until,
        },
    ))
}
