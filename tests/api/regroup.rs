//! Split, subgroup and shrink.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use ringfold::{Communicator, Error};

use crate::common::ranks::{Children, Links, Ranks};
use crate::{assert_fails, everywhere, sum};

/// Who is in `comm`, by the ranks that they had before.
fn old_ranks(comm: &mut Communicator, ours: usize) -> Vec<usize> {
    let mut all = vec![0; comm.size()];
    comm.all_gather((&[ours as u64], &mut all)).unwrap();
    all.into_iter().map(|rank| rank as usize).collect()
}

#[test]
fn a_split_groups_by_colour_and_orders_by_key_then_rank() {
    everywhere(&[7], |mut comm| {
        let rank = comm.rank();
        let colour = [
            Some(0),
            Some(usize::MAX),
            None,
            Some(0),
            Some(usize::MAX),
            Some(0),
            Some(4),
        ][rank];
        let part = comm.split(colour, [5, 1, 0, -3, 1, 5, 0][rank]).unwrap();
        let mut whole = comm.split(Some(1), -(rank as i64)).unwrap().unwrap();
        assert_eq!(sum(&mut comm, rank), 21);
        drop(comm);
        let expected = [
            &[3, 0, 5][..],
            &[1, 4],
            &[],
            &[3, 0, 5],
            &[1, 4],
            &[3, 0, 5],
            &[6],
        ][rank];
        assert_eq!(
            part.map_or(Vec::new(), |mut part| old_ranks(&mut part, rank)),
            expected
        );
        assert_eq!(old_ranks(&mut whole, rank), [6, 5, 4, 3, 2, 1, 0]);
    });
}

#[test]
fn subgroups_are_formed_by_their_members_alone_and_may_overlap() {
    everywhere(&[4], |mut comm| {
        let rank = comm.rank();
        for ranks in [&[2, 0][..], &[1, 2, 3], &[3], &[2, 0]]
            .into_iter()
            .filter(|ranks| ranks.contains(&rank))
        {
            assert_eq!(old_ranks(&mut comm.subgroup(ranks).unwrap(), rank), ranks);
        }
        assert_fails(comm.subgroup(&[rank, 4]), "no rank 4");
        assert_fails(comm.subgroup(&[rank, rank]), "listed twice");
        assert_fails(comm.subgroup(&[rank ^ 1]), "not listed");
        assert_eq!(sum(&mut comm, rank), 6);
    });
}

#[test]
fn ranks_that_list_a_subgroup_differently_get_an_error() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        assert_fails(
            comm.subgroup(&[comm.rank(), 1 - comm.rank()]),
            "forms a group of",
        );
    });
}

#[test]
fn new_communicators_take_new_settings() {
    Ranks::new(2, Links::Shared).threads(|mut comm| {
        let mut config = comm.config().clone();
        let never = AtomicBool::new(false);
        config.shared_memory = false;
        let children = [
            comm.split_or_cancel(Some(0), 0, &config, &never)
                .unwrap()
                .unwrap(),
            comm.subgroup_or_cancel(&[0, 1], &config, &never).unwrap(),
            comm.shrink_or_cancel(&[], &config, &never).unwrap().0,
        ];
        assert_eq!(comm.members()[1].host, 0);
        for mut child in children {
            assert_eq!((child.members()[1].host, sum(&mut child, 2)), (1, 4));
        }
    });
}

#[test]
fn a_rank_that_waits_alone_can_be_cancelled() {
    let calls: [fn(&mut Communicator, &AtomicBool) -> Option<Error>; 3] = [
        |comm, cancel| {
            comm.split_or_cancel(Some(0), 0, &comm.config().clone(), cancel)
                .err()
        },
        |comm, cancel| {
            comm.subgroup_or_cancel(&[0, 1], &comm.config().clone(), cancel)
                .err()
        },
        |comm, cancel| {
            comm.shrink_or_cancel(&[], &comm.config().clone(), cancel)
                .err()
        },
    ];
    for call in calls {
        let returned = Barrier::new(2);
        Ranks::new(2, Links::Shared).threads(|mut comm| {
            let error = (comm.rank() == 0).then(|| call(&mut comm, &AtomicBool::new(true)));
            returned.wait();
            assert!(error.is_none_or(|error| error == Some(Error::Aborted { rank: 0 })));
        });
    }
}

#[test]
fn a_healthy_communicator_shrinks_by_the_ranks_excluded() {
    everywhere(&[4], |mut comm| match comm.rank() {
        1 => assert_fails(comm.shrink(&[1]), "excluded"),
        rank => {
            let (mut smaller, survivors) = comm.shrink(&[1]).unwrap();
            assert_eq!(
                (old_ranks(&mut smaller, rank), survivors),
                (vec![0, 2, 3], vec![0, 2, 3])
            );
        }
    });
}

#[test]
fn the_survivors_of_a_killed_rank_go_on_without_it() {
    for links in Links::ALL {
        let body = |rank| {
            let mut comm = Communicator::from_launcher(&Ranks::new(4, links).config(rank)).unwrap();
            if rank == 0 {
                sum(&mut comm, 0);
                std::thread::sleep(Duration::from_millis(50));
                std::process::exit(1);
            }
            sum(&mut comm, 0);
            assert!(matches!(comm.barrier(), Err(Error::Lost { rank: 0, .. })));
            let (mut smaller, survivors) = comm.shrink(&[]).unwrap();
            assert_eq!(
                (old_ranks(&mut smaller, rank), survivors),
                (vec![1, 2, 3], vec![1, 2, 3])
            );
        };
        if let Some(mut children) = Children::start(4, body) {
            (1..4).for_each(|rank| drop(children.expect_success_of(rank, "four, less one")));
        }
    }
}
