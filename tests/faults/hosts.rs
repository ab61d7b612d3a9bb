//! Ranks on several hosts and in containers, all made of namespaces.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use ringfold::{Error, UniqueId};

use crate::rig::*;
use crate::strangers::listeners;

const TOKEN: (&str, &str) = ("RINGFOLD_TOKEN", "4d1f0c6a9be2478f90a3d57c1e68b2f4");
const ADDRESS: (&str, &str) = ("RINGFOLD_ADDRESS", "10.9.0.1:29600");
const PLACES: [usize; 4] = [0, 1, 0, 1];

/// Requires right results, and that memory is shared exactly as `hosts` has it.
#[track_caller]
fn assert_works(ranks: Vec<Subprocess>, hosts: &[usize]) -> Job {
    let job = Job(ranks).joined();
    for call in [
        Call::sum(3),
        Call::sum(LARGE / 4),
        Call::new(ringfold::Collective::AllToAll, 1000),
    ] {
        job.call(call);
    }
    let found = job.ask((), |rank, ()| {
        rank.members()
            .iter()
            .map(|member| member.host)
            .collect::<Vec<_>>()
    });
    assert_eq!(found, vec![hosts; hosts.len()]);
    job
}

/// Runs a job that meets at `address`, and one that meets through an id made on the second host.
#[track_caller]
fn assert_connects(network: &Network, address: &str, settings: &[(&str, &str)]) {
    let by_address = [&[("RINGFOLD_ADDRESS", address), TOKEN], settings].concat();
    assert_works(network.start(Via::Shared, &PLACES, &by_address), &PLACES);
    let maker = Subprocess::start(&network.0[1].entrance(), settings);
    let id = maker.ask((), |_, ()| UniqueId::new().unwrap().to_string());
    assert_works(
        network.start(
            Via::Shared,
            &PLACES,
            &[&[("RINGFOLD_ID", &*id)], settings].concat(),
        ),
        &PLACES,
    );
}

/// Gives a host an interface that leads nowhere, and swallows what is sent along it.
fn add_dead_end(host: &Host, name: &str, address: &str) {
    host.run(&format!(
        "ip link add {name} type veth peer name {name}-end; ip address add {address} dev {name}
         ip link set {name} up; ip link set {name}-end up"
    ));
}

#[test]
#[ignore = "needs namespaces"]
fn decoy_interfaces_do_no_harm() {
    let network = Network::new();
    for (host, number) in network.0.iter().zip(1..) {
        add_dead_end(host, "docker0", "172.17.0.1/16");
        // These two are tried before the real one.
        add_dead_end(host, "ib0", "10.1.0.1/24");
        add_dead_end(host, "ib1", &format!("10.2.0.{number}/24"));
    }
    assert_connects(&network, ADDRESS.1, &[]);
    // Now the decoy address leads to a live rank with the same port.
    assert_connects(&network, ADDRESS.1, &[("RINGFOLD_PORTS", "5000-5010")]);
}

#[test]
#[ignore = "needs namespaces"]
fn a_host_name_that_resolves_to_127_0_1_1_does_no_harm() {
    let network = Network::new();
    network.0[1].replace("/etc/hosts", "127.0.1.1 node2\n10.9.0.1 node1");
    assert_says(network.0[0].run("getent hosts node1"), &["127.0.1.1"]);
    assert_connects(&network, "node1:29600", &[]);
}

#[test]
#[ignore = "needs namespaces"]
fn ipv6_alone_is_enough() {
    let network = Network::with(["node1", "node2"], ["fd09::1/64", "fd09::2/64"]);
    network
        .0
        .iter()
        .for_each(|host| _ = host.run("ip address del 127.0.0.1/8 dev lo"));
    assert_connects(&network, "[fd09::1]:29600", &[]);
    assert_works(
        network.start(
            Via::Tcp,
            &[0, 0],
            &[("RINGFOLD_ADDRESS", "localhost:29600")],
        ),
        &[0, 1],
    );
}

#[test]
#[ignore = "needs namespaces"]
fn meeting_beyond_loopback_needs_a_token() {
    let network = Network::new();
    for outcome in Job(network.start(Via::Shared, &[0, 1], &[ADDRESS])).ask((), Rank::join) {
        assert_says(outcome.unwrap_err(), &["RINGFOLD_TOKEN", "openssl rand"]);
    }
}

