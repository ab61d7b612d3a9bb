//! Jobs in awkward surroundings: a pod's variables, limits on files, late names and bare cables.

use ringfold::UniqueId;

use crate::rig::*;

const TOKEN: (&str, &str) = ("RINGFOLD_TOKEN", "4d1f0c6a9be2478f90a3d57c1e68b2f4");

fn hosts_of(job: &Job) -> Vec<usize> {
    job[0].ask((), |rank, ()| {
        Vec::from_iter(rank.members().iter().map(|member| member.host))
    })
}

/// Four processes with Open MPI's variables, in a pod that exports a rank and a size of its own.
fn in_a_pod(pod: &[(&str, &str)]) -> Job {
    let name = format!("{:?}", now());
    let start = |rank: usize| {
        let launcher = [
            ("OMPI_COMM_WORLD_RANK", &*rank.to_string()),
            ("OMPI_COMM_WORLD_SIZE", "4"),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", "4"),
            ("PMIX_NAMESPACE", &name),
        ];
        Subprocess::start(&[], &[pod, &launcher].concat())
    };
    Job((0..4).map(start).collect())
}

#[test]
fn a_launcher_in_a_pod_of_one_makes_one_world() {
    let job = in_a_pod(&[("RANK", "0"), ("WORLD_SIZE", "1")]).joined();
    let places = job.ask((), |rank, ()| [rank.rank(), rank.size()]);
    assert_eq!(places, [[0, 4], [1, 4], [2, 4], [3, 4]]);
    job.call(Call::sum(1000));
}

#[test]
fn a_launcher_in_one_of_several_pods_is_an_error_that_names_both() {
    for outcome in in_a_pod(&[("RANK", "0"), ("WORLD_SIZE", "2")]).ask((), Rank::join) {
        let both = ["RANK=0 and WORLD_SIZE=2", "OMPI_COMM_WORLD_SIZE=4"];
        assert_says(outcome.unwrap_err(), &both);
    }
}

#[test]
fn a_program_that_sets_its_own_world_of_one_keeps_it() {
    let sizes = in_a_pod(&[]).ask((), |rank, ()| {
        for (name, value) in [("RANK", "0"), ("WORLD_SIZE", "1")] {
            // SAFETY: this subprocess has one thread.
            unsafe { std::env::set_var(name, value) };
        }
        rank.join(()).map(|()| rank.size())
    });
    assert_eq!(sizes, vec![Ok(1); 4]);
}

