//! `ringfold run`. The ranks are shell scripts.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Outcome, RINGFOLD, figures, outcome, printed, ringfold, scratch};

fn script(ranks: usize, text: &str) -> Command {
    let mut command = ringfold(&format!("run -n {ranks} -- sh -c"));
    command.arg(text);
    command
}

/// Two ranks that have each printed a line.
struct Running(Child, BufReader<ChildStdout>);

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut launcher = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut output = BufReader::new(launcher.stdout.take().unwrap());
        assert_eq!(output.by_ref().lines().take(2).count(), 2);
        Self(launcher, output)
    }

    fn signal(&self, name: &str) {
        printed(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{name} {}", self.0.id())),
        );
    }

    /// The status and the rest of the output, which ends only once every descendant has.
    fn end(mut self) -> (Option<i32>, String) {
        let start = Instant::now();
        let mut rest = String::new();
        self.1.read_to_string(&mut rest).unwrap();
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "a process outlived the job"
        );
        (self.0.wait().unwrap().code(), rest)
    }
}

#[test]
fn each_rank_learns_its_place_and_all_share_a_new_id() {
    let run = || {
        printed(&mut script(
            3,
            "echo $RINGFOLD_RANK $RINGFOLD_LOCAL_RANK $RINGFOLD_SIZE $RINGFOLD_ID",
        ))
    };
    let output = run();
    let id = output.split_whitespace().last().unwrap();
    let mut lines = Vec::from_iter(output.lines());
    lines.sort_unstable();
    assert_eq!(lines, [0, 1, 2].map(|rank| format!("{rank} {rank} 3 {id}")));
    assert!(id.parse::<ringfold::UniqueId>().is_ok() && !run().contains(id));
}

#[test]
fn torchruns_variables_are_set_too() {
    let names = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $OMP_NUM_THREADS $MASTER_PORT";
    let mut command = script(2, &format!("echo {names}"));
    let output = printed(command.env("RANK", "9").env("OMP_NUM_THREADS", "7"));
    let port: u16 = output.split_whitespace().last().unwrap().parse().unwrap();
    let mut lines = Vec::from_iter(output.lines());
    lines.sort_unstable();
    assert_ne!(port, 0);
    assert_eq!(
        lines,
        [0, 1].map(|rank| format!("{rank} {rank} 2 2 127.0.0.1 7 {port}"))
    );
}

/// Two ranks in a directory of their own. `await FILE` waits until the file names a process that has ended.
fn recovering(flags: &str, name: &str, text: &str) -> Outcome {
    let directory = scratch(name);
    _ = std::fs::remove_dir_all(&directory);
    std::fs::create_dir(&directory).unwrap();
    let wait = "await() { until [ -s $1 ] && ! kill -0 $(cat $1) 2>/dev/null; do sleep 0.02; done; sleep 0.3; }";
    let mut command = ringfold(&format!("run -n 2 {flags} -- sh -c"));
    outcome(
        command
            .arg(format!("{wait}; {text}"))
            .current_dir(directory),
    )
}

#[test]
fn survivors_may_finish_the_job() {
    let job = |ending: &str| {
        let text = format!("[ $RANK = 0 ] && echo $$ >lost && kill -KILL $$; await lost; {ending}");
        recovering("--keep-going", "survivors", &text)
    };
    let finished = job("echo finished");
    assert_eq!(
        (finished.status, &finished.out[..]),
        (Some(0), "finished\n")
    );
    assert_eq!(
        finished.err,
        "ringfold: rank 0 was killed by SIGKILL; the others go on\n"
    );
    assert_eq!(job("exit 3").status, Some(137));
}

#[test]
fn a_failure_after_a_rank_has_finished_fails_the_job() {
    let text = "[ $RANK = 0 ] && echo $$ >done && exit; await done; exit 3";
    let ended = recovering("--keep-going --max-restarts 2", "late-failure", text);
    assert_eq!(
        (ended.status, &ended.err[..]),
        (Some(3), "ringfold: rank 1 exited with status 3\n")
    );
}

#[test]
fn a_failed_rank_is_started_again_as_often_as_allowed() {
    let text = "[ $RANK = 0 ] && await done && exit; echo $RINGFOLD_RESTARTS; \
                [ $RINGFOLD_RESTARTS = 2 ] || exit 5; echo $$ >done";
    let enough = recovering("--max-restarts 2", "restarts", text);
    assert_eq!((enough.status, &enough.out[..]), (Some(0), "0\n1\n2\n"));
    let too_few = recovering("--max-restarts 1", "restarts", text);
    assert_eq!((too_few.status, &too_few.out[..]), (Some(5), "0\n1\n"));
}

