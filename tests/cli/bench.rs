//! `ringfold bench` on host memory.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ringfold::plan::{Form, Place, Plan, Step, Topology, check};
use ringfold::{Collective, bench::time_plans};
use serde_json::Value;

use crate::{distinct, figures, outcome, printed, ringfold, scratch};

#[test]
fn the_table_has_the_columns_of_nccl_tests_and_no_progress() {
    let table = printed(&mut ringfold("bench -e 64K"));
    let words = |line: &str| Vec::from_iter(line.split_whitespace().map(String::from));
    let heading = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong \
                   spread link algorithm";
    assert!(
        table.lines().any(|line| words(line).join(" ") == heading),
        "{table}"
    );
    let rows = Vec::from_iter(
        table
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(words),
    );
    assert_eq!(rows.len(), 14);
    for (row, bytes) in rows.iter().zip((3..).map(|power| 1 << power)) {
        assert_eq!(
            row[..5].join(" "),
            format!("{bytes} {} f32 sum -1", bytes / 4)
        );
        assert_eq!([&row[8], &row[12]], ["0", "0"]);
        assert_eq!(row[14], "shm");
        assert!(row[15].parse::<ringfold::Algorithm>().is_ok(), "{table}");
    }
    assert!(table.ends_with("# Out of bounds values : 0 OK\n"));
}

#[test]
fn every_collective_is_right_and_follows_the_formulas() {
    for layout in [
        "--ranks 3",
        "--ranks 3 --link tcp",
        "-g 3",
        "-t 3 -m 2 -u 1",
    ] {
        let (_, results) = figures(&mut ringfold(&format!(
            "bench all {layout} --memory host -b 100 -e 300K -f 3000 -n 1 -r all"
        )));
        assert_eq!(distinct(&results, "collective").len(), 17);
        for record in results
            .iter()
            .filter(|record| record["collective"] != "barrier")
        {
            let number = |field: &str| record[field].as_f64().unwrap();
            let (bus, parts, sizes) = match record["collective"].as_str().unwrap() {
                "all_reduce" => (4.0 / 3.0, 1.0, [100.0, 300_000.0]),
                "broadcast" | "reduce" | "send_receive" | "scan" | "exclusive_scan" => {
                    (1.0, 1.0, [100.0, 300_000.0])
                }
                _ => (2.0 / 3.0, 3.0, [96.0, 300_000.0]),
            };
            assert!(
                sizes.contains(&number("bytes"))
                    && number("bytes") == number("count") * 4.0 * parts,
                "{record}"
            );
            assert!(
                (number("algbw_gbps") * number("time_us") * 1e3 / number("bytes") - 1.0).abs()
                    < 1e-9,
                "{record}"
            );
            assert!(
                (number("busbw_gbps") / number("algbw_gbps") - bus).abs() < 1e-9,
                "{record}"
            );
        }
    }
}

#[test]
fn every_type_is_right_with_every_operator() {
    for ranks in [1, 3, 10] {
        let (_, results) = figures(&mut ringfold(&format!(
            "bench -g {ranks} --memory host -d all -o all -b 2K -e 2K -n 1"
        )));
        // Eight integers with nine operators, six floats with six, and bool with seven; in and out of place.
        assert_eq!(results.len(), 2 * (8 * 9 + 6 * 6 + 7));
    }
}

#[test]
fn processes_threads_and_their_ranks_multiply() {
    let (document, _) = figures(&mut ringfold(
        "bench all-to-all --ranks 8 -t 2 -g 2 --memory host -b 4K -e 4K -n 1",
    ));
    assert_eq!(
        [
            &document["ranks"],
            &document["processes"],
            &document["threads"]
        ],
        [8, 2, 2]
    );
}

#[test]
fn sizes_and_names_are_read_as_people_type_them() {
    let mut command = ringfold(
        "bench AllReduce -n 1 -d half,Float,bfloat16,uint8,INT64,double -o Prod,avg -p 0 -i 1k",
    );
    let (_, results) =
        figures(command.args(["--minbytes=1.5 KiB", "-e", " 4K\r", "--link", " TCP"]));
    assert_eq!(distinct(&results, "bytes"), ["1536", "2560", "3584"]);
    assert_eq!(
        distinct(&results, "type"),
        ["f16", "f32", "bf16", "u8", "i64", "f64"]
    );
    assert_eq!(distinct(&results, "operator"), ["product", "mean"]);
}

