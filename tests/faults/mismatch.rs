//! Ranks make different calls. [`Call`] itself fails any success whose data is not that call's own.

use std::time::Duration;

use ringfold::Collective::*;
use ringfold::Error;

use crate::rig::*;

const SUM: Call = Call::sum(1000);

/// What three ranks call, what the fourth calls, and what the error must show.
const CASES: [(Call, Call, [&str; 2]); 12] = [
    (SUM, Call::sum(1001), ["(1000 × f32", "(1001 × f32"]),
    (Call::sum(2), Call::sum(LARGE), ["(2 × f32", "48576 × f32"]),
    (
        Call::sum(LARGE),
        Call::sum(LARGE - 1),
        ["48576 × f32", "48575 × f32"],
    ),
    (SUM, Call::sum(0), ["(1000 × f32", "(0 × f32"]),
    (
        SUM,
        Call {
            integers: true,
            ..SUM
        },
        ["× f32", "× i32"],
    ),
    (SUM, Call { max: true, ..SUM }, [", sum)", ", max)"]),
    (
        Call::broadcast(1000, 0),
        Call::broadcast(1000, 1),
        ["root 0", "root 1"],
    ),
    (
        Call::broadcast(1000, 0),
        Call::broadcast(1000, 3),
        ["root 0", "root 3"],
    ),
    (
        Call::new(Reduce, 1000),
        Call {
            root: 3,
            ..Call::new(Reduce, 1000)
        },
        ["root 0", "root 3"],
    ),
    (SUM, Call::new(Barrier, 0), ["all_reduce(", "barrier("]),
    (
        Call::new(AllGather, 1000),
        Call::new(AllToAll, 1000),
        ["all_gather(", "all_to_all("],
    ),
    (
        Call::new(Gather, 1000),
        Call::new(Scatter, 1000),
        ["gather(", "scatter("],
    ),
];

/// Makes `call` some times, and then one that needs data from all. Says whether the first succeeded,
/// and when it was made.
fn call_and_go_on(rank: &mut Rank, (call, times): (Call, usize)) -> (bool, Error, Duration) {
    let succeeded = rank.call(call).is_ok();
    let issued = ISSUED.get();
    _ = (1..times).try_for_each(|_| rank.call(call));
    assert!(
        rank.call(SUM).is_err(),
        "rank {} did not learn of the mismatch",
        rank.rank()
    );
    (succeeded, rank.call_until_failure(SUM), issued)
}

#[track_caller]
fn assert_shows(error: &Error, odd: usize, calls: &[&str]) {
    assert!(
        matches!(error, Error::Mismatch { rank, peer, .. } if [rank, peer].contains(&&odd)),
        "{error}"
    );
    assert_says(error, calls);
    assert!(!error.to_string().contains(" by "), "{error}");
}

on_every_link!(differing_calls_are_shown_on_every_rank);
fn differing_calls_are_shown_on_every_rank(via: Via) {
    side_by_side([(0, false), (3, true)], |(odd, has_links)| {
        for (usual, unusual, texts) in CASES {
            within(2 * SECOND, format!("rank {odd}, {texts:?}"), || {
                let job = Job::new(via);
                has_links.then(|| job.call(Call::new(AllToAll, 1)));
                let call_of = |rank| {
                    let call = if rank == odd { unusual } else { usual };
                    // The stand-in interprets its kernels, so it is spared the million.
                    if via.is_cuda() {
                        Call {
                            count: call.count % 1_000_000,
                            ..call
                        }
                    } else {
                        call
                    }
                };
                let (outcomes, ended) = results(
                    (0..4)
                        .map(|rank| job[rank].tell((call_of(rank), 1), call_and_go_on))
                        .collect(),
                );
                for (rank, (succeeded, error, _)) in outcomes.iter().enumerate() {
                    let Call {
                        collective, count, ..
                    } = call_of(rank);
                    let needs_all = collective == Barrier || !collective.is_rooted() && count > 0;
                    assert!(
                        !(needs_all && *succeeded),
                        "rank {rank} succeeded in {texts:?}"
                    );
                    assert_shows(error, odd, &texts);
                }
                ended - outcomes.iter().map(|outcome| outcome.2).max().unwrap()
            });
        }
    });
}

// Ranks 1 and 2 get all that they need for the sum from ranks that have yet to notice anything.
on_every_link!(ranks_that_only_sent_learn_from_the_first_message_that_they_need);
fn ranks_that_only_sent_learn_from_the_first_message_that_they_need(via: Via) {
    let job = Job::new(via);
    job.call(Call::new(AllToAll, 1));
    let call_of = |rank| Call {
        root: if rank == 0 { 3 } else { 0 },
        ..Call::new(Gather, 10)
    };
    let (outcomes, _) = results(
        (0..4)
            .map(|rank| job[rank].tell((call_of(rank), 1), call_and_go_on))
            .collect(),
    );
    outcomes
        .iter()
        .for_each(|(_, error, _)| assert_shows(error, 0, &["root 0", "root 3"]));
}

on_every_link!(ranks_that_are_thousands_of_calls_ahead_still_show_their_call);
fn ranks_that_are_thousands_of_calls_ahead_still_show_their_call(via: Via) {
    within(2 * SECOND, "shown", || {
        let job = Job::new(via);
        let ahead = job.tell(&[3], (Call::broadcast(0, 0), 5000), call_and_go_on);
        let started = now();
        let ((_, error, _), ended) = job[3]
            .tell((Call::broadcast(5, 1), 1), call_and_go_on)
            .timed();
        assert_shows(&error, 3, &["#0", "(0 × f32, root 0)", "(5 × f32, root 1)"]);
        results(ahead)
            .0
            .iter()
            .for_each(|(_, error, _)| assert_shows(error, 3, &["#0"]));
        ended - started
    });
}

