//! The host executor: runs plans on ordinary memory, on the caller's thread.

mod crew;
mod drive;
pub(crate) mod fold;
mod links;
mod patience;
mod run;
mod step;
mod tiles;

use std::cell::OnceCell;
use std::sync::Arc;

pub(crate) use drive::{NAP, Task, drive};
pub(crate) use run::Run;
pub(crate) use tiles::Tiles;

use crate::error::Result;
use crate::job::{Job, Strand};
use crate::os::Alarm;
use crate::plan::Topology;
use crate::world::World;
use crew::Crew;
use fold::Operand;
use links::Links;

/// What one rank keeps from call to call.
pub(crate) struct Executor {
    world: Arc<World>,
    /// Wakes the thread that drives this executor.
    alarm: Arc<Alarm>,
    /// Asked during a long wait whether to abort.
    pub interrupt: Option<Box<dyn FnMut() -> bool + Send>>,
    /// The ranks that take turns on a core.
    crowd: u32,
    /// Whether some other rank is a thread of this process.
    has_siblings: bool,
    tiles: Tiles,
    /// The links of collectives, and those of sends and receives.
    lanes: [Links; 2],
    /// How many sends to, and receives from, each peer have begun.
    sends: Box<[u64]>,
    receives: Box<[u64]>,
    workspace: Workspace,
    /// Hired by the first run that could use it.
    crew: OnceCell<Option<Arc<Crew>>>,
}

impl Executor {
    pub fn new(world: Arc<World>, topology: &Topology) -> Self {
        Self::with(Arc::clone(world.alarm()), world, Tiles::of(topology))
    }

    /// An executor for another thread. It can run only what uses a lane that is swapped into it.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self::with(
            self.world.new_alarm()?,
            Arc::clone(&self.world),
            self.tiles,
        ))
    }

    fn with(alarm: Arc<Alarm>, world: Arc<World>, tiles: Tiles) -> Self {
        let ranks = world.size();
        crew::limit_to(world.occupancy().cores());
        Self {
            alarm,
            interrupt: None,
            crowd: world.occupancy().crowd() as u32,
            has_siblings: (0..ranks).any(|peer| in_one_process(&world, peer)),
            world,
            tiles,
            lanes: [0, 1].map(|lane| Links::new(lane, ranks, tiles.slot_bytes)),
            sends: vec![0; ranks].into(),
            receives: vec![0; ranks].into(),
            workspace: Workspace::default(),
            crew: OnceCell::new(),
        }
    }

    #[inline(always)]
    fn is_crowded(&self) -> bool {
        self.crowd > 1
    }

    pub fn world(&self) -> &Arc<World> {
        &self.world
    }

    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.alarm
    }

    /// Takes on helpers whether or not there are cores for them. The result says how often they were called on.
    #[cfg(test)]
    pub fn hire(&mut self, helpers: usize) -> impl Fn() -> usize + use<> {
        let crew = Arc::new(Crew::of(helpers).unwrap());
        self.crew = Some(Arc::clone(&crew)).into();
        move || crew.calls.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Trades a lane with a sibling.
    pub fn swap_lane(&mut self, other: &mut Self, lane: Lane) {
        if !Arc::ptr_eq(&self.world, &other.world) {
            return self.world.abort(); // Started work has replaced the communicator that it was lent.
        }
        std::mem::swap(
            &mut self.lanes[lane as usize],
            &mut other.lanes[lane as usize],
        );
        if lane == Lane::Transfers {
            std::mem::swap(&mut self.sends, &mut other.sends);
            std::mem::swap(&mut self.receives, &mut other.receives);
        }
    }

    /// Aborts the world if the caller wants a long wait to end.
    pub fn heed_interrupt(&mut self) {
        if self.interrupt.as_mut().is_some_and(|is_wanted| is_wanted()) {
            self.world.abort();
        }
    }

    /// The sequence number that a job's messages carry.
    #[inline]
    fn number(&mut self, job: &Job) -> u64 {
        let counter = match job.strand {
            Strand::Send(peer) => &mut self.sends[peer],
            Strand::Receive(peer) => &mut self.receives[peer],
            Strand::Collective | Strand::Local => return job.sequence,
        };
        *counter += 1;
        *counter - 1
    }
}

/// A set of links, one to each peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Collectives,
    /// Sends and receives.
    Transfers,
}

#[inline]
fn lane(strand: Strand) -> usize {
    (if strand == Strand::Collective {
        Lane::Collectives
    } else {
        Lane::Transfers
    }) as usize
}

fn in_one_process(world: &World, peer: usize) -> bool {
    peer != world.rank() && world.members()[peer].process == world.members()[world.rank()].process
}

/// Memory that steps work in, kept so that a call allocates nothing.
#[derive(Default)]
struct Workspace {
    operands: Vec<Operand>,
    targets: Vec<*mut u8>,
    /// Its spare capacity is one tile to stage messages for sockets in, and then a plan's scratch tiles.
    tiles: Vec<Line>,
}

// SAFETY: the pointers are written and used within one step, and mean nothing between steps.
unsafe impl Send for Workspace {}

#[repr(C, align(64))]
struct Line([u8; 64]);

impl Workspace {
    /// Makes room for `bytes` of tiles. The memory is not touched until a step writes it.
    #[inline]
    fn reserve(&mut self, bytes: usize) {
        self.tiles.reserve_exact(bytes / size_of::<Line>());
    }
}
