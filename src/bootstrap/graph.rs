//! The neighbour graph: which ranks keep a control connection to each other.
//!
//! The ranks form a ring. A rank's neighbours are those at a distance of 1, 2, 3, 4, 16, 64, … in either
//! direction, so it has O(log n) of them, and news reaches every rank in O(log n) hops. Up to nine ranks are
//! all neighbours. A spanning tree of the graph serves to gather something from every rank.

/// The distances to a rank's neighbours that are below `size`.
fn distances(size: usize) -> impl Iterator<Item = usize> {
    let powers_of_four = std::iter::successors(Some(4_usize), |power| power.checked_mul(4));
    (1..4)
        .chain(powers_of_four)
        .take_while(move |&distance| distance < size)
}

/// The neighbours of `rank`, in ascending order.
pub(crate) fn neighbours(rank: usize, size: usize) -> Vec<usize> {
    let both_ways = |distance| [(rank + distance) % size, (rank + size - distance) % size];
    let mut neighbours = Vec::from_iter(distances(size).flat_map(both_ways));
    neighbours.sort_unstable();
    neighbours.dedup();
    neighbours
}

/// The parent of a position in the tree, whose root is position 0. A parent's position is the lower one.
pub(crate) fn parent(position: usize) -> Option<usize> {
    match position % 4 {
        _ if position == 0 => None,
        // Take one from the lowest digit, in base 4, that is not zero.
        0 => Some(position - (1 << (position.trailing_zeros() & !1))),
        remainder => Some(position - remainder),
    }
}

/// The children of a position in the tree of `size` positions.
pub(crate) fn children(position: usize, size: usize) -> impl Iterator<Item = usize> {
    distances(size - position)
        .map(move |distance| position + distance)
        .filter(move |&child| parent(child) == Some(position))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_graph_is_symmetric_and_holds_the_tree() {
        for size in (1..70).chain([257, 1024]) {
            let mut in_tree = 1;
            for rank in 0..size {
                let ours = neighbours(rank, size);
                assert!(!ours.contains(&rank));
                assert!(size > 9 || ours.len() == size - 1);
                assert!(ours.iter().all(|&it| neighbours(it, size).contains(&rank)));
                assert!(children(rank, size).all(|child| ours.contains(&child)));
                in_tree += children(rank, size).count();
            }
            assert_eq!(in_tree, size);
        }
        assert_eq!(neighbours(5, 16_384).len(), 18);
    }
}
