//! NVRTC's own cache, which the driver keeps for it. A hit there returns no assembler log.

use ringfold::cuda::precompile_where;

use crate::stand_in::counted;
use crate::support::alone;

const NO_CACHE_OF_OURS: (&str, &str) = ("XDG_CACHE_HOME", "/dev/null");

fn assert_builds_with_its_log() {
    let reports = precompile_where(90, |name| name == "utilities").unwrap();
    let log = &reports[0].log;
    assert!(log.contains("sm_90") && log.contains("spill"), "{log}");
}

#[test]
fn a_kernel_builds_with_its_log_on_a_second_run() {
    let home = std::env::temp_dir().join(format!("ringfold-nvrtc-{}", std::process::id()));
    let variables = [
        NO_CACHE_OF_OURS,
        ("CUDA_CACHE_PATH", home.to_str().unwrap()),
    ];
    for _ in 0..2 {
        alone(&variables, assert_builds_with_its_log);
    }
    let _ = std::fs::remove_dir_all(home);
}

/// The stand-in lacks the private tables behind that cache. But NVRTC calls `cuInit` only to look for it.
#[test]
fn nvrtc_does_not_ask_the_stand_in_for_its_cache() {
    alone(&[NO_CACHE_OF_OURS], || {
        assert_eq!(counted(["cuInit"], assert_builds_with_its_log), [0]);
    });
}
