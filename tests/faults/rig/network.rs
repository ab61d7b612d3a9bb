//! Hosts made of namespaces, joined by a cable and by nothing else. They vanish with their processes.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use socket2::{Domain, Socket, Type};

use super::{Subprocess, Via};

/// A loopback port that no other program is given. Nothing listens on it until a rank does.
pub struct ReservedPort(pub Socket);

impl ReservedPort {
    pub fn new() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket
            .bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())
            .unwrap();
        Self(socket)
    }

    pub fn address(&self) -> String {
        self.0
            .local_addr()
            .unwrap()
            .as_socket()
            .unwrap()
            .to_string()
    }
}

/// A network, a name, mounts and a `/dev/shm` of its own. It starts with loopback alone.
pub struct Host {
    keeper: Subprocess,
    /// The words that run a command on it.
    entrance: Vec<String>,
}

impl Host {
    pub fn new(name: &str) -> Self {
        Self::beside(None, name)
    }

    /// Without root, hosts that will be connected must belong to one user namespace.
    fn beside(other: Option<&Self>, name: &str) -> Self {
        let is_root = rustix::process::geteuid().is_root();
        let mut wrapper = other.map_or(Vec::new(), Self::entrance);
        wrapper.extend(["unshare", "--net", "--uts", "--mount", "--ipc"]);
        wrapper.extend((!is_root && other.is_none()).then_some("--map-root-user"));
        let keeper = Subprocess::start(&wrapper, &[]);
        keeper.ask((), |_, ()| ());
        let user = if is_root {
            ""
        } else {
            "--user --preserve-credentials"
        };
        let entrance = format!(
            "nsenter --target {} --net --uts --mount --ipc {user}",
            keeper.pid()
        );
        let host = Self {
            keeper,
            entrance: entrance.split_whitespace().map(String::from).collect(),
        };
        host.run(&format!(
            "ip link set lo up; hostname {name}; mount -t tmpfs none /dev/shm"
        ));
        host.replace(
            "/etc/hosts",
            &format!("127.0.0.1 localhost\n127.0.1.1 {name}"),
        );
        host
    }

    pub fn entrance(&self) -> Vec<&str> {
        self.entrance.iter().map(String::as_str).collect()
    }

    /// Runs a shell script on it, and returns what that prints.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.keeper.ask(script.to_owned(), |_, script| {
            let output = Command::new("sh").args(["-ec", &script]).output().unwrap();
            assert!(
                output.status.success(),
                "{script}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            String::from_utf8(output.stdout).unwrap()
        })
    }

    /// Covers a file with another, for this host only.
    pub fn replace(&self, path: &str, text: &str) {
        let file = "/dev/shm/cover";
        self.run(&format!(
            "mount -t tmpfs none /dev/shm; echo '{text}' >{file}; mount --bind {file} {path}; umount /dev/shm"
        ));
    }
}

/// Two hosts whose `eth0` are the ends of one cable.
pub struct Network(pub [Host; 2]);

impl Network {
    /// `node1` at 10.9.0.1 and `node2` at 10.9.0.2.
    pub fn new() -> Self {
        Self::with(["node1", "node2"], ["10.9.0.1/24", "10.9.0.2/24"])
    }

    pub fn with(names: [&str; 2], addresses: [&str; 2]) -> Self {
        let first = Host::new(names[0]);
        let second = Host::beside(Some(&first), names[1]);
        let network = Self([first, second]);
        network.connect("eth0", addresses);
        network
    }

    /// Lays another cable.
    pub fn connect(&self, name: &str, addresses: [&str; 2]) {
        let far = self.0[1].keeper.pid();
        self.0[0].run(&format!(
            "ip link add {name} type veth peer name {name} netns {far}"
        ));
        for (host, address) in self.0.iter().zip(addresses) {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            host.run(&format!(
                "ip address add {address} dev {name} {at_once}; ip link set {name} up"
            ));
        }
        for host in &self.0 {
            host.run(&format!(
                "until ip link show {name} | grep -q 'state UP'; do sleep 0.02; done"
            ));
        }
    }

    /// Starts a rank on each host that `places` lists.
    pub fn start(&self, via: Via, places: &[usize], settings: &[(&str, &str)]) -> Vec<Subprocess> {
        let start = |rank: usize| {
            via.start(
                &self.0[places[rank]].entrance(),
                rank,
                places.len(),
                settings,
            )
        };
        (0..places.len()).map(start).collect()
    }
}
