//! Every way to fail ends in one error that names the rank.

use super::*;

#[test]
fn the_first_failure_wins_though_its_rank_leaves_on_it() {
    let worlds = worlds(3, &config(false));
    worlds[1].abort();
    worlds[1].leave();
    assert!(
        worlds
            .iter()
            .all(|world| failure(world) == Error::Aborted { rank: 1 })
    );
    assert_eq!(
        worlds[0].fail(Error::System("later".into())),
        Error::Aborted { rank: 1 }
    );
}

#[test]
fn a_panic_is_a_failure_that_says_so() {
    let mut worlds = worlds(2, &config(true));
    let world = worlds.remove(1);
    let panicking = thread::spawn(move || {
        let _world = world;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(panicking.join().is_err());
    assert_eq!(
        failure(&worlds[0]).to_string(),
        "rank 1 is lost: it panicked"
    );
}

#[test]
fn a_departure_fails_only_the_collectives_that_the_rank_never_began() {
    let worlds = worlds(3, &config(true));
    worlds[2].begin(call(1));
    worlds[2].leave();
    until(&worlds[0], || worlds[0].has_left(2).then_some(()));
    let stall = || Stall {
        peer: 1,
        collective: Some(worlds[0].begin(call(1)).sequence),
        call: call(1),
        since: Instant::now(),
    };
    assert_eq!(worlds[0].stalled(&stall()), Ok(()));
    assert!(matches!(
        worlds[0].stalled(&stall()),
        Err(Error::Lost { rank: 2, .. })
    ));
}

#[test]
fn a_differing_call_is_found_though_the_peer_has_moved_on_or_left() {
    for leaves in [false, true] {
        let worlds = worlds(2, &config(true));
        (0..5).for_each(|later| _ = worlds[1].begin(call(8 + later)));
        if leaves {
            worlds[1].leave();
        }
        let started = Instant::now();
        let error = wait_in_vain(
            &worlds[0],
            1,
            Some(worlds[0].begin(call(7)).sequence),
            call(7),
        );
        let Error::Mismatch {
            sequence: 0,
            rank,
            ours,
            theirs,
            ..
        } = &error
        else {
            panic!("{error}")
        };
        assert_eq!(
            (**ours, **theirs),
            (call(7 + *rank as u64), call(8 - *rank as u64))
        );
        assert!(started.elapsed() < 2 * SECOND);
    }
}

#[test]
fn a_timeout_names_the_rank_at_the_end_of_the_chain() {
    let worlds = worlds(4, &impatient());
    worlds.iter().for_each(|world| _ = world.begin(call(1)));
    for error in each(3, |rank| {
        wait_in_vain(
            &worlds[rank],
            rank + 1,
            Some(worlds[rank].begin(call(2)).sequence),
            call(2),
        )
    }) {
        assert!(matches!(error, Error::Timeout { rank: 3, .. }), "{error}");
        assert!(
            error
                .to_string()
                .contains("rank 3 has not made that call; its last collective was #0"),
            "{error}"
        );
    }
}

#[test]
fn a_receive_that_waits_against_a_collective_is_explained() {
    let worlds = worlds(2, &impatient());
    let receive = Call {
        collective: Collective::SendReceive,
        ..call(3)
    };
    let waits = [
        (Some(worlds[0].begin(call(2)).sequence), call(2)),
        (None, receive),
    ];
    for error in each(2, |rank| {
        wait_in_vain(&worlds[rank], 1 - rank, waits[rank].0, waits[rank].1)
    }) {
        let message = error.to_string();
        assert!(
            ["each other", "send_receive(3", "all_gather(2"]
                .iter()
                .all(|it| message.contains(it)),
            "{message}"
        );
    }
}

#[test]
fn slow_progress_further_along_is_no_timeout() {
    let worlds = worlds(3, &impatient());
    let started = Instant::now();
    worlds.iter().for_each(|world| _ = world.begin(call(1)));
    while started.elapsed() < 2 * SECOND {
        worlds[0]
            .stalled(&Stall {
                peer: 1,
                collective: Some(0),
                call: call(1),
                since: started,
            })
            .unwrap();
        worlds[1]
            .stalled(&Stall {
                peer: 2,
                collective: Some(0),
                call: call(1),
                since: Instant::now(),
            })
            .unwrap();
        thread::sleep(SECOND / 50);
    }
}

#[test]
fn a_peer_that_is_needed_only_after_a_long_wait_for_another_gets_a_moment() {
    let worlds = worlds(2, &impatient());
    let since = Instant::now();
    thread::sleep(SECOND * 5 / 4);
    let collective = Some(worlds[0].begin(call(1)).sequence);
    assert_eq!(
        worlds[0].stalled(&Stall {
            peer: 1,
            collective,
            call: call(1),
            since
        }),
        Ok(())
    );
}

#[test]
fn recall_never_gives_a_torn_or_overwritten_call() {
    const CALLS: u64 = 500_000;
    let world = World::solo(&Config::default()).unwrap();
    let nth = |n: u64| Call {
        root: n as u16,
        ..call(n)
    };
    thread::scope(|scope| {
        scope.spawn(|| (0..CALLS).for_each(|n| assert_eq!(world.begin(nth(n)).sequence, n)));
        while world.recall(CALLS - 1).is_none() {
            let oldest = world.shared.history.begun().saturating_sub(1023);
            assert!(world.recall(oldest).is_none_or(|call| call == nth(oldest)));
        }
    });
    assert_eq!(
        [0, CALLS - 1000, CALLS].map(|n| world.recall(n)),
        [None, Some(nth(CALLS - 1000)), None]
    );
}
