//! How long the tiles of host buffers are. Both ends of a link must cut alike, so this rests only on what all ranks know.

use crate::plan::definition::{QUEUE_DEPTH, smallest_slot};
use crate::plan::job::{Job, Tiling};
use crate::plan::topology::Topology;
use crate::types::call::{Collective, Extent};
use crate::types::element::Form;

/// Large enough to hide the cost of a message in shared memory, and small enough to stay in a core's cache.
const TILE_BYTES: usize = 256 << 10;
const SHORTEST_CUT: usize = 16 << 10;

/// The sizes of one world's tiles.
#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    /// The longest message on a link.
    pub slot_bytes: usize,
    /// Below this, a further message costs more than an early start gains.
    shortest: usize,
    ranks: usize,
}

impl Tiles {
    /// Slots are shorter where a rank has many peers to keep them for, and longer for a lone socket, whose
    /// system calls cost more. To several hosts, long bursts would collide at the switch.
    pub fn of(topology: &Topology) -> Self {
        let hosts = topology.hosts().len();
        let neighbours = topology.hosts().iter().map(Vec::len).max().unwrap_or(1);
        let most = if neighbours == 1 && hosts <= 2 {
            4 * TILE_BYTES
        } else {
            TILE_BYTES
        };
        let share = ((1 << 20) / neighbours.next_power_of_two())
            .min((64 << 20) / hosts.next_power_of_two());
        let shortest = TILE_BYTES / if hosts > 1 { 2 } else { 4 };
        Self {
            slot_bytes: share.min(most).max(smallest_slot(topology.size())),
            shortest,
            ranks: topology.size(),
        }
    }

    #[inline(always)]
    pub fn cut(self, job: &Job) -> Tiling {
        let plain = job.tiling(self.slot_bytes.min(TILE_BYTES));
        let chunk_bytes = plain.longest * job.width(Form::Partial);
        if job.plan.chunks_per_message() > 1 {
            return job.tiling(self.slot_bytes);
        }
        if chunk_bytes <= SHORTEST_CUT || !matches!(job.call.extent, Extent::Count(_)) {
            return plain;
        }
        let wanted = match job.call.collective {
            // The data go one way, so the receiver has nothing to do until the first tile comes.
            Collective::Broadcast | Collective::Reduce => {
                (chunk_bytes / QUEUE_DEPTH).max(self.shortest)
            }
            // Tiles grow only while there are enough of them to fill a pipeline.
            _ => (job.bytes(plain, self.ranks) / (4 * self.ranks)).max(TILE_BYTES),
        };
        // They are of one length, so that a slot's next user finds all the lines that it needs in its cache.
        let tiles = chunk_bytes.div_ceil(wanted.min(self.slot_bytes));
        job.tiling(
            chunk_bytes
                .div_ceil(tiles)
                .next_multiple_of(4096)
                .clamp(SHORTEST_CUT, self.slot_bytes),
        )
    }
}