#[test]
#[ignore = "needs root and namespaces"]
fn another_user_cannot_pose_as_a_remote_rendezvous() {
    let network = Network::new();
    let maker = Subprocess::start(&network.0[1].entrance(), &[]);
    let id = maker.ask((), |_, ()| UniqueId::new().unwrap().to_string());
    let name = network.0[1].run("grep -o 'ringfold-[0-9a-f]*' /proc/net/unix");
    let stranger = Subprocess::start(&network.0[0].entrance(), &[]);
    let heard = stranger.tell(name, |_, name| {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        let address = SocketAddr::from_abstract_name(name.trim()).unwrap();
        let (mut caller, _) = UnixListener::bind_addr(&address).unwrap().accept().unwrap();
        caller.set_read_timeout(Some(10 * SECOND)).unwrap();
        caller.read(&mut [0]).ok()
    });
    network.0[0].run("until grep -q ringfold- /proc/net/unix; do sleep 0.02; done");
    assert_works(
        network.start(Via::Shared, &PLACES, &[("RINGFOLD_ID", &id)]),
        &PLACES,
    );
    assert_eq!(
        heard.get(),
        Some(0),
        "a rank waited for the stranger's greeting"
    );
}

#[test]
#[ignore = "needs namespaces"]
fn the_interface_and_the_ports_can_be_set() {
    let network = Network::new();
    network.connect("fast0", ["10.8.0.1/24", "10.8.0.2/24"]);
    let settings = [
        ADDRESS,
        TOKEN,
        ("RINGFOLD_SOCKET_IFNAME", "fast"),
        ("RINGFOLD_PORTS", "5000-5001"),
    ];
    let job = assert_works(network.start(Via::Shared, &PLACES, &settings), &PLACES);
    let mut found: Vec<_> = job.0.iter().flat_map(listeners).collect();
    found.sort();
    assert_eq!(
        found,
        [1, 2]
            .map(|host| [5000, 5001].map(|port| (format!("0{host}00080A"), port)))
            .concat()
    );
    network.0[0].run("ip link set eth0 down");
    job.call(Call::message(1000, 0, 1));

    let third = Via::Shared.start(&network.0[0].entrance(), 0, 2, &settings);
    assert_says(
        third.ask((), Rank::join).unwrap_err(),
        &["from 5000 to 5001 is in use", "RINGFOLD_PORTS"],
    );
}

#[test]
#[ignore = "needs namespaces"]
fn an_unreachable_rank_is_listed_with_its_addresses_until_it_advertises_a_good_one() {
    // As behind NAT, the first host can be reached only at an address that none of its interfaces shows.
    let network = Network::with(["node1", "node2"], ["10.7.0.1/24", "10.9.0.2/24"]);
    add_dead_end(&network.0[0], "eth1", "10.6.0.1/24");
    network.0[0].run("ip route add local 10.9.0.1 dev lo; ip route add 10.9.0.2 dev eth0");
    for outcome in Job(network.start(Via::Shared, &[0, 1], &[ADDRESS, TOKEN])).ask((), Rank::join) {
        assert_says(
            outcome.unwrap_err(),
            &[
                "could not connect to rank 0 on node1",
                "10.7.0.1:",
                "10.6.0.1:",
            ],
        );
    }
    let mut ranks = network.start(Via::Shared, &[0, 1], &[ADDRESS, TOKEN]);
    ranks[0] = Via::Shared.start(
        &network.0[0].entrance(),
        0,
        2,
        &[ADDRESS, TOKEN, ("RINGFOLD_ADVERTISE", "10.9.0.1")],
    );
    assert_works(ranks, &[0, 1]);
}

on_every_link!(
    #[ignore = "needs namespaces, and waits for a minute"]
    a_minute_names_a_host_that_is_cut_off
);
fn a_minute_names_a_host_that_is_cut_off(via: Via) {
    within(60 * SECOND, "named", || cut_off_a_host(via, "1800"));
}

on_every_link!(
    #[ignore = "needs namespaces"]
    a_host_that_is_cut_off_is_named_within_the_timeout
);
fn a_host_that_is_cut_off_is_named_within_the_timeout(via: Via) {
    within(4 * SECOND, "named", || cut_off_a_host(via, "4"));
}

