//! The two queues of matching: receives that have no message yet, and messages that have no receive yet.
//!
//! A match costs about the same however many entries wait. Posted receives are in a hash table, because every
//! started receive passes through it. Unexpected messages are in ordered maps, because they are also searched by
//! source alone and by tag alone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::transfer::{Envelope, Pattern, TransferId};

const FEWEST_BUCKETS: usize = 16;

/// Receives that have no message yet, hashed by their patterns.
#[derive(Default)]
pub(super) struct Posted {
    /// Each bucket holds its receives oldest first, and keeps its memory when it empties. There are no
    /// buckets, or a power of two.
    buckets: Vec<VecDeque<(Pattern, TransferId)>>,
    len: usize,
    /// How many of the receives accept any source or any tag. While none does, a match needs one bucket.
    wildcards: usize,
}

/// Where a receive is in the table.
#[derive(Clone, Copy)]
struct Position {
    bucket: usize,
    index: usize,
}

impl Posted {
    /// Adds a receive that is younger than all the others.
    #[inline(always)]
    pub fn insert(&mut self, pattern: Pattern, id: TransferId) {
        if self.len == self.buckets.len() {
            self.grow();
        }
        let bucket = self.bucket_of(pattern);
        self.buckets[bucket].push_back((pattern, id));
        self.len += 1;
        self.wildcards += usize::from(pattern.has_wildcard());
    }

    /// Doubles the number of buckets. Each new bucket gets receives from only one old one, so they stay in order.
    #[cold]
    fn grow(&mut self) {
        let count = FEWEST_BUCKETS.max(2 * self.buckets.len());
        let old = std::mem::replace(&mut self.buckets, vec![VecDeque::new(); count]);
        for (pattern, id) in old.into_iter().flatten() {
            let bucket = self.bucket_of(pattern);
            self.buckets[bucket].push_back((pattern, id));
        }
    }

    /// Fibonacci hashing: the top bits of a product depend on all bits of the source and the tag.
    #[inline(always)]
    fn bucket_of(&self, pattern: Pattern) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let source = pattern.source.map_or(u64::MAX, |source| source as u64);
        let key = source.wrapping_mul(GOLDEN_RATIO) ^ pattern.tag.unwrap_or(u64::MAX);
        let bits = self.buckets.len().trailing_zeros();
        (key.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - bits)) as usize
    }

    /// Takes out a receive, if it is there.
    pub fn remove(&mut self, pattern: Pattern, id: TransferId) {
        if self.len == 0 {
            return;
        }
        let bucket = self.bucket_of(pattern);
        if let Ok(index) = self.buckets[bucket].binary_search_by_key(&id, |&(_, id)| id) {
            self.remove_at(Position { bucket, index });
        }
    }

    #[inline(always)]
    fn remove_at(&mut self, position: Position) -> Option<TransferId> {
        let bucket = &mut self.buckets[position.bucket];
        let (pattern, id) = match position.index {
            0 => bucket.pop_front(),
            index => bucket.remove(index),
        }?;
        self.len -= 1;
        self.wildcards -= usize::from(pattern.has_wildcard());
        Some(id)
    }

    /// Whether any receive accepts a message with this source and tag.
    #[inline(always)]
    pub fn wants(&self, source: usize, tag: u64) -> bool {
        self.oldest(source, tag).is_some()
    }

    /// Takes out the oldest such receive.
    #[inline(always)]
    pub fn take(&mut self, source: usize, tag: u64) -> Option<TransferId> {
        self.remove_at(self.oldest(source, tag)?)
    }

    #[inline(always)]
    fn oldest(&self, source: usize, tag: u64) -> Option<Position> {
        if self.len == 0 {
            return None;
        }
        if self.wildcards > 0 {
            return self.oldest_among_wildcards(source, tag);
        }
        self.oldest_with(Pattern {
            source: Some(source),
            tag: Some(tag),
        })
    }

    fn oldest_among_wildcards(&self, source: usize, tag: u64) -> Option<Position> {
        let patterns = [None, Some(source)]
            .into_iter()
            .flat_map(|source| [None, Some(tag)].map(|tag| Pattern { source, tag }));
        let oldest_of_each = patterns.filter_map(|pattern| self.oldest_with(pattern));
        oldest_of_each.min_by_key(|position| self.buckets[position.bucket][position.index].1)
    }

    #[inline(always)]
    fn oldest_with(&self, pattern: Pattern) -> Option<Position> {
        let bucket = self.bucket_of(pattern);
        let receives = &self.buckets[bucket];
        let index = (0..receives.len()).find(|&index| receives[index].0 == pattern)?;
        Some(Position { bucket, index })
    }

    /// Takes out the receives whose patterns are chosen, oldest first.
    pub fn take_chosen(&mut self, is_chosen: impl Fn(Pattern) -> bool) -> Vec<TransferId> {
        let receives = self.buckets.iter().flatten().copied();
        let mut chosen = Vec::from_iter(receives.filter(|&(pattern, _)| is_chosen(pattern)));
        chosen.sort_unstable_by_key(|&(_, id)| id);
        for &(pattern, id) in &chosen {
            self.remove(pattern, id);
        }
        chosen.into_iter().map(|(_, id)| id).collect()
    }
}

