//! Who is in a world, and where.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::num::NonZeroU8;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::config::{Config, MOST_SOCKETS};
use super::listener::{Endpoint, Listeners, Scope};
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

/// What a rank tells the others of itself when it joins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    /// The identity of its listeners.
    pub identity: u64,
    pub addresses: Vec<SocketAddr>,
    pub timeout: Duration,
    shares_memory: bool,
    host_id: Option<String>,
    host_name: String,
    machine: String,
    cpus: Vec<u16>,
    sockets: Option<NonZeroU8>,
    process: u64,
    device: Option<usize>,
    settings: Vec<String>,
}

impl PeerInfo {
    /// The peer info of a rank that listens nowhere.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            identity: 0,
            addresses: Vec::new(),
            timeout: config.patience()?,
            shares_memory: false,
            host_id: config.host_id.clone(),
            host_name: os::host_name(),
            machine: os::machine_id(),
            cpus: os::allowed_cpus(),
            sockets: config.sockets,
            process: os::process_tag(),
            device: config.device,
            settings: config.shared_settings(),
        })
    }

    /// Opens a rank's listeners, and writes its peer info.
    pub fn with_listeners(scope: Scope, config: &Config) -> Result<(Self, Listeners)> {
        let mut listeners = Listeners::new()?;
        listeners.listen(scope, config)?;
        let shares_memory = config.shared_memory
            && pass_a_segment()
                .and_then(|()| listeners.listen_locally())
                .inspect_err(|error| {
                    tracing::warn!("using TCP, because memory cannot be shared: {error}")
                })
                .is_ok();
        let (identity, addresses) = (listeners.identity, listeners.addresses.clone());
        Ok((
            Self {
                identity,
                addresses,
                shares_memory,
                ..Self::new(config)?
            },
            listeners,
        ))
    }

    /// The ways to `peer`, best first. Two ranks share memory exactly if the local socket connects.
    pub fn ways_to(&self, peer: &Self) -> Vec<Endpoint> {
        let local = self.bar_to_sharing(peer).is_none();
        let tcp = peer.addresses.iter().copied().map(Endpoint::Tcp);
        local
            .then_some(Endpoint::Local)
            .into_iter()
            .chain(tcp)
            .collect()
    }

    /// Why the two do not even try to share memory.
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

/// Refuses a world whose ranks would make different plans.
pub(crate) fn compare_settings(peer_infos: &[PeerInfo]) -> Result<()> {
    for (peer, peer_info) in peer_infos.iter().enumerate() {
        if let Some((ours, theirs)) = peer_infos[0]
            .settings
            .iter()
            .zip(&peer_info.settings)
            .find(|(a, b)| a != b)
        {
            let detail =
                format!("rank 0 has {ours} and rank {peer} has {theirs}; all ranks need the same");
            return Err(Error::Disagreement {
                rank: 0,
                peer,
                detail,
            });
        }
    }
    Ok(())
}

/// The members, given for each rank the lowest rank with which it shares memory.
pub(crate) fn members(peer_infos: &[PeerInfo], leaders: &[usize]) -> Vec<Member> {
    let mut hosts = HashMap::new();
    let member = |(rank, (peer_info, leader)): (usize, (&PeerInfo, &usize))| {
        let next = hosts.len();
        let host = *hosts.entry(*leader).or_insert(next);
        Member {
            rank,
            host_name: peer_info.host_name.clone(),
            host,
            process: peer_info.process,
            device: peer_info.device,
        }
    };
    peer_infos
        .iter()
        .zip(leaders)
        .enumerate()
        .map(member)
        .collect()
}

/// Logs the kind of link from `rank` to each peer, and why it is no faster one.
pub(crate) fn log_links(rank: usize, peer_infos: &[PeerInfo], members: &[Member]) {
    let (ours, mut links) = (&peer_infos[rank], BTreeMap::<_, Vec<usize>>::new());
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
    pub fn crowd(self) -> usize {
        self.ranks.div_ceil(self.cpus.max(1))
    }
}

/// That of each rank's machine.
pub(crate) fn occupancy(peer_infos: &[PeerInfo]) -> Vec<Occupancy> {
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

/// For each peer, the connections that a TCP wire from `rank` has. Both ends get the same figure.
///
/// More than one helps only over a real network, and only if spare cores can take in what they bring. A rank
/// with many peers has many flows as it is.
pub(crate) fn sockets(rank: usize, peer_infos: &[PeerInfo], members: &[Member]) -> Vec<u8> {
    let (machines, ours) = (occupancy(peer_infos), &peer_infos[rank]);
    let count = |(peer, theirs): (usize, &PeerInfo)| match ours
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
            occupancy(&peer_infos)
                .into_iter()
                .map(|it| (it.cores(), it.crowd())),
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
        let table = |peer_infos: &[PeerInfo], leaders| {
            [0, 2].map(|rank| sockets(rank, peer_infos, &members(peer_infos, leaders)))
        };
        assert_eq!(
            table(&peer_infos, &[0, 1, 2, 3]),
            [[1, 1, 4, 1], [4, 4, 1, 1]]
        );
        (peer_infos[0].sockets, peer_infos[2].sockets) = (NonZeroU8::new(200), NonZeroU8::new(2));
        assert_eq!(
            table(&peer_infos, &[0, 0, 2, 3]),
            [[1, 1, 2, 16], [2, 2, 1, 2]]
        );
    }
}
