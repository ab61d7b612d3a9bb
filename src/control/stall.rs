//! Why a call is not moving. These are pure functions of what the ranks have said of themselves.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::Record;
use crate::types::call::Call;
use crate::types::error::Error;

/// One thing that a rank is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub peer: usize,
    /// The collective's sequence number; `None` for a send or a receive.
    pub collective: Option<u64>,
    pub call: Call,
}

impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} in ", self.peer)?;
        match self.collective {
            Some(sequence) => write!(f, "collective #{sequence}, {}", self.call),
            None => self.call.fmt(f),
        }
    }
}

/// What a rank says of itself in each heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub record: Record,
    pub waits: Vec<Wait>,
    /// How long ago it last began a collective or moved data, as far as is known.
    pub idle: Duration,
}

impl Status {
    /// The collectives that it mentions, with their sequence numbers.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Call)> {
        let awaited = self
            .waits
            .iter()
            .filter_map(|wait| Some((wait.collective?, wait.call)));
        awaited.chain(self.record.calls())
    }
}

/// The earliest of `peer`'s calls that differs from the one that `rank` made under the same number.
pub(crate) fn find_mismatch(
    (rank, recall): (usize, impl Fn(u64) -> Option<Call>),
    (peer, calls): (usize, impl Iterator<Item = (u64, Call)>),
) -> Option<Error> {
    let pairs = calls.filter_map(|(sequence, theirs)| Some((sequence, recall(sequence)?, theirs)));
    let (sequence, ours, theirs) = pairs
        .filter(|(_, ours, theirs)| ours != theirs)
        .min_by_key(|pair| pair.0)?;
    Some(Error::Mismatch {
        sequence,
        rank,
        ours: Box::new(ours),
        peer,
        theirs: Box::new(theirs),
    })
}

/// What is known of another rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    /// Its last heartbeat, with `idle` brought up to date.
    pub status: Status,
    /// How long it has been silent, if it has missed heartbeats.
    pub silent: Option<Duration>,
    pub left: bool,
}

impl View {
    fn waits(&self) -> &[Wait] {
        if self.silent.is_some() || self.left {
            &[]
        } else {
            &self.status.waits
        }
    }
}

/// Who holds up `rank`'s `wait`, and a sentence on how; `None` if there is progress behind it, however slow.
///
/// It follows who waits for whom. A rank at the end of such a chain waits for nobody, so it is the one to
/// blame, unless it has done something within `limit`. If no chain ends, the ranks wait in a circle.
pub(crate) fn find_straggler(
    rank: usize,
    wait: Wait,
    views: &[View],
    limit: Duration,
) -> Option<(usize, String)> {
    // A breadth-first search. Each entry is a wait, and the index of the entry that led to it.
    let mut found = vec![(wait, None)];
    let mut seen = vec![false; views.len()];
    (seen[rank], *seen.get_mut(wait.peer)?) = (true, true);
    let mut at = 0;
    while let Some(&(Wait { peer, .. }, _)) = found.get(at) {
        for &next in views[peer].waits() {
            if seen
                .get_mut(next.peer)
                .is_some_and(|seen| !std::mem::replace(seen, true))
            {
                found.push((next, Some(at)));
            }
        }
        at += 1;
    }

    let view = |at: usize| &views[found[at].0.peer];
    let has_begun = |at: usize| {
        found[at]
            .0
            .collective
            .is_some_and(|sequence| view(at).status.record.begun > sequence)
    };
    let is_idle = |at: usize| view(at).status.idle >= limit;
    let ends = || (0..found.len()).filter(|&at| view(at).waits().is_empty());
    // Sends do not show in a rank's status, but they do in that of the rank that receives them.
    let absent =
        ends().find(|&at| is_idle(at) && !has_begun(at) && found[at].1.is_none_or(is_idle));
    if absent.is_none() && !(0..found.len()).all(is_idle) {
        return None;
    }
    let end = ends()
        .find(|&at| view(at).silent.is_some())
        .or(absent)
        .or(ends().next());

    let last = end.unwrap_or(found.len() - 1);
    let mut chain: Vec<_> = std::iter::successors(Some(last), |&at| found[at].1)
        .map(|at| found[at].0)
        .collect();
    chain.reverse();
    let verdict = match (end, view(last)) {
        (None, view) => {
            chain.extend(view.waits().first());
            "they wait for each other, so their calls are in different orders".to_owned()
        }
        (
            Some(_),
            View {
                status,
                silent,
                left,
            },
        ) => {
            let state = match silent {
                _ if *left => "has left".to_owned(),
                Some(silent) => {
                    format!("has been silent for {silent:.1?}, so it is stopped or cut off")
                }
                None if has_begun(last) => "began that call but is not driving it on".to_owned(),
                None => "has not made that call".to_owned(),
            };
            format!(
                "rank {} {state}; {}",
                found[last].0.peer,
                status.record.describe_last()
            )
        }
    };
    let blamed = if end.is_some() {
        found[last].0.peer
    } else {
        wait.peer
    };
    Some((
        blamed,
        format!(
            "rank {rank} waits for {}; {verdict}",
            describe_chain(&chain)
        ),
    ))
}

/// Spells out the first wait, the last, and those at which the call changes.
fn describe_chain(chain: &[Wait]) -> String {
    let mut text = chain[0].to_string();
    for (at, pair) in chain.windows(2).enumerate() {
        if (pair[0].collective, pair[0].call) != (pair[1].collective, pair[1].call) {
            text += &format!(", which waits for {}", pair[1]);
        } else if at + 2 == chain.len() {
            text += &format!(", and through it for rank {}", pair[1].peer);
        }
    }
    text
}
