//! Who is in a world, and where.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU8;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::config::{Config, MOST_SOCKETS};
use super::listener::{Endpoint, Listeners, Scope};
use super::secret::Secret;
use crate::os::{self, Interest, Segment, Socket};
use crate::types::error::{Error, Result};

/// Where one rank runs. Every rank holds the same list of them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// Its rank.
    pub rank: usize,
    /// What its host calls itself. Equal names prove nothing.
    pub host_name: String,
    /// Equal for ranks that share memory. Hosts are numbered from 0, in the order of their first ranks.
    pub host: usize,
    /// Equal only for ranks in one process.
    pub process: u64,
    /// The ordinal of its CUDA device, as its own process counts them.
    pub device: Option<usize>,
}

/// The most ranks in one communicator.
pub const MAX_RANKS: usize = 16_384;

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::Invalid(format!(
            "a world has from 1 to {MAX_RANKS} ranks, not {size}"
        )));
    }
    if rank >= size {
        return Err(Error::Invalid(format!(
            "there is no rank {rank} in a world of {size}; ranks count from 0"
        )));
    }
    Ok(())
}

/// How to reach one rank of one communicator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contact {
    #[serde(
        serialize_with = "serialize_info",
        deserialize_with = "deserialize_info"
    )]
    pub info: Arc<PeerInfo>,
    /// Tells this rank from the others that its process holds.
    pub mailbox: u64,
    /// Equal for ranks that can reach each other's local sockets; see [`find_local_group`]. It is 0 until all
    /// ranks have joined.
    pub local_group: u64,
}

impl Contact {
    pub fn is_in_local_group_of(&self, other: &Self) -> bool {
        self.local_group != 0 && self.local_group == other.local_group
    }
}

fn serialize_info<S: Serializer>(info: &PeerInfo, serializer: S) -> Result<S::Ok, S::Error> {
    info.serialize(serializer)
}

fn deserialize_info<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<PeerInfo>, D::Error> {
    PeerInfo::deserialize(from).map(Arc::new)
}

/// What a rank tells the others of its process and of its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    /// The identity of its process's listeners, and the secret that they ask for.
    pub identity: u64,
    pub secret: Secret,
    addresses: Vec<SocketAddr>,
    shares_memory: bool,
    host_id: Option<String>,
    host_name: String,
    machine: String,
    process: u64,
    cpus: Vec<u16>,
    sockets: Option<NonZeroU8>,
    device: Option<usize>,
    /// The settings that all ranks must share, one to a line.
    settings: String,
}

impl PeerInfo {
    /// The peer info of a rank that listens nowhere.
    pub fn new(config: &Config) -> Result<Self> {
        let process = Self {
            identity: 0,
            secret: Secret::random()?,
            addresses: Vec::new(),
            shares_memory: false,
            host_id: config.host_id.clone(),
            host_name: os::host_name(),
            machine: os::machine_id(),
            process: os::process_tag(),
            cpus: Vec::new(),
            sockets: None,
            device: None,
            settings: String::new(),
        };
        Ok(process.with_settings(config))
    }

    /// The peer info of another rank that uses the same listeners.
    pub fn with_settings(&self, config: &Config) -> Self {
        Self {
            cpus: os::allowed_cpus(),
            sockets: config.sockets,
            device: config.device,
            settings: config.shared_settings().join("\n"),
            ..self.clone()
        }
    }

    /// Opens a process's listeners, and writes its peer info.
    pub fn with_listeners(scope: Scope, config: &Config) -> Result<(Self, Listeners)> {
        let mut listeners = Listeners::new()?;
        listeners.listen(scope, config)?;
        // It listens locally even with shared memory off, because a later communicator may turn that on.
        let local = listeners.listen_locally();
        let shares_memory = config.shared_memory
            && match local.and_then(|()| pass_a_segment()) {
                Ok(()) => true,
                Err(error) if os::is_exhausted(&error) => {
                    return Err(Error::system("listen for peers")(error));
                }
                Err(error) => {
                    tracing::warn!("using TCP, because memory cannot be shared: {error}");
                    false
                }
            };
        let info = Self {
            identity: listeners.identity,
            addresses: listeners.addresses.clone(),
            shares_memory,
            ..Self::new(config)?
        };
        Ok((info, listeners))
    }

    /// Moves the addresses with this IP to the front.
    pub fn prefer(&mut self, ip: IpAddr) {
        self.addresses.sort_by_key(|address| address.ip() != ip);
    }

    pub fn tcp_endpoints(&self) -> Vec<Endpoint> {
        self.addresses.iter().copied().map(Endpoint::Tcp).collect()
    }

    /// The address at which it listens on `ip`, if it has advertised that.
    pub fn endpoint_at(&self, ip: IpAddr) -> Option<Endpoint> {
        let mut addresses = self.addresses.iter().copied();
        (addresses.find(|address| address.ip() == ip.to_canonical())).map(Endpoint::Tcp)
    }

