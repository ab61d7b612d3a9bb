//! A rank dies or leaves. The others learn who within a second, and can go on without it.

use libc::SIGKILL;
use ringfold::Error;

use crate::rig::*;

on_every_link!(a_killed_rank_is_named);
fn a_killed_rank_is_named(via: Via) {
    // Before any link is made, between small calls, and with every queue full.
    for (victim, count, is_calling) in [
        (0, 2, false),
        (3, LARGE, false),
        (2, 2, true),
        (0, LARGE, true),
    ] {
        let count = if via.is_cuda() {
            count.min(LARGE / 8)
        } else {
            count
        };
        within(SECOND, format!("rank {victim}, {count} elements"), || {
            let job = Job::new(via);
            if is_calling {
                job.call(Call::sum(count));
                job[victim].tell(Call::sum(count), Rank::call_until_failure);
            }
            let kill = || {
                pause(50);
                job[victim].signal(SIGKILL)
            };
            job.suffer(victim, Call::sum(count), kill).1
        });
    }
}

on_every_link!(a_child_that_lives_on_hides_no_death);
fn a_child_that_lives_on_hides_no_death(via: Via) {
    within(SECOND, "named", || {
        let job = Job::new(via);
        job.call(Call::sum(1000));
        let child = job[0].ask((), |rank, ()| {
            rank.fork(|_| {
                pause(30_000);
                true
            })
        });
        let (_, delay) = job.suffer(0, Call::sum(1000), || job[0].signal(SIGKILL));
        assert_says(
            std::fs::read_to_string(format!("/proc/{child}/status")).unwrap(),
            &["VmRSS"],
        );
        delay
    });
}

on_every_link!(a_rank_that_panics_exits_or_leaves_is_named);
fn a_rank_that_panics_exits_or_leaves_is_named(via: Via) {
    let panics: fn(&mut Rank, ()) = |rank, ()| {
        let _comm = rank.comm.take();
        panic!("on purpose");
    };
    let exits: fn(&mut Rank, ()) = |_, ()| std::process::exit(0);
    for (action, cause) in [
        (panics, "it panicked"),
        (exits, "without a goodbye"),
        (Rank::leave, "it left"),
    ] {
        for has_called in [false, true] {
            within(SECOND, cause, || {
                let job = Job::new(via);
                has_called.then(|| job.call(Call::sum(5)));
                let (error, delay) = job.suffer(1, Call::sum(5), || {
                    let struck = now();
                    job[1].tell((), action);
                    struck
                });
                assert_says(error, &[cause]);
                delay
            });
        }
    }
}

on_every_link!(a_sender_and_a_receiver_learn_of_their_partners_end);
fn a_sender_and_a_receiver_learn_of_their_partners_end(via: Via) {
    for (victim, is_killed) in [(0, true), (1, true), (0, false), (1, false)] {
        within(
            SECOND,
            format!("rank {victim}, killed: {is_killed}"),
            || {
                let job = Job::with(via, 2, &[]);
                job.call(Call::message(3, 0, 1));
                let end = || {
                    pause(20);
                    let struck = now();
                    if is_killed {
                        _ = job[victim].signal(SIGKILL)
                    } else {
                        job[victim].ask((), Rank::leave)
                    }
                    struck
                };
                job.suffer(victim, Call::message(LARGE / 8, 0, 1), end).1
            },
        );
    }
}

on_every_link!(survivors_shrink_and_repeat_the_call);
fn survivors_shrink_and_repeat_the_call(via: Via) {
    for victim in [0, 2] {
        let job = Job::new(via);
        job.call(Call::sum(1000));
        job.suffer(victim, Call::sum(1000), || job[victim].signal(SIGKILL));
        let survivors: Vec<_> = (0..4).filter(|&rank| rank != victim).collect();
        let (lists, _) = results(job.tell(&[victim], (), Rank::shrink_away));
        assert_eq!(lists, vec![Ok(survivors); 3]);
        assert_eq!(
            results(job.tell(&[victim], Call::sum(1000), Rank::call)).0,
            vec![Ok(()); 3]
        );
    }
}

on_every_link!(survivors_agree_though_a_second_rank_dies_meanwhile);
fn survivors_agree_though_a_second_rank_dies_meanwhile(via: Via) {
    for (round, delay) in [0, 300, 700, 1500, 3000, 6000].into_iter().enumerate() {
        let job = Job::with(via, 5, &[]);
        let second = [1, 4][round % 2];
        job.suffer(0, Call::sum(10), || job[0].signal(SIGKILL));
        let recovering = job.tell(&[0, second], (), |rank, ()| recover(rank));
        job[second].tell((), Rank::shrink_away);
        std::thread::sleep(std::time::Duration::from_micros(delay));
        job[second].signal(SIGKILL);
        let survivors: Vec<_> = (1..5).filter(|&rank| rank != second).collect();
        assert_eq!(results(recovering).0, vec![Ok(survivors); 3]);
    }
}

/// Shrinks until a call succeeds everywhere, and returns the members' first ranks. The communicator is left
/// healthy only if no member is dead.
pub fn recover(rank: &mut Rank) -> Result<Vec<usize>, Error> {
    let mut members: Vec<_> = (0..rank.size()).collect();
    loop {
        members = rank
            .shrink_away(())?
            .into_iter()
            .map(|old| members[old])
            .collect();
        if rank.call(Call::sum(1000)).is_ok() {
            return Ok(members);
        }
    }
}

#[test]
fn a_root_that_only_sends_to_a_dead_rank_is_told() {
    let job = Job::with(Via::Shared, 2, &[]);
    job.call(Call::broadcast(5, 0));
    job[1].signal(SIGKILL);
    pause(2000);
    let error = job[0].ask((), |rank, ()| {
        assert_eq!(rank.monitor().check(), Ok(()));
        _ = rank.call(Call::broadcast(5, 0));
        (0..1000).find_map(|_| rank.monitor().check().inspect(|()| pause(10)).err())
    });
    assert!(
        matches!(error, Some(Error::Lost { rank: 1, .. })),
        "{error:?}"
    );
}
