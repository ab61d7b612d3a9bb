//! Explains a deadlock: finds the ranks that wait for each other, and says what each waits for.

use crate::plan::definition::QUEUE_DEPTH;
use crate::plan::step::Step;

/// A report lists this many ranks at most.
const MOST_RANKS: usize = 4;

/// A step that cannot run.
#[derive(Clone, Copy)]
pub(super) struct Blocked<'a> {
    pub step: &'a Step,
    pub tile: usize,
    pub peer: usize,
    /// Whether the queue to `peer` is full. Otherwise the queue from `peer` is empty.
    pub is_full: bool,
}

/// Explains why the ranks stopped, given what blocks each. `None` if all have finished.
pub(super) fn explain(ranks: &[Option<Blocked>]) -> Option<String> {
    // Every blocked rank waits for one other. That chain ends at a finished rank, or runs into a cycle.
    let mut chain = Vec::new();
    let mut is_in_chain = vec![false; ranks.len()];
    let mut rank = ranks.iter().position(Option::is_some)?;
    while let Some(blocked) = ranks[rank].filter(|_| !is_in_chain[rank]) {
        is_in_chain[rank] = true;
        chain.push((rank, blocked));
        rank = blocked.peer;
    }
    let Some(start) = chain.iter().position(|&(member, _)| member == rank) else {
        let last = describe(chain.last()?);
        return Some(format!("{last}, and rank {rank} has finished its plan"));
    };

    // A full queue is the likelier mistake, so the report starts with one.
    let cycle = &mut chain[start..];
    let first_full = cycle.iter().position(|(_, blocked)| blocked.is_full);
    cycle.rotate_left(first_full.unwrap_or(0));
    let mut report = Vec::from_iter(cycle.iter().take(MOST_RANKS).map(describe)).join("; ");
    if cycle.len() > MOST_RANKS {
        report += &format!("; and so on round a cycle of {} ranks", cycle.len());
    }
    if first_full.is_some() {
        report += &format!(
            ". A queue holds {QUEUE_DEPTH} messages: receive before you send more, or put several chunks \
             in one message with `Step::on_all`"
        );
    }
    Some(report)
}

fn describe((rank, blocked): &(usize, Blocked)) -> String {
    let Blocked {
        step,
        tile,
        peer,
        is_full,
    } = *blocked;
    let queue = match is_full {
        true => format!("its queue to rank {peer} is full"),
        false => format!("its queue from rank {peer} is empty"),
    };
    format!("rank {rank} waits at step `{step}` on tile {tile} because {queue}")
}