    /// Whether the two processes run on one kernel. They may still be in different containers.
    pub fn is_on_machine_of(&self, peer: &Self) -> bool {
        self.machine == peer.machine
    }

    /// The ways to `peer`, the best first.
    pub fn endpoints_of(&self, peer: &Self) -> Vec<Endpoint> {
        let may_be_local = self.bar_to_sharing(peer).is_none() && self.is_on_machine_of(peer);
        let local = may_be_local.then_some(Endpoint::Local);
        local.into_iter().chain(peer.tcp_endpoints()).collect()
    }

    /// Why the two ranks do not even try to share memory.
    fn bar_to_sharing(&self, peer: &Self) -> Option<&'static str> {
        if !self.shares_memory {
            Some("shared memory is off here (RINGFOLD_SHM_DISABLE), or the system refuses it")
        } else if !peer.shares_memory {
            Some("shared memory is off there (RINGFOLD_SHM_DISABLE), or the system refuses it")
        } else {
            (self.host_id != peer.host_id).then_some("RINGFOLD_HOSTID differs")
        }
    }

    pub fn host_name(&self) -> &str {
        &self.host_name
    }
}

/// Sends a segment through a local socket and attaches it, which a sandbox may forbid.
pub(crate) fn pass_a_segment() -> std::io::Result<()> {
    let ((near, far), (_segment, segment_handle)) =
        (Socket::pair()?, Segment::create_with_handle(1)?);
    near.write_with_segment(&[0], segment_handle)?;
    os::wait(&[(far.handle(), Interest::Read)], Duration::from_secs(10));
    let (_, segment_handle) = far.read_with_segment(&mut [0])?;
    Segment::attach(segment_handle.ok_or(std::io::ErrorKind::Unsupported)?, 1).map(drop)
}

/// Refuses two ranks that would make different plans.
pub(crate) fn compare_settings(pair: [(usize, &PeerInfo); 2]) -> Result<()> {
    let [(rank, ours), (peer, theirs)] = pair;
    let mut lines = ours.settings.lines().zip(theirs.settings.lines());
    let Some((ours, theirs)) = lines.find(|(ours, theirs)| ours != theirs) else {
        return Ok(());
    };
    let detail =
        format!("rank {rank} has {ours} and rank {peer} has {theirs}; all ranks need the same");
    Err(Error::Disagreement { rank, peer, detail })
}

/// The identity of the lowest rank whose local socket `rank` can connect to. Only trying tells whether two
/// processes can: containers may share a name or a kernel, and still not see each other's sockets.
pub(crate) fn find_local_group(rank: usize, peer_infos: &[&PeerInfo]) -> Result<u64> {
    let ours = peer_infos[rank];
    for theirs in peer_infos.iter().filter(|it| it.machine == ours.machine) {
        if theirs.identity == ours.identity {
            break;
        }
        match Socket::connect_local(theirs.identity) {
            Ok(socket) if socket.is_same_user() => return Ok(theirs.identity),
            // Its queue is full, because every rank of the host is making this test.
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(theirs.identity),
            Err(error) if os::is_exhausted(&error) => {
                return Err(Error::system("open a socket")(error));
            }
            _ => {}
        }
    }
    Ok(ours.identity)
}

/// The members that these contacts stand for.
pub(crate) fn members<'c>(contacts: impl IntoIterator<Item = &'c Contact>) -> Vec<Member> {
    let mut hosts = HashMap::new();
    let member = |(rank, contact): (usize, &'c Contact)| {
        let info = &*contact.info;
        let host = match info.shares_memory {
            true => Ok((contact.local_group, &info.host_id)),
            false => Err(rank),
        };
        let next = hosts.len();
        Member {
            rank,
            host_name: info.host_name.clone(),
            host: *hosts.entry(host).or_insert(next),
            process: info.process,
            device: info.device,
        }
    };
    contacts.into_iter().enumerate().map(member).collect()
}

/// Logs the kind of link from `rank` to each peer, and why it is no faster one.
pub(crate) fn log_links(rank: usize, peer_infos: &[&PeerInfo], members: &[Member]) {
    if !tracing::enabled!(tracing::Level::INFO) {
        return;
    }
    let ours = peer_infos[rank];
    let mut links = BTreeMap::<_, Vec<usize>>::new();
    for (peer, theirs) in peer_infos
        .iter()
        .enumerate()
        .filter(|&(peer, _)| peer != rank)
    {
        let why_not = match ours.bar_to_sharing(theirs) {
            _ if members[peer].host == members[rank].host => None,
            _ if ours.machine != theirs.machine => Some("the machines differ"),
            bar => bar.or(Some("no local socket connects them, as between containers")),
        };
        links.entry(why_not).or_default().push(peer);
    }
    for (why_not, peers) in links {
        match why_not {
            None => tracing::info!(rank, "shared memory to {}", name_ranks(peers)),
            Some(why) => {
                tracing::info!(
                    rank,
                    "TCP to {}, not shared memory, because {why}",
                    name_ranks(peers)
                )
            }
        }
    }
}

