//! `ringfold bench --against`, with our own C library and with one that is wrong on purpose.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;

use crate::{RINGFOLD, distinct, figures, outcome, printed, ringfold, scratch};

/// Our C library. Testing the workspace builds it; testing this package alone does not, so then it is built here.
pub static OURS: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(RINGFOLD)
        .with_file_name("deps")
        .join(format!("{DLL_PREFIX}nccl{DLL_SUFFIX}"));
    if last_change(&library)
        < last_change(Path::new("src/nccl")).max(last_change(Path::new("src/comm")))
    {
        let profile = if cfg!(debug_assertions) {
            "dev"
        } else {
            "release"
        };
        let mut build = Command::new(env!("CARGO"));
        build.args([
            "build",
            "--quiet",
            "-p",
            "ringfold",
            "-p",
            "ringfold-nccl",
            "--lib",
            "--profile",
            profile,
        ]);
        assert!(build.status().unwrap().success());
    }
    library
});

fn last_change(path: &Path) -> Option<SystemTime> {
    match path.read_dir() {
        Ok(entries) => entries
            .flatten()
            .filter_map(|entry| last_change(&entry.path()))
            .max(),
        Err(_) => path.metadata().and_then(|file| file.modified()).ok(),
    }
}

static FAULTY: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = scratch(&format!("faulty{DLL_SUFFIX}"));
    let flags = [
        "--edition=2024",
        "--crate-type=cdylib",
        "tests/cli/faulty_nccl.rs",
        "-o",
    ];
    assert!(
        Command::new("rustc")
            .args(flags)
            .arg(&library)
            .status()
            .unwrap()
            .success()
    );
    library
});

fn against(library: &Path, flags: &str) -> Command {
    let mut command = ringfold(&format!("bench --memory host -n 1 {flags} --against"));
    command.arg(library);
    command
}

#[test]
fn both_libraries_are_checked_in_every_layout() {
    for layout in ["--ranks 3", "--ranks 2 --link tcp", "-t 2 -m 2", "-g 2"] {
        let (_, results) = figures(&mut against(
            &OURS,
            &format!("all {layout} -b 80K -e 80K -o avg -d bf16"),
        ));
        assert_eq!(distinct(&results, "library"), ["ringfold", "ring", "nccl"]);
        let theirs = Vec::from_iter(
            results
                .into_iter()
                .filter(|record| record["library"] == "nccl"),
        );
        assert_eq!(distinct(&theirs, "collective").len(), 9, "{layout}");
    }
}

#[test]
fn types_and_operators_have_nccls_codes() {
    let (_, results) = figures(&mut against(
        &OURS,
        "-g 3 -d all -o all -b 1K -e 1K --algo auto",
    ));
    assert_eq!(
        results
            .iter()
            .filter(|record| record["library"] == "nccl")
            .count(),
        2 * 12 * 5
    );
}

#[test]
fn a_ratio_is_their_time_over_ours() {
    let (document, results) = figures(&mut against(&OURS, "-e 32"));
    assert_eq!(document["against"]["same_entry"], cfg!(feature = "cuda"));
    let mut product = 1.0;
    for records in results.chunks(3) {
        let [ours, ring, theirs] = [0, 1, 2].map(|at| records[at]["time_us"].as_f64().unwrap());
        assert!((records[0]["ratio"].as_f64().unwrap() * ours / theirs - 1.0).abs() < 1e-9);
        assert!((records[1]["ratio"].as_f64().unwrap() * ring / theirs - 1.0).abs() < 1e-9);
        product *= theirs / ours;
    }
    let mean = document["against"]["geometric_mean"]["ringfold"]
        .as_f64()
        .unwrap();
    assert!((mean.powi(6) / product - 1.0).abs() < 1e-9);
    assert!(printed(&mut against(&OURS, "-e 8")).contains("# Geometric mean of nccl / ring: "));
}

#[test]
fn each_wrong_element_is_counted_and_fails_the_run() {
    let flags = "--ranks 1 -b 2M -e 2M";
    figures(&mut against(&FAULTY, flags));
    for (fault, wrong) in [
        ("bit", 2),
        ("short", 1),
        ("swap", 4),
        ("overrun", 2),
        ("input", 1),
    ] {
        let ended = outcome(against(&FAULTY, flags).env("FAULT", fault));
        assert_eq!(ended.status, Some(1), "{fault}");
        assert!(
            ended
                .out
                .ends_with(&format!("# Out of bounds values : {wrong} FAILED\n")),
            "{fault}: {}",
            ended.out
        );
        assert!(
            ended.err.contains("wrong results from nccl") && !ended.err.contains("from ring"),
            "{}",
            ended.err
        );
    }
}

#[test]
fn a_ratio_that_noise_swamps_comes_with_a_warning() {
    let erratic = || {
        let mut command = against(&FAULTY, "--ranks 1 -e 8 --algo auto");
        command.env("FAULT", "erratic");
        command
    };
    let table = printed(&mut erratic());
    assert!(
        table.contains("! ") && table.contains("# WARNING"),
        "{table}"
    );
    let (document, results) = figures(&mut erratic());
    assert!(results[0]["noisy"] == true && document["warnings"][0].is_string());
}

#[test]
fn the_other_librarys_errors_and_hangs_are_reported() {
    for (fault, flag, words) in [
        ("error", "", "ncclAllReduce failed: a planted error"),
        ("hang", "-T 1", "took over 1 s"),
    ] {
        let ended =
            outcome(against(&FAULTY, &format!("--ranks 1 -e 8 {flag}")).env("FAULT", fault));
        assert!(
            ended.status == Some(1) && ended.err.contains(words),
            "{ended:?}"
        );
    }
    let ended = outcome(&mut against(Path::new("Cargo.toml"), ""));
    assert!(
        ended.status == Some(1) && ended.err.contains("could not load Cargo.toml"),
        "{ended:?}"
    );
}
