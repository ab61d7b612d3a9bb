//! Runs the warps of one block in a random order, and keeps its barriers.

use std::time::{Duration, Instant};

use super::happens_before::History;
use super::kernel::{Kernel, Launch};
use super::lanes::WARP;
use super::machine::Machine;
use super::spaces::{BlockMemory, GridMemory, Reach, Spaces};
use super::warp::{Activity, Arrival, Votes, Warp};
use crate::status::{Fault, Status};

const BARRIERS: usize = 16;

/// How long plain stores stay late while their block does nothing. Another process polls within this time.
const LATENESS: Duration = Duration::from_micros(500);

/// What came of giving a block, or a grid, some time to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    /// It changed global memory, or saw a change.
    Progressed,
    /// It can go on, but has done nothing that shows that it is not spinning.
    Computed,
    /// It spins. Running it again is of use only after something else has run or time has passed.
    Idle,
    Ended,
}

#[derive(Default)]
struct BarrierState {
    /// The number of warps that have arrived, and those of them that wait.
    arrived: u32,
    waiting: Vec<usize>,
    threads: Option<u32>,
    votes: Votes,
}

pub struct Block {
    pub index: u64,
    /// Set by an idle turn, and cleared by `wake`.
    pub is_idle: bool,
    warps: Vec<Warp>,
    live_warps: u32,
    barriers: [BarrierState; BARRIERS],
    memory: BlockMemory,
    activity: Activity,
    /// In weak memory: when its flags last overtook its plain stores.
    overtaken: Option<Instant>,
    /// Whether it stands still until those stores arrive, so that others can act on the flags.
    pauses: bool,
}

impl Block {
    pub fn new(launch: &Launch, index: u64, history: Option<History>) -> Self {
        let warps = launch.threads().div_ceil(WARP as u32);
        Self {
            index,
            is_idle: false,
            warps: (0..warps as usize)
                .map(|warp| Warp::new(launch, warp))
                .collect(),
            live_warps: warps,
            barriers: Default::default(),
            memory: BlockMemory::new(launch, history),
            activity: Activity::default(),
            overtaken: None,
            pauses: false,
        }
    }

    /// Lets the lanes that spin poll again.
    pub fn wake(&mut self) {
        self.is_idle = false;
        self.warps.iter_mut().for_each(Warp::unpark);
    }

    pub fn turn(
        &mut self,
        launch: &Launch,
        machine: &mut Machine,
        grid: &mut GridMemory,
        reach: Reach,
    ) -> Result<Turn, Fault> {
        let mut fuel = if self.pauses {
            0
        } else {
            machine.random_length(14)
        };
        while fuel.min(machine.fuel) > 0
            && let Some(index) = self.choose_warp(machine)
        {
            let granted = machine.random_length(12).min(fuel).min(machine.fuel);
            let mut left = granted;
            let warp = &mut self.warps[index];
            warp.prepare(launch, self.index, machine);
            let mut spaces = Spaces {
                machine,
                grid,
                block: &mut self.memory,
                reach,
            };
            warp.run(&launch.kernel, &mut left, &mut self.activity, &mut spaces)
                .and_then(|()| self.after_warp(index, &launch.kernel, machine))
                .map_err(|Fault(status, reason)| {
                    let line = self.warps[index].line(&launch.kernel);
                    Fault(status, format!("PTX line {line}: {reason}"))
                })?;
            fuel -= granted - left;
            machine.fuel -= granted - left;
        }
        let can_run = self.warps.iter().any(Warp::is_runnable);
        if self.live_warps > 0 && !can_run && !self.warps.iter().any(Warp::is_parked) {
            let reason = "its warps wait at barriers that can never be complete";
            return Err(Fault(Status::LaunchFailed, reason.into()));
        }
        let holds_stores = self.deliver_late_stores(can_run, machine);
        let progressed = std::mem::take(&mut self.activity.progressed);
        Ok(if self.live_warps == 0 && !holds_stores {
            Turn::Ended
        } else if progressed {
            Turn::Progressed
        } else if can_run && !self.pauses {
            Turn::Computed
        } else {
            Turn::Idle
        })
    }

    fn choose_warp(&self, machine: &mut Machine) -> Option<usize> {
        let first = machine.random.usize(..self.warps.len());
        let mut order = (first..self.warps.len()).chain(0..first);
        order.find(|&index| self.warps[index].is_runnable())
    }

    /// Notes that a warp has ended or reached a barrier, and opens the barriers that are complete.
    fn after_warp(
        &mut self,
        index: usize,
        kernel: &Kernel,
        machine: &mut Machine,
    ) -> Result<(), Fault> {
        let warp = &mut self.warps[index];
        if warp.has_ended() {
            warp.retire(machine);
            self.live_warps -= 1;
        } else if let Some(Arrival {
            id,
            threads,
            waits,
            votes,
        }) = warp.arrival(kernel)?
        {
            let unknown = || Fault(Status::LaunchFailed, format!("there is no barrier {id}"));
            let barrier = self.barriers.get_mut(id).ok_or_else(unknown)?;
            barrier.arrived += 1;
            barrier.threads = threads;
            barrier.votes.in_favour += votes.in_favour;
            barrier.votes.voters += votes.voters;
            if waits {
                barrier.waiting.push(index);
            } else {
                warp.leave_barrier(kernel, votes);
            }
        } else {
            return Ok(());
        }
        for barrier in &mut self.barriers {
            let needed = barrier
                .threads
                .map_or(self.live_warps, |threads| threads.div_ceil(WARP as u32));
            if barrier.arrived >= needed.max(1) {
                let BarrierState { waiting, votes, .. } = std::mem::take(barrier);
                waiting
                    .into_iter()
                    .for_each(|warp| self.warps[warp].leave_barrier(kernel, votes));
            }
        }
        Ok(())
    }

    /// In weak memory, makes flags visible soon and plain stores as late as may be. Returns whether any
    /// store is still held back.
    fn deliver_late_stores(&mut self, can_run: bool, machine: &mut Machine) -> bool {
        let Some(view) = &mut self.memory.weak else {
            return false;
        };
        if view.cache.publish_some_flags(&mut machine.random) {
            self.activity.progressed = true;
            self.overtaken = view.cache.holds_stores().then(Instant::now);
            self.pauses = self.overtaken.is_some() && (self.pauses || machine.random.u8(..8) == 0);
        } else if (self.pauses || !can_run)
            && self.overtaken.is_none_or(|time| time.elapsed() > LATENESS)
        {
            // A block that spins keeps its stores unless a flag has overtaken them.
            if self.overtaken.take().is_some() || self.live_warps == 0 {
                self.activity.progressed |= view.cache.holds_stores();
                view.cache.release();
            }
            self.pauses = false;
        }
        view.cache.holds_stores()
    }

    /// Where the block spins.
    pub fn describe_spin(&self) -> String {
        let mut parked = self.warps.iter().filter(|warp| warp.is_parked());
        match parked.find_map(|warp| warp.spin) {
            Some((line, poll)) => format!(
                "block {} spins at PTX line {line} on {:#x}, which holds {:#x}",
                self.index, poll.address, poll.value
            ),
            None => format!("block {} sleeps or reads the clock", self.index),
        }
    }
}