#[test]
fn a_limit_on_the_size_of_files_kills_no_rank() {
    // Under the second limit, ranks use TCP.
    for (blocks, hosts) in [(1000, [0, 0, 0]), (0, [0, 1, 2])] {
        let id = UniqueId::local().unwrap().to_string();
        let script = format!("ulimit -f {blocks}; exec \"$0\"");
        let start =
            |rank| Via::Shared.start(&["sh", "-c", &script], rank, 3, &[("RINGFOLD_ID", &id)]);
        let job = Job((0..3).map(start).collect()).joined();
        job.call(Call::sum(LARGE / 2));
        job.call(Call::broadcast(LARGE / 2, 1));
        job.call(Call::message(LARGE / 2, 2, 0));
        assert_eq!(hosts_of(&job), hosts);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_name_may_start_to_resolve_late_and_may_move() {
    let network = Network::new();
    let name_it = |address: &str| {
        for host in &network.0 {
            host.run(&format!("echo '{address} master-0.job' >/etc/hosts"));
        }
    };
    let settings = [TOKEN, ("RINGFOLD_ADDRESS", "master-0.job:29600")];
    let job = Job(network.start(Via::Shared, &[0, 1], &settings));
    let joining = job.tell(&[], (), Rank::join);
    pause(3000);
    name_it("10.9.0.2");
    pause(2500);
    name_it("10.9.0.1");
    assert_eq!(results(joining).0, [Ok(()), Ok(())]);
    job.call(Call::sum(1000));
}

#[test]
#[ignore = "needs namespaces"]
fn a_name_that_never_resolves_is_named_at_the_timeout() {
    let host = Host::new("box");
    let settings = [
        TOKEN,
        ("RINGFOLD_ADDRESS", "mistyped.invalid:29600"),
        ("RINGFOLD_TIMEOUT", "2"),
    ];
    let rank = Via::Shared.start(&host.entrance(), 1, 2, &settings);
    let error = rank.ask((), Rank::join).unwrap_err();
    assert_says(error, &["mistyped.invalid:29600", "cannot find the host"]);
}

#[test]
#[ignore = "needs namespaces"]
fn link_local_ipv6_alone_is_enough() {
    let network = Network::with(["node1", "node2"], ["fe80::1/64", "fe80::2/64"]);
    // The second host has a cable that leads nowhere, and tries it first.
    network.0[1].run(
        "ip link add ib0 type veth peer name ib1; ip address add fe80::9/64 dev ib0 nodad
         ip link set ib0 up; ip link set ib1 up",
    );
    let maker = Subprocess::start(&network.0[0].entrance(), &[]);
    let id = maker.ask((), |_, ()| UniqueId::new().unwrap().to_string());
    let by_address = |address| ("RINGFOLD_ADDRESS", address);
    for settings in [
        &[("RINGFOLD_ID", &*id)][..],
        &[TOKEN, by_address("[fe80::1%eth0]:29600")],
        &[TOKEN, by_address("[fe80::1]:29601")],
        &[
            TOKEN,
            by_address("[fe80::1%cable7]:29602"),
            ("RINGFOLD_SOCKET_IFNAME", "eth0"),
        ],
    ] {
        let job = Job(network.start(Via::Shared, &[0, 1, 0, 1], settings)).joined();
        job.call(Call::sum(100_000));
        assert_eq!(hosts_of(&job), [0, 1, 0, 1]);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_filter_with_a_caret_on_each_name_excludes_them_all() {
    let network = Network::new();
    network.connect("docker0", ["172.17.0.1/16", "172.17.0.2/16"]);
    let settings = [
        TOKEN,
        ("RINGFOLD_ADDRESS", "10.9.0.1:29600"),
        ("RINGFOLD_SOCKET_IFNAME", "^lo,^docker0"),
    ];
    let job = Job(network.start(Via::Shared, &[0, 1], &settings));
    let first = job[0].tell((), Rank::join);
    network.0[0].run("until ss -Hltn | grep -q 10.9.0.1:29600; do sleep 0.02; done");
    let listening = |host: &Host| host.run("ss -4Hltn | awk '{print $4}' | cut -d: -f1 | sort -u");
    assert_eq!(listening(&network.0[0]), "10.9.0.1\n127.0.0.1\n");
    assert_eq!([job[1].ask((), Rank::join), first.get()], [Ok(()), Ok(())]);
    job.call(Call::sum(1000));
    assert_eq!(listening(&network.0[1]), "10.9.0.2\n");
}

#[test]
#[ignore = "needs namespaces"]
fn no_connection_is_idle_for_long_enough_that_a_firewall_forgets_it() {
    let network = Network::new();
    let settings = [TOKEN, ("RINGFOLD_ADDRESS", "10.9.0.1:29600")];
    let job = Job(network.start(Via::Shared, &[0, 1], &settings)).joined();
    job.call(Call::sum(1000));
    job.call(Call::message(1000, 0, 1));
    pause(9000);
    let connections = network.0[1].run("ss -HtniO state established dst 10.9.0.1");
    assert!(connections.lines().count() >= 3, "{connections}");
    for connection in connections.lines() {
        let since_last_packet = connection.split_once("lastack:").map_or(0, |(_, rest)| {
            rest.split(' ').next().unwrap().parse().unwrap()
        });
        assert!(since_last_packet < 7000, "{connection}");
    }
}
