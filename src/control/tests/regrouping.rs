//! Subsets and shrinking.

use super::*;

#[test]
fn subsets_are_ordered_as_listed_and_outlive_their_parent() {
    let worlds = worlds(6, &config(true));
    let groups = [&[4, 0, 2][..], &[3, 1], &[5]];
    each(6, |rank| {
        let group = groups.iter().find(|group| group.contains(&rank)).unwrap();
        let child = worlds[rank]
            .subset(group, Subset::Split(7), &config(rank != 2), &NEVER)
            .unwrap();
        worlds[rank].leave();
        assert_eq!((group[child.rank()], child.size()), (rank, group.len()));
        greet_all(&child);
    });
}

#[test]
fn a_subset_with_differing_lists_or_a_departed_member_is_an_error() {
    let worlds = worlds(3, &config(true));
    let errors = each(2, |rank| {
        worlds[rank]
            .subset(&[rank, 1 - rank], Subset::InOrder, &config(true), &NEVER)
            .unwrap_err()
    });
    assert!(
        errors
            .iter()
            .all(|error| matches!(error, Error::Disagreement { .. })),
        "{errors:?}"
    );
    worlds[2].leave();
    assert!(matches!(
        worlds[0].subset(&[0, 2], Subset::Split(1), &config(true), &NEVER),
        Err(Error::Lost { rank: 2, .. })
    ));
}

#[test]
fn a_rank_that_anyone_excludes_is_left_out_of_a_healthy_world() {
    let worlds = worlds(4, &config(true));
    each(3, |rank| {
        let (child, ranks) = worlds[rank]
            .shrink(
                if rank == 1 { &[3] } else { &[] },
                worlds[rank].config(),
                &false.into(),
            )
            .unwrap();
        assert_eq!(ranks, [0, 1, 2]);
        greet_all(&child);
    });
    assert!(worlds.iter().all(|world| world.check().is_ok()));
}
