//! `ringfold explain`, and the page that is made of its output.

use std::path::Path;

use ringfold::plan::{Topology, check};
use ringfold::study::Explanation;
use ringfold::{Algorithm, Collective, Scenario};

use crate::{outcome, printed, ringfold, scratch};

fn explain(arguments: &str) -> String {
    printed(&mut ringfold(&format!("explain {arguments}")))
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
}

#[test]
fn the_ring_is_shown_as_in_the_textbook() {
    let parts = [
        "ring, because the settings force it",
        "rank 2\n  at the start    chunk 1: input → rank 3\n  after round 1   chunk 0: rank 1 + input → rank 3\n",
        "rounds   6, in which a rank sends up to 6 messages",
        "sent     1.5 MiB",
        "chunk 0: ((1+2)+3)+0",
        "checker  proved",
    ];
    assert_has(&explain("All_Reduce --algo RING -n 4"), &parts);
}

#[test]
fn narrow_floats_send_wide_partial_sums() {
    // Each chunk is 1 MiB: a term, two partial sums of twice that, and three results.
    assert_has(
        &explain("all-reduce --algo ring -n 4 -d bf16 -s 4M"),
        &["sent     8 MiB", "travel as f32"],
    );
    assert_has(
        &explain("all-reduce --algo ring -n 4 -d bf16 -s 4M -o max"),
        &["sent     6 MiB"],
    );
}

#[test]
fn it_gives_the_choice_and_the_reason_that_a_real_call_logs() {
    for (size, link, layout) in [
        ("64", "auto", "2"),
        ("4M", "auto", "2"),
        ("64", "tcp", "2x1"),
        ("4M", "tcp", "2x1"),
    ] {
        let mut bench = ringfold(&format!("bench -b {size} -e {size} -n 1 --link {link}"));
        let log = outcome(bench.env("RINGFOLD_LOG", "info")).err;
        let flag = if std::thread::available_parallelism().unwrap().get() < 2 {
            "--oversubscribed"
        } else {
            ""
        };
        let text = explain(&format!("all-reduce -s {size} --hosts {layout} {flag}"));
        assert_has(
            &log,
            &[&format!("all_reduce by {}", text.lines().nth(1).unwrap())],
        );
    }
}

#[test]
fn every_collective_is_explained_on_awkward_hosts() {
    for collective in
        "all-reduce reduce-scatter all-gather broadcast reduce all-to-all gather scatter barrier scan exclusive-scan"
            .split(' ')
    {
        for layout in ["1", "3,1,2", "11x1"] {
            let picture = scratch("any.svg");
            let mut command = ringfold(&format!(
                "explain {collective} --hosts {layout} -s 1001 --svg"
            ));
            assert_has(
                &printed(command.arg(&picture)),
                &["checker  proved", "\n* "],
            );
            assert!(
                std::fs::read_to_string(picture)
                    .unwrap()
                    .ends_with("</svg>\n")
            );
        }
    }
}

#[test]
fn the_model_reaches_4096_ranks() {
    let parts = [
        "rounds   8190,",
        "sent     2 GiB",
        "from a sample of the ranks",
        "checker  not run",
    ];
    assert_has(
        &explain("all-reduce --algo ring --hosts 512x8 -s 1G"),
        &parts,
    );
    assert_has(
        &explain("all-reduce --algo doubling --hosts 512x8 -s 1K"),
        &["rounds   12,", "sent     12 KiB"],
    );
}