/// A message whose envelope has arrived.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub source: usize,
    /// Its number among the messages from that source.
    pub number: u64,
    pub envelope: Envelope,
    /// Whether the sender still waits for an `Accept` before it sends the payload.
    pub is_announced: bool,
    /// The bytes of the payload that have arrived.
    pub arrived: usize,
    /// The credit that the sender gets back when a receive takes the message.
    pub credit: u32,
    /// Whether the caller was told that a receive had this message, and then dropped that receive.
    pub was_seen: bool,
}

impl Message {
    pub fn is_complete(&self) -> bool {
        !self.is_announced && self.arrived == self.envelope.bytes()
    }
}

/// A message that no receive has.
pub(super) struct Buffered {
    pub message: Message,
    /// It is empty until the first bytes come, and then has the message's whole length.
    pub payload: Vec<u8>,
}

/// Messages that have no receive yet.
#[derive(Default)]
pub(super) struct Unexpected {
    /// By source and number.
    messages: BTreeMap<(usize, u64), Buffered>,
    /// The tag, source and number of each.
    by_tag: BTreeSet<(u64, usize, u64)>,
}

impl Unexpected {
    pub fn insert(&mut self, message: Message, payload: Vec<u8>) {
        self.by_tag
            .insert((message.envelope.tag, message.source, message.number));
        let key = (message.source, message.number);
        self.messages.insert(key, Buffered { message, payload });
    }

    pub fn get_mut(&mut self, source: usize, number: u64) -> Option<&mut Buffered> {
        self.messages.get_mut(&(source, number))
    }

    /// All of them, by source and then oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        self.messages.values().map(|buffered| &buffered.message)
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

    /// Takes out a message that [`find`](Self::find) has given, and returns its payload.
    pub fn remove(&mut self, message: &Message) -> Vec<u8> {
        self.by_tag
            .remove(&(message.envelope.tag, message.source, message.number));
        let buffered = self.messages.remove(&(message.source, message.number));
        buffered.map_or(Vec::new(), |buffered| buffered.payload)
    }

    /// The oldest message with this tag from the lowest rank that has one and is not below `source`.
    fn first_from(&self, source: usize, tag: Option<u64>) -> Option<&Message> {
        let Some(tag) = tag else {
            let (_, buffered) = self.messages.range((source, 0)..).next()?;
            return Some(&buffered.message);
        };
        let with_tag = (tag, source, 0)..=(tag, usize::MAX, u64::MAX);
        let &(_, source, number) = self.by_tag.range(with_tag).next()?;
        Some(&self.messages.get(&(source, number))?.message)
    }
}
