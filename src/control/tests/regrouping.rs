//! Subsets and shrinking.

use super::*;

#[test]
fn subsets_are_ordered_as_listed_and_outlive_their_parent() {
    let (worlds, groups) = (worlds(6, &config(true)), [&[4, 0, 2][..], &[3, 1], &[5]]);
    each(6, |rank| {
        let group = groups.iter().find(|group| group.contains(&rank)).unwrap();
        let child = worlds[rank]
            .subset(group, 7, &config(rank != 2), &NEVER)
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
            .subset(&[rank, 1 - rank], 0, &config(true), &NEVER)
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
        worlds[0].subset(&[0, 2], 1, &config(true), &NEVER),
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

#[test]
fn survivors_agree_whenever_a_second_rank_dies() {
    for trial in 0..60 {
        let (worlds, second) = (worlds(5, &config(trial % 2 == 0)), 1 + trial % 4);
        kill(&worlds[0]);
        let outcomes = each(5, |rank| {
            if rank == 0 {
                thread::sleep(Duration::from_micros(100 * trial as u64));
                kill(&worlds[second]);
                return None;
            }
            let outcome = worlds[rank].shrink(&[], worlds[rank].config(), &false.into());
            (rank != second).then(|| outcome.unwrap())
        });
        let outcomes: Vec<_> = outcomes.into_iter().flatten().collect();
        let agreed = &outcomes[0].1;
        assert!(
            outcomes.iter().all(|(_, ranks)| ranks == agreed),
            "{outcomes:?}"
        );
        assert!(
            (1..5).all(|rank| rank == second || agreed.contains(&rank)) && !agreed.contains(&0)
        );
        if !agreed.contains(&second) {
            each(3, |at| greet_all(&outcomes[at].0));
        }
    }
}
