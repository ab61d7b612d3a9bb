//! Runs the lanes of one warp.
//!
//! Lanes that are at the same step run it together. When they have diverged, those at the earliest step
//! go first, which brings them together again after a conditional or a loop. Lanes that spin are parked,
//! so that the others make progress, as they do on every GPU since Volta.

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};

use super::access::{Effect, Poll};
use super::buffer::Buffer;
use super::hash::FastHasher;
use super::kernel::{Action, Barrier, Kernel, Launch, Special};
use super::lanes::{Lanes, Mask, WARP, lanes, mask_where};
use super::machine::Machine;
use super::spaces::Spaces;
use crate::status::{Fault, Status};

#[derive(Clone, Copy)]
struct Group {
    /// The step that these lanes run next.
    step: usize,
    mask: Mask,
}

/// Tells a block that spins from one that works. A spin repeats a poll and gets the same result.
#[derive(Default)]
pub struct Activity {
    /// Hashes of the block's polls since it last stored to global memory.
    polls: HashSet<u64, BuildHasherDefault<FastHasher>>,
    /// Set by a store to global memory, and by a poll with a new result.
    pub progressed: bool,
}

pub struct Warp {
    /// Its index in the block.
    index: usize,
    /// Empty before the warp first runs, and after it ends.
    registers: Vec<Lanes>,
    /// The local memory of each lane in turn.
    local: Buffer,
    /// This and the other lists of groups are sorted so that the earliest step is last.
    runnable: Vec<Group>,
    parked: Vec<Group>,
    converging: Vec<Group>,
    at_barrier: Vec<Group>,
    /// The step that is running, for the report of a fault.
    step: usize,
    /// The PTX line of the latest poll that found nothing new, and what it read.
    pub spin: Option<(usize, Poll)>,
}

/// What a warp brings to a barrier.
pub struct Arrival {
    pub id: usize,
    pub threads: Option<u32>,
    pub waits: bool,
    pub votes: Votes,
}

#[derive(Clone, Copy, Default)]
pub struct Votes {
    pub in_favour: u32,
    pub voters: u32,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let x = u64::from(x);
    let y = u64::from(y);
    [index % x, index / x % y, index / x / y]
}

/// Adds lanes to a sorted list, merging them with any that are at the same step.
fn join(groups: &mut Vec<Group>, step: usize, mask: Mask) {
    match groups.binary_search_by(|group| step.cmp(&group.step)) {
        Ok(index) => groups[index].mask |= mask,
        Err(index) => groups.insert(index, Group { step, mask }),
    }
}

fn failed(reason: &str) -> Fault {
    Fault(Status::LaunchFailed, reason.into())
}

impl Group {
    /// The first lane's value of a register that all the lanes agree on.
    fn uniform(self, register: &Lanes) -> u32 {
        register[self.mask.trailing_zeros() as usize] as u32
    }

    /// The barrier that the group has just run.
    fn barrier(self, kernel: &Kernel) -> &Barrier {
        match &kernel.steps[self.step - 1].action {
            Action::Barrier(barrier) => barrier,
            _ => unreachable!("the group waits at a barrier"),
        }
    }
}

impl Warp {
    pub fn new(launch: &Launch, index: usize) -> Self {
        let threads = (launch.threads() - (index * WARP) as u32).min(Mask::BITS);
        Self {
            index,
            registers: Vec::new(),
            local: Buffer::default(),
            runnable: vec![Group {
                step: 0,
                mask: Mask::MAX >> (Mask::BITS - threads),
            }],
            parked: Vec::new(),
            converging: Vec::new(),
            at_barrier: Vec::new(),
            step: 0,
            spin: None,
        }
    }

    /// Gives the warp its registers and local memory, unless it has them.
    pub fn prepare(&mut self, launch: &Launch, block: u64, machine: &mut Machine) {
        if !self.registers.is_empty() {
            return;
        }
        let kernel = &launch.kernel;
        self.local = Buffer::poisoned(kernel.local_size * WARP);
        self.registers = machine.spare_registers.pop().unwrap_or_default();
        self.registers
            .resize(kernel.registers.max(self.registers.len()), [0; WARP]);
        for &(register, bits) in &kernel.constants {
            self.registers[register] = [bits; WARP];
        }
        for &(register, special) in &kernel.specials {
            let thread = |lane| coordinates((self.index * WARP + lane) as u64, launch.block);
            self.registers[register] = match special {
                Special::Thread(axis) => std::array::from_fn(|lane| thread(lane)[axis]),
                Special::BlockSize(axis) => [launch.block[axis].into(); WARP],
                Special::Block(axis) => [coordinates(block, launch.grid)[axis]; WARP],
                Special::GridSize(axis) => [launch.grid[axis].into(); WARP],
                Special::Lane => std::array::from_fn(|lane| lane as u64),
                Special::Warp => [self.index as u64; WARP],
            };
        }
    }

    pub fn retire(&mut self, machine: &mut Machine) {
        machine
            .spare_registers
            .push(std::mem::take(&mut self.registers));
    }

    pub fn is_runnable(&self) -> bool {
        !self.runnable.is_empty()
    }

