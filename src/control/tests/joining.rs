//! Meeting, connections, and strangers.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use super::*;

/// The errors of ranks that each join as the given `(rank, size)`.
fn refusals(places: &[(usize, usize)], config: impl Fn(usize) -> Config + Sync) -> Vec<String> {
    let id = UniqueId::local().unwrap();
    let join = |at: usize| World::join(id, places[at].0, places[at].1, &config(at), &NEVER);
    each(places.len(), |at| join(at).unwrap_err().to_string())
}

fn assert_all_say(messages: &[String], expected: &str) {
    assert!(
        messages.iter().all(|message| message.contains(expected)),
        "{messages:#?}"
    );
}

fn connect_when_open(address: SocketAddr) -> TcpStream {
    let attempt = |_| {
        TcpStream::connect(address)
            .inspect_err(|_| thread::sleep(SECOND / 100))
            .ok()
    };
    (0..1000).find_map(attempt).unwrap()
}

#[test]
fn every_pair_gets_a_connection_on_either_link() {
    for (size, shared_memory) in [(1, true), (2, true), (2, false), (7, true), (7, false)] {
        let worlds = worlds(size, &config(shared_memory));
        each(size, |rank| greet_all(&worlds[rank]));
        let hosts: Vec<_> = worlds[0]
            .members()
            .iter()
            .map(|member| member.host)
            .collect();
        assert_eq!(
            hosts,
            if shared_memory {
                vec![0; size]
            } else {
                (0..size).collect()
            }
        );
    }
}

#[test]
fn hosts_are_numbered_alike_on_all_ranks() {
    let host_id = |rank: usize| Some(["b", "a", "b", "a", "a"][rank].to_owned());
    let worlds = worlds_with(5, |rank| Config {
        host_id: host_id(rank),
        device: Some(rank),
        ..config(rank != 3)
    });
    each(5, |rank| greet_all(&worlds[rank]));
    let members = worlds[0].members();
    assert!(worlds.iter().all(|world| world.members() == members));
    assert_eq!(
        members.iter().map(|member| member.host).collect::<Vec<_>>(),
        [0, 1, 0, 2, 1]
    );
    assert_eq!(members[4].device, Some(4));
}

#[test]
fn what_was_sent_arrives_after_the_sender_has_left() {
    for (sender, shared_memory) in [(0, true), (1, true), (0, false), (1, false)].repeat(10) {
        let mut worlds = worlds(2, &config(shared_memory));
        let world = worlds.remove(sender);
        write_byte(&mut connection(&world, 1 - sender, 1), 42);
        drop(world);
        until(&worlds[0], || worlds[0].has_left(sender).then_some(()));
        assert_eq!(worlds[0].offered(1), [sender]);
        assert_eq!(
            read_byte(&mut worlds[0].connection(sender, 1, 4096).unwrap().unwrap()),
            42
        );
        assert!(worlds[0].offered(1).is_empty());
        assert_eq!(worlds[0].check(), Ok(()));
        assert!(
            matches!(worlds[0].connection(sender, 0, 4096), Err(Error::Lost { rank, .. }) if rank == sender)
        );
    }
}

#[test]
fn rank_0_may_start_last_and_the_address_serves_again() {
    let address = free_address();
    let derived = UniqueId::from_address(&format!(" {address}\n")).unwrap();
    each(3, |rank| {
        thread::sleep(SECOND / 10 * u32::from(rank == 0));
        for _ in 0..10 {
            let meeting = if rank == 1 {
                Meeting::from(derived)
            } else {
                address.into()
            };
            greet_all(&World::join(meeting, rank, 3, &config(true), &NEVER).unwrap());
        }
    });
}

#[test]
fn ranks_of_a_local_job_meet_by_its_name() {
    let id = UniqueId::for_job(&format!("test {}", os::process_tag()));
    each(3, |rank| {
        greet_all(&World::join(id, rank, 3, &config(true), &NEVER).unwrap())
    });
}

#[test]
fn an_id_made_for_the_network_survives_being_text() {
    let config = Config {
        interfaces: Some("=lo".parse().unwrap()),
        ..config(false)
    };
    let id = UniqueId::with_config(&config).unwrap();
    assert_eq!(
        format!(" {}\n", id.to_string().to_uppercase()).parse(),
        Ok(id)
    );
    each(3, |rank| {
        greet_all(&World::join(id, rank, 3, &config, &NEVER).unwrap())
    });
    let spent = World::join(id, 1, 3, &config, &NEVER)
        .unwrap_err()
        .to_string();
    assert!(
        spent.contains("stops once a join") && spent.contains("127.0.0.1:"),
        "{spent}"
    );
}