fn cut_off_a_host(via: Via, timeout: &str) -> std::time::Duration {
    let network = Network::new();
    let job = Job(network.start(
        via,
        &[0, 0, 1, 0],
        &[ADDRESS, TOKEN, ("RINGFOLD_TIMEOUT", timeout)],
    ));
    let job = job.joined();
    job.call(Call::sum(1000));
    // The calls start with the cut, so that the time that `ip` takes is no part of any wait.
    network.0[1].run("ip link set eth0 down");
    let struck = now();
    let cut_off = job[2].tell(Call::sum(1000), Rank::call_until_failure);
    let (_, delay) = job.suffer(2, Call::sum(1000), || struck);
    let error = cut_off.get();
    assert!(matches!(error, Error::Lost { rank: 2, .. }), "{error}");
    assert_eq!(
        results(job.tell(&[2], (), Rank::shrink_away)).0,
        vec![Ok(vec![0, 1, 3]); 3]
    );
    delay
}

on_every_link!(
    #[ignore = "needs namespaces"]
    a_cable_that_is_put_back_in_time_does_no_harm
);
fn a_cable_that_is_put_back_in_time_does_no_harm(via: Via) {
    let network = Network::new();
    let job = Job(network.start(via, &PLACES, &[ADDRESS, TOKEN])).joined();
    job.call(Call::sum(LARGE / 4));
    network.0[1].run("ip link set eth0 down");
    // The second call needs links that cannot be made yet.
    let calling = job.tell(&[], (), |rank, ()| {
        [Call::sum(LARGE / 4), Call::message(9, 0, 3)].map(|it| rank.call(it))
    });
    pause(3000);
    network.0[1].run("ip link set eth0 up");
    assert_eq!(results(calling).0, vec![[Ok(()), Ok(())]; 4]);
}

#[test]
#[ignore = "needs namespaces"]
fn dev_shm_may_be_tiny_full_or_absent() {
    for script in [
        "mount -t tmpfs -o size=4k none /dev/shm",
        "mount -t tmpfs -o size=4k none /dev/shm; head -c 4096 /dev/zero >/dev/shm/full",
        "mount -t tmpfs none /dev; test ! -e /dev/shm",
    ] {
        let host = Host::new("box");
        host.run(script);
        let start = |rank| {
            Via::Shared.start(
                &host.entrance(),
                rank,
                4,
                &[("RINGFOLD_ADDRESS", "localhost:29600")],
            )
        };
        assert_works((0..4).map(start).collect(), &[0; 4]);
    }
}

#[test]
#[ignore = "needs namespaces"]
fn containers_may_share_a_name_and_each_rank_be_pid_1() {
    let network = Network::with(["box", "box"], ["10.9.0.1/24", "10.9.0.2/24"]);
    let start = |rank: usize| {
        let mut wrapper = network.0[PLACES[rank]].entrance();
        wrapper.extend(["unshare", "--pid", "--ipc", "--mount-proc", "--kill-child"]);
        Via::Shared.start(&wrapper, rank, 4, &[ADDRESS, TOKEN])
    };
    let job = assert_works((0..4).map(start).collect(), &PLACES);
    assert_eq!(
        job.ask((), |rank, ()| (
            std::process::id(),
            rank.host_name().to_owned()
        )),
        vec![(1, "box".into()); 4]
    );
    let processes = job[0].ask((), |rank, ()| {
        Vec::from_iter(rank.members().iter().map(|member| member.process))
    });
    assert_eq!(std::collections::BTreeSet::from_iter(processes).len(), 4);
    job.suffer(0, Call::sum(9), || job[0].signal(libc::SIGKILL));
}

on_every_link!(
    #[ignore = "needs namespaces"]
    killing_every_rank_leaves_no_file
);
fn killing_every_rank_leaves_no_file(via: Via) {
    let host = Host::new("box");
    host.run("mount -t tmpfs none /var/tmp; mount -t tmpfs none /run");
    let mut wrapper = host.entrance();
    wrapper.extend([
        "env",
        "--chdir=/var/tmp",
        "TMPDIR=/var/tmp",
        "XDG_RUNTIME_DIR=/run",
    ]);
    let job = Job((0..4)
        .map(|rank| {
            via.start(
                &wrapper,
                rank,
                4,
                &[("RINGFOLD_ADDRESS", "localhost:29600")],
            )
        })
        .collect());
    let job = job.joined();
    job.call(Call::sum(LARGE / 4));
    job.0.iter().for_each(|rank| _ = rank.signal(libc::SIGSTOP));
    drop(job);
    let remains =
        "find /dev/shm /var/tmp /run -mindepth 1; tail -qn +2 /proc/sysvipc/shm /proc/net/unix";
    assert_eq!(host.run(remains), "");
}
