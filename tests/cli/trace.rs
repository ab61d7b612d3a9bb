//! `RINGFOLD_LOG`, `RINGFOLD_TRACE` and `ringfold trace`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringfold::{Communicator, Config, Operation, Sum, UniqueId};
use serde_json::Value;

use crate::{outcome, printed, ringfold, scratch};

#[test]
fn the_log_says_why_a_link_is_not_faster() {
    let log = |level: &str, tcp: &str| {
        outcome(
            ringfold("bench -b 8 -e 8 -n 1")
                .env("RINGFOLD_LOG", level)
                .env("RINGFOLD_SHM_DISABLE", tcp),
        )
    };
    assert!(
        log(" Info\r\n", "0")
            .err
            .contains("shared memory to rank 1")
    );
    let why = "TCP to rank 0, not shared memory, because shared memory is off here (RINGFOLD_SHM_DISABLE)";
    assert!(log("debug", "1").err.contains(why));
    assert_eq!(log("warn", "1").err, "");
    let refused = log("loud", "0");
    assert!(
        refused.status != Some(0)
            && refused
                .err
                .contains("RINGFOLD_LOG: \"loud\" is not a level")
    );
}

/// Runs `body` on three threads, and returns the directory of their timelines.
fn traced(name: &str, body: impl Fn(&mut Communicator, &Path) + Sync) -> PathBuf {
    let directory = scratch(name);
    let id = UniqueId::local().unwrap();
    let mut config = Config::default();
    _ = std::fs::remove_dir_all(&directory);
    config.trace = Some(directory.clone());
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let id = &id;
            let config = &config;
            let body = &body;
            let directory = &directory;
            scope.spawn(move || {
                body(
                    &mut Communicator::join(id, rank, 3, config).unwrap(),
                    directory,
                )
            });
        }
    });
    directory
}

/// What the command prints, and the events that it writes.
fn merged(directory: &Path) -> (String, Vec<Value>) {
    let report = printed(ringfold("trace").arg(directory));
    (
        report,
        serde_json::from_slice(&std::fs::read(directory.join("merged.json")).unwrap()).unwrap(),
    )
}

fn late_job(name: &str) -> PathBuf {
    traced(name, |comm, _| {
        for step in 0..9 {
            if comm.rank() == 1 && step % 4 == 2 {
                std::thread::sleep(Duration::from_millis(400));
            }
            comm.all_reduce(&mut [1.0_f32; 100], Sum).unwrap();
        }
    })
}

fn assert_rank_1_is_late(directory: &Path) {
    let (report, events) = merged(directory);
    let blamed = report
        .lines()
        .find(|line| line.contains("the late one"))
        .unwrap_or_default();
    assert_eq!(
        Vec::from_iter(blamed.split_whitespace().take(2)),
        ["1", "9"],
        "{report}"
    );
    let time = |event: &Value| event["ts"].as_f64().unwrap();
    let long = events
        .windows(2)
        .filter(|pair| pair[0]["name"] == "LATE" && time(&pair[1]) - time(&pair[0]) > 2e5);
    let long = long
        .map(|pair| [&pair[0]["tid"], &pair[0]["args"]["sequence"]].map(|it| it.as_u64().unwrap()));
    assert_eq!(Vec::from_iter(long), [[2, 2], [2, 6]]);
}

#[test]
fn a_late_rank_stands_out_whatever_the_clocks_say() {
    let directory = late_job("late");
    assert_rank_1_is_late(&directory);

    // Move rank 2 to a host whose clock is a minute ahead.
    let mut files = directory
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let path = files
        .find(|path| path.to_string_lossy().ends_with("rank-2.trace.json"))
        .unwrap();
    let mut events: Vec<Value> =
        serde_json::from_str(&(std::fs::read_to_string(&path).unwrap() + "]")).unwrap();
    events[0]["args"]["host"] = "elsewhere".into();
    events[2..]
        .iter_mut()
        .for_each(|event| event["ts"] = (event["ts"].as_f64().unwrap() + 6e7).into());
    let lines = Vec::from_iter(events.iter().map(Value::to_string));
    std::fs::write(path, format!("[{}\n,{{\"cut sho", lines.join("\n,"))).unwrap();
    assert_rank_1_is_late(&directory);
}

