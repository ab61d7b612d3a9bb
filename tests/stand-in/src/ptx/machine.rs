//! Runs a launch, block by block and warp by warp.
//!
//! Lanes that are at the same step run it together. When they have parted, those at the earliest step
//! go first, which brings them together again after a conditional or a loop.

use std::sync::Arc;

use super::access::{Buffer, Reach, Spaces};
use super::{Action, Kernel, Lanes, Mask, Special, WARP, lanes, mask_where};
use crate::driver::Device;
use crate::races::Footprint;
use crate::status::{Fault, Status};

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub arguments: Vec<u8>,
}

/// Lanes, and the step that they run next.
type Group = (usize, Mask);

struct Warp {
    registers: Vec<Lanes>,
    /// The local memory of each lane in turn.
    local: Buffer,
    /// Sorted so that the earliest step is last.
    runnable: Vec<Group>,
    converging: Vec<Group>,
    at_barrier: Vec<Group>,
    /// The step that is running, for the report of a fault.
    step: usize,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u64; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y]
}

impl Launch {
    /// Runs the kernel on `device`, and returns what it touched and how many of those bytes are on other devices.
    pub fn run(&self, device: Device, reach: Reach) -> Result<(Footprint, u64), Fault> {
        let kernel = &*self.kernel;
        let mut statics = kernel.statics.lock().unwrap();
        let mut spaces = Spaces::new(self, &statics, device, reach);
        let mut spare = Vec::new();
        let blocks = self.grid.iter().map(|&n| u64::from(n)).product();
        (0..blocks).try_for_each(|block| self.run_block(block, &mut spare, &mut spaces))?;
        statics.copy_from_slice(spaces.statics.bytes());
        Ok((spaces.footprint, spaces.peer_bytes))
    }

    /// A warp that has ended goes to `spare`, so a kernel without barriers needs only one.
    fn run_block(
        &self,
        block: u64,
        spare: &mut Vec<Warp>,
        spaces: &mut Spaces,
    ) -> Result<(), Fault> {
        spaces.begin_block();
        let mut unstarted = (0..self.block.iter().product::<u32>()).step_by(WARP);
        let mut waiting = std::collections::VecDeque::new();
        loop {
            // First in, first out: every warp reaches a barrier before any leaves it.
            let mut warp = match unstarted.next() {
                Some(first) => self.start(
                    spare.pop().unwrap_or_else(|| Warp::new(&self.kernel)),
                    block,
                    first,
                ),
                None => match waiting.pop_front() {
                    Some(warp) => warp,
                    None => return Ok(()),
                },
            };
            if let Err(Fault(status, reason)) = warp.run(&self.kernel, spaces) {
                let (name, line) = (&self.kernel.name, self.kernel.steps[warp.step].line);
                return Err(Fault(
                    status,
                    format!("kernel {name}, block {block}, PTX line {line}: {reason}"),
                ));
            }
            std::mem::swap(&mut warp.runnable, &mut warp.at_barrier);
            if warp.runnable.is_empty() {
                spare.push(warp)
            } else {
                waiting.push_back(warp)
            }
        }
    }

    fn start(&self, mut warp: Warp, block: u64, first_thread: u32) -> Warp {
        for &(register, special) in &self.kernel.specials {
            let thread = |lane| coordinates(u64::from(first_thread) + lane as u64, self.block);
            warp.registers[register] = match special {
                Special::Thread(axis) => std::array::from_fn(|lane| thread(lane)[axis]),
                Special::BlockSize(axis) => [self.block[axis].into(); WARP],
                Special::Block(axis) => [coordinates(block, self.grid)[axis]; WARP],
                Special::GridSize(axis) => [self.grid[axis].into(); WARP],
                Special::Lane => std::array::from_fn(|lane| lane as u64),
            };
        }
        let threads = (self.block.iter().product::<u32>() - first_thread).min(Mask::BITS);
        warp.runnable.push((0, Mask::MAX >> (Mask::BITS - threads)));
        warp.local.poison();
        warp
    }
}

/// Adds lanes to a sorted list, merging them with any that are at the same step.
fn join(groups: &mut Vec<Group>, step: usize, mask: Mask) {
    match groups.binary_search_by(|group| step.cmp(&group.0)) {
        Ok(index) => groups[index].1 |= mask,
        Err(index) => groups.insert(index, (step, mask)),
    }
}

impl Warp {
    fn new(kernel: &Kernel) -> Self {
        let mut registers = vec![[0; WARP]; kernel.registers];
        for &(register, bits) in &kernel.constants {
            registers[register] = [bits; WARP];
        }
        let local = Buffer::new(kernel.local_size * WARP);
        Self {
            registers,
            local,
            runnable: Vec::new(),
            converging: Vec::new(),
            at_barrier: Vec::new(),
            step: 0,
        }
    }

    /// Runs until every lane has ended or is at a barrier.
    fn run(&mut self, kernel: &Kernel, spaces: &mut Spaces) -> Result<(), Fault> {
        while !self.runnable.is_empty() {
            while let Some((step, mask)) = self.runnable.pop() {
                self.step = step;
                self.run_group(kernel, mask, spaces)?;
            }
            std::mem::swap(&mut self.runnable, &mut self.converging);
        }
        match self.at_barrier.len() {
            0 | 1 => Ok(()),
            _ => Err(Fault(
                Status::LaunchFailed,
                "the threads of a warp wait at different barriers".into(),
            )),
        }
    }

    /// Runs lanes until some of them leave the straight line, or they catch up with others.
    fn run_group(
        &mut self,
        kernel: &Kernel,
        mut mask: Mask,
        spaces: &mut Spaces,
    ) -> Result<(), Fault> {
        let others = self.runnable.last().map_or(usize::MAX, |group| group.0);
        let mut left = 0;
        while left == 0 && self.step < others {
            let step = &kernel.steps[self.step];
            let active = step.guard.map_or(mask, |(guard, wanted)| {
                mask & mask_where(&self.registers[guard], wanted)
            });
            match &step.action {
                _ if active == 0 => {}
                Action::Compute(compute) => compute(&mut self.registers, active),
                Action::Access(access) => {
                    access.run(&mut self.registers, active, &mut self.local, spaces)?
                }
                action => {
                    self.divert(kernel, action, active)?;
                    left = active;
                }
            }
            self.step += 1;
        }
        mask &= !left;
        if mask != 0 {
            join(&mut self.runnable, self.step, mask);
        }
        Ok(())
    }

    fn divert(&mut self, kernel: &Kernel, action: &Action, active: Mask) -> Result<(), Fault> {
        let failed = |reason: &str| Fault(Status::LaunchFailed, reason.into());
        match action {
            Action::Branch(label) => join(&mut self.runnable, kernel.labels[*label], active),
            Action::BranchIndexed(index, targets) => {
                for lane in lanes(active) {
                    let label = targets.get(self.registers[*index][lane] as u32 as usize);
                    let label = label.ok_or_else(|| failed("a branch index is out of range"))?;
                    join(&mut self.runnable, kernel.labels[*label], 1 << lane);
                }
            }
            Action::Converge => join(&mut self.converging, self.step + 1, active),
            Action::Barrier => join(&mut self.at_barrier, self.step + 1, active),
            Action::Trap(reason) => return Err(failed(reason)),
            Action::Exit | Action::Compute(_) | Action::Access(_) => {}
        }
        Ok(())
    }
}
