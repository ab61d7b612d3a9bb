//! All that an algorithm knows of the world.

/// A rank's position among `size` ranks that stand in a circle.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub rank: usize,
    pub size: usize,
}

impl Position {
    /// The rank that is `hops` forward from here.
    pub fn ahead(self, hops: usize) -> usize {
        (self.rank + hops) % self.size
    }

    /// The rank that is `hops` back from here, which is at most once round.
    pub fn behind(self, hops: usize) -> usize {
        self.ahead(self.size - hops)
    }

    pub fn next(self) -> usize {
        self.ahead(1)
    }

    pub fn previous(self) -> usize {
        self.behind(1)
    }

    /// ⌈log₂ p⌉.
    pub fn levels(self) -> usize {
        self.size.next_power_of_two().ilog2() as usize
    }

    /// The hops forward from `rank` to here.
    pub fn distance_from(self, rank: usize) -> usize {
        (self.rank + self.size - rank % self.size) % self.size
    }

    /// The hops forward from here to `rank`.
    pub fn distance_to(self, rank: usize) -> usize {
        (rank + self.size - self.rank) % self.size
    }

    /// All other ranks, starting with the next.
    pub fn others(self) -> impl DoubleEndedIterator<Item = usize> {
        (1..self.size).map(move |hops| self.ahead(hops))
    }

    /// Each chunk with its owner, sorted by a `key` of the owner.
    pub fn chunks_by(
        self,
        owners: &[usize],
        key: impl Fn(usize) -> usize,
    ) -> std::vec::IntoIter<(usize, usize)> {
        let mut chunks: Vec<(usize, usize)> = owners.iter().copied().enumerate().collect();
        chunks.sort_by_key(|&(_, owner)| key(owner));
        chunks.into_iter()
    }
}