#[test]
fn every_way_of_timing_runs() {
    for flags in [
        "-z 1 -a 0",
        "-z 2 -a 2 -w 0",
        "-z 3 -m 2 -a 3",
        "--write-inputs --read-outputs -c 2 -T 60",
    ] {
        let (_, results) = figures(&mut ringfold(&format!(
            "bench -b 0 -e 4K -i 4K -n 3 -N 2 {flags}"
        )));
        assert_eq!(
            (results.len(), distinct(&results, "iterations")),
            (8, vec!["3".into()]),
            "{flags}"
        );
    }
}

#[test]
fn small_sizes_get_many_iterations() {
    let (_, results) = figures(&mut ringfold("bench --ranks 1 -b 8 -e 8"));
    assert!(
        results
            .iter()
            .all(|record| record["iterations"].as_u64() > Some(100)),
        "{results:?}"
    );
}

#[test]
fn without_checks_it_does_not_claim_any() {
    assert!(printed(&mut ringfold("bench -e 8 -n 1 -c 0")).ends_with("not checked\n"));
}

#[test]
fn the_plot_has_a_point_for_each_figure() {
    let svg = scratch("plot.svg");
    let json = scratch("figures.json");
    printed(
        ringfold("bench --algo auto,ring,tree -e 64 -n 1 --plot")
            .arg(&svg)
            .arg("-J")
            .arg(&json),
    );
    let document: serde_json::Value =
        serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let results = document["results"].as_array().unwrap();
    let svg = std::fs::read_to_string(svg).unwrap();
    assert_eq!(
        (distinct(results, "library"), results.len()),
        (vec!["ringfold".into(), "ring".into(), "tree".into()], 24)
    );
    assert_eq!(svg.matches("<circle").count(), 2 * 24);
    assert!(svg.contains("\ntree; link shm\n") && svg.contains("\nringfold: one-shot; link shm\n"));
    assert!(!svg.contains("NaN") && !svg.contains("inf"));
}

#[test]
fn a_figure_names_the_algorithm_and_the_link_that_ran() {
    let ran = |flags: &str| {
        let (_, results) = figures(&mut ringfold(&format!("bench {flags} -b 4K -e 4K -n 1")));
        ["library", "algorithm", "link"].map(|field| distinct(&results, field).join(" "))
    };
    assert_eq!(
        ran("all-to-all --algo ring,tree,direct"),
        ["direct", "direct", "shm"]
    );
    assert_eq!(
        ran("all-to-all --algo ring,tree --link tcp"),
        ["ringfold", "direct", "tcp"]
    );
    assert_eq!(
        ran("--algo ring,tree,ring --ranks 1"),
        ["ring tree", "ring tree", "none"]
    );
    let [library, algorithm, _] = ran("--algo hierarchical");
    assert!(library == "ringfold" && algorithm != "hierarchical");

    let table = printed(&mut ringfold("bench --algo hierarchical -e 8 -n 1"));
    assert!(table.contains("# hierarchical is left out"), "{table}");
}

#[test]
fn the_json_holds_the_machine_and_each_batch() {
    let (document, results) = figures(&mut ringfold("bench -b 8 -e 8"));
    assert_eq!(document["machines"][0]["system"], std::env::consts::OS);
    assert!(document["machines"][0]["cpus"].as_u64() > Some(0));
    for record in results {
        let mut batches: Vec<f64> = serde_json::from_value(record["batches_us"].clone()).unwrap();
        batches.sort_by(f64::total_cmp);
        assert_eq!((batches.len(), &record["time_us"]), (5, &batches[2].into()));
        let spread = (batches[3] - batches[0]) / batches[2];
        assert!((record["spread"].as_f64().unwrap() - spread).abs() < 1e-9);
    }
}

#[test]
fn a_saved_run_gives_the_same_table_again() {
    let json = scratch("saved.json");
    let flags = "bench all-reduce all-to-all barrier --algo auto,ring -e 64 -n 1 -J";
    let table = printed(ringfold(flags).arg(&json));
    assert_eq!(printed(ringfold("bench --from").arg(&json)), table);
}

