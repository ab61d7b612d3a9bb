//! The two queues of matching: receives that have no message yet, and messages that have no receive yet.
//!
//! Both are ordered maps, so a match costs about the same however many entries wait.

use std::collections::{BTreeMap, BTreeSet};

use super::transfer::{Envelope, Pattern, TransferId};

/// Receives that have no message yet.
#[derive(Default)]
pub(super) struct Posted {
    receives: BTreeSet<(Pattern, TransferId)>,
    /// How many receives have each kind of pattern, so that kinds which nobody uses need no search.
    kinds: [usize; 4],
}

fn kind(pattern: Pattern) -> usize {
    usize::from(pattern.source.is_some()) * 2 + usize::from(pattern.tag.is_some())
}

impl Posted {
    pub fn insert(&mut self, pattern: Pattern, id: TransferId) {
        self.receives.insert((pattern, id));
        self.kinds[kind(pattern)] += 1;
    }

    pub fn remove(&mut self, pattern: Pattern, id: TransferId) {
        if self.receives.remove(&(pattern, id)) {
            self.kinds[kind(pattern)] -= 1;
        }
    }

    /// Whether any receive accepts a message with this source and tag.
    #[inline(always)]
    pub fn wants(&self, source: usize, tag: u64) -> bool {
        !self.receives.is_empty() && self.oldest(source, tag).is_some()
    }

    /// Takes out the oldest such receive.
    pub fn take(&mut self, source: usize, tag: u64) -> Option<TransferId> {
        let (pattern, id) = self.oldest(source, tag)?;
        self.remove(pattern, id);
        Some(id)
    }

    fn oldest(&self, source: usize, tag: u64) -> Option<(Pattern, TransferId)> {
        let patterns = [None, Some(source)]
            .into_iter()
            .flat_map(|source| [None, Some(tag)].map(|tag| Pattern { source, tag }));
        let oldest_of_each = patterns
            .filter(|&pattern| self.kinds[kind(pattern)] > 0)
            .filter_map(|pattern| {
                let first = self.receives.range((pattern, TransferId::MIN)..).next();
                first.filter(|(found, _)| *found == pattern)
            });
        oldest_of_each.min_by_key(|(_, id)| id).copied()
    }

    /// Takes out the receives that name `source`, or with `None` those that accept any source.
    pub fn take_naming(&mut self, source: Option<usize>) -> Vec<TransferId> {
        let pattern = |tag| Pattern { source, tag };
        let all = (pattern(None), TransferId::MIN)..=(pattern(Some(u64::MAX)), TransferId::MAX);
        let named = Vec::from_iter(self.receives.range(all).copied());
        for &(pattern, id) in &named {
            self.remove(pattern, id);
        }
        named.into_iter().map(|(_, id)| id).collect()
    }

    pub fn take_all(&mut self) -> Vec<TransferId> {
        let receives = std::mem::take(self).receives;
        receives.into_iter().map(|(_, id)| id).collect()
    }
}

/// A message whose envelope has arrived.
pub(super) struct Message {
    pub source: usize,
    /// Its place among the messages from that source.
    pub number: u64,
    pub envelope: Envelope,
    /// Whether the sender still waits for an `Accept` before it sends the payload.
    pub is_announced: bool,
    /// The bytes of the payload that have arrived.
    pub arrived: usize,
    /// Holds the payload while no receive has the message. It is empty until the first bytes come.
    pub buffer: Vec<u8>,
    /// The credit that the sender gets back when a receive takes the message.
    pub credit: u32,
}

impl Message {
    pub fn is_complete(&self) -> bool {
        !self.is_announced && self.arrived == self.envelope.bytes()
    }
}

/// Messages that have no receive yet.
#[derive(Default)]
pub(super) struct Unexpected {
    /// By source and number.
    messages: BTreeMap<(usize, u64), Message>,
    /// The tag, source and number of each.
    by_tag: BTreeSet<(u64, usize, u64)>,
}

impl Unexpected {
    pub fn insert(&mut self, message: Message) {
        self.by_tag
            .insert((message.envelope.tag, message.source, message.number));
        self.messages
            .insert((message.source, message.number), message);
    }

    pub fn get_mut(&mut self, source: usize, number: u64) -> Option<&mut Message> {
        self.messages.get_mut(&(source, number))
    }

    /// The oldest matching message of one source. For any source, the search begins at `first_source`
    /// and wraps around, so that sources can take turns.
    #[inline(always)]
    pub fn find(&self, pattern: Pattern, first_source: usize) -> Option<&Message> {
        if self.messages.is_empty() {
            return None;
        }
        match pattern.source {
            Some(source) => self
                .first_from(source, pattern.tag)
                .filter(|message| message.source == source),
            None => self
                .first_from(first_source, pattern.tag)
                .or_else(|| self.first_from(0, pattern.tag)),
        }
    }

    /// Takes out the message that [`find`](Self::find) gives.
    pub fn take(&mut self, pattern: Pattern, first_source: usize) -> Option<Message> {
        let found = self.find(pattern, first_source)?;
        let source = found.source;
        let number = found.number;
        let message = self.messages.remove(&(source, number))?;
        self.by_tag.remove(&(message.envelope.tag, source, number));
        Some(message)
    }

    /// The oldest message with this tag from the lowest rank that has one and is not below `source`.
    fn first_from(&self, source: usize, tag: Option<u64>) -> Option<&Message> {
        let Some(tag) = tag else {
            let (_, message) = self.messages.range((source, 0)..).next()?;
            return Some(message);
        };
        let with_tag = (tag, source, 0)..=(tag, usize::MAX, u64::MAX);
        let &(_, source, number) = self.by_tag.range(with_tag).next()?;
        self.messages.get(&(source, number))
    }
}