    pub fn is_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        !self.is_runnable() && !self.is_parked() && self.at_barrier.is_empty()
    }

    pub fn unpark(&mut self) {
        for Group { step, mask } in self.parked.drain(..) {
            join(&mut self.runnable, step, mask);
        }
    }

    /// The PTX line of the latest step.
    pub fn line(&self, kernel: &Kernel) -> usize {
        kernel.steps[self.step.min(kernel.steps.len() - 1)].line
    }

    /// Runs until `fuel` steps are spent, or every lane has ended, is parked or waits.
    pub fn run(
        &mut self,
        kernel: &Kernel,
        fuel: &mut u64,
        activity: &mut Activity,
        spaces: &mut Spaces,
    ) -> Result<(), Fault> {
        while *fuel > 0
            && let Some(group) = self.runnable.pop()
        {
            self.run_group(kernel, group, fuel, activity, spaces)?;
            if self.runnable.is_empty() {
                self.converge(kernel);
            }
        }
        Ok(())
    }

    /// Lets the groups that wait for other lanes go on, unless those lanes are parked.
    fn converge(&mut self, kernel: &Kernel) {
        let parked = self.parked.iter().fold(0, |mask, group| mask | group.mask);
        self.converging.retain(|&group| {
            let Action::Converge(members) = kernel.steps[group.step - 1].action else {
                unreachable!("the group waits for other lanes");
            };
            let waits = group.uniform(&self.registers[members]) & parked != 0;
            if !waits {
                join(&mut self.runnable, group.step, group.mask);
            }
            waits
        });
    }

    /// Runs lanes until some of them leave the straight line, or they catch up with others.
    fn run_group(
        &mut self,
        kernel: &Kernel,
        Group { step, mask }: Group,
        fuel: &mut u64,
        activity: &mut Activity,
        spaces: &mut Spaces,
    ) -> Result<(), Fault> {
        let others = self.runnable.last().map_or(usize::MAX, |group| group.step);
        let mut left = 0;
        self.step = step;
        while left == 0 && self.step < others && *fuel > 0 {
            let step = &kernel.steps[self.step];
            let active = step.guard.map_or(mask, |(guard, wanted)| {
                mask & mask_where(&self.registers[guard], wanted)
            });
            let mut parks = false;
            match &step.action {
                _ if active == 0 => {}
                Action::Compute(compute) => compute(&mut self.registers, active),
                Action::Access(access) => {
                    match access.run(&mut self.registers, active, step.line, &self.local, spaces)? {
                        Effect::None => {}
                        Effect::Stored => {
                            activity.polls.clear();
                            activity.progressed = true;
                        }
                        Effect::Polled(poll) if self.repeats(poll.hash, activity) => {
                            self.spin = Some((step.line, poll));
                            parks = true;
                        }
                        Effect::Polled(_) => activity.progressed = true,
                    }
                }
                Action::Fence(order) => spaces.fence(*order),
                Action::Clock(target) => {
                    let now = spaces.machine.started.elapsed().as_nanos() as u64;
                    lanes(active).for_each(|lane| self.registers[*target][lane] = now);
                    parks = self.repeats(0, activity);
                }
                Action::Sleep => parks = true,
                action => {
                    self.divert(kernel, action, active)?;
                    left = active;
                }
            }
            self.step += 1;
            *fuel -= 1;
            if parks {
                join(&mut self.parked, self.step, mask);
                left = mask;
            }
        }
        if mask & !left != 0 {
            join(&mut self.runnable, self.step, mask & !left);
        }
        Ok(())
    }

    /// Records a poll, and returns whether this warp has had the same result from the same step before.
    fn repeats(&self, result: u64, activity: &mut Activity) -> bool {
        let mut hash = FastHasher(result);
        hash.write_usize(self.step);
        hash.write_usize(self.index);
        !activity.polls.insert(hash.finish())
    }

    fn divert(&mut self, kernel: &Kernel, action: &Action, active: Mask) -> Result<(), Fault> {
        match action {
            Action::Branch(label) => join(&mut self.runnable, kernel.labels[*label], active),
            Action::BranchIndexed(index, targets) => {
                for lane in lanes(active) {
                    let label = targets.get(self.registers[*index][lane] as u32 as usize);
                    let label = label.ok_or_else(|| failed("a branch index is out of range"))?;
                    join(&mut self.runnable, kernel.labels[*label], 1 << lane);
                }
            }
            Action::Converge(_) => join(&mut self.converging, self.step + 1, active),
            Action::Barrier(_) => join(&mut self.at_barrier, self.step + 1, active),
            Action::Trap(reason) => return Err(failed(reason)),
            _ => {}
        }
        Ok(())
    }

    /// The barrier at which all the lanes that have not ended now wait, if they do.
    pub fn arrival(&self, kernel: &Kernel) -> Result<Option<Arrival>, Fault> {
        let [first, ..] = self.at_barrier[..] else {
            return Ok(None);
        };
        if self.is_runnable() || self.is_parked() {
            return Ok(None);
        }
        let id = |group: Group| group.uniform(&self.registers[group.barrier(kernel).id]);
        let mut votes = Votes::default();
        for &group in &self.at_barrier {
            let barrier = group.barrier(kernel);
            if id(group) != id(first) || barrier.aligned && self.at_barrier.len() > 1 {
                return Err(failed("the threads of a warp wait at different barriers"));
            }
            if let Some(reduction) = &barrier.reduction {
                let (predicate, wanted) = reduction.vote;
                votes.in_favour +=
                    (mask_where(&self.registers[predicate], wanted) & group.mask).count_ones();
                votes.voters += group.mask.count_ones();
            }
        }
        let Barrier { threads, waits, .. } = *first.barrier(kernel);
        Ok(Some(Arrival {
            id: id(first) as usize,
            threads: threads.map(|threads| first.uniform(&self.registers[threads])),
            waits,
            votes,
        }))
    }

    pub fn leave_barrier(&mut self, kernel: &Kernel, votes: Votes) {
        for group in self.at_barrier.drain(..) {
            if let Some(reduction) = &group.barrier(kernel).reduction {
                let result = (reduction.result)(votes.in_favour, votes.voters);
                lanes(group.mask)
                    .for_each(|lane| self.registers[reduction.target][lane] = result.into());
            }
            join(&mut self.runnable, group.step, group.mask);
        }
    }
}
