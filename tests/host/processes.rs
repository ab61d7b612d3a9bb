//! What each system must do for processes in its own way: notice a death, and keep a job together.

use std::time::{Duration, Instant};

use ringfold::{Communicator, Error, Sum};

use crate::common::ranks::{Children, Links, Ranks, TIME_LIMIT};

#[test]
fn a_killed_rank_is_named_long_before_the_timeout() {
    for links in [Links::Shared, Links::Tcp] {
        let body = |rank| {
            let mut comm = Communicator::from_launcher(&Ranks::new(3, links).config(rank)).unwrap();
            assert_eq!(
                comm.members()[2].host,
                if links == Links::Shared { 0 } else { 2 }
            );
            let mut values = vec![1_u32; 100_000];
            comm.all_reduce(&mut values, Sum).unwrap();
            if rank == 1 {
                // Once the others have said that their results are in.
                [0, 2]
                    .into_iter()
                    .for_each(|peer| comm.receive(&mut [0_u8], peer).unwrap());
                println!("{READY}");
                std::thread::sleep(TIME_LIMIT);
            }
            comm.send(&[0_u8], 1).unwrap();
            let start = Instant::now();
            let outcome = comm.all_reduce(&mut values, Sum);
            assert!(
                matches!(outcome, Err(Error::Lost { rank: 1, .. })),
                "{outcome:?}"
            );
            assert!(start.elapsed() < TIME_LIMIT / 4);
        };
        let Some(mut children) = Children::start(3, body) else {
            continue;
        };
        let _output = await_ready(&mut children.0[1], 1);
        std::thread::sleep(Duration::from_millis(50)); // So that the others are asleep.
        children.0[1].kill().unwrap();
        children.expect_success_of(0, "the world");
        children.expect_success_of(2, "the world");
    }
}

const READY: &str = "this rank is ready";

/// Reads a process's output until `ranks` ranks are ready, and returns the rest of it.
fn await_ready(
    process: &mut std::process::Child,
    ranks: usize,
) -> impl Iterator<Item = String> + use<> {
    let output = std::io::BufReader::new(process.stdout.take().unwrap());
    let mut lines = std::io::BufRead::lines(output).map_while(Result::ok);
    assert_eq!(
        lines
            .by_ref()
            .filter(|line| line.contains(READY))
            .take(ranks)
            .count(),
        ranks
    );
    lines
}

#[cfg(feature = "cli")]
mod launcher {
    use std::process::{Child, Stdio};

    use super::*;
    use crate::common::ranks::command_for;

    /// Runs this test again under `ringfold run`. Each rank joins in an all-reduce, and then runs `body`.
    fn launch(body: impl FnOnce(usize)) -> Child {
        if std::env::var_os("TEST_LAUNCHED").is_some() {
            let mut comm = Communicator::from_env().unwrap();
            let rank = comm.rank();
            let mut values = [1 << comm.rank(), 10 * comm.rank() as u32];
            comm.all_reduce(&mut values, Sum).unwrap();
            assert_eq!(values, [7, 30]);
            drop(comm);
            println!("{READY}");
            body(rank);
            std::process::exit(0);
        }
        let rank = command_for(std::env::current_exe().unwrap());
        let mut launcher = command_for(env!("CARGO_BIN_EXE_ringfold"));
        launcher
            .args(["run", "-n", "3", "--"])
            .arg(rank.get_program())
            .args(rank.get_args());
        launcher.args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--quiet",
        ]);
        launcher
            .env("TEST_LAUNCHED", "1")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    }

    /// The launcher's status, once every rank has closed its output, which must be long before it would wake.
    fn end(mut launcher: Child, then: impl FnOnce(&mut Child)) -> Option<i32> {
        let rest = await_ready(&mut launcher, 3);
        let start = Instant::now();
        then(&mut launcher);
        rest.for_each(drop);
        assert!(start.elapsed() < TIME_LIMIT / 2, "a rank outlived the job");
        launcher.wait().unwrap().code()
    }

    #[test]
    fn ranks_form_a_world_and_succeed() {
        assert_eq!(end(launch(|_| {}), |_| {}), Some(0));
    }

    #[test]
    fn a_failure_ends_the_other_ranks_and_gives_its_status() {
        let body = |rank| {
            if rank == 1 {
                std::process::exit(7)
            } else {
                std::thread::sleep(TIME_LIMIT)
            }
        };
        assert_eq!(end(launch(body), |_| {}), Some(7));
    }

    #[test]
    fn no_rank_outlives_a_killed_launcher() {
        end(launch(|_| std::thread::sleep(TIME_LIMIT)), |launcher| {
            launcher.kill().unwrap()
        });
    }
}
