//! `ringfold doctor`.

use std::process::Command;

use crate::{RINGFOLD, outcome, printed, ringfold};

#[test]
fn having_no_gpu_is_no_problem() {
    let report = printed(
        ringfold("doctor")
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("RINGFOLD_TOKEN", "hunter2"),
    );
    for part in [
        "ok       CPU",
        "ok       shared memory",
        "interfaces",
        "RINGFOLD_TOKEN set",
        "No problem found",
    ] {
        assert!(report.contains(part), "no {part:?} in\n{report}");
    }
    assert!(!report.contains("hunter2"));
}

#[test]
#[cfg(feature = "cuda")]
fn each_gpu_runs_a_kernel() {
    let report = printed(&mut ringfold("doctor"));
    let gpus = ringfold::cuda::device_count().unwrap_or(0);
    assert_eq!(
        report.matches("compiled and ran a kernel").count(),
        gpus,
        "{report}"
    );
    assert_eq!(
        [
            report.contains("none; host buffers"),
            report.contains("peer access")
        ],
        [gpus == 0, gpus > 1]
    );
}

#[test]
fn a_problem_comes_with_its_remedy() {
    for (variable, value, fact, remedy) in [
        (
            "RINGFOLD_SOCKET_IFNAME",
            "=nothing",
            "no network interface matches",
            "→ make RINGFOLD_SOCKET_IFNAME",
        ),
        (
            "RINGFOLD_TIMEOUT",
            "soon",
            "RINGFOLD_TIMEOUT: \"soon\"",
            "→ correct or unset",
        ),
        (
            "RINGFOLD_LOG",
            "loud",
            "RINGFOLD_LOG: \"loud\"",
            "→ correct or unset",
        ),
        (
            "RINGFOLD_RANK",
            "0",
            "RINGFOLD_SIZE",
            "→ unset the launcher's",
        ),
    ] {
        let outcome = outcome(ringfold("doctor").env(variable, value));
        let problem = outcome.out.split_once("PROBLEM").unwrap_or_default().1;
        assert!(
            outcome.status == Some(1) && problem.contains(fact) && problem.contains(remedy),
            "{outcome:#?}"
        );
    }
}

/// Whether some link counts as slow depends on what else this machine is doing.
#[test]
#[cfg(unix)]
fn under_a_launcher_every_pair_is_tested() {
    let script = format!("RINGFOLD_HOSTID=$((RINGFOLD_RANK / 3)) exec '{RINGFOLD}' doctor");
    let report = outcome(ringfold("run -n 5 -- sh -c").arg(script)).out;
    for part in [
        "ranks 0, 1, 2, 3, 4",
        "shared memory  pairs tested: 4;",
        "TCP            pairs tested: 6;",
    ] {
        assert_eq!(report.matches(part).count(), 1, "{part:?} in\n{report}");
    }
    assert!(!report.contains("damaged"), "{report}");
}

/// Four hosts on a bridge, all within a network namespace that ends with the script. `$0` is the command.
const FOUR_HOSTS: &str = r#"
set -e
mount -t tmpfs none /run
ip link add switch type bridge
ip link set switch up
for rank in 0 1 2 3; do
    ip netns add host$rank
    ip link add port$rank type veth peer name eth0 netns host$rank
    ip link set port$rank master switch up
    ip -n host$rank address add 10.7.0.1$rank/24 dev eth0
    ip -n host$rank link set eth0 up
    ip -n host$rank link set lo up
done
ip netns exec host2 tc qdisc add dev eth0 root tbf rate 100mbit burst 64kb latency 200ms
export RINGFOLD_TOKEN=4d1f0c6a9be2478f RINGFOLD_TIMEOUT=60 WORLD_SIZE=4 MASTER_ADDR=10.7.0.10 MASTER_PORT=29500
for rank in 1 2 3; do RANK=$rank ip netns exec host$rank "$0" "$@" & done
RANK=0 ip netns exec host0 "$0" "$@"
"#;

fn on_four_hosts(arguments: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["-Urnm", "sh", "-c", FOUR_HOSTS, RINGFOLD]);
    command.args(arguments.split(' '));
    command
}

#[test]
#[ignore = "needs Linux, iproute2 and the right to make network namespaces"]
fn the_protection_between_hosts_is_shown() {
    for (setting, link, finding) in [
        (
            "1",
            "tcp-encrypted",
            "ok       protection     encryption (AES",
        ),
        (
            "0",
            "tcp-checksum",
            "note     protection     only a checksum",
        ),
    ] {
        let run =
            |arguments| outcome(on_four_hosts(arguments).env("RINGFOLD_ENCRYPTION", setting)).out;
        let table = run("bench -e 8 -n 1");
        assert!(table.contains(link), "{table}");
        let report = run("doctor");
        assert!(report.contains(finding), "{report}");
    }
}

#[test]
#[ignore = "needs Linux, iproute2 and the right to make network namespaces"]
fn a_throttled_host_is_pointed_out() {
    let outcome = outcome(&mut on_four_hosts("doctor"));
    println!("{}", outcome.out);
    let slow = Vec::from_iter(outcome.out.lines().filter(|line| line.contains("PROBLEM")));
    assert!(outcome.status == Some(1) && slow.len() == 3, "{outcome:#?}");
    assert!(
        slow.iter()
            .all(|line| line.contains("slow link      rank 2 (")),
        "{slow:#?}"
    );
    assert!(outcome.out.contains("all 3 have rank 2"));
}
