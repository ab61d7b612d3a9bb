//! `ringfold bench` on CUDA memory. `scripts/test` supplies the stand-in driver and NVRTC.

use std::process::Command;

use crate::against::OURS;
use crate::{distinct, figures, outcome, ringfold};

fn bench(flags: &str) -> Command {
    ringfold(&format!("bench -b 8K -e 8K -n 1 {flags}"))
}

#[test]
fn every_collective_is_right_on_every_link() {
    for layout in [
        "--ranks 3",
        "-t 2 --link shm -u 1",
        "--ranks 2 --link tcp",
        "-g 2 -m 2",
    ] {
        let (document, results) = figures(&mut bench(&format!("all --memory cuda {layout}")));
        assert_eq!(
            (&document["memory"], distinct(&results, "collective").len()),
            (&"cuda".into(), 17)
        );
    }
}

#[test]
fn as_in_nccl_tests_g_means_gpus_where_there_are_some() {
    assert_eq!(figures(&mut bench("-g 2")).0["memory"], "cuda");
    assert_eq!(
        figures(&mut bench("-g 2 --memory host")).0["memory"],
        "host"
    );
    let none = [("STAND_IN_DEVICES", "0"), ("CUDA_VISIBLE_DEVICES", "")];
    assert_eq!(figures(bench("-g 2").envs(none)).0["memory"], "host");
}

#[test]
fn a_figure_names_the_link_between_the_gpus() {
    for (layout, link) in [
        ("-t 2", "direct"),
        ("--ranks 2", "p2p"),
        ("-t 2 --link shm", "pinned"),
        ("--link tcp --ranks 2", "tcp"),
    ] {
        let (_, results) = figures(&mut bench(&format!("--memory cuda {layout}")));
        assert_eq!(distinct(&results, "link"), [link]);
    }
}

#[test]
fn graphs_are_captured_checked_and_replayed() {
    for layout in ["-t 2", "-g 2", "--ranks 2"] {
        let (document, _) = figures(&mut bench(&format!(
            "all-reduce send-receive --memory cuda -G 2 {layout}"
        )));
        assert_eq!(document["timing"]["graph_replays"], 2);
    }
}

#[test]
fn a_comparison_takes_the_gpu_even_if_ranks_must_share_it() {
    for layout in ["-t 2", "-g 2", "--ranks 2 -G 1", "--ranks 2 --link tcp"] {
        let mut command = bench(&format!("{layout} --against"));
        let (document, results) = figures(command.arg(&*OURS).env("STAND_IN_DEVICES", "1"));
        assert_eq!(document["memory"], "cuda");
        assert_eq!(distinct(&results, "library"), ["ringfold", "ring", "nccl"]);
    }
}

#[test]
fn without_a_gpu_a_comparison_takes_the_host_and_cuda_is_refused() {
    let none = [("STAND_IN_DEVICES", "0"), ("CUDA_VISIBLE_DEVICES", "")];
    assert_eq!(
        figures(bench("--against").arg(&*OURS).envs(none)).0["memory"],
        "host"
    );
    let ended = outcome(bench("--memory cuda").envs(none));
    assert!(
        ended.status == Some(1) && ended.err.starts_with("ringfold: --memory cuda: "),
        "{ended:?}"
    );
}
