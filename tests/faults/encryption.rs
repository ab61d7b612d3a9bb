//! What somebody on the path between two hosts can read, and what a damaged packet does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ringfold::Error;

use crate::rig::*;

const TOKEN: (&str, &str) = ("RINGFOLD_TOKEN", "4d1f0c6a9be2478f90a3d57c1e68b2f4");
const WEIGHTS: &[u8] = b"the weights of a model";

/// In a relay's process: all that it has passed on.
static RECORDING: Mutex<Vec<u8>> = Mutex::new(Vec::new());
/// In a relay's process: it changes one bit after so many more bytes. Zero changes none.
static BYTES_UNTIL_DAMAGE: AtomicUsize = AtomicUsize::new(0);

/// Two ranks on two hosts, all of whose connections pass through a relay, as through a NAT gateway. The
/// relay opens a new TCP connection, so what it changes arrives with a valid TCP checksum.
struct RelayedJob {
    job: Job,
    relay: Subprocess,
    _network: Network,
}

impl RelayedJob {
    fn start(via: Via, encryption: &str) -> Self {
        let network = Network::new();
        network.0[1].run("ip address add 10.9.0.3/24 dev eth0");
        let relay = Subprocess::start(&network.0[1].entrance(), &[]);
        relay.ask((), |_, ()| {
            for (front, back) in [(29600, "10.9.0.1"), (5000, "10.9.0.1"), (5001, "10.9.0.2")] {
                let listener = TcpListener::bind(("10.9.0.3", front)).unwrap();
                std::thread::spawn(move || serve(&listener, (back, front)));
            }
        });
        // The second rank listens on an address of its own, so that the relay can have the same port.
        network.0[1].run(
            "ip address del 10.9.0.2/24 dev eth0; ip address replace 10.9.0.3/24 dev eth0
             ip link add own type veth; ip address add 10.9.0.2/32 dev own; ip link set own up",
        );
        let start = |rank: usize| {
            let settings = [
                TOKEN,
                ("RINGFOLD_ADDRESS", "10.9.0.3:29600"),
                ("RINGFOLD_ADVERTISE", "10.9.0.3"),
                ("RINGFOLD_SOCKET_IFNAME", ["eth0", "own"][rank]),
                ("RINGFOLD_PORTS", ["5000", "5001"][rank]),
                ("RINGFOLD_ENCRYPTION", encryption),
            ];
            via.start(&network.0[rank].entrance(), rank, 2, &settings)
        };
        Self {
            job: Job(vec![start(0), start(1)]).joined(),
            relay,
            _network: network,
        }
    }
}

fn has_seen(relay: &Subprocess, bytes: &[u8]) -> bool {
    relay.ask(bytes.to_vec(), |_, bytes| {
        let recording = RECORDING.lock().unwrap();
        recording.windows(bytes.len()).any(|it| it == bytes)
    })
}

fn serve(listener: &TcpListener, back: (&str, u16)) {
    for near in listener.incoming().flatten() {
        let Ok(far) = TcpStream::connect(back) else {
            continue;
        };
        for (from, to) in [(&near, &far), (&far, &near)] {
            let [from, to] = [from, to].map(|it| it.try_clone().unwrap());
            to.set_nodelay(true).unwrap();
            std::thread::spawn(move || forward(from, to));
        }
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let count_down = |left: usize| Some(left.saturating_sub(count));
        let left = BYTES_UNTIL_DAMAGE.fetch_update(Relaxed, Relaxed, count_down);
        if let Ok(left @ 1..) = left
            && left <= count
        {
            buffer[left - 1] ^= 0x40;
        }
        RECORDING.lock().unwrap().extend(&buffer[..count]);
        if to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Write);
}

