//! The network fails, and the ranks do not: connections that are reset, and networks that split.

use std::collections::BTreeSet;

use libc::{SIGCONT, SIGKILL, SIGSTOP};
use ringfold::Error;

use crate::rig::*;

/// The descriptors of this process's established TCP connections.
fn connections(_: &mut Rank, (): ()) -> BTreeSet<i32> {
    let is_connection = |&descriptor: &i32| {
        // SAFETY: all zeros is a valid address, and the call writes no more than `length` bytes of it.
        unsafe {
            let mut address: libc::sockaddr_in = std::mem::zeroed();
            let mut length = size_of_val(&address) as libc::socklen_t;
            libc::getpeername(descriptor, (&raw mut address).cast(), &mut length) == 0
                && i32::from(address.sin_family) == libc::AF_INET
        }
    };
    (0..200).filter(is_connection).collect()
}

/// Resets some of this process's own connections, as a firewall does that has forgotten them.
fn reset(_: &mut Rank, descriptors: BTreeSet<i32>) {
    // SAFETY: all zeros is the address `AF_UNSPEC`, with which `connect` resets a TCP connection.
    let is_reset = |&descriptor: &i32| unsafe {
        let address: libc::sockaddr = std::mem::zeroed();
        libc::connect(
            descriptor,
            &address,
            size_of_val(&address) as libc::socklen_t,
        ) == 0
    };
    // Some may have been closed since they were listed.
    assert!(descriptors.into_iter().filter(is_reset).count() > 0);
}

#[test]
fn a_reset_control_connection_is_made_again() {
    let job = Job::new(Via::Tcp);
    for rank in [1, 3, 0] {
        job[rank].ask(job[rank].ask((), connections), reset);
        pause(100);
    }
    pause(700);
    job.call(Call::sum(1000));
    assert_eq!(
        job.ask((), Rank::shrink_away),
        vec![Ok(vec![0, 1, 2, 3]); 4]
    );
}

#[test]
fn a_reset_link_is_named_and_no_rank_is_lost() {
    let job = Job::new(Via::Tcp);
    let control = job[2].ask((), connections);
    job.call(Call::sum(1000));
    job[2].ask(&job[2].ask((), connections) - &control, reset);
    for error in job.ask(Call::sum(1000), Rank::call_until_failure) {
        let is_named =
            matches!(error, Error::Disconnected { rank, peer, .. } if rank == 2 || peer == 2);
        assert!(is_named, "{error}");
        assert_says(error, &["both ranks are alive"]);
    }
    assert_eq!(
        job.ask((), Rank::shrink_away),
        vec![Ok(vec![0, 1, 2, 3]); 4]
    );
    job.call(Call::sum(1000));
}

#[test]
fn a_stopped_process_is_not_a_silent_machine() {
    side_by_side([Via::Shared, Via::Tcp], |via| {
        // No link exists yet, so the others also dial the stopped rank.
        let job = Job::with(via, 4, &[("RINGFOLD_SILENCE", "1")]);
        job[1].signal(SIGSTOP);
        let waiting = job.tell(&[1], Call::sum(1000), Rank::call);
        pause(7000);
        job[1].signal(SIGCONT);
        assert_eq!(job[1].ask(Call::sum(1000), Rank::call), Ok(()));
        assert_eq!(results(waiting).0, vec![Ok(()); 3]);
    });
}

/// A job with a rank on each host that `places` lists, which has made a call.
fn job_on(network: &Network, places: &[usize], silence: &str) -> Job {
    let settings = [
        ("RINGFOLD_ADDRESS", "10.9.0.1:29600"),
        ("RINGFOLD_TOKEN", "4d1f0c6a9be2478f90a3d57c1e68b2f4"),
        ("RINGFOLD_SILENCE", silence),
    ];
    Job(network.start(Via::Shared, places, &settings)).joined()
}

/// Has a firewall on each host answer every TCP packet from the cable in this way.
fn reject(network: &Network, answer: &str) {
    for host in &network.0 {
        host.run(&format!(
            "nft 'add table ip wall; add chain ip wall in {{ type filter hook input priority 0; }}; \
             add rule ip wall in iifname eth0 tcp flags & rst == 0 reject with {answer}'"
        ));
    }
}

#[test]
#[ignore = "needs namespaces and nftables"]
fn one_half_of_a_split_network_goes_on_unless_the_other_excludes_it_by_name() {
    // A firewall's reset or refusal is what the kernel gives for a killed process too.
    type Cut = fn(&Network);
    let cuts: [(Cut, &str); 3] = [
        (|it| _ = it.0[1].run("ip link set eth0 down"), "3"),
        (|it| reject(it, "icmp type port-unreachable"), "3"),
        (|it| reject(it, "tcp reset"), "60"),
    ];
    side_by_side(cuts, |(cut, silence)| {
        let network = Network::new();
        let job = job_on(&network, &[0, 1, 0, 1], silence);
        job.call(Call::sum(1000));
        cut(&network);
        let errors = job.ask(Call::sum(1000), Rank::call_until_failure);
        for (rank, error) in errors.iter().enumerate() {
            let is_named = matches!(error, Error::Lost { rank: lost, .. } if lost % 2 != rank % 2);
            let is_honest = !error.to_string().contains("crashed");
            assert!(is_named && is_honest, "rank {rank}: {error}");
        }
        let outcomes = job.ask((), Rank::shrink_away);
        for pair in outcomes.chunks(2) {
            assert_eq!(pair[0], Ok(vec![0, 2]));
            assert_says(
                pair[1].as_ref().unwrap_err(),
                &["ranks 0, 2 may be going on"],
            );
        }
        let insisting = job.tell(&[0, 2], (), |rank, ()| rank.shrink(&[0, 2]).map(|it| it.1));
        assert_eq!(results(insisting).0, vec![Ok(vec![1, 3]); 2]);
    });
}

#[test]
#[ignore = "needs namespaces"]
fn a_minority_goes_on_when_all_other_ranks_are_killed() {
    // The size, the survivors, and their host. In the last case, three victims are no survivor's neighbours.
    let cases: [(usize, &[usize], usize); 4] =
        [(2, &[1], 1), (4, &[1], 1), (12, &[1, 7], 1), (12, &[1], 0)];
    for is_stopped_first in [false, true] {
        side_by_side(cases, |(size, survivors, survivors_host)| {
            let network = Network::new();
            let victims = Vec::from_iter((0..size).filter(|rank| !survivors.contains(rank)));
            let mut places = vec![0; size];
            survivors.iter().for_each(|&it| places[it] = survivors_host);
            let job = job_on(&network, &places, "60");
            let strike = |signal| victims.iter().for_each(|&it| _ = job[it].signal(signal));
            if is_stopped_first {
                strike(SIGSTOP);
            }
            let shrinking = job.tell(&victims, (), Rank::shrink_away);
            if is_stopped_first {
                // The victims now get messages that they do not read, so their deaths reset those connections.
                pause(300);
            }
            strike(SIGKILL);
            for outcome in results(shrinking).0 {
                assert_eq!(outcome.as_deref(), Ok(survivors), "{size} ranks");
            }
        });
    }
}