#[test]
fn groups_and_started_work_are_on_the_timeline() {
    let directory = traced("kinds", |comm, _| {
        let next = (comm.rank() + 1) % 3;
        let previous = (comm.rank() + 2) % 3;
        let sent = [7_u8];
        let mut received = [0_u8];
        let mut shared = [1_i32];
        let transfers = [
            Operation::send(&sent, next),
            Operation::receive(&mut received, previous),
        ];
        comm.group(
            transfers
                .into_iter()
                .chain([Operation::broadcast(&mut shared, 0)]),
        )
        .unwrap();
        comm.start(|comm| comm.barrier()).wait().unwrap();
    });
    let (_, events) = merged(&directory);
    let count = |key: &str, value: &str| events.iter().filter(|event| event[key] == value).count();
    assert_eq!(
        [
            count("name", "broadcast"),
            count("name", "barrier"),
            count("name", "rank 2: send to 0")
        ],
        [3, 3, 2]
    );
    assert_eq!(
        [count("ph", "b"), count("ph", "e"), count("ph", "E")],
        [6, 6, count("ph", "B")]
    );
}

#[test]
fn a_job_that_hangs_shows_who_is_in_which_call() {
    traced("hung", |comm, directory| {
        comm.barrier().unwrap();
        if comm.rank() == 2 {
            let waits = |report: &str| {
                [0, 1].map(|rank| {
                    report.contains(&format!("rank {rank} has not returned from #1, barrier"))
                })
            };
            let mut reports = (0..500).map(|_| merged(directory).0);
            assert!(
                !reports
                    .find(|report| waits(report) == [true; 2])
                    .unwrap()
                    .contains("rank 2 has not")
            );
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_timeline_of_version_1_opens_whole() {
    let directory = scratch("version-1");
    std::fs::create_dir_all(&directory).unwrap();
    let mut written = Vec::<Value>::new();
    for rank in 0..2 {
        let name = format!("3a47c753275b6ab9-rank-{rank}.trace.json");
        let text = std::fs::read_to_string(format!("tests/cli/data/version-1/{name}")).unwrap();
        std::fs::write(directory.join(name), &text).unwrap();
        written.extend(serde_json::from_str::<Vec<Value>>(&(text + "]")).unwrap());
    }
    let (report, mut events) = merged(&directory);
    while let Some(index) = events.iter().position(|event| event["name"] == "LATE") {
        events.drain(index..index + 2);
    }
    // Merging counts times from the first event, and changes nothing else.
    let origin = written
        .iter()
        .filter_map(|event| event["ts"].as_f64())
        .fold(f64::MAX, f64::min);
    for event in &mut written {
        if let Some(time) = event["ts"].as_f64() {
            event["ts"] = (time - origin).into();
        }
    }
    assert_eq!(events, written);
    let calls = report
        .lines()
        .skip(2)
        .take(2)
        .map(|line| line.split_whitespace().nth(1));
    assert_eq!(Vec::from_iter(calls), [Some("8"); 2], "{report}");
}

#[cfg(unix)]
#[test]
fn a_limit_on_the_size_of_files_ends_the_timeline_and_not_the_job() {
    let directory = scratch("limited");
    _ = std::fs::remove_dir_all(&directory);
    let mut shell = std::process::Command::new("sh");
    shell.args([
        "-c",
        "ulimit -f 8 && exec $0 bench --ranks 1 -e 8 -n 500",
        crate::RINGFOLD,
    ]);
    printed(shell.env("RINGFOLD_TRACE", &directory));
    assert!((10..500).contains(&merged(&directory).1.len()));
}

#[test]
fn a_directory_that_will_not_do_is_named() {
    let file = scratch("not-a-directory");
    std::fs::write(&file, "").unwrap();
    let refused = outcome(ringfold("bench -b 8 -e 8").env("RINGFOLD_TRACE", &file));
    assert!(
        refused.status == Some(1) && refused.err.contains("for RINGFOLD_TRACE"),
        "{refused:?}"
    );
    let empty = outcome(ringfold("trace").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs")));
    assert!(
        empty.status == Some(1) && empty.err.contains("holds no timeline"),
        "{empty:?}"
    );
}
