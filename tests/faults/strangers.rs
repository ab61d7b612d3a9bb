//! Whoever does not hold the job's secret gets nothing, and disturbs nothing.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use ringfold::UniqueId;

use crate::rig::*;

const TOKEN: &str = "4d1f0c6a9be2478f90a3d57c1e68b2f4";
const GREETING_BYTES: usize = 36;
const REQUEST_BYTES: usize = 193;
const REPLY_BYTES: usize = 49;

/// What each of a process's descriptors refers to.
pub fn descriptors(process: &Subprocess) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{}/fd", process.pid()))
        .unwrap()
        .flatten();
    entries
        .filter_map(|entry| Some(std::fs::read_link(entry.path()).ok()?.display().to_string()))
        .collect()
}

/// The rows of one of the kernel's tables of sockets that are the process's own.
fn own_sockets(process: &Subprocess, table: &str, inode_column: usize) -> Vec<Vec<String>> {
    let own = descriptors(process);
    let text =
        std::fs::read_to_string(format!("/proc/{}/net/{table}", process.pid())).unwrap_or_default();
    let rows = text.lines().map(|line| {
        line.split_whitespace()
            .map(String::from)
            .collect::<Vec<_>>()
    });
    rows.filter(|row| own.contains(&format!("socket:[{}]", row[inode_column])))
        .collect()
}

/// Where it listens for TCP: the address as the kernel prints it, and the port.
pub fn listeners(process: &Subprocess) -> Vec<(String, u16)> {
    let rows = ["tcp", "tcp6"]
        .into_iter()
        .flat_map(|table| own_sockets(process, table, 9));
    let place = |row: Vec<String>| {
        let (address, port) = row[1].split_once(':').unwrap();
        (address.to_owned(), u16::from_str_radix(port, 16).unwrap())
    };
    rows.filter(|row| row[3] == "0A").map(place).collect()
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// A new connection to each of the process's listeners, TCP and local.
fn knock(process: &Subprocess, ports: &[u16], names: &[String]) -> Vec<Box<dyn Stream>> {
    assert!(
        !ports.is_empty() && !names.is_empty(),
        "{} listens nowhere",
        process.pid()
    );
    let tcp = ports
        .iter()
        .map(|&port| Box::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()) as _);
    let local = names
        .iter()
        .map(|name| SocketAddr::from_abstract_name(name).unwrap());
    tcp.chain(local.map(|name| Box::new(UnixStream::connect_addr(&name).unwrap()) as _))
        .collect()
}

/// Scans, checks health, announces huge lengths, and forges a proof. Returns 100 silent connections to each
/// listener.
fn pester(process: &Subprocess) -> Vec<Box<dyn Stream>> {
    let ports: Vec<_> = listeners(process)
        .into_iter()
        .map(|(_, port)| port)
        .collect();
    let rows = own_sockets(process, "unix", 6)
        .into_iter()
        .filter(|row| row[3] == "00010000");
    let names: Vec<_> = rows.map(|row| row[7][1..].to_owned()).collect();
    let knock = || knock(process, &ports, &names);
    drop(knock());
    for talk in [&b"GET /healthz HTTP/1.1\r\n\r\n"[..], &[0xff; 1 << 16], b""] {
        for mut connection in knock() {
            let mut heard = vec![0; GREETING_BYTES];
            connection.read_exact(&mut heard).unwrap();
            let forgery = [&heard[..12], &[2; REQUEST_BYTES - 12]].concat();
            _ = connection.write_all(if talk.is_empty() { &forgery } else { talk });
            _ = connection.read_to_end(&mut heard);
            assert!(
                heard[GREETING_BYTES..].iter().all(|&byte| byte == 0),
                "a stranger was answered"
            );
        }
    }
    (0..100).flat_map(|_| knock()).collect()
}

/// Resident KiB, and shared segments.
fn footprint(process: &Subprocess) -> (usize, usize) {
    let read =
        |file: &str| std::fs::read_to_string(format!("/proc/{}/{file}", process.pid())).unwrap();
    let status = read("status");
    let resident = status
        .split("RssAnon:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap();
    (
        resident.parse().unwrap(),
        read("maps").matches("memfd:ringfold").count(),
    )
}

fn start(rank: usize, address: &str, token: &str) -> Subprocess {
    Via::Shared.start(
        &[],
        rank,
        2,
        &[("RINGFOLD_ADDRESS", address), ("RINGFOLD_TOKEN", token)],
    )
}

fn await_listeners(process: &Subprocess, count: usize) {
    assert!((0..10_000).any(|_| listeners(process).len() == count || (pause(2), false).1));
}

#[test]
fn strangers_disturb_neither_the_rendezvous_nor_the_job() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit {
        current: limit.maximum,
        ..limit
    };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();

    let port = ReservedPort::new();
    let mut silent = Vec::new();
    let job = Job((0..2)
        .map(|rank| start(rank, &port.address(), TOKEN))
        .collect());
    let first = job[0].tell((), Rank::join);
    await_listeners(&job[0], 2);
    // Its own door is served only once all have come, so it is the rendezvous that is put to the test here.
    for talk in [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096]] {
        _ = TcpStream::connect(port.address()).unwrap().write_all(talk);
    }
    for (_, port) in listeners(&job[0]) {
        silent.extend((0..100).map(|_| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()));
    }
    assert_eq!((job[1].ask((), Rank::join), first.get()), (Ok(()), Ok(())));

    let before = footprint(&job[0]);
    let _more = [pester(&job[0]), pester(&job[0])];
    let after = footprint(&job[0]);
    assert!(
        after.0 < before.0 + 1024 && after.1 == before.1,
        "{before:?} became {after:?}"
    );
    assert!(descriptors(&job[0]).len() < 160);
    // The links are made only now, while the strangers are still connected.
    job.call(Call::sum(100_000));
    job.call(Call::message(1000, 1, 0));
    assert_eq!(job[0].log() + &job[1].log(), "");
}

