//! Joining: in any order, in numbers, and with each mistake named on every rank.

use std::io::Write;
use std::net::TcpListener;

use ringfold::{Error, UniqueId};

use crate::rig::*;

/// Starts a process for each rank, size and setting, and returns each one's error.
fn refusals(ranks: &[(usize, usize, (&str, &str))], timeout: &str) -> Vec<Error> {
    let id = UniqueId::local().unwrap().to_string();
    let start = |&(rank, size, setting)| {
        Via::Shared.start(
            &[],
            rank,
            size,
            &[("RINGFOLD_ID", &id), ("RINGFOLD_TIMEOUT", timeout), setting],
        )
    };
    let job = Job(ranks.iter().map(start).collect());
    job.ask((), |_, ()| ());
    job.ask((), Rank::join)
        .into_iter()
        .map(Result::unwrap_err)
        .collect()
}

const USUAL: (&str, &str) = ("RINGFOLD_ALGO", "auto");

#[test]
fn ranks_may_start_in_any_order() {
    side_by_side([[0, 1, 2], [2, 1, 0], [1, 0, 2]], |order| {
        let port = ReservedPort::new();
        let start =
            |rank| Via::Shared.start(&[], rank, 3, &[("RINGFOLD_ADDRESS", &port.address())]);
        let job = Job((0..3).map(start).collect());
        let joining = order.map(|rank| (pause(100), job[rank].tell((), Rank::join)).1);
        assert_eq!(results(joining.into()).0, vec![Ok(()); 3]);
        job.call(Call::sum(1000));
    });
}

#[test]
fn a_rank_that_never_comes_is_named() {
    for error in refusals(&[(0, 4, USUAL), (2, 4, USUAL)], "2") {
        assert_says(error, &["ranks 1, 3 of 4 did not come"]);
    }
}

#[test]
fn a_rank_0_that_never_comes_is_named_with_the_address() {
    let port = ReservedPort::new();
    let settings = [
        ("RINGFOLD_ADDRESS", &*port.address()),
        ("RINGFOLD_TIMEOUT", "0.5"),
    ];
    let error = Via::Shared
        .start(&[], 1, 2, &settings)
        .ask((), Rank::join)
        .unwrap_err();
    assert_says(
        error,
        &["could not reach rank 0", &port.address(), "refused"],
    );
}

#[test]
fn a_duplicate_rank_a_wrong_size_and_differing_settings_are_named() {
    let cases: [(&[_], &[&str]); 4] = [
        (
            &[(0, 3, USUAL), (1, 3, USUAL), (1, 3, USUAL)],
            &["rank 1 joined twice"],
        ),
        (
            &[(0, 2, USUAL), (1, 3, USUAL)],
            &["a world size of 2", "a world size of 3"],
        ),
        (
            &[(0, 2, USUAL), (1, 2, ("RINGFOLD_ALGO", "Ring "))],
            &["ALGO=auto", "ALGO=ring"],
        ),
        (
            &[(0, 2, USUAL), (1, 2, ("RINGFOLD_PACK_BYTES", "1k"))],
            &["PACK_BYTES=32768", "PACK_BYTES=1024"],
        ),
    ];
    side_by_side(cases, |(ranks, texts)| {
        refusals(ranks, "60")
            .into_iter()
            .for_each(|error| assert_says(error, texts));
    });
}

#[test]
fn a_rank_that_comes_long_after_a_mistake_does_not_wait() {
    let id = UniqueId::local().unwrap().to_string();
    let job = Job([0, 0, 2]
        .map(|rank| Via::Shared.start(&[], rank, 3, &[("RINGFOLD_ID", &id)]))
        .into());
    let (outcomes, _) = results(job.tell(&[2], (), Rank::join));
    outcomes
        .into_iter()
        .for_each(|outcome| assert_says(outcome.unwrap_err(), &["rank 0 joined twice"]));
    pause(1000);
    let error = job[2].ask((), Rank::join).unwrap_err().to_string();
    assert!(
        error.contains("joined twice") || error.contains("a join has succeeded or failed"),
        "{error}"
    );
}

#[test]
fn a_port_in_use_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let rank = Via::Shared.start(&[], 0, 2, &[("RINGFOLD_ADDRESS", &address.to_string())]);
    assert_says(
        rank.ask((), Rank::join).unwrap_err(),
        &[&format!("port {} is in use", address.port())],
    );
}

#[test]
fn another_wire_version_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let rank = Via::Shared.start(
        &[],
        1,
        2,
        &[(
            "RINGFOLD_ADDRESS",
            &listener.local_addr().unwrap().to_string(),
        )],
    );
    let joining = rank.tell((), Rank::join);
    let (mut connection, _) = listener.accept().unwrap();
    connection.write_all(b"RINGFOLD\x63\0\0\0").unwrap();
    assert_says(joining.get().unwrap_err(), &["wire version 99"]);
}

#[test]
fn sixty_four_processes_start_and_sum_under_a_limit_of_1024_descriptors() {
    for via in [Via::Shared, Via::Tcp] {
        // A machine that is busy with other tests cannot meet the 5 s; the test below holds it to them.
        println!("{via:?}: {:.2?}", start_sixty_four(via));
    }
}

#[test]
#[ignore = "needs the machine to itself"]
fn alone_sixty_four_processes_take_under_five_seconds() {
    for via in [Via::Shared, Via::Tcp] {
        within(5 * SECOND, format!("{via:?}"), || start_sixty_four(via));
    }
}

fn start_sixty_four(via: Via) -> std::time::Duration {
    let started = now();
    let port = ReservedPort::new();
    let limited = ["sh", "-c", "ulimit -n 1024 && exec \"$0\""];
    let start = |rank| via.start(&limited, rank, 64, &[("RINGFOLD_ADDRESS", &port.address())]);
    let job = Job((0..64).map(start).collect()).joined();
    job.call(Call::sum(2));
    job.call(Call::sum(20_000));
    now() - started
}
