//! Which ranks share a host.

/// The ranks of a world, grouped by host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    hosts: Vec<Vec<usize>>,
    host_of: Vec<usize>,
}

impl Topology {
    /// From one label for each rank; ranks with equal labels share a host. Hosts are numbered in the
    /// order of their first ranks.
    pub fn new(labels: impl IntoIterator<Item = usize>) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let mut topology = Self {
            hosts: Vec::new(),
            host_of: Vec::new(),
        };
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert_with(|| {
                topology.hosts.push(Vec::new());
                topology.hosts.len() - 1
            });
            topology.hosts[host].push(rank);
            topology.host_of.push(host);
        }
        topology
    }

    /// `ranks` ranks on one host.
    pub fn one_host(ranks: usize) -> Self {
        Self::new(std::iter::repeat_n(0, ranks))
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    /// The ranks of each host, in ascending order.
    #[inline]
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    /// The host of a rank.
    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// Whether there are two levels: several hosts, and one of them with several ranks.
    #[inline]
    pub(crate) fn is_layered(&self) -> bool {
        (2..self.size()).contains(&self.hosts.len())
    }
}