/// The ranks on a machine, and the CPUs that they may use between them.
#[derive(Clone, Copy)]
pub(crate) struct Occupancy {
    ranks: usize,
    cpus: usize,
}

impl Occupancy {
    /// The cores that a rank has to itself: none on an oversubscribed machine.
    pub fn cores(self) -> usize {
        self.cpus / self.ranks
    }

    /// The ranks that take turns on a core.
    pub fn ranks_per_core(self) -> usize {
        self.ranks.div_ceil(self.cpus.max(1))
    }
}

/// The occupancy of each rank's machine.
pub(crate) fn occupancy(peer_infos: &[&PeerInfo]) -> Vec<Occupancy> {
    let mut machines = HashMap::<&str, (usize, BTreeSet<u16>)>::new();
    for peer_info in peer_infos {
        let (ranks, cpus) = machines.entry(&peer_info.machine).or_default();
        *ranks += 1;
        cpus.extend(&peer_info.cpus);
    }
    peer_infos
        .iter()
        .map(|peer_info| &machines[peer_info.machine.as_str()])
        .map(|(ranks, cpus)| Occupancy {
            ranks: *ranks,
            cpus: cpus.len(),
        })
        .collect()
}

/// For each peer, the number of sockets in a TCP link from `rank`. Both ends get the same figure.
///
/// More than one helps only over a real network, and only if spare cores can take in what they bring. A rank
/// with many peers has many flows as it is.
pub(crate) fn sockets(rank: usize, peer_infos: &[&PeerInfo], members: &[Member]) -> Vec<u8> {
    let machines = occupancy(peer_infos);
    let ours = peer_infos[rank];
    let count = |(peer, theirs): (usize, &&PeerInfo)| match ours
        .sockets
        .into_iter()
        .chain(theirs.sockets)
        .min()
    {
        _ if members[peer].host == members[rank].host => 1,
        Some(count) => count.get().min(MOST_SOCKETS),
        None if ours.machine == theirs.machine
            || machines[rank].cores().min(machines[peer].cores()) < 2 =>
        {
            1
        }
        None => (16 / peer_infos.len()).clamp(1, 4) as u8,
    };
    peer_infos.iter().enumerate().map(count).collect()
}

/// Names some ranks for a message: "rank 3", "ranks 1, 2, 5".
pub(crate) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const SHOWN: usize = 16;
    let names: Vec<_> = ranks.into_iter().map(|rank| rank.to_string()).collect();
    match names.len() {
        1 => format!("rank {}", names[0]),
        ..=SHOWN => format!("ranks {}", names.join(", ")),
        count => format!(
            "ranks {} and {} more",
            names[..SHOWN].join(", "),
            count - SHOWN
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer_info((machine, cpus): (&str, &[u16])) -> PeerInfo {
        PeerInfo {
            machine: machine.into(),
            cpus: cpus.to_vec(),
            shares_memory: true,
            ..PeerInfo::new(&Config::default()).unwrap()
        }
    }

    #[test]
    fn ranks_share_the_union_of_their_machines_masks() {
        let peer_infos = [
            ("a", &[0][..]),
            ("b", &[0]),
            ("a", &[1]),
            ("b", &[0]),
            ("c", &[4, 5, 6]),
        ]
        .map(peer_info);
        let shares = Vec::from_iter(
            occupancy(&peer_infos.each_ref())
                .into_iter()
                .map(|it| (it.cores(), it.ranks_per_core())),
        );
        assert_eq!(shares, [(1, 1), (0, 2), (1, 1), (0, 2), (3, 1)]);
    }

    #[test]
    fn several_sockets_join_machines_with_spare_cores_unless_a_setting_says_otherwise() {
        let mut peer_infos = [
            ("a", &[0, 1][..]),
            ("a", &[2, 3]),
            ("b", &[0, 1]),
            ("c", &[0]),
        ]
        .map(peer_info);
        let table = |peer_infos: &[PeerInfo; 4], local_groups: &[u64; 4]| {
            let contacts = [0, 1, 2, 3].map(|rank| Contact {
                info: Arc::new(peer_infos[rank].clone()),
                mailbox: 0,
                local_group: local_groups[rank],
            });
            [0, 2].map(|rank| sockets(rank, &peer_infos.each_ref(), &members(&contacts)))
        };
        assert_eq!(
            table(&peer_infos, &[0, 1, 2, 3]),
            [[1, 1, 4, 1], [4, 4, 1, 1]]
        );
        peer_infos[0].sockets = NonZeroU8::new(200);
        peer_infos[2].sockets = NonZeroU8::new(2);
        assert_eq!(
            table(&peer_infos, &[0, 0, 2, 3]),
            [[1, 1, 2, 16], [2, 2, 1, 2]]
        );
    }
}