#[test]
fn a_dial_passes_over_a_silent_address_and_a_decoy() {
    let secret = Secret::random().unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let listeners = [(); 2].map(|()| {
        PeerInfo::with_listeners(Scope::Host, &config(false))
            .unwrap()
            .1
    });
    let ways = [
        silent.local_addr().unwrap(),
        listeners[0].addresses[0],
        listeners[1].addresses[0],
    ]
    .map(crate::bootstrap::listener::Endpoint::Tcp);
    let identity = listeners[1].identity;
    let purpose = crate::bootstrap::purpose::Purpose::Rendezvous;
    let mut connectors = listeners
        .map(|listeners| crate::bootstrap::connector::Connector::new(listeners, secret).unwrap());
    connectors[0].dial(crate::bootstrap::dial::DialTarget {
        identity,
        endpoints: ways.to_vec(),
        purpose,
        persistent: false,
        secret,
        encrypt: true,
    });
    let reached = (0..2000)
        .flat_map(|turn| connectors[turn % 2].poll(SECOND / 200).unwrap())
        .find_map(|event| match event {
            crate::bootstrap::connector::Event::Reached { endpoint, .. } => Some(endpoint),
            _ => None,
        });
    assert_eq!(reached, Some(ways[2]));
}

#[test]
fn every_rank_is_told_what_is_wrong_with_the_job() {
    assert_all_say(
        &refusals(&[(0, 3), (1, 3), (1, 3)], |_| config(true)),
        "rank 1 joined twice",
    );
    assert_all_say(
        &refusals(&[(0, 2), (1, 3)], |_| config(true)),
        "a world size of 3",
    );
    assert_all_say(
        &refusals(&[(0, 4), (2, 4)], |_| impatient()),
        "ranks 1, 3 of 4 did not come",
    );
    let differing = |rank| Config {
        algorithm: (rank == 1).then_some(Algorithm::Tree),
        ..config(true)
    };
    assert_all_say(
        &refusals(&[(0, 2), (1, 2)], differing),
        "rank 1 has RINGFOLD_ALGO=tree",
    );
}

#[test]
fn a_bad_meeting_is_refused_at_once() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let refusal = |meeting: Meeting, size| {
        World::join(meeting, 0, size, &impatient(), &NEVER)
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(taken.local_addr().unwrap().into(), 2).contains("is in use"));
    assert!(refusal("nowhere".into(), 2).contains("is not host:port"));
    assert!(refusal(UniqueId::from_bytes([0; 128]).into(), 2).contains("damaged"));
    assert!(refusal(free_address().into(), MAX_RANKS + 1).contains("from 1 to 16384"));
    let beyond = RendezvousAddress::parse("node7:1234").unwrap();
    for (length, is_enough) in [(0, false), (15, false), (16, true)] {
        let mut config = Config::default();
        config.set("TOKEN", &"é".repeat(length)).unwrap();
        match beyond.secret(&config) {
            Ok(_) => assert!(is_enough),
            Err(error) => assert!(!is_enough && error.to_string().contains("RINGFOLD_TOKEN")),
        }
    }
}

#[test]
fn another_wire_version_is_named() {
    let newer = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            newer
                .accept()
                .unwrap()
                .0
                .write_all(b"RINGFOLD\x63\0\0\0")
                .unwrap()
        });
        let error =
            World::join(newer.local_addr().unwrap(), 1, 2, &config(true), &NEVER).unwrap_err();
        assert!(error.to_string().contains("wire version 99"), "{error}");
    });
}

#[test]
fn cancelling_one_rank_releases_the_others() {
    let id = UniqueId::local().unwrap();
    let cancel = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| (thread::sleep(SECOND / 2), cancel.store(true, Relaxed)));
        let errors = each(2, |rank| {
            World::join(id, rank, 3, &config(true), [&NEVER, &cancel][rank]).unwrap_err()
        });
        assert_eq!(errors, vec![Error::Aborted { rank: 1 }; 2]);
    });
}

#[test]
fn strangers_disturb_nothing() {
    let address = free_address();
    let with_token = |token: &str| Config {
        token: Some(token.repeat(4).into()),
        ..config(false)
    };
    thread::scope(|scope| {
        let first = scope
            .spawn(|| greet_all(&World::join(address, 0, 2, &with_token("ours"), &NEVER).unwrap()));
        let silent: Vec<_> = (0..150).map(|_| connect_when_open(address)).collect();
        for noise in [
            &b"GET / HTTP/1.1\r\n\r\n"[..],
            &[0xff; 4096],
            b"RINGFOLD\x01\0\0\0",
            b"",
        ] {
            connect_when_open(address).write_all(noise).unwrap();
        }
        let wrong = World::join(address, 1, 2, &with_token("theirs"), &NEVER)
            .unwrap_err()
            .to_string();
        assert!(
            wrong.contains("another secret") && !wrong.contains("theirs"),
            "{wrong}"
        );

        // The oldest of the silent ones has been greeted and then turned out.
        silent[0].set_nonblocking(true).unwrap();
        let end = (&silent[0])
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert_eq!(
            end,
            Ok::<_, ErrorKind>(crate::bootstrap::handshake::GREETING_BYTES)
        );
        greet_all(&World::join(address, 1, 2, &with_token("ours"), &NEVER).unwrap());
        first.join().unwrap();
    });
}
