//! How long the tiles of host buffers are. Both ends of a link must cut the same tiles, so the lengths depend only on
//! what all ranks know.

use crate::plan::definition::{QUEUE_DEPTH, smallest_slot};
use crate::plan::job::{Job, Tiling};
use crate::plan::topology::Topology;
use crate::types::call::{Collective, Extent};
use crate::types::element::Form;

/// Large enough to hide the cost of a message in shared memory, and small enough to stay in a core's cache.
const TILE_BYTES: usize = 256 << 10;

/// The shortest full tile of a plan whose messages have one chunk each.
const MIN_TILE_BYTES: usize = 16 << 10;

/// Bounds on a slot's size times the ranks of the largest host, and on a slot's size times the number of hosts.
const SLOT_BUDGET_WITHIN_HOST: usize = 1 << 20;
const SLOT_BUDGET_BETWEEN_HOSTS: usize = 64 << 20;

/// The sizes of one world's tiles.
#[derive(Clone, Copy)]
pub(crate) struct TileSizes {
    /// The longest message on a link.
    pub slot_bytes: usize,
    /// In a broadcast or a reduce, tiles below this size lose more time in extra messages than pipelining saves.
    min_pipeline_tile: usize,
    ranks: usize,
}

impl TileSizes {
    /// Slots are shorter where a rank has many peers, to bound their memory. They are longer where a rank's only link
    /// is TCP, to save system calls. With more hosts, long messages from several senders would congest the switch.
    pub fn of(topology: &Topology) -> Self {
        let hosts = topology.hosts().len();
        let most_ranks_per_host = topology.hosts().iter().map(Vec::len).max().unwrap_or(1);
        let useful_bytes = if most_ranks_per_host == 1 && hosts <= 2 {
            4 * TILE_BYTES
        } else {
            TILE_BYTES
        };
        let budget_bytes = (SLOT_BUDGET_WITHIN_HOST / most_ranks_per_host.next_power_of_two())
            .min(SLOT_BUDGET_BETWEEN_HOSTS / hosts.next_power_of_two());
        Self {
            slot_bytes: budget_bytes
                .min(useful_bytes)
                .max(smallest_slot(topology.size())),
            min_pipeline_tile: TILE_BYTES / if hosts > 1 { 2 } else { 4 },
            ranks: topology.size(),
        }
    }

    #[inline(always)]
    pub fn cut(self, job: &Job) -> Tiling {
        let default_tiling = job.tiling(self.slot_bytes.min(TILE_BYTES));
        let chunk_bytes = default_tiling.longest * job.width(Form::Partial);
        if job.plan.chunks_per_message() > 1 {
            return job.tiling(self.slot_bytes);
        }
        if chunk_bytes <= MIN_TILE_BYTES || !matches!(job.call.extent, Extent::Count(_)) {
            return default_tiling;
        }
        let best_tile_bytes = match job.call.collective {
            // The data go one way, so the receiver has nothing to do until the first tile comes.
            Collective::Broadcast | Collective::Reduce => {
                (chunk_bytes / QUEUE_DEPTH).clamp(self.min_pipeline_tile, TILE_BYTES)
            }
            // Tiles grow only while there are enough of them to fill a pipeline.
            _ => (job.bytes(default_tiling, self.ranks) / (4 * self.ranks)).max(TILE_BYTES),
        };
        // A chunk's tiles have about equal lengths, so that a rank which reuses a slot has just read all the cache
        // lines that it writes.
        let tiles = chunk_bytes.div_ceil(best_tile_bytes.min(self.slot_bytes));
        job.tiling(
            chunk_bytes
                .div_ceil(tiles)
                .next_multiple_of(4096)
                .clamp(MIN_TILE_BYTES, self.slot_bytes),
        )
    }
}