#[test]
fn bad_requests_name_their_cause() {
    for (arguments, cause) in [
        ("all-to-all --algo ring", "choose from auto, direct"),
        (
            "all-reduce --algo hierarchical",
            "no hierarchical algorithm for these hosts",
        ),
        ("all-reduce --algo rign", "is not an algorithm"),
        ("all-reduce -n 4097", "from 1 to 4096"),
        ("all-reduce --hosts 4096x4096", "reaches 4096 ranks"),
        ("all-reduce --hosts 4x", "such as 4x8"),
        ("all-reduce --hosts 2x2 -n 5", "has 4 ranks"),
        ("all-reduce -o xor", "needs integers"),
        (
            "all-reduce -n 17 --svg never-written.svg",
            "16 ranks at most",
        ),
        ("all-reduce --rank 4", "no rank 4"),
        ("all-reduce --bandwidth NaN", "expected a number"),
        ("all-gather -s 15", "16 bytes or more"),
        ("reduce -r 4", "no rank 4"),
        ("send-receive", "no algorithm to choose"),
    ] {
        let outcome = outcome(&mut ringfold(&format!("explain {arguments}")));
        assert!(
            outcome.status == Some(2) && outcome.err.contains(cause),
            "{arguments}: {outcome:?}"
        );
    }
}

#[test]
fn a_picture_numbers_its_chunks_names_its_halves_and_fits_a_screen() {
    let draw = |arguments: &str| {
        let path = scratch("looked-at.svg");
        printed(ringfold(&format!("explain {arguments} --svg")).arg(&path));
        std::fs::read_to_string(path).unwrap()
    };
    let halving = draw("all-reduce --algo halving-doubling -n 16");
    assert_has(
        &halving,
        &[">15<", ">reduce-scatter<", ">all-gather<", "A grey arrow"],
    );
    let width: usize = halving.split('"').nth(3).unwrap().parse().unwrap();
    assert!(width < 1500, "{width}");
    assert_has(
        &draw("all-reduce --algo tree"),
        &[">reduce<", ">broadcast<"],
    );
    // Each of the 16 parts is at one rank at the start and at one rank at the end. The legend has three.
    assert_eq!(
        draw("all-to-all --algo direct").matches('→').count(),
        2 * 16 + 3
    );
}

#[test]
fn a_programs_own_plans_are_listed_and_drawn_as_built_in_ones_are() {
    let mut scenario = Scenario::new(Collective::AllReduce, Topology::one_host(4));
    scenario.bytes = 1 << 20;
    scenario.forced = Some(Algorithm::Ring);
    let plans = scenario.select().unwrap().plans();
    let proof = check(Collective::AllReduce, 0, &scenario.topology, plans).unwrap();
    let own = Explanation::of_proof("my <ring>", &proof);

    let built_in = explain("all-reduce --algo ring -n 4");
    let (_, steps_and_cost) = built_in.split_once("\n\n").unwrap();
    assert_has(
        &own.to_string(),
        &[steps_and_cost, "* my <ring>", "\n  tree "],
    );
    let picture = Explanation::of_built_in(&scenario).unwrap().svg().unwrap();
    assert_eq!(
        own.svg().unwrap(),
        picture.replace("by ring", "by my &lt;ring&gt;")
    );

    let larger = Scenario::new(Collective::AllReduce, Topology::one_host(5));
    assert!(own.for_call(&larger).is_err());
}

/// Each picture's command stands in the page. Running it from the project's root draws the picture anew.
#[test]
fn the_manuals_pictures_are_what_the_command_draws() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |path: &Path| std::fs::read_to_string(path).unwrap().replace('\r', "");
    let page = read(&root.join("docs/algorithms.md"));
    let commands = page.lines().filter_map(|line| {
        line.strip_prefix("    ringfold ")?
            .split_once(" --svg docs/")
    });
    let mut drawn = 0;
    for (arguments, file) in commands {
        let fresh = scratch("manual.svg");
        printed(ringfold(arguments).arg("--svg").arg(&fresh));
        assert!(
            read(&fresh) == read(&root.join("docs").join(file)),
            "run `ringfold {arguments} --svg docs/{file}`"
        );
        assert_has(&page, &[&format!("]({file})")]);
        drawn += 1;
    }
    assert_eq!(drawn, page.matches("](images/").count());
    assert!(
        drawn >= ringfold::Algorithm::ALL.len() - 1,
        "every algorithm but the caller's own has a picture"
    );
}