#[test]
fn a_wrong_token_is_refused_and_the_job_goes_on() {
    let port = ReservedPort::new();
    let job = Job((0..2)
        .map(|rank| start(rank, &port.address(), TOKEN))
        .collect());
    let first = job[0].tell((), Rank::join);
    for token in ["", "not-the-right-one"] {
        let error = start(1, &port.address(), token)
            .ask((), Rank::join)
            .unwrap_err()
            .to_string();
        assert_says(&error, &["another secret", "RINGFOLD_TOKEN"]);
        assert!(!error.contains("not-the-right-one"));
    }
    assert_eq!((job[1].ask((), Rank::join), first.get()), (Ok(()), Ok(())));
    job.call(Call::sum(1000));
}

#[test]
fn a_recorded_handshake_holds_no_token_and_cannot_be_replayed() {
    let port = ReservedPort::new();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = Job(vec![
        start(0, &port.address(), TOKEN),
        start(1, &relay.local_addr().unwrap().to_string(), TOKEN),
    ]);
    job[0].tell((), Rank::join);
    await_listeners(&job[0], 2);

    let mut greeting = [0; GREETING_BYTES];
    let mut request = [0; REQUEST_BYTES];
    let mut reply = [0; REPLY_BYTES];
    let greeted = |greeting: &mut [u8]| {
        let mut connection = TcpStream::connect(port.address()).unwrap();
        connection
            .read_exact(greeting)
            .map(|()| connection)
            .unwrap()
    };
    let mut door = greeted(&mut greeting);
    job[1].tell((), Rank::join);
    let (mut dialler, _) = relay.accept().unwrap();
    dialler
        .write_all(&greeting)
        .and_then(|()| dialler.read_exact(&mut request))
        .unwrap();
    door.write_all(&request)
        .and_then(|()| door.read_exact(&mut reply))
        .unwrap();
    assert_ne!(reply, [0; REPLY_BYTES], "the real request was refused");
    assert!(
        !request
            .windows(8)
            .any(|bytes| TOKEN.as_bytes().starts_with(bytes))
    );

    let mut again = greeted(&mut greeting);
    again.write_all(&request).unwrap();
    assert_eq!(
        again.read(&mut reply).unwrap(),
        0,
        "the replay was answered"
    );
}

#[test]
fn a_local_job_listens_on_loopback_only() {
    let port = ReservedPort::new();
    let by_address = Job((0..2)
        .map(|rank| start(rank, &port.address(), ""))
        .collect())
    .joined();
    for job in [by_address, Job::new(Via::Tcp)] {
        let addresses: Vec<_> = job
            .0
            .iter()
            .flat_map(listeners)
            .map(|(address, _)| address)
            .collect();
        assert_eq!(addresses, vec!["0100007F"; job.0.len()]);
    }
}

#[test]
fn secrets_stay_out_of_errors_and_debug_output() {
    let id = UniqueId::local().unwrap().to_string();
    let secret = &id[28..60];
    let misplaced = ["RINGFOLD_ADDRESS", "RINGFOLD_ID"]
        .into_iter()
        .zip([&id[..], &id[..200]]);
    for setting in misplaced.chain([
        ("RINGFOLD_ADDRESS", &id[..200]),
        ("RINGFOLD_ADDRESS", secret),
    ]) {
        let error = Via::Shared
            .start(&[], 0, 2, &[setting])
            .ask((), Rank::join)
            .unwrap_err();
        assert!(!format!("{error} {error:?}").contains(secret), "{error}");
    }
    let rank = Via::Shared.start(
        &[],
        0,
        1,
        &[("RINGFOLD_ID", &id), ("RINGFOLD_TOKEN", TOKEN)],
    );
    let shown = rank.ask((), |rank, ()| {
        rank.join(()).unwrap();
        format!(
            "{:?} {:?} {:?}",
            rank.comm,
            rank.config(),
            ringfold::Launch::from_env()
        )
    });
    assert!(
        !shown.contains(secret) && !shown.contains(TOKEN) && shown.contains("hidden"),
        "{shown}"
    );
}
