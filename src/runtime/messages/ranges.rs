//! The buffers of started transfers, indexed so that an overlap is found without a scan of them all.

use std::collections::BTreeMap;
use std::ops::Range;

use super::transfer::TransferId;

/// Ranges of addresses, none of them empty. They may overlap each other.
///
/// They are sorted into classes by length: those of class `c` are shorter than 2^(c + 1). So one that
/// reaches an address starts less than 2^(c + 1) before it.
#[derive(Default)]
pub(super) struct Ranges {
    /// The end of each, by its class, its start and its transfer.
    ends: BTreeMap<(u32, usize, TransferId), usize>,
}

impl Ranges {
    pub fn insert(&mut self, range: Range<usize>, id: TransferId) {
        self.ends
            .insert((range.len().ilog2(), range.start, id), range.end);
    }

    pub fn remove(&mut self, range: Range<usize>, id: TransferId) {
        self.ends.remove(&(range.len().ilog2(), range.start, id));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// One of the transfers whose ranges overlap `range`.
    pub fn overlapping(&self, range: &Range<usize>) -> Option<TransferId> {
        let class_from = |class: u32| {
            let (key, _) = self.ends.range((class, 0, TransferId::MIN)..).next()?;
            Some(key.0)
        };
        std::iter::successors(class_from(0), |class| class_from(class + 1)).find_map(|class| {
            let earliest = range.start.saturating_sub(2 << class);
            let mut candidates = self
                .ends
                .range((class, earliest, TransferId::MIN)..(class, range.end, TransferId::MIN));
            let (key, _) = candidates.find(|(_, end)| **end > range.start)?;
            Some(key.2)
        })
    }
}
