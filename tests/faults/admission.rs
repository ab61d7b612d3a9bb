//! Who may join a job: the same user where there is no secret, and holders of the token where there is one.

use ringfold::exchange::{IdIssuer, IdRequest};
use ringfold::{Communicator, Config, UniqueId};

use crate::rig::*;

const NOBODY: u32 = 65534;

fn become_user(_: &mut Rank, user: u32) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::setuid(user) }, 0);
}

fn start(rank: usize, settings: &[(&str, &str)]) -> Subprocess {
    let timeout = [("RINGFOLD_TIMEOUT", "60")];
    Via::Shared.start(&[], rank, 2, &[settings, &timeout].concat())
}

/// Another user claims rank 1 and is refused. The real rank 1 then joins.
fn assert_only_this_user_joins(first: Subprocess, settings: &[(&str, &str)]) {
    let job = Job(vec![first, start(1, settings)]);
    let joining = job[0].tell((), Rank::join);
    let intruder = start(1, settings);
    intruder.ask(NOBODY, become_user);
    let refusal = intruder.ask((), Rank::join).unwrap_err();
    assert_says(refusal, &["another user", "RINGFOLD_TOKEN"]);
    assert_eq!(
        [job[1].ask((), Rank::join), joining.get()],
        [Ok(()), Ok(())]
    );
    job.call(Call::sum(1000));
}

#[test]
#[ignore = "needs root"]
fn without_a_long_token_a_loopback_address_admits_only_the_same_user() {
    for (host, token) in [("localhost", ""), ("127.0.0.1", ""), ("127.0.0.1", "test")] {
        let port = ReservedPort::new();
        let address = port.address().replace("127.0.0.1", host);
        let settings = [("RINGFOLD_ADDRESS", &*address), ("RINGFOLD_TOKEN", token)];
        assert_only_this_user_joins(start(0, &settings), &settings);
    }
}

#[test]
#[ignore = "needs root"]
fn without_a_long_token_a_local_id_from_a_store_admits_only_the_same_user() {
    for token in ["", "test"] {
        let mut config = Config::default();
        config.set("TOKEN", token).unwrap();
        let issuer = IdIssuer::new(true, &config).unwrap();
        let request = IdRequest::new(1, &config).unwrap();
        let answer = issuer.answer(1, request.bytes()).unwrap();
        let id = request.open(&answer).unwrap().to_string();
        let settings = [("RINGFOLD_ID", &*id), ("RINGFOLD_TOKEN", token)];
        assert_only_this_user_joins(start(0, &settings), &settings);
    }
}

#[test]
#[ignore = "needs root"]
fn a_token_admits_another_user() {
    let port = ReservedPort::new();
    let address = port.address();
    let settings = [
        ("RINGFOLD_ADDRESS", &*address),
        ("RINGFOLD_TOKEN", "4d1f0c6a9be2478f"),
    ];
    let job = Job(vec![start(0, &settings), start(1, &settings)]);
    job[1].ask(NOBODY, become_user);
    job.joined().call(Call::sum(100_000));
}

#[test]
fn an_id_that_is_made_with_a_token_is_not_enough_by_itself() {
    let with_token = |token: &str| {
        let mut config = Config::default();
        config.set("TOKEN", token).unwrap();
        config
    };
    let id: UniqueId = IdIssuer::new(true, &with_token("right")).unwrap().id();
    for (token, cause) in [("", "made with a token"), ("wrong", "another secret")] {
        let refusal = Communicator::join(id, 1, 2, &with_token(token)).unwrap_err();
        assert_says(refusal, &[cause, "RINGFOLD_TOKEN"]);
    }
    side_by_side(0..2, |rank| {
        let mut comm = Communicator::join(id, rank, 2, &with_token("right")).unwrap();
        Call::sum(1000).make(&mut comm).unwrap();
    });
}

#[test]
fn a_misspelt_token_is_an_error_and_another_unknown_variable_is_named() {
    let read = |_: &mut Rank, ()| Config::from_env().map(drop);
    let misspelt = [
        ("RINGFOLD_TOKN", "4d1f0c6a9be2478f"),
        ("RINGFOLD_TOKEN", " "),
    ];
    let process = Subprocess::start(&[], &misspelt);
    let refusal = process.ask((), read).unwrap_err();
    assert_says(refusal, &["RINGFOLD_TOKN", "RINGFOLD_TOKEN"]);

    let process = Subprocess::start(&[], &[("RINGFOLD_TIMOUT", "5")]);
    assert_eq!(
        [process.ask((), read), process.ask((), read)],
        [Ok(()), Ok(())]
    );
    assert_eq!(process.log().matches("mean RINGFOLD_TIMEOUT").count(), 1);
}