#[test]
fn the_json_of_version_1_opens_whole() {
    /// Whether `new` has every value that `old` has.
    fn holds(new: &Value, old: &Value) -> bool {
        match (new, old) {
            (Value::Object(_), Value::Object(old)) => {
                old.iter().all(|(key, old)| holds(&new[key], old))
            }
            (Value::Array(new), Value::Array(old)) => {
                new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
            }
            _ => new == old,
        }
    }
    let path = "tests/cli/data/version-1/bench.json";
    let old: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let (new, results) = figures(&mut ringfold(&format!("bench --from {path}")));
    assert!(holds(&new, &old), "{new:#}");

    let svg = scratch("version-1.svg");
    let table = printed(ringfold(&format!("bench --from {path} --plot")).arg(&svg));
    assert_eq!(
        table.lines().filter(|line| !line.starts_with('#')).count(),
        3
    );
    // The barrier has no bandwidth, so it has one point where the others have two.
    let points = std::fs::read_to_string(svg)
        .unwrap()
        .matches("<circle")
        .count();
    assert_eq!(points, 2 * results.len() - 1);

    let refused = outcome(&mut ringfold("bench --from Cargo.toml"));
    assert!(refused.status == Some(1) && refused.err.contains("could not read Cargo.toml"));
}

#[test]
fn a_programs_own_plans_are_timed_beside_the_built_in_ones() {
    let plan = |rank: usize| {
        let sum = match rank {
            0 => Step::on(0).read(Place::Input).receive(1, Form::Term),
            _ => Step::on(0).receive(0, Form::Term).read(Place::Input),
        };
        let send = Step::on(0).read(Place::Input).send(1 - rank);
        Plan::new(1, [send, sum.write(Place::Output)]).out_of_place_only()
    };
    let plans = vec![plan(0), plan(1)];
    let proof = check(Collective::AllReduce, 0, &Topology::one_host(2), plans).unwrap();
    let time = |name, flags: &str| time_plans(&[(name, &proof)], flags.split(' '));

    let report = time("swap", "-b 4K -e 4K -n 1 --algo ring")
        .unwrap()
        .unwrap();
    let ran = report
        .results
        .iter()
        .map(|it| (it.algorithm.as_deref().unwrap(), it.in_place, it.wrong));
    let expected = [
        ("swap", false, Some(0)),
        ("ring", false, Some(0)),
        ("ring", true, Some(0)),
    ];
    assert_eq!(Vec::from_iter(ran), expected);

    for (name, flags, cause) in [
        ("nccl", "-e 8", "cannot name plans"),
        ("swap", "--ranks 3", "flags cannot"),
        ("swap", "--speed 3", "--speed"),
    ] {
        let error = time(name, flags).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_endless_run_stops_when_nobody_reads() {
    let mut bench = ringfold("bench -e 8 -n 1 -N 0")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    assert_eq!(
        BufReader::new(bench.stdout.take().unwrap())
            .lines()
            .take(30)
            .count(),
        30
    );
    assert!(bench.wait().unwrap().success());
}

#[test]
fn bad_flags_are_refused_with_the_cause() {
    for (flags, words) in [
        ("-b 2M -e 1M", "is above the last"),
        ("-b lots", "expected a size"),
        ("-b 8 -e 1G -i 0", "over 10000 sizes"),
        ("-d f32 -o xor", "cannot reduce f32"),
        ("-d quad", "choose from i8"),
        ("all-scatter", "choose from all_reduce"),
        ("all-gather -e 16", "too small"),
        ("broadcast -r 2", "no rank 2"),
        ("--ranks 3 -t 2", "no multiple"),
        ("--algo star", "star"),
        ("-G 4", "needs --memory cuda"),
        ("-z 1 -m 2", "use -z 3"),
        ("-R 1", "buffers need no registering"),
        ("-N 0 --json", "never ends"),
        ("--plot figures.png", "must end in .svg"),
        ("--plot nowhere/figures.svg", "directory that exists"),
    ] {
        let ended = outcome(&mut ringfold(&format!("bench {flags}")));
        assert!(
            ended.status == Some(2) && ended.err.contains(words) && ended.out.is_empty(),
            "{flags}: {ended:?}"
        );
    }
}