#[test]
fn the_ranks_form_a_world_which_bench_joins() {
    let (document, results) =
        figures(ringfold("run -n 3").args([RINGFOLD, "bench", "-b", "1K", "-e", "1K", "-n", "2"]));
    assert_eq!((document["ranks"].as_u64(), results.len()), (Some(3), 2));
}

#[test]
fn arguments_pass_unchanged() {
    assert_eq!(
        printed(ringfold("run -n 1 printf [%s] -n --help").arg("a b;$c")),
        "[-n][--help][a b;$c]"
    );
}

#[test]
fn only_rank_0_gets_the_input() {
    let mut command = script(
        2,
        r#"[ $RINGFOLD_RANK = 0 ] && sleep 0.2; sed "s/^/$RINGFOLD_RANK /""#,
    );
    let mut launcher = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    launcher
        .stdin
        .take()
        .unwrap()
        .write_all(b"typed\n")
        .unwrap();
    assert_eq!(launcher.wait_with_output().unwrap().stdout, b"0 typed\n");
}

#[test]
fn a_failure_ends_the_rest_once_they_have_had_their_say() {
    let start = Instant::now();
    let ended = outcome(&mut script(
        3,
        "[ $RINGFOLD_RANK = 1 ] && exit 7; sleep 0.3; echo noticed; sleep 60; true",
    ));
    assert_eq!(
        (ended.status, &ended.out[..]),
        (Some(7), "noticed\nnoticed\n")
    );
    assert!(
        ended.err.contains("rank 1 exited with status 7"),
        "{}",
        ended.err
    );
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn a_rank_that_is_killed_gives_a_shells_status() {
    let ended = outcome(&mut script(1, "kill -KILL $$"));
    assert_eq!(
        (ended.status, &ended.err[..]),
        (Some(137), "ringfold: rank 0 was killed by SIGKILL\n")
    );
}

#[test]
fn a_request_to_end_reaches_every_rank() {
    let job = Running::start(&mut script(
        2,
        "trap 'echo saved; exit 0' TERM; (echo ready; exec sleep 60) & wait",
    ));
    job.signal("TERM");
    assert_eq!(job.end(), (Some(143), "saved\nsaved\n".into()));
}

#[test]
fn a_second_request_kills_ranks_that_ignore_the_first() {
    let mut job = Running::start(&mut script(
        2,
        "trap 'echo no' TERM; echo ready; for _ in 1 2; do sleep 60 & wait; done",
    ));
    job.signal("TERM");
    assert_eq!(job.1.by_ref().lines().take(2).count(), 2);
    job.signal("TERM");
    assert_eq!(job.end().0, Some(143));
}

#[test]
fn killing_the_launcher_leaves_not_even_a_ranks_child() {
    let job = Running::start(&mut script(2, "sleep 60 & echo ready; wait"));
    job.signal("KILL");
    assert_eq!(job.end().0, None);
}

#[test]
fn what_a_rank_leaves_running_ends_with_the_job() {
    assert_eq!(
        Running::start(&mut script(2, "sleep 60 & echo ready"))
            .end()
            .0,
        Some(0)
    );
}

#[test]
fn a_signal_that_nohup_ignores_stays_ignored() {
    let mut command = Command::new("nohup");
    command
        .args([
            RINGFOLD,
            "run",
            "-n",
            "2",
            "sh",
            "-c",
            "echo ready; sleep 0.5; echo done",
        ])
        .stdin(Stdio::null());
    let job = Running::start(&mut command);
    job.signal("HUP");
    assert_eq!(job.end(), (Some(0), "done\ndone\n".into()));
}

#[test]
fn what_cannot_start_is_named() {
    for (arguments, status, words) in [
        (
            "run -n 2 -- no-such-program",
            127,
            "could not start \"no-such-program\"",
        ),
        ("run -n 0 true", 2, "from 1 to 16384"),
        ("run -n 2", 2, "<PROGRAM>"),
    ] {
        let ended = outcome(&mut ringfold(arguments));
        assert!(
            ended.status == Some(status) && ended.err.contains(words),
            "{arguments}: {ended:?}"
        );
    }
}