#[test]
#[ignore = "needs namespaces"]
fn data_cross_the_network_in_clear_only_if_encryption_is_off_and_control_never() {
    for (setting, protection) in [
        ("", "encryption (AES-256-GCM)"),
        ("off", "checksum (CRC-32C)"),
    ] {
        let relayed = RelayedJob::start(Via::Shared, setting);
        let reported = relayed.job.ask((), |rank, ()| {
            for repeats in [1, 10_000] {
                let mut bytes = WEIGHTS.repeat(repeats);
                bytes.iter_mut().for_each(|byte| *byte *= rank.rank() as u8);
                rank.broadcast(&mut bytes, 1).unwrap();
                assert_eq!(bytes, WEIGHTS.repeat(repeats));
            }
            let peers = [rank.rank(), 1 - rank.rank()];
            peers.map(|peer| rank.protection(peer).to_string())
        });
        assert_eq!(reported, [["none", protection]; 2]);
        assert_eq!(has_seen(&relayed.relay, WEIGHTS), setting == "off");
        assert!(has_seen(&relayed.relay, b"RINGFOLD"));
        // Ranks tell each other their host names.
        assert!(!has_seen(&relayed.relay, b"node2"));
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_changed_bit_is_an_error_that_names_the_link() {
    damage(Via::Tcp);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs namespaces, and is slow on the stand-in driver"]
fn a_changed_bit_between_gpus_is_an_error_that_names_the_link() {
    damage(Via::CudaTcp);
}

fn damage(via: Via) {
    // A record's length, its tag, a short payload and a long one.
    let cases = [(1, 2), (1, 11), (1, 40), (200_000, 300_000)];
    for (setting, check) in [("1", "authentication"), ("0", "checksum")] {
        for (count, position) in cases {
            let RelayedJob { job, relay, .. } = &RelayedJob::start(via, setting);
            job.call(Call::sum(count));
            relay.ask(position, |_, at| BYTES_UNTIL_DAMAGE.store(at, Relaxed));
            // Each call checks its own result, so a wrong one would be a panic.
            for error in job.ask(Call::sum(count), Rank::call_until_failure) {
                let is_named =
                    matches!(error, Error::Damaged { rank, peer, .. } if rank + peer == 1);
                assert!(is_named, "byte {position}: {error}");
                assert_says(error, &["10.9.0.3", check]);
            }
        }
    }
}

#[test]
#[ignore = "needs namespaces"]
fn a_data_connection_that_is_reset_or_dead_is_named_and_both_ranks_may_shrink() {
    for (fault, cause) in [("reset", "reset it"), ("dead", "no longer carries")] {
        let network = Network::new();
        let settings = [
            TOKEN,
            ("RINGFOLD_ADDRESS", "10.9.0.1:29600"),
            ("RINGFOLD_SILENCE", "3"),
        ];
        let job = Job(network.start(Via::Shared, &[0, 1], &settings)).joined();
        job.call(Call::sum(100_000));
        let busiest = "ss -HtniO state established | sed -E 's/.* 10.9.0.2]?:([0-9]+) .*bytes_sent:([0-9]+).*/\\2 \\1/' \
                       | sort -n | tail -1 | cut -d' ' -f2";
        let port: u16 = network.0[1].run(busiest).trim().parse().unwrap();
        if fault == "reset" {
            job[1].ask(port, reset);
        } else {
            let rule = format!("ip rule add ipproto tcp dport {port} blackhole");
            network.0[0].run(&rule);
        }
        for error in job.ask(Call::sum(100_000), Rank::call_until_failure) {
            assert!(matches!(error, Error::Disconnected { .. }), "{error}");
            assert_says(error, &[cause, "alive"]);
        }
        assert_eq!(job.ask((), Rank::shrink_away), vec![Ok(vec![0, 1]); 2]);
        job.call(Call::sum(100_000));
    }
}

/// Resets this process's connection from `port` behind the library's back.
fn reset(_: &mut Rank, port: u16) {
    for descriptor in 3..256 {
        // SAFETY: both calls refuse a descriptor that is no socket, and `address` is as long as is stated.
        unsafe {
            let mut address: libc::sockaddr_in = std::mem::zeroed();
            let mut length = size_of_val(&address) as libc::socklen_t;
            libc::getsockname(descriptor, (&raw mut address).cast(), &mut length);
            if address.sin_family == libc::AF_INET as u16 && u16::from_be(address.sin_port) == port
            {
                address.sin_family = libc::AF_UNSPEC as u16;
                assert_eq!(
                    libc::connect(descriptor, (&raw const address).cast(), length),
                    0
                );
            }
        }
    }
}

#[test]
fn a_relay_on_loopback_cannot_read_the_rendezvous() {
    let port = ReservedPort::new();
    let back = port.0.local_addr().unwrap().as_socket().unwrap().port();
    let relay = Subprocess::start(&[], &[]);
    let front = relay.ask(back, |_, back| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let front = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || serve(&listener, ("127.0.0.1", back)));
        front
    });
    let start = |rank, address: &str| {
        let settings = [
            TOKEN,
            ("RINGFOLD_ADDRESS", address),
            ("RINGFOLD_HOSTID", "told to the rendezvous"),
        ];
        Via::Shared.start(&[], rank, 2, &settings)
    };
    let job = Job(vec![start(0, &port.address()), start(1, &front)]).joined();
    job.call(Call::sum(1000));
    assert!(has_seen(&relay, b"RINGFOLD") && !has_seen(&relay, b"told to the rendezvous"));
}

#[test]
fn ranks_must_agree_on_encryption() {
    let id = ringfold::UniqueId::local().unwrap().to_string();
    let start = |rank: usize| {
        let settings = [
            ("RINGFOLD_ID", &*id),
            ("RINGFOLD_ENCRYPTION", ["1", "0"][rank]),
        ];
        Via::Shared.start(&[], rank, 2, &settings)
    };
    for outcome in Job(vec![start(0), start(1)]).ask((), Rank::join) {
        let both = ["RINGFOLD_ENCRYPTION=1", "RINGFOLD_ENCRYPTION=0"];
        assert_says(outcome.unwrap_err(), &both);
    }
}