on_every_link!(ranks_that_only_sent_learn_though_they_call_no_more);
fn ranks_that_only_sent_learn_though_they_call_no_more(via: Via) {
    within(2 * SECOND, "shown", || {
        let job = Job::with(via, 2, &[]);
        let started = now();
        let errors = job.ask((), |rank, ()| {
            let root = rank.rank();
            let monitor = rank.monitor();
            _ = rank
                .call(Call::broadcast(5, root))
                .and_then(|()| rank.call(Call::sum(0)));
            (0..1000)
                .find_map(|_| monitor.check().inspect(|()| pause(10)).err())
                .unwrap()
        });
        errors
            .iter()
            .for_each(|error| assert_shows(error, 1, &["root 0", "root 1"]));
        now() - started
    });
}

on_every_link!(a_mismatch_that_no_call_returned_is_printed_at_drop);
fn a_mismatch_that_no_call_returned_is_printed_at_drop(via: Via) {
    // In the second case rank 1 learns of the mismatch from rank 0's goodbye, well before it drops its communicator.
    for delay in [0, 300] {
        let job = Job::with(via, 2, &[]);
        job.call(SUM);
        let outcomes = job.ask((), |rank, ()| Call::broadcast(5, rank.rank()).make(rank));
        job.ask(delay, |rank, delay| {
            pause(delay * rank.rank() as u64);
            rank.leave(());
        });
        let errors = outcomes
            .into_iter()
            .filter_map(|outcome| Some(outcome.err()?.to_string()));
        assert_says(
            errors
                .chain([job[0].log(), job[1].log()])
                .collect::<String>(),
            &["root 0", "root 1"],
        );
    }
}

#[test]
fn an_old_mismatch_with_a_rank_that_has_left_is_printed_at_drop() {
    let job = Job::with(Via::Shared, 2, &[]);
    job.call(SUM);
    for process in [&job[0], &job[1]] {
        process.ask((), |rank, ()| {
            // Empty calls send nothing. The first is then too old to be listed, and shows only in the digest.
            let root = rank.rank();
            rank.call(Call::broadcast(0, root)).unwrap();
            (0..200).for_each(|_| _ = rank.broadcast(&mut [0_f32; 0], 0));
            rank.leave(());
        });
    }
    assert_says(job[1].log(), &["rank 0", "differed"]);
}

#[test]
fn a_mismatch_is_printed_once_whether_or_not_the_program_has_seen_it() {
    let job = Job::with(Via::Shared, 2, &[]);
    job.ask((), |rank, ()| {
        let call = Call::sum(5 + rank.rank());
        let pending = rank.start(move |comm| call.make(comm));
        if rank.rank() == 0 {
            pending.wait().unwrap_err();
        }
        rank.leave(());
    });
    for log in [job[0].log(), job[1].log()] {
        assert_says(&log, &["(5 × f32", "(6 × f32"]);
        assert_eq!(log.lines().count(), 1, "{log}");
    }
}

on_every_link!(a_receive_that_differs_from_its_send_is_shown);
fn a_receive_that_differs_from_its_send_is_shown(via: Via) {
    let sent = Call::message(1000, 0, 1);
    for (received, text) in [
        (Call { count: 999, ..sent }, "999 × f32"),
        (
            Call {
                integers: true,
                ..sent
            },
            "i32",
        ),
    ] {
        let job = Job::with(via, 2, &[]);
        let calls = vec![
            job[0].tell((sent, 1), call_and_go_on),
            job[1].tell((received, 1), call_and_go_on),
        ];
        let (outcomes, _) = results(calls);
        assert!(!outcomes[1].0);
        for (_, error, _) in outcomes {
            assert_says(error, &["rank 0", "rank 1", "1000 × f32", text]);
        }
    }
}

on_every_link!(closing_returns_a_mismatch_that_no_call_could_see);
fn closing_returns_a_mismatch_that_no_call_could_see(via: Via) {
    // In the second case the differing call is too old to be listed, and shows only in the digest.
    for (later_calls, texts) in [(0, ["root 0", "root 1"]), (200, ["rank 1", "differ"])] {
        let job = Job::with(via, 2, &[]);
        job.call(SUM);
        let outcomes = job.ask(later_calls, |rank, later_calls| {
            pause(300 * rank.rank() as u64);
            Call::broadcast(5, rank.rank()).make(rank)?;
            (0..later_calls).try_for_each(|_| rank.call(Call::broadcast(0, 0)))?;
            rank.comm.take().unwrap().close()
        });
        for outcome in outcomes {
            assert_says(outcome.unwrap_err(), &texts);
        }
    }
    let job = Job::new(via);
    job.call(Call::broadcast(5, 2));
    assert_eq!(
        job.ask((), |rank, ()| rank.comm.take().unwrap().close()),
        vec![Ok(()); 4]
    );
}

#[test]
fn the_count_of_newcomers_is_no_result_of_a_broadcast() {
    let job = Job::with(Via::Shared, 2, &[]);
    let counting = job[0].tell((), |rank, ()| rank.newcomers());
    let outcome = job[1].ask((), |rank, ()| rank.broadcast(&mut [7_u64], 0));
    assert_says(outcome.unwrap_err(), &["newcomers", "broadcast(1 × u64"]);
    _ = counting.get();
}
