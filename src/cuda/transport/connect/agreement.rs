//! How kernels wait, and the geometry of the queues. All ranks see the same facts, so they choose alike.

use super::offer::GpuInfo;
use super::setup::Setup;
use crate::cuda::transport::geometry::Geometry;

/// How this rank's work waits for its peers. The first three fields are the same on all ranks.
#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    /// Whether the kernels of uncaptured calls spin, and those of captured calls. Otherwise gates hold them back.
    pub spins: bool,
    pub spins_when_captured: bool,
    pub has_stream_waits: bool,
    /// Whether two ranks of this process use one GPU, and so perhaps one hardware queue.
    pub shares_a_context: bool,
    pub holds_work_back: bool,
}

impl Setup<'_> {
    pub(super) fn choose_waiting(&self, everyone: &[GpuInfo]) -> Waiting {
        let members = self.world.members();
        let siblings = Vec::from_iter(members.iter().filter(|member| self.is_sibling(member.rank)));
        let obstacle = if everyone.iter().any(|info| info.must_not_spin != 0) {
            Some("RINGFOLD_GPU_WAIT=stream asks for it")
        } else if everyone.iter().any(|info| ranks_on(everyone, info) > 1) {
            Some("some ranks share a GPU")
        } else if everyone.iter().any(|info| info.can_spin == 0) {
            Some("some rank's GPU has a display watchdog, or its launches block")
        } else {
            None
        };
        let is_forced = members.len() == 1 || everyone.iter().all(|info| info.must_spin != 0);
        // A thread that frees memory waits for its GPU, and a sibling's kernel there could be spinning for it.
        let why_not = obstacle
            .or((siblings.len() == members.len()).then_some("all ranks are in this process"));
        let mut devices = Vec::from_iter(siblings.iter().map(|member| member.device));
        devices.sort_unstable();
        let waiting = Waiting {
            spins: is_forced || why_not.is_none(),
            spins_when_captured: is_forced || obstacle.is_none(),
            has_stream_waits: everyone.iter().all(|info| info.has_stream_waits != 0),
            shares_a_context: devices.windows(2).any(|pair| pair[0] == pair[1]),
            holds_work_back: self.abilities.holds_work_back,
        };
        let rank = self.world.rank();
        match why_not.filter(|_| !waiting.spins) {
            None => tracing::info!(rank, "each call on the GPU is one launch"),
            Some(why) => tracing::info!(
                rank,
                stream_waits = waiting.has_stream_waits,
                "for calls that use queues, the GPU's kernel is launched once for each round, because {why}"
            ),
        }
        waiting
    }
}

pub(super) fn choose_geometry(
    everyone: &[GpuInfo],
    spins: bool,
    all_have_peer_access: bool,
) -> Geometry {
    // Spinning kernels that were forced onto one GPU must all fit on it at once.
    let affordable = |info: &GpuInfo| match spins {
        true => info
            .geometry
            .with_at_most(usize::from(info.multiprocessors) / ranks_on(everyone, info)),
        false => info.geometry,
    };
    let geometry = everyone
        .iter()
        .map(affordable)
        .fold(everyone[0].geometry, Geometry::intersect);
    if all_have_peer_access {
        geometry
    } else {
        geometry.for_host_memory()
    }
}

/// The number of ranks that use the same GPU as the one with this `info`.
fn ranks_on(everyone: &[GpuInfo], info: &GpuInfo) -> usize {
    everyone
        .iter()
        .filter(|other| other.gpu == info.gpu)
        .count()
}
